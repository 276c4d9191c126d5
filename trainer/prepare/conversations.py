"""Rows of `messages`, of ShareGPT, or of a prompt and a completion, as chat templates take them."""

import contextlib
from typing import Any, NamedTuple

from trainer.prepare.fields import Decimal, Fields, find, parse_json, values
from trainer.prepare.options import BadRow

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "bot", "model"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
    "human": "user",
    "function_call": "assistant",
}


class Conversation(NamedTuple):
    messages: list[Message]
    learnt: list[int]  # the assistant's turns that are labelled
    tools: Any


def read_conversation(row: Any, fields: Fields) -> Conversation:
    *prompt, last = values(row, fields)
    given = _messages(prompt[0], "user") if prompt else []
    messages = given + _messages(last, "assistant" if prompt else None)
    system, tools = (_optional(row, name) for name in ("system", "tools"))
    if isinstance(system, str) and messages and messages[0]["role"] != "system":
        given, messages = [{}, *given], [{"role": "system", "content": system}, *messages]
    learnt = [
        index
        for index, message in enumerate(messages)
        if index >= len(given) and message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not learnt:
        raise BadRow("has no turn of the assistant's to learn from")
    return Conversation(
        messages, learnt, parse_json(tools, chat=True) if type(tools) is str else tools
    )


def _optional(row: Any, name: str) -> Any:
    with contextlib.suppress(KeyError):
        return (find(row, name) or None) if isinstance(row, dict) else None
    return None


def _messages(value: Any, role: str | None) -> list[Message]:
    """With a `role`, plain text is one message."""
    if isinstance(value, str | int | float) and role:
        return [{"role": role, "content": _text(value)}]
    if isinstance(value, str):
        value = parse_json(value, chat=True)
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
    if not message.keys() & {"content", "value", "tool_calls"}:
        raise BadRow(f"has a message of the {speaker}'s with no content")
    content = message.pop("value", message.get("content"))
    content = None if content is None and message.get("tool_calls") else _text(content)
    message = {key: value for key, value in message.items() if value is not None}
    if speaker == "function_call" and content is not None:
        calls = parse_json(content, chat=True)
        calls = calls if isinstance(calls, list) else [calls]
        content, message["tool_calls"] = None, [{"type": "function", "function": c} for c in calls]
    return message | {"role": _ROLES[speaker], "content": content}


def _text(content: Any) -> str:
    if isinstance(content, list):
        if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            return "".join(part["text"] for part in content)
    elif isinstance(content, Decimal | bool):
        return content.typed if isinstance(content, Decimal) else str(content).lower()
    elif not isinstance(content, dict):
        return "" if content is None else str(content)
    raise BadRow("has a message whose content is not text")
