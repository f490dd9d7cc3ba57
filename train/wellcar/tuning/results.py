"""What a sweep leaves: the best trial's model and metrics, and a report of all the trials side by side."""

import json
import math
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from wellcar.base import console
from wellcar.base.console import print_metrics
from wellcar.job.job import Job
from wellcar.journal.events import FILE_NAME
from wellcar.model.replace import DESCRIPTION, list_files, replacing
from wellcar.report import plots
from wellcar.report.page import load_template, write_report
from wellcar.report.plots import BOTTOM, LEFT, RIGHT, TOP, Axis
from wellcar.report.summary import Summary, saved_metrics
from wellcar.settings.sweep import Dimension
from wellcar.tuning.schedule import as_flags
from wellcar.tuning.trials import Ledger, Trial, ranked, read_trials

BEST = "best.json"
FORMAT_VERSION = 1


def publish_best(job: Job, ledger: Ledger, final: bool) -> bool:
    """Returns whether any trial has a model. A sweep that was stopped gets the files, but tells no tracker yet."""
    output, journal = job.folders.output, ledger.journal
    finished = (trial for trial in ranked(ledger.trials.values()) if trial.scored and trial.state == "finished")
    best = next((trial for trial in finished if (output / trial.folder / "model" / DESCRIPTION).exists()), None)
    if best is None:
        return False
    source = output / best.folder
    # An earlier best of another architecture may have left files that a loader would take for this one's.
    stale = {name for trial in ledger.trials.values() for name in list_files(output / trial.folder / "model")}
    with replacing(job.folders.model, stale) as staged:
        shutil.copytree(source / "model", staged, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for name in ("metrics.json", "model_summary.txt"):
        shutil.copyfile(source / name, output / name)
    about = {"trial": best.number, "params": best.params, "metric": best.metric, "value": best.value}
    (output / BEST).write_text(json.dumps({"format_version": FORMAT_VERSION, **about, "folder": best.folder}, indent=1))
    title = "Best" if final else "Best so far"
    console.say(f"{title}: trial {best.number}, {best.metric} {best.value:.4g}, with {as_flags(best.params)}")
    if final:
        metrics = saved_metrics(source)
        journal.append("begin", step=0, monitor=best.metric, mode=best.mode)
        journal.append("params", values={"best": best.params})
        journal.append("tags", values={"sweep.best_trial": str(best.number)})
        journal.append("metrics", step=len(ledger.trials), scope="final", values=metrics)
        for name in (BEST, "metrics.json", "model_summary.txt"):
            journal.artifact(output / name)
        journal.artifact(job.folders.model, "model")
        print_metrics({name: value for name, value in metrics.items() if "_baseline_" not in name})
    return True


@dataclass
class Picture:
    title: str
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[tuple[Trial, list[tuple[float, float]]]] = field(default_factory=list)
    """The best trial is last, and so on top."""


def write_comparison(output: Path, space: Mapping[str, Dimension]) -> None:
    write_report(output, partial(_render, output, space))


def _render(output: Path, space: Mapping[str, Dimension], summary: Summary) -> str:
    template = load_template(Path(__file__).with_name("comparison.html"), {"shown": _shown, "link": quote})
    trials = ranked(read_trials(output / FILE_NAME).values())
    scored = [trial for trial in trials if trial.scored]
    pictures = [_curves(scored), *(_spread(name, item, scored) for name, item in space.items())] if scored else []
    return template.render(
        run=summary,
        ending=summary.attempts[-1],
        trials=trials,
        states=Counter(trial.state for trial in trials),
        best=scored[0] if scored else None,
        names=list(space),
        scores={name: value for name, value in summary.final.items() if name.startswith(("val_", "test_"))},
        pictures=pictures,
        box=plots,
    )


def _curves(trials: Sequence[Trial]) -> Picture:
    first, unit = min(1, *(trial.curve[0][0] for trial in trials)), trials[0].unit
    x = Axis(first, max(trial.curve[-1][0] for trial in trials), LEFT + 8, RIGHT - 8, whole=True)
    y = _objective_axis([value for trial in trials for _, value in trial.curve], trials[0].mode)
    marks = [(trial, [(x(epoch), y(value)) for epoch, value in trial.curve]) for trial in reversed(trials)]
    return Picture(f"{trials[0].metric} by {unit}", unit, x.ticks, y.ticks, marks)


def _spread(name: str, dimension: Dimension, trials: Sequence[Trial]) -> Picture:
    values, logarithmic = dimension.values, dimension.kind.startswith("log")

    def place(value: Any) -> float:
        return values.index(value) if dimension.kind == "choice" else math.log10(value) if logarithmic else value

    if dimension.kind == "choice":
        x = Axis(-0.5, len(values) - 0.5, LEFT, RIGHT)
        ticks = [(x(index), _shown(value)[: max(4, 52 // len(values))]) for index, value in enumerate(values)]
    else:
        x = Axis(place(values[0]), place(values[1]), LEFT + 8, RIGHT - 8, whole=dimension.kind == "randint")
        decades = range(math.ceil(x.low), math.floor(x.high) + 1) if logarithmic else range(0)
        shown = [10.0**power for power in decades[:: len(decades) // 7 + 1]] if len(decades) > 1 else values
        ticks = [(x(place(value)), f"{value:g}") for value in shown] if logarithmic else x.ticks
    y = _objective_axis([trial.value or 0 for trial in trials], trials[0].mode)
    marks = [(trial, [(x(place(trial.params[name])), y(trial.value or 0))]) for trial in reversed(trials)]
    return Picture(f"Best {trials[0].metric} by {name}", name, ticks, y.ticks, marks)


def _objective_axis(values: Sequence[float], mode: str) -> Axis:
    """One wild trial must not flatten all the others, so far worse values are drawn at the edge."""
    ordered = sorted(values, reverse=mode == "max")
    best, middle = ordered[0], ordered[len(ordered) // 2]
    worst = min(ordered[-1], best + 10 * (middle - best), key=lambda end: abs(end - best) or math.inf)
    low, high = sorted((best, worst))
    margin = high / 20 - low / 20
    return Axis(low - margin, high + margin, BOTTOM, TOP)


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
