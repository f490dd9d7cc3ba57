import re

import pytest

import wellcar
from support.jobs import metric_lines
from support.toy import series


def test_a_long_epoch_prints_its_steps_and_its_own_loss_once(train, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("wellcar.engine.meter._FLUSH_SECONDS", -1)
    train(folder="short", epochs=1, clip_norm=1)
    assert "batch_loss" not in metric_lines(capsys.readouterr().out)
    monkeypatch.setattr("wellcar.engine.reporter._METRIC_LINE_SECONDS", 0)
    train(epochs=1, clip_norm=1, log_every=4)
    text = capsys.readouterr().out
    lines = metric_lines(text)
    losses = dict(zip(lines["step"], lines["batch_loss"], strict=True))
    assert losses == pytest.approx(series(tmp_path / "short", "batch_loss"), rel=1e-5)
    norms = series(tmp_path / "short", "grad_norm")
    assert lines["grad_norm"] == pytest.approx([norms[1], norms[4]], rel=1e-5)
    assert (lines["lr"], len(lines["loss"])) == ([0.02, 0.02], 1)
    scraped = {item["Name"] for item in wellcar.metric_definitions() if re.search(item["Regex"], text)}
    assert scraped >= {"step", "batch_loss", "lr", "grad_norm"}
