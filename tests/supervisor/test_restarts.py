"""A job starts its workers again after a fault, and ends on the weights of an undisturbed one."""

import functools
import os
import re
import signal
import subprocess
import sys

import pytest

from support import resuming
from support.jobs import assert_same_weights, command, free_port, start, wait_until, wellcar
from support.toy import points, statuses, toy_job
from wellcar.journal.facts import Facts


def cause(output):
    return (output / "failure").read_text().splitlines()[0]


def starts(output):
    return Facts().read(output / "journal.jsonl").starts


def variant(job, folder, body):
    """The job, with a subclass of its task."""
    imports = f"import os, signal, sys, time\nsys.path.insert(0, {os.path.dirname(job['task'])!r})\n"
    (folder / "variant.py").write_text(f"{imports}from tagger import SEEN, Tagger\nclass Variant(Tagger):\n{body}")
    return job | {"task": "variant.py:Variant", "output_dir": "out"}


def assert_undisturbed(output, expected):
    assert_same_weights(output / "model", expected / "model")
    assert points(output) == points(expected)
    assert statuses(output)[-1] == "finished"
    assert len({start["run"] for start in starts(output)}) == 1
    assert not (output / "failure").exists()


def test_a_kill_a_dead_data_worker_and_a_freeze_cost_nothing_while_the_job_gets_further(undisturbed, tmp_path):
    traps = {"TRAP": "step:3:oom load:45:oom step:11:freeze ::"}
    job = undisturbed.job | {"workers": 1, "restarts": 1, "stall_timeout": 6}
    log = wellcar(cwd=tmp_path, env=traps, output_dir="out", **job).stderr
    assert_undisturbed(tmp_path / "out", undisturbed.output)
    causes = [start["restart"] for start in starts(tmp_path / "out")[1:]]
    assert ["SIGKILL" in causes[0], "DataLoader worker" in causes[1], "is frozen at step" in causes[2]] == [True] * 3
    assert statuses(tmp_path / "out") == ["finished"]
    assert log.count("preparing") == 1


def test_a_fault_that_returns_ends_the_job_with_its_first_cause(undisturbed, tmp_path):
    traps = {"TRAP": "step:3:raise step:3:segfault step:2:oom ::"}
    log = wellcar(cwd=tmp_path, expect=1, env=traps, output_dir="out", restarts=2, **undisturbed.job).stderr
    assert cause(tmp_path / "out").startswith("ValueError: the bottom fell out")
    assert cause(tmp_path / "out").endswith("started again 2 times, and got no further.")
    assert "in deep" in (tmp_path / "out" / "failure").read_text().split("\n", 1)[1]
    assert log.splitlines()[-1].startswith("Error: ValueError")


SLOW_AT_FIRST = """
    def loss(self, model, batch):
        if "TRAP" in os.environ and SEEN["step"] == 2:
            time.sleep(5.1)  # A local checkpoint is then due.
        return super().loss(model, batch)
"""


def test_a_job_that_gives_up_leaves_its_local_checkpoint_in_the_store(undisturbed, tmp_path):
    job = variant(undisturbed.job, tmp_path, SLOW_AT_FIRST) | {"checkpoint_every": "1h", "restarts": 1}
    wellcar(cwd=tmp_path, expect=1, env={"TRAP": "step:5:nap+oom step:1:oom ::"}, **job)
    assert "Resumed from the checkpoint at step 3" in wellcar(cwd=tmp_path, **job).stderr
    assert_undisturbed(tmp_path / "out", undisturbed.output)


def test_code_that_raises_before_its_first_step_is_not_run_again(undisturbed, tmp_path):
    wellcar(cwd=tmp_path, expect=1, env={"TRAP": "step:1:raise ::"}, output_dir="out", **undisturbed.job)
    assert len(starts(tmp_path / "out")) == 1


def test_a_task_keeps_its_own_setting_of_that_name(undisturbed, tmp_path):
    own = "    class Settings(Tagger.Settings):\n        restarts: int = 1"
    job = variant(undisturbed.job, tmp_path, own) | {"restarts": 5}
    wellcar(cwd=tmp_path, expect=1, env={"TRAP": "step:3:oom ::"}, **job)
    assert len(starts(tmp_path / "out")) == 1


CACHING = """
    def dataset(self, channel):
        cache = self.scratch / channel.name
        if not cache.exists():
            print("encoding", channel.name, file=sys.stderr)
            cache.write_text("half")
            if os.environ["WELLCAR_RESTART_COUNT"] == "0":
                os.kill(os.getpid(), signal.SIGKILL)
            cache.write_text("whole")
        assert cache.read_text() == "whole"
        return super().dataset(channel)
"""


def test_data_is_kept_for_a_restart_unless_it_was_half_written(undisturbed, tmp_path):
    job = variant(undisturbed.job, tmp_path, CACHING)
    log = wellcar(cwd=tmp_path, env={"TRAP": ":: step:2:oom ::"}, **job).stderr
    assert (len(starts(tmp_path / "out")), log.count("encoding train")) == (3, 2)
    assert_undisturbed(tmp_path / "out", undisturbed.output)


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    job = toy_job(folder) | {"checkpoint_every": 4, "output_dir": "out"}
    wellcar(cwd=folder, processes=2, **job)
    return job, folder / "out"


def test_two_ranks_go_on_after_one_is_killed(on_two, tmp_path):
    job, expected = on_two
    wellcar(cwd=tmp_path, env={"TRAP": "step:10:oom ::", "TRAP_RANK": "1"}, processes=2, **job)
    assert starts(tmp_path / "out")[1]["restart"].startswith("Rank 1 ")
    assert_undisturbed(tmp_path / "out", expected)


