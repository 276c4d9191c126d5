"""Loads the tokenizer that `--tokenizer` names, as the other flags change it."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from meshmoe.trainer import hub
from meshmoe.trainer.data.prepare.encode import Encoder
from meshmoe.trainer.data.prepare.inputs import reading
from meshmoe.trainer.data.prepare.options import Options
from meshmoe.trainer.data.processor import image_token, with_image_tokens
from meshmoe.trainer.data.tokenizer import BYTES, Tokenizer, tokenizer_files, with_chat_templates
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import is_url, locate, requesting, require_readable

_KEY = "--tokenizer"


def load_encoder(options: Options, add_image_tokens: bool) -> Encoder:
    """Return the encoder, with the tokenizer's files as the corpus and so the export get them."""
    processor = {}
    with _local_name(options.tokenizer) as name:
        files = tokenizer_files(name, _KEY)
        if name != BYTES:  # an image processor may lie beside it
            processor = hub.read_files(_KEY, hub.local_folder(_KEY, name), hub.PROCESSOR_FILES)
    if add_image_tokens:
        tokenizer = Tokenizer(files, options.tokenizer, _KEY)
        if image_token(tokenizer) in tokenizer.special_ids:
            raise UserError(f"--add-image-tokens would do nothing: {options.tokenizer} has them.")
        files = with_image_tokens(tokenizer)
    if options.chat_template is not None:
        files = with_chat_templates(files, {"default": options.chat_template})
    return Encoder(files, options, processor)


@contextlib.contextmanager
def _local_name(name: str) -> Iterator[str]:
    """Yield `name`, or for a URL, a temporary folder with a copy of the tokenizer's files."""
    source = locate(name, _KEY)
    if isinstance(source, Path):
        yield str(source) if is_url(name) else name
        return
    require_readable(_KEY, source)
    with tempfile.TemporaryDirectory() as copy:
        with reading(source), requesting(source):
            templates = [
                "/".join(path.split("/")[-2:])
                for path in source.fs.glob((source / hub.NAMED_TEMPLATES).path)
            ]
            for file in (*hub.TOKENIZER_FILES, *hub.PROCESSOR_FILES, *templates):
                with contextlib.suppress(FileNotFoundError):
                    content = (source / file).read_bytes()
                    Path(copy, file).parent.mkdir(exist_ok=True)
                    Path(copy, file).write_bytes(content)
        yield copy
