import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.journals import Attempt


def test_tensorboard_reads_each_step_once_across_machines(tmp_path):
    settings = {"trackers": "tensorboard", "tensorboard_dir": str(tmp_path / "logs"), "run_name": "../up"}
    first = Attempt(tmp_path / "first", **settings)
    first.steps(1, 5, ["損失"])
    history = first.checkpoint()
    first.steps(6, 8, ["損失"])
    assert first.end("killed")
    second = Attempt(tmp_path / "second", after=first, history=history, **settings)
    second.append("params", values={"note": "<b>\n# title", "lr": 0.1, "none": None})
    second.steps(6, 10, ["損失"])
    second.append("histograms", step=10, values={"gradients/w": {"counts": [1, 3], "low": -1.0, "high": 1.0}})
    second.file("model_summary.txt", "layers")
    assert second.end()

    (folder,) = (tmp_path / "logs").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    assert [point.step for point in events.Scalars("損失")] == list(range(1, 11))
    assert events.Scalars("損失")[2].value == pytest.approx(1 / 3)
    assert events.Histograms("gradients/w")[0].histogram_value.bucket == [1, 3]
    texts = {name: events.Tensors(name)[-1].tensor_proto.string_val for name in events.Tags()["tensors"]}
    assert texts["params/text_summary"][0].startswith(b"    note: <b>\n    # title\n")
    assert texts["model_summary.txt/text_summary"] == [b"    layers"]
    assert b"finished" in texts["status/text_summary"][0]
