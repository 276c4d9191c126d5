"""A conversation's tokens, and which of them are labels."""

import contextlib
import re
from collections import Counter
from typing import Any

import numpy as np

from trainer.data.tokenizer import Tokenizer
from trainer.prepare.conversations import Conversation
from trainer.prepare.options import BadRow
from trainer.prepare.template import Template

SPELLS_A_TOKEN, DROPPED_CALLS = "spelling a special token", "with dropped tool calls"
_DISGUISE = 0x100000  # a private plane


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, sources: dict[str, str]) -> None:
        self._tokenizer = tokenizer
        self._templates = {name: Template(source, tokenizer) for name, source in sources.items()}
        self._default = self._templates.get("default") or next(iter(self._templates.values()))
        # A message that spells a special token must not become one, so it passes through the
        # template and the tokenizer in a disguise of the same length.
        texts = set(tokenizer.special_ids) - set(self._default.looks_for())
        self._disguises = {
            text: chr(_DISGUISE + ord(text[0]) % 0xFFFE) + text[1:] for text in texts
        }
        self._faces = {disguise: text for text, disguise in self._disguises.items()}
        self._spelt, self._disguised = (
            re.compile("|".join(map(re.escape, sorted(found, key=len, reverse=True))) or "(?!)")
            for found in (self._disguises, self._faces)
        )

    def _in_disguise(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._spelt.sub(lambda match: self._disguises[match[0]], value)
        if isinstance(value, dict):
            return {self._in_disguise(k): self._in_disguise(inner) for k, inner in value.items()}
        return list(map(self._in_disguise, value)) if isinstance(value, list) else value

    def encode(self, given: Conversation, counts: Counter[str]) -> tuple[list[int], np.ndarray]:
        conversation = Conversation(*map(self._in_disguise, given))
        template = self._templates.get("tool_use" if given.tools else "", self._default)
        text, spans = template.render(conversation)
        text.encode()  # a lone surrogate fails here, and not in the tokenizer
        ids, places = self._tokenizer.encode_marked(text)
        if conversation != given:
            counts[SPELLS_A_TOKEN] += 1
            ids, places = self._unmasked(text, ids, places)
        if any(message.get("tool_calls") for message in given.messages):
            bare = [
                {k: v for k, v in m.items() if k != "tool_calls"} for m in conversation.messages
            ]
            with contextlib.suppress(BadRow):
                if template.render(conversation._replace(messages=bare))[0] == text:
                    counts[DROPPED_CALLS] += 1
        starts, stops = np.array(places).reshape(-1, 2).T
        labelled = np.zeros(len(ids), bool)
        for start, stop in spans:
            labelled |= (stops > start) & (starts < stop)
        if not labelled.any():
            raise BadRow("has no token of the assistant's in what the chat template writes")
        return ids, labelled

    def _unmasked(
        self, text: str, ids: list[int], places: list[tuple[int, int]]
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """Between the true special tokens, each stretch with a disguise is done again as text."""
        special, tokens, first = set(self._tokenizer.special_ids.values()), [], 0
        for last in [*(n for n, number in enumerate(ids) if number in special), len(ids)]:
            start = places[first - 1][1] if first else 0
            stretch = text[start : places[last][0] if last < len(ids) else None]
            own = list(zip(ids[first:last], places[first:last], strict=True))
            if (plain := self._disguised.sub(lambda m: self._faces[m[0]], stretch)) != stretch:
                again = zip(*self._tokenizer.encode_marked(plain, as_text=True), strict=True)
                own = [(number, (start + a, start + b)) for number, (a, b) in again]
            tokens += [*own, *zip(ids[last : last + 1], places[last : last + 1], strict=True)]
            first = last + 1
        return [number for number, _ in tokens], [place for _, place in tokens]
