"""TensorBoard's event files, written without torch or TensorFlow."""

import io
import re
import shlex
import struct
import textwrap
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from wellcar.tracking.tracker import Point, Tracker, text

_LONGEST_TEXT = 100_000


class TensorBoardTracker(Tracker):
    def open(self) -> Mapping[str, str]:
        root = (self.run.output / self.run.options["folder"]).resolve()
        names = [name for name in (self.run.settings.parent_run, f"{self.run.name}-{self.run.id[:8]}") if name]
        self._folder = root.joinpath(*(re.sub(r"[^\w-]", "_", name)[-100:] for name in names))
        self._folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a run's files in the order of their names.
        self._file = self._folder / f"events.out.tfevents.{time.time_ns()}.wellcar"
        self._write([Event(wall_time=time.time(), file_version="brain.Event:2")])
        run_id = self._folder.relative_to(root).as_posix()
        return {"run_id": run_id, "link": f"tensorboard --logdir {shlex.quote(str(root))}"}

    def held(self) -> Mapping[str, int]:
        held: dict[str, int] = {}
        for path in self._folder.glob("events.out.tfevents.*"):
            for event in _events(path):
                for value in event.summary.value:
                    if not value.HasField("tensor"):
                        held[value.tag] = max(event.step, held.get(value.tag, event.step))
        return held

    def metric_name(self, name: str) -> str:
        return text(name)

    def log_params(self, params: Mapping[str, Any]) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        simple = {text(name): item if isinstance(item, int | float) else text(item) for name, item in params.items()}
        self._write([Event(wall_time=time.time(), summary=hparams_pb(simple, trial_id=self._folder.name))])
        self._text("params", _lines(params))

    def log_tags(self, tags: Mapping[str, str]) -> None:
        self._text("tags", _lines(tags))

    def log_metrics(self, points: Sequence[Point]) -> None:
        self._write(_event(point, simple_value=point.value) for point in points)

    def log_histograms(self, points: Sequence[Point]) -> None:
        self._write(_event(point, histo=_histogram(**point.value)) for point in points)

    def log_artifact(self, path: Path, role: str) -> None:
        if path.is_file() and path.suffix in (".txt", ".json") and role == "file":
            with path.open(errors="replace") as file:
                self._text(path.name, file.read(_LONGEST_TEXT))

    def set_status(self, status: str, message: str, time: int) -> None:
        self._text("status", f"{status}\n{message}")

    def _text(self, name: str, content: str) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        # The dashboard renders Markdown, in which an indented block stays text.
        block = textwrap.indent(text(content), "    ", lambda line: True)
        self._write([Event(wall_time=time.time(), summary=text_pb(f"{text(name)}/text_summary", block))])

    def _write(self, events: Iterable[Any]) -> None:
        data = io.BytesIO()
        writer = RecordWriter(data)
        for event in events:
            writer.write(event.SerializeToString())
        with self._file.open("ab") as file:
            file.write(data.getvalue())


def _event(point: Point, **value: Any) -> Any:
    return Event(wall_time=point.time / 1000, step=point.step, summary={"value": [{"tag": point.name, **value}]})


def _histogram(counts: list[int], low: float, high: float) -> dict[str, Any]:
    limits = [low + (high - low) * (index + 1) / len(counts) for index in range(len(counts))]
    return {"min": low, "max": high, "num": sum(counts), "bucket_limit": limits, "bucket": counts}


def _lines(values: Mapping[str, Any]) -> str:
    return "\n".join(f"{name}: {text(value)}" for name, value in values.items())


def _events(path: Path) -> Iterator[Any]:
    """Up to where a kill cut the file. A record is its length, a checksum, the data and another checksum."""
    with path.open("rb") as file:
        while len(header := file.read(12)) == 12:
            (length,) = struct.unpack_from("<Q", header)
            if length > path.stat().st_size or len(data := file.read(length + 4)) < length + 4:
                return
            yield Event.FromString(data[:length])
