"""What a record asks to have learned, in the layouts of OpenAI, ShareGPT, Alpaca, Dolly and TRL."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from wellcar.base.errors import UserError
from wellcar.data.tables.names import listing, name_key, respell
from wellcar.tasks.lm import fields

Messages = list[dict[str, Any]]
Names = Mapping[str, str]

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "model", "bot", "chatgpt", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_TRUTH = {"true": True, "1": True, "false": False, "0": False}
# A `label` may as well be a class, so only `false` is taken for a verdict.
_PERHAPS_BAD = ("0", "-1", "no", "bad", "rejected", "undesirable", "incorrect", "wrong")


@dataclass(frozen=True)
class Chat:
    messages: Messages
    learned: list[bool]
    """For each message."""
    tools: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """More variables for the template."""


def renamed(record: Mapping[str, Any], names: Names) -> dict[str, Any]:
    """The record or message under our names, whatever their case, without the fields that it lacks."""
    keys = _keys(tuple(record), tuple(names.items()))
    return {key: value for key, value in zip(keys, record.values(), strict=True) if key and not _is_missing(value)}


def _is_missing(value: Any) -> bool:
    """Tables give null for a field that a row lacks, and pandas gives NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


@lru_cache(maxsize=256)
def _keys(keys: tuple[str, ...], names: tuple[tuple[str, str], ...]) -> list[str]:
    ours = {name_key(theirs): name for name, theirs in names if theirs and name not in fields.ROLES}
    moved = [ours.get(name_key(key)) for key in keys]
    gone = {*moved, *(name for name, theirs in names if not theirs)}
    gone.update(rival for name in moved for rival in fields.RIVALS.get(name or "", ()))
    spelled = respell(keys, fields.NAMES)
    return [new or ("" if key in gone else key) for key, new in zip(spelled, moved, strict=True)]


def is_wanted(record: Mapping[str, Any], is_document: bool) -> bool:
    """False for a row that is marked as a bad example. Refuses a row that asks for what we cannot do."""
    if "chosen" in record or "preferred_output" in record:
        raise UserError(
            f"`{'chosen' if 'chosen' in record else 'preferred_output'}` marks preference data, and lm does not learn "
            "from comparisons. To learn the better replies, name their field, as in --record_fields completion=chosen."
        )
    _refuse(record, fields.MASKS, "lm cannot weigh or mask single tokens")
    if not is_document:
        _refuse(record, fields.MEDIA, "lm learns only text")
    wanted = all(_truth(record, name) for name in ("weight", "kto_tag") if name in record)
    label = "" if is_document else _mark(record.get("label"))
    if label in _PERHAPS_BAD:
        raise UserError(
            f"`label` is {record['label']!r}. If that marks a bad example, write false, and the row is left out. "
            + fields.to_ignore("label")
        )
    # On a record, a name such as `loss` may as well hold a measurement.
    flagged = any(_TRUTH.get(_mark(record[name])) is (not on) for name, on in fields.FLAGS.items() if name in record)
    return wanted and label != "false" and (is_document or not flagged)


def refuse_unread(record: Mapping[str, Any], read: str, is_document: bool) -> None:
    """`read` is all that the record's layout takes from it. Data sets often repeat a part of that in other fields."""
    for name in fields.ANSWERS if is_document else ("context", "input", *fields.REASONING):
        value = record.get(name)
        if value and isinstance(value, str | list) and _text(value).strip() not in read:
            place = "there is no `prompt` or `instruction` for it" if is_document else "its layout has no place for it"
            raise UserError(f"this has `{name}`, but {place}, so it would not be learned. {fields.to_ignore(name)}")


def chat(record: Mapping[str, Any], names: Names) -> Chat | None:
    """None if the record, which has been `renamed`, is plain text."""
    context, turns = _turns(record)
    if not context and not turns:
        return None
    read = [_message(renamed(turn, names), names) for turn in (*context, *turns)]
    messages = [message for message, _ in read]
    learned = [wanted and number >= len(context) for number, (_, wanted) in enumerate(read)]
    if context and turns and messages[len(context) - 1]["role"] == "assistant":
        raise UserError("`prompt` ends with an assistant's message. Move the start of the reply into `completion`.")
    if system := _text(record.get("system") or record.get("system_prompt")):
        if messages[0]["role"] != "system":
            messages, learned = [{"role": "system", "content": system}, *messages], [False, *learned]
        elif messages[0]["content"] != system:
            raise UserError(f"`system` differs from the chat's own system message. {fields.to_ignore('system')}")
    options = decoded(record.get("chat_template_kwargs") or {})
    if not isinstance(options, dict):
        raise UserError('`chat_template_kwargs` must be an object, such as {"enable_thinking": false}.')
    return Chat(messages, learned, _tools(record), options)


def prompt_and_completion(record: Mapping[str, Any]) -> tuple[str, str] | None:
    both = "prompt" in record and "completion" in record
    return (_text(record["prompt"]), _text(record["completion"])) if both else None


