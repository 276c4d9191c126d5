"""Tokenises a conversation, and turns its labelled spans of characters into a loss mask.

A message may spell a special token, such as `<|im_end|>`. That must stay text, or the data could
forge the end of a turn. So each such spelling is escaped before the template sees it, by moving its
first character into a private-use plane, which keeps all offsets. After tokenisation, the stretches
that hold an escape are restored and tokenised again as plain text.

A template writes one image token for each image, which is then repeated for each of the image's
tokens in the decoder. As a message cannot spell that token, every one of them is an image.
"""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from meshmoe.trainer.data.pixels import Grid, ImageSettings
from meshmoe.trainer.data.prepare.conversations import Conversation
from meshmoe.trainer.data.prepare.fields import literal_pattern, map_strings
from meshmoe.trainer.data.prepare.image_files import CheckedImage, ImageChecker
from meshmoe.trainer.data.prepare.image_rows import IMAGE_TAG, ImageSource, images_in, split_at_tags
from meshmoe.trainer.data.prepare.options import BadRow, Options
from meshmoe.trainer.data.prepare.template import Span, Template
from meshmoe.trainer.data.prepare.turns import Document, TurnLabeller
from meshmoe.trainer.data.processor import VISION_END, VISION_START, image_token
from meshmoe.trainer.data.tokenizer import Tokenizer, chat_templates
from meshmoe.trainer.errors import UserError

SPELLS_A_TOKEN, SPLIT = "spelling a special token", "split"  # keys of the manifest's `counts`
_PRIVATE_PLANE = 0x100000


class EncodedChat(NamedTuple):
    """One tokenised document of a conversation."""

    ids: list[int]
    loss_mask: np.ndarray
    stop_tokens: set[int]  # the ids that end its labelled turns
    images: Sequence[tuple[int, CheckedImage]] = ()  # each after the position of its first token


class Prompt(NamedTuple):
    """A tokenised prompt with images."""

    ids: list[int]
    image_starts: list[int]  # the position of each image's first token


class _Escaper:
    """Keeps a message's spellings of special tokens as text, through a template and a tokenizer."""

    def __init__(self, tokenizer: Tokenizer, tags: set[str]) -> None:
        self._tokenizer = tokenizer
        # A token that the template looks for in messages, such as `</think>`, is meant as one.
        escaped = set(tokenizer.special_ids) - tags
        escaped |= {image_token(tokenizer)} & tokenizer.special_ids.keys()
        self._escapes = {
            text: chr(_PRIVATE_PLANE + ord(text[0]) % 0xFFFE) + text[1:] for text in escaped
        }
        self._originals = {escape: text for text, escape in self._escapes.items()}
        self._special_pattern = literal_pattern(self._escapes)
        self._escape_pattern = literal_pattern(self._originals)

    def escape(self, text: str) -> str:
        """Hide each spelling of a special token from the template and the tokenizer."""
        return self._special_pattern.sub(lambda match: self._escapes[match[0]], text)

    def _unescape(self, text: str) -> str:
        return self._escape_pattern.sub(lambda match: self._originals[match[0]], text)

    def retokenise(
        self, text: str, ids: list[int], offsets: list[Span]
    ) -> tuple[list[int], list[Span]]:
        """Tokenise again, as text, each stretch between special tokens that holds an escape."""
        special_ids = set(self._tokenizer.special_ids.values())
        special_indices = [index for index, token_id in enumerate(ids) if token_id in special_ids]
        new_ids, new_offsets, first = [], [], 0
        for end in [*special_indices, len(ids)]:
            start = offsets[first - 1][1] if first else 0
            stop = offsets[end][0] if end < len(ids) else len(text)
            stretch_ids, stretch_offsets = ids[first:end], offsets[first:end]
            original = self._unescape(text[start:stop])
            if original != text[start:stop]:
                stretch_ids, local = self._tokenizer.encode_with_offsets(original, as_text=True)
                stretch_offsets = [(start + low, start + high) for low, high in local]
            new_ids += stretch_ids + ids[end : end + 1]
            new_offsets += stretch_offsets + offsets[end : end + 1]
            first = end + 1
        return new_ids, new_offsets


def _default_template(sources: Mapping[str, str], tokenizer: Tokenizer) -> Template:
    source = sources.get("default") or next(iter(sources.values()))
    return Template(source, tokenizer.special_tokens_map)


def encode_question(text: str, tokenizer: Tokenizer) -> list[int] | None:
    """Encode a user's message and the start of the answer. Return None if there is no template."""
    return _encode_message(text, tokenizer) if chat_templates(tokenizer.files) else None


def _encode_message(content: str | list[str | ImageSource], tokenizer: Tokenizer) -> list[int]:
    template = _default_template(chat_templates(tokenizer.files), tokenizer)
    escaper = _Escaper(tokenizer, template.tags)
    try:
        message = {"role": "user", "content": map_strings(content, escaper.escape)}
        rendered = template.render([message], {}, prompt=True)
    except BadRow as error:
        raise UserError(f"The prompt {error}.") from None
    return escaper.retokenise(rendered, *tokenizer.encode_with_offsets(rendered))[0]


