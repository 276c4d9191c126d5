"""What is pretended, and how a process comes to see it. Imports no torch."""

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
        """In which every Python process sees this machine."""
        path = [str(HERE / "site"), str(ROOT), os.environ.get("PYTHONPATH")]
        return os.environ | {
            VARIABLE: json.dumps(asdict(self)),
            f"{VARIABLE}_SHIM": str(shim_path()),
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "TORCHDYNAMO_DISABLE": "1",  # inductor would write code for a real GPU
            "HF_HOME": os.environ.get("HF_HOME", str(_cache().parent / "huggingface")),
            "XDG_CACHE_HOME": str(_cache()),  # what a run remembers is not about a real GPU
        }


@functools.cache
def machine():
    return Machine(**json.loads(os.environ[VARIABLE]))


def _cache():
    if VARIABLE in os.environ:
        return Path(os.environ["XDG_CACHE_HOME"])
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshmoe-pretend"


def shim_path():
    """Compiles shim.cpp, once for each installation of torch."""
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
    """Load it before torch, which looks for CUDA's hooks only once."""
    library = ctypes.CDLL(os.environ[f"{VARIABLE}_SHIM"])
    library.set_device_count(machine().gpus)
    return library