def test_ranks_that_torchrun_started_meet_again(on_two, tmp_path):
    job, expected = on_two
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    words = [sys.executable, *launcher, f"--master_port={free_port()}", *command(**job)[1:]]
    environ = os.environ | {"TRAP": "step:10:oom ::", "TRAP_RANK": "1"}
    done = subprocess.run(words, cwd=tmp_path, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(starts(tmp_path / "out")) == 2
    assert_undisturbed(tmp_path / "out", expected)


@pytest.fixture
def host(on_two, tmp_path):
    port, started = free_port(), []

    def host(rank, trap="::", **changes):
        (tmp_path / str(rank)).mkdir(exist_ok=True)
        flags = {"hosts": 2, "host_rank": rank, "master_addr": "127.0.0.1", "master_port": port, **on_two[0], **changes}
        environ = {"TMPDIR": str(tmp_path), "TRAP": trap, "TRAP_RANK": str(rank)}
        started.append(start(cwd=tmp_path / str(rank), log=tmp_path / f"{rank}.log", env=environ, **flags))
        return started[-1]

    yield host
    for process in started:
        process.kill()
        process.wait()


def test_hosts_restart_together_and_either_rejoins(on_two, tmp_path, host):
    host = functools.partial(host, fresh=True)
    leader, other = host(0, ":: :: step:6:SIGKILL ::"), host(1, "step:3:raise step:7:SIGKILL ::")
    assert other.wait() == -signal.SIGKILL
    other = host(1)
    assert leader.wait() == -signal.SIGKILL
    leader = host(0)
    assert [leader.wait(), other.wait()] == [0, 0], (tmp_path / "0.log").read_text()
    assert starts(tmp_path / "0" / "out")[1]["restart"].startswith("Lost a peer: host 1 failed. ValueError")
    assert_undisturbed(tmp_path / "0" / "out", on_two[1])


def test_a_host_that_stays_away_fails_the_job(tmp_path, host):
    leader, _ = host(0, peer_timeout=4), host(1, "step:3:SIGKILL", peer_timeout=4)
    assert leader.wait() == 1
    assert cause(tmp_path / "0" / "out").startswith("Lost a peer: host 1 has gone without a word. It was not back")


def test_a_stop_does_not_wait_for_a_lost_host(tmp_path, host):
    leader, _ = host(0, peer_timeout=3600), host(1, "step:3:SIGKILL", peer_timeout=3600)
    wait_until(lambda: "Lost a peer" in (tmp_path / "0.log").read_text())
    leader.terminate()
    assert leader.wait() == 143


COUNTING = """
import os, sys
print("start", os.environ["WELLCAR_RESTART_COUNT"])
sys.exit({code})
"""


@pytest.mark.parametrize(("code", "flags", "runs"), [(3, [], 1), (3, ["--restarts=2"], 3), (2, ["--restarts=2"], 1)])
def test_a_script_that_cannot_resume_restarts_only_if_asked(tmp_path, code, flags, runs):
    (tmp_path / "counting.py").write_text(COUNTING.format(code=code))
    result = wellcar("run", "--trackers=none", *flags, "--", "python", "counting.py", cwd=tmp_path, expect=code)
    assert result.stdout.splitlines() == [f"start {count}" for count in range(runs)]


def test_a_script_that_can_resume_goes_on_after_a_kill_and_a_freeze(tmp_path, monkeypatch):
    words = resuming.script_command("own_loop")
    expected = resuming.plain_result(tmp_path / "plain", words)
    monkeypatch.setenv("FAULTS", "step:5:SIGKILL step:4:SIGSTOP")
    log = resuming.attempt(tmp_path / "job", words, checkpoint_every=2, stall_timeout=5)
    assert log.count("Starting again") == 2
    assert "Resuming" in log
    resuming.assert_same(resuming.result(tmp_path / "job"), expected)


FOLDS = """
import os, signal, sys, torch, wellcar
count = int(os.environ["WELLCAR_RESTART_COUNT"])
for fold, fault in enumerate([9, 4]):
    torch.manual_seed(fold)
    model = torch.nn.Linear(2, 1)
    run = wellcar.resumable(model=model)
    for epoch in run.epochs(1):
        for batch in run.batches(torch.utils.data.DataLoader(range(12))):
            if (count, int(batch)) == (fold, fault):
                os.kill(os.getpid(), signal.SIGKILL)
print("published")
sys.exit("below the bar")
"""


def test_a_later_training_is_progress_and_what_follows_the_last_is_not_repeated(tmp_path):
    (tmp_path / "folds.py").write_text(FOLDS)
    result = wellcar(
        "run", "--trackers=none", "--checkpoint_every=1", "--", "python", "folds.py", cwd=tmp_path, expect=1
    )
    assert (result.stdout.count("published"), result.stderr.count("restart 1 of 3")) == (1, 2)


def test_a_rank_that_is_killed_under_torchrun_is_named_and_the_script_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULTS", "step:5:SIGKILL")
    log = resuming.attempt(tmp_path, resuming.script_command("own_loop", ranks=2), checkpoint_every=2)
    assert re.search(r"Warning: Local rank 0 of \S+ was killed by SIGKILL", log)
    assert "Resuming" in log


def test_a_stop_whose_checkpoint_is_whole_exits_143_whatever_the_export_does(undisturbed, tmp_path):
    slow = "    def export(self, model, folder):\n        time.sleep(3600)"
    job = variant(undisturbed.job, tmp_path, slow) | {"stop_timeout": 6}
    log = wellcar(cwd=tmp_path, expect=143, env={"TRAP": "step:3:SIGTERM"}, **job).stderr
    assert "The checkpoint is whole, but the model so far may not have been written" in log
    assert not (tmp_path / "out" / "failure").exists()
