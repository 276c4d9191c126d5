"""The estimates follow freezing, packing and users' classes, and the cache of traces is safe."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from meshmoe.trainer.errors import UserError
from meshmoe.trainer.planner.probe import block_trace, profiler
from tests.helpers import shell, words
from tests.test_own_models import MIXING
from tests.trainer.planner.helpers import LITTLE, QWEN, plan, search, values
from tests.trainer.planner.test_accuracy import overrides

EXAMPLES = Path(__file__).parents[3] / "examples"
SMALL_GPU_RUN = (
    "cluster=h100 router=balanced model.vocab_size=512 model.hidden_size=256 model.num_layers=3 "
    "model.moe.num_experts=8 model.moe.ffn_hidden_size=256 train.seq_length=256 "
    "train.global_batch_size=8"
)
USER_LAYERS = """
import meshmoe
from torch import nn

from planner_widths import WIDTH


class Wide(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.block = meshmoe.Block(config, layer)
        self.up = nn.Linear(config.hidden_size, WIDTH)
        self.down = nn.Linear(WIDTH, config.hidden_size)

    def forward(self, x, context):
        return self.block(x, context) + self.down(self.up(x).tanh().sigmoid().exp())


class Hybrid(meshmoe.Decoder):
    def make_layer(self, layer):
        return (Wide if layer == 1 else meshmoe.Block)(self.config, layer)


class Reads(meshmoe.Router):
    def logits(self, x):
        return super().logits(x) / x.abs().max().item()
"""
HYBRID = (
    "+model._target_=planner_layers.Hybrid model.moe.num_experts=0 model.moe.ffn_hidden_size=null"
)


def balanced(entry):
    return entry["peak_memory_bytes"] - entry["memory_parts"]["margin"]


def rehearsed(*settings):
    """Plan one layout, and check it against its rehearsal as test_accuracy.py does."""
    (entry,) = plan(*settings, "+rehearse=true")
    assert balanced(entry) == pytest.approx(entry["rehearsed"]["peak_memory_bytes"], rel=0.1)
    assert entry["sent_bytes"] == pytest.approx(entry["rehearsed"]["sent_bytes"], rel=0.02)
    return entry


@pytest.fixture
def user_code(monkeypatch):
    Path("planner_layers.py").write_text(USER_LAYERS)
    Path("planner_widths.py").write_text("WIDTH = 4096\n")
    for example in ("cosine_router.py", "parallel_model.py"):
        shutil.copy(EXAMPLES / example, example)
    monkeypatch.syspath_prepend(Path.cwd())


def test_layers_are_of_one_kind_unless_their_modules_settings_or_freezing_differ():
    def kinds(*settings):
        return search(LITTLE, "model.num_layers=4", *settings).profile.parameters(1).layer_kinds

    assert kinds() == (0, 0, 0, 0)
    assert kinds("model.moe.first_dense_layers=1") == (0, 1, 1, 1)
    assert kinds("model.sliding_window=2 model.sliding_layers=[0,2]") == (0, 1, 0, 1)
    assert kinds("train.freeze=[layers.3.moe.router]") == (0, 0, 0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frozen", "layout"),
    [
        ("*.experts", "ranks=4 micro=1 expert=2"),
        ("embed,layers.0,layers.1", "ranks=2 micro=2"),
        ("*,!*.experts", "ranks=4 micro=1 tensor=2 expert=2 recompute=full keep=true"),
        ("*.attention,head", "ranks=4 micro=1 pipeline=2 schedule=zero_bubble model.num_layers=2"),
    ],
)
def test_the_estimates_follow_freezing(frozen, layout):
    settings = SMALL_GPU_RUN, overrides(layout)
    entry, (trained,) = rehearsed(*settings, f"train.freeze=[{frozen}]"), plan(*settings)
    assert entry["peak_memory_bytes"] < trained["peak_memory_bytes"]
    assert entry["tokens_per_second"] > trained["tokens_per_second"]


def test_qwen_with_frozen_experts_is_not_given_their_optimizer_state():
    settings = QWEN, "model.num_layers=4 train.global_batch_size=2", overrides("ranks=2 micro=1")
    entry = rehearsed(*settings, "train.freeze=[*.experts]")
    assert entry["memory_parts"]["optimizer"] < entry["memory_parts"]["weights"] / 2


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ranks=2 micro=2", "ranks=2 micro=2 ring=2"])
def test_the_estimates_follow_packing(layout, capsys):
    tokens = np.ones(256 * 200, np.uint16)
    tokens[31::32] = 0
    np.save("tokens.npy", tokens)
    slow_attention = "cluster.flops=1e9 data=tokens data.path=tokens.npy eval.every=0"
    settings = SMALL_GPU_RUN, slow_attention, overrides(layout), "model.num_layers=1"
    packed = rehearsed(*settings, "data.mask_documents=true data.end_token=0")
    assert "in documents of about 32" in capsys.readouterr().out
    (running,) = plan(*settings)
    # 3.5 passes of two causal matmuls on one rank's 1,024 tokens, at a third of the peak.
    attention = 3.5 * 2 * 256 * (256 - 32) * 1024 / 0.33e9
    saved = running["time_parts"]["compute"] - packed["time_parts"]["compute"]
    assert saved == pytest.approx(attention, rel=0.1)


@pytest.mark.slow
@pytest.mark.usefixtures("user_code")
@pytest.mark.parametrize(
    "settings",
    [
        f"+model._target_=parallel_model.ParallelModel {overrides('ranks=2 micro=4 expert=2')}",
        "+model._target_=parallel_model.ParallelModel "
        + overrides("ranks=4 micro=2 tensor=2 expert=2 recompute=full"),
        f"+model.moe.router._target_=cosine_router.CosineRouter {overrides('ranks=2 micro=4')}",
    ],
    ids=["layer", "layer with recompute", "router"],
)
def test_the_estimates_follow_the_examples(settings, capsys):
    rehearsed(SMALL_GPU_RUN, settings)
    assert "do not follow" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.usefixtures("user_code")
def test_the_estimates_follow_a_hybrid_of_a_users_layer_and_ours():
    settings = SMALL_GPU_RUN.replace("router=balanced", ""), overrides("ranks=2 micro=4")
    (default,) = plan(*settings, HYBRID.partition(" ")[2])
    assert balanced(rehearsed(*settings, HYBRID)) > 1.5 * balanced(default)


@pytest.mark.usefixtures("user_code")
def test_a_class_that_reads_values_is_planned_as_the_default_with_a_note(capsys):
    settings = SMALL_GPU_RUN, overrides("ranks=2 micro=4")
    (entry,) = plan(*settings, "+model.moe.router._target_=planner_layers.Reads")
    assert "could not be traced" in capsys.readouterr().out
    assert entry["peak_memory_bytes"] == plan(*settings)[0]["peak_memory_bytes"]


@pytest.mark.parametrize("kind", ["ShortConv", "DeclaredConv"])
def test_no_layout_shards_the_sequence_of_a_module_that_needs_all_of_it(kind):
    Path("mixing.py").write_text(MIXING)
    settings = LITTLE, "cluster=h100 parallel.world_size=2 model._target_=mixing.Model"
    entries = plan(*settings, f"model.kind={kind} parallel.search=[ring]")
    assert {values(entry)["parallel.ring_attention_size"] for entry in entries} == {"1"}
    with pytest.raises(UserError, match=r"layers\.1\.extra"):
        plan(*settings, f"model.kind={kind} parallel.ring_attention_size=2")


def test_no_layout_has_an_axis_that_a_recurrent_layer_cannot_take():
    hybrid = "model.token_mixers=[mamba,attention] model.mamba.num_groups=2"
    entries = plan(
        LITTLE, hybrid, "cluster=h100 parallel.world_size=4 parallel.search=[ring,ulysses]"
    )
    for key, sizes in (("ring_attention_size", {"1"}), ("ulysses_parallel_size", {"1", "2"})):
        assert {values(entry)[f"parallel.{key}"] for entry in entries} == sizes


def test_a_size_that_the_models_modules_refuse_is_passed_over_or_explained():
    odd = LITTLE, "cluster=h100 parallel.world_size=2 model.moe.first_dense_layers=1"
    odd += ("model.ffn_hidden_size=33",)
    entries = plan(*odd, "parallel.search=[tensor]")
    assert {values(entry)["parallel.tensor_parallel_size"] for entry in entries} == {"1"}
    with pytest.raises(UserError, match=r"does not divide the width of layers\.0\.ffn, 33"):
        plan(*odd, "parallel.tensor_parallel_size=2")


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "ranks=2 micro=4 model.sliding_window=32 model.sliding_layers=[0]",
        "ranks=4 micro=4 tensor=2 parallel.sequence_parallel=false model.qk_norm=all_heads "
        "recompute=full model.moe.num_shared_experts=1 expert=2",
        "ranks=8 micro=4 ring=4 optimizer=muon precision=fp32",
    ],
    ids=["window", "no sequence parallelism", "ring of four"],
)
def test_a_trace_scales_to_the_layout(layout):
    rehearsed(SMALL_GPU_RUN, "model.num_layers=2", overrides(layout))


@pytest.mark.slow
def test_a_small_ulysses_trace_scales_to_a_larger_size():
    wide = "model.num_attention_heads=8 model.num_query_groups=4 model.num_layers=1"
    for size in (4, 8):  # 8 replicates the key-value heads, and has a trace of its own
        rehearsed(
            SMALL_GPU_RUN, wide, overrides(f"ranks=16 micro=8 ring={16 // size} ulysses={size}")
        )


ONE_LAYOUT = LITTLE, "cluster=h100", overrides("ranks=1 micro=4")


@pytest.mark.slow
def test_a_cached_trace_is_reused_until_what_decides_it_changes(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    first = plan(*ONE_LAYOUT)
    monkeypatch.setattr(block_trace, "trace_block", None)
    assert plan(*ONE_LAYOUT) == first
    assert plan(*ONE_LAYOUT, "train.micro_batch_size=2 seed=5 optimizer.lr=0.1") != first
    for change in ("model.qk_norm=none", "train.seq_length=32", "precision=bf16"):
        with pytest.raises(TypeError, match="not callable"):
            plan(*ONE_LAYOUT, change)
    monkeypatch.setattr(profiler, "_library_hash", lambda: "another source, or another torch")
    with pytest.raises(TypeError, match="not callable"):
        plan(*ONE_LAYOUT)


@pytest.mark.slow
def test_a_damaged_or_unwritable_cache_changes_nothing(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    first = plan(*ONE_LAYOUT)
    files = list(Path("cache/meshmoe/traces").iterdir())
    contents = [file.read_bytes() for file in files]
    for damage in (b"", b"\xff\x00", b"{}", contents[0][:-9]):
        for file in files:
            file.write_bytes(damage)
        assert plan(*ONE_LAYOUT) == first
        assert [file.read_bytes() for file in files] == contents
    monkeypatch.setenv("XDG_CACHE_HOME", str(files[0]))  # a file cannot hold a folder
    assert plan(*ONE_LAYOUT) == first


@pytest.mark.slow
@pytest.mark.usefixtures("user_code")
def test_editing_a_file_that_a_users_class_imports_gives_new_traces():
    def peak():
        for file in Path().glob("*.py"):  # or they count as changed while the command ran
            os.utime(file, (0, file.stat().st_mtime - 5))
        script = "from meshmoe.trainer.cli.main import main; raise SystemExit(main())"
        done = shell(
            sys.executable,
            "-c",
            script,
            "plan",
            *words(*ONE_LAYOUT, HYBRID, "+json=out"),
            env=environment,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(Path("out").read_text())[0]["peak_memory_bytes"]

    environment = os.environ | {"XDG_CACHE_HOME": str(Path("cache").absolute())}
    wide = peak()
    assert list(Path("cache/meshmoe/traces").iterdir())
    Path("planner_widths.py").write_text("WIDTH = 64\n")
    assert peak() < wide / 2
