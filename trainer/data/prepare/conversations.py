"""Normalises a row into the messages that an inference server would give a chat template.

Datasets come as OpenAI's `messages`, ShareGPT's `conversations`, Alpaca's `instruction` and
`output`, or a prompt and its completion. All become a list of `role` and `content`, with tool calls
in OpenAI's form, together with the indices of the turns to train on. Content is a string, or with
images, a list of strings and `ImageSource`s.
"""

import contextlib
import itertools
from typing import Any, NamedTuple

from meshmoe.trainer.data.prepare.fields import (
    CONTEXTS,
    Fields,
    TypedFloat,
    field_values,
    find_field,
    parse_json,
)
from meshmoe.trainer.data.prepare.image_rows import Message, image_part, images_in, place_images
from meshmoe.trainer.data.prepare.options import BadRow

REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
_MAX_MESSAGES = 4096

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "bot", "model"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool"),
    **dict.fromkeys(["function_call", "tool_call"], "assistant"),
    "human": "user",
}
# The flags that a turn may have, each with the value that means that it is trained on.
_FLAGS = {
    **dict.fromkeys(["weight", "loss", "loss_weight", "loss_mask", "step_loss_mask"], True),
    **dict.fromkeys(["train", "training", "trainable", "learn"], True),
    "masked": False,
}
_BOOLEANS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


class Conversation(NamedTuple):
    """A row in the form that a chat template takes."""

    messages: list[Message]
    trained_turns: list[int]  # the indices of the assistant's messages that get labels
    variables: dict[str, Any]  # for the template: `tools`, `documents` and `chat_template_kwargs`


def read_conversation(row: Any, fields: Fields) -> Conversation:
    """Read a row as a conversation. Where it has a prompt, only the completion is trained on."""
    *prompt_field, completion_field = field_values(row, fields)
    return _conversation(row, fields, prompt_field, completion_field)


