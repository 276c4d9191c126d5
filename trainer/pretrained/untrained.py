"""The tensors of a pretrained model that a run does not train, and that its export carries over.

They are a multimodal model's encoders, unless `model.vision` loads one, and MTP layers beyond
`model.mtp.num_layers`. They can be tens of gigabytes and never change, so a checkpoint does not
hold them. It records where they are, with a fingerprint, and an export reads them from there.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import torch

from meshmoe.models.families.registry import family_of
from meshmoe.trainer import hub
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.pretrained.tensor_files import TensorFiles
from meshmoe.trainer.stores import Location, absolute, is_folder

RECORD = "untrained"  # the key in source.json
_KEY = "the pretrained model"
_ENCODERS = re.compile(r"model\.(visual|(vision|audio)_tower|embed_(vision|audio))\.")
_NAMED_MTP = re.compile(r"mtp\.|model\.mtp_")
_SAMPLED_TENSORS, _SAMPLED_SIZE = 16, 32


def is_mtp_tensor(name: str, config: Mapping[str, Any]) -> bool:
    """Return whether a stored tensor belongs to an MTP layer of the model with this config."""
    if _NAMED_MTP.match(name):
        return True
    text = family_of(config).text_config(config)
    first, count = text["num_hidden_layers"], text.get("num_nextn_predict_layers") or 0
    layer = re.match(r"model\.layers\.(\d+)\.", name)  # numbered on from the decoder's last
    return layer is not None and first <= int(layer[1]) < first + count


def is_encoder_tensor(name: str, config: Mapping[str, Any]) -> bool:
    """Return whether a stored tensor belongs to a multimodal model's vision or audio encoder."""
    return family_of(config).is_wrapped(config) and _ENCODERS.match(name) is not None


def describe(path: str, files: TensorFiles, names: list[str]) -> dict[str, Any]:
    """Return the record of these untrained tensors for source.json."""
    location = str(absolute(path)) if is_folder(path) else path
    return {"path": location, "tensors": names, "fingerprint": _fingerprint(files, names)}


def _fingerprint(files: TensorFiles, names: list[str]) -> str:
    """Hash every shape, and a corner of a few tensors: reading them all would delay every rank."""
    digest = hashlib.sha256(repr([files.tensors[name].shape for name in names]).encode())
    for name in names[:: -(-len(names) // _SAMPLED_TENSORS)]:
        corner = [slice(0, min(size, _SAMPLED_SIZE)) for size in files.tensors[name].shape]
        digest.update(files.read(name, corner).to(torch.float64).contiguous().numpy().tobytes())
    return digest.hexdigest()


def open_untrained(source: Mapping[str, Any], moved_to: str | None) -> tuple[TensorFiles, Location]:
    """Open the files that hold a checkpoint's untrained tensors, and return them and their folder.

    `source` is its source.json. `moved_to` is the model's name or folder, if that has changed.
    """
    record = source[RECORD]
    path, names = moved_to or record["path"], record["tensors"]
    revision = None if moved_to else source["revision"]
    try:
        files = TensorFiles(hub.weight_files(_KEY, path, revision), source["config"])
        is_complete = all(name in files.tensors for name in names)
        if not is_complete or _fingerprint(files, names) != record["fingerprint"]:
            raise UserError(f"{path} no longer has the same ones.")
    except UserError as error:
        raise UserError(
            f"The export needs {len(names):,} tensors that were not trained, such as {names[0]}, "
            f"from the pretrained model.\n{str(error).removeprefix(f'{_KEY}: ')}\n"
            "Say where it is with --source, or leave them out with --trained-only."
        ) from None
    return files, hub.model_folder(_KEY, path, revision)
