"""How good the image, text and language models are with the default settings. It measures each data set it is given.

    python benchmarks/quality.py --fashion FOLDER --sms FILE --shakespeare FILE

Each job runs through the real command. The exit code is 1 if a figure misses its bar.
"""

import argparse
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LM = "distilbert/distilgpt2"
LM_TOKENS = 256
HELD_OUT_CHARACTERS = 15_000


def train(work: Path, **settings: object) -> tuple[dict[str, float], float]:
    """The job's metrics, and the seconds from its start to its exit."""
    flags = [f"--{name}={value}" for name, value in {**settings, "output_dir": work / "out"}.items()]
    start = time.monotonic()
    subprocess.run([sys.executable, "-m", "wellcar", "train", *flags], stdout=sys.stderr, check=True)
    return json.loads((work / "out/metrics.json").read_text()), time.monotonic() - start


def report(name: str, value: float, bar: str, met: bool) -> bool:
    print(f"{name:<52}{value:>12.6g}   {bar:<14}{'met' if met else 'MISSED'}", flush=True)
    return met


def fashion(folder: Path, work: Path, seed: int) -> list[bool]:
    metrics, seconds = train(work, train=folder, test=folder, seed=seed)
    return [
        report("Fashion-MNIST: test accuracy", metrics["test_accuracy"], ">= 0.92", metrics["test_accuracy"] >= 0.92),
        report("Fashion-MNIST: seconds", seconds, "<= 240", seconds <= 240),
    ]


def sms(file: Path, work: Path, seed: int) -> list[bool]:
    import wellcar

    lines = file.read_bytes().splitlines()
    random.Random(seed).shuffle(lines)
    for name, part in {"test": lines[: len(lines) // 5], "train": lines[len(lines) // 5 :]}.items():
        (work / f"{name}.tsv").write_bytes(b"\n".join(part) + b"\n")
    metrics, _ = train(work, train=work / "train.tsv", test=work / "test.tsv", seed=seed)
    trained = json.loads((work / "out/model/model.json").read_text())["preprocessing"]["data"]["rows"]
    rows = trained + len(wellcar.load(work / "out/model").predict(work / "test.tsv"))
    return [
        report(
            "SMS: accuracy on a held-out fifth", metrics["test_accuracy"], ">= 0.985", metrics["test_accuracy"] >= 0.985
        ),
        report("SMS: rows read", rows, f"= {len(lines)}", rows == len(lines)),
    ]


def shakespeare(file: Path, work: Path, seed: int) -> list[bool]:
    text = file.read_text()
    cut = text.index("\n\n", len(text) - HELD_OUT_CHARACTERS) + 2
    (work / "train.txt").write_text(text[:cut])
    (work / "test.txt").write_text(text[cut:])
    # A short run of small batches, so that it takes minutes on a CPU.
    short = {"max_steps": 20, "batch_size": 4, "max_length": LM_TOKENS, "validation_fraction": 0}
    metrics, _ = train(
        work, train=work / "train.txt", test=work / "test.txt", model=LM, lora_rank=8, seed=seed, **short
    )
    ours, before, after = (
        metrics["test_perplexity"],
        perplexity(LM, text[cut:]),
        perplexity(work / "out/model", text[cut:]),
    )
    return [
        report("Shakespeare: held-out perplexity after LoRA", ours, f"< {before:.6g}", ours < before),
        report(
            "Shakespeare: the same, in plain transformers",
            after,
            "within 0.01%",
            math.isclose(ours, after, rel_tol=1e-4),
        ),
    ]


def perplexity(name: str | Path, text: str) -> float:
    """With no code of ours: the text and an end token, in blocks, each scored by the model's own loss."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    ids = torch.tensor([[*tokenizer(text, verbose=False).input_ids, tokenizer.eos_token_id]])
    blocks = [block for block in ids.split(LM_TOKENS, 1) if block.numel() > 1]
    with torch.no_grad():
        total = sum(model(block, labels=block).loss.item() * (block.numel() - 1) for block in blocks)
    return math.exp(total / sum(block.numel() - 1 for block in blocks))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fashion", type=Path, help="the folder of Fashion-MNIST's four IDX files")
    parser.add_argument("--sms", type=Path, help="the SMS Spam Collection: a label, a tab and a message on each line")
    parser.add_argument("--shakespeare", type=Path, help="Tiny Shakespeare's input.txt")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chosen = {measure: path for measure in (fashion, sms, shakespeare) if (path := getattr(options, measure.__name__))}
    if not chosen:
        parser.error("give at least one data set")
    met = []
    for measure, path in chosen.items():
        with tempfile.TemporaryDirectory() as work:
            met += measure(path, Path(work), options.seed)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
