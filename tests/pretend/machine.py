"""Describes the pretended machine, and the environment in which a process sees it.

This imports no torch, because the C++ shim must be loaded first.
"""

import ctypes
import functools
import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
VARIABLE = "MESHMOE_PRETEND"


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int
    shared_memory: int  # that a block may opt in to


CARDS = {
    "sm80": Card("NVIDIA A100-SXM4-80GB", (8, 0), int(79.15 * 2**30), 163 * 1024),
    "sm90": Card("NVIDIA H100 80GB HBM3", (9, 0), int(79.11 * 2**30), 227 * 1024),
}


@dataclass
class Machine:
    gpus: int = 1
    arch: str = "sm90"
    multiprocessors: int = 2  # a persistent grid has a program for each, and those are interpreted
    backing: str = "cpu"  # or "meta": shapes without values
    any_sync: bool = False  # fail on no host synchronisation
    list_syncs: bool = False

    @property
    def card(self):
        return CARDS[self.arch]

    def environment(self):
        """Return the environment in which every Python process sees this machine."""
        path = [str(HERE / "site"), str(ROOT), os.environ.get("PYTHONPATH")]
        return os.environ | {
            VARIABLE: json.dumps(asdict(self)),
            f"{VARIABLE}_SHIM": str(shim_path()),
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "TORCHDYNAMO_DISABLE": "1",  # inductor would write code for a real GPU
            "HF_HOME": os.environ.get("HF_HOME", str(_cache().parent / "huggingface")),
            "XDG_CACHE_HOME": str(_cache()),  # keep these kernel trials out of the real cache
        }


@functools.cache
def machine():
    """Return the machine that this process pretends to run on."""
    return Machine(**json.loads(os.environ[VARIABLE]))


def _cache():
    if VARIABLE in os.environ:
        return Path(os.environ["XDG_CACHE_HOME"])
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshmoe-pretend"


def shim_path():
    """Compile shim.cpp, once for each installation of torch, and return the library's path."""
    torch = Path(importlib.util.find_spec("torch").origin).resolve().parent
    source = HERE / "shim.cpp"
    key = source.read_bytes() + bytes(torch) + (torch / "version.py").read_bytes()
    library = _cache() / f"shim-{hashlib.sha256(key).hexdigest()[:16]}.so"
    if library.exists():
        return library
    if (torch / "lib/libtorch_cuda.so").exists():
        sys.exit("error: pretended GPUs need a CPU build of torch, and this one has CUDA.")
    if sys.platform != "linux" or not shutil.which("g++"):
        sys.exit("error: pretended GPUs need Linux and g++.")
    library.parent.mkdir(parents=True, exist_ok=True)
    partial = library.with_suffix(f".{os.getpid()}")
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", f"-L{torch}/lib"]
    links = ["-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
    subprocess.run(["g++", source, *flags, *links, "-o", partial], check=True)
    return partial.replace(library)


@functools.cache
def shim():
    """Load the shim. This must precede importing torch, which looks for CUDA's hooks only once."""
    library = ctypes.CDLL(os.environ[f"{VARIABLE}_SHIM"])
    library.set_device_count(machine().gpus)
    return library
