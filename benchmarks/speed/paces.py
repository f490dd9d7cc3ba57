"""Steps a second: wellcar against hand-written loops and other trainers, each on one thread."""

import random
import statistics
import sys
from types import SimpleNamespace

from bench import HERE, Bench, Verdict, ratios, show, wellcar
from race import LAPS
from running import Contender
from support.jobs import assert_same_weights
from support.mlflow_server import MlflowServer, Proxy, points, runs

PEERS = {
    "Ignite": "ignite",
    "Fabric": "fabric",
    "Accelerate": "accelerate",
    "Hugging Face Trainer": "transformers",
    "Lightning": "lightning",
}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
BY_HAND = "hand-written loop"
# What the hand-written loops do, in place of the built-in tasks' own recipes.
PLAIN = {"optimizer": "adam", "weight_decay": 0, "schedule": "constant", "warmup": 0, "clip_norm": 0}
PLAIN |= {"validation_fraction": 0}


def mlp(bench: Bench) -> list[Verdict]:
    steps, tracked = _steps(bench, 100), "wellcar, every step to MLflow, checkpoints on"
    job, peer = _mlp_job(bench, steps), [bench.peers, HERE / "peers.py"]
    with MlflowServer(bench.work) as server, Proxy(server, latency=0.05) as proxy:
        tracking = {"trackers": "mlflow", "mlflow_uri": proxy.uri, "experiment": "speed", "log_every": 1}
        found = bench.race(
            {
                BY_HAND: _loop(steps, "mlp"),
                tracked: wellcar(**job, **tracking, checkpoint_every=1000),
                "wellcar, untracked": wellcar(**job, trackers="none"),
                **{
                    f"{title}, {way}": Contender([*peer, name, way], steps)
                    for way in ("default", "tuned")
                    for title, name in PEERS.items()
                },
                "Lightning, every step to MLflow": Contender(
                    [*peer, "lightning", "default"], LAPS, {"MLFLOW_TRACKING_URI": proxy.uri}
                ),
            }
        )
        arrived = [points(server.client, run.info.run_id, "batch_loss") for run in runs(server.client, "speed")]
    if [[step for step, _ in run] for run in arrived] != [[*range(1, steps + 1)]] * bench.rounds:
        sys.exit("MLflow does not have each of wellcar's steps once.")
    show(found, "MLP", "steps/s", 0)
    fastest = max((f"{title}, default" for title in PEERS), key=lambda name: statistics.median(found[name]))
    return [
        Verdict("MLP, tracked, against the hand-written loop", ratios(found[tracked], found[BY_HAND]), 0.93, True),
        Verdict(f"MLP, tracked, against {fastest}", ratios(found[tracked], found[fastest]), 1.4, True),
    ]


def outage(bench: Bench) -> list[Verdict]:
    job, nowhere = _mlp_job(bench, _steps(bench, 100)) | {"log_every": 1}, SimpleNamespace(port=0)
    with Proxy(nowhere, listening=False) as dead, Proxy(nowhere) as silent:
        silent.faults[""] = "hang"
        servers = {"is dead": dead.uri, "never answers": silent.uri}
        jobs = {f"MLflow {name}": job | {"trackers": "mlflow", "mlflow_uri": uri} for name, uri in servers.items()}
        impatient = {name: wellcar(**one, tracking_timeout=1) for name, one in jobs.items()}
        found = bench.race({"no tracker": wellcar(**job, trackers="none"), **impatient})
        waits = []
        for one in jobs.values():
            with bench.run(wellcar(**one | {"max_steps": LAPS})) as run:
                waits.append(run.ended - run.times()[-1])
    show(found, "MLP, every step logged", "steps/s", 0)
    return [
        *(
            Verdict(f"MLP, when {name}, against no tracker", ratios(found[name], found["no tracker"]), 0.93, True)
            for name in jobs
        ),
        Verdict("last step to exit, the longer of those two", [max(waits)], 30, False, " s"),
    ]


