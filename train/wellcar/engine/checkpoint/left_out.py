"""Notice a network or an optimizer that a task keeps to itself and trains, which a resume would start anew."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from wellcar.base import console
from wellcar.engine.distributed.drift import checksums
from wellcar.engine.distributed.parallel import Parallel


class LeftOut:
    def __init__(self, parallel: Parallel, optimizers: Collection[Optimizer]) -> None:
        self._parallel, self._optimizers = parallel, optimizers
        self._sums: dict[str, dict[str, int]] = {}
        self._named: set[str] = set()

    def check(self) -> None:
        """A network shows at the second call, since one that never changes needs no checkpoint."""
        task, saved = self._parallel.task, set(self._parallel.every_parameter())
        for attribute, value in vars(task).items():
            items = list(_items(value))
            if attribute in self._named or not items:
                continue
            held = (one for item in items if isinstance(item, nn.Module) for one in item.parameters())
            sums = checksums({str(index): one for index, one in enumerate(held) if one not in saved})
            earlier, self._sums[attribute] = self._sums.get(attribute, sums), sums
            if sums != earlier or any(map(self._has_state_of_its_own, items)):
                self._named.add(attribute)
                console.warn(
                    f"{type(task).__name__}.{attribute} changes in training, but is in no checkpoint, so a resumed job "
                    "would not have it as it was. Put every network in model(), and return every optimizer from "
                    "optimizer(), in a dict."
                )

    def _has_state_of_its_own(self, item: object) -> bool:
        """A wrapper, such as Lookahead, may save the optimizer that it holds."""
        wrapped = [one for optimizer in self._optimizers for one in (optimizer, *vars(optimizer).values())]
        return isinstance(item, Optimizer) and bool(item.state) and not any(item is one for one in wrapped)


def _items(value: Any) -> Iterator[nn.Module | Optimizer]:
    """A list or a dict is read only up to its first other item, since it may be a whole dataset."""
    group = value if type(value) in (list, tuple) else [value]
    for item in value.values() if type(value) is dict else group:
        if not isinstance(item, nn.Module | Optimizer):
            return
        yield item
