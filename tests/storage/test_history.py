import pytest

from wellcar.storage.checkpoint_folder import restore_segments
from wellcar.storage.history import History
from wellcar.storage.store import FolderStore


@pytest.fixture
def start(tmp_path):
    """Start a copy of a job on a machine of its own. Returns a function that logs a line and saves."""
    store = FolderStore(str(tmp_path / "store"))

    def start(name):
        restore_segments(store, journal := tmp_path / name)
        history = History(journal, store)

        def log(line):
            journal.write_text(f"{journal.read_text()}{line}\n")
            history.save()

        log(f"{name} starts")
        return log

    return start


def test_two_live_copies_notice_each_other_and_the_longer_history_stays_whole(start, tmp_path, capsys):
    first, second = start("first"), start("second")
    for step in range(3):
        first(f"step {step}")
        second(f"step {step}, in more words")
    assert capsys.readouterr().err.count("Another copy of this job") == 2
    start("third")
    steps = [f"step {step}, in more words" for step in range(3)]
    assert (tmp_path / "third").read_text().splitlines() == ["first starts", "second starts", *steps, "third starts"]


def test_a_killed_jobs_last_piece_is_no_live_copy(start, tmp_path, capsys):
    killed, restarted = start("killed"), start("restarted")
    killed("this is still on its way")
    for step in range(3):
        restarted(f"step {step}")
    assert not capsys.readouterr().err
    start("third")
    assert "on its way" not in (tmp_path / "third").read_text()
