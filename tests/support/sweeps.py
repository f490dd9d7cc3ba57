"""Job files for sweeps, and a Ray cluster that stays on this machine."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import yaml

from support.jobs import free_port, wait_until

BOWL = f"{Path(__file__).with_name('bowl.py')}:Bowl"


def write_sweep(folder, sweep, **settings):
    (folder / "data").mkdir(exist_ok=True)
    (folder / "data" / "train.txt").write_text("unused")
    settings = {"task": BOWL, "epochs": 3, "output_dir": "out", "stop_timeout": 240, "trackers": "none", **settings}
    job = {"settings": settings, "channels": {"train": "data/train.txt"}, "sweep": sweep}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


def diary(folder):
    file = folder / "data" / "diary"
    return file.read_text().splitlines() if file.exists() else []


def end(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


@contextlib.contextmanager
def ray_cluster():
    """Yields the address of a `ray start --head`, and the variables that let a driver join it."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file Ray asks the clouds' metadata addresses. With statistics off it still reports that they
        # are, unless it has no URL for that.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        shared = {"RAY_AUTH_MODE": "disabled", "RAY_USAGE_STATS_REPORT_URL": "", "RAY_raylet_start_wait_time_s": "300"}
        port, log = free_port(), Path(home, "log")
        flags = f"--port={port} --node-ip-address=127.0.0.1 --num-cpus=1 --include-dashboard=false --no-monitor"
        flags += f" --object-store-memory={100 << 20} --temp-dir={home} --disable-usage-stats --block"
        with log.open("w") as file:
            head = psutil.Popen(
                [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", *flags.split()],
                env={**os.environ, **shared, "HOME": home, "RAY_worker_niceness": "0", "PYTHONUNBUFFERED": "1"},
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        try:
            wait_until(lambda: "runtime started" in log.read_text() or head.poll() is not None, 400)
            assert head.poll() is None, log.read_text()
            yield f"127.0.0.1:{port}", shared
        finally:
            with contextlib.suppress(psutil.Error):
                end([*head.children(recursive=True), head])
            head.wait()
