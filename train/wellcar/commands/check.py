"""`wellcar check`: find a job's mistakes before it is paid for. It starts no run, and writes only to scratch."""

import ast
import dataclasses
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.base.secrets import redact
from wellcar.commands.reference import settings_help
from wellcar.job.code import local_modules
from wellcar.job.job import Cluster, Job
from wellcar.settings.arguments import parse_arguments, with_job_file
from wellcar.settings.job_file import read_job_file
from wellcar.settings.sweep import NO_OBJECTIVE, Sweep, objective_from, read_sweep
from wellcar.settings.values import merge
from wellcar.staging import resolve as staging
from wellcar.staging.request import Request, read_request
from wellcar.staging.requirements import installed_requirements
from wellcar.storage.s3 import is_s3
from wellcar.supervisor.hosts import Hosts
from wellcar.supervisor.monitor import Watch
from wellcar.supervisor.outcome import Outcome, explain, report_failure, stopped_by
from wellcar.supervisor.ranks import check_gpus, count_processes, fit_processes, gpu_defaults, rank_environments
from wellcar.supervisor.stop import Interrupted, Signals
from wellcar.supervisor.workers import crew
from wellcar.tracking.relay.plan import plan_tracking
from wellcar.worker.dry_run import FILE_NAME, Findings


def main(argv: Sequence[str]) -> int:
    if {"--help", "-h"} & set(argv[: argv.index("--") if "--" in argv else None]):
        print(settings_help("check"))
        return 0
    signals = Signals()
    with tempfile.TemporaryDirectory(prefix="wellcar-", ignore_cleanup_errors=True) as scratch:
        try:
            signals.listen()
            outcome = _check(with_job_file(argv), Path(scratch), signals)
        except Interrupted:
            outcome = stopped_by(signals.number)
        except Exception as error:
            outcome = explain(error, [Path(scratch)])
        signals.interrupts = False
    if outcome.status == "failed":
        report_failure(outcome, None)
    return outcome.code


def _check(argv: Sequence[str], scratch: Path, signals: Signals) -> Outcome:
    request = read_request(argv, os.environ)
    config = request.settings.config
    section = read_job_file(config).sections.get("sweep") if config and not request.settings.script else None
    sweep = None if section is None else read_sweep(section, objective_from(parse_arguments(argv).values))
    # Other hosts are not waited for: this one rehearses alone.
    request = dataclasses.replace(
        request, cluster=Cluster(), values=merge(request.values, _first_trial(sweep, request))
    )
    staging.check_early(request)
    gpus, driver = check_gpus(request.settings)
    processes = count_processes(request.settings, request.cluster, gpus)
    job = staging.build_job(request, staging.fetch_channels(request.sources, scratch), scratch)
    rows = [*_check_surroundings(request, job)]
    if job.settings.script:
        return _check_script(request, job, rows)
    processes = fit_processes(job, processes)
    driver |= gpu_defaults(processes, scratch) if gpus else {}
    peers = Hosts(request.cluster, request.settings)
    environments = rank_environments(request.cluster, processes, peers, {**driver, "PYTHONDONTWRITEBYTECODE": "1"})
    with (
        installed_requirements(job) as python,
        crew("wellcar.worker.dry_run:rehearse", [job, sweep], environments, scratch, python) as workers,
    ):
        outcome = Watch(workers, peers, signals, request.stop_timeout, request.settings.stall_timeout).run()
    if not outcome.code:
        findings = Findings(**json.loads((scratch / FILE_NAME).read_bytes()))
        if sweep:
            if not findings.monitor:
                raise UserError(NO_OBJECTIVE)
            over = ", ".join(sweep.space)
            rows.append(("Sweep", f"{sweep.settings.trials} trials over {over}; the figures above are for one"))
        _print([("Task", str(job.settings.task)), *findings.rows(), *rows], "No mistake found. Nothing was written.")
    return outcome


def _check_script(request: Request, job: Job, rows: Sequence[tuple[str, str]]) -> Outcome:
    script = Path(str(job.settings.script))
    for file in local_modules(script) if script.suffix == ".py" else ():
        try:
            ast.parse(file.read_bytes(), file)
        except SyntaxError as error:
            raise UserError(f"{file}, line {error.lineno}: {error.msg}. Python cannot read this file.") from None
    with installed_requirements(job):  # A requirement that cannot be installed fails here.
        given = ", ".join(f"{name} {value}" for name, value in redact(request.passed).items())
    _print(
        [("Script", str(script)), ("Its values", given or "none"), *rows],
        "No mistake found, but the script was not run: its arguments, its imports and its use of the data are "
        "unchecked, and there is no estimate of time or memory.",
    )
    return Outcome()


def _first_trial(sweep: Sweep | None, request: Request) -> dict[str, object]:
    """A task may have a required setting that only the sweep gives."""
    if sweep is None:
        return {}
    return merge(
        {name: dimension.values[0] for name, dimension in sweep.space.items()}, request.values, sweep.objective
    )


def _check_surroundings(request: Request, job: Job) -> Iterable[tuple[str, str]]:
    folders, platform = job.folders, request.platform
    places = {"output_dir": folders.output, "model_dir": folders.model, "checkpoint_dir": folders.checkpoints}
    for setting, place in places.items():
        if not is_s3(str(place)):
            _check_could_write(setting, Path(str(place)))
    store = folders.runs or folders.output
    plan = plan_tracking(
        job.settings, offered=platform.trackers, trial=platform.trial, output=folders.output, store=store
    )
    for warning in plan["warnings"].values():
        console.warn(warning)
    yield "Channels", ", ".join(f"{name} {channel.path}" for name, channel in job.channels.items()) or "none"
    yield "Trackers", f"{', '.join(plan['trackers'])} (not contacted)" if plan["trackers"] else "none"


def _check_could_write(setting: str, folder: Path) -> None:
    nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(
            f"Cannot write to {folder} as user {os.getuid()}: {nearest} is not a writable folder. "
            f"Make it one, or set {setting} to a folder that is."
        )


def _print(rows: Sequence[tuple[str, str]], verdict: str) -> None:
    table = "".join(f"{name:<12}{' '.join(text.splitlines())}\n" for name, text in rows)
    sys.stdout.write(console.safe(f"{table}\n{verdict}\n"))