def decoded(value: Any) -> Any:
    """Tables keep lists as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def without_nulls(value: Any) -> Any:
    """Parquet gives each object in a column the keys of all of them, such as the arguments of every other tool."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _turns(record: Mapping[str, Any]) -> tuple[Messages, Messages]:
    """Those that are only read, and those whose replies may be learned."""
    for name in ("messages", "conversations", "conversation"):
        if record.get(name) and (name != "conversation" or _are_turns(record[name])):
            return [], _listed(record[name], name)
    prompt, completion = record.get("prompt"), record.get("completion")
    if _are_turns(prompt) or _are_turns(completion):
        asked = _listed(prompt, "prompt") if _are_turns(prompt) else _said("user", prompt)
        answer = _listed(completion, "completion") if _are_turns(completion) else _said("assistant", completion)
        # Preference data often repeats the prompt at the start of each answer.
        is_whole = answer[1:] and any(turn.get("content") == prompt for turn in answer[:2])
        return ([], answer) if is_whole or answer[: len(asked)] == asked else (asked, answer)
    output = record.get("output", record.get("response", completion))
    if record.get("instruction") or (
        output is not None and "input" in record and not record.keys() & {"text", "prompt"}
    ):
        parts = (_text(record.get(name)) for name in ("instruction", "context", "input"))
        return [], [*_history(record), *_said("user", "\n\n".join(filter(None, parts))), *_said("assistant", output)]
    if prompt is not None and record.keys() & {"system", "system_prompt", "history", "tools"}:
        return [], [*_history(record), *_said("user", prompt), *_said("assistant", output)]
    return [], []


def _are_turns(value: Any) -> bool:
    if isinstance(value, str):
        listed = decoded(value) if value.startswith("[{") else []
        return bool(listed) and all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in listed)
    return isinstance(value, list) and any(isinstance(turn, dict) for turn in value)


def _listed(value: Any, name: str) -> Messages:
    turns = decoded(value)
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise UserError(f'{name} must be a list such as [{{"role": "user", "content": "..."}}].')
    return turns


def _said(role: str, content: Any) -> Messages:
    return [] if content is None else [{"role": role, "content": _text(content)}]


def _history(record: Mapping[str, Any]) -> Messages:
    pairs = decoded(record.get("history") or [])
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError(f'`history` must be a list such as [["question", "answer"]]. {fields.to_ignore("history")}')
    return [turn for asked, answer in pairs for turn in (*_said("user", asked), *_said("assistant", answer))]


def _tools(record: Mapping[str, Any]) -> Any:
    tools = decoded(record.get("tools") or record.get("functions") or [])
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise UserError(f"`tools` must be a list of JSON schemas. {fields.to_ignore('tools')}")
    # These layouts list bare functions.
    if "functions" in record or "conversations" in record:
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return tools


def _message(turn: dict[str, Any], names: Names) -> tuple[dict[str, Any], bool]:
    """The message as chat templates take it, and whether it is learned."""
    role, content = turn.get("role") or turn.get("from"), turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if role in ("function_call", "tool_call"):
        role, content, calls = "assistant", "", content
    if not content and (calls or turn.get("refusal")):
        content = turn.get("refusal", "")
    if isinstance(role, str):
        own = {names[name].lower(): name for name in fields.ROLES if name in names}
        role = (_ROLES | own).get(role.lower(), role.lower())
    if role == "tool" and content is not None and not _has_parts(content):
        content = _text(content)
    elif isinstance(content, list) and _has_parts(content):
        content = "".join(map(_part, content))
    if not isinstance(role, str) or not isinstance(content, str):
        raise UserError(
            f"each message needs a role and a content, both of them text, but one has {listing(turn) or 'no keys'}. "
            "Other names can be given, as in --record_fields role=speaker,content=text."
        )
    used = ("from", "value", "tool_calls", "function_call", "refusal", *fields.FLAGS)
    message = {name: value for name, value in turn.items() if name not in used} | {"role": role, "content": content}
    if calls:
        calls = decoded(calls)
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message, _is_learned(turn, role)


def _is_learned(turn: Mapping[str, Any], role: str) -> bool:
    _refuse(turn, fields.MASKS, "lm cannot weigh or mask single tokens")
    _refuse(turn, fields.MEDIA, "lm learns only text")
    asked = {name: _truth(turn, name) == meaning for name, meaning in fields.FLAGS.items() if name in turn}
    if role != "assistant" and any(asked.values()):
        name = next(name for name in asked if asked[name])
        raise UserError(
            f"`{name}` asks to learn a {role} message, but only the assistant's are learned. {fields.to_ignore(name)}"
        )
    return role == "assistant" and all(asked.values())


def _has_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _part(part: Mapping[str, Any]) -> str:
    if part["type"] not in ("text", "input_text", "output_text", "refusal"):
        raise UserError(f"a message has a part of the type {part['type']!r}, but lm reads only text parts.")
    return _text(part.get("text") or part.get("refusal") or part.get("content"))


def _call(call: Any) -> dict[str, Any]:
    """With its arguments as an object. OpenAI's files hold them as JSON text."""
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError('each of `tool_calls` must be like {"function": {"name": "...", "arguments": {}}}.')
    arguments = decoded(decoded(function.get("arguments") or function.get("parameters") or {}))
    if not isinstance(arguments, dict):
        raise UserError(f"the `arguments` of the call to {function['name']!r} are not a JSON object.")
    own_id = {"id": call["id"]} if call.get("id") else {}
    return {**own_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _truth(record: Mapping[str, Any], name: str) -> bool:
    if (truth := _TRUTH.get(_mark(record[name]))) is None:
        raise UserError(
            f"`{name}` is {str(record[name])[:40]}, but lm either learns a text or does not, so give 1 or 0. "
            + fields.to_ignore(name)
        )
    return truth


def _mark(value: Any) -> str:
    """One spelling for `1`, `1.00` and `1E+00`, and for `True` and `true`."""
    try:
        return f"{float(str(value)):g}"
    except ValueError:
        return str(value).strip().lower()


def _refuse(record: Mapping[str, Any], names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if record.get(name):
            raise UserError(f"this has `{name}`, but {reason}. {fields.to_ignore(name)}")


def _text(value: Any) -> str:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)
