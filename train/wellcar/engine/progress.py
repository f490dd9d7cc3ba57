"""Show how far training is: a bar on a terminal, plain timed lines in a log."""

import contextlib
import sys
import time
from datetime import timedelta
from typing import Any

from wellcar.job import console

_LINE_SECONDS = 30


class Progress:
    def __init__(self, total: int | None, epochs: int | None, bar: bool) -> None:
        self._total, self._epochs, self._wants_bar = total, epochs, bar
        self._bar: Any = None
        self._first: tuple[float, int] | None = None
        self._last_line = time.monotonic()

    def label(self, epoch: int) -> str:
        return f"Epoch {epoch}/{self._epochs}" if self._epochs else f"Epoch {epoch}"

    def show(self, epoch: int, step: int, loss: float, token_rate: float | None = None) -> None:
        now = time.monotonic()
        # Speed counts from the first showing, which leaves out start-up and compilation.
        began, first = self._first = self._first or (now, step)
        text = f"loss {loss:.4g}"
        if step > first:
            speed = (step - first) / (now - began)
            text += f", {speed:.{0 if speed >= 100 else 2}f} steps/s"
            if token_rate:
                text += f", {token_rate:,.0f} tokens/s"
            if self._total:
                text += f", {timedelta(seconds=round((self._total - step) / speed))} left"
        if self._wants_bar:
            # A terminal that has been closed must not keep the stop that follows from saving.
            with contextlib.suppress(OSError):
                self._bar = self._bar or self._open()
                self._bar.update(self._bar.task_ids[0], description=self.label(epoch), completed=step, text=text)
                self._bar.refresh()
        elif now - self._last_line >= _LINE_SECONDS:
            self._last_line = now
            console.say(f"{self.label(epoch)}, step {step}{f'/{self._total}' if self._total else ''}: {text}")

    def hide(self) -> None:
        """Clear the bar, so that what is printed next starts a line."""
        if self._bar:
            with contextlib.suppress(OSError):
                self._bar.stop()
            self._bar = None

    def _open(self) -> Any:
        from rich import progress
        from rich.console import Console

        bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.fields[text]}"),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        )
        bar.add_task("", total=self._total, text="")
        bar.start()
        return bar