def library(bench: Bench) -> list[Verdict]:
    import torch

    loops = {"plain loop": "plain", "`wellcar.Trainer`": "library"}
    found = bench.race({title: _loop(_steps(bench, 80), name, bench.work / name) for title, name in loops.items()})
    assert_same_weights(*(torch.load(bench.work / name) for name in loops.values()))
    show(found, "MLP, a DataLoader and a plain Adam", "steps/s", 0)
    plain, ours = found.values()
    return [Verdict("`Trainer` against a plain loop, to the same weights", ratios(ours, plain), 1.05, True)]


def shards(bench: Bench) -> list[Verdict]:
    import shard_files

    steps, verdicts = _steps(bench, 100), []
    for title, ending in shard_files.FORMATS.items():
        folder = shard_files.write(bench.work / ending, ending)
        job = _mlp_job(bench, steps) | {"task": f"{HERE / 'jobs.py'}:StreamedMlp", "train": folder, "trackers": "none"}
        by_hand = Contender([sys.executable, HERE / "shard_files.py", folder], steps)
        found = bench.race({BY_HAND: by_hand, "`wellcar.Shards`": wellcar(**job)})
        show(found, f"MLP on {title}", "steps/s", 0)
        theirs, ours = found.values()
        verdicts.append(Verdict(f"{title} shards, against a hand-written reader", ratios(ours, theirs), 0.9, True))
    return verdicts


def cnn(bench: Bench) -> list[Verdict]:
    steps, size = _steps(bench, 4), 128
    job = {"task": f"{HERE / 'jobs.py'}:Image", "train": bench.fashion, "augment": "none", "lr": 1e-3, **PLAIN}
    job |= {"batch_size": size, "max_steps": steps}
    found = bench.race(
        {
            BY_HAND: _loop(steps, "cnn", size),
            "wellcar": wellcar(**job),
            f"{BY_HAND}, two processes": Contender([*TORCHRUN, HERE / "loops.py", "cnn", size], steps),
            "wellcar, two processes": wellcar(**job, processes=2),
        }
    )
    show(found, "CNN", "steps/s", 1)
    by_hand, one, by_hand_two, two = found.values()
    return [
        Verdict("CNN against the hand-written loop", ratios(one, by_hand), 0.97, True),
        Verdict("CNN, two processes, against the hand-written DDP loop", ratios(two, by_hand_two), 0.97, True),
    ]


def minilm(bench: Bench) -> list[Verdict]:
    steps, size, tokens, table = _steps(bench, 1), 16, 32, bench.work / "texts.csv"
    # Each text is cut to the same length, so that no batch is cheaper than another.
    rng, words = random.Random(0), [word for word in str(__doc__).split() if word.isalpha()]
    table.write_text("text,label\n" + "".join(f"{' '.join(rng.choices(words, k=40))},{n % 2}\n" for n in range(2000)))
    job = {"task": f"{HERE / 'jobs.py'}:Text", "train": table, "target": "label", "model": MINILM, "lr": 1e-4, **PLAIN}
    job |= {"batch_size": size, "max_length": tokens, "max_steps": steps}
    found = bench.race({BY_HAND: _loop(steps, "minilm", MINILM, table, size, tokens), "wellcar": wellcar(**job)})
    show(found, "MiniLM", "steps/s", 2)
    return [Verdict("MiniLM against the hand-written loop", ratios(found["wellcar"], found[BY_HAND]), 0.97, True)]


def _steps(bench: Bench, lap: int) -> int:
    return LAPS * bench.scaled(lap)


def _mlp_job(bench: Bench, steps: int) -> dict[str, object]:
    return {"task": f"{HERE / 'jobs.py'}:Mlp", "train": bench.fashion, "optimizer": "adam", "max_steps": steps}


def _loop(steps: int, *arguments: object) -> Contender:
    return Contender([sys.executable, HERE / "loops.py", *arguments], steps)
