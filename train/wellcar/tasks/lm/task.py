"""Fine-tune a causal language model."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from wellcar.base.console import say, warn
from wellcar.base.errors import UserError, require
from wellcar.data.tables.names import align, name_key
from wellcar.data.text.sequences import Sequences
from wellcar.engine.review import Scored
from wellcar.engine.task import Loss, Metric
from wellcar.job.channel import Channel
from wellcar.journal.sections import Section
from wellcar.tasks import huggingface
from wellcar.tasks.lm import base, cpu, fields, generation, lora, network, packing, parameters, quantize, review, stream
from wellcar.tasks.lm.encoding import encode
from wellcar.tasks.lm.export import export
from wellcar.tasks.lm.loss import next_token_loss
from wellcar.tasks.lm.reader import Placed, Reader
from wellcar.tasks.lm.settings import LanguageModelSettings
from wellcar.tasks.lm.weight_type import weight_type
from wellcar.tasks.splits import hold_out


class LanguageModelTask(huggingface.TokenizingTask):
    Settings = LanguageModelSettings

    _inputs = network.Inputs()
    wellcar_serving = False
    """Whether rows are a client's, and may say how to generate. In a file, a column `temperature` is only data."""

    def prepare(self, train: Channel) -> dict[str, Any]:
        if self.settings.target is not None:
            raise UserError("The lm task has no target: it predicts the next token. For labels, use --task text.")
        base.check_settings(self)
        config, transformers = huggingface.load(self, "AutoConfig"), require("transformers", "text")
        # transformers loads BERT as a causal model without complaint. It then sees the token that it is to predict.
        encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        if encoder or getattr(config, "is_encoder_decoder", False):
            raise UserError(
                f"{self.settings.model} is a {config.model_type}, not a causal model such as GPT-2 or Llama."
            )
        if self.settings.quantize != "none":
            quantize.check_possible(self, config)
        length = self.token_limit(1024)
        how = f"LoRA of rank {self.settings.lora_rank}" if self.settings.lora_rank else "all its weights"
        say(f"Tuning {self.settings.model} ({how}) on up to {length:,} tokens a row. See --model and --lora_rank.")
        reader = Reader(self.tokenizer, self.settings.record_fields)
        reader.check_names(self._records(train, reader))
        chat = any(reader.is_chat(*first) for first in islice(self._records(train, reader), 1))
        turn_ends = self.tokenizer.convert_tokens_to_ids(reader.template.turn_ends)
        data = {"chat": chat, "commit": huggingface.hub_commit(self), "reading": 2, "turn_ends": turn_ends}
        if folder := base.linked_folder(self):
            data["folder"] = folder
        if self.settings.adapter_only:
            data["digest"] = base.local_digest(self)
        return {"max_length": length, "data": data} | ({"model_format": 2} if reader.names else {})

    def defaults(self) -> dict[str, Any]:
        return {
            "batch_size": 8,
            "epochs": 3,
            "lr": 3e-4 if self.settings.lora_rank else 3e-5,
            "schedule": "cosine",
            "warmup": 0.05,
            "clip_norm": 1.0,
            "workers": 0,  # The tokens are ready, and slicing them costs less than a process would.
            **cpu.defaults(self),
            **stream.defaults(self),
        }

    def datasets(self) -> dict[str, Any]:
        if "train" in self.channels:
            base.check_settings(self)  # A job that resumes is not prepared, and may ask for another export.
        sets: dict[str, Any] = {}
        for name in ("train", "validation", "test"):
            if name not in self.channels:
                continue
            if self.channels[name].streamed:
                stream.check_settings(self, name)
                sets[name] = stream.StreamedRows(self.channels[name], self._reader, self.max_length, self.settings.pack)
                continue
            sequences = self._sequences(self.channels[name])
            chosen = np.arange(len(sequences))
            if name == "train" and "validation" not in self.channels:
                fraction = self.settings.validation_fraction
                fraction = min(0.05, 1000 / len(chosen)) if fraction is None else fraction
                if (held := hold_out(len(chosen), seed=self.settings.seed, fraction=fraction)).any():
                    say(f"No validation channel: holding out {held.sum():,} of {len(chosen):,} sequences.")
                    sets["validation"], chosen = self._rows(sequences, chosen[held], "validation"), chosen[~held]
            sets[name] = self._rows(sequences, chosen, name)
        return sets

    def collate(self, samples: list[list[packing.Tokens]]) -> dict[str, torch.Tensor]:
        width = self.padded_width(max(sum(map(len, row)) for row in samples))
        return packing.collate(samples, self.tokenizer.pad_token_id, width)

    def model(self) -> nn.Module:
        model, self._inputs = network.build(self)
        cpu.speed_up(self, model)
        self._warn_of_a_new_end(model)
        generation.stop_at(model, self.tokenizer, self._turn_ends)
        return model

    def read_model(self, auto: Any, **options: Any) -> tuple[Any, Any]:
        config, folder = huggingface.load(self, "AutoConfig"), base.find(self)
        if self.settings.quantize != "none":
            quantize.check_possible(self, config)
            options |= quantize.loading_options(self, config, options["dtype"])
        if self.saved_weights is not None:
            self.saved_weights = lora.plain_weights(self.saved_weights)
        if folder:
            model, report = auto.from_pretrained(str(folder), config=config, trust_remote_code=False, **options)
            huggingface.restore_generation(self, model)
        else:
            model, report = super().read_model(auto, **options)
        quantize.settle(model)
        return model, report

    @property
    def wellcar_rebuilds_frozen(self) -> bool:
        return not base.is_overwritten(self)

    def held_type(self) -> torch.dtype:
        return weight_type(self)

    def loss(self, model: nn.Module, batch: Mapping[str, torch.Tensor]) -> Loss:
        return next_token_loss(model, self._inputs.of(batch), batch["targets"], batch.get("learned"))

    def metrics(self) -> dict[str, Metric]:
        return {"perplexity": lambda sums, counts: float((sums.double().sum() / counts.sum()).exp())}

    def wellcar_describe(self, datasets: Mapping[str, Any]) -> Iterator[Section]:
        return review.example(self.tokenizer, datasets["train"])

    def wellcar_review(self, scored: Scored) -> Iterator[Section]:
        return review.generations(self.tokenizer, scored, huggingface.positions(huggingface.load(self, "AutoConfig")))

    def export(self, model: Any, folder: Path) -> None:
        export(self, model, folder)

    def signature(self) -> tuple[dict[str, str], dict[str, str]]:
        return {"prompt": "any"}, {"prediction": "string"}

    def read(self, path: Path) -> Iterator[pa.Table]:
        return generation.read_prompts(path, self.settings.encoding)

    def predict(self, model: Any, rows: pa.Table) -> list[str]:
        rows, positions = align(rows, ["prompt", "text", "messages"]), huggingface.positions(model.config)
        if rows.column_names == ["0"]:
            rows = rows.rename_columns(["prompt"])
        prompts, repeated, asked = [], [], []
        inputs = set(map(name_key, (*fields.INPUTS, *self._reader.names.values())))
        for number, row in enumerate(rows.to_pylist(), 1):
            # Tokenizing takes hundreds of times the text's memory.
            size = sum(len(str(row[name] or "")) for name in row if self.wellcar_serving and name_key(name) in inputs)
            if size > generation.MOST_CHARACTERS_PER_TOKEN * positions:
                raise UserError(f"Row {number} has {size:,} characters; the model takes {positions - 1:,} tokens.")
            try:
                tokens, end = self._reader.prompt_tokens(row, self.state["data"]["chat"])
                prompts.append(tokens)
                repeated.append(end)
                asked.append(parameters.of_row(row if self.wellcar_serving else {}, self.settings.max_new_tokens))
            except UserError as error:
                raise UserError(f"Row {number}: {error}") from None
            if len(prompts[-1]) >= positions:
                raise UserError(f"Row {number} has {len(prompts[-1]):,} tokens; the model takes {positions - 1:,}.")
        answers = generation.generate(model, self.tokenizer, prompts, asked, positions, self._turn_ends)
        return [answer.removeprefix(end) for answer, end in zip(answers, repeated, strict=True)]

    @cached_property
    def _reader(self) -> Reader:
        return Reader(self.tokenizer, self.settings.record_fields, as_earlier="reading" not in self.state["data"])

    @property
    def _turn_ends(self) -> list[int]:
        return list((self.state or {}).get("data", {}).get("turn_ends", ()))

    def _records(self, channel: Channel, reader: Reader) -> Iterator[Placed]:
        if channel.streamed:
            return stream.StreamedRows(channel, reader, length=0, pack=False).first_records()
        return reader.records(channel, self.settings.encoding)

    def _warn_of_a_new_end(self, model: Any) -> None:
        is_frozen = not any(weight.requires_grad for weight in model.get_output_embeddings().parameters())
        new = [token for token in self._turn_ends[:1] if token not in generation.end_tokens(model, self.tokenizer)]
        if new and is_frozen and self.state["data"]["chat"] and "train" in self.channels:
            warn(
                f"Replies end with {self.tokenizer.decode(new)}, which this model may never have learned to write, "
                "and LoRA leaves the output layer as it is. If the report's generations do not stop, add that layer "
                "to lora_modules, train all weights, or start from the instruction-tuned model."
            )

    def _sequences(self, channel: Channel) -> Sequences:
        sequences = Sequences(self.scratch / "lm" / channel.name)
        if not sequences.written():
            sequences.write(encode(channel, self._reader, self.max_length, self.settings.encoding))
        if not len(sequences):
            raise UserError(f"Channel {channel.name} holds no text to learn from: {channel.path}.")
        say(f"Channel {channel.name}: {sequences.lengths().sum():,} tokens in {len(sequences):,} sequences.")
        return sequences

    def _rows(self, sequences: Sequences, chosen: packing.Tokens, name: str) -> packing.Rows:
        members = Sequences(self.scratch / "lm" / f"{name}-rows")
        if not members.written():
            # Files are often sorted, and a row should hold a fair mix.
            mixed = np.random.RandomState(self.settings.seed).permutation(chosen)
            packed = packing.pack(mixed, sequences.lengths(), self.max_length)
            members.write(packed if self.settings.pack else chosen[:, None])
        return packing.Rows(sequences, members)
