"""MegaBlocks' real Python and Triton code. `make test-megablocks` sets this up to run on a CPU."""

import os

import pytest

from meshmoe.models.moe.backends import reference
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.parallel.expert.apply import build_dispatcher
from meshmoe.trainer.parallel.expert.megablocks import megablocks_backend, require_megablocks
from meshmoe.trainer.verify.compare import compare
from tests.helpers import CPU, SMALL, TRAIN, column, read_metrics, shell, small_job, small_run
from tests.trainer.parallel.expert.helpers import (
    EXPERTS,
    dispatch_inputs,
    expert_meshes,
    forward_and_backward,
)

# The interpreter runs one Python program for each token.
FEW_TOKENS = "train.global_batch_size=4 train.seq_length=4"
LAYER = f"model.hidden_size=8 model.moe.num_experts={EXPERTS} model.moe.ffn_hidden_size=4"


def against_reference(config, reach):
    import grouped_gemm

    meshes = expert_meshes()
    axis = meshes["expert"]
    ids, tensors, upstream = dispatch_inputs([6] * axis.size, reach)
    if config.ep_plan.dispatcher == "megablocks":
        ids = ids.clamp(min=0)  # it is dropless
    tensors = {name: tensor / 2 for name, tensor in tensors.items()}
    expected = forward_and_backward(reference, ids, tensors, upstream)

    def own(tensor):
        return tensor.chunk(axis.size)[axis.rank]

    dispatch = build_dispatcher(config, meshes if axis.size > 1 else None)
    backend = megablocks_backend(config.model, EXPERTS // axis.size)
    mine = {name: own(tensor) for name, tensor in tensors.items()}
    grouped_gemm.calls.clear()
    actual = forward_and_backward(
        lambda *args: dispatch(*args, backend, None), own(ids), mine, own(upstream)
    )
    errors = {
        name: (actual[name] - own(tensor)).abs().max().item() for name, tensor in expected.items()
    }
    return errors, len(grouped_gemm.calls)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("plan", ["ep_plan=megablocks", "ep_plan.backend=megablocks"])
@pytest.mark.parametrize("reach", [EXPERTS, 2], ids=["all experts", "only rank 0's"])
def test_outputs_and_gradients_equal_the_reference(ranks, size, plan, reach):
    results = ranks(size, against_reference, small_job(LAYER, plan).config, reach)
    assert results[0][1] == 2  # its own two matmuls ran
    for errors, _ in results:
        assert max(errors.values()) < 1e-5, errors


@pytest.mark.parametrize(
    ("size", "overrides"),
    [
        (1, "ep_plan=megablocks model.moe.gated=false model.moe.activation=gelu"),
        (
            2,
            "ep_plan=megablocks parallel=ep2_fsdp model.moe.num_shared_experts=1",
        ),
        (4, "ep_plan=megablocks parallel=ep2_fsdp recompute_plan=full router=sigmoid_bias"),
        (2, "ep_plan=mc2 ep_plan.backend=megablocks parallel=ep2_fsdp"),
        (2, "ep_plan=megablocks parallel=ep2_fsdp lora=all lora.rank=3 optimizer.lr=0.01"),
        (1, "ep_plan.backend=megablocks lora=all lora.base_dtype=nf4 optimizer.lr=0.01"),
    ],
)
def test_verify_passes(ranks, size, overrides):
    report = ranks(
        size, compare, small_job(FEW_TOKENS, f"parallel.world_size={size}", overrides), CPU
    )[0]
    assert report.passed, "\n".join(report.lines())


def test_the_command_learns_what_the_reference_backend_learns():
    settings = [*FEW_TOKENS.split(), "parallel=ep2_fsdp"]
    result = shell(*TRAIN, *SMALL, *settings, "ep_plan=megablocks", "run_dir=run")
    assert result.returncode == 0, result.stderr
    expected = small_run(*settings, "ep_plan.backend=reference")
    for key in ("loss", "balance_loss", "grad_norm"):
        assert column(read_metrics("run"), key) == pytest.approx(column(expected, key), abs=1e-5)


def test_its_loss_list_stays_empty():
    from megablocks.layers.moe import get_load_balancing_loss

    small_run(FEW_TOKENS, "ep_plan=megablocks train.steps=1")
    assert get_load_balancing_loss() == []


def test_what_it_cannot_run_is_refused(monkeypatch):
    with pytest.raises(UserError, match="bf16 only, and this run has fp32"):
        require_megablocks("cuda", {"fp32"})
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(UserError, match="need a GPU"):
        require_megablocks("cpu", {"fp32"})


def test_a_missing_extension_is_named():
    folders = os.environ["PYTHONPATH"].split(os.pathsep)
    path = os.pathsep.join(folder for folder in folders if not folder.endswith("stand_ins"))
    env = os.environ | {"PYTHONPATH": path}
    result = shell(*TRAIN, "ep_plan=megablocks", env=env)
    assert result.returncode == 1
    assert result.stderr.startswith("error: ep_plan.backend=megablocks cannot import megablocks")
    assert "megablocks_ops" in result.stderr and "pip install" in result.stderr
