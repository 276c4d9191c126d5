"""A copy of the code for a job to run, so that edits do not reach it while it is queued.

The copy holds the `meshmoe` package and the user's modules that the config imports. The batch
script puts it first on `PYTHONPATH`.
"""

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# The folder that holds `meshmoe/`: a checkout, or site-packages. The path is not resolved, because
# in a checkout that would follow the symlink `meshmoe/launch` out of the package.
IMPORT_ROOT = Path(__file__).absolute().parents[3]


class Snapshot:
    """The code as it is now, held in memory until `write` puts it in a folder under `parent`."""

    def __init__(self, parent: Path) -> None:
        self._parent = parent
        self._files: dict[str, bytes] = {}  # by path within the snapshot
        for file in _package_files(IMPORT_ROOT / "meshmoe"):
            self._add(file, IMPORT_ROOT)

    @property
    def folder(self) -> Path:
        """The snapshot's folder. It is named by content, so identical code is stored once."""
        digest = hashlib.sha256(repr(self._files).encode()).hexdigest()
        return self._parent / f"code-{digest[:12]}"

    def add_user_modules(self) -> None:
        """Add the modules and packages that have been imported from the working directory."""
        cwd = Path.cwd()
        for name, module in sorted(sys.modules.items()):
            # Not getattr(module, "__file__"), which would make a lazy module load.
            origin = getattr(module, "__dict__", {}).get("__file__")
            # A library may register a file under its path, as lm-eval does with a task's code.
            if not origin or "/" in name:
                continue
            file, stem = Path(origin).absolute(), name.replace(".", "/")
            if file == cwd / f"{stem}.py":
                self._add(file, cwd)
            elif file == cwd / stem / "__init__.py":
                # The copy will hide the original package, so it needs the modules that are
                # imported later too, such as inside a `forward`.
                for member in _package_files(file.parent):
                    if member.suffix == ".py":
                        self._add(member, cwd)

    def write(self) -> None:
        """Write the folder unless it exists. It appears complete or not at all."""
        folder = self.folder
        if folder.exists():
            return
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".code-", dir=folder.parent) as temporary:
            staging = Path(temporary, "code")
            for name, content in self._files.items():
                file = staging / name
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
            shutil.move(staging, folder)

    def _add(self, file: Path, root: Path) -> None:
        name = str(file.relative_to(root))
        if name not in self._files:
            self._files[name] = file.read_bytes()


def _package_files(package: Path) -> Iterator[Path]:
    """Yield a package's files in a stable order, without hidden files and bytecode."""
    # In a checkout meshmoe's subpackages are symlinks, which `Path.rglob` would not enter.
    for folder, subfolders, names in os.walk(package, followlinks=True):
        subfolders[:] = sorted(n for n in subfolders if n[0] != "." and n != "__pycache__")
        for name in sorted(names):
            file = Path(folder, name)
            if name[0] != "." and file.is_file():
                yield file
