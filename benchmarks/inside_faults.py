"""The soak's faults inside a job: a rank or a data worker is killed or frozen, and nobody starts the job again."""

import argparse
import contextlib
import os
import random
import sys
import uuid
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from support.containers import Container, docker, flags, open_folder, options
from support.jobs import ROOT, assert_same_weights, wellcar
from support.toy import points
from wellcar.journal.facts import Facts

# The most times that each moment is let pass. `load` is in a data worker, and `clock` up to 0.3 s after a step.
MOMENTS = {"step": 20, "load": 12, "score": 4, "checkpoint": 3, "manifest": 3, "clock": 10}
ON_RANK_0 = ("checkpoint", "manifest", "export")
SETTINGS = {"workers": 1, "stall_timeout": 8, "trackers": "mlflow"}


def choose_fault(rng: random.Random, ranks: int, last: bool) -> tuple[str, str]:
    """What kind it is, and the toy task's trap for it."""
    moment = "export" if last and rng.random() < 0.5 else rng.choice([*MOMENTS, "load"])
    action, count = rng.choice(["oom", "freeze"]), rng.randint(1, MOMENTS.get(moment, 1))
    rank = 0 if moment in ON_RANK_0 else rng.randrange(ranks)
    kind = f"{'kill' if action == 'oom' else action} {moment}"
    if moment == "clock":
        moment, action = "step", f"{action}-in-{rng.uniform(0, 0.3):.3f}"
    return kind, f"{moment}:{count + (moment == 'load') * 2}:{action}:{rank}"


def run_in_containers(image: str, folder: Path, job: Mapping[str, object], environ: Mapping[str, str]) -> None:
    """Host 0's output folder is the job's. Host 1 has only its own disk."""
    network, output = f"wellcar-soak-{uuid.uuid4().hex[:12]}", open_folder(Path(str(job["output_dir"])))
    shared = {ROOT / "tests" / "support": f"{ROOT}/tests/support:ro", folder / "data": f"{folder}/data:ro"}
    with contextlib.ExitStack() as cleanup:
        docker("network", "create", "--internal", network)
        cleanup.callback(docker, "network", "rm", network)
        hosts = []
        for rank, volumes in enumerate([shared | {output: output}, shared]):
            settings = {**job, "hosts": 2, "host_rank": rank, "master_addr": "host0"}
            settings |= {"output_dir": "out"} if rank else {}
            how = [f"--network-alias=host{rank}", f"--user={os.getuid()}", *options(volumes, environ, network)]
            hosts.append(Container(*how, image, *flags(settings)))
            cleanup.callback(docker, "rm", "--force", hosts[-1].name)
        if [host.exit_code() for host in hosts] != [0, 0]:
            sys.exit("\n".join(host.log() for host in hosts))


def tracked(output: Path) -> list[tuple[str, int, float]]:
    """The points in MLflow. One that is there twice is here twice."""
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{output}/mlflow.db")
    (run,) = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert run.info.status == "FINISHED"
    names = {name for name, _, _ in points(output)}
    found = ((name, point) for name in names for point in client.get_metric_history(run.info.run_id, name))
    return sorted((name, point.step, point.value) for name, point in found)


def soak_inside(folder: Path, job: dict, rng: random.Random, given: argparse.Namespace) -> None:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    # A fault may well come before the job has got further than the last time.
    job = job | SETTINGS | {"restarts": given.in_a_row}

    def run(name: str, traps: list[str]) -> Path:
        settings = job | {"output_dir": folder / name}
        environ = {"OMP_NUM_THREADS": "1", "TRAP": " ".join([*traps, "::", "::"])}
        if given.image:
            run_in_containers(given.image, folder, settings, environ)
        else:
            wellcar(cwd=folder, env=environ, **settings)
        return folder / name

    expected, kinds, jobs = run("undisturbed", []), Counter[str](), 0
    assert tracked(expected) == points(expected)
    while (left := min(given.in_a_row, given.kills - kinds.total())) > 0:
        ranks, jobs = given.processes * (2 if given.image else 1), jobs + 1
        faults = [choose_fault(rng, ranks, last=index == left - 1) for index in range(left)]
        output = run(f"job-{jobs}", [trap for _, trap in faults])
        assert_same_weights(output / "model", expected / "model")
        assert points(output) == points(expected), "the metrics differ"
        assert tracked(output) == points(expected), "the tracker's points differ"
        restarts = len(Facts().read(output / "journal.jsonl").starts) - 1
        assert restarts, "no fault came"
        kinds.update(kind for kind, _ in faults[:restarts])
        print(f"Job {jobs} is bit-identical after {restarts} restarts; {kinds.total()} faults so far.", flush=True)
    print(", ".join(f"{kind}: {count}" for kind, count in sorted(kinds.items())))
