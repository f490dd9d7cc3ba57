"""Run a schedule's trials on Ray Tune, through its searcher, scheduler and callback interfaces."""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from wellcar.tuning.actor import Resources, TrialSpec, wellcar_trial
from wellcar.tuning.ledger import Trial
from wellcar.tuning.schedule import Schedule


def run_trials(schedule: Schedule, resources: Resources, python: str | None, scratch: Path) -> None:
    trials: dict[str, Trial] = {}
    specs: dict[str, Any] = {}
    errors: list[Exception] = []

    @contextlib.contextmanager
    def ours() -> Iterator[None]:
        """Tune would blame the trial for an error here, such as a full disk, and go on without a word."""
        try:
            yield
        except Exception as error:
            errors.append(error)

    class Next(Searcher):  # type: ignore[misc]
        def suggest(self, trial_id: str) -> Any:
            if schedule.running < resources.slots and (started := schedule.start_next()):
                trials[trial_id], job = started
                spec = TrialSpec(
                    job=job,
                    params=trials[trial_id].params,
                    resources=resources,
                    python=python,
                    directory=Path.cwd(),
                    stop_timeout=schedule.deadline.timeout,
                )
                specs[trial_id] = ray.put(spec)
                return {"spec": specs[trial_id]}
            return None if schedule.running else self.FINISHED

        def on_trial_complete(self, *args: Any, **kwargs: Any) -> None:
            """`Endings` hears of it too, and is told more."""

    class Verdicts(FIFOScheduler):  # type: ignore[misc]
        def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> Any:
            goes_on = "value" not in result or schedule.goes_on(trials[trial.trial_id], result)
            return self.CONTINUE if goes_on else self.STOP

    class Endings(tune.Callback):  # type: ignore[misc]
        def on_trial_complete(self, trial: Any, **info: Any) -> None:
            with ours():
                schedule.ended(trials.pop(trial.trial_id), trial.last_result)

        def on_trial_error(self, trial: Any, **info: Any) -> None:
            with ours():
                if trial.trial_id in trials:
                    schedule.died(trials.pop(trial.trial_id), *_cause(trial.error_file))

        def on_step_end(self, **info: Any) -> None:
            if errors:
                raise errors[0]
            schedule.heed_signals()

    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    # Not Tuner, which pickles the searcher for a resume of its own.
    tune.run(
        wellcar_trial,
        name="sweep",
        search_alg=Next(),
        scheduler=Verdicts(),
        callbacks=[Endings()],
        num_samples=-1,
        resources_per_trial={"cpu": resources.cpus, "gpu": resources.gpus},
        storage_path=str(scratch / "tune"),
        trial_dirname_creator=lambda trial: str(trial.trial_id),
        reuse_actors=True,
        raise_on_failed_trial=False,
        verbose=0,
    )


def _cause(error_file: str | None) -> tuple[str, str]:
    """A message and its details. Whatever befalls the trial's worker comes as a result, and not this way."""
    details = re.sub(r"\x1b\[[\d;]*m", "", Path(error_file).read_text(errors="replace") if error_file else "").strip()
    last = details.rpartition("\n")[2][:400]
    return f"Ray could not run the trial, or lost its machine. Every node needs the same wellcar. {last}", details
