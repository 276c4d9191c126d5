"""Renders a chat template as transformers does, and traces what it wrote for each message.

The usual way to find a turn is to render longer and longer prefixes of the conversation. That fails
for templates that write a turn differently once others follow it. So the conversation is rendered a
second time with two kinds of marker: the template's loops mark the region of each message, and each
fragment of text in a message is marked at both ends. With the markers removed, that rendering must
equal the plain one, and the markers' positions give the spans.

A template is a program from an untrusted source, so it runs in Jinja's sandbox, with limits on its
time and on the size of its values.
"""

import bisect
import contextlib
import itertools
import json
import re
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from meshmoe.trainer.data.prepare.conversations import REASONING_KEYS
from meshmoe.trainer.data.prepare.fields import is_prose, literal_pattern, map_strings, strings_in
from meshmoe.trainer.data.prepare.image_rows import Message
from meshmoe.trainer.data.prepare.options import BadRow
from meshmoe.trainer.errors import UserError

Span = tuple[int, int]

# Markers are ASCII without letters, so that filters such as `tojson` and `upper` leave them intact.
_NONCE = "~70419"
_MARKER = re.compile(rf"{_NONCE}([1-6])(\d*)~")
_REGION, _GENERATION, _FRAGMENT = 1, 3, 5  # each opens a span, and the next number closes it
_MAX_SECONDS, _MAX_REPEATED = 3.0, 1 << 20  # of one rendering, and of one `*` in it

# Probe messages, which are rendered to find out how a template writes each kind of turn.
PROBE_TEXT = "Zq7"
PROBE_QUESTION: Message = {"role": "user", "content": "?"}
PROBE_ANSWER: Message = {"role": "assistant", "content": PROBE_TEXT}
_PROBE_FUNCTION = {"name": "probe", "arguments": {"key": PROBE_TEXT}}
PROBE_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00000", "type": "function", "function": _PROBE_FUNCTION}],
}
PROBE_REPLY: Message = {
    "role": "tool",
    "name": "probe",
    "tool_call_id": "call00000",
    "content": "!",
}


class Fragment(NamedTuple):
    """A run of text in a message, between any tags that the template looks for."""

    part: str  # content, reasoning or tool calls
    span: Span | None  # where the template first wrote it, if anywhere


@dataclass
class Trace:
    """A rendered conversation, and the spans in it that belong to each message."""

    text: str
    regions: dict[int, list[Span]] = field(default_factory=dict)  # by message
    generated: list[Span] = field(default_factory=list)  # inside `{% generation %}` tags
    fragments: dict[int, list[Fragment]] = field(default_factory=dict)  # by message
    # The start of every occurrence of a fragment, with the index of its message, in order.
    occurrences: list[tuple[int, int]] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)  # the prompt's messages that were left out

    def other_message_in(self, span: Span, turn: int) -> int | None:
        """Return a message other than `turn` that has text in the span."""
        low, high = (bisect.bisect_left(self.occurrences, (edge, 0)) for edge in span)
        return next((message for _, message in self.occurrences[low:high] if message != turn), None)


def _marker(kind: int, number: int | str = "") -> str:
    return f"{_NONCE}{kind}{number}~"


def _marker_node(kind: int, subject: nodes.Expr) -> nodes.Output:
    """Return a template node that writes a marker for the message `subject`."""
    call = nodes.Call(nodes.Name("_mark", "load"), [nodes.Const(kind), subject], [], None, None)
    return nodes.Output([call])


