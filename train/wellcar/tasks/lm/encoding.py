"""Tokenize a corpus into sequences that fit the model, marked as `packing` describes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from wellcar.base.console import warn
from wellcar.base.errors import UserError
from wellcar.data.tables.names import listing
from wellcar.data.text.corpus import corpus_files, holds_records, records, text_chunks
from wellcar.job.channel import Channel
from wellcar.tasks.lm.chat import Span, conversation, render_replies
from wellcar.tasks.lm.packing import Tokens

_BATCH = 64


@dataclass(frozen=True)
class Passage:
    """A document, or a part of a long one."""

    text: str
    learned: Sequence[Span] | None = None
    """The characters that the loss covers. None for all of them."""
    opens: bool = True
    """Whether it needs the tokenizer's start token. A chat template writes its own, and its own end."""
    closes: bool = True
    continued: bool = False


def starts_with_chat(channel: Channel, encoding: str | None) -> bool:
    for file in corpus_files(channel):
        for _, record in records(file, encoding) if holds_records(file, encoding) else ():
            return bool(record.keys() & {"messages", "conversations", "instruction"}) or isinstance(
                record.get("prompt"), list
            )
    return False


def encode(channel: Channel, tokenizer: Any, length: int, encoding: str | None) -> Iterator[Tokens]:
    """Each document, cut into sequences of at most `length` tokens. Those with nothing to predict are left out."""
    rest, split = np.zeros(0, np.int64), 0
    for passage, tokens in _tokenized(_passages(channel, tokenizer, encoding), tokenizer):
        tokens = np.concatenate([rest, tokens])
        split += passage.learned is not None and len(tokens) > length
        end = len(tokens) - len(tokens) % length if passage.continued else len(tokens)
        rest = tokens[end:]
        pieces = (tokens[start : start + length] for start in range(0, end, length))
        yield from (piece for piece in pieces if (piece[1:] >= 0).any())
    if split:
        warn(
            f"Channel {channel.name}: {split:,} examples are longer than {length:,} tokens and were split, "
            "so a later part does not see the prompt. Raise --max_length if the model allows."
        )


def start_tokens(tokenizer: Any) -> list[int]:
    first = tokenizer("a")["input_ids"][:1]
    return list(first) if first == [tokenizer.bos_token_id] else []


def _tokenized(passages: Iterator[Passage], tokenizer: Any) -> Iterator[tuple[Passage, Tokens]]:
    start, end = start_tokens(tokenizer), [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    while batch := list(islice(passages, _BATCH)):
        partly = any(passage.learned is not None for passage in batch)
        if partly and not tokenizer.is_fast:
            raise UserError("Chats and prompts need a model whose folder has a tokenizer.json. This one has none.")
        texts = [passage.text for passage in batch]
        encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=partly, return_attention_mask=False)
        for row, passage in enumerate(batch):
            ids = np.array(encoded["input_ids"][row], np.int64)
            if passage.learned is not None:
                ids = np.where(_overlap(encoded["offset_mapping"][row], passage.learned), ids, ~ids)
            parts = [start * passage.opens, ids, end * passage.closes]
            yield passage, np.concatenate([np.asarray(part, np.int64) for part in parts])


def _overlap(offsets: Sequence[Span], spans: Iterable[Span]) -> Any:
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    return np.any([(ends > start) & (starts < end) for start, end in spans], axis=0)


def _passages(channel: Channel, tokenizer: Any, encoding: str | None) -> Iterator[Passage]:
    for file in corpus_files(channel):
        if not holds_records(file, encoding):
            number = -1
            for number, chunk in enumerate(text_chunks(file, encoding)):
                yield Passage(chunk, opens=not number, closes=False, continued=True)
            if number >= 0:
                yield Passage("", opens=False)
            continue
        for where, record in records(file, encoding):
            try:
                passage = _passage(record, tokenizer)
                passage.text.encode()
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
            except UnicodeError:
                raise UserError(f"{where}: the text holds half of an escaped character, such as \\ud83d.") from None
            yield passage


def _passage(record: Mapping[str, Any], tokenizer: Any) -> Passage:
    if messages := conversation(record):
        return Passage(*render_replies(tokenizer, messages, record.get("tools")), opens=False, closes=False)
    prompt, completion = record.get("prompt"), record.get("completion")
    if isinstance(prompt, str) and isinstance(completion, str):
        return Passage(prompt + completion, [(len(prompt), len(prompt) + len(completion))])
    if "text" in record and isinstance(record["text"], str | None):
        return Passage(record["text"] or "", opens=bool(record["text"]))
    raise UserError(
        f"a record needs `text`, `messages`, or `prompt` and `completion`, but this has {listing(record) or 'no keys'}."
    )
