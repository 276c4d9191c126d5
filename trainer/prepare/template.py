"""Renders a chat template as transformers does, and finds the assistant's turns in the result.

Rendering ever longer prefixes does not find them: a template may write a turn differently once
others follow it. So the template's own loop over the messages is made to mark what it writes for
each, in the one rendering of the whole conversation.
"""

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from trainer.data.tokenizer import Tokenizer
from trainer.errors import UserError
from trainer.prepare.conversations import Conversation, Message
from trainer.prepare.options import BadRow

TEMPLATE_FILE = "chat_template.jinja"
Span = tuple[int, int]

# Unicode keeps these for a program's own use.
_MARK = re.compile("\ufdd0([<>])(\\d*)\ufdd1")
_PROBE = "Zq7"


def find_template(tokenizer: Tokenizer, name: str) -> dict[str, str]:
    """By name: `default`, and for some `tool_use`."""
    found = tokenizer.settings.get("chat_template")
    with contextlib.suppress(KeyError, ValueError, TypeError):
        found = json.loads(tokenizer.files["chat_template.json"])["chat_template"]
    if TEMPLATE_FILE in tokenizer.files:
        found = tokenizer.files[TEMPLATE_FILE].decode("utf-8-sig")
    if isinstance(found, list):
        return {one["name"]: one["template"] for one in found}
    if not found:
        raise UserError(
            f"These rows are conversations, and the tokenizer {name} has no chat template. Give "
            "one with --chat-template FILE, or use the tokenizer of the model's instruct version."
        )
    return {"default": found}


