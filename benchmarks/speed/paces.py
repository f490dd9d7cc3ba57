"""Steps a second: wellcar against hand-written loops and other trainers, each on one thread."""

import random
import statistics
import sys
import uuid
from functools import partial

from bench import HERE, Bench, Verdict, ratios, show, wellcar
from support.jobs import assert_same_weights
from support.mlflow_server import MlflowServer, Proxy, points, runs

LOOPS = (sys.executable, HERE / "loops.py")
PEERS = {
    "Ignite": "ignite",
    "Fabric": "fabric",
    "Accelerate": "accelerate",
    "Hugging Face Trainer": "transformers",
    "Lightning": "lightning",
}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BY_HAND = "hand-written loop"
# What the hand-written loops do, in place of the built-in tasks' own recipes.
PLAIN = {"optimizer": "adam", "weight_decay": 0, "schedule": "constant", "warmup": 0, "clip_norm": 0}
PLAIN |= {"validation_fraction": 0}


def mlp(bench: Bench) -> list[Verdict]:
    steps, tracked = bench.scaled(10_000), "wellcar, every step to MLflow, checkpoints on"
    job = {"task": f"{HERE / 'jobs.py'}:Mlp", "train": bench.fashion, "optimizer": "adam", "max_steps": steps}
    with MlflowServer(bench.work) as server, Proxy(server, latency=0.05) as proxy:

        def with_everything() -> float:
            name = uuid.uuid4().hex
            tracking = {"trackers": "mlflow", "mlflow_uri": proxy.uri, "experiment": name, "log_every": 1}
            pace = bench.pace(*wellcar(**job, **tracking, checkpoint_every=1000), steps=steps)
            (run,) = runs(server.client, name)
            if [step for step, _ in points(server.client, run.info.run_id, "batch_loss")] != [*range(1, steps + 1)]:
                sys.exit("MLflow does not have each step once.")
            return pace

        contenders = {
            BY_HAND: partial(bench.pace, *LOOPS, "mlp", steps=steps),
            tracked: with_everything,
            "wellcar, untracked": partial(bench.pace, *wellcar(**job, trackers="none"), steps=steps),
        }
        peer = partial(bench.pace, bench.peers, HERE / "peers.py", steps=steps // 2)
        for way in ("default", "tuned"):
            contenders |= {f"{title}, {way}": partial(peer, name, way) for title, name in PEERS.items()}
        contenders["Lightning, every step to MLflow"] = partial(
            peer, "lightning", "default", steps=bench.scaled(50), MLFLOW_TRACKING_URI=proxy.uri
        )
        found = bench.interleave(contenders)
    show(found, "MLP", "steps/s", 0)
    fastest = max((f"{title}, default" for title in PEERS), key=lambda name: statistics.median(found[name]))
    return [
        Verdict("MLP, tracked, against the hand-written loop", ratios(found[tracked], found[BY_HAND]), 0.93, True),
        Verdict(f"MLP, tracked, against {fastest}", ratios(found[tracked], found[fastest]), 1.4, True),
    ]


def library(bench: Bench) -> list[Verdict]:
    import torch

    loops = {"plain loop": "plain", "wellcar.Trainer": "library"}
    run = partial(bench.pace, *LOOPS, steps=bench.scaled(4000))
    found = bench.interleave({title: partial(run, name, bench.work / name) for title, name in loops.items()})
    assert_same_weights(*(torch.load(bench.work / name) for name in loops.values()))
    show(found, "MLP, a DataLoader and a plain Adam", "steps/s", 0)
    return [Verdict("Trainer against a plain loop, to the same weights", ratios(*[*found.values()][::-1]), 1.05, True)]


def cnn(bench: Bench) -> list[Verdict]:
    steps, size = bench.scaled(500), 128
    job = {"task": f"{HERE / 'jobs.py'}:Image", "train": bench.fashion, "augment": "none", "lr": 1e-3, **PLAIN}
    job |= {"batch_size": size, "max_steps": steps}
    found = bench.interleave(
        {
            BY_HAND: partial(bench.pace, *LOOPS, "cnn", size, steps=steps),
            "wellcar": partial(bench.pace, *wellcar(**job), steps=steps),
            "wellcar, two processes": partial(bench.pace, *wellcar(**job, processes=2), steps=steps),
        }
    )
    show(found, "CNN", "steps/s", 1)
    by_hand, one, two = found.values()
    return [
        Verdict("CNN against the hand-written loop", ratios(one, by_hand), 0.97, True),
        Verdict("CNN, two processes against one", ratios(two, one), 1.6, True),
    ]


def minilm(bench: Bench) -> list[Verdict]:
    steps, size, tokens, table = bench.scaled(60), 16, 32, bench.work / "texts.csv"
    # Each text is cut to the same length, so that no batch is cheaper than another.
    rng, words = random.Random(0), [word for word in str(__doc__).split() if word.isalpha()]
    table.write_text("text,label\n" + "".join(f"{' '.join(rng.choices(words, k=40))},{n % 2}\n" for n in range(2000)))
    job = {"task": f"{HERE / 'jobs.py'}:Text", "train": table, "target": "label", "model": MINILM, "lr": 1e-4, **PLAIN}
    job |= {"batch_size": size, "max_length": tokens, "max_steps": steps}
    found = bench.interleave(
        {
            BY_HAND: partial(bench.pace, *LOOPS, "minilm", MINILM, table, size, tokens, steps=steps),
            "wellcar": partial(bench.pace, *wellcar(**job), steps=steps),
        }
    )
    show(found, "MiniLM", "steps/s", 2)
    return [Verdict("MiniLM against the hand-written loop", ratios(found["wellcar"], found[BY_HAND]), 0.97, True)]
