"""Renders a chat template as transformers does, and traces what it wrote for each message.

Rendering ever longer prefixes does not show that: a template may write a turn differently once
others follow it. So one rendering is made with two kinds of marker. The template's own loop marks
the region of each message, and each text that a message holds is marked at both ends. With the
markers taken out, that rendering must be the plain one.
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

from meshmoe.trainer.data.prepare.conversations import REASONING, Message
from meshmoe.trainer.data.prepare.fields import is_prose, one_of, texts_in
from meshmoe.trainer.data.prepare.options import BadRow
from meshmoe.trainer.errors import UserError

Span = tuple[int, int]

# In ASCII and without letters, so that they pass through `tojson`, `upper` and their like.
_NONCE = "~70419"
_MARKER = re.compile(rf"{_NONCE}([1-6])(\d*)~")
_REGION, _GENERATION, _PIECE = 1, 3, 5  # each opens a span, and the next number closes it
_MOST_SECONDS, _MOST_REPEATED = 3.0, 1 << 20  # of one rendering, and of one `*` in it

# Messages with which a template is asked how it writes things.
PROBE = "Zq7"
ASKS: Message = {"role": "user", "content": "?"}
ANSWERS: Message = {"role": "assistant", "content": PROBE}
_CALL = {"name": "probe", "arguments": {"key": PROBE}}
CALLS: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00000", "type": "function", "function": _CALL}],
}
REPLIES: Message = {"role": "tool", "name": "probe", "tool_call_id": "call00000", "content": "!"}


class Piece(NamedTuple):
    """A run of text in a message."""

    part: str  # content, reasoning or tool calls
    span: Span | None  # where the template first wrote it, if anywhere


@dataclass
class Trace:
    text: str
    regions: dict[int, list[Span]] = field(default_factory=dict)  # by message
    generated: list[Span] = field(default_factory=list)  # inside `{% generation %}` tags
    pieces: dict[int, list[Piece]] = field(default_factory=dict)  # by message
    copies: list[tuple[int, int]] = field(default_factory=list)  # each piece's starts and message
    dropped: list[int] = field(default_factory=list)  # messages, not the assistant's, left out

    def other_within(self, span: Span, turn: int) -> int | None:
        """Return a message other than `turn` that has text in the span."""
        low, high = (bisect.bisect_left(self.copies, (edge, 0)) for edge in span)
        return next((message for _, message in self.copies[low:high] if message != turn), None)


def _marker(kind: int, number: int | str = "") -> str:
    return f"{_NONCE}{kind}{number}~"


def _marking(kind: int, subject: nodes.Expr) -> nodes.Output:
    call = nodes.Call(nodes.Name("_mark", "load"), [nodes.Const(kind), subject], [], None, None)
    return nodes.Output([call])


class _Generation(Extension):
    """`{% generation %}`, by which a template can itself say what is to be learnt."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opening, closing = (_marking(_GENERATION + side, nodes.Const(None)) for side in (0, 1))
        return [opening, *body, closing]


def _mark_loops(tree: nodes.Template) -> None:
    for loop in list(tree.find_all(nodes.For)):
        if not isinstance(loop.target, nodes.Name):
            continue
        subject: nodes.Expr = nodes.Name(loop.target.name, "load")
        if isinstance(loop.iter, nodes.Call) and loop.iter.node == nodes.Name("range", "load"):
            lookups = (one for one in loop.find_all(nodes.Getitem) if one.arg == subject)
            if (lookup := next(lookups, None)) is not None and isinstance(lookup.node, nodes.Name):
                subject = nodes.Getitem(nodes.Name(lookup.node.name, "load"), subject, "load")
        loop.body = [_marking(_REGION, subject), *loop.body, _marking(_REGION + 1, subject)]


def _searched_for(tree: nodes.Template) -> set[str]:
    """Return the tags that the template looks for inside messages, such as `</think>`."""
    operands = [one.expr for one in tree.find_all(nodes.Operand)]
    operands += (one.expr for one in tree.find_all(nodes.Compare))
    for call in tree.find_all(nodes.Call):
        operands += call.args if isinstance(call.node, nodes.Getattr) else []
    for applied in tree.find_all(nodes.Filter):
        operands += applied.args[:1] if applied.name == "replace" else []
    named = {
        one.target.name: one.node
        for one in tree.find_all(nodes.Assign)
        if isinstance(one.target, nodes.Name)
    }
    found = (named.get(one.name) if isinstance(one, nodes.Name) else one for one in operands)
    texts = (one.value for one in found if isinstance(one, nodes.Const))
    return {one.strip() for one in texts if isinstance(one, str) and re.search(r"[^\w\s]\S", one)}


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [abs(one) if isinstance(one, int | float) else len(one) for one in (left, right)]
        repeats = isinstance(left, str | list) or isinstance(right, str | list)
        if (repeats and sizes[0] * sizes[1] > _MOST_REPEATED) or (operator == "**" and right > 64):
            _refuse(f"its `{operator}` makes a value that is too large")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **style: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)


