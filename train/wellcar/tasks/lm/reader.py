"""Turn records into the texts that a model learns, or is asked to continue."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from wellcar.base.console import warn
from wellcar.base.errors import UserError
from wellcar.data.tables.names import listing, name_key
from wellcar.data.text import corpus
from wellcar.job.channel import Channel
from wellcar.tasks.lm import earlier, fields, records
from wellcar.tasks.lm.records import Chat
from wellcar.tasks.lm.template import Passage, Template, render, start_tokens

Placed = tuple[str, dict[str, Any]]


class Reader:
    """`names` is the setting `record_fields`. With `as_earlier`, it reads as `earlier` describes."""

    def __init__(self, tokenizer: Any, names: Mapping[str, str] | None = None, as_earlier: bool = False) -> None:
        self.tokenizer, self.names, self._as_earlier = tokenizer, names or {}, as_earlier
        self._warned, self._layouts = set[str](), set[bool]()
        self.template = Template(tokenizer, self.warn_once)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def records(self, channel: Channel, encoding: str | None) -> Iterator[Placed]:
        for file in corpus.corpus_files(channel):
            if corpus.holds_records(file, encoding):
                yield from self._of_file(file, encoding)

    def of_columns(self, record: dict[str, Any]) -> dict[str, Any]:
        """For a row of Parquet."""
        return record if self._as_earlier else {name: records.without_nulls(item) for name, item in record.items()}

    def of_channel(self, channel: Channel, encoding: str | None) -> Iterator[Passage]:
        left_out = 0
        for file in corpus.corpus_files(channel):
            if not corpus.holds_records(file, encoding):
                yield from self._of_document(file, encoding)
                continue
            for where, record in self._of_file(file, encoding):
                passages = self.passages(where, record)
                left_out += not passages
                yield from passages
        if left_out:
            warn(describe_left_out(channel, f"{left_out:,}"))

    def passages(self, where: str, record: Mapping[str, Any]) -> list[Passage]:
        """Empty if the record is marked as not to be learned."""
        with _placed(where):
            passages = [earlier.passage(record, self.tokenizer)] if self._as_earlier else self._passages(record)
            for passage in passages:
                passage.text.encode()
        return passages

    def is_chat(self, where: str, record: Mapping[str, Any]) -> bool:
        with _placed(where):
            return records.chat(records.renamed(record, self.names), self.names) is not None

    def check_names(self, rows: Iterable[Placed]) -> None:
        """A mistyped name would leave its field out without a word."""
        missing = {
            name_key(theirs): theirs for name, theirs in self.names.items() if theirs and name not in fields.ROLES
        }
        seen: dict[str, None] = {}
        for _, record in rows if missing else ():
            lists = [value for value in map(records.decoded, record.values()) if isinstance(value, list)]
            keys = [*record, *(key for turns in lists for turn in turns if isinstance(turn, dict) for key in turn)]
            seen |= dict.fromkeys(keys if len(seen) < 100 else ())
            for key in keys:
                missing.pop(name_key(key), None)
            if not missing:
                return
        if missing:
            raise UserError(
                f"record_fields names {listing(missing.values())}, but the training records have "
                f"{listing(seen) or 'no fields'}."
            )

    def prompt_tokens(self, row: Mapping[str, Any], is_chat_model: bool) -> tuple[list[int], str]:
        """Also the end that the answer will repeat. To a chat model, a plain prompt is a user's message."""
        given = row if self._as_earlier else records.renamed(row, self.names)
        plain = next((str(given[name]) for name in ("prompt", "text") if given.get(name) is not None), None)
        if plain is not None and plain.startswith('[{"role"'):
            given = {**given, "messages": plain}
        text = self._chat_prompt(given, plain if is_chat_model else None)
        if text is not None:
            return list(self.tokenizer(text, add_special_tokens=False)["input_ids"]), ""
        if plain is None:
            raise UserError(f"give `prompt`, `text` or `messages`. The input has {listing(row)}.")
        start = start_tokens(self.tokenizer) if self._opens(plain) else []
        asked = plain if self._as_earlier else _without_last_space(plain)
        tokens = start + self.tokenizer(asked, add_special_tokens=False)["input_ids"]
        return tokens or [self.tokenizer.pad_token_id], plain[len(asked) :]

    def _chat_prompt(self, row: Mapping[str, Any], plain: str | None) -> str | None:
        asked = [] if plain is None else [{"role": "user", "content": plain}]
        if self._as_earlier:
            messages = earlier.conversation(row) or asked
            messages = messages[:-1] if messages[1:] and messages[-1]["role"] == "assistant" else messages
            return render(self.tokenizer, messages, row.get("tools"), ask=True) if messages else None
        question = {name: value for name, value in row.items() if name not in fields.ANSWERS}
        chat = records.chat({**question, "output": ""} if "input" in row else question, self.names)
        if chat is None and asked:
            chat = records.chat({**question, "messages": asked}, self.names)
        return self.template.prompt(chat) if chat else None

    def _of_file(self, file: Path, encoding: str | None) -> Iterator[Placed]:
        has_columns = corpus.has_columns(file)
        for where, record in corpus.records(file, encoding):
            yield where, self.of_columns(record) if has_columns else record

    def _of_document(self, file: Path, encoding: str | None) -> Iterator[Passage]:
        last = None
        for chunk in corpus.text_chunks(file, encoding):
            yield Passage(chunk, opens=last is None and self._opens(chunk), closes=False, continued=True)
            last = chunk if last is None else last[-100:] + chunk
        if last is not None:
            yield Passage("", opens=False, closes=self._closes(last))

    def _passages(self, given: Mapping[str, Any]) -> list[Passage]:
        record = records.renamed(given, self.names)
        chat, pair = records.chat(record, self.names), records.prompt_and_completion(record)
        if not records.is_wanted(record, is_document=not chat and not pair):
            return []
        if chat or pair:
            self._note_layout(is_chat=bool(chat))
        if chat:
            texts = (value for message in chat.messages for value in message.values() if isinstance(value, str))
            records.refuse_unread(record, "\n".join(texts), is_document=False)
            return self._of_chat(chat)
        if pair:
            text, start = "".join(pair), len(_without_last_space(pair[0]))
            records.refuse_unread(record, text, is_document=False)
            return [Passage(text, [(start, len(text))], self._opens(text), self._closes(text))]
        is_named = any(name_key(name) == name_key(self.names.get("text") or "text") for name in given)
        if isinstance(document := record.get("text", "" if is_named else None), str):
            records.refuse_unread(record, document, is_document=True)
            return [self._of_text(document)]
        raise UserError(
            "a record needs `text`, `messages`, `prompt` and `completion`, or `instruction` and `output`, but this has "
            f"{listing(record) or 'no keys'}. Map names as in --record_fields instruction=question,output=answer."
        )

    def _note_layout(self, is_chat: bool) -> None:
        self._layouts.add(is_chat)
        if len(self._layouts) > 1:
            self.warn_once(
                "Some records are written as chats, and others as a bare `prompt` and `completion`. If all are chats, "
                'give each a `system`, which may be "".'
            )

    def _of_chat(self, chat: Chat) -> list[Passage]:
        if not any(message["role"] == "assistant" for message in chat.messages):
            raise UserError("this chat has no assistant message, so there is nothing to learn from it.")
        return self.template.passages(chat) if any(chat.learned) else []

    def _of_text(self, text: str) -> Passage:
        if any(text.count(end) > 1 or (end in text and end != self._end) for end in self._own_turn_ends):
            self.warn_once(
                "`text` holds chats that are templated already, so the user's turns are learned too. "
                "To learn only the replies, give `messages`, or `prompt` and `completion`."
            )
        return Passage(text, opens=bool(text) and self._opens(text), closes=self._closes(text))

    def _opens(self, text: str) -> bool:
        """Text that is templated already has its start token, and its end."""
        return self._as_earlier or not (self._start and text.startswith(self._start))

    def _closes(self, text: str) -> bool:
        return self._as_earlier or not text.rstrip().endswith(tuple(filter(None, (self._end, *self._own_turn_ends))))

    @cached_property
    def _start(self) -> str | None:
        return self.tokenizer.bos_token and str(self.tokenizer.bos_token)

    @cached_property
    def _end(self) -> str | None:
        return self.tokenizer.eos_token and str(self.tokenizer.eos_token)

    @cached_property
    def _own_turn_ends(self) -> list[str]:
        return self.template.turn_ends if self.tokenizer.chat_template else []


def _without_last_space(prompt: str) -> str:
    """Tokenizers join a space to the word after it, so the model must be left to write both."""
    return prompt.removesuffix(" ")


def describe_left_out(channel: Channel, many: str) -> str:
    return f"Channel {channel.name}: {many} records are left out, as they are marked as bad or have no reply to learn."


@contextlib.contextmanager
def _placed(where: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    except UnicodeError:
        raise UserError(f"{where}: the text holds half of an escaped character, such as \\ud83d.") from None
