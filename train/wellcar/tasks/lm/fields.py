"""The names that mean something in a record or a message, and the setting that maps a user's names to them."""

from typing import Any

from wellcar.base.errors import did_you_mean

# What a prompt is made of.
INPUTS = (
    *("text", "prompt", "messages", "conversations", "conversation", "instruction", "input", "context", "history"),
    *("system", "system_prompt", "tools", "functions", "chat_template_kwargs"),
)
ANSWERS = ("completion", "output", "response")
REASONING = ("reasoning_content", "thinking", "reasoning")
# Each with the value that has a message learned. They are OpenAI's, Axolotl's, ms-swift's and torchtune's.
FLAGS = {"weight": True, "train": True, "training": True, "loss": True, "masked": False}
MASKS = ("completion_mask", "assistant_masks", "loss_mask", "loss_scale", "train_detail", "training_detail")
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
ROLES = ("user", "assistant")
_CHATS = ("messages", "conversations", "conversation")
_REQUESTS = ("prompt", "instruction")
# A field that `record_fields` names is meant, and not these, which another layout would read first.
RIVALS = {
    "text": (*_CHATS, *_REQUESTS, *ANSWERS),
    **dict.fromkeys(_CHATS, _CHATS),
    **dict.fromkeys(_REQUESTS, (*_CHATS, *_REQUESTS)),
    **dict.fromkeys(ANSWERS, (*_CHATS, *ANSWERS)),
}
NAMES = (
    *INPUTS,
    *ANSWERS,
    *("label", "kto_tag", "chosen", "preferred_output", "role", "content", "tool_calls", "function_call", "refusal"),
    *REASONING,
    *FLAGS,
    *MASKS,
    *MEDIA,
)


def to_ignore(name: str) -> str:
    return f"To ignore the field, give --record_fields {name}=."


def parse(value: Any) -> Any:
    if isinstance(value, str):
        pairs = [item.partition("=") for item in value.split(",") if item.strip()]
        if not all(equals for _, equals, _ in pairs):
            raise ValueError("give pairs such as instruction=question,output=answer")
        value = {name.strip(): theirs.strip() for name, _, theirs in pairs}
    if not isinstance(value, dict):
        return value
    for name in value:
        if name not in (*NAMES, *ROLES):
            raise ValueError(
                f"lm reads no field {name!r}.{did_you_mean(str(name), NAMES)} "
                "Its name comes first and yours second, as in instruction=question"
            )
    theirs = [str(name) for name in value.values() if name]
    if len(set(theirs)) < len(theirs):
        raise ValueError("each of your fields can be given only once")
    return value
