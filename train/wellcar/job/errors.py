"""Failures that explain themselves, and the exit code of each."""

import importlib
from types import ModuleType


class JobError(Exception):
    """A failure whose message is the whole story, so it is shown without a traceback."""

    exit_code = 1


class UserError(JobError):
    """The settings or the data are wrong. The message says what, where and what to do."""

    exit_code = 2


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {error.name}, which is not installed. Run: pip install 'wellcar[{extra}]'"
        ) from None
