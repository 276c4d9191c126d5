"""Digests that tell whether what is stored came from these options and these inputs."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from meshmoe.trainer.data.prepare.encode import BAD, IMAGES, Encoder
from meshmoe.trainer.data.prepare.hub_dataset import DatasetRecord
from meshmoe.trainer.data.prepare.inputs import InputFile
from meshmoe.trainer.data.prepare.options import IMAGE_SIZES
from meshmoe.trainer.data.prepare.parts import Part, plan_parts


def _digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def _name(file: InputFile) -> Path | str:
    return file.path.resolve() if isinstance(file.path, Path) else str(file.path)


class Recipe:
    """All that determines a corpus: its inputs, their parts, and how they are tokenised."""

    def __init__(
        self, files: Sequence[InputFile], encoder: Encoder, dataset: DatasetRecord | None = None
    ) -> None:
        options, tokenizer_files = encoder.options, sorted(encoder.tokenizer.files.items())
        self.files, self.encoder, self.dataset = files, encoder, dataset
        self.parts = plan_parts(files, options)
        # The limits are left out, so that adding --skip-bad after an error keeps earlier shards.
        settings = asdict(replace(options, skip_bad=False, max_document_size=0))
        del settings["template_file"]
        for key in ("image_field", *IMAGE_SIZES, "part_size"):  # earlier versions lack them
            if settings[key] is None:
                del settings[key]
        self._names = {file.path: _name(file) for file in files}
        names: list[object] = list(self._names.values())
        if dataset is not None:
            names += dataset.config, dataset.split
        self.command = _digest(settings, tokenizer_files, names)
        # The same by flag, so that a refusal can name what differs.
        self.flags = {f"--{key.replace('_', '-')}": _digest(settings[key]) for key in settings}
        self.flags["--tokenizer"] = _digest(options.tokenizer, tokenizer_files)
        self.flags["the inputs"] = _digest(names)

        self._limits = options.skip_bad, options.max_document_size
        self._processor_files = sorted(encoder.processor_files.items())
        self.inputs = self.command
        for file in files:
            self.inputs = _digest(self.inputs, (file.size, file.version))
        self._up_to = [self._accumulate(part) for part in self.parts]

    def _accumulate(self, part: Part) -> list[str]:
        """Return, for each of a part's inputs, a digest of the command and the inputs up to it."""
        stamps = ((self._names[file.path], file.version, *portion) for file, portion in part.inputs)
        initial = _digest(self.command, part.index)
        return list(itertools.accumulate(stamps, _digest, initial=initial))[1:]

    def corpus_digest(self, counts: Mapping[str, int]) -> str:
        """Return the manifest's `recipe`, for a corpus with these counts."""
        return self._with_used_settings(self.inputs, counts)

    def part_digest(self, part: Part, position: int, counts: Mapping[str, int]) -> str:
        """Return the digest for output made from a part's inputs up to the one at `position`."""
        digests = self._up_to[part.index]
        return self._with_used_settings(digests[min(position, len(digests) - 1)], counts)

    def _with_used_settings(self, digest: str, counts: Mapping[str, int]) -> str:
        """Add the limits if a row was skipped, and the image processor if it was used."""
        processor = self._processor_files if counts.get(IMAGES) else []
        return _digest(digest, counts.get(BAD) and self._limits, *processor)
