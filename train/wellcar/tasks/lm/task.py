"""Fine-tune a causal language model."""

import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn
from torch.nn import functional

from wellcar.base.console import say, warn
from wellcar.base.errors import UserError, require
from wellcar.data.tables.names import align
from wellcar.data.text.sequences import Sequences
from wellcar.engine.device import AUTOCAST_TYPES, choose_precision
from wellcar.engine.task import Loss, Metric
from wellcar.job.channel import Channel
from wellcar.tasks import huggingface
from wellcar.tasks.lm import flash, generation, lora, packing
from wellcar.tasks.lm.encoding import PLAIN_TEMPLATE, encode, starts_with_chat
from wellcar.tasks.lm.settings import LanguageModelSettings
from wellcar.tasks.splits import hold_out

ADAPTER = "adapter"


class LanguageModelTask(huggingface.TokenizingTask):
    Settings = LanguageModelSettings

    _takes_positions = True
    _flash = False

    def prepare(self, train: Channel) -> dict[str, Any]:
        if self.settings.target is not None:
            raise UserError("The lm task has no target: it predicts the next token. For labels, use --task text.")
        config, transformers = huggingface.load(self, "AutoConfig"), require("transformers", "text")
        # transformers loads BERT as a causal model without complaint. It then sees the token that it is to predict.
        encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        if encoder or getattr(config, "is_encoder_decoder", False):
            raise UserError(
                f"{self.settings.model} is a {config.model_type}, not a causal model such as GPT-2 or Llama."
            )
        length = self.token_limit(1024)
        how = f"LoRA of rank {self.settings.lora_rank}" if self.settings.lora_rank else "all its weights"
        say(f"Tuning {self.settings.model} ({how}) on up to {length:,} tokens a row. See --model and --lora_rank.")
        return {"max_length": length, "data": {"chat": starts_with_chat(train, self.settings.encoding)}}

    def defaults(self) -> dict[str, Any]:
        return {
            "batch_size": 8,
            "epochs": 3,
            "lr": 3e-4 if self.settings.lora_rank else 3e-5,
            "schedule": "cosine",
            "warmup": 0.05,
            "clip_norm": 1.0,
            "workers": 0,  # The tokens are ready, and slicing them costs less than a process would.
        }

    def datasets(self) -> dict[str, Any]:
        sets = {}
        for name in ("train", "validation", "test"):
            if name not in self.channels:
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
        model = huggingface.load_model(self, "AutoModelForCausalLM", dtype=self._weight_type())
        if len(self.tokenizer) > (known := model.get_input_embeddings().num_embeddings):
            raise UserError(
                f"The tokenizer of {self.settings.model} has {len(self.tokenizer):,} tokens, but the model has "
                f"{known:,}. Save the model again after resize_token_embeddings."
            )
        self._takes_positions = _separates_packed(model)
        if self.settings.pack and self.channels and not self._takes_positions:
            warn(f"In {self.settings.model}, packed documents see those before them. --pack false keeps them apart.")
        if "train" in self.channels and self.on_gpu and self._takes_positions and (half := self._arithmetic_type()):
            reason = flash.enable(model, half)
            self._flash = reason is None
            if reason and self.settings.pack:
                say(f"Packed rows get a mask, not flash attention, in {self.settings.model}: {reason}.")
        if self.settings.gradient_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise UserError(f"{self.settings.model} does not support gradient_checkpointing. Leave it out.")
            # transformers 5 renamed it.
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        tuned: nn.Module = lora.add_adapters(model, self.settings) if self.settings.lora_rank else model
        return tuned.train()

    def loss(self, model: nn.Module, batch: Mapping[str, torch.Tensor]) -> Loss:
        positions = {"position_ids": batch["position_ids"]} if self._takes_positions else {}
        packed = flash.inputs(batch) if self._flash else {}
        logits = model(input_ids=batch["input_ids"], use_cache=False, **positions, **packed).logits
        targets = batch["targets"]
        each = functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        sums, counts = each.view_as(targets).sum(1), (targets != packing.IGNORED).sum(1)
        return Loss(sums.sum() / counts.sum(), counts.sum(), sums, counts)

    def metrics(self) -> dict[str, Metric]:
        return {"perplexity": lambda sums, counts: float((sums.double().sum() / counts.sum()).exp())}

    def export(self, model: Any, folder: Path) -> None:
        tokenizer = huggingface.load_tokenizer(self)
        if self.state["data"]["chat"] and not tokenizer.chat_template:
            tokenizer.chat_template = PLAIN_TEMPLATE
        if not self.settings.lora_rank:
            return huggingface.save(model, tokenizer, folder)
        if self.folder:
            earlier = self.channels.get("init_from")
            lora.name_base(model, self.folder / ADAPTER, earlier.path if earlier else self.folder)
        # Left to decide about the embeddings, peft asks the hub.
        model.save_pretrained(folder / ADAPTER, save_embedding_layers=False)
        return huggingface.save(model.get_base_model(), tokenizer, folder, lora.merged_weights(model))

    def signature(self) -> tuple[dict[str, str], dict[str, str]]:
        return {"prompt": "any"}, {"prediction": "string"}

    def read(self, path: Path) -> Iterator[pa.Table]:
        return generation.read_prompts(path, self.settings.encoding)

    def predict(self, model: Any, rows: pa.Table) -> list[str]:
        rows, positions = align(rows, ["prompt", "text", "messages"]), huggingface.positions(model.config)
        if rows.column_names == ["0"]:
            rows = rows.rename_columns(["prompt"])
        prompts = []
        for number, row in enumerate(rows.to_pylist(), 1):
            try:
                prompts.append(generation.prompt_tokens(row, self.tokenizer, self.state["data"]["chat"]))
            except UserError as error:
                raise UserError(f"Row {number}: {error}") from None
            if len(prompts[-1]) >= positions:
                raise UserError(f"Row {number} has {len(prompts[-1]):,} tokens; the model takes {positions - 1:,}.")
        return generation.generate(model, self.tokenizer, prompts, self.settings.max_new_tokens, positions)

    def _sequences(self, channel: Channel) -> Sequences:
        sequences = Sequences(self.scratch / "lm" / channel.name)
        if not sequences.written():
            sequences.write(encode(channel, self.tokenizer, self.max_length, self.settings.encoding))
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

    def _arithmetic_type(self) -> torch.dtype | None:
        """That of autocast, if it is on."""
        device = torch.device("cuda" if self.on_gpu else "cpu")
        return AUTOCAST_TYPES.get(choose_precision(self.settings.precision, device))

    def _weight_type(self) -> torch.dtype:
        """Frozen weights need no more precision than the arithmetic has, and take half the memory."""
        if not self.settings.lora_rank:
            return torch.float32
        if "train" in self.channels:
            half = self._arithmetic_type()
            return half if half and (self.on_gpu or half == torch.bfloat16) else torch.float32
        # A saved model keeps the type that it was trained in, unless fp32 is asked for or the GPU lacks that type.
        trained: torch.dtype = huggingface.load(self, "AutoConfig").dtype or torch.float32
        lacking = trained == torch.bfloat16 and self.on_gpu and not torch.cuda.is_bf16_supported(False)
        return torch.float32 if lacking or self.settings.precision in ("fp32", "tf32") else trained


def _separates_packed(model: Any) -> bool:
    """Whether positions that start over hide what came before, as they do in most architectures."""
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return False
    ids, positions = torch.tensor([[1, 2, 5, 6], [3, 4, 5, 6]]), torch.tensor([[0, 1, 0, 1]] * 2)
    with torch.no_grad():
        first, second = model(input_ids=ids, position_ids=positions, use_cache=False).logits.float()
    difference = (first - second).abs().mean(1)
    return bool(difference[2] <= difference[0] / 1000)
