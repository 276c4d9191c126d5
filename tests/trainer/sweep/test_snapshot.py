"""The copy of the code that a SLURM job runs, from a checkout and from an installed package."""

import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest

from meshmoe.launch.slurm import snapshot
from tests.helpers import ROOT, SMALL, shell

# A project whose packages have the names of meshmoe's top-level folders. `launch` is a namespace
# package, and `trainer.late` is first imported in the forward pass.
USER_FILES = {
    "models/__init__.py": "",
    "models/router.py": """
import conf.text, launch.text, meshmoe, trainer

class Mine(meshmoe.Router):
    def logits(self, x):
        from trainer import late
        print(conf.text.TEXT, launch.text.TEXT, late.TEXT, flush=True)
        return super().logits(x)
""",
    "conf/__init__.py": "",
    "conf/text.py": "TEXT = 'the'",
    "conf/router/mine.yaml": "_target_: models.router.Mine",
    "launch/text.py": "TEXT = 'submitted'",
    "trainer/__init__.py": "",
    "trainer/late.py": "TEXT = 'router'",
}
USER_ARGUMENTS = "--config-dir", "conf", "router=mine"

# Does what a submission does before it calls sbatch, and prints the snapshot's folder.
TAKE_SNAPSHOT = """
import sys
from pathlib import Path

import meshmoe
from meshmoe.trainer.config.slurm import SlurmConfig
from meshmoe.trainer.sweep.jobs import Trial
from meshmoe.trainer.sweep.slurm import SlurmRunner

runner = SlurmRunner(Path("run").absolute())
runner.validate(Trial("run"), meshmoe.compose(*sys.argv[1:]), SlurmConfig(dry_run=True))
runner._snapshot.write()
print(runner._snapshot.folder)
"""


def install_beside_user_code(monkeypatch):
    """Install meshmoe as its wheel does, without symlinks, and enter the user's project."""
    for name in ("meshmoe", "hydra_plugins"):
        shutil.copytree(ROOT / name, Path("site-packages", name))
    # Unlike a wheel, an editable install puts the checkout's top-level folders on the path.
    hide_checkout = f"import sys; sys.path[:] = [p for p in sys.path if p != {str(ROOT)!r}]"
    Path("site-packages/sitecustomize.py").write_text(hide_checkout)
    monkeypatch.setenv("PYTHONPATH", str(Path("site-packages").absolute()))
    for name, text in USER_FILES.items():
        file = Path("project", name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    monkeypatch.chdir("project")


def edit_user_code():
    """Break the user's files and the installed package, so that only a snapshot still works."""
    for name in (*USER_FILES, "../site-packages/meshmoe/__init__.py"):
        Path(name).write_text("raise SystemExit('a later edit')")


def test_a_checkout_and_an_installed_package_give_the_same_snapshot(monkeypatch):
    from_checkout = snapshot.Snapshot(Path("slurm"))
    from_checkout.write()
    folder = from_checkout.folder
    assert [path.name for path in folder.iterdir()] == ["meshmoe"]
    for name in ("conf/model/tiny.yaml", "launch/slurm/step.py", "trainer/report/page.html"):
        assert (folder / "meshmoe" / name).read_bytes() == (ROOT / name).read_bytes()
    assert not any(path.is_symlink() or path.suffix == ".pyc" for path in folder.rglob("*"))

    shutil.copytree(ROOT / "meshmoe", "site-packages/meshmoe")
    Path("site-packages/another_package.py").touch()
    monkeypatch.setattr(snapshot, "IMPORT_ROOT", Path("site-packages").absolute())
    assert snapshot.Snapshot(Path("slurm")).folder == folder


def test_a_module_that_is_registered_under_its_path_is_left_out(monkeypatch):
    module = ModuleType("/elsewhere/scoring")
    module.__file__ = "/elsewhere/scoring.py"
    monkeypatch.setitem(sys.modules, module.__name__, module)
    taken = snapshot.Snapshot(Path("slurm"))
    before = taken.folder
    taken.add_user_modules()
    assert taken.folder == before


@pytest.mark.slow
def test_a_job_imports_the_users_packages_from_the_snapshot(monkeypatch):
    install_beside_user_code(monkeypatch)
    taken = shell(sys.executable, "-P", "-c", TAKE_SNAPSHOT, *SMALL, *USER_ARGUMENTS, "run_dir=run")
    assert taken.returncode == 0, taken.stderr
    edit_user_code()

    folder = taken.stdout.splitlines()[-1]
    monkeypatch.setenv("PYTHONPATH", folder, prepend=":")  # as the batch script does
    target = "model.moe.router._target_=models.router.Mine"
    job = shell(sys.executable, "-P", "-m", "meshmoe", "train", *SMALL, target)
    assert job.returncode == 0, job.stderr
    assert "the submitted router" in job.stdout
