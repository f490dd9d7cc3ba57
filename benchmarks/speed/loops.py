"""Hand-written loops, and the library Trainer: `python loops.py NAME [ARGUMENT ...]`."""

import csv
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import workloads
from stopwatch import steps, timed


def train(model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[Any]) -> None:
    for features, target in workloads.endless(batches):
        optimizer.zero_grad()
        cross_entropy(model(features), target).backward()
        optimizer.step()


def mlp() -> None:
    model = workloads.mlp()
    train(model, workloads.adam(model, tuned=True), workloads.loader(tuned=True))


def plain(weights: str) -> None:
    model = workloads.mlp()
    train(model, workloads.adam(model, tuned=False), workloads.loader(tuned=False))
    torch.save(model.state_dict(), weights)


def library(weights: str) -> None:
    import wellcar

    model = workloads.mlp()
    optimizer, batches = workloads.adam(model, tuned=False), workloads.loader(tuned=False)
    wellcar.Trainer(max_steps=steps()).run(batches, model, optimizer, cross_entropy)
    torch.save(model.state_dict(), weights)


def cnn(batch_size: str) -> None:
    """The image task's own network, on images that are scaled beforehand."""
    from wellcar.tasks.image.backbone import SmallCNN

    images, labels = workloads.fashion()
    images = ((images - images.mean()) / images.std()).view(-1, 1, 28, 28)
    model = timed(SmallCNN((1, 28, 28), 10).to(memory_format=torch.channels_last))
    if processes := int(os.environ.get("WORLD_SIZE", 0)):
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    batches = workloads.IndexBatches(images, labels, size=int(batch_size) // (processes or 1))
    train(model, workloads.adam(model, tuned=True), batches)


def minilm(name: str, table: str, batch_size: str, max_length: str) -> None:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    with open(table) as file:
        rows = list(csv.DictReader(file))
    tokenizer, texts = AutoTokenizer.from_pretrained(name), [row["text"] for row in rows]
    tokens = tokenizer(texts, padding=True, truncation=True, max_length=int(max_length), return_tensors="pt")
    labels = torch.tensor([int(row["label"]) for row in rows])
    model = timed(AutoModelForSequenceClassification.from_pretrained(name, num_labels=2).train())
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    batches = workloads.IndexBatches(labels, *tokens.values(), size=int(batch_size))
    for target, *inputs in workloads.endless(batches):
        optimizer.zero_grad()
        cross_entropy(model(**dict(zip(tokens, inputs, strict=True))).logits, target).backward()
        optimizer.step()


def save(megabytes: str) -> None:
    """Prints the seconds that each of several calls of `torch.save` takes."""
    model = workloads.wide(int(megabytes))
    optimizer = workloads.adam(model, tuned=True)
    model.eval()(torch.ones(1, next(model.parameters()).shape[1])).sum().backward()
    optimizer.step()
    for index in range(4):
        began = time.perf_counter()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{index}.pt")
        print(time.perf_counter() - began)
        os.remove(f"{index}.pt")


LOOPS: dict[str, Callable[..., None]] = {loop.__name__: loop for loop in (mlp, plain, library, cnn, minilm, save)}

if __name__ == "__main__":
    LOOPS[sys.argv[1]](*sys.argv[2:])
