"""Opens a model by its path, for use in one process: one of our checkpoints, or a hub model."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import torch

from meshmoe.models.build import unsharded_model
from meshmoe.models.config import ModelConfig
from meshmoe.models.config.fields import DTYPE_NAMES
from meshmoe.models.decoder import Decoder
from meshmoe.models.targets import TargetError
from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.data.tokenizer import tokenizer_files
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.pretrained import saved
from meshmoe.trainer.pretrained.base import checkpoint_source
from meshmoe.trainer.pretrained.huggingface import HuggingFaceSource
from meshmoe.trainer.pretrained.settings import KEY, pretrained_config
from meshmoe.trainer.pretrained.source import WeightSource, load_unsharded
from meshmoe.trainer.stores import Location, absolute, is_url


@dataclass(frozen=True)
class StoredModel:
    """What it takes to load a model and to generate with it. Its weights have not been read."""

    name: str
    config: ModelConfig
    open_weights: Callable[[ModelConfig], WeightSource]  # `config` may have dropped parts
    tokenizer_files: dict[str, bytes]
    stop_tokens: list[int]
    dtype: torch.dtype  # the run's precision, or the one that a hub model's config declares
    context_length: int

    def load(
        self, device: torch.device, dtype: torch.dtype, trusted: Collection[str], how_to_trust: str
    ) -> Decoder:
        """Load the model, unsharded.

        A custom class that its config names is imported only if it is `trusted`. Otherwise the
        error ends in `how_to_trust`.
        """
        for target in (self.config._target_, self.config.moe.router._target_):
            if target is not None and target not in trusted:
                raise UserError(
                    f"{self.name} needs the class {target!r}, and importing that runs its "
                    f"code. If you trust it, name it {how_to_trust}."
                )
        weights = self.open_weights(self.config)
        try:
            model = unsharded_model(self.config, device, seed=None, dtype=dtype)
        except TargetError as error:
            raise UserError(str(error)) from None
        load_unsharded(model, weights)
        return model


def open_model(path: str | Location, base: str | None = None) -> StoredModel:
    """Open a checkpoint, a run's newest checkpoint, or a Hugging Face name or folder.

    `base` is where the base model of a LoRA checkpoint is now, if it has moved.
    """
    folder = absolute(path, "PATH") if is_url(path) else Path(str(path)).expanduser()
    is_ours = history.is_checkpoint(folder) or history.saved_steps(folder)
    if not is_ours and folder.is_dir() and not (folder / hub.CONFIG).exists():
        is_adapter = (folder / "adapter_config.json").exists()
        hint = " It is a PEFT adapter: use its run, or the merged export." if is_adapter else ""
        raise UserError(f"{folder} has no checkpoint, and no {hub.CONFIG}.{hint}")
    return _open_checkpoint(folder, base) if is_ours else _open_pretrained(folder, str(path))


def _open_checkpoint(folder: Location, base: str | None) -> StoredModel:
    checkpoint = history.newest_verified(folder)
    config, run = saved.model_config(checkpoint), checkpoint.state.config
    return StoredModel(
        name=str(checkpoint.folder),
        config=config,
        open_weights=lambda _: checkpoint_source(checkpoint, moved_to=base),
        tokenizer_files=saved.saved_tokenizer_files(checkpoint),
        stop_tokens=saved.stop_tokens(checkpoint),
        dtype=getattr(torch, DTYPE_NAMES[run["precision"]]),
        context_length=max(run["train"]["seq_length"], config.max_position_embeddings or 0),
    )


def _open_pretrained(folder: Location, name: str) -> StoredModel:
    name = str(folder) if folder.is_dir() else name
    config = pretrained_config(name)
    local = hub.model_folder(KEY, name, config.revision)
    documents = [
        hub.read_json(KEY, local / file)
        for file in (hub.CONFIG, hub.GENERATION)
        if (local / file).exists()
    ]
    files = tokenizer_files(name, KEY, config.revision)
    dtype = documents[0].get("dtype") or documents[0].get("torch_dtype")
    return StoredModel(
        name=name,
        config=config,
        open_weights=HuggingFaceSource,
        tokenizer_files=files,
        stop_tokens=saved.end_tokens(documents, files, name),
        dtype=getattr(torch, str(dtype) if dtype in DTYPE_NAMES.values() else "float32"),
        context_length=config.max_position_embeddings or 0,
    )
