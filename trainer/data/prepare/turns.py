"""Finds the assistant's turns in a rendered conversation, and checks each before it is labelled.

A turn's labels must cover all that it says, end in a token that stops generation, and cover nothing
of another message. Some templates break these rules only for earlier turns, for example by dropping
their reasoning. Such a turn is labelled in a second document: the conversation up to that turn,
which is exactly what the model sees and writes there. If it breaks them as the last turn too, the
row is refused.

Nothing is known about a template in advance. Its assistant header and its stop tokens are found by
rendering a few probe conversations.
"""

import bisect
import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from meshmoe.trainer.data.prepare.conversations import Conversation
from meshmoe.trainer.data.prepare.fields import literal_pattern
from meshmoe.trainer.data.prepare.image_rows import Message
from meshmoe.trainer.data.prepare.options import BadRow
from meshmoe.trainer.data.prepare.template import (
    PROBE_ANSWER,
    PROBE_CALL,
    PROBE_QUESTION,
    PROBE_REPLY,
    PROBE_TEXT,
    Span,
    Template,
    Trace,
)
from meshmoe.trainer.data.tokenizer import Tokenizer
from meshmoe.trainer.errors import UserError

_REMEDY = "Give one that does, with --chat-template FILE"


class Document(NamedTuple):
    """A rendered conversation."""

    text: str
    spans: list[Span]  # the characters to label. Each span ends in a stop token.
    messages: int  # how many of the conversation's it holds


class _CannotLabel(Exception):
    """A turn cannot be labelled in this rendering. The message follows the template's name."""


class _RenderedAnswer(NamedTuple):
    """What a template writes around a probe's answer."""

    header: str
    footer: str
    following: str  # for the later messages


