"""Callbacks for runs inside the test's own process."""

import os
import signal

import wellcar
from support.tagger import Tagger


def with_callback(callback):
    return type("WithCallback", (Tagger,), {"callbacks": lambda self: [callback]})


class StopAt(wellcar.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, run):
        if run.step == self.step:
            os.kill(os.getpid(), signal.SIGTERM)
