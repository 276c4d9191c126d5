"""Tasks for a worker. They are apart from the tests, which a worker would be slow to import."""

import inspect
import time

import meshmoe
from meshmoe.models.targets import locate


def hang(device):
    time.sleep(1000)


def imported_files(device):
    """Return the files from which the worker imports meshmoe and a user's router."""
    router = locate("model.moe.router", "mine.MyRouter", meshmoe.Router)
    return meshmoe.__file__, inspect.getfile(router)
