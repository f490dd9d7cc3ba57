"""A job's optimizers as checkpoints hold them: their state, their groups and their place in the schedule."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from wellcar.base.errors import UserError
from wellcar.engine.checkpoint.dealing import Dealer
from wellcar.engine.checkpoint.groups import Groups, Layout, arrange, idle_as_a_group
from wellcar.engine.distributed.parallel import Parallel
from wellcar.engine.optimizers import fit_state, param_groups
from wellcar.engine.schedule import Schedule

_Options = dict[tuple[str, int, str], Any]
"""The groups' numbers, by the optimizer's name, the group's place and the option's name."""


class OptimizerStates:
    """Every rank has one, and calls it alike."""

    def __init__(self, parallel: Parallel, optimizers: Mapping[str, Optimizer], schedule: Schedule) -> None:
        self._optimizers, self._schedule, self._world = optimizers, schedule, parallel.world
        self.groups = Groups(parallel.model, optimizers)
        self._first = self.groups.layouts()
        self._outside = [parameter for parameter in self.groups.outside if parameter.requires_grad]
        groups = param_groups(optimizers)
        self._rates: dict[str, Any] = {"lr": parallel.task.settings.lr, "peaks": [float(one["lr"]) for one in groups]}
        self._first_group = {parameter: index for index, group in enumerate(groups) for parameter in group["params"]}
        self._started = False
        self._before_start: _Options = {}
        self._set_at_start: _Options | None = None
        """What `on_start` changed when the job began: each value before and after."""
        self._regrouped_at_start = False
        self._waiting: Mapping[str, Any] = {}
        """A checkpoint's parts, until they are put into the optimizers."""

    def sharded_parts(self) -> dict[str, Callable[[], Any]]:
        return self._or_waiting({_key(name): partial(_state_of, one) for name, one in self._optimizers.items()})

    def replicated_parts(self) -> dict[str, Callable[[], Any]]:
        parts = {"rates": lambda: self._rates, "schedule": self._schedule.state_dict, "groups": self._changes}
        return {"outside": lambda: self._outside, **self._or_waiting(parts)}

    def load(self, checkpoint: Mapping[str, Any], dealer: Dealer) -> None:
        """Groups that have changed wait for the end of `starting`, since `on_start` may add them again."""
        small = self._world.broadcast({name: checkpoint.get(name) for name in self.replicated_parts()})
        changes = small["groups"] or {}
        layouts = changes.get("layouts") or self._first
        parameters, saved = self.groups.parameters(), {}
        for name in self._optimizers:
            outline = dealer.outline(checkpoint.get(_key(name)))
            _check_fits(name, outline, layouts.get(name))
            likes = dict(enumerate(parameters.get(key or "") for group in layouts[name] for key in group))
            # Some optimizers also keep state under a name.
            state = {index: dealer.deal(entry, likes.get(index)) for index, entry in outline["state"].items()}
            saved[_key(name)] = {"state": state, "param_groups": dealer.deal(outline["param_groups"], None)}
        for parameter, value in zip(self._outside, small["outside"] or [], strict=False):
            parameter.data.copy_(value)
        self._set_at_start = changes.get("set_at_start", {})
        self._regrouped_at_start = changes.get("regrouped_at_start", False)
        self._waiting = small | saved
        if self._started or not changes.get("layouts"):
            self._catch_up()
        self._before_start = self._options()

    @contextlib.contextmanager
    def starting(self, schedulers: Callable[[], Iterable[Any]]) -> Iterator[None]:
        """Around `on_start`. On resume, it is undone where it only repeats what it did when the job began."""
        self._before_start = self._options()
        yield
        before, self._started = self._before_start, True
        changed = {key: value for key, value in self._options().items() if key in before and value != before[key]}
        if self._set_at_start is None:
            self._set_at_start = {key: (before[key], value) for key, value in changed.items()}
            self._regrouped_at_start = self.groups.layouts() != self._first
            return
        scheduled = self._set_by(schedulers()) if changed else set()
        repeated = {
            key
            for key, value in changed.items()
            if key[:2] in scheduled or _repeats((before[key], value), self._set_at_start.get(key))
        }
        self._set({key: before[key] for key in repeated})
        self._catch_up()
        self._set({key: value for key, value in changed.items() if key not in repeated})

    def _or_waiting(self, parts: Mapping[str, Callable[[], Any]]) -> dict[str, Callable[[], Any]]:
        """`run.save` in `on_start` must pass on what has been loaded, even if the optimizers do not have it yet."""

        def current(name: str) -> Any:
            return self._waiting[name] if self._waiting else parts[name]()

        return {name: partial(current, name) for name in parts}

    def _changes(self) -> dict[str, Any]:
        layouts, stored = self.groups.layouts(), set(self._outside)
        stepped = {key for optimizer in self._optimizers.values() for key in optimizer.state}
        return {
            "layouts": layouts if layouts != self._first or self._regrouped_at_start else None,
            "values": {
                name: parameter
                for name, parameter in self.groups.beside_the_model().items()
                if parameter not in stored and (parameter.requires_grad or parameter in stepped)
            },
            "set_at_start": self._set_at_start or {},
            "regrouped_at_start": self._regrouped_at_start,
        }

    def _catch_up(self) -> None:
        saved, self._waiting = self._waiting, {}
        if not saved:
            return
        parameters, present, changes = self.groups.parameters(), self.groups.layouts(), saved["groups"] or {}
        layouts, values = changes.get("layouts") or self._first, changes.get("values", {})
        wanted = [key for name in self._optimizers for group in layouts[name] for key in group if key]
        for key in [*wanted, *values]:
            if key not in parameters or values.get(key, parameters[key]).shape != parameters[key].shape:
                raise UserError(
                    f"The checkpoint's optimizer trains a parameter that this process lacks ({key}): a callback added "
                    "it. Make it a part of the model from the start, or add it to the optimizer again in on_start."
                )
        for key, value in values.items():
            parameters[key].data.copy_(value)
        for name, optimizer in self._optimizers.items():
            layout, state = layouts[name], saved[_key(name)]
            if layout != present[name] or layout[-1] or any(None in group for group in layout):
                state = arrange(optimizer, layout, parameters, state)
            _load(optimizer, state)
            del optimizer.param_groups[len(layout) - 1 :]
        self._schedule.load_state_dict(saved["schedule"])
        self._rescale(saved["rates"])

    def _rescale(self, earlier: Mapping[str, Any] | None) -> None:
        """A job that goes on from one which diverged has just loaded that job's learning rates."""
        if not earlier or earlier["lr"] == self._rates["lr"]:
            return
        for group in param_groups(self._optimizers):
            origins = (self._first_group[one] for one in group["params"] if one in self._first_group)
            index = next(origins, 0)
            if earlier["peaks"][index]:
                self._schedule.rescale(group, earlier["peaks"][index], self._rates["peaks"][index])

    def _options(self) -> _Options:
        return {
            (name, index, option): value.item() if isinstance(value, torch.Tensor) else value
            for name, optimizer in self._optimizers.items()
            for index, group in enumerate(optimizer.param_groups)
            for option, value in group.items()
            if isinstance(value, float | int | tuple) or (isinstance(value, torch.Tensor) and value.numel() == 1)
        }

    def _set(self, options: _Options) -> None:
        for (name, index, option), value in options.items():
            for group in self._optimizers[name].param_groups[index : index + 1]:
                if isinstance(group.get(option), torch.Tensor):
                    group[option].fill_(value)
                else:
                    group[option] = value

    def _set_by(self, schedulers: Iterable[Any]) -> set[tuple[str, int]]:
        """The groups that have a scheduler's last rate. It sets one when it is made, and when it is wound forward."""
        return {
            (name, index)
            for scheduler in schedulers
            for name, optimizer in self._optimizers.items()
            if scheduler.optimizer is optimizer and hasattr(scheduler, "get_last_lr")
            for index, (group, rate) in enumerate(zip(optimizer.param_groups, scheduler.get_last_lr(), strict=False))
            if group["lr"] == rate != self._before_start.get((name, index, "lr"))
        }


