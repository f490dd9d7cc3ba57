import os
import subprocess
import sys
from pathlib import Path

from support.jobs import free_port, wait_until


def test_three_ranks_count_each_sample_and_each_token_once(tmp_path):
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    shared = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "PYTHONPATH": paths}
    with open(tmp_path / "log", "w") as log:
        command = [sys.executable, "-m", "support.library_ranks"]
        ranks = [
            subprocess.Popen(command, env=os.environ | shared | {"RANK": rank}, cwd=tmp_path, stderr=log)
            for rank in "012"
        ]
    try:
        wait_until(lambda: any(rank.poll() for rank in ranks) or all(rank.poll() == 0 for rank in ranks))
        assert [rank.poll() for rank in ranks] == [0, 0, 0], (tmp_path / "log").read_text()
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
