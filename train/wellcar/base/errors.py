"""Failures that explain themselves, and the exit code of each."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class JobError(Exception):
    """A failure whose message is the whole story, so it is shown without a traceback."""

    exit_code = 1


class UserError(JobError):
    """The settings or the data are wrong. The message says what, where and what to do."""

    exit_code = 2


class Diverged(JobError):
    """The loss or the weights are no longer finite."""

    def __init__(self, cause: str, step: int | None = None) -> None:
        """`step` is the first whose loss was not finite, or would not have been."""
        super().__init__(cause)
        self.cause, self.step = cause, step
        self.advice = "Lower lr, set clip_norm, or look for missing or huge values in the data."

    def followed_by(self, sentence: str) -> "Diverged":
        return Diverged(f"{self.cause} {sentence}", self.step)

    def __str__(self) -> str:
        return f"{self.cause} {self.advice}"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, with its leading space, or nothing."""
    return "".join(f" Did you mean {nearest!r}?" for nearest in difflib.get_close_matches(word, list(known), n=1))


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {error.name}, which is not installed. Run: pip install 'wellcar[{extra}]'"
        ) from None
