"""Write a chat with the model's template, and find the assistant's replies in the text."""

import contextlib
import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from wellcar.base.errors import UserError
from wellcar.tasks.lm import fields
from wellcar.tasks.lm.records import Chat, Messages, decoded

# For a base model whose tokenizer has no template. It is saved with a model that learned from chats.
PLAIN_TEMPLATE = (
    "{% if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}"
    "{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% else %}{{ '\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# In characters, the most that a template puts before a reply of its own accord, such as an empty think block.
_LONGEST_OPENING = 100
_MARK = "Zq7Zq"
_QUESTION, _ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": _MARK}
# Mistral's template wants ids of nine characters.
_RESULT = {"role": "tool", "content": "R", "name": "f", "tool_call_id": "call00001"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"key": _MARK}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}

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


def start_tokens(tokenizer: Any) -> list[int]:
    first = tokenizer("a")["input_ids"][:1]
    return list(first) if first == [tokenizer.bos_token_id] else []


def render(tokenizer: Any, messages: Messages, tools: Any = None, *, ask: bool = False, **options: Any) -> str:
    """With `ask`, the text ends where the assistant's next reply would begin."""
    try:
        text: str = tokenizer.apply_chat_template(
            messages,
            tools=decoded(tools) or None,
            chat_template=None if tokenizer.chat_template else PLAIN_TEMPLATE,
            add_generation_prompt=ask,
            tokenize=False,
            **options,
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise UserError(f"the model's chat template refuses these messages: {error}") from None
    return text


class Template:
    """Templates declare nothing, so it learns their ways by giving them small chats."""

    def __init__(self, tokenizer: Any, warn: Callable[[str], None]) -> None:
        self._tokenizer, self._warn = tokenizer, warn
        self._source = str(tokenizer.chat_template or PLAIN_TEMPLATE)

    def prompt(self, chat: Chat) -> str:
        """A file of examples ends each chat with the reply that is to be predicted."""
        chat = self._adapted(chat)
        answered = chat.messages[1:] and chat.messages[-1]["role"] == "assistant"
        return self._render(chat, chat.messages[:-1] if answered else chat.messages, ask=True)

    def passages(self, chat: Chat) -> list[Passage]:
        """The whole chat, and the chat up to each reply that the whole does not show as the model must write it."""
        chat = self._adapted(chat)
        text = self._render(chat, chat.messages)
        self._check_context(chat, text)
        spans, passages = list[Span](), list[Passage]()
        for number in reversed([number for number, learned in enumerate(chat.learned) if learned]):
            before, reply = self._exchange(chat, number, text if number == len(chat.messages) - 1 else None)
            self._check_reply(chat, number, reply)
            if not spans and (before + reply).startswith(text):
                text = before + reply
            if span := self._find(text, before, reply, chat.messages[number]):
                spans.append(span)
                continue
            if spans:
                passages.append(Passage(text, spans, opens=False, closes=False))
            text, spans = before + reply, [(len(before), len(before + reply))]
        return [Passage(text, spans, opens=False, closes=False), *reversed(passages)]

    @cached_property
    def turn_ends(self) -> list[str]:
        """The tokens that end a reply in words, and one that calls a tool."""
        after_words = self._added.findall(self._probe(_ANSWER).rpartition(_MARK)[2])
        inside, called, after_call = self._probe(_CALLING).rpartition(_MARK)
        # A token that also stands inside a reply ends only a part of it.
        ends = [token for token in after_words if token not in inside][:1]
        return list(dict.fromkeys(ends + (self._added.findall(after_call)[-1:] if called else [])))

    def _probe(self, message: dict[str, Any]) -> str:
        with contextlib.suppress(UserError):
            return self._exchange(self._adapted(Chat([_QUESTION, message], [False, True])), 1)[1]
        return ""

    def _exchange(self, chat: Chat, number: int, through: str | None = None) -> tuple[str, str]:
        """What the model is given before a reply, and what it must then write."""
        earlier, message = chat.messages[:number], chat.messages[number]
        through = through or self._render(chat, [*earlier, message])
        before = self._render(chat, earlier, ask=True) if earlier else self._opening(chat)
        shared = start = _shared(before, through)
        if shared < len(before) and earlier and shared < _shared(before, self._render(chat, earlier)):
            # The earlier turns have changed too: Mistral's template drops the system message once a reply follows.
            start = self._after_prompt(chat, number, before, through)
        else:
            # A request for a reply may open a think block that the reply lacks.
            start = self._token_start(through, shared)
            before = through[:start]
        reply = through[start:]
        return before, reply if self._closes_replies else reply + self._closing(chat, number, reply)

    def _opening(self, chat: Chat) -> str:
        """What stands before a reply that begins its chat."""
        return self._render(chat, [_ANSWER]).partition(_MARK)[0]

    def _after_prompt(self, chat: Chat, number: int, before: str, through: str) -> int:
        """Where the reply begins in `through`: after the longest end of `before` that stands ahead of its words."""
        words = _shared(through, self._render(chat, [*chat.messages[:number], _ANSWER]))
        ends = range(words, max(0, words - _LONGEST_OPENING), -1)
        backwards = before[: -_LONGEST_OPENING - 1 : -1]
        return max(ends, key=lambda end: _shared(backwards, through[:end][::-1]), default=words)

    def _token_start(self, text: str, position: int) -> int:
        near = self._added.finditer(text, max(0, position - _LONGEST_OPENING), position + _LONGEST_OPENING)
        return next((token.start() for token in near if token.start() < position < token.end()), position)

    def _closing(self, chat: Chat, number: int, reply: str) -> str:
        """For a template that ends no reply: the token that opens the next turn, as in GLM's, or else EOS."""
        following = _RESULT if "tool_calls" in chat.messages[number] else _QUESTION
        with contextlib.suppress(UserError):
            longer = self._render(chat, [*chat.messages[: number + 1], following])
            tail = reply[-8:]
            if tail and (found := re.findall(f"{re.escape(tail)}({self._added.pattern})", longer)):
                return str(found[-1])
        return self._tokenizer.eos_token or ""

    def _find(self, text: str, before: str, reply: str, message: Mapping[str, Any]) -> Span | None:
        """Where `text` has the reply. Once another turn follows, it may lack an empty think block or a second end."""
        if text.startswith(before + reply):
            return len(before), len(before + reply)
        start = self._token_start(text, _shared(before, text))
        if len(before) - start > _LONGEST_OPENING or (start < len(before) and not self._is_markup(before[start:])):
            return None
        shorter = reply.removesuffix(self._tokenizer.eos_token or "")
        reply = shorter if shorter.rstrip().endswith(tuple(self.turn_ends)) else reply
        needed = [part for _, part in _parts(message) if part in reply]
        for skipped in range(min(_LONGEST_OPENING, len(reply.rstrip()))):
            rest = reply[skipped:]
            if text.startswith(rest, start) and all(part in rest for part in needed):
                return start, start + len(rest)
        return None

    def _is_markup(self, text: str) -> bool:
        return not re.sub(r"</?think>", "", text).strip()

    def _adapted(self, chat: Chat) -> Chat:
        reserved = {"messages", "ask", "tokenizer", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        if taken := sorted(reserved & chat.options.keys()):
            raise UserError(f"`chat_template_kwargs` holds the template's variables, and cannot set {taken[0]!r}.")
        return replace(chat, messages=[self._adapted_message(dict(message)) for message in chat.messages])

    def _adapted_message(self, message: dict[str, Any]) -> dict[str, Any]:
        if message["role"] not in ("system", "user", "assistant", "tool") and not self._names(message["role"]):
            if message["role"] != "developer":
                raise UserError(
                    f"the role {message['role'][:40]!r} is not system, user, assistant or tool. "
                    "Say who is who, as in --record_fields user=customer,assistant=agent."
                )
            message["role"] = "system"
        if thought := next((message[name] for name in fields.REASONING if message.get(name)), None):
            message |= {name: thought for name in fields.REASONING if self._names(name)}
        if "tool_calls" in message and self._takes_arguments_as_text:
            message["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        return message

    def _check_context(self, chat: Chat, text: str) -> None:
        if chat.tools and text == self._render(replace(chat, tools=None), chat.messages):
            raise UserError(
                "the model's chat template leaves out `tools`. Choose a model that can call tools. "
                + fields.to_ignore("tools")
            )
        for number, message in enumerate(chat.messages):
            content = message["content"].strip()
            if message["role"] == "assistant" or content in text:
                continue
            # The template may have escaped it, or may write it only while no reply follows.
            changed = [*chat.messages[:number], {**message, "content": _MARK}, *chat.messages[number + 1 :]]
            asked = changed[:-1] if changed[-1]["role"] == "assistant" else changed
            if _MARK not in self._render(chat, asked, ask=True):
                raise UserError(f"the model's chat template leaves out {message['role']} messages. Remove them.")

    def _check_reply(self, chat: Chat, number: int, reply: str) -> None:
        for name, part in _parts(chat.messages[number]):
            if part in reply and (name != "tool_calls" or self._writes_calls(chat, number, part, reply)):
                continue
            if name != "content":
                advice = "Choose a model that can call tools." if name == "tool_calls" else fields.to_ignore(name)
                raise UserError(f"the model's chat template leaves out `{name}`, so it cannot be learned. {advice}")
            self._warn(
                "The model's chat template leaves out or rewrites some of a reply's `content`, such as a think block "
                "or the words beside a tool call. What it leaves out is not learned."
            )

    def _writes_calls(self, chat: Chat, number: int, tool: str, reply: str) -> bool:
        """A reply's own words may name its tool."""
        words = {name: value for name, value in chat.messages[number].items() if name != "tool_calls"}
        if not any(tool in part for _, part in _parts(words)):
            return True
        return reply != self._exchange(replace(chat, messages=[*chat.messages[:number], words]), number)[1]

    def _render(self, chat: Chat, messages: Messages, ask: bool = False) -> str:
        return render(self._tokenizer, messages, chat.tools, ask=ask, **chat.options)

    def _names(self, word: str) -> bool:
        return bool(re.search(rf"""[.'"]{re.escape(word)}\b""", self._source))

    @cached_property
    def _added(self) -> re.Pattern[str]:
        tokens = [token for token in self._tokenizer.get_added_vocab() if token.strip()]
        return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")

    @cached_property
    def _closes_replies(self) -> bool:
        with contextlib.suppress(UserError):
            return bool(self._added.search(render(self._tokenizer, [_QUESTION, _ANSWER]).rpartition(_MARK)[2]))
        return True

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Most apply `tojson` to an object. Some join text, and would fail on an object or print it as Python does."""
        with contextlib.suppress(UserError):
            return "{'key'" in render(self._tokenizer, [_QUESTION, _CALLING])
        with contextlib.suppress(UserError):
            calling = {**_CALLING, "tool_calls": [_with_text_arguments(_CALL)]}
            return _MARK in render(self._tokenizer, [_QUESTION, calling])
        return False


def _shared(first: str, second: str) -> int:
    if second.startswith(first):
        return len(first)
    return len(commonprefix([first, second]))  # noqa: RUF071


def _parts(message: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The texts that a reply must show, each with its field."""
    yield from (("content", part.strip()) for part in re.split("</?think>", message["content"]))
    yield from ((name, str(message[name]).strip()) for name in fields.REASONING if message.get(name))
    yield from (("tool_calls", call["function"]["name"]) for call in message.get("tool_calls", ()))


def _with_text_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return {**call, "function": {**call["function"], "arguments": arguments}}
