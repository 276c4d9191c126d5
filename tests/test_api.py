"""The Python API as a user meets it: its names, its logging, and the user's modules and classes."""

import logging
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

import meshmoe
from meshmoe.models.targets import pickle_main_classes, restore_main_classes
from meshmoe.trainer.errors import UserError
from tests.helpers import (
    CPU,
    SMALL,
    column,
    read_metrics,
    shell,
    small_config,
    small_job,
    small_run,
)

EP2 = "parallel=ep2_fsdp"
ROUTER = """
import meshmoe, torch
SCALE = 3
class Mine(meshmoe.Router):
    def logits(self, x):
        return torch.tanh(SCALE * super().logits(x))
"""


def test_the_api_builds_and_runs_a_config():
    config = meshmoe.compose(*SMALL, "run_dir=run")
    assert isinstance(config, meshmoe.RunConfig) and meshmoe.verify(config)
    assert meshmoe.train(config) == column(read_metrics("run"), "loss")[-1]
    assert meshmoe.load_model("run", CPU).logits(torch.tensor([[1, 2, 3]])).shape == (1, 3, 256)


def test_dir_lists_the_api_and_every_name_resolves():
    assert dir(meshmoe) == sorted(meshmoe.__all__) and "shards" in dir(meshmoe)
    for name in dir(meshmoe):
        assert getattr(meshmoe, name).__name__.removeprefix("meshmoe.") == name


def test_importing_meshmoe_loads_no_heavy_library():
    script = "import sys, meshmoe; dir(meshmoe); print(*sys.modules)"
    loaded = set(shell(sys.executable, "-c", script).stdout.split())
    assert "meshmoe" in loaded and not loaded & {"torch", "numpy", "hydra", "pydantic", "rich"}


@pytest.mark.slow
def test_the_api_beside_a_users_modules_named_like_our_folders():
    for name in ("models", "trainer", "launch", "conf"):
        Path(f"{name}.py").write_text("MINE = True")
    script = "import models, trainer, meshmoe; meshmoe.compose(); import launch, conf\n"
    script += "assert models.MINE and trainer.MINE and launch.MINE and conf.MINE"
    result = shell(sys.executable, "-c", script)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_targets_in_packages_named_like_our_folders_reach_the_ranks():
    Path("models").mkdir()  # a namespace package: it has no __init__.py
    Path("models/router.py").write_text(ROUTER)
    Path("trainer.py").write_text("import meshmoe\nclass Mine(meshmoe.Decoder): ...")
    targets = "model.moe.router._target_=models.router.Mine", "model._target_=trainer.Mine"
    result = shell(Path(sys.executable).with_name("meshmoe"), "train", *SMALL, EP2, *targets)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_package_that_shadows_the_users_is_named():
    Path("json").mkdir()
    Path("json/router.py").write_text(ROUTER)
    with pytest.raises(UserError, match=r"no module json\.router .* `json` was imported from /"):
        small_job("model.moe.router._target_=json.router.Mine")


@pytest.mark.slow
def test_a_class_from_stdin_learns_on_two_ranks_what_it_learns_from_a_file():
    """As in a notebook, there is no file from which the ranks could import it."""
    settings = [*SMALL, EP2, "run_dir=run", "model.moe.router._target_=__main__.Mine"]
    script = f"{ROUTER}\nmeshmoe.train(meshmoe.compose(*{settings}))"
    result = shell(sys.executable, "-", input=script)
    assert (result.returncode, result.stderr) == (0, "")
    Path("from_a_file.py").write_text(ROUTER)
    expected = column(small_run("model.moe.router._target_=from_a_file.Mine"), "loss")
    assert column(read_metrics("run"), "loss") == pytest.approx(expected, abs=1e-5)


def new_main(monkeypatch, code):
    main = ModuleType("__main__")
    exec(code, vars(main))
    monkeypatch.setitem(sys.modules, "__main__", main)
    return main


def test_a_sent_class_brings_its_globals_to_where_torch_compile_looks_for_them(monkeypatch):
    new_main(monkeypatch, f"{ROUTER}\nUNUSED = 1")
    pickled = pickle_main_classes(small_config("model.moe.router._target_=__main__.Mine").model)
    on_a_rank = new_main(monkeypatch, "")
    restore_main_classes(pickled)
    assert on_a_rank.SCALE == 3 and on_a_rank.torch is torch and not hasattr(on_a_rank, "UNUSED")


def test_a_class_that_cannot_be_pickled_is_refused_before_ranks_start(monkeypatch):
    new_main(monkeypatch, f"{ROUTER}\nimport threading\nMine.lock = threading.Lock()")
    with pytest.raises(UserError, match=r"__main__\.Mine cannot be sent.*lock.*Move the class"):
        small_run(EP2, "run_dir=run model.moe.router._target_=__main__.Mine")
    assert not Path("run").exists()


SCRIPT = f"""{ROUTER}
import logging, sys, threading
Mine.lock = threading.Lock()  # so the ranks have to find the class in this file
logging.basicConfig(stream=sys.stdout, format="%(levelname)s|%(message)r")
if __name__ == "__main__":
    meshmoe.train(meshmoe.compose(*sys.argv[1:]))
"""


@pytest.mark.slow
def test_a_scripts_basic_config_gets_each_record_of_the_ranks_once():
    Path("script.py").write_text(SCRIPT)
    settings = *SMALL, EP2, "model.moe.router._target_=__main__.Mine"
    result = shell(sys.executable, "script.py", *settings)
    assert (result.returncode, result.stderr) == (0, "")
    assert all(line.startswith("INFO|") for line in result.stdout.splitlines())
    for text in ("meshmoe: 2 ranks", "step 2/3", "saved ", "done "):
        assert result.stdout.count(f"|'{text}") + result.stdout.count(f'|"{text}') == 1


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["parallel=fsdp", EP2])
def test_the_level_warning_leaves_only_warnings_and_a_complete_train_log(layout, capfd, caplog):
    overflowing = "precision=fp16 model.moe.z_loss_weight=1e3"
    with caplog.at_level(logging.WARNING, logger="meshmoe"):
        small_run(layout, "run_dir=run", overflowing)
    printed = capfd.readouterr()
    assert printed.err == "" and printed.out.count("warning: step 1 skipped its update") == 1
    assert all(line.startswith("warning: ") for line in printed.out.splitlines())
    log = Path("run/train.log").read_text()
    assert all(text in log for text in ("step 3/3", "saved ", "warning: step 1 skipped"))
    assert not logging.getLogger("meshmoe.trainer").handlers


def test_a_handler_on_the_meshmoe_logger_replaces_the_console():
    script = """
import logging, meshmoe
logger = logging.getLogger("meshmoe.trainer.run")
logger.info("shown")
logger.warning("careful")
logging.getLogger("meshmoe").addHandler(logging.FileHandler("mine.log"))
logger.info("filed")
"""
    result = shell(sys.executable, "-c", script)
    assert (result.stdout, result.stderr) == ("shown\n", "warning: careful\n")
    assert Path("mine.log").read_text() == "filed\n"


@pytest.mark.slow
def test_ranks_print_to_a_replaced_stdout_as_in_a_notebook(capsys):
    small_run(EP2)
    assert capsys.readouterr().out.count("step 3/3") == 1
