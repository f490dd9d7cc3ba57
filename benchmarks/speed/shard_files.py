"""Fashion-MNIST as shards, and a hand-written loop over them: `python shard_files.py FOLDER`."""

import base64
import itertools
import json
import random
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

import workloads
from stopwatch import steps

FORMATS = {"JSON Lines": "jsonl", "Parquet": "parquet", "tar": "tar"}
_SHARDS, _BUFFER = 40, 10_000


def write(folder: Path, ending: str) -> Path:
    from support.shards import tar_bytes, write_shard

    images, labels = workloads.fashion()
    rows = list(zip(map(bytes, (images * 255).round().byte().numpy()), labels.tolist(), strict=True))
    folder.mkdir()
    for number in range(_SHARDS):
        file, own = folder / f"{number}.{ending}", rows[number::_SHARDS]
        if ending == "tar":
            pairs = ([(f"{at}.pixels", one), (f"{at}.label", b"%d" % label)] for at, (one, label) in enumerate(own))
            file.write_bytes(tar_bytes(itertools.chain.from_iterable(pairs)))
        else:
            spell = bytes if ending == "parquet" else lambda one: base64.b64encode(one).decode()
            write_shard(file, [{"pixels": spell(one), "label": label} for one, label in own], len(own))
    return folder


def sample(record: dict[str, Any]) -> tuple[torch.Tensor, int]:
    pixels = base64.b64decode(record["pixels"]) if isinstance(record["pixels"], str) else record["pixels"]
    return torch.from_numpy(np.frombuffer(pixels, np.uint8) / np.float32(255)), int(record["label"])


def records(file: Path) -> Iterator[dict[str, Any]]:
    if file.suffix == ".jsonl":
        with file.open() as lines:
            yield from map(json.loads, lines)
    elif file.suffix == ".parquet":
        for batch in pq.ParquetFile(file).iter_batches(1024):
            yield from batch.to_pylist()
    else:
        with tarfile.open(file, "r|") as tar:
            contents = (tar.extractfile(member).read() for member in tar)
            yield from ({"pixels": pixels, "label": next(contents)} for pixels in contents)


def shuffled(folder: Path) -> Iterator[dict[str, Any]]:
    """Epoch after epoch, by shard and through a rolling buffer."""
    files, buffer = list(folder.iterdir()), []
    while True:
        random.shuffle(files)
        for record in itertools.chain.from_iterable(map(records, files)):
            if len(buffer) < _BUFFER:
                buffer.append(record)
                continue
            at = random.randrange(_BUFFER)
            yield buffer[at]
            buffer[at] = record


def main(folder: Path) -> None:
    model, samples = workloads.mlp(), map(sample, shuffled(folder))
    optimizer = workloads.adam(model, tuned=True)
    for _ in range(steps()):
        features, target = default_collate(list(itertools.islice(samples, workloads.BATCH)))
        optimizer.zero_grad()
        cross_entropy(model(features), target).backward()
        optimizer.step()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
