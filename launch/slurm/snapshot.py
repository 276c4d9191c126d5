"""A copy of the code, so that later edits do not reach a job that is queued or requeued."""

import hashlib
import shutil
import sys
import tempfile
from pathlib import Path

HOME = Path(__file__).absolute().parents[3]


class Snapshot:
    """Read at once, and named by its content, so that submissions of the same code share one."""

    def __init__(self, parent: Path) -> None:
        # In a checkout the subpackages are symlinks, which `rglob` does not enter.
        tops = list((HOME / "meshmoe").glob("[!.]*"))
        found = [*tops, *(file for top in tops if top.is_dir() for file in top.rglob("[!.]*"))]
        kept = sorted(f for f in found if f.is_file() and "__pycache__" not in f.parts)
        self._files = {str(file.relative_to(HOME)): file.read_bytes() for file in kept}
        self._parent = parent

    @property
    def folder(self) -> Path:
        return self._parent / f"code-{hashlib.sha256(repr(self._files).encode()).hexdigest()[:12]}"

    def add_users_modules(self) -> None:
        """Those that have been imported from the working folder."""
        for name, module in sorted(sys.modules.items()):
            file, place = getattr(module, "__dict__", {}).get("__file__"), name.replace(".", "/")
            for own in (f"{place}.py", f"{place}/__init__.py"):
                if file and Path(file).absolute() == Path.cwd() / own:
                    self._files.setdefault(own, Path(file).read_bytes())

    def write(self) -> None:
        if self.folder.exists():
            return
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".code-", dir=self.folder.parent) as aside:
            for name, content in self._files.items():
                (file := Path(aside, "code", name)).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
            shutil.move(Path(aside, "code"), self.folder)
