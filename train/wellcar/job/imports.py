"""Import large libraries at about half the cost."""

import gc
import importlib
from types import ModuleType


def import_quickly(*names: str) -> ModuleType:
    """Returns the last module. Only for processes of our own: it changes how the garbage collector works.

    Importing torch makes some million objects that live for ever. The collector walks them again and again, as they
    are made and at exit, unless it is told to leave them alone.
    """
    gc.disable()
    try:
        return [importlib.import_module(name) for name in names][-1]
    finally:
        gc.freeze()
        gc.enable()
