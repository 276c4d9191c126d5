"""Reference runs that the checkpoint tests share."""

import contextlib

import pytest

from tests.trainer.checkpoint.helpers import run


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    """Given overrides, returns the folder and metrics of a finished run. Treat it as read-only."""
    runs = {}

    def get(overrides=""):
        if overrides not in runs:
            folder = tmp_path_factory.mktemp("uninterrupted")
            with contextlib.chdir(folder):
                runs[overrides] = folder / "run", run(folder / "run", overrides)
        return runs[overrides]

    return get
