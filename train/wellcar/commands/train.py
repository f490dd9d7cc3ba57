"""`wellcar train`: the process that a platform starts. It turns every ending into an exit code, a file and a status."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.commands.reference import settings_help
from wellcar.job.channel import Channel
from wellcar.job.job import Job, Source
from wellcar.script.launch import prepare_launch, record_store, wants_ranks
from wellcar.settings.arguments import with_job_file
from wellcar.staging import resolve as staging
from wellcar.staging.folders import check_writable, point_latest, reads_latest
from wellcar.staging.request import Request, failure_file, read_request
from wellcar.staging.requirements import installed_requirements
from wellcar.storage.checkpoint_folder import adopt_checkpoints, find_checkpoints
from wellcar.storage.store import FolderStore, open_store
from wellcar.supervisor.hosts import Hosts
from wellcar.supervisor.lifecycle import Over, Supervision
from wellcar.supervisor.monitor import ScriptWatch, Watch
from wellcar.supervisor.outcome import Outcome, report_failure
from wellcar.supervisor.ranks import check_gpus, count_processes, fit_processes, gpu_defaults, rank_environments
from wellcar.supervisor.record import Record, say_what_differs
from wellcar.supervisor.stop import Interrupted
from wellcar.supervisor.workers import crew

# These are no part of the fingerprint, but ranks that differ in one would wait for each other in different places.
_IN_LOCKSTEP = {"epochs", "max_steps", "strategy", "micro_batch_size", "wellcar_gather_fp32"}


def main(argv: Sequence[str]) -> int:
    if {"--help", "-h"} & set(argv[: argv.index("--") if "--" in argv else None]):
        print(settings_help("train"))
        return 0
    return Supervisor(with_job_file(argv)).run()


class Supervisor(Supervision):
    request: Request
    peers: Hosts

    def __init__(self, argv: Sequence[str]) -> None:
        super().__init__(argv)
        self.job: Job | None = None
        self.earlier: FolderStore | None = None

    def supervise(self) -> Outcome:
        request = self.request = read_request(self.argv, os.environ)
        self.failure = failure_file(self.argv, os.environ, request.settings.output_dir)
        if not request.cluster.is_main:
            console.mute()
        self.peers = Hosts(request.cluster, request.settings)
        staging.check_early(request)
        gpus, self.driver = check_gpus(request.settings)
        alone = request.settings.script and not wants_ranks(request)
        processes = 1 if alone else count_processes(request.settings, request.cluster, gpus)
        scratch = tempfile.TemporaryDirectory(prefix="wellcar-", ignore_cleanup_errors=True)
        self.scratch = Path(self.cleanup.enter_context(scratch))
        job = self.job = self._stage(self._pooled(staging.fetch_channels(request.sources, self.scratch)))
        self._open(job)
        # AWS's toolkit installs a project that has a setup.py.
        python = self.cleanup.enter_context(installed_requirements(job, package="script" in request.platform.program))
        given = job.settings.model_dump(include=_IN_LOCKSTEP, exclude_unset=True, exclude_none=True)
        signature = f"fingerprint {job.identity.fingerprint}" + "".join(f", {name} {given[name]}" for name in given)
        if not job.settings.script:
            processes = fit_processes(job, processes)
            if gpus:
                self.driver |= gpu_defaults(max(processes, job.cluster.local_size), self.scratch)
            return self._work("wellcar.worker.train:train", [job], processes, signature, python)
        launch = prepare_launch(request, job, python, failure_file(self.argv, os.environ, job.folders.output))
        return self._work("wellcar.script.run:run_script", [job, launch], processes, signature)

    def _pooled(self, channels: dict[str, Channel]) -> dict[str, Channel]:
        """Where each host was given other files, every host gets them all."""
        shards = [channels[name] for name, source in self.request.sources.items() if source.sharded]
        if not shards or self.request.settings.script:
            return channels
        outcome = self._work("wellcar.worker.copy_shards:pool", [shards, self.scratch / "pooled"], 1, "sharded data")
        if outcome.code:
            raise Over(outcome)
        self.signals.interrupts = True
        return channels | {shard.name: Channel(shard.name, self.scratch / "pooled" / shard.name) for shard in shards}

    def _stage(self, channels: Mapping[str, Channel]) -> Job:
        if not (location := self.request.settings.resume_from):
            return staging.build_job(self.request, channels, self.scratch)
        earlier = staging.fetch_channels({"init_from": Source(location)}, self.scratch / "earlier")
        earlier["init_from"].check()
        # Without `task`, the settings or the data may suit only the one that the earlier model brings.
        with contextlib.suppress(*(() if self.request.settings.task else (UserError,))):
            job = staging.build_job(self.request, channels, self.scratch)
            self.earlier = find_checkpoints(earlier["init_from"].path, job.identity.fingerprint)
            if self.earlier:
                return job
        return staging.build_job(self.request, {**channels, **earlier}, self.scratch)

    def _open(self, job: Job) -> None:
        """Check the folders. On host 0, start the run's record."""
        folders, stale = job.folders, self.failure
        self.failure = failure_file(self.argv, os.environ, folders.output)
        if job.cluster.is_main:
            check_writable("output_dir", folders.output)
            root = open_store(folders.checkpoints)
            store = record_store(job) if job.settings.script else root.child(job.identity.fingerprint)
            self.record = Record(folders.output, store, job.settings)
            self.cleanup.callback(self.record.release)
            check_writable("model_dir", folders.model)
            latest = [FolderStore(str(folders.runs / "latest" / "checkpoints"))] if folders.runs else []
            say_what_differs(job.identity, [] if job.settings.script else [root, *latest])
            self.record.open(job.name, job.identity, self.request.platform, folders.runs or folders.output)
            self.take_latest(folders, self.request)
            if self.earlier:
                adopt_checkpoints(self.earlier, store)
        self.forget_failures(stale)

    def _work(
        self, function: str, arguments: Sequence[Any], processes: int, signature: str, python: str = sys.executable
    ) -> Outcome:
        request = self.request
        self.peers.gather(f"{signature}, {processes} processes", self._heed_peers)
        self.signals.interrupts = False
        environments = rank_environments(request.cluster, processes, self.peers, self.driver)
        with crew(function, arguments, environments, self.scratch, python) as workers:
            watched = (workers, self.peers, self.signals, request.stop_timeout, request.settings.stall_timeout)
            if request.settings.script:
                return ScriptWatch(*watched, is_main=request.cluster.is_main).run()
            return Watch(*watched).run()

    def _heed_peers(self) -> None:
        if number := self.peers.stop():
            self.signals.note(number)
            raise Interrupted
        if failure := self.peers.failure():
            raise Over(failure)

    def end(self, outcome: Outcome) -> None:
        if hasattr(self, "peers"):
            stop = outcome.stopped and (self.signals.number or outcome.code - 128)
            self.peers.tell(code=outcome.code, message=outcome.message[:1000], stop=stop)
        if outcome.status == "failed":
            report_failure(outcome, self.failure)
        elif outcome.stopped:
            script = hasattr(self, "request") and self.request.settings.script
            console.say(outcome.message + ("" if script else " Run the same command again to go on."))
        if self.record and self.job:
            if outcome.status == "finished":
                if (runs := self.job.folders.runs) and reads_latest(self.request):
                    point_latest(runs, self.job.folders.output)
                if any(self.job.folders.model.glob("*")):
                    console.say(f"Model: {self.job.folders.model}")
                console.say(f"Report: {self.job.folders.output / 'report.html'}")
            self.record.close(outcome)
            # A signal now cuts short the wait for the trackers, and changes nothing else.
            with contextlib.suppress(Interrupted):
                self.signals.interrupts = not self.signals.number or self.signals.number == signal.SIGINT
                self.record.deliver(0 if self.signals.impatient else self.signals.left(self.request.stop_timeout))
                self.signals.interrupts = False
        if hasattr(self, "peers"):
            self.peers.leave(lambda: self.signals.left(self.request.stop_timeout) != 0)