class _Generation(Extension):
    """transformers' `{% generation %}` tag, with which a template marks its labels."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opening, closing = (_marker_node(_GENERATION + side, nodes.Const(None)) for side in (0, 1))
        return [opening, *body, closing]


def _mark_loops(tree: nodes.Template) -> None:
    """Make each loop write markers around its body. They are empty unless it is on a message."""
    for loop in list(tree.find_all(nodes.For)):
        if not isinstance(loop.target, nodes.Name):
            continue
        subject: nodes.Expr = nodes.Name(loop.target.name, "load")
        if isinstance(loop.iter, nodes.Call) and loop.iter.node == nodes.Name("range", "load"):
            # It loops over indices, so the message is what it first looks up with one.
            lookups = (node for node in loop.find_all(nodes.Getitem) if node.arg == subject)
            lookup = next(lookups, None)
            if lookup is not None and isinstance(lookup.node, nodes.Name):
                subject = nodes.Getitem(nodes.Name(lookup.node.name, "load"), subject, "load")
        loop.body = [_marker_node(_REGION, subject), *loop.body, _marker_node(_REGION + 1, subject)]


def _searched_tags(tree: nodes.Template) -> set[str]:
    """Return the tags that the template looks for inside messages, such as `</think>`."""
    operands = [node.expr for node in tree.find_all(nodes.Operand)]
    operands += (node.expr for node in tree.find_all(nodes.Compare))
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr):  # a method, such as `split`
            operands += call.args
    for applied in tree.find_all(nodes.Filter):
        if applied.name == "replace":
            operands += applied.args[:1]
    named = {
        node.target.name: node.node
        for node in tree.find_all(nodes.Assign)
        if isinstance(node.target, nodes.Name)
    }
    found = (named.get(node.name) if isinstance(node, nodes.Name) else node for node in operands)
    values = (node.value for node in found if isinstance(node, nodes.Const))
    texts = (value for value in values if isinstance(value, str))
    return {text.strip() for text in texts if re.search(r"[^\w\s]\S", text)}


class _Sandbox(ImmutableSandboxedEnvironment):
    """transformers' sandbox, which also refuses huge results of `*` and `**`."""

    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [abs(x) if isinstance(x, int | float) else len(x) for x in (left, right)]
        repeats = isinstance(left, str | list) or isinstance(right, str | list)
        if (repeats and sizes[0] * sizes[1] > _MAX_REPEATED) or (operator == "**" and right > 64):
            _refuse(f"its `{operator}` makes a value that is too large")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **style: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)


