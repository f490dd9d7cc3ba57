"""Find the user's learning-rate schedulers. An optimizer does not know its own, and they may be held anywhere."""

import gc
import itertools
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch


class Schedulers:
    def __init__(self, optimizers: Mapping[str, torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers
        self.found = weakref.WeakValueDictionary[str, Any]()
        """By a name that the next process gives them too."""
        self._counts: list[int] = []

    def search(self, describe: Callable[[Any], str]) -> None:
        """It looks at every object of the process, so only if an optimizer has gained or lost a reference."""
        if self._count() != self._counts:
            self._search(describe)
            self._counts = self._count()

    def _count(self) -> list[int]:
        return [len(self.found), *map(sys.getrefcount, self._optimizers.values())]

    def _search(self, describe: Callable[[Any], str]) -> None:
        """Those of one class are numbered in the order of `describe`."""
        holders = gc.get_referrers(*self._optimizers.values())
        if attributes := [item for item in holders if type(item) is dict and "optimizer" in item]:
            holders += gc.get_referrers(*attributes)
        for scheduler in sorted(filter(_is_scheduler, holders), key=describe):
            for name, optimizer in self._optimizers.items():
                if vars(scheduler).get("optimizer") is optimizer and scheduler not in self.found.values():
                    label = type(scheduler).__name__ + (f" of {name}" if name else "")
                    labels = itertools.chain([label], (f"{label} ({count})" for count in itertools.count(2)))
                    self.found[next(one for one in labels if one not in self.found)] = scheduler


def _is_scheduler(item: object) -> bool:
    """timm's do not derive from torch's."""
    return any(kind.__name__.endswith("Scheduler") for kind in type(item).__mro__) and hasattr(item, "__dict__")
