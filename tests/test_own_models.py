"""The examples, and the protocols that a user's model and router must meet."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

import meshmoe
from meshmoe.launch.slurm.snapshot import Snapshot
from meshmoe.trainer.errors import UserError
from tests.helpers import ROOT, SMALL, read_metrics, shell, small_job, small_run
from tests.trainer.checkpoint.helpers import (
    killed_before_the_last_save,
    run,
    state,
    step_folder,
    tensors,
)
from tests.trainer.parallel.helpers import ACCUMULATE, EP, assert_matches_reference
from tests.trainer.pretrained.helpers import save, trained
from tests.warm import warm

ROUTER = "model.moe.router._target_=examples.cosine_router.CosineRouter"
MODEL = "model._target_=examples.parallel_model.ParallelModel"


@pytest.mark.slow
def test_both_examples_verify_from_the_working_folder():
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)
    command = Path(sys.executable).with_name("meshmoe"), "verify", "--config-dir", "conf"
    result = shell(*command, *SMALL, "router=cosine", "model=side_by_side", "parallel=tp2_ep2_fsdp")
    assert result.returncode == 0 and "router/confidence" in result.stdout, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        f"{ROUTER} {EP}=2 {ACCUMULATE} recompute_plan=full parallel.ulysses_parallel_size=2",
        f"{MODEL} {ROUTER} parallel=pp2_tp2_fsdp parallel.sequence_parallel=false optimizer=muon",
    ],
)
def test_a_users_classes_learn_what_one_process_learns(ranks, overrides):
    assert_matches_reference(ranks, 4, overrides)


@pytest.mark.slow
def test_a_routers_parameter_state_loss_and_metric_are_trained_saved_and_logged():
    settings = ROUTER, MODEL, "model.moe.router.sharpness=3 model.gain=0.25"
    rows = run("straight", *settings)
    assert run(killed_before_the_last_save("straight", "resumed"), *settings) == rows
    saved = tensors(step_folder("resumed", 6))
    assert 0 < abs(saved["model/layers.0.moe.router.sharpness"].item() - 3) < 0.05
    assert saved["model/layers.0.gain"].mean().item() == pytest.approx(0.25, abs=0.05)
    load = saved["model/layers.1.moe.router.load"]
    assert load.std() > 0.01 and load.mean().item() == pytest.approx(1)
    logged = read_metrics("straight")[0]
    assert 1 / 12 < logged["router/confidence"] < 1 and 0 < logged["router/loss"] < 0.025
    heavier = small_run(*settings, "model.moe.router.entropy_weight=5")
    assert heavier[0]["grad_norm"] != small_run(*settings)[0]["grad_norm"]
    config = state(step_folder("straight", 6))["config"]["model"]
    trust = config["_target_"], config["moe"]["router"]["_target_"]
    assert torch.equal(
        meshmoe.load_model("straight", trust=trust).layers["1"].moe.router.load, load
    )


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
class OwnForward(meshmoe.Decoder):
    def forward(self, x, context, labels=None):
        return x
class NoExperts(meshmoe.Decoder):
    def make_layer(self, layer):
        return torch.nn.Linear(2, 2)
"""


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model._target_=absent.Model", "no module absent is installed, or in"),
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
        ("model._target_=faulty.OwnForward model.mtp.num_layers=1", "runs model.mtp's layers"),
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
    snapshot.add_user_modules()
    snapshot.write()
    assert [file.name for file in snapshot.folder.glob("*.py")] == ["queued.py"]


