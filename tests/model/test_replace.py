"""Exports that fail, or are killed at each of their moments, on disks and on mounts that can do less."""

import errno
import itertools
import json
import os
import signal
import sys

import pytest
import torch

import wellcar
from support.saved_models import save_line
from wellcar.model.description import open_model
from wellcar.model.replace import list_files
from wellcar.model.restore import restore
from wellcar.model.write import write_model

FILES = {
    "old": ("config.json", "model.safetensors", "adapter/weights"),
    "new": ("config.json", "model-1.safetensors", "model-2.safetensors"),
    "next": ("config.json",),
}


def export(folder, name, fails=False):
    """Each file of the model holds the model's name."""

    class Named(wellcar.Task):
        def export(self, model, folder):
            for file in FILES[name]:
                (folder / file).parent.mkdir(exist_ok=True)
                (folder / file).write_text(name)
            if fails:
                raise OSError(errno.ENOSPC, "No space left on device")

    task = Named()
    task.settings, task.state = wellcar.Settings(), name
    write_model(folder, task, torch.nn.Identity(), {name: torch.ones(1)}, {}, complete=True)


def loaded(folder):
    """The name of the model that a reader gets, which must be all of one piece."""
    saved = open_model(folder, folder.parent)
    assert list(torch.load(saved.weights)) == [saved.state]
    seen = {name for name in list_files(saved.folder) if not name.startswith(".")} - {"notes.txt"}
    assert seen == {"model.json", "model.pth", *FILES[saved.state]}
    assert {(saved.folder / name).read_text() for name in FILES[saved.state]} == {saved.state}
    return saved.state


def survives(folder, name, moment, lacks):
    """Export in a process that is killed at that call to the file system, on a mount that lacks some of them."""
    calls = itertools.count()

    def meet(event, arguments):
        if event == "open" or event.startswith(("os.", "shutil.")):
            if next(calls) == moment:
                if event == "open" and arguments[1] and "w" in arguments[1]:
                    os.close(os.open(arguments[0], os.O_CREAT | os.O_TRUNC))  # It has begun to write.
                os.kill(os.getpid(), signal.SIGKILL)
            if event in lacks:
                raise OSError(errno.ENOSYS, "Function not implemented")

    if not (child := os.fork()):
        try:
            sys.addaudithook(meet)
            export(folder, name)
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("earlier", "lacks"), [("old", ()), ("old", ("os.link", "os.rename")), (None, ("os.link",))], ids=str
)
def test_a_kill_at_any_moment_leaves_one_whole_model_and_the_next_export_tidies_up(tmp_path, earlier, lacks):
    found = []
    export(tmp_path / "imports", "old")
    for moment in itertools.count():
        folder = tmp_path / str(moment)
        folder.mkdir()
        (folder / "notes.txt").write_text("mine")
        if earlier:
            export(folder, earlier)
        is_over = survives(folder, "new", moment, lacks)
        try:
            found.append(loaded(folder))
        except wellcar.UserError:
            found.append(None)
        # Another library reads the folder itself, and must never find parts of both.
        parts = {*FILES["old"], *FILES["new"]} & set(list_files(folder))
        assert len({(folder / name).read_text() for name in parts} - {""}) <= 1

        with pytest.raises(OSError, match="No space"):
            export(folder, "next", fails=True)
        assert not (folder / ".wellcar-export").exists()
        assert loaded(folder) == found[-1] if found[-1] else os.listdir(folder) == ["notes.txt"]
        export(folder, "next")
        assert sorted(os.listdir(folder)) == ["config.json", "model.json", "model.pth", "notes.txt"]
        if is_over:
            break
    order = [name for name, _ in itertools.groupby(found)]
    assert order == (["old", "new"] if earlier else [None, "new", None, "new"])


def test_a_model_that_lists_no_files_loses_the_weights_that_would_hide_the_new_ones(tmp_path):
    export(tmp_path, "old")
    description = json.loads((tmp_path / "model.json").read_text())
    del description["files"]
    (tmp_path / "model.json").write_text(json.dumps(description))
    export(tmp_path, "new")
    assert sorted(file.name for file in tmp_path.glob("*.safetensors")) == list(FILES["new"][1:])


def test_a_list_of_files_deletes_nothing_outside_the_folder(tmp_path):
    (mine := tmp_path / "mine.txt").touch()
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "model.json").write_text(json.dumps({"files": ["../mine.txt", str(mine)]}))
    export(tmp_path / "model", "new")
    assert mine.exists()


def test_a_model_that_is_replaced_while_it_loads_is_refused(tmp_path):
    saved = open_model(save_line(tmp_path), tmp_path)
    save_line(tmp_path, offset=2)
    with pytest.raises(wellcar.UserError, match="replaced while it was being loaded"):
        restore(saved, tmp_path, {})
