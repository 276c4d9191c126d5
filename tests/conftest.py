import gc
import os
import sys
from unittest import mock

import pytest
import torch

from meshmoe.launch.cpu import share_cores, usable_cores
from meshmoe.launch.rank import Rank
from meshmoe.trainer.engine.ranks import _PRELOAD
from tests.ranks import Ranks

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo")
os.environ.update(NCCL_SOCKET_IFNAME="lo")
for name in [name for name in os.environ if name.startswith("SLURM_")]:
    del os.environ[name]  # or, run inside a job, the tests would be its tasks
torch.set_num_threads(1)  # the models are tiny, and threads that wait for a busy core spin
_PRELOAD.append("tests.preloaded")
if "PYTEST_XDIST_WORKER" in os.environ:  # its ranks share the cores with another worker's
    os.environ["OMP_NUM_THREADS"] = "1"
    share_cores(Rank(local_size=usable_cores() + 1))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all that torch and transformers hold


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def ranks():
    pools = Ranks()
    yield pools
    pools.close()


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def restore_process_state(tmp_path):
    """Undo a command's changes to the environment and the imports, which later tests would see."""
    modules = set(sys.modules)
    with mock.patch.dict(os.environ), mock.patch.object(sys, "path", list(sys.path)):
        yield
    for name in set(sys.modules) - modules:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if str(file).startswith(f"{tmp_path}/"):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def same_random_numbers():
    torch.default_generator.manual_seed(0)  # or a test's draws would depend on those before it


@pytest.fixture(autouse=True)
def console_output(monkeypatch):
    """Print log records as the commands do, although pytest has put handlers on the root logger."""
    monkeypatch.setattr("meshmoe._logging._application_has_handlers", lambda: False)
