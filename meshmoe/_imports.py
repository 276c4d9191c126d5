"""A script's folder comes first on the path, and often has a `models` or a `trainer` of its own."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

_HOME = Path(__file__).resolve().parents[1]
_OURS = "models", "trainer", "launch"


def import_ours(module: str) -> ModuleType:
    for name in _OURS:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file is not None and Path(file).resolve().parent != _HOME / name:
            raise ImportError(f"meshmoe has a package `{name}` of its own, so rename {file}.")
    sys.path.sort(key=_shadows)
    return importlib.import_module(module)


def _shadows(entry: str) -> bool:
    folder, files = Path(entry).resolve(), ("{}/__init__.py", "{}.py")
    found = ((folder / file.format(name)).exists() for name in _OURS for file in files)
    return folder != _HOME and any(found)
