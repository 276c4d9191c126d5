"""The examples, the protocols that they meet, and the Python API."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

import meshmoe
from meshmoe.launch.slurm.snapshot import Snapshot
from meshmoe.trainer.errors import UserError
from tests.helpers import CPU, ROOT, SMALL, column, read_metrics, shell, small_job, small_run
from tests.trainer.checkpoint.helpers import (
    killed_before_the_last_save,
    run,
    state,
    step_folder,
    tensors,
)
from tests.trainer.parallel.test_layouts import ACCUMULATE, EP, check
from tests.trainer.pretrained.helpers import save, trained

ROUTER = "model.moe.router._target_=examples.cosine_router.CosineRouter"
MODEL = "model._target_=examples.parallel_model.ParallelModel"


def test_both_examples_verify_from_the_working_folder():
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)
    command = Path(sys.executable).with_name("meshmoe"), "verify", "--config-dir", "conf"
    result = shell(*command, *SMALL, "router=cosine", "model=side_by_side", "parallel=tp2_ep2_fsdp")
    assert result.returncode == 0 and "router/confidence" in result.stdout, result.stderr


@pytest.mark.parametrize(
    "overrides",
    [
        f"{ROUTER} {EP}=2 {ACCUMULATE} recompute_plan=full parallel.ulysses_parallel_size=2",
        f"{MODEL} {ROUTER} parallel=pp2_tp2_fsdp parallel.sequence_parallel=false optimizer=muon",
    ],
)
def test_a_users_classes_learn_what_one_process_learns(ranks, overrides):
    check(ranks, 4, overrides)


def test_a_routers_parameter_state_loss_and_metric_are_trained_saved_and_logged():
    settings = ROUTER, MODEL, "model.moe.router.sharpness=3 model.gain=0.25"
    rows = run("whole", *settings)
    assert run(killed_before_the_last_save("whole", "resumed"), *settings) == rows
    saved = tensors(step_folder("resumed", 6))
    assert 0 < abs(saved["model/layers.0.moe.router.sharpness"].item() - 3) < 0.05
    assert saved["model/layers.0.gain"].mean().item() == pytest.approx(0.25, abs=0.05)
    load = saved["model/layers.1.moe.router.load"]
    assert load.std() > 0.01 and load.mean().item() == pytest.approx(1)
    logged = read_metrics("whole")[0]
    assert 1 / 12 < logged["router/confidence"] < 1 and 0 < logged["router/loss"] < 0.025
    heavier = small_run(*settings, "model.moe.router.entropy_weight=5")
    assert heavier[0]["grad_norm"] != small_run(*settings)[0]["grad_norm"]
    config = state(step_folder("whole", 6))["config"]["model"]
    trust = config["_target_"], config["moe"]["router"]["_target_"]
    assert torch.equal(meshmoe.load_model("whole", trust=trust).layers["1"].moe.router.load, load)


def test_a_users_router_takes_a_pretrained_models_weights_and_what_is_new_is_said():
    trained("run", f"model.path={save('mixtral')}", ROUTER)
    assert "start anew: layers.{0-1}.moe.router.sharpness" in Path("run/train.log").read_text()


FAULTY = """
import torch, meshmoe
class Scalar(meshmoe.Router):
    def __init__(self, *args):
        super().__init__(*args)
        self.gain = torch.nn.Parameter(torch.tensor(1.0))
class Stateless(meshmoe.Router):
    def update(self, counts, metrics): ...
class Loose(meshmoe.Router):
    def __init__(self, *args):
        super().__init__(*args)
        self.table = torch.ones(3)
class Idle(meshmoe.Router):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.own = torch.nn.Linear(config.hidden_size, config.moe.num_experts)
    def logits(self, x):
        return self.own(x)
class Replaced(Idle):
    def __init__(self, *args):
        super().__init__(*args)
        del self.weight
        self.register_buffer("steps", torch.zeros(1))
    def update(self, counts, metrics):
        self.steps += 1
class NoExperts(meshmoe.Decoder):
    def make_layer(self, layer):
        return torch.nn.Linear(2, 2)
"""


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model._target_=absent.Model", "no module absent is installed, or in"),
        ("model._target_=models.mine.Model", "a package `models` of its own"),
        ("model._target_=torch.nn.Linear", "no subclass of meshmoe.Decoder"),
        (f"{ROUTER} model.moe.router.sharpnes=3", "sharpness, entropy_weight.*argument 'sharpnes'"),
        ("model.moe.router.sharpness=3", "Unknown key 'model.moe.router.sharpness'"),
        (
            "model.moe.router._target_=faulty.Scalar",
            r"gain has no dimension. Give it the shape \[1\]",
        ),
        ("model.moe.router._target_=faulty.Stateless", "`update` has no buffer to change"),
        ("model.moe.router._target_=faulty.Loose", "router.table is a plain tensor"),
        ("model._target_=faulty.NoExperts", r"the layers with a router are \[\]"),
    ],
)
def test_a_class_that_cannot_serve_is_refused(overrides, message):
    Path("faulty.py").write_text(FAULTY)
    with pytest.raises(UserError, match=message):
        small_job(overrides)


def test_an_unused_weight_is_named_and_can_be_removed():
    Path("unused.py").write_text(FAULTY)
    config = meshmoe.compose(*SMALL, "model.moe.router._target_=unused.Idle")
    with pytest.raises(UserError, match=r"router\.weight got no gradient.*`del self\.weight`"):
        meshmoe.verify(config)
    assert meshmoe.verify(meshmoe.compose(*SMALL, "model.moe.router._target_=unused.Replaced"))


def test_a_submission_keeps_a_copy_of_the_users_modules():
    Path("queued.py").write_text("import meshmoe\nclass Mine(meshmoe.Router): ...\n")
    small_job("model.moe.router._target_=queued.Mine")
    snapshot = Snapshot(Path("slurm"))
    snapshot.add_users_modules()
    snapshot.write()
    assert [file.name for file in snapshot.folder.glob("*.py")] == ["queued.py"]


def test_the_python_api_beside_a_users_modules_of_our_names():
    for name in ("models", "trainer"):
        Path(f"{name}.py").write_text("MINE = True")
    assert shell(sys.executable, "-c", "import meshmoe; meshmoe.compose()").returncode == 0
    refused = shell(sys.executable, "-c", "import models, meshmoe; meshmoe.compose()")
    assert "has a package `models` of its own, so rename" in refused.stderr


def test_the_python_api_builds_and_runs_a_config():
    config = meshmoe.compose(*SMALL, "run_dir=run")
    assert isinstance(config, meshmoe.RunConfig) and meshmoe.verify(config)
    assert meshmoe.train(config) == column(read_metrics("run"), "loss")[-1]
    assert meshmoe.load_model("run", CPU).logits(torch.tensor([[1, 2, 3]])).shape == (1, 3, 256)
    assert all(getattr(meshmoe, name).__name__ == name for name in meshmoe.__all__)
