"""Helpers to run a six-step job, and to read and tamper with its checkpoints."""

import hashlib
import json
import shutil
from pathlib import Path

import torch
from safetensors import safe_open

from benchmarks.soak import deterministic_metrics
from tests.helpers import small_run

# A bias, jitter and evaluation, so that every part of a run's state matters.
SIX = (
    "train.steps=6 checkpoint.every=3 checkpoint.keep=null router=sigmoid_bias "
    "model.moe.router.jitter=0.05 eval.every=2 eval.batches=1"
)


def run(folder, *overrides):
    return deterministic_metrics(small_run(SIX, f"run_dir={folder}", *overrides))


def step_folder(run_dir, step):
    return Path(run_dir, "checkpoints", f"step-{step:06d}")


def saved(run_dir):
    return sorted(path.name for path in Path(run_dir, "checkpoints").iterdir())


def killed_before_the_last_save(source, folder):
    shutil.copytree(source, folder)
    shutil.rmtree(step_folder(folder, 6))
    return folder


def tensors(folder):
    """Return the global tensors, read as docs/checkpoint-format.md says, with none of our code."""
    merged = {}
    for name, record in json.loads(Path(folder, "tensors.json").read_text()).items():
        merged[name] = torch.full(record["shape"], torch.nan)
        for chunk in record["chunks"]:
            spans = zip(chunk["offsets"], chunk["sizes"], strict=True)
            with safe_open(Path(folder, chunk["file"]), "pt") as file:
                merged[name][tuple(slice(at, at + size) for at, size in spans)] = file.get_tensor(
                    name
                )
    return merged


def assert_same_tensors(one, other):
    torch.testing.assert_close(tensors(one), tensors(other), rtol=0, atol=0)


def state(folder):
    return json.loads(Path(folder, "state.json").read_text())


def rewrite(folder, name, content):
    """Change a file, and update its entry in the manifest to match."""
    Path(folder, name).write_bytes(content)
    manifest = json.loads(Path(folder, "manifest.json").read_text())
    manifest["files"][name] = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    Path(folder, "manifest.json").write_text(json.dumps(manifest))


def flip_a_bit(path, at=0.9):
    data = bytearray(path.read_bytes())
    data[int(at * len(data))] ^= 4
    path.write_bytes(data)
