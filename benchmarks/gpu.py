"""Steps a second on a GPU: a hand-written loop, and the library Trainer with each of the GPU's settings.

make gpu [ARGS="--rounds 3 --steps 200"]

The data is random, and waits in the host's memory. `--device cpu --steps 3` only tries the program out.
"""

import argparse
import contextlib
import io
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import wellcar

Batches = list[tuple[torch.Tensor, torch.Tensor]]
WARM_UP = 5
BY_HAND = "hand-written loop, bf16"
FAST = {"precision": "bf16", "prefetch": True, "channels_last": True}
SETTINGS: dict[str, dict[str, Any]] = {
    "wellcar, fp32": {"precision": "fp32"},
    "wellcar, tf32": {"precision": "tf32"},
    "wellcar, bf16": {"precision": "bf16"},
    "and prefetch": {"precision": "bf16", "prefetch": True},
    "and channels_last": FAST,
    "and compile": {**FAST, "compile": True},
    "and compile, reduce-overhead": {**FAST, "compile": True, "compile_mode": "reduce-overhead"},
}


def mlp() -> tuple[nn.Module, torch.Tensor]:
    layers = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*layers), torch.rand(64, 784)


def cnn() -> tuple[nn.Module, torch.Tensor]:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 64), (64, 128), (128, 256), (256, 512)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
        layers += [nn.Conv2d(outputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)), torch.rand(
        128, 3, 128, 128
    )


def transformer() -> tuple[nn.Module, torch.Tensor]:
    blocks = [nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(6)]
    head = [nn.Flatten(), nn.Linear(128 * 512, 10)]
    return nn.Sequential(nn.Embedding(30_000, 512), *blocks, *head), torch.randint(30_000, (64, 128))


class Stopwatch(wellcar.Callback):
    def __init__(self, device: str, steps: int) -> None:
        self.device, self.steps, self.times = device, steps, list[float]()

    def on_step(self, run: Any) -> None:
        self.tick(run.step)

    def tick(self, step: int) -> None:
        if step in (WARM_UP, WARM_UP + self.steps):
            torch.get_device_module(self.device).synchronize()
            self.times.append(time.perf_counter())


def by_hand(model: nn.Module, optimizer: torch.optim.Optimizer, batches: Batches, watch: Stopwatch) -> None:
    for step, batch in enumerate(batches, 1):
        features, target = (tensor.to(watch.device, non_blocking=True) for tensor in batch)
        optimizer.zero_grad()
        with torch.autocast(watch.device, torch.bfloat16):
            loss = cross_entropy(model(features), target)
        loss.backward()
        optimizer.step()
        watch.tick(step)


def by_hand_tuned(
    compiled: bool, model: nn.Module, optimizer: torch.optim.Optimizer, batches: Batches, watch: Stopwatch
) -> None:
    model.to(memory_format=torch.channels_last)
    if watch.device == "cuda":
        batches = [(batches[0][0].pin_memory(), batches[0][1].pin_memory())] * len(batches)
    by_hand(torch.compile(model, mode="reduce-overhead") if compiled else model, optimizer, batches, watch)
    torch.compiler.reset()


def by_wellcar(
    settings: Mapping[str, Any], model: nn.Module, optimizer: torch.optim.Optimizer, batches: Batches, watch: Stopwatch
) -> None:
    """Every step goes to the journal."""
    with tempfile.TemporaryDirectory() as folder, quiet():
        trainer = wellcar.Trainer(callbacks=[watch], log_every=1, output_dir=folder, trackers="none", **settings)
        trainer.run(batches, model, optimizer, cross_entropy, 1, watch.device)
    torch.compiler.reset()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def pace(workload: Callable[[], Any], train: Callable[..., None], device: str, steps: int) -> float:
    torch.manual_seed(0)
    model, features = workload()
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-5, fused=True)
    watch = Stopwatch(device, steps)
    train(model, optimizer, [(features, torch.randint(10, (len(features),)))] * (WARM_UP + steps), watch)
    return steps / (watch.times[1] - watch.times[0])


def main() -> None:
    workloads = {workload.__name__: workload for workload in (mlp, cnn, transformer)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=workloads, default=list(workloads))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="measure only what is compiled")
    options = parser.parse_args()
    if min(options.steps, options.rounds) < 1:
        parser.error("--steps and --rounds must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU here.")
    contenders: dict[str, Callable[..., None]] = {BY_HAND: by_hand}
    tuned = "by hand, and compiled, reduce-overhead" if options.compile else "by hand, pinned beforehand, channels-last"
    contenders[tuned] = partial(by_hand_tuned, bool(options.compile))
    contenders |= {
        name: partial(by_wellcar, one) for name, one in SETTINGS.items() if bool(options.compile) == ("compile" in one)
    }
    print(f"{torch.cuda.get_device_name() if options.device == 'cuda' else 'CPU'}, torch {torch.__version__}")
    for model in options.models:
        found: dict[str, list[float]] = {name: [] for name in contenders}
        for turn in range(options.rounds):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                found[name].append(pace(workloads[model], contenders[name], options.device, options.steps))
        print(f"\n| {model} | steps/s | ratio (range) |\n|---|---|---|")
        for name, paces in found.items():
            ratios = [one / other for one, other in zip(paces, found[BY_HAND], strict=True)]
            ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {name} | {statistics.median(paces):,.1f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
