"""What a process did with its GPU, as lines of JSON. Each is written at once, since a worker may not exit cleanly."""

import json
import os
import sys
from pathlib import Path

events = []
passes = 0
"""Backward passes so far, which tells a step's events from those of the start and the end."""

_OURS = str(Path(__file__).parent)


def note(kind, **fields):
    events.append({"kind": kind, "rank": int(os.environ.get("RANK", 0)), "passes": passes, **fields})
    if folder := os.environ.get("PRETEND_GPU_LOG"):
        with open(Path(folder, f"{os.getpid()}.jsonl"), "a") as file:
            file.write(json.dumps(events[-1]) + "\n")


def wait(why):
    """The host would wait for the GPU here. The line at fault is the innermost one outside torch."""
    frame = sys._getframe(1)
    while frame.f_back and any(part in frame.f_code.co_filename for part in ("/torch/", _OURS)):
        if why == "copy_" and frame.f_code.co_filename.endswith("distributed_c10d.py"):
            return  # gloo copies through a buffer of its own, which NCCL would not.
        frame = frame.f_back
    note("wait", why=why, file=frame.f_code.co_filename, line=frame.f_lineno, function=frame.f_code.co_name)
