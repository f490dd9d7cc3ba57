"""The clock of a contender. It is a hook in the model, so it is the same under every trainer."""

import json
import os
import socket
import time
from pathlib import Path
from typing import Any


def steps() -> int:
    return int(os.environ["SPEED_STEPS"])


def timed(model: Any) -> Any:
    if os.environ.get("RANK", "0") == "0":
        model.register_forward_pre_hook(_Stopwatch().tick)
    return model


class _Stopwatch:
    """Notes when each training pass starts. In a race it waits after each lap for its next turn, and stands still."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.last, self.lap, self.waited = steps(), int(os.environ.get("SPEED_LAP", 0)), 0.0
        if self.lap:
            self.referee = socket.socket(socket.AF_UNIX)
            self.referee.connect("referee")

    def tick(self, module: Any, _inputs: Any) -> None:
        if not module.training or len(self.times) == self.last:
            return
        now = time.time()
        self.times.append(now - self.waited)
        if len(self.times) == self.last:
            Path("times.json").write_text(json.dumps(self.times))
        if self.lap and len(self.times) % self.lap == 0:
            self.referee.send(b".")
            self.referee.recv(1)
            self.waited += time.time() - now