class _Generation(Extension):
    """`{% generation %}`, by which a template can itself say what is to be learnt."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return [_marking("<", nodes.Const(None)), *body, _marking(">", nodes.Const(None))]


def _marking(side: str, subject: nodes.Expr) -> nodes.Output:
    call = nodes.Call(nodes.Name("_mark", "load"), [nodes.Const(side), subject], [], None, None)
    return nodes.Output([call])


def _mark_loops(tree: nodes.Template) -> None:
    for loop in list(tree.find_all(nodes.For)):
        if not isinstance(loop.target, nodes.Name):
            continue
        subject: nodes.Expr = nodes.Name(loop.target.name, "load")
        if isinstance(loop.iter, nodes.Call) and loop.iter.node == nodes.Name("range", "load"):
            lookups = (one for one in loop.find_all(nodes.Getitem) if one.arg == subject)
            if (lookup := next(lookups, None)) is not None and isinstance(lookup.node, nodes.Name):
                subject = nodes.Getitem(nodes.Name(lookup.node.name, "load"), subject, "load")
        loop.body = [_marking("<", subject), *loop.body, _marking(">", subject)]


def _alike(one: str, other: str) -> int:
    """How many characters the two start with."""
    differing = (n for n, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(one), len(other)))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **style: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)


class Template:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
        self.source, self._words = source, tokenizer.marks
        self._specials = sorted(tokenizer.special_ids, key=len, reverse=True)
        self._says_itself = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))
        # Beside tool calls, some need a null content, and others would write it as "None".
        self._takes_null = bool(re.search(r"content\W{0,2}\s+is\s+(not\s+)?none", source))
        try:
            tree = environment.parse(source)
            if not self._says_itself:
                _mark_loops(tree)
            self._template = environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid, at line {error.lineno}: {error.message}"
            ) from None
        probe = [{"role": role, "content": _PROBE + role} for role in ("user", "assistant")]
        with contextlib.suppress(BadRow):
            if probe[1]["content"] not in self._render(probe, None):
                raise UserError(
                    "The chat template does not write what the assistant says. It must take each "
                    "of `messages` by its `role` and `content`."
                )

    def _render(
        self, messages: list[Message], tools: Any, marked: Sequence[int] = (), prompt: bool = False
    ) -> str:
        numbers = {id(messages[index]): str(index) for index in marked}

        def mark(side: str, subject: Any) -> str:
            number = "" if self._says_itself and marked else numbers.get(id(subject))
            return "" if number is None else f"\ufdd0{side}{number}\ufdd1"

        known = {"tools": tools, "documents": None, "add_generation_prompt": prompt, "_mark": mark}
        try:
            return self._template.render(messages=messages, **known, **self._words)
        except Exception as error:  # a template is a program, and may fail in any way
            raise BadRow(f"is refused by the chat template: {str(error).rstrip('.')}") from None

    def _turns(self, conversation: Conversation) -> tuple[str, dict[str, list[Span]]]:
        """The text, and by message what the template wrote for it."""
        messages, learnt, tools = conversation
        text, turns, opened, at = "", dict[str, list[Span]](), dict[str, list[int]](), 0
        marked = self._render(messages, tools, learnt)
        for mark in _MARK.finditer(marked):
            text, at = text + marked[at : mark.start()], mark.end()
            if mark[1] == "<":
                opened.setdefault(mark[2], []).append(len(text))
            elif opened.get(mark[2]) and text[(start := opened[mark[2]].pop()) :].strip():
                turns.setdefault(mark[2], []).append((start, len(text)))
        # A template that trims what it has gathered is stopped by a mark, but only at an end.
        text, plain = text + marked[at:], self._render(messages, tools)
        return plain, turns if text.rstrip() == plain.rstrip() else {}

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and the characters of it that are to be learnt."""
        if not self._takes_null:
            worded = [one | {"content": one["content"] or ""} for one in conversation.messages]
            conversation = conversation._replace(messages=worded)
        text, turns = self._turns(conversation)
        if self._says_itself and turns:
            said = [n for n, one in enumerate(conversation.messages) if one["role"] == "assistant"]
            if len(said) != len(turns[""]):
                return text, turns[""]
            return text, [
                s for n, s in zip(said, turns[""], strict=True) if n in conversation.learnt
            ]
        filled = (n for n in conversation.learnt if conversation.messages[n]["content"])
        if not turns or any(str(number) not in turns for number in filled):
            return text, [self._by_prefixes(text, conversation, n) for n in conversation.learnt]
        return text, [self._answer(text, *spans[-1]) for spans in turns.values()]

    def _by_prefixes(self, text: str, conversation: Conversation, turn: int) -> Span:
        """For a template that loops over copies of the messages, and never rewrites a turn."""
        messages, _, tools = conversation
        with contextlib.suppress(BadRow):
            before = self._render(messages[:turn], tools, prompt=True)
            after = self._render(messages[: turn + 1], tools)
            if text.startswith(after) and after.startswith(before) and after != before:
                ended = after.rstrip().endswith(tuple(self._specials))
                return len(before), len(after.rstrip() if ended else after)
        raise BadRow(
            "has a turn of the assistant's that cannot be found in what the chat template "
            "writes. Put {% generation %} and {% endgeneration %} round it in the template"
        )

    @functools.cached_property
    def _frame(self) -> tuple[str, str | None]:
        """What is written before the assistant speaks, and the token that ends its turn."""
        roles = ["user", "assistant"] * 2
        messages = [{"role": role, "content": _PROBE + role} for role in roles]
        text, turns = self._turns(Conversation(messages, [1], None))
        start, stop = turns.get("1", [(0, 0)])[-1]
        before, _, after = text[start:stop].partition(messages[1]["content"])
        asked, bare = (self._render(messages[:1], None, prompt=ask) for ask in (True, False))
        prompt = asked[_alike(asked, bare) :]
        ends = sorted((after.index(one), n) for n, one in enumerate(self._specials) if one in after)
        header = prompt if prompt.strip() and before.lstrip().startswith(prompt.strip()) else before
        return header, self._specials[ends[0][1]] if ends else None

    def _answer(self, text: str, start: int, stop: int) -> Span:
        """A turn without its header, up to and with its end token."""
        (header, end), turn = self._frame, text[start:stop]
        spaces = len(turn) - len(turn.lstrip()) if header.strip() else 0
        first = spaces + _alike(turn[spaces:], header.lstrip())
        if end is not None and end in turn[first:]:
            stop = start + turn.rindex(end) + len(end)
            if (rest := text[stop : start + len(turn)].rstrip()) in self._specials:
                stop += len(rest)  # some end a turn with two
        elif turn.rstrip().endswith(tuple(self._specials)):
            stop = start + len(turn.rstrip())
        elif (eos := self._words.get("eos_token")) and text[stop:].strip() == eos:
            stop = text.rindex(eos) + len(eos)
        else:  # a token that the next turn writes may be all that ends this one
            stop += len(next((one for one in self._specials if text.startswith(one, stop)), ""))
        return start + first, stop

    def looks_for(self) -> Iterator[str]:
        """The special tokens that it expects within a message, as some do `</think>`."""
        for token in self._specials:
            quoted = f"""['"]{re.escape(token)}['"]"""
            if re.search(rf"{quoted}\s+(not\s+)?in\b|split\({quoted}", self.source):
                yield token
