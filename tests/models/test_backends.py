import pytest
import torch
from torch.nn import functional as F

from models.kernels import groups
from models.kernels.activations import ACTIVATIONS
from models.moe.backends import Matrices, Routing, fused, reference
from tests.helpers import assert_within_bounds

ROUTINGS = {
    "uneven, with an idle expert": [[0, 1], [0, 3], [3, 0], [0, 1], [1, 0]] * 9,
    "some experts are elsewhere": [[-1, 1], [-1, -1], [3, 0], [2, -1], [-1, -1]],
    "all experts are elsewhere": [[-1, -1]] * 3,
    "no tokens": [],
}


def run(
    backend, ids, hidden=16, width=8, dtype=torch.float32, device="cpu", parts=2, activation="silu"
):
    torch.manual_seed(0)
    ids = torch.tensor(ids, dtype=torch.long, device=device).view(-1, 2)
    count = len(ids)
    shapes = {"x": (count, hidden), "w_in": (4, parts, width, hidden), "w_out": (4, hidden, width)}
    leaves = {name: (torch.randn(shape) / 2).to(device, dtype) for name, shape in shapes.items()}
    leaves["weights"] = torch.rand(count, 2).to(device)
    x, w_in, w_out, weights = (leaf.requires_grad_() for leaf in leaves.values())
    out = backend(
        x, Routing(ids, weights, int((ids >= 0).sum())), Matrices(w_in, w_out, activation)
    )
    out.backward(torch.randn(out.shape).to(out))
    return {"out": out.float()} | {name: leaf.grad.float() for name, leaf in leaves.items()}


@pytest.fixture(
    params=["cpu", "small blocks", "grouped", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request, monkeypatch):
    """`grouped` is an accelerator's path, run on the CPU."""
    if request.param == "small blocks":
        monkeypatch.setattr(groups, "_CPU_BLOCK_BYTES", 128)
    if request.param == "grouped":
        monkeypatch.setattr(groups, "in_blocks", lambda device: False)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.mark.parametrize("ids", ROUTINGS.values(), ids=ROUTINGS)
class TestFusedEqualsReference:
    @pytest.mark.parametrize("sizes", [(16, 8), (10, 7)])
    def test_fp32(self, ids, device, sizes):
        actual, expected = (run(b, ids, *sizes, device=device) for b in (fused, reference))
        assert_within_bounds(actual, expected)

    @pytest.mark.parametrize("parts", [1, 2])
    @pytest.mark.parametrize("activation", ACTIVATIONS)
    def test_each_kind_of_expert(self, ids, device, parts, activation):
        kind = {"device": device, "parts": parts, "activation": activation}
        assert_within_bounds(run(fused, ids, **kind), run(reference, ids, **kind))

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_16_bits(self, ids, device, dtype):
        actual, expected = run(fused, ids, dtype=dtype, device=device), run(reference, ids)
        for name, tensor in expected.items():
            error = (actual[name].cpu() - tensor).norm()
            assert error <= 3 * torch.finfo(dtype).eps * tensor.norm(), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_mm_is_given_no_row_past_its_last_offset(monkeypatch, dtype):
    """It leaves such rows unwritten."""
    real, seen = F.grouped_mm, []

    def checked(left, right, offs):
        seen.append(offs[-1] == (len(left) if right.ndim == 3 else len(right)))
        return real(left, right, offs=offs)

    monkeypatch.setattr(F, "grouped_mm", checked)
    monkeypatch.setattr(groups, "in_blocks", lambda device: False)
    run(fused, ROUTINGS["some experts are elsewhere"], dtype=dtype)
    assert seen == [True] * 6
