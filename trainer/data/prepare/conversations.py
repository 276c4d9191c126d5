"""Reads a row as a conversation, in the form in which a server hands one to a chat template."""

import contextlib
from typing import Any, NamedTuple

from meshmoe.trainer.data.prepare.fields import CONTEXTS, Decimal, Fields, find, parse_json, values
from meshmoe.trainer.data.prepare.options import BadRow

Message = dict[str, Any]

REASONING = "reasoning_content", "reasoning", "thinking"
MOST_MESSAGES = 4096

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "bot", "model"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool"),
    **dict.fromkeys(["function_call", "tool_call"], "assistant"),
    "human": "user",
}
# A turn's flags, each with the value that says that it is learnt.
_FLAGS = {
    **dict.fromkeys(["weight", "loss", "loss_weight", "loss_mask", "step_loss_mask"], True),
    **dict.fromkeys(["train", "training", "trainable", "learn"], True),
    "masked": False,
}
_TRUTHS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


class Conversation(NamedTuple):
    messages: list[Message]
    learnt: list[int]  # the assistant's turns that are labelled
    variables: dict[str, Any]  # for the template: `tools`, `documents` and `chat_template_kwargs`


def read_conversation(row: Any, fields: Fields) -> Conversation:
    *prompt, last = values(row, fields)
    contexts = [_optional(row, name) for name in CONTEXTS] if fields.takes_context else []
    if any(one is not None for one in contexts):
        parts = map(_text, [prompt[0], *contexts])
        prompt = ["\n\n".join(part for part in parts if part.strip())]
    given = _messages(prompt[0], "user") if prompt else []
    said = _messages(last, "assistant" if prompt else None)
    if len(said) > len(given) and said[: len(given)] == given:  # the completion repeats the prompt
        said = said[len(given) :]
    given = _history(_optional(row, "history")) + given
    if system := _optional(row, "system") or _optional(row, "system_prompt"):
        opening = {"role": "system", "content": _text(system)}
        if (first := [*given, *said, opening][0])["role"] != "system":
            given = [opening, *given]
        elif first["content"].strip() != opening["content"].strip():
            raise BadRow("has two different system prompts: a field, and its first message")
    if len(messages := given + said) > MOST_MESSAGES:
        raise BadRow(f"has {len(messages):,} messages, and the limit is {MOST_MESSAGES:,}")
    learnt = [n for n in range(len(given), len(messages)) if _is_learnt(messages[n])]
    if not learnt:
        raise BadRow("has no turn of the assistant's to learn from")
    return Conversation(messages, learnt, _variables(row))


def _optional(row: Any, name: str) -> Any:
    with contextlib.suppress(KeyError):
        if isinstance(row, dict) and (value := find(row, name)) not in ("", [], {}):
            return value
    return None


def _parsed(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON."""
    return parse_json(value, chat=True) if type(value) is str else value


def _variables(row: Any) -> dict[str, Any]:
    names = "tools", "documents", "functions", "chat_template_kwargs"
    tools, documents, functions, more = (_parsed(_optional(row, name)) for name in names)
    if not isinstance(more or {}, dict) or not isinstance(functions or [], list):
        raise BadRow("has chat_template_kwargs that are no object, or functions that are no list")
    if functions and not tools:
        tools = [{"type": "function", "function": one} for one in functions]
    variables = {"tools": tools or None, "documents": documents}
    if effort := _optional(row, "reasoning_effort"):
        variables["reasoning_effort"] = effort
    return variables | (more or {})


def _history(value: Any) -> list[Message]:
    """Earlier turns, as messages or as pairs of a question and its answer."""
    turns = _parsed(value) or []
    if isinstance(turns, list) and all(isinstance(one, list) and len(one) == 2 for one in turns):
        roles = "user", "assistant"
        return [
            {"role": role, "content": _text(text)}
            for pair in turns
            for role, text in zip(roles, pair, strict=True)
        ]
    return _messages(turns, None)


def _is_learnt(message: Message) -> bool:
    if message["role"] != "assistant":
        return False
    if _TRUTHS.get(str(message.get("mask")).lower()) is not None:
        raise BadRow('has a turn with "mask", which tools read in opposite ways. Use "loss"')
    for flag in _FLAGS.keys() & message.keys():
        if (truth := _TRUTHS.get(str(message[flag]).strip().lower())) is None:
            raise BadRow(f'has a turn with "{flag}": {message[flag]}. It takes 0, 1, true or false')
        if truth != _FLAGS[flag]:
            return False
    return True


def _messages(value: Any, role: str | None) -> list[Message]:
    """With a `role`, plain text is one message."""
    if isinstance(value, str | int | float) and role:
        return [{"role": role, "content": _text(value)}]
    if isinstance(value, dict) and role:
        value = [value]
    value = _parsed(value)
    if not isinstance(value, list) or not all(isinstance(one, dict) for one in value):
        raise BadRow(f"has no text for the {role}" if role else "has no list of messages")
    return list(map(_message, value))


def _message(given: Message) -> Message:
    message = {key.lower(): value for key, value in given.items()}
    speaker = str(message.pop("from", None) or message.get("role")).strip().lower()
    if speaker not in _ROLES:
        raise BadRow(
            f"has a message with the role '{speaker}', not system, user, assistant or tool"
        )
    if not message.keys() & {"content", "value", "tool_calls", "function_call", "refusal"}:
        raise BadRow(f"has a message of the {speaker}'s with no content")
    content = message.pop("value", message.get("content"))
    if refusal := message.pop("refusal", None):
        content = content or refusal
    calls = message.pop("tool_calls", None) or message.get("function_call") or []
    if speaker in ("function_call", "tool_call") and content is not None:
        calls, content = _text(content), None
    calls = _parsed(calls)
    calls = [_call(one) for one in (calls if isinstance(calls, list) else [calls])]
    if content is None and not calls and _ROLES[speaker] == "assistant":
        raise BadRow("has a message of the assistant's with no content")
    kept = {k: v for k, v in message.items() if v is not None and k != "function_call"}
    kept |= {key: _text(kept[key]) for key in REASONING if isinstance(kept.get(key), list)}
    kept |= {
        "role": _ROLES[speaker],
        "content": None if calls and content is None else _text(content),
    }
    return kept | {"tool_calls": calls} if calls else kept


def _call(call: Any) -> dict[str, Any]:
    """Return a tool call in OpenAI's form, but with its arguments as an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("has a tool call with no name")
    outer = call if function is not call else {"type": "function"}
    if function is call and "id" in call:
        outer["id"] = call["id"]
    inner = {key: value for key, value in function.items() if key not in ("id", "type")}
    try:
        arguments = _parsed(inner.pop("parameters", None) or inner.get("arguments") or {})
    except BadRow as error:
        raise BadRow(f"has a tool call whose `arguments` {error}") from None
    return outer | {"function": inner | {"arguments": arguments}}


def _text(content: Any) -> str:
    if isinstance(content, list):
        if all(_is_text_part(part) for part in content):
            return "".join(part["text"] for part in content)
    elif isinstance(content, Decimal | bool):
        return content.typed if isinstance(content, Decimal) else str(content).lower()
    elif not isinstance(content, dict):
        return "" if content is None else str(content)
    raise BadRow("has a message whose content is not text")


def _is_text_part(part: Any) -> bool:
    has_text = isinstance(part, dict) and isinstance(part.get("text"), str)
    return has_text and part.get("type", "text") in ("text", "input_text", "output_text")
