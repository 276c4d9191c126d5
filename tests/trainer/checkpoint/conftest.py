import contextlib

import pytest

from tests.trainer.checkpoint.helpers import run


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """`unbroken(overrides)` is the folder and the rows of a whole run. Do not change the folder."""
    runs = {}

    def get(overrides=""):
        if overrides not in runs:
            folder = tmp_path_factory.mktemp("unbroken")
            with contextlib.chdir(folder):
                runs[overrides] = folder / "run", run(folder / "run", overrides)
        return runs[overrides]

    return get
