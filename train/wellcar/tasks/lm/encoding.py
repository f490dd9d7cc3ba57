"""Tokenize documents and chats into sequences that fit the model, marked as `packing` describes."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
from jinja2 import TemplateError

from wellcar.base.console import warn
from wellcar.base.errors import UserError
from wellcar.data.tables.names import listing
from wellcar.data.text.corpus import corpus_files, holds_records, records, text_chunks
from wellcar.job.channel import Channel
from wellcar.tasks.lm.packing import Tokens

_BATCH = 64
# For a base model whose tokenizer has no template. It is saved with a model that learned from chats.
PLAIN_TEMPLATE = (
    "{% if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}"
    "{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% else %}{{ '\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}

Messages = list[dict[str, Any]]
Span = tuple[int, int]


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
            return is_chat(record)
    return False


def is_chat(record: Mapping[str, Any]) -> bool:
    return bool(record.keys() & {"messages", "conversations", "instruction"}) or isinstance(record.get("prompt"), list)


def encode(channel: Channel, tokenizer: Any, length: int, encoding: str | None) -> Iterator[Tokens]:
    splits = count()
    yield from cut(_passages(channel, tokenizer, encoding), tokenizer, length, splits.__next__)
    if split := next(splits):
        warn(f"Channel {channel.name}: {describe_split(f'{split:,}', length)}")


def cut(passages: Iterator[Passage], tokenizer: Any, length: int, on_split: Callable[[], object]) -> Iterator[Tokens]:
    """Each document, cut into sequences of at most `length` tokens. Those with nothing to predict are left out."""
    rest = np.zeros(0, np.int64)
    for passage, tokens in _tokenized(passages, tokenizer):
        tokens = np.concatenate([rest, tokens])
        if passage.learned is not None and len(tokens) > length:
            on_split()
        end = len(tokens) - len(tokens) % length if passage.continued else len(tokens)
        rest = tokens[end:]
        pieces = (tokens[start : start + length] for start in range(0, end, length))
        yield from (piece for piece in pieces if (piece[1:] >= 0).any())


def describe_split(many: str, length: int) -> str:
    return (
        f"{many} examples are longer than {length:,} tokens and were split, "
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
        yield from (record_passage(where, record, tokenizer) for where, record in records(file, encoding))


def record_passage(where: str, record: Mapping[str, Any], tokenizer: Any) -> Passage:
    try:
        passage = _passage(record, tokenizer)
        passage.text.encode()
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    except UnicodeError:
        raise UserError(f"{where}: the text holds half of an escaped character, such as \\ud83d.") from None
    return passage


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


def conversation(record: Mapping[str, Any]) -> Messages | None:
    """The record's messages, from OpenAI's, ShareGPT's or Alpaca's layout. None if it is not a chat."""
    turns = record.get("messages") or record.get("conversations")
    if turns is None and isinstance(record.get("prompt"), list):
        turns = record["prompt"] + (record.get("completion") or [])
    if turns is None and record.get("instruction"):
        request = "\n\n".join(str(part) for part in (record["instruction"], record.get("input")) if part)
        answer = [] if record.get("output") is None else [{"role": "assistant", "content": str(record["output"])}]
        return [{"role": "user", "content": request}, *answer]
    if turns is None:
        return None
    turns = _decoded(turns)
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise UserError('messages must be a list such as [{"role": "user", "content": "..."}].')
    return [_message(turn) for turn in turns]


def render(tokenizer: Any, messages: Messages, tools: Any = None, *, ask: bool = False) -> str:
    """With `ask`, the text ends where the assistant's next reply would begin."""
    try:
        text: str = tokenizer.apply_chat_template(
            messages,
            tools=_decoded(tools) or None,
            chat_template=None if tokenizer.chat_template else PLAIN_TEMPLATE,
            add_generation_prompt=ask,
            tokenize=False,
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise UserError(f"the model's chat template refuses these messages: {error}") from None
    return text


def render_replies(tokenizer: Any, messages: Messages, tools: Any = None) -> tuple[str, list[Span]]:
    """The chat's text, and where in it each of the assistant's replies stands, with the token that ends it."""
    text = render(tokenizer, messages, tools)
    spans: list[Span] = []
    cursor = 0
    for number, message in enumerate(messages):
        if message["role"] != "assistant":
            cursor = _find(text, message, cursor)[1]
            continue
        before = render(tokenizer, messages[:number], tools, ask=True) if number else ""
        through = text if number == len(messages) - 1 else render(tokenizer, messages[: number + 1], tools)
        if text.startswith(through) and through.startswith(before):
            start, cursor = len(before), len(through)
        else:
            # Some templates write a reply differently once another turn follows it.
            start, cursor = _find(text, message, cursor)
            endings = [token for token in tokenizer.all_special_tokens if text.startswith(token, cursor)]
            cursor += max(map(len, endings), default=0)
        spans.append((start, cursor))
    if not spans:
        raise UserError("this chat has no assistant message, so there is nothing to learn from it.")
    return text, spans


def _find(text: str, message: Mapping[str, Any], cursor: int) -> Span:
    content = message["content"].strip()
    start = text.find(content, cursor)
    return (cursor, cursor) if start < 0 else (start, start + len(content))


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    role, content = turn.get("role") or turn.get("from"), turn.get("content", turn.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text", "")) for part in content)
    if content is None and turn.get("tool_calls"):
        content = ""
    if not isinstance(role, str) or not isinstance(content, str):
        raise UserError("each message needs a role and a content, both of them text.")
    # Parquet gives every message every key, and templates test for a key rather than for its value.
    others = {name: value for name, value in turn.items() if value is not None and name not in ("from", "value")}
    return {**others, "role": _ROLES.get(role.lower(), role.lower()), "content": content}


def _decoded(value: Any) -> Any:
    """Tables keep lists as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value
