"""A batch of rows to tokens. This is what the workers do."""

import functools
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from meshmoe.trainer.data.prepare.batches import Batch, size_of
from meshmoe.trainer.data.prepare.conversations import read_conversation
from meshmoe.trainer.data.prepare.fields import is_marked_bad, parse_json, unread_prose, values
from meshmoe.trainer.data.prepare.options import BadRow, Options, too_large
from meshmoe.trainer.data.prepared import ID_TYPES
from meshmoe.trainer.data.tokenizer import BYTES, Tokenizer
from meshmoe.trainer.errors import UserError

if TYPE_CHECKING:
    from meshmoe.trainer.data.prepare.chat import ChatEncoder

EMPTY, BAD = "empty", "bad"


@dataclass
class Encoded:
    ids: np.ndarray
    lengths: np.ndarray  # by document
    labelled: np.ndarray | None  # for conversations
    counts: Counter[str]
    faults: list[str]
    stop_tokens: set[int]  # that end the labelled turns


class Encoder:
    def __init__(self, files: dict[str, bytes], options: Options) -> None:
        self.options, self.tokenizer = options, Tokenizer(files, options.tokenizer, "--tokenizer")
        self.dtype = "uint16" if self.tokenizer.size <= 1 << 16 else "uint32"

    @functools.cached_property
    def end_token(self) -> int:
        tokenizer, name, wish = self.tokenizer, self.options.tokenizer, self.options.end_token
        if (number := tokenizer.end_token if wish is None else tokenizer.id_of(wish)) is not None:
            return number
        if wish is None:
            raise UserError(f"{name} names no end-of-text token. Give one with --end-token TEXT.")
        raise UserError(f"--end-token: {name} has no token '{wish}'.")

    @functools.cached_property
    def _chat(self) -> "ChatEncoder":
        from meshmoe.trainer.data.prepare.chat import ChatEncoder

        return ChatEncoder(self.tokenizer, self.options)

    def __call__(self, batch: Batch) -> Encoded:
        counts, faults, documents, chat = Counter[str](), [], [], batch.fields.chat
        for number, row in batch.rows:
            try:
                documents += self._documents(batch, number, row, counts)
                continue
            except BadRow as error:
                fault = str(error)
            except RecursionError:
                fault = "is nested too deeply"
            except UnicodeEncodeError as error:
                # In a whole file, the place in the document tells the line.
                whole = not (batch.is_json or batch.fields.names)
                number += error.object.count("\n", 0, error.start) * whole
                fault = "is not UTF-8 text. Save the file as UTF-8"
            counts[BAD] += 1
            faults.append(f"{batch.path}, {batch.unit} {number} {fault}.")
            if not self.options.skip_bad:
                break
        labelled = None
        if chat:
            labelled = np.concatenate([np.zeros(0, bool), *(one.labelled for one in documents)])
            counts["labelled"] = int(labelled.sum())
        pieces = [(one.ids,) for one in documents] if chat else self._texts(documents)
        lengths = np.array([sum(map(len, parts)) for parts in pieces], np.int64)
        every = itertools.chain.from_iterable(itertools.chain.from_iterable(pieces))
        ids = np.fromiter(every, ID_TYPES[self.dtype], lengths.sum())
        counts.update(documents=len(lengths), tokens=len(ids))
        stop_tokens = {n for one in documents for n in one.stop_tokens} if chat else set()
        return Encoded(ids, lengths, labelled, counts, faults, stop_tokens)

    def _documents(self, batch: Batch, number: int, row: Any, counts: Counter[str]) -> list[Any]:
        """Return a row's text, or a conversation's ids and labels."""
        if isinstance(row, BadRow):
            raise row
        if batch.is_json:
            row = parse_json(row, chat=batch.fields.chat)
        found = values(row, batch.fields)
        if batch.unit == "row" and size_of(found) > self.options.max_document_size:
            raise too_large(self.options)
        if batch.fields.guessed and batch.fields.chat and is_marked_bad(row):
            raise UserError(
                f"{batch.path} holds preference rows: the 'label' of {batch.unit} {number} marks "
                "its answer as bad, and meshmoe has no preference training yet. Take such rows "
                f"out. If it means something else, add --field {','.join(batch.fields.names)}."
            )
        if batch.fields.guessed and (other := unread_prose(row, batch.fields)):
            read = ",".join(batch.fields.names)
            raise UserError(
                f"{batch.path}, {batch.unit} {number} has prose in '{other}', and only {read} "
                f"would be read. To read just that, add --field {read}. For a prompt and its "
                "answer, add --field NAME,NAME."
            )
        if all(one in (None, []) or (isinstance(one, str) and not one.strip()) for one in found):
            counts[EMPTY] += 1
            return []
        if batch.fields.chat:
            return self._chat.encode(read_conversation(row, batch.fields), counts)
        if type(text := found[0]) is int or isinstance(text, str):
            (text := str(text)).encode()
            return [text]
        kind = {"list": "a list", "dict": "an object"}.get(type(text).__name__, repr(text))
        raise BadRow(f"has {kind} where its text should be")

    def _texts(self, texts: list[str]) -> list[tuple[Any, ...]]:
        opening, end = self.tokenizer.opening(), [self.end_token]
        if self.options.tokenizer == BYTES:
            return [(text.encode(), end) for text in texts]
        return [(opening, ids, end) for ids in self.tokenizer.encode_texts(texts)]