def forget_first_rates(saved: dict[str, Any]) -> None:
    """For `Run.restore`. The optimizer goes on as it was saved, whatever `lr` is now, and a schedule from today's."""
    saved.pop("rates", None)
    schedule = saved.get("schedule")
    if schedule and not schedule["user_sets_rates"] and not saved["groups"]["layouts"]:
        keys = [key for key in saved if key.partition(" ")[0] == "optimizer"]
        rates = [group["lr"] for key in keys for group in saved[key]["param_groups"]]
        if rates == [rate and rate["written"] for rate in schedule["rates"]]:
            del saved["schedule"]


def _key(name: str) -> str:
    return f"optimizer {name}" if name else "optimizer"


def _state_of(optimizer: Optimizer) -> dict[str, Any]:
    with idle_as_a_group(optimizer):
        return optimizer.state_dict()


def _check_fits(name: str, saved: Mapping[str, Any] | None, layout: Layout | None) -> None:
    if saved is None or layout is None:
        raise UserError(f"The checkpoint holds no {_key(name)}. Make the same optimizers, or start over with --fresh.")
    sizes = [len(group["params"]) for group in saved["param_groups"]]
    expected = [len(group) for group in (layout if layout[-1] else layout[:-1])]
    if sizes != expected:
        raise UserError(
            f"The groups of the checkpoint's {_key(name)} have {sizes} parameters, and this one's have {expected}. "
            "Make it with the same groups, or start over with --fresh."
        )


def _load(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    groups = []
    for old, new in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        # Whether the step is fused depends on this machine, not on the one that saved it.
        groups.append(old | {key: new[key] for key in ("fused", "foreach") if key in new})
    tensors = [group.get("lr") for group in optimizer.param_groups]
    optimizer.load_state_dict({"state": saved["state"], "param_groups": groups})
    for group, tensor in zip(optimizer.param_groups, tensors, strict=True):
        if isinstance(tensor, torch.Tensor) and isinstance(group["lr"], torch.Tensor):
            # It keeps its device, and its address, which a captured step knows it by.
            group["lr"] = tensor.copy_(group["lr"])
    _undo_casts(optimizer, saved["state"])
    fit_state(optimizer)


def _undo_casts(optimizer: Optimizer, saved: Mapping[Any, Any]) -> None:
    """`load_state_dict` gives counters and NAdam's product their parameter's type, and garbles text."""
    for index, parameter in enumerate(one for group in optimizer.param_groups for one in group["params"]):
        entry = saved.get(index)
        for name, old in entry.items() if isinstance(entry, dict) else ():
            new = optimizer.state[parameter].get(name)
            if isinstance(old, str):
                optimizer.state[parameter][name] = old
            elif name != "step" and isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
                is_like_the_weight = old.shape == parameter.shape and old.is_floating_point()
                if old.dtype != new.dtype and not is_like_the_weight:
                    optimizer.state[parameter][name] = old.to(new.device)


def _repeats(change: tuple[Any, Any], first: tuple[Any, Any] | None) -> bool:
    """Whether it gives the value that the `first` change gave, or multiplies by the same."""
    if first is None:
        return False
    is_numeric = all(isinstance(value, float) for value in (*change, *first))
    return change[1] == first[1] or (is_numeric and math.isclose(change[1] * first[0], first[1] * change[0]))
