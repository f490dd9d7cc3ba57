"""The `sweep` section of a job file. `tune` runs it, and `check` finds its mistakes."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from wellcar.base.errors import UserError, did_you_mean
from wellcar.base.secrets import is_secret
from wellcar.settings.schema import Settings, affects_result
from wellcar.settings.values import Model, canonical, merge, validate

RANGES = ("uniform", "loguniform", "randint", "lograndint")
NO_OBJECTIVE = "A sweep compares trials on validation data, and there is none. Give some, or monitor loss."
_EXAMPLE = "sweep: {trials: 8, space: {lr: {loguniform: [1e-4, 1e-1]}, batch_size: [64, 256]}}"
_FIXED = ("task", "target", "monitor", "monitor_mode")


class SweepSettings(Model):
    space: dict[str, Any] = Field(description="For each setting, a list of choices or a range.")
    trials: int = Field(8, ge=1, description="How many trials to run.")
    metric: str | None = Field(None, description="The objective. Default: `monitor`.")
    mode: Literal["min", "max"] | None = Field(None, description="Default: told from the metric's name.")
    stop_early: bool = Field(True, description="Whether ASHA stops weak trials.")
    grace_epochs: int = Field(
        1, ge=1, description="Epochs, or evaluations with `eval_every`, that a trial gets before it can be stopped."
    )
    parallel: int | None = Field(None, ge=1, description="Most trials at once. Default: as many as fit.")
    gpus_per_trial: float | None = Field(None, ge=0, le=1, description="Default: 1 where there are GPUs.")
    cpus_per_trial: int | None = Field(None, ge=1, description="Default: an equal share.")
    address: str | None = Field(None, description="A Ray cluster, as `HOST:PORT` or `auto`. Default: start one here.")


@dataclass(frozen=True)
class Dimension:
    kind: str
    """`choice`, or one of RANGES."""
    values: tuple[Any, ...]
    """The choices, or the lowest and the highest value that can be drawn."""


@dataclass(frozen=True)
class Sweep:
    settings: SweepSettings
    space: Mapping[str, Dimension]

    @property
    def objective(self) -> dict[str, str]:
        """As the settings of each trial."""
        given = {"monitor": self.settings.metric, "monitor_mode": self.settings.mode}
        return {name: value for name, value in given.items() if value}


def objective_from(given: Mapping[str, Any]) -> dict[str, Any]:
    """The command line's `monitor` and `monitor_mode`, as overrides of the section. A mode belongs to its metric."""
    named = {canonical(name): value for name, value in given.items()}
    if not named.keys() & {"monitor", "monitor_mode"}:
        return {}
    chosen = validate(Settings, {name: named[name] for name in ("monitor", "monitor_mode") if name in named})
    mode = {"mode": None if chosen.monitor_mode == "auto" else chosen.monitor_mode}
    return {"metric": chosen.monitor, **mode} if chosen.monitor else mode


def read_sweep(section: Any, overrides: Mapping[str, Any] | None = None) -> Sweep:
    if not isinstance(section, dict) or not isinstance(section.get("space"), dict) or not section["space"]:
        raise UserError(f"A sweep needs a search space in the job file, such as:\n{_EXAMPLE}")
    known = SweepSettings.model_fields
    for name in map(str, section):
        if canonical(name) not in known:
            raise UserError(
                f"The sweep section has no {name!r}.{did_you_mean(name, known)} It takes {', '.join(known)}."
            )
    space = {canonical(str(name)): _dimension(str(name), entry) for name, entry in section["space"].items()}
    # As text, since to `validate` a bare True is a flag that lacks its value.
    values = {name: json.dumps(value) if isinstance(value, bool) else value for name, value in section.items()}
    return Sweep(validate(SweepSettings, merge(values, {"space": space}, overrides or {})), space)


def check_space(sweep: Sweep, kind: type[Settings], values: Mapping[str, Any], optional: Collection[str]) -> None:
    """Try every choice, and both ends of every range, on the task's settings."""
    first = {name: dimension.values[0] for name, dimension in sweep.space.items()}
    for name, dimension in sweep.space.items():
        field = kind.model_fields.get(name)
        if field and dimension.kind.endswith("uniform") and field.annotation in (int, int | None):
            raise UserError(f"sweep.space.{name}: this is a whole number. Use randint, lograndint or a list.")
        for value in dimension.values:
            try:
                validate(kind, merge(values, sweep.objective, first, {name: value}), optional=optional)
            except UserError as error:
                raise UserError(f"In the sweep: {error}") from None


def _dimension(name: str, entry: Any) -> Dimension:
    key, where = canonical(name), f"sweep.space.{name}"
    if key in _FIXED or is_secret(key) or not (affects_result(key) or key in ("epochs", "max_steps")):
        raise UserError(f"{where}: all trials must share this setting. Put it under `settings`.")
    kind, values = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else ("choice", entry)
    if kind not in ("choice", *RANGES) or not isinstance(values, list) or not values:
        raise UserError(
            f"{where}: give a list of choices, or a range such as {{uniform: [0, 0.5]}}. "
            f"The ranges are {', '.join(RANGES)}."
        )
    if kind == "choice":
        spelled = {json.dumps(value, sort_keys=True, default=str): value for value in values}
        return Dimension(kind, tuple(spelled.values()))
    whole = kind.endswith("int")
    numbers = all(type(end) in ((int,) if whole else (int, float)) and math.isfinite(end) for end in values)
    if len(values) != 2 or not numbers or values[0] >= values[1]:
        raise UserError(f"{where}: {kind} takes two {'whole ' * whole}numbers, the lower first, not {values}.")
    if kind.startswith("log") and values[0] <= 0:
        raise UserError(f"{where}: {kind} must start above 0.")
    # As in Ray Tune and AzureML, randint leaves out its upper end.
    return Dimension(kind, (values[0], values[1] - 1) if whole else (float(values[0]), float(values[1])))
