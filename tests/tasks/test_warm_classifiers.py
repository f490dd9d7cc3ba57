"""Warm starts of the image and text tasks, in this process."""

import numpy as np
import pytest
import torch

from support.media import prepared, reviews, tiny_encoder
from wellcar.job.channel import Channel
from wellcar.model.warm_start import warm_state, warm_weights
from wellcar.model.write import write_model


def images(folder, labels):
    pixels = np.random.default_rng(0).integers(0, 256, (len(labels), 8, 8), dtype=np.uint8)
    np.savez(folder / "a.npz", x=pixels, y=labels)
    return prepared("image", folder, {"train": folder / "a.npz"})


def texts(folder, labels):
    rows = zip(labels, reviews(len(labels)), strict=True)
    (folder / "a.tsv").write_text("".join(f"{label}\t{text}\n" for label, (text, _) in rows))
    return prepared("text", folder, {"train": folder / "a.tsv"}, model=tiny_encoder(folder / "base"))


@torch.no_grad()
@pytest.mark.parametrize("build", [images, texts])
def test_the_old_classes_keep_their_scores_when_a_new_one_sorts_before_them(tmp_path, build):
    first, saved = build(tmp_path, ["b", "c"] * 6), Channel("init_from", tmp_path / "saved")
    old, batch = first.model().eval(), first.collate([first.datasets()["train"][row] for row in range(4)])
    write_model(saved.path, first, old, old.state_dict(), {}, True)
    second = build(tmp_path, ["a", "b", "c"] * 4)
    second.folder = saved.path
    second.state = warm_state(second, saved)
    warm_weights(new := second.model().eval(), saved, second.scratch)
    assert second.state["classes"] == ["b", "c", "a"]
    torch.testing.assert_close(second.loss(new, batch).output[:, :2], first.loss(old, batch).output)
