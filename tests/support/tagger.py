"""A toy task as a user would write it: variable-length dict batches, a loss by tokens and a metric of its own.

TRAP=moment:count:action makes something happen at a moment of the job. It is a variable, not a setting, so that
the job stays the same job. `TRAP="a b c"` has a trap for each start of the workers, and none for later ones. A lone
trap springs at every start. A fourth field names the rank, in place of TRAP_RANK.
"""

import ctypes
import os
import random
import signal
import sys
import threading
import time
from collections import Counter

import numpy as np
import torch
from torch import nn

import wellcar

SEEN = Counter()


def deep(levels):
    if not levels:
        raise ValueError(f"the bottom fell out {os.environ.get('TRAP_TEXT', '')}")
    return (lambda: deep(levels - 1))()


def trap(moment):
    SEEN[moment] += 1
    traps, restarts = os.environ.get("TRAP", "::").split(), int(os.environ.get("WELLCAR_RESTART_COUNT", 0))
    fields = (traps[0] if len(traps) == 1 else [*traps, *["::"] * restarts][restarts]).split(":")
    wanted, count, action, rank, *_ = *fields, os.environ.get("TRAP_RANK", "0")
    if wanted != moment or int(count) != SEEN[moment] or os.environ.get("RANK", "0") != rank:
        return
    print(f"trapped at {moment}", flush=True)
    for part in action.split("+"):
        if part.startswith("SIG"):
            os.kill(os.getppid(), signal.Signals[part])
            # Stay at this moment until the supervisor has passed the signal on, or died.
            time.sleep(0.3 if part != "SIGKILL" else 60)
        elif part == "raise":
            deep(40)
        elif part == "segfault":
            ctypes.string_at(0)
        elif part == "oom":
            os.kill(os.getpid(), signal.SIGKILL)
        elif part == "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif "-in-" in part:
            name, seconds = part.split("-in-")
            number = signal.SIGKILL if name == "oom" else signal.SIGSTOP
            threading.Timer(float(seconds), os.kill, (os.getpid(), number)).start()
        elif part == "exit":
            os._exit(0)
        elif part == "nap":
            time.sleep(2)
        elif part == "hang":
            time.sleep(3600)
        elif part == "busy":
            until = time.monotonic() + float(os.environ["TRAP_SECONDS"])
            while time.monotonic() < until:
                pass


def on_open(event, args):
    name = os.path.basename(str(args[0])) if event == "open" and "w" in str(args[1]) else ""
    if name.startswith("step-") and "local-checkpoints" not in str(args[0]):
        trap("manifest" if name.endswith(".json") else "checkpoint")
    elif name == "model.pth":
        trap("export")


if "TRAP" in os.environ:
    sys.addaudithook(on_open)


class Words:
    def __init__(self, lines, vocabulary, noise):
        self.lines, self.vocabulary, self.noise = lines, vocabulary, noise

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, index):
        trap("load")
        ids = [self.vocabulary.get(word, 0) for word in self.lines[index]]
        # Augmentation, from all three global generators.
        if self.noise and random.random() + np.random.rand() + torch.rand(()) < 1:
            ids[0] = 0
        return {"ids": torch.tensor(ids), "tags": torch.tensor([len(word) % 3 for word in self.lines[index]])}


class Correct:
    def reset(self):
        self.right = self.tokens = 0

    def update(self, output, target):
        self.right += int((output.argmax(-1) == target).sum())
        self.tokens += int((target >= 0).sum())

    def compute(self):
        return {"token_accuracy": self.right / self.tokens, "tokens": self.tokens}


class Tagger(wellcar.Task):
    class Settings(wellcar.Settings):
        width: int = 16
        dropout: float = 0.2
        fits: int = 10**6
        nan_at: int = 0
        hub_token: str = ""

    def prepare(self, train):
        trap("prepare")
        if "TRAP" in os.environ:
            print("preparing", file=sys.stderr)
        words = sorted({word for file in train.files() for word in file.read_text().split()})
        return {"vocabulary": {word: index + 1 for index, word in enumerate(words)}}

    def defaults(self):
        return {"epochs": 3, "batch_size": 8, "lr": 0.02}

    def model(self):
        width, words = self.settings.width, len(self.state["vocabulary"]) + 1
        blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(self.settings.dropout)) for _ in "ab"]
        return nn.Sequential(nn.Embedding(words, width), nn.Sequential(*blocks), nn.Linear(width, 3))

    def dataset(self, channel):
        lines = [line.split() for file in channel.files() for line in file.read_text().splitlines()]
        return Words(lines, self.state["vocabulary"], self.settings.dropout and channel.name == "train")

    def collate(self, samples):
        pad = nn.utils.rnn.pad_sequence
        return {
            "ids": pad([sample["ids"] for sample in samples], batch_first=True),
            "tags": pad([sample["tags"] for sample in samples], batch_first=True, padding_value=-100),
        }

    def loss(self, model, batch):
        trap("step" if model.training else "score")
        if len(batch["ids"]) > self.settings.fits:
            torch.empty(2**60, dtype=torch.uint8)
        logits = model(batch["ids"])
        value = nn.functional.cross_entropy(logits.flatten(0, 1), batch["tags"].flatten())
        if model.training and SEEN["step"] == self.settings.nan_at:
            value = value * float("nan")
        return wellcar.Loss(value, (batch["tags"] >= 0).sum(), logits, batch["tags"])

    def metrics(self):
        return {"correct": Correct()}