def encode_image_prompt(
    text: str, grids: Sequence[Grid], tokenizer: Tokenizer, settings: ImageSettings, *, chat: bool
) -> Prompt:
    """Encode a prompt with images, which go where it says `<image>`, or else before its text.

    With `chat`, it is a user's message in the tokenizer's template, followed by the answer's start.
    """
    if (tags := text.count(IMAGE_TAG)) not in (0, len(grids)):
        raise UserError(f"The prompt has {tags} {IMAGE_TAG} tags for {len(grids)} images.")
    content = split_at_tags(text if tags else IMAGE_TAG * len(grids) + text)
    if chat and not chat_templates(tokenizer.files):
        raise UserError("The tokenizer has no chat template.")
    if chat:
        ids = _encode_message(content, tokenizer)
    else:
        markup = VISION_START + image_token(tokenizer) + VISION_END
        ids = tokenizer.encode_prompt("".join(p if isinstance(p, str) else markup for p in content))
    if (found := ids.count(settings.image_token_id)) != len(grids):
        raise UserError(
            f"The prompt has {len(grids)} images, and the tokenizer writes {found} image tokens "
            f"(id {settings.image_token_id}) for it."
        )
    repeats, starts = _expand_images(ids, grids, settings)
    return Prompt(np.repeat(ids, repeats).tolist(), starts)


def _expand_images(
    ids: list[int], grids: Sequence[Grid], settings: ImageSettings
) -> tuple[np.ndarray, list[int]]:
    """Return how often to repeat each id, and the position at which each image then starts."""
    is_image, repeats = np.equal(ids, settings.image_token_id), np.ones(len(ids), np.int64)
    repeats[is_image] = [settings.count_tokens(grid) for grid in grids]
    return repeats, (repeats.cumsum() - repeats)[is_image].tolist()


class ChatEncoder:
    """Encodes conversations with a tokenizer's chat templates."""

    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        self._tokenizer = tokenizer
        sources = chat_templates(tokenizer.files)
        if not sources:
            raise UserError(
                f"These rows are conversations, and the tokenizer {options.tokenizer} has no chat "
                "template. Give one with --chat-template FILE, or use the tokenizer of the model's "
                "instruct version."
            )
        self._name = name = f"the chat template of {options.template_file or options.tokenizer}"
        self._template = default = _default_template(sources, tokenizer)
        self._default = self._tool_use = TurnLabeller(default, tokenizer, name)
        if "tool_use" in sources:
            tool_use = Template(sources["tool_use"], tokenizer.special_tokens_map)
            self._tool_use = TurnLabeller(tool_use, tokenizer, name)
        self._escaper = _Escaper(tokenizer, default.tags)

    def require_image_template(self) -> None:
        """Refuse a template that does not write an image as one image token."""
        token = image_token(self._tokenizer)
        with contextlib.suppress(BadRow):
            question = {"role": "user", "content": [ImageSource(), "?"]}
            if self._template.render([question], {}).count(token) == 1:
                return
        raise UserError(
            f"These rows have images, and {self._name} does not write an image as {token}. Give "
            "one that does, with --chat-template FILE."
        )

    def encode(
        self, conversation: Conversation, counts: Counter[str], checker: ImageChecker
    ) -> list[EncodedChat]:
        """Return one document, or several if the template rewrites earlier turns."""
        sources = enumerate(images_in(conversation.messages), 1)
        images = [checker(source, number) for number, source in sources]
        escaped = Conversation(
            *(map_strings(part, self._escaper.escape, keys=True) for part in conversation)
        )
        has_escapes = escaped != conversation
        labeller = self._tool_use if conversation.variables.get("tools") else self._default
        encoded = []
        for document in labeller.documents(escaped):
            chat = self._tokenise(document, has_escapes)
            if images:
                count = len(list(images_in(conversation.messages[: document.messages])))
                chat = self._with_images(chat, images[:count], checker.settings)
            encoded.append(chat)
        if has_escapes:
            counts[SPELLS_A_TOKEN] += 1
        if len(encoded) > 1:
            counts[SPLIT] += 1
        return encoded[::-1]

    def _with_images(
        self, chat: EncodedChat, images: list[CheckedImage], settings: ImageSettings
    ) -> EncodedChat:
        """Repeat each image's token for all of the image, without labels."""
        if (found := chat.ids.count(settings.image_token_id)) != len(images):
            raise BadRow(
                f"cannot be learnt: {self._name} writes {found} of its {len(images)} images"
            )
        repeats, starts = _expand_images(chat.ids, [image.grid for image in images], settings)
        ids = np.repeat(chat.ids, repeats)
        loss_mask = np.repeat(chat.loss_mask, repeats) & (ids != settings.image_token_id)
        placed = list(zip(starts, images, strict=True))
        return EncodedChat(ids.tolist(), loss_mask, chat.stop_tokens, placed)

    def _tokenise(self, document: Document, has_escapes: bool) -> EncodedChat:
        document.text.encode()  # raises for a lone surrogate, more clearly than the tokenizer
        ids, offsets = self._tokenizer.encode_with_offsets(document.text)
        if has_escapes:
            ids, offsets = self._escaper.retokenise(document.text, ids, offsets)
        starts, stops = np.array(offsets).reshape(-1, 2).T
        loss_mask, stop_tokens = np.zeros(len(ids), bool), set()
        for start, stop in document.spans:  # label each token that overlaps the span
            first, end = stops.searchsorted(start, "right"), starts.searchsorted(stop)
            loss_mask[first:end] = True
            stop_tokens.add(ids[end - 1])
        return EncodedChat(ids, loss_mask, stop_tokens)