def read_preference(row: Any, fields: Fields) -> tuple[Conversation, Conversation] | None:
    """Read a row as its chosen and its rejected conversation, or None if they are the same.

    The messages that both begin with are the prompt, and only the turns after it are trained on.
    """
    *prompt_field, chosen_field, rejected_field = field_values(row, fields)
    sides = []
    for name, answer in zip(fields.names[-2:], (chosen_field, rejected_field), strict=True):
        if isinstance(answer, str) and answer.lstrip().startswith("[{"):  # a table's cell
            answer = _parsed(answer)
        if isinstance(answer, str) and not prompt_field:
            raise BadRow(f"has text in '{name}' and no prompt. Give --field PROMPT,CHOSEN,REJECTED")
        if not answer or not str(answer).strip():
            raise BadRow(f"has nothing in '{name}'")
        is_whole = (
            isinstance(answer, list) and _messages(answer, "assistant")[0]["role"] != "assistant"
        )
        sides.append(_conversation(row, fields, [] if is_whole else prompt_field, answer))
    chosen, rejected = sides
    if chosen.messages == rejected.messages:
        return None
    pairs = zip(chosen.messages, rejected.messages, strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    if not all(side.messages[shared:] and _is_trained(side.messages[shared]) for side in sides):
        raise BadRow("has two conversations that do not part at an answer of the assistant's")
    chosen, rejected = (
        side._replace(trained_turns=[turn for turn in side.trained_turns if turn >= shared])
        for side in sides
    )
    return chosen, rejected


def _conversation(
    row: Any, fields: Fields, prompt_field: list[Any], completion_field: Any
) -> Conversation:
    if prompt_field:
        prompt = _messages(_with_context(prompt_field[0], row, fields), "user")
        completion = _messages(completion_field, "assistant")
    else:
        prompt, completion = [], _messages(completion_field, None)
    if len(completion) > len(prompt) and completion[: len(prompt)] == prompt:
        completion = completion[len(prompt) :]  # it repeats the prompt
    prompt = _history(_optional(row, "history")) + prompt
    prompt = _system_message(row, prompt + completion) + prompt
    messages = prompt + completion
    if len(messages) > _MAX_MESSAGES:
        raise BadRow(f"has {len(messages):,} messages, and the limit is {_MAX_MESSAGES:,}")
    turns = [index for index in range(len(prompt), len(messages)) if _is_trained(messages[index])]
    if not turns:
        raise BadRow("has no turn of the assistant's to learn from")
    messages = place_images(messages, row, fields)
    if any(images_in([messages[turn] for turn in turns])):
        raise BadRow("has an image in a turn to learn from, and a model writes only text")
    return Conversation(messages, turns, _variables(row))


def _with_context(prompt: Any, row: Any, fields: Fields) -> Any:
    """Append the row's `input` and `context` to its instruction, as Alpaca and Dolly intend."""
    contexts = [_optional(row, name) for name in CONTEXTS] if fields.takes_context else []
    if all(context is None for context in contexts):
        return prompt
    parts = map(_text, [prompt, *contexts])
    return "\n\n".join(part for part in parts if part.strip())


def _system_message(row: Any, messages: list[Message]) -> list[Message]:
    """Return the message to prepend for the row's `system` field, if it needs one."""
    system = _optional(row, "system") or _optional(row, "system_prompt")
    if not system or not messages:
        return []
    content = _text(system)
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": content}]
    if str(messages[0]["content"]).strip() != content.strip():
        raise BadRow("has two different system prompts: a field, and its first message")
    return []


def _optional(row: Any, name: str) -> Any:
    """Return a field's value, or None if it is missing or empty."""
    with contextlib.suppress(KeyError):
        if isinstance(row, dict) and (value := find_field(row, name)) not in ("", [], {}):
            return value
    return None


def _parsed(value: Any) -> Any:
    """Parse a string as JSON, which is how a table cell holds a list or an object."""
    return parse_json(value, chat=True) if type(value) is str else value


def _variables(row: Any) -> dict[str, Any]:
    """Return the row's variables for the template, other than the messages."""
    names = "tools", "documents", "functions", "chat_template_kwargs"
    tools, documents, functions, kwargs = (_parsed(_optional(row, name)) for name in names)
    if not isinstance(kwargs or {}, dict) or not isinstance(functions or [], list):
        raise BadRow("has chat_template_kwargs that are not an object, or functions not in a list")
    if functions and not tools:
        tools = [{"type": "function", "function": function} for function in functions]
    variables = {"tools": tools or None, "documents": documents}
    if effort := _optional(row, "reasoning_effort"):
        variables["reasoning_effort"] = effort
    return variables | (kwargs or {})


def _history(value: Any) -> list[Message]:
    """Read earlier turns, given as messages or as pairs of a question and its answer."""
    turns = _parsed(value) or []
    if isinstance(turns, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        roles = "user", "assistant"
        return [
            {"role": role, "content": _text(text)}
            for pair in turns
            for role, text in zip(roles, pair, strict=True)
        ]
    return _messages(turns, None)


def _is_trained(message: Message) -> bool:
    """Return whether a message is the assistant's, and no flag excludes it from the loss."""
    if message["role"] != "assistant":
        return False
    if _BOOLEANS.get(str(message.get("mask")).lower()) is not None:
        raise BadRow('has a turn with "mask", which tools read in opposite ways. Use "loss"')
    for flag in _FLAGS.keys() & message.keys():
        truth = _BOOLEANS.get(str(message[flag]).strip().lower())
        if truth is None:
            raise BadRow(f'has a turn with "{flag}": {message[flag]}. It takes 0, 1, true or false')
        if truth != _FLAGS[flag]:
            return False
    return True


def _messages(value: Any, role: str | None) -> list[Message]:
    """Normalise a list of messages. With a `role`, plain text counts as one message."""
    if isinstance(value, str | int | float) and role:
        return [{"role": role, "content": _text(value)}]
    if role and _are_parts(value):
        return [{"role": role, "content": _content(value)}]
    if isinstance(value, dict) and role:
        value = [value]
    value = _parsed(value)
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise BadRow(f"has no text for the {role}" if role else "has no list of messages")
    return list(map(_message, value))


def _message(raw: Message) -> Message:
    """Normalise one message's role, content, reasoning and tool calls."""
    message = {key.lower(): value for key, value in raw.items()}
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
    calls = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if content is None and not calls and _ROLES[speaker] == "assistant":
        raise BadRow("has a message of the assistant's with no content")
    normalised = {k: v for k, v in message.items() if v is not None and k != "function_call"}
    normalised |= {
        key: _text(normalised[key])
        for key in REASONING_KEYS
        if isinstance(normalised.get(key), list)
    }
    normalised |= {
        "role": _ROLES[speaker],
        "content": None if calls and content is None else _content(content),
    }
    if calls:
        normalised["tool_calls"] = calls
    return normalised


def _tool_call(call: Any) -> dict[str, Any]:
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


def _are_parts(value: Any) -> bool:
    """Return whether a value is one message's content, and not a list of messages."""
    return isinstance(value, list) and any(
        isinstance(part, dict) and "type" in part and not {"role", "from"} & {*map(str.lower, part)}
        for part in value
    )


def _content(content: Any) -> Any:
    """Return content as a string, or if it has images, as a list of strings and images."""
    images = list(map(image_part, content)) if isinstance(content, list) else []
    if not any(images):
        return _text(content)
    parts: list[Any] = []
    for image, part in zip(images, content, strict=True):
        if not image and parts and isinstance(parts[-1], str):  # together they may spell a token
            parts[-1] += _text([part])
        else:
            parts.append(image or _text([part]))
    return parts


def _text(content: Any) -> str:
    """Return content as a string, whether it is text, a number or a list of text parts."""
    if isinstance(content, list):
        if all(_is_text_part(part) for part in content):
            return "".join(part["text"] for part in content)
    elif isinstance(content, TypedFloat):
        return content.typed
    elif isinstance(content, bool):
        return str(content).lower()
    elif not isinstance(content, dict):
        return "" if content is None else str(content)
    raise BadRow("has a message whose content is not text")


def _is_text_part(part: Any) -> bool:
    has_text = isinstance(part, dict) and isinstance(part.get("text"), str)
    return has_text and part.get("type", "text") in ("text", "input_text", "output_text")
