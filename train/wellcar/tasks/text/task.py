"""Predict a class, several labels or a quantity from the text in a table's rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import nn

from wellcar.base.console import say, warn
from wellcar.base.errors import UserError
from wellcar.data.kinds import is_plain_text
from wellcar.data.notices import unsaid
from wellcar.data.tables.cells import as_text
from wellcar.data.tables.names import align, find_column, find_target, listing
from wellcar.data.tables.reader import read_table
from wellcar.data.text.corpus import line_tables
from wellcar.data.text.sequences import Sequences
from wellcar.engine.evaluate import needs_only
from wellcar.engine.review import Scored
from wellcar.engine.task import Loss, Metric
from wellcar.job.channel import Channel
from wellcar.journal import sections
from wellcar.journal.sections import Section
from wellcar.tasks import huggingface, pretrained, pretrained_export
from wellcar.tasks.classifier import ClassifierTask, Indices
from wellcar.tasks.detect import count_words, is_prose
from wellcar.tasks.scores import condensed
from wellcar.tasks.text.dataset import HASHES, Texts, shared_texts
from wellcar.tasks.text.fitting import Cells, fit_problem
from wellcar.tasks.text.head import in_target_units, start_head
from wellcar.tasks.text.label_sets import LabelSets
from wellcar.tasks.text.problems import Classes, Problem, Quantity, problem_of
from wellcar.tasks.text.settings import TextSettings

_PROBLEMS: dict[str, Callable[[Any, Any], Problem]] = {
    "classification": Classes,
    "regression": Quantity,
    "multi_label": LabelSets,
}
_SAMPLE_ROWS = 1000
_TOKENIZE_ROWS = 1024
_PREDICT_BATCH = 32


class TextTask(ClassifierTask, huggingface.TokenizingTask):
    Settings = TextSettings

    def prepare(self, train: Channel) -> dict[str, Any]:
        settings, batches = self.settings, read_table(train, target=self.settings.target, settings=self.settings)
        first = next(batches)
        target = find_target(first, settings.target)
        sample = {name: as_text(first[name].slice(0, _SAMPLE_ROWS)).to_pylist() for name in first.column_names}
        targets = [first.select([target]), *(batch.select([target]) for batch in batches)]
        state = {"columns": first.column_names, "target": target, **fit_problem(targets, sample, settings)}
        state["text_columns"] = _text_columns(sample, target, settings.text_columns)
        rows, unused = sum(map(len, targets)), _unused(state)
        reading = listing(state["text_columns"]) + (f", and not {listing(unused)}" if unused else "")
        say(f"{rows:,} rows. Reading {reading}, with {settings.model}. --text_columns and --model change these.")
        width = getattr(huggingface.load(self, "AutoConfig"), "hidden_size", 768)
        state["data"] |= {"rows": rows, "commit": huggingface.hub_commit(self)}
        return {**state, "width": width, "max_length": self.token_limit(256)}

    def defaults(self) -> dict[str, Any]:
        rows = self.state["data"]["rows"]
        batch_size = 32 if rows >= 2000 else 16
        return {
            "batch_size": batch_size,
            # Small data gets more epochs, to make up a useful number of steps.
            "epochs": min(20, max(3, 300 * batch_size // rows)),
            # The usual rates fall with the encoder's width: MiniLM, then BERT's base and large sizes.
            "lr": 1e-4 if self.state["width"] < 512 else 3e-5 if self.state["width"] < 1024 else 1e-5,
            "weight_decay": 0.01,
            "schedule": "linear",
            "warmup": 0.1,
            "clip_norm": 1.0,
            "workers": 0,  # The tokens are ready, and slicing them costs less than a process would.
        }

    def labelled(self, channel: Channel) -> tuple[Indices, Callable[[Indices], Any]]:
        tokens = Sequences(self.scratch / "text" / channel.name)
        if not tokens.written():
            tokens.write(self._read_labelled(channel, tokens.folder / "labels.npy"))
        labels = np.load(tokens.folder / "labels.npy")
        return self._problem.strata(labels), partial(Texts, tokens, labels)

    def collate(self, samples: list[tuple[Indices, Any]]) -> dict[str, torch.Tensor]:
        labels = self._problem.collate([label for _, label in samples])
        return {**self._pad([tokens for tokens, _ in samples]), "label": labels}

    def model(self) -> nn.Module:
        problem_type, outputs = self._problem.head()
        model: nn.Module = pretrained.load_model(
            self,
            "AutoModelForSequenceClassification",
            id2label=dict(enumerate(outputs)),
            label2id={label: index for index, label in enumerate(outputs)},
            problem_type=problem_type,
            pad_token_id=self.tokenizer.pad_token_id,
            ignore_mismatched_sizes=True,
            dtype=torch.float32,
        )
        start_head(model, self._problem, huggingface.load(self, "AutoConfig").problem_type)
        return model.train()

    def loss(self, model: nn.Module, batch: Mapping[str, torch.Tensor]) -> Loss:
        inputs = {name: value for name, value in batch.items() if name != "label"}
        return self._problem.loss(model(**inputs).logits, batch["label"])

    def metrics(self) -> Mapping[str, Metric]:
        return self._problem.metrics()

    # Outputs are condensed only if the metrics have this mark too, and only those of classes do.
    @needs_only(condensed)
    def chart(self, output: torch.Tensor, target: torch.Tensor) -> Mapping[str, Any]:
        return self._problem.chart(output, target)

    def wellcar_describe(self, datasets: Mapping[str, Any]) -> Iterator[Section]:
        rows = [("Target", listing([self.state["target"]])), ("Problem", problem_of(self.state))]
        rows.append(("Text", listing(self.state["text_columns"])))
        if unused := _unused(self.state):
            rows.append(("Left out", f"{listing(unused)}. --text_columns chooses the columns."))
        # A subclass may have made sets of its own.
        if all(isinstance(texts, Texts) for texts in datasets.values()):
            rows += shared_texts(datasets)
        yield sections.table("Columns", [], rows)

    def wellcar_review(self, scored: Scored) -> Iterator[Section]:
        if isinstance(scored.dataset, Texts):
            yield from self._problem.review(scored, partial(self._written, scored))

    def export_type(self) -> torch.dtype:
        # 16 bits would round a quantity to three digits, as its mean goes into the last layer.
        exact = self.settings.export_type == "auto" and not self.state["classes"]
        return torch.float32 if exact else super().export_type()

    def export(self, model: nn.Module, folder: Path) -> None:
        with in_target_units(model, self._problem):
            # A new one, since a tokenizer that has been used would save its last truncation too.
            pretrained_export.save_rounded(self, model, huggingface.load_tokenizer(self), folder)

    def signature(self) -> tuple[dict[str, str], dict[str, str]]:
        outputs = self.output_columns() if self.state["classes"] else {"prediction": "double"}
        return dict.fromkeys(self.state["text_columns"], "any"), outputs

    def read(self, path: Path) -> Iterator[pa.Table] | None:
        files, names = Channel("input", path).files(), self.state["text_columns"]
        plain = len(names) == 1 and all(map(is_plain_text, files))
        return line_tables(files, names[0], self.settings.encoding) if plain else None

    def predict(self, model: nn.Module, rows: pa.Table) -> dict[str, Any]:
        names, device = self.state["text_columns"], next(model.parameters()).device
        rows = align(rows, names)
        if len(names) == rows.num_columns == 1 and rows.column_names[0] not in self.state["columns"]:
            rows = rows.rename_columns(names)
        tokens = list(self._tokenize(rows, "The input"))
        logits = torch.zeros(len(tokens), len(self._problem.head()[1]))
        # Texts of like length go together, so that little is spent on padding.
        order = sorted(range(len(tokens)), key=lambda row: len(tokens[row]))
        for start in range(0, len(order), _PREDICT_BATCH):
            some = order[start : start + _PREDICT_BATCH]
            inputs = {name: value.to(device) for name, value in self._pad([tokens[row] for row in some]).items()}
            logits[some] = model(**inputs).logits.float().cpu()
        return self._problem.predictions(logits)

    @cached_property
    def _problem(self) -> Problem:
        return _PROBLEMS[problem_of(self.state)](self.state, self.settings)

    def _batches(self, channel: Channel) -> Iterator[pa.Table]:
        return read_table(channel, columns=self.state["columns"], target=self.state["target"], settings=self.settings)

    def _read_labelled(self, channel: Channel, labels_file: Path) -> Iterator[list[int]]:
        target, targets, hashes, full = self.state["target"], [], [], 0
        for batch in self._batches(channel):
            if target not in batch.column_names:
                raise UserError(
                    f"Channel {channel.name} has no column {target!r}. It has {listing(batch.column_names)}."
                )
            targets.append(batch.select([target]))
            for tokens in self._tokenize(batch, f"Channel {channel.name}"):
                full += len(tokens) == 2 * self.max_length
                yield tokens
            texts = {
                name: as_text(batch[name]).fill_null("").to_pandas().str.lower() for name in self.state["text_columns"]
            }
            hashes.append(pd.util.hash_pandas_object(pd.DataFrame(texts), index=False).to_numpy())
        np.save(labels_file, self._problem.encode(targets, channel.name))
        np.save(labels_file.with_name(HASHES), np.concatenate(hashes))
        if full:
            limit = self.max_length
            warn(f"Channel {channel.name}: {full:,} texts reach {limit} tokens, and are cut there. See --max_length.")

    def _written(self, scored: Scored, indices: Sequence[int]) -> tuple[list[str], list[list[str]]]:
        """Some samples' texts, from the files, since tokens lose case, accents and unknown words."""
        names, rows = self.state["text_columns"], scored.dataset.rows[list(indices)].tolist()
        found, start = dict[int, list[str]](), 0
        with unsaid():
            for batch in self._batches(self.channels[scored.dataset.tokens.folder.name]):
                for row in (row for row in rows if start <= row < start + len(batch)):
                    found[row] = [as_text(batch[name].slice(row - start, 1))[0].as_py() or "" for name in names]
                start += len(batch)
                if len(found) == len(rows) or not scored.go_on():
                    break
        return names, [found.get(row, [""] * len(names)) for row in rows]

    def _tokenize(self, rows: pa.Table, where: str) -> Iterator[list[int]]:
        names = self.state["text_columns"]
        if absent := [name for name in names if name not in rows.column_names]:
            raise UserError(f"{where} has no column {listing(absent)}. It has {listing(rows.column_names)}.")
        for start in range(0, len(rows), _TOKENIZE_ROWS):
            first, *rest = (as_text(rows[n].slice(start, _TOKENIZE_ROWS)).fill_null("").to_pylist() for n in names)
            second = ["\n".join(parts) for parts in zip(*rest, strict=True)] or None
            encoded = self.tokenizer(first, second, truncation=True, max_length=self.max_length)
            parts = encoded.get("token_type_ids") or [[0] * len(ids) for ids in encoded["input_ids"]]
            for ids, types in zip(encoded["input_ids"], parts, strict=True):
                # An empty text has no tokens at all where a tokenizer adds no special ones.
                yield ids + types or [self.tokenizer.pad_token_id, 0]

    def _pad(self, sequences: Sequence[Any]) -> dict[str, torch.Tensor]:
        width, tokenizer = self.padded_width(max(map(len, sequences)) // 2), self.tokenizer
        ids, types, mask = np.zeros((3, len(sequences), width), np.int64)
        ids[:] = tokenizer.pad_token_id
        for row, sequence in enumerate(sequences):
            count = len(sequence) // 2
            span = slice(width - count, None) if tokenizer.padding_side == "left" else slice(count)
            ids[row, span], types[row, span], mask[row, span] = sequence[:count], sequence[count:], 1
        typed = {"token_type_ids": types} if "token_type_ids" in tokenizer.model_input_names else {}
        return {
            name: torch.tensor(array) for name, array in {"input_ids": ids, "attention_mask": mask, **typed}.items()
        }


def _text_columns(sample: Mapping[str, Cells], target: str, wanted: Sequence[str] | None) -> list[str]:
    if wanted:
        names = [find_column(list(sample), name, "text_columns") for name in wanted]
        if target in names:
            raise UserError(f"text_columns holds the target, {target!r}, which would give the answer away. Remove it.")
        return names
    cells = {name: column for name, column in sample.items() if name != target}
    if not cells:
        raise UserError(f"The data has one column, {target!r}. It takes a column of text and a column of labels.")
    if prose := [name for name in cells if is_prose(cells[name])]:
        return prose
    longest = max(cells, key=lambda name: sum(len(cell or "") for cell in cells[name]))
    if not any(count_words(cell or "") for cell in cells[longest]):
        warn(f"The text task reads only {longest!r}, which holds no words. Check --task and --text_columns.")
    return [longest]


def _unused(state: Mapping[str, Any]) -> list[str]:
    return [name for name in state["columns"] if name not in (state["target"], *state["text_columns"])]
