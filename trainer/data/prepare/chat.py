"""A conversation's tokens, and which of them are labels."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from meshmoe.trainer.data.prepare.conversations import Conversation
from meshmoe.trainer.data.prepare.fields import one_of
from meshmoe.trainer.data.prepare.options import Options
from meshmoe.trainer.data.prepare.template import Template
from meshmoe.trainer.data.prepare.turns import Document, Turns
from meshmoe.trainer.data.tokenizer import Tokenizer, chat_templates
from meshmoe.trainer.errors import UserError

SPELLS_A_TOKEN, SPLIT = "spelling a special token", "split"
_DISGUISE = 0x100000  # a private plane


class Labelled(NamedTuple):
    ids: list[int]
    labelled: np.ndarray
    stop_tokens: set[int]


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        self._tokenizer, sources = tokenizer, chat_templates(tokenizer.files)
        if not sources:
            raise UserError(
                f"These rows are conversations, and the tokenizer {options.tokenizer} has no chat "
                "template. Give one with --chat-template FILE, or use the tokenizer of the model's "
                "instruct version."
            )
        name = f"the chat template of {options.template_file or options.tokenizer}"
        plain = Template(sources.get("default") or next(iter(sources.values())), tokenizer.marks)
        self._plain = self._with_tools = Turns(plain, tokenizer, name)
        if "tool_use" in sources:
            self._with_tools = Turns(
                Template(sources["tool_use"], tokenizer.marks), tokenizer, name
            )
        # A message that spells a special token must not become one, so it passes through the
        # template and the tokenizer in a disguise of the same length.
        texts = set(tokenizer.special_ids) - plain.tags
        self._disguises = {
            text: chr(_DISGUISE + ord(text[0]) % 0xFFFE) + text[1:] for text in texts
        }
        self._faces = {disguise: text for text, disguise in self._disguises.items()}
        self._spelt, self._disguised = one_of(self._disguises), one_of(self._faces)

    def _in_disguise(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._spelt.sub(lambda match: self._disguises[match[0]], value)
        if isinstance(value, dict):
            return {self._in_disguise(k): self._in_disguise(inner) for k, inner in value.items()}
        return list(map(self._in_disguise, value)) if isinstance(value, list) else value

    def encode(self, given: Conversation, counts: Counter[str]) -> list[Labelled]:
        """Return one document, or more where the template rewrites earlier turns."""
        conversation = Conversation(*map(self._in_disguise, given))
        turns = self._with_tools if given.variables.get("tools") else self._plain
        disguised = conversation != given
        documents = [self._labelled(one, disguised) for one in turns.documents(conversation)]
        counts.update({SPELLS_A_TOKEN: disguised, SPLIT: len(documents) > 1})
        return documents[::-1]

    def _labelled(self, document: Document, disguised: bool) -> Labelled:
        document.text.encode()  # a lone surrogate fails here, and not in the tokenizer
        ids, places = self._tokenizer.encode_marked(document.text)
        if disguised:
            ids, places = self._unmasked(document.text, ids, places)
        starts, stops = np.array(places).reshape(-1, 2).T
        labelled, stop_tokens = np.zeros(len(ids), bool), set()
        for start, stop in document.spans:
            first, end = stops.searchsorted(start, "right"), starts.searchsorted(stop)
            labelled[first:end] = True
            stop_tokens.add(ids[end - 1])
        return Labelled(ids, labelled, stop_tokens)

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