MIXING = """
import torch, meshmoe
from torch import nn
from torch.nn import functional as F

class ShortConv(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.conv = nn.Conv1d(hidden, hidden, 2, groups=hidden)
        self.gate = nn.Parameter(torch.zeros(1))
    def forward(self, x, context):
        return self.gate * self.conv(F.pad(x.mT, (1, 0))).mT
class DeclaredConv(meshmoe.TokenMixer):
    def __init__(self, hidden):
        super().__init__()
        self.conv = nn.Conv1d(hidden, hidden, 2, groups=hidden)
    def forward(self, x, context):
        return self.conv(F.pad(x.mT, (1, 0))).mT
class Pooling(nn.Module):
    def __init__(self, hidden):
        super().__init__()
    def forward(self, x, context):
        return x.detach().mean(1, keepdim=True).expand_as(x)
class Counting(Pooling):
    def forward(self, x, context):
        return torch.arange(x.shape[1])[:, None].sin().expand_as(x)
class FixedLength(Pooling):
    def forward(self, x, context):
        return (x.mT @ torch.ones(16, 16).tril()).mT
class Nested(DeclaredConv):
    def __init__(self, hidden):
        super().__init__(hidden)
        self.inner = DeclaredConv(hidden)
    def forward(self, x, context):
        return self.inner(super().forward(x, context), context)
class MixingMoE(meshmoe.MoE):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.conv = Nested(config.hidden_size)
    def forward(self, x, context):
        return super().forward(x + self.conv(x, context), context)
class Around(meshmoe.TokenMixer):
    def __init__(self, attention):
        super().__init__()
        self.inner = attention
    def forward(self, x, context):
        return self.inner(x.cumsum(1), context)
class Nesting(meshmoe.Decoder):
    def make_layer(self, layer):
        block = meshmoe.Block(self.config, layer)
        block.attention, block.moe = Around(block.attention), MixingMoE(self.config, layer)
        return block
class ShiftedKeys(meshmoe.Decoder):
    def make_layer(self, layer):
        block = meshmoe.Block(self.config, layer)
        block.attention.k_proj.register_forward_hook(lambda _, args, out: out.roll(1, 1))
        return block
class OwnEnds(meshmoe.Decoder):
    def __init__(self, config, span=None):
        super().__init__(config, span)
        self.specs = ["a name that is free"]
        self.head = nn.Linear(config.hidden_size, config.vocab_size)
    def forward(self, x, context, labels=None):
        x = first = self.embed(x)
        context.rope = torch.ones(1, x.shape[1], 1, 8), torch.zeros(1, x.shape[1], 1, 8)
        for layer in self.layers.values():
            x = layer(x, context) + first
        logits = self.head(self.norm(x))
        if labels is None:
            return logits
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
class SmoothLoss(meshmoe.Router):
    def token_loss(self, x, logits):
        return (logits - logits.roll(1, 1)).square().mean(-1)
class Layer(meshmoe.Block):
    def __init__(self, config, layer, kind):
        super().__init__(config, layer)
        self.extra = globals()[kind](config.hidden_size)
    def forward(self, x, context):
        x = super().forward(x, context)
        return x + self.extra(x, context=context)
class Model(meshmoe.Decoder):
    def __init__(self, config, span=None, *, kind):
        self.kind = kind
        super().__init__(config, span)
    def make_layer(self, layer):
        return Layer(self.config, layer, self.kind) if layer else super().make_layer(layer)
class Smoothing(meshmoe.Router):
    def logits(self, x):
        return super().logits(x + x.roll(1, 1))
"""
CONV = "model._target_=mixing.Model model.kind="
SMOOTHING = "model.moe.router._target_=mixing.Smoothing"
TP, NO_SP = "parallel=tp2_fsdp", "parallel.sequence_parallel=false"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            f"{CONV}ShortConv {TP}",
            r"layers.1.extra gives other[^$]*sequence_parallel=false",
        ),
        (f"{CONV}Pooling parallel=ulysses2_fsdp", r"layers.1.extra .*ulysses_parallel_size=2"),
        (f"{CONV}Counting parallel=ring2_fsdp", r"layers.1.extra .*ring_attention_size=2"),
        (f"{CONV}FixedLength {TP}", "layers.1.extra fails on a shard"),
        (
            f"{CONV}DeclaredConv parallel=ring2_fsdp",
            "layers.1.extra mixes tokens and needs",
        ),
        (f"{SMOOTHING} {TP} {NO_SP}", r"layers.0.moe.router .*tensor_parallel_size=2"),
        (f"model.moe.router._target_=mixing.SmoothLoss {TP}", "layers.0.moe.router gives other"),
        ("model._target_=mixing.ShiftedKeys parallel=ring2_fsdp", "layers.0.attention.k_proj"),
    ],
)
def test_a_module_that_mixes_tokens_is_never_given_a_shard_of_them(overrides, message):
    Path("mixing.py").write_text(MIXING)
    with pytest.raises(UserError, match=message):
        small_job(overrides)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        f"{CONV}ShortConv {TP} {NO_SP}",
        f"model._target_=mixing.Nesting {TP}",
        f"model._target_=mixing.Nesting {TP} {NO_SP}",
        f"model._target_=mixing.ShiftedKeys {TP}",
        "model._target_=mixing.OwnEnds parallel=ring2_fsdp",
        f"{CONV}DeclaredConv {TP} recompute_plan=full recompute_plan.apply_modules=[*.extra]",
    ],
)
def test_a_module_that_mixes_tokens_verifies_where_it_gets_them_all(overrides):
    Path("mixing.py").write_text(MIXING)
    result = warm("verify", *SMALL, *overrides.split())
    assert result.returncode == 0, result.stdout + result.stderr
