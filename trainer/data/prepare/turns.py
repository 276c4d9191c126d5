"""Finds the assistant's turns in what a chat template writes, and checks each before it is learnt.

A turn's labels must hold all that it says, end in a token that stops generation, and hold nothing
from another message. A template may fail that only for earlier turns, as when it drops their
reasoning. Such a turn is learnt from a second document: the conversation up to that turn, which is
just what the model sees and writes there. If it fails as the last turn too, the row is refused.
"""

import bisect
import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from meshmoe.trainer.data.prepare.conversations import Conversation, Message
from meshmoe.trainer.data.prepare.fields import one_of
from meshmoe.trainer.data.prepare.options import BadRow
from meshmoe.trainer.data.prepare.template import (
    ANSWERS,
    ASKS,
    CALLS,
    PROBE,
    REPLIES,
    Span,
    Template,
    Trace,
)
from meshmoe.trainer.data.tokenizer import Tokenizer
from meshmoe.trainer.errors import UserError

_REMEDY = "Give one that does, with --chat-template FILE"


class Document(NamedTuple):
    text: str
    spans: list[Span]  # the characters that are learnt. Each ends in a stop token.


class _Unfit(Exception):
    """A turn cannot be learnt from this rendering. Its text follows the template's name."""


def _common_prefix(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (these are no paths)


class Turns:
    def __init__(self, template: Template, tokenizer: Tokenizer, name: str) -> None:
        """`name` says which template it is, for messages."""
        self._template, self._name = template, name
        self._special, self._added = one_of(tokenizer.special_ids), one_of(tokenizer.added_ids)
        end = tokenizer.end_token
        self._eos = None if end is None else tokenizer.decode([end])
        self._prompt = ""  # what `add_generation_prompt` adds
        self._header = ""  # what is written before the assistant speaks
        self._stop: str | None = None  # the token with which the template ends its last turn
        # For a template that writes none: the token that opens what follows a text, and a call.
        self._next: dict[bool, str | None] = {}
        self._call_stop: str | None = None
        with contextlib.suppress(BadRow):  # it will refuse the rows too, and say why
            self._probe()
        self._probe_calls()

    def _probe(self) -> None:
        template, messages = self._template, [ASKS, ANSWERS, ASKS, ANSWERS]
        if PROBE not in template.render(messages[:2], {}):
            raise UserError(
                "The chat template does not write what the assistant says. It must take each of "
                "`messages` by its `role` and `content`."
            )
        asked, bare = (template.render([ASKS], {}, prompt=ask) for ask in (True, False))
        self._prompt, around = asked[_common_prefix(asked, bare) :], []
        for count in (2, 4):  # as the last turn, and as an earlier one
            trace = template.trace(messages[:count], {})
            with contextlib.suppress(_Unfit):
                start, stop = self._region(trace, messages[:count], 1, {})
                before, _, after = trace.text[start:stop].partition(PROBE)
                around.append((before, after, trace.text[stop:]))
        if not around:
            return
        last, earlier = (self._ending(after) for _, after, _ in (around[0], around[-1]))
        both = [token for token in earlier if token in last]
        self._stop = self._eos if self._eos in both else next(reversed(both or last), None)
        before, _, rest = around[-1]
        self._next[False] = self._opening(rest) if len(around) > 1 else None
        prompt = self._prompt
        is_header = prompt.strip() and before.lstrip().startswith(prompt.strip())
        self._header = prompt if is_header else before

    def _probe_calls(self) -> None:
        twice = CALLS | {"tool_calls": CALLS["tool_calls"] * 2}
        written = [self._around_the_call([ASKS, one])[0] for one in (CALLS, twice)]
        tokens = [self._special.findall(text.partition(PROBE)[2]) for text in written]
        # DeepSeek-R1's template writes its stop token only after two or more tool calls.
        is_plain = any(self._stop in own for own in tokens)
        self._call_stop = self._stop if is_plain else next(reversed(tokens[0]), None)
        self._next[True] = self._opening(self._around_the_call([ASKS, CALLS, REPLIES])[1])

    def _around_the_call(self, messages: list[Message]) -> tuple[str, str]:
        """Return what is written for the second message, and after it. Both may be empty."""
        with contextlib.suppress(BadRow, _Unfit):
            trace = self._template.trace(messages, {})
            start, stop = self._region(trace, messages, 1, {})
            return trace.text[start:stop], trace.text[stop:]
        return "", ""

    def _ending(self, after: str) -> list[str]:
        """Return the first run of special tokens in what follows an answer."""
        for tokens in (self._special, self._added):
            if run := re.search(f"(?:{tokens.pattern})+", after):
                return tokens.findall(run[0])
        return []

    def _opening(self, text: str) -> str | None:
        found = self._special.match(text.lstrip()[:200])
        return found[0] if found else None

    def documents(self, conversation: Conversation) -> Iterator[Document]:
        """Yield the whole conversation, and then shorter ones, until each turn is in just one."""
        messages, left, variables = (
            conversation.messages,
            conversation.learnt,
            conversation.variables,
        )
        if variables.get("documents"):
            choices = variables, variables | {"documents": None}
            if len({self._template.render(messages, one) for one in choices}) == 1:
                raise BadRow(
                    f"cannot be learnt: {self._name} does not write `documents`. {_REMEDY}"
                )
        while left:
            trace, spans, unfit = self._template.trace(messages, variables), [], []
            for turn in left:
                try:
                    spans.append(self._span(trace, messages, turn, variables))
                except _Unfit as error:
                    if turn == len(messages) - 1:
                        raise BadRow(f"cannot be learnt: {self._name} {error}. {_REMEDY}") from None
                    unfit.append(turn)
            if spans:
                yield Document(trace.text, spans)
            left, messages = unfit, messages[: max(unfit, default=0) + 1]

    def _span(
        self,
        trace: Trace,
        messages: list[Message],
        turn: int,
        variables: dict[str, Any],
    ) -> Span:
        """Return a turn's labelled characters. A last turn with no stop token gets one."""
        if (unseen := next(iter(trace.dropped), turn)) < turn:
            raise _Unfit(f"does not write the {messages[unseen]['role']}'s message {unseen + 1}")
        pieces = trace.pieces.get(turn, [])
        if lost := next((piece.part for piece in pieces if piece.span is None), None):
            raise _Unfit(f"does not write all of the {lost} of message {turn + 1}")
        own = [piece.span for piece in pieces if piece.span is not None]
        low, high = self._region(trace, messages, turn, variables)
        first = min((start for start, _ in own), default=high)
        start = min(first, self._start(trace, (low, high), messages[:turn], variables))
        said = max((stop for _, stop in own), default=start)
        if first < low or said > high:
            raise _Unfit(f"does not write message {turn + 1} in one place")
        calls = messages[turn].get("tool_calls", [])
        stop = self._end(trace, said, high, bool(calls), is_last=turn == len(messages) - 1)
        if _lacks_calls(trace.text[start:stop], messages[turn]):
            raise _Unfit(f"does not write all of the tool calls of message {turn + 1}")
        if (other := trace.other_within((start, stop), turn)) is not None:
            raise _Unfit(f"does not keep message {other + 1} out of message {turn + 1}")
        return start, stop

    def _region(
        self, trace: Trace, messages: list[Message], turn: int, variables: dict[str, Any]
    ) -> Span:
        """Return what the template wrote for a message, its header included."""
        if turn in trace.regions:
            return trace.regions[turn][-1]
        # It loops over copies of the messages, so compare the renderings before and after.
        with contextlib.suppress(BadRow):
            render = self._template.render
            after, before = render(messages[: turn + 1], variables), messages[:turn]
            if trace.text.startswith(after):
                prompt = _common_prefix(render(before, variables, prompt=True), after)
                ended = _common_prefix(render(before, variables), after)
                # If it has rewritten an earlier turn, look for its prompt after all other text.
                others = (start for start, n in trace.copies if n != turn and start < len(after))
                if self._prompt and (at := after.find(self._prompt, max(others, default=0))) >= 0:
                    prompt = max(prompt, at + len(self._prompt))
                return max(ended, prompt - len(self._header)), len(after)
        raise _Unfit(f"does not show where message {turn + 1} lies")

    def _start(
        self, trace: Trace, region: Span, before: list[Message], variables: dict[str, Any]
    ) -> int:
        """Return where the model begins to write: after the header, which a server gives it."""
        low, high = region
        tagged = bisect.bisect_left(trace.generated, (low, low))
        if tagged < len(trace.generated) and trace.generated[tagged][0] < high:
            return trace.generated[tagged][0]
        text, header = trace.text[low:high], self._header.lstrip()
        if not header:
            return low
        spaces = len(text) - len(text.lstrip())
        matched = _common_prefix(text[spaces:], header)
        if matched < len(header.rstrip()):  # as after a tool's reply, which it may close first
            with contextlib.suppress(BadRow):
                asked = self._template.render(before, variables, prompt=True)
                if low <= (prompt := _common_prefix(asked, trace.text)) < high:
                    return prompt
        return low + spaces + matched

    def _end(self, trace: Trace, said: int, high: int, calls: bool, *, is_last: bool) -> int:
        """Return the end of the stop token that follows all that a turn says."""
        text = trace.text
        stop: str | None
        if self._stop is not None:
            stop = self._call_stop or self._stop if calls else self._stop
            if (at := text.rfind(stop, said, high)) >= 0:
                return at + len(stop)
        else:  # a token that the next message opens with may be all that ends this one
            stop = self._next.get(calls) or self._next.get(False)
            if follows := self._opening(text[high : high + 400]):
                return text.index(follows, high) + len(follows)
        if not is_last:
            raise _Unfit("ends the turn with no stop token")
        if self._eos and text.rstrip().endswith(self._eos) and len(text.rstrip()) > said:
            return len(text.rstrip())
        if (stop := stop or self._eos) is None:
            raise _Unfit("does not end a turn with a special token, and there is no eos_token")
        trace.text += stop
        return len(trace.text)


def _lacks_calls(text: str, message: Message) -> bool:
    """Return whether a call's name or an argument's is missing. Their values are traced."""
    functions = [call["function"] for call in message.get("tool_calls", [])]
    names = [one["name"] for one in functions]
    spoken = message["content"] or ""
    keys = [
        key for one in functions if isinstance(one["arguments"], dict) for key in one["arguments"]
    ]
    return any(text.count(name) < names.count(name) + spoken.count(name) for name in names) or any(
        key not in text and json.dumps(key)[1:-1] not in text for key in keys
    )