def _out_of_time(number: int, frame: object) -> NoReturn:
    raise UserError(f"The chat template takes over {_MOST_SECONDS:g} s for one conversation.")


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGPROF, _out_of_time)
    signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_texts(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [_map_texts(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def _with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message


class Template:
    def __init__(self, source: str, words: dict[str, str]) -> None:
        """`words` are the tokenizer's `eos_token` and its like."""
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
        try:
            tree = environment.parse(source)
            self.tags = _searched_for(tree)
            _mark_loops(tree)
            self._template = environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid, at line {error.lineno}: {error.message}"
            ) from None
        except (RecursionError, SyntaxError):
            raise UserError("The chat template is nested too deeply.") from None
        self._words = words
        self._tag = re.compile(f"({one_of(self.tags).pattern})")
        self._reasoning = [key for key in REASONING if re.search(rf"""[.'"]{key}\b""", source)]
        # Beside tool calls, some need a null content, and others would write it as "None".
        self._takes_null = bool(re.search(r"content\W{0,2}\s+is\s+(not\s+)?none", source))
        self._needs_null = self._takes_json = False
        self._probe_calls()
        try:
            self.render([ASKS, CALLS | {"content": None}], {})
        except BadRow:
            self._takes_null = False

    def _probe_calls(self) -> None:
        """Find the form in which the template takes a call: some paste its arguments as text."""
        for form in itertools.product((False, True), repeat=2):
            self._needs_null, self._takes_json = form
            with contextlib.suppress(BadRow):
                text = self.render([ASKS, CALLS], {})
                if PROBE in text and "{'key'" not in text:  # that is Python's repr, and no JSON
                    return
        self._needs_null = self._takes_json = False

    def _as_it_takes(self, message: Message) -> Message:
        message = dict(message)
        if not message["content"] and "tool_calls" in message:
            is_null = self._needs_null or (self._takes_null and message["content"] is None)
            message["content"] = None if is_null else ""
        if reasoning := reasoning_of(message):
            message |= dict.fromkeys(self._reasoning, reasoning)
        return _with_arguments(message, _to_json) if self._takes_json else message

    def render(
        self,
        messages: list[Message],
        variables: dict[str, Any],
        *,
        prompt: bool = False,
        marked: bool = False,
    ) -> str:
        messages = list(map(self._as_it_takes, messages))
        numbers = {id(message): index for index, message in enumerate(messages)}

        def mark(kind: int, subject: Any) -> str:
            number = "" if kind >= _GENERATION else numbers.get(id(subject))
            return _marker(kind, number) if marked and number is not None else ""

        ours = {"messages": messages, "add_generation_prompt": prompt, "_mark": mark}
        try:
            with _time_limit():
                return self._template.render(
                    {"tools": None, "documents": None} | self._words | variables | ours
                )
        except UserError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            cause = str(error).rstrip(".") or type(error).__name__
            raise BadRow(f"is refused by the chat template: {cause}") from None

    def trace(self, messages: list[Message], variables: dict[str, Any]) -> Trace:
        trace, owners = Trace(self.render(messages, variables)), list[tuple[int, str]]()
        marked = [self._marked(message, index, owners) for index, message in enumerate(messages)]
        # Markers in its loop stop a template that trims what it has gathered, so try without too.
        for loops in (True, False):
            text, spans = _read_markers(self.render(marked, variables, marked=loops))
            if text.rstrip() == trace.text.rstrip():
                break
        else:
            raise BadRow("is rewritten by the chat template, so that its labels cannot be checked")
        first: dict[int, Span] = {}
        for kind, number, span in spans:
            if kind == _PIECE:
                first.setdefault(number, span)
                trace.copies.append((span[0], owners[number][0]))
            elif text[slice(*span)].strip():
                own = (
                    trace.generated if kind == _GENERATION else trace.regions.setdefault(number, [])
                )
                own.append((span[0], min(span[1], len(trace.text))))
        for number, (message, part) in enumerate(owners):
            trace.pieces.setdefault(message, []).append(Piece(part, first.get(number)))
        trace.dropped = [
            message
            for message, pieces in trace.pieces.items()
            if messages[message]["role"] != "assistant" and not any(one.span for one in pieces)
        ]
        return trace

    def _marked(self, given: Message, index: int, owners: list[tuple[int, str]]) -> Message:
        """Mark each run of text between the template's tags, and add it to `owners`."""

        def marker(part: str) -> Callable[[str], str]:
            def mark(text: str) -> str:
                runs = self._tag.split(text)
                for place, run in list(enumerate(runs))[::2]:
                    if words := run.strip():
                        ends = [_marker(_PIECE + side, len(owners)) for side in (0, 1)]
                        runs[place] = run.replace(words, words.join(ends), 1)
                        owners.append((index, part))
                return "".join(runs)

            return mark

        message = given | {"content": _map_texts(given["content"], marker("content"))}
        if reasoning := reasoning_of(message):
            keys = message.keys() & REASONING
            message |= dict.fromkeys(keys, marker("reasoning")(reasoning))
        if message["role"] == "assistant":  # whatever else it says, under a name that we lack
            known = "".join([reasoning, *texts_in(given["content"])])
            for key in message.keys() - {"content", "tool_calls", *REASONING}:
                if any(is_prose(text) and text not in known for text in texts_in(message[key])):
                    message[key] = _map_texts(message[key], marker(f"'{key}'"))
        return _with_arguments(message, lambda one: _map_texts(one, marker("tool calls")))


def reasoning_of(message: Message) -> str:
    return next((one for key in REASONING if isinstance(one := message.get(key), str) and one), "")


def _read_markers(marked: str) -> tuple[str, list[tuple[int, int, Span]]]:
    """Return the text without its markers, and each span's kind, number and place."""
    parts, length, at = [], 0, 0
    opened: dict[tuple[int, str], list[int]] = {}
    spans = []
    for marker in _MARKER.finditer(marked):
        parts.append(marked[at : marker.start()])
        length, at, kind = length + len(parts[-1]), marker.end(), int(marker[1])
        if kind % 2:
            opened.setdefault((kind, marker[2]), []).append(length)
        elif starts := opened.get((kind - 1, marker[2])):
            spans.append((kind - 1, int(marker[2] or 0), (starts.pop(), length)))
    return "".join([*parts, marked[at:]]), spans
