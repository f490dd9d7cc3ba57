"""Jobs whose log is read slowly, never, or not at all."""

import os
import pty
import re
import signal
import subprocess
import sys
import termios
import time

import pytest

from support.jobs import command, metric_lines, wait_until
from support.scripts import QUIET, write

# Each step prints more than a pipe holds, and the fifth leaves word that the job has got that far.
CHATTY = """
import os, pathlib, sys, time, torch, wellcar

def chat(step):
    print(f"step {step} " + "." * 70_000, flush=True)
    print(f"step {step} " + "." * 70_000, file=sys.stderr)
    if step >= 5:
        pathlib.Path(os.environ["REACHED"]).touch()
        time.sleep(0.1)

class Chat(wellcar.Callback):
    def on_step(self, run):
        chat(run.step)

class Chatty(wellcar.Task):
    def model(self):
        return torch.nn.Linear(1, 1)

    def datasets(self):
        return {"train": list(torch.ones(2, 1))}

    def loss(self, model, batch):
        return model(batch).square().mean()

    def callbacks(self):
        return [Chat()]

if __name__ == "__main__":
    run = wellcar.resumable(model=torch.nn.Linear(1, 1))
    for step in run.batches(list(range(1, 10_000))):
        chat(step)
"""
FORWARD = """
import os, resource, sys
from wellcar.base import streams
streams._IN_MEMORY, streams._ON_DISK, streams._PATIENCE_SECONDS = 1 << 16, {room}, 0.3
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
with streams.forwarded(lambda: None):
    for number in range(40_000):
        print(number, "." * 1000)
    print("Error: the end")
print("at exit")
sys.exit(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before > 20_000 and sys.platform == "linux")
"""


@pytest.mark.parametrize("program", [("--task", "chatty.py:Chatty", "--epochs", "9999"), ("--script", "chatty.py")])
def test_a_stop_saves_and_ends_though_nobody_reads_the_log_and_a_late_reader_gets_it_all(tmp_path, program):
    write(tmp_path, {"chatty.py": CHATTY, "data.txt": "1"})
    words = command(*program, *QUIET, train="data.txt", stop_timeout=6)
    environ = {**os.environ, "REACHED": str(tmp_path / "reached")}
    with subprocess.Popen(words, cwd=tmp_path, env=environ, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        wait_until(lambda: (tmp_path / "reached").exists() or job.poll() is not None)
        job.send_signal(signal.SIGTERM)
        assert job.wait(6) == 143
        out, err = job.stdout.read().decode(), job.stderr.read().decode()
    steps = [int(step) for step in re.findall(r"^step (\d+) \.{70000}$", out, re.MULTILINE)]
    assert steps == list(range(1, max(5, len(steps)) + 1))
    assert "Run the same command again" in err.splitlines()[-1]
    assert list(tmp_path.glob(f"out/checkpoints/**/step-{steps[-1]:09}-*.json"))
    if "--task" in program:
        assert len(metric_lines(out)["loss"]) >= steps[-1] - 1


def test_a_slow_reader_gets_every_line_in_order_before_the_job_ends(tmp_path):
    script = "import sys\nfor n in range(3000):\n    print(n, '.' * 100)\nsys.exit('It broke.')"
    write(tmp_path, {"train.py": script})
    words, log = command("--script", "train.py", *QUIET), b""
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0) as job:
        wait_until((tmp_path / "out" / "failure").exists)
        while job.poll() is None:
            log += job.stdout.read(4096)
            time.sleep(0.01)
        os.set_blocking(job.stdout.fileno(), False)
        log += job.stdout.read(1 << 16) or b""  # No more than the pipe held as the job ended.
    lines = log.decode().splitlines()
    assert [int(line.split()[0]) for line in lines if line.endswith("." * 100)] == list(range(3000))
    assert re.search(r"Error: .*It broke", "\n".join(lines[-3:]))


@pytest.mark.parametrize("room", [1 << 30, 1 << 20])
def test_an_unread_log_stays_out_of_memory_and_keeps_its_end_when_there_is_no_room(room):
    with subprocess.Popen([sys.executable, "-c", FORWARD.format(room=room)], stdout=subprocess.PIPE) as process:
        assert process.wait(60) == 0
        log = process.stdout.read().decode()
    assert log.endswith(f"39999 {'.' * 1000}\nError: the end\n")
    if room == 1 << 30:
        assert [int(line.split()[0]) for line in log.splitlines()[:-1]] == list(range(40_000))
    else:
        assert "bytes of the log are left out here" in log
        assert len(log) < 2 * room


def test_a_reader_that_goes_away_breaks_no_print():
    with subprocess.Popen([sys.executable, "-c", FORWARD.format(room=1 << 30)], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"0 ")
    assert process.returncode == 0


def test_a_terminal_keeps_its_size_and_holds_nothing_up_when_it_is_frozen():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (31, 97))
    code = FORWARD.format(room=1 << 30).replace("    for number", "    print(os.get_terminal_size())\n    for number")
    with subprocess.Popen([sys.executable, "-c", code], stdout=theirs, stderr=theirs) as process:
        assert process.wait(60) == 0
    assert os.read(ours, 100).startswith(b"os.terminal_size(columns=97, lines=31)\r\n0 ...")
    os.close(ours)
    os.close(theirs)


def test_with_closed_streams_commands_work_and_no_file_takes_their_place(tmp_path):
    script = """
    import os, psutil
    print("## loss ##: 0.5")
    for process in psutil.Process().parents()[:2]:
        assert [os.readlink(f"/proc/{process.pid}/fd/{number}") for number in range(3)] == [os.devnull] * 3
    raise SystemExit("It got this far.")
    """
    write(tmp_path, {"train.py": script})

    def closed(*words):
        return subprocess.run(["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *command(*words)], cwd=tmp_path).returncode

    assert closed("--script", "train.py", *QUIET) == 1
    assert "It got this far." in (tmp_path / "out" / "failure").read_text()
    assert [closed("runs", "out"), closed("--help"), closed("nonsense")] == [0, 0, 2]