def _out_of_time(number: int, frame: object) -> NoReturn:
    raise UserError(f"The chat template takes over {_MAX_SECONDS:g} s for one conversation.")


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """Limit the CPU time of a rendering. Signals only work in the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGPROF, _out_of_time)
    signal.setitimer(signal.ITIMER_PROF, _MAX_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    """Return the message with `change` applied to the arguments of each tool call."""
    calls = [
        call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message


class Template:
    """A compiled chat template, and the form in which it expects messages."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        """`special_tokens` maps `eos_token` and the other named tokens to their text."""
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
        try:
            tree = environment.parse(source)
            self.tags = _searched_tags(tree)
            _mark_loops(tree)
            self._template = environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid, at line {error.lineno}: {error.message}"
            ) from None
        except (RecursionError, SyntaxError):
            raise UserError("The chat template is nested too deeply.") from None
        self._special_tokens = special_tokens
        self._tag = re.compile(f"({literal_pattern(self.tags).pattern})")
        self._reasoning_keys = [
            key for key in REASONING_KEYS if re.search(rf"""[.'"]{key}\b""", source)
        ]
        # With tool calls, some templates need a null content, and others would write it as "None".
        self._takes_null = bool(re.search(r"content\W{0,2}\s+is\s+(not\s+)?none", source))
        self._needs_null = self._takes_json = False
        self._probe_calls()
        try:
            self.render([PROBE_QUESTION, PROBE_CALL | {"content": None}], {})
        except BadRow:
            self._takes_null = False

    def _probe_calls(self) -> None:
        """Find the form in which it takes a tool call. Some need the arguments as JSON text."""
        for form in itertools.product((False, True), repeat=2):
            self._needs_null, self._takes_json = form
            with contextlib.suppress(BadRow):
                text = self.render([PROBE_QUESTION, PROBE_CALL], {})
                if PROBE_TEXT in text and "{'key'" not in text:  # that would be Python's repr
                    return
        self._needs_null = self._takes_json = False

    def _adapt(self, message: Message) -> Message:
        """Return a copy of the message in the form that this template expects."""
        message = dict(message)
        if isinstance(message["content"], list):
            message["content"] = [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                for part in message["content"]
            ]
        if not message["content"] and "tool_calls" in message:
            is_null = self._needs_null or (self._takes_null and message["content"] is None)
            message["content"] = None if is_null else ""
        if reasoning := _reasoning_of(message):
            message |= dict.fromkeys(self._reasoning_keys, reasoning)
        return _with_arguments(message, _to_json) if self._takes_json else message

    def render(
        self,
        messages: list[Message],
        variables: dict[str, Any],
        *,
        prompt: bool = False,
        marked: bool = False,
    ) -> str:
        """Render messages. `prompt` adds the generation prompt, and `marked` the loops' markers."""
        messages = list(map(self._adapt, messages))
        numbers = {id(message): index for index, message in enumerate(messages)}

        def mark(kind: int, subject: Any) -> str:
            number = "" if kind >= _GENERATION else numbers.get(id(subject))
            return _marker(kind, number) if marked and number is not None else ""

        fixed = {"messages": messages, "add_generation_prompt": prompt, "_mark": mark}
        try:
            with _time_limit():
                return self._template.render(
                    {"tools": None, "documents": None} | self._special_tokens | variables | fixed
                )
        except UserError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            cause = str(error).rstrip(".") or type(error).__name__
            raise BadRow(f"is refused by the chat template: {cause}") from None

    def trace(self, messages: list[Message], variables: dict[str, Any]) -> Trace:
        """Render messages, and find where each of them was written."""
        trace = Trace(self.render(messages, variables))
        origins: list[tuple[int, str]] = []  # each fragment's message and part
        marked = [
            self._mark_fragments(message, index, origins) for index, message in enumerate(messages)
        ]
        # The loops' markers defeat a template that trims its own output, so also try without them.
        for loops in (True, False):
            text, spans = _read_markers(self.render(marked, variables, marked=loops))
            if text.rstrip() == trace.text.rstrip():
                break
        else:
            raise BadRow("is rewritten by the chat template, so that its labels cannot be checked")
        first: dict[int, Span] = {}
        for kind, number, span in spans:
            if kind == _FRAGMENT:
                first.setdefault(number, span)
                trace.occurrences.append((span[0], origins[number][0]))
            elif text[slice(*span)].strip():
                clipped = span[0], min(span[1], len(trace.text))
                if kind == _GENERATION:
                    trace.generated.append(clipped)
                else:
                    trace.regions.setdefault(number, []).append(clipped)
        for number, (message, part) in enumerate(origins):
            trace.fragments.setdefault(message, []).append(Fragment(part, first.get(number)))
        trace.dropped = [
            message
            for message, fragments in trace.fragments.items()
            if messages[message]["role"] != "assistant"
            and not any(fragment.span for fragment in fragments)
        ]
        return trace

    def _mark_fragments(
        self, original: Message, index: int, origins: list[tuple[int, str]]
    ) -> Message:
        """Mark each fragment of a message, and append its message and part to `origins`."""

        def marker(part: str) -> Callable[[str], str]:
            def mark(text: str) -> str:
                runs = self._tag.split(text)
                for position, run in list(enumerate(runs))[::2]:  # the odd ones are tags
                    if content := run.strip():
                        ends = [_marker(_FRAGMENT + side, len(origins)) for side in (0, 1)]
                        runs[position] = run.replace(content, content.join(ends), 1)
                        origins.append((index, part))
                return "".join(runs)

            return mark

        message = original | {"content": map_strings(original["content"], marker("content"))}
        if reasoning := _reasoning_of(message):
            keys = message.keys() & REASONING_KEYS
            message |= dict.fromkeys(keys, marker("reasoning")(reasoning))
        if message["role"] == "assistant":  # prose under an unknown key must be written too
            known = "".join([reasoning, *strings_in(original["content"])])
            for key in message.keys() - {"content", "tool_calls", *REASONING_KEYS}:
                if any(is_prose(text) and text not in known for text in strings_in(message[key])):
                    message[key] = map_strings(message[key], marker(f"'{key}'"))
        return _with_arguments(message, lambda value: map_strings(value, marker("tool calls")))


def _reasoning_of(message: Message) -> str:
    """Return a message's reasoning under any of its usual keys, or an empty string."""
    values = map(message.get, REASONING_KEYS)
    return next((value for value in values if isinstance(value, str) and value), "")


def _read_markers(marked: str) -> tuple[str, list[tuple[int, int, Span]]]:
    """Return the text without its markers, and each marked span with its kind and number."""
    parts, length, at = [], 0, 0
    opened: dict[tuple[int, str], list[int]] = {}
    spans = []
    for marker in _MARKER.finditer(marked):
        parts.append(marked[at : marker.start()])
        length += len(parts[-1])
        at, kind = marker.end(), int(marker[1])
        if kind % 2:  # it opens a span
            opened.setdefault((kind, marker[2]), []).append(length)
        elif starts := opened.get((kind - 1, marker[2])):
            spans.append((kind - 1, int(marker[2] or 0), (starts.pop(), length)))
    return "".join([*parts, marked[at:]]), spans
