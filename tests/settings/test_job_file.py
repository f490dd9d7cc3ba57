import json

import pytest

from wellcar import Settings, UserError
from wellcar.settings.job_file import read_job_file
from wellcar.settings.values import validate

CLEAN = "settings:\n  target: größe\n  lr: 1e-4\n  run_name: 1.10\n  compile: yes\nchannels:\n  train: data/a.csv\n"
AS_JSON = {
    "settings": {"target": "größe", "lr": 1e-4, "run_name": "1.10", "compile": True},
    "channels": {"train": "data/a.csv"},
}
RESAVED = {
    "clean": CLEAN.encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-le"),
    "windows": CLEAN.encode("cp1252"),
    "ctrl-z and padding": CLEAN.encode() + b"\x1a\0\0",
    "windows with ctrl-z": CLEAN.encode("cp1252") + b"\x1a",
    "windows with no-break spaces": CLEAN.replace("\n  ", "\n\xa0\xa0").encode("cp1252"),
    "tabs at line ends": CLEAN.replace("\n", "\t\n").encode(),
    "no-break spaces": CLEAN.replace("\n  ", "\n\xa0\xa0").encode(),
    "no-break spaces after names": CLEAN.replace(": ", ":\xa0").encode(),
    "json with a comment": json.dumps(AS_JSON, indent=2).replace("{\n", '{\n  // "lr": 1,\n').encode(),
    "json with tabs": json.dumps(AS_JSON, indent="\t").encode(),
}


def load(tmp_path, content):
    path = tmp_path / "job.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_job_file(path)


@pytest.mark.parametrize("form", RESAVED)
def test_a_job_file_reads_the_same_however_it_was_saved(tmp_path, form):
    file = load(tmp_path, RESAVED[form])
    settings = validate(Settings, file.values)
    assert (settings.target, settings.lr, settings.run_name, settings.compile) == ("größe", 1e-4, "1.10", True)
    assert file.channels == {"train": str(tmp_path / "data/a.csv")}


def test_a_guess_that_is_not_unicode_is_said_once(tmp_path, capsys):
    load(tmp_path, RESAVED["utf-16"])
    for _ in range(2):
        load(tmp_path, "target: Łódź\n".encode("cp1250"))
    assert capsys.readouterr().err.count("job.yaml is not UTF-8: reading it as") == 1


def test_a_plain_file_of_settings_has_paths_relative_to_itself(tmp_path):
    values = load(tmp_path, "task: code/t.py:T\ntrain: a.csv\ntest: s3://bucket/a\ntarget: no\nmodel: a/b\n").values
    assert values == {
        "task": f"{tmp_path}/code/t.py:T",
        "train": f"{tmp_path}/a.csv",
        "test": "s3://bucket/a",
        "target": "no",
        "model": "a/b",
    }


def test_a_models_folder_is_found_beside_the_file_from_anywhere(tmp_path, monkeypatch):
    (tmp_path / "base").mkdir()
    assert load(tmp_path, "model: ./base\n").values["model"] == f"{tmp_path}/base"
    assert load(tmp_path, "model: base\n").values["model"] == "base"
    assert load(tmp_path, "model: ./base\nscript: train.py\n").values["model"] == "./base"
    # So that moving the project keeps the job's fingerprint.
    monkeypatch.chdir(tmp_path)
    assert load(tmp_path, "model: ./base\n").values["model"] == "./base"


def test_sections_keep_their_types(tmp_path):
    file = load(tmp_path, "settings: {}\nsweep: {space: {lr: [1e-4, 007, no]}}\n")
    assert file.sections == {"sweep": {"space": {"lr": [1e-4, "007", "no"]}}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lr: 1\nlr: 2\n", "line 2: 'lr' is set twice"),
        ("batch_size: 1\nbatch-size: 2\n", "line 2: 'batch-size' is set twice"),
        ("\n", "is empty"),
        ("settings:\n\tlr: 1\n", "line 2"),
        ("settings: {}\nepochs: 3\n", "Put settings under `settings`"),
        ("- a\n", "expected lines of `name: value`"),
        ("a: " + "[" * 5000 + "]" * 5000, "nests more than"),
        ("a: &a [*a]\n", "nests more than"),
        ("a: b\n" + "#" * 2**20, "too large"),
        (b"\x89PNG\r\n\x1a\n\x00\x01", "not text"),
        ("a: !!python/name:os.getcwd []\n", "line 1"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, content, message):
    with pytest.raises(UserError, match=r"job\.yaml") as caught:
        load(tmp_path, content)
    assert message in str(caught.value)


def test_plain_ascii_gets_no_warning_and_a_late_accent_is_still_utf8(tmp_path, capsys):
    load(tmp_path, "settings: {target: y, epochs: 200}\nchannels: {train: t.csv}\n")
    assert load(tmp_path, "# a comment\n" * 30_000 + "target: größe\n").values == {"target": "größe"}
    assert not capsys.readouterr().err