class TurnLabeller:
    """Renders conversations with one template, and finds the spans to train on."""

    def __init__(self, template: Template, tokenizer: Tokenizer, name: str) -> None:
        """`name` identifies the template in messages."""
        self._template, self._name = template, name
        self._special_tokens = literal_pattern(tokenizer.special_ids)
        self._added_tokens = literal_pattern(tokenizer.added_ids)
        end_token = tokenizer.end_token
        self._eos = None if end_token is None else tokenizer.decode([end_token])
        self._generation_prompt = ""  # what `add_generation_prompt` appends
        self._header = ""  # what precedes the assistant's words
        # The tokens that end a turn of text, and a turn with tool calls.
        self._stop: str | None = None
        self._call_stop: str | None = None
        # For a template that writes no stop token: the tokens that open the next message.
        self._opener_after_text: str | None = None
        self._opener_after_call: str | None = None
        with contextlib.suppress(BadRow):  # then it refuses the rows too, and they report why
            self._probe_answers()
        self._probe_calls()

    def documents(self, conversation: Conversation) -> Iterator[Document]:
        """Yield the full conversation, then prefixes of it, until each turn is labelled once."""
        messages, turns, variables = conversation
        if variables.get("documents"):
            without = self._template.render(messages, variables | {"documents": None})
            if self._template.render(messages, variables) == without:
                raise BadRow(
                    f"cannot be learnt: {self._name} does not write `documents`. {_REMEDY}"
                )
        while turns:
            trace = self._template.trace(messages, variables)
            spans, deferred = [], []
            for turn in turns:
                try:
                    spans.append(self._label_span(trace, messages, turn, variables))
                except _CannotLabel as error:
                    if turn == len(messages) - 1:
                        raise BadRow(f"cannot be learnt: {self._name} {error}. {_REMEDY}") from None
                    deferred.append(turn)
            if spans:
                yield Document(trace.text, spans, len(messages))
            turns, messages = deferred, messages[: max(deferred, default=0) + 1]

    def _label_span(
        self, trace: Trace, messages: list[Message], turn: int, variables: dict[str, Any]
    ) -> Span:
        """Return the characters to label for one turn, after checking the module's three rules."""
        if trace.dropped and trace.dropped[0] < turn:
            index = trace.dropped[0]
            role = messages[index]["role"]
            raise _CannotLabel(f"does not write the {role}'s message {index + 1}")
        written = []
        for fragment in trace.fragments.get(turn, []):
            if fragment.span is None:
                raise _CannotLabel(
                    f"does not write all of the {fragment.part} of message {turn + 1}"
                )
            written.append(fragment.span)
        low, high = self._region(trace, messages, turn, variables)
        content_start = min((start for start, _ in written), default=high)
        start = min(content_start, self._start(trace, (low, high), messages[:turn], variables))
        content_end = max((stop for _, stop in written), default=start)
        if content_start < low or content_end > high:
            raise _CannotLabel(f"does not write message {turn + 1} in one place")
        has_calls, is_last = bool(messages[turn].get("tool_calls")), turn == len(messages) - 1
        stop = self._end(trace, content_end, high, has_calls=has_calls, is_last=is_last)
        if _lacks_calls(trace.text[start:stop], messages[turn]):
            raise _CannotLabel(f"does not write all of the tool calls of message {turn + 1}")
        other = trace.other_message_in((start, stop), turn)
        if other is not None:
            raise _CannotLabel(f"does not keep message {other + 1} out of message {turn + 1}")
        return start, stop

    def _region(
        self, trace: Trace, messages: list[Message], turn: int, variables: dict[str, Any]
    ) -> Span:
        """Return the span of all that the template wrote for a message, its header included."""
        if turn in trace.regions:
            return trace.regions[turn][-1]
        # The template loops over copies of the messages, which the markers cannot identify. So
        # compare its renderings without this turn and with it.
        with contextlib.suppress(BadRow):
            render, earlier = self._template.render, messages[:turn]
            with_turn = render(messages[: turn + 1], variables)
            if trace.text.startswith(with_turn):
                prompt_end = _common_prefix(render(earlier, variables, prompt=True), with_turn)
                earlier_end = _common_prefix(render(earlier, variables), with_turn)
                # If it has rewritten an earlier turn, look for its prompt after all other text.
                others = (
                    start
                    for start, message in trace.occurrences
                    if message != turn and start < len(with_turn)
                )
                found = with_turn.find(self._generation_prompt, max(others, default=0))
                if self._generation_prompt and found >= 0:
                    prompt_end = max(prompt_end, found + len(self._generation_prompt))
                return max(earlier_end, prompt_end - len(self._header)), len(with_turn)
        raise _CannotLabel(f"does not show where message {turn + 1} lies")

    def _start(
        self, trace: Trace, region: Span, earlier: list[Message], variables: dict[str, Any]
    ) -> int:
        """Return where the model begins to generate: after the header, which a server supplies."""
        low, high = region
        tagged = bisect.bisect_left(trace.generated, (low, low))
        if tagged < len(trace.generated) and trace.generated[tagged][0] < high:
            return trace.generated[tagged][0]
        text, header = trace.text[low:high], self._header.lstrip()
        if not header:
            return low
        spaces = len(text) - len(text.lstrip())
        matched = _common_prefix(text[spaces:], header)
        if matched < len(header.rstrip()):  # another header, as when it first closes a tool's reply
            with contextlib.suppress(BadRow):
                prompt = self._template.render(earlier, variables, prompt=True)
                prompt_end = _common_prefix(prompt, trace.text)
                if low <= prompt_end < high:
                    return prompt_end
        return low + spaces + matched

    def _end(
        self, trace: Trace, content_end: int, region_end: int, *, has_calls: bool, is_last: bool
    ) -> int:
        """Return the end of a turn's stop token. A last turn that has none gets one appended."""
        text = trace.text
        stop: str | None
        if self._stop is not None:
            stop = self._call_stop if has_calls and self._call_stop else self._stop
            found = text.rfind(stop, content_end, region_end)
            if found >= 0:
                return found + len(stop)
        else:  # as in GLM's template, the token that opens the next message also ends this one
            stop = self._opener_after_text
            if has_calls and self._opener_after_call:
                stop = self._opener_after_call
            if opener := self._leading_token(text[region_end : region_end + 400]):
                return text.index(opener, region_end) + len(opener)
        if not is_last:
            raise _CannotLabel("ends the turn with no stop token")
        stripped = text.rstrip()
        if self._eos and stripped.endswith(self._eos) and len(stripped) > content_end:
            return len(stripped)
        stop = stop or self._eos
        if stop is None:
            raise _CannotLabel(
                "does not end a turn with a special token, and there is no eos_token"
            )
        trace.text += stop
        return len(trace.text)

    def _probe_answers(self) -> None:
        """Find the generation prompt, the assistant's header and its stop token."""
        render, messages = self._template.render, [PROBE_QUESTION, PROBE_ANSWER] * 2
        if PROBE_TEXT not in render(messages[:2], {}):
            raise UserError(
                "The chat template does not write what the assistant says. It must take each of "
                "`messages` by its `role` and `content`."
            )
        prompted, bare = render(messages[:1], {}, prompt=True), render(messages[:1], {})
        self._generation_prompt = prompt = prompted[_common_prefix(prompted, bare) :]
        answers = []
        for count in (2, 4):  # the first answer as the last turn, and as an earlier one
            trace = self._template.trace(messages[:count], {})
            with contextlib.suppress(_CannotLabel):
                start, stop = self._region(trace, messages[:count], 1, {})
                header, _, footer = trace.text[start:stop].partition(PROBE_TEXT)
                answers.append(_RenderedAnswer(header, footer, trace.text[stop:]))
        if not answers:
            return
        as_last, as_earlier = answers[0], answers[-1]
        last_tokens = self._first_token_run(as_last.footer)
        common = [text for text in self._first_token_run(as_earlier.footer) if text in last_tokens]
        if self._eos in common:
            self._stop = self._eos
        elif candidates := common or last_tokens:
            self._stop = candidates[-1]
        if len(answers) > 1:
            self._opener_after_text = self._leading_token(as_earlier.following)
        starts_with_prompt = prompt.strip() and as_earlier.header.lstrip().startswith(
            prompt.strip()
        )
        self._header = prompt if starts_with_prompt else as_earlier.header

    def _probe_calls(self) -> None:
        """Find the token that ends a turn with tool calls, which may differ from the usual one."""

        def tokens_after(call: Message) -> list[str]:
            text, _ = self._render_call([PROBE_QUESTION, call])
            return self._special_tokens.findall(text.partition(PROBE_TEXT)[2])

        after_one = tokens_after(PROBE_CALL)
        # DeepSeek-R1's template writes its stop token only after two or more tool calls.
        after_two = tokens_after(PROBE_CALL | {"tool_calls": PROBE_CALL["tool_calls"] * 2})
        if self._stop in after_one + after_two:
            self._call_stop = self._stop
        elif after_one:
            self._call_stop = after_one[-1]
        _, following = self._render_call([PROBE_QUESTION, PROBE_CALL, PROBE_REPLY])
        self._opener_after_call = self._leading_token(following)

    def _render_call(self, messages: list[Message]) -> tuple[str, str]:
        """Return what is written for the second message, and after it. Both may be empty."""
        with contextlib.suppress(BadRow, _CannotLabel):
            trace = self._template.trace(messages, {})
            start, stop = self._region(trace, messages, 1, {})
            return trace.text[start:stop], trace.text[stop:]
        return "", ""

    def _first_token_run(self, text: str) -> list[str]:
        """Return the first run of adjacent special tokens, or failing that, of added tokens."""
        for tokens in (self._special_tokens, self._added_tokens):
            if run := re.search(f"(?:{tokens.pattern})+", text):
                return tokens.findall(run[0])
        return []

    def _leading_token(self, text: str) -> str | None:
        """Return the special token that the text starts with, after any white space."""
        found = self._special_tokens.match(text.lstrip()[:200])
        return found[0] if found else None


def _common_prefix(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are not paths)


def _lacks_calls(text: str, message: Message) -> bool:
    """Return whether a function's name or an argument's is missing. The trace checks the values."""
    functions = [call["function"] for call in message.get("tool_calls", [])]
    names = [function["name"] for function in functions]
    content = message["content"] or ""
    if any(text.count(name) < names.count(name) + content.count(name) for name in names):
        return True
    keys = [
        key
        for function in functions
        if isinstance(function["arguments"], dict)
        for key in function["arguments"]
    ]
    return any(key not in text and json.dumps(key)[1:-1] not in text for key in keys)
