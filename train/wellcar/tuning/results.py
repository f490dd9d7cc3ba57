"""Make the best trial's settings, metrics and model the sweep's own."""

import json
import shutil

from wellcar.base import console
from wellcar.base.console import print_metrics
from wellcar.job.job import Job
from wellcar.model.description import DESCRIPTION
from wellcar.report.summary import saved_metrics
from wellcar.tuning.ledger import Ledger, ranked
from wellcar.tuning.schedule import as_flags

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
    # The description goes last: with it, a folder counts as a whole model.
    (job.folders.model / DESCRIPTION).unlink(missing_ok=True)
    _remove_other_trials_files(job, ledger)
    shutil.copytree(
        source / "model",
        job.folders.model,
        ignore=lambda folder, _: [DESCRIPTION] if folder == str(source / "model") else [],
        copy_function=shutil.copyfile,
        dirs_exist_ok=True,
    )
    shutil.copyfile(source / "model" / DESCRIPTION, job.folders.model / DESCRIPTION)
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


def _remove_other_trials_files(job: Job, ledger: Ledger) -> None:
    """An earlier best of another architecture may have left files that a loader would take for this one's."""
    for trial in ledger.trials.values():
        folder = job.folders.output / trial.folder / "model"
        for file in folder.rglob("*"):
            if file.is_file():
                (job.folders.model / file.relative_to(folder)).unlink(missing_ok=True)
