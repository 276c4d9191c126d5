"""Loads the tokenizer that `--tokenizer` names, as the other flags change it."""

from meshmoe.trainer import hub
from meshmoe.trainer.data.prepare.encode import Encoder
from meshmoe.trainer.data.prepare.options import Options
from meshmoe.trainer.data.processor import image_token, with_image_tokens
from meshmoe.trainer.data.tokenizer import BYTES, Tokenizer, tokenizer_files, with_chat_templates
from meshmoe.trainer.errors import UserError

_KEY = "--tokenizer"


def load_encoder(options: Options, add_image_tokens: bool) -> Encoder:
    """Return the encoder, with the tokenizer's files as the corpus and so the export get them."""
    name, processor = options.tokenizer, {}
    files = tokenizer_files(name, _KEY)
    if name != BYTES:  # an image processor may lie beside it
        processor = hub.read_files(_KEY, hub.model_folder(_KEY, name), hub.PROCESSOR_FILES)
    if add_image_tokens:
        tokenizer = Tokenizer(files, options.tokenizer, _KEY)
        if image_token(tokenizer) in tokenizer.special_ids:
            raise UserError(f"--add-image-tokens would do nothing: {options.tokenizer} has them.")
        files = with_image_tokens(tokenizer)
    if options.chat_template is not None:
        files = with_chat_templates(files, {"default": options.chat_template})
    return Encoder(files, options, processor)
