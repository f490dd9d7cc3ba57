"""What users' code has changed since the job was built: frozen weights, modes, plain attributes and schedulers.

Only differences are saved, so whatever nobody changed is as the resuming process has built it.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.engine.checkpoint.attributes import Description, attributes, hooks, module_attributes
from wellcar.engine.checkpoint.schedulers import Schedulers
from wellcar.engine.optimizers import param_groups

_Key = tuple[str, str, str]
"""A kind, the name of the module, parameter or scheduler, and that of the attribute."""
_Facts = dict[_Key, Any]
_TRAINED, _MODULE, _SCHEDULER = "trained", "module", "scheduler"
# These can be compared, but not put back.
_SHAPE, _CODE, _DATA = "shape", "code", "data"
_ABSENT = object()


class Changes:
    def __init__(
        self,
        model: nn.Module,
        optimizers: Mapping[str, torch.optim.Optimizer],
        parameters: Callable[[], Mapping[str, torch.Tensor]],
        by_user: bool,
    ) -> None:
        """Unless `by_user` says that callbacks or a step of the user's run, only the parameters are looked at."""
        self._model, self._optimizers, self._parameters, self._by_user = model, optimizers, parameters, by_user
        self._schedulers = Schedulers(optimizers)
        lazy = {name for name, parameter in model.named_parameters() if nn.parameter.is_lazy(parameter)}
        self._lazy = lazy | {name.rpartition(".")[0] for name in lazy}
        self._first = self._facts()
        self._at_start: _Facts | None = None
        """What `on_start` changed when the job began."""
        self._waiting: Mapping[str, Any] | None = None
        self._loaded_into: Mapping[str, torch.Tensor] = {}
        self._started = False
        self._warned: set[str] = set()

    def find_schedulers(self) -> list[Any]:
        if self._by_user:
            self._schedulers.search(lambda scheduler: repr(attributes(scheduler, private=False)))
        return list(self._schedulers.found.values())

    def resumed_schedulers(self) -> list[Any]:
        """Those that are about to get a checkpoint's state."""
        names = self._waiting["schedulers"] if self._waiting else ()
        return [scheduler for name, scheduler in self._schedulers.found.items() if name in names]

    def state_dict(self) -> dict[str, Any]:
        self.find_schedulers()
        changed = self._differences(self._facts())
        if self._waiting:  # `run.save` in `on_start`, before the checkpoint's changes have been put back.
            new = {key: value for key, value in self._new_at_start(changed).items() if key[0] != _SCHEDULER}
            return {**self._waiting, "changed": self._waiting["changed"] | new}
        self._warn_ahead(changed)
        return {"changed": changed, "at_start": self._at_start or {}, "schedulers": list(self._schedulers.found)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Before the start, this waits for the end of `starting`, so that `on_start` does no change twice."""
        self._at_start = state["at_start"]
        if self._started:
            self._restore(state, self._facts(), keep={})
        else:
            self._waiting, self._loaded_into = state, dict(self._model.named_parameters())

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Around `on_start`. On resume, a value that it sets holds, unless it set the same when the job began."""
        yield
        now, self._started = self._facts(), True
        self._first |= {key: value for key, value in now.items() if key[0] == _SCHEDULER}
        changed = self._differences(now)
        if self._at_start is None:
            self._at_start = changed
        if self._waiting:
            self._restore(self._waiting, now, keep=self._new_at_start(changed))
            parameters = self._model.named_parameters()
            if replaced := [name for name, one in parameters if self._loaded_into.get(name, one) is not one]:
                self._warn(f"on_start has replaced {replaced[0]}, which so loses the checkpoint's weights.")
        self._waiting, self._loaded_into = None, {}

    def check_shapes(self, state: Mapping[str, Any] | None) -> None:
        """Why a checkpoint's weights do not fit the model, if a callback is the cause."""
        now, then = self._facts(), self._first | (state["changed"] if state else {})
        if other := sorted(key[1] for key in now | then if key[0] == _SHAPE and now.get(key) != then.get(key)):
            raise UserError(
                f"The checkpoint does not fit the model, since {other[0]} was added, removed or resized during "
                "training. Build the model with all its layers, and start over with --fresh."
            ) from None

    def _facts(self) -> _Facts:
        facts: _Facts = {}
        for name, parameter in self._parameters().items():
            facts[_TRAINED, name, "requires_grad"] = parameter.requires_grad
        if not self._by_user:
            return facts
        for name, parameter in self._model.named_parameters():
            if name not in self._lazy:
                facts[_SHAPE, name, ""] = list(parameter.shape)
                facts[_CODE, name, "hooks"] = hooks(parameter)
        for name, optimizer in self._optimizers.items():
            facts[_CODE, f"optimizer {name}".strip(), "hooks"] = hooks(optimizer)
        for name, module in self._model.named_modules():
            if name not in self._lazy:
                facts[_CODE, name, "class"] = type(module).__name__
            facts[_CODE, name, "hooks"] = hooks(module)
            for attribute, value in module_attributes(module).items():
                if isinstance(value, Description):
                    facts[_CODE if value.is_code else _DATA, name, attribute] = value.text
                else:
                    facts[_MODULE, name, attribute] = value
        for name, scheduler in self._schedulers.found.items():
            for attribute, value in attributes(scheduler, private=True).items():
                if not isinstance(value, Description):
                    facts[_SCHEDULER, name, attribute] = value
        return facts

    def _differences(self, now: _Facts) -> _Facts:
        gone = {key: None for key in self._first if key[0] in (_SHAPE, _CODE) and key not in now}
        return gone | {key: value for key, value in now.items() if self._first.get(key, _ABSENT) != value}

    def _new_at_start(self, changed: _Facts) -> _Facts:
        return {key: value for key, value in changed.items() if (self._at_start or {}).get(key, _ABSENT) != value}

    def _restore(self, state: Mapping[str, Any], now: _Facts, keep: _Facts) -> None:
        wanted = self._first | state["changed"] | keep
        self._put_back(wanted, now)
        # Parents come first, and a parent's call also sets its children.
        for name, module in self._model.named_modules():
            mode = wanted.get((_MODULE, name, "training"), module.training)
            if module.training != mode:
                module.train(mode)
        now = self._facts()
        lost = [key for key in wanted | now if key[0] == _CODE and (wanted.get(key) or None) != (now.get(key) or None)]
        self._warn_of(lost, "is not as it was at the checkpoint, which cannot hold it. Make the change in on_start too")
        for name in set(state["schedulers"]) - set(self._schedulers.found):
            self._warn(
                f"The job had a {name} at the checkpoint, and has none now, so its state is not restored. "
                "Make it before training or in on_start, unless a callback's state_dict holds it."
            )

    def _put_back(self, wanted: _Facts, now: _Facts) -> None:
        owners: dict[str, Mapping[str, Any]] = {
            _TRAINED: self._parameters(),
            _MODULE: dict(self._model.named_modules()),
            _SCHEDULER: self._schedulers.found,
        }
        other = [key for key in wanted | now if wanted.get(key, _ABSENT) != now.get(key, _ABSENT)]
        replaced = {name for kind, name, attribute in other if (kind, attribute) == (_CODE, "class")}
        with_other_data = {name for kind, name, _ in other if kind == _DATA}
        # These began as plain values, such as None, and were something else at the checkpoint.
        outdated = {(_MODULE, *key[1:]) for key in wanted.keys() - self._first.keys() if key[0] in (_DATA, _CODE)}
        doubtful = []
        for key in other:
            kind, name, attribute = key
            value = wanted.get(key, _ABSENT)
            if name not in owners.get(kind, ()) or name in replaced or attribute == "training" or key in outdated:
                continue
            if kind == _MODULE and name in with_other_data and not isinstance(value, float):
                # Such as the length of a cache: put back without the cache, it would be a lie.
                doubtful.append(key)
            elif value is not _ABSENT:
                setattr(owners[kind][name], attribute, copy.deepcopy(value))
            elif kind == _MODULE:
                delattr(owners[kind][name], attribute)
        self._warn_of(doubtful, "is not restored, since it may describe a tensor that no checkpoint holds")

    def _warn_ahead(self, changed: _Facts) -> None:
        if shapes := [name for kind, name, _ in changed if kind == _SHAPE]:
            self._warn(
                f"{shapes[0]} was added, removed or resized during training. Checkpoints are loaded into the model "
                "as it is built, so this job may not be able to resume. Build the model with all its layers."
            )
        held = {parameter for group in param_groups(self._optimizers) for parameter in group["params"]}
        unfrozen = {name for (kind, name, _), value in changed.items() if kind == _TRAINED and value}
        if idle := [name for name, one in self._parameters().items() if name in unfrozen and one not in held]:
            self._warn(f"{idle[0]} has been unfrozen, but no optimizer holds it. Add it with add_param_group.")

    def _warn_of(self, keys: list[_Key], problem: str) -> None:
        if keys:
            _, name, attribute = keys[0]
            more = f" The same goes for {len(keys) - 1} more." if keys[1:] else ""
            self._warn(f"`{attribute}` of {name or 'the model'} {problem}.{more}")

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            console.warn(text)
