import threading

import pytest
import torch
from torch.nn import functional as F

from meshmoe.models.kernels import rehearsal
from meshmoe.models.kernels.activations import ACTIVATIONS
from meshmoe.models.kernels.cpu import experts, threads
from meshmoe.models.kernels.wgrad import GradientSum
from meshmoe.models.moe.backends import Matrices, Routing, fused, reference
from tests.helpers import assert_within_bounds

ROUTINGS = {
    "uneven, with an idle expert": [[0, 1], [0, 3], [3, 0], [0, 1], [1, 0]] * 9,
    "some experts are elsewhere": [[-1, 1], [-1, -1], [3, 0], [2, -1], [-1, -1]],
    "all experts are elsewhere": [[-1, -1]] * 3,
    "no tokens": [],
}


def run(
    backend,
    ids,
    hidden=16,
    width=8,
    dtype=torch.float32,
    device="cpu",
    parts=2,
    activation="silu",
    bias=False,
):
    torch.manual_seed(0)
    ids = torch.tensor(ids, dtype=torch.long, device=device).view(-1, 2)
    count = len(ids)
    shapes = {"x": (count, hidden), "w_in": (4, parts, width, hidden), "w_out": (4, hidden, width)}
    leaves = {name: (torch.randn(shape) / 2).to(device, dtype) for name, shape in shapes.items()}
    leaves["weights"] = torch.rand(count, 2).to(device)
    x, w_in, w_out, weights = (leaf.requires_grad_() for leaf in leaves.values())
    if bias:  # large enough to reach gpt-oss's clamp
        leaves["b_in"] = (5 * torch.randn(4, parts, width)).to(device, dtype).requires_grad_()
    matrices = Matrices(w_in, w_out, activation, b_in=leaves.get("b_in"))
    out = backend(x, Routing(ids, weights, int((ids >= 0).sum())), matrices)
    out.backward(torch.randn(out.shape).to(out))
    return {"out": out.float()} | {name: leaf.grad.float() for name, leaf in leaves.items()}


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(threads, "_MIN_MEAN_COST", 1)
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", "small blocks", "threads", "grouped", GPU])
def device(request, monkeypatch):
    """`grouped` is the GPU's path, run on the CPU."""
    if request.param == "threads":
        request.getfixturevalue("two_threads")
    if request.param in ("small blocks", "threads"):
        monkeypatch.setattr(experts, "CPU_BLOCK_BYTES", 128)
    if request.param == "grouped":
        monkeypatch.setattr(rehearsal, "takes_cpu_path", lambda device: False)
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
        kind |= {"bias": True, "width": 7} if activation == "clamped_swiglu" else {}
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
    monkeypatch.setattr(rehearsal, "takes_cpu_path", lambda device: False)
    run(fused, ROUTINGS["some experts are elsewhere"], dtype=dtype)
    assert seen == [True] * 6


def test_gradients_written_to_a_running_sum_equal_those_that_autograd_adds(device):
    totals = {}

    def thrice(backend, x, routing, matrices):
        return sum(backend(x * scale, routing, matrices) for scale in (1, 2, -1))

    def into_sums(x, routing, matrices):
        for name in ("w_in", "w_out"):
            weight = getattr(matrices, name).detach().requires_grad_()
            totals[name] = torch.full_like(weight, torch.nan)  # a sum that starts anew is not read
            GradientSum(totals[name]).attach(weight)
            matrices = matrices._replace(**{name: weight})
        return thrice(fused, x, routing, matrices)

    ids = ROUTINGS["uneven, with an idle expert"]
    expected = run(lambda *args: thrice(reference, *args), ids, device=device)
    actual = run(lambda x, r, m: into_sums(x, r, m) + 0 * fused(x, r, m), ids, device=device)
    assert_within_bounds(actual | totals, expected)


def test_even_tasks_get_a_core_each_and_a_large_one_gets_all(two_threads):
    seen, together = {}, threading.Barrier(2, timeout=20)

    def note(task):
        seen[task] = torch.get_num_threads(), torch.is_grad_enabled()
        if task != "large":
            together.wait()

    with torch.no_grad():
        threads.for_each(note, ["a", "large", "b"], [1, 3, 1])
    assert seen == {"large": (2, False), "a": (1, False), "b": (1, False)}
    assert torch.get_num_threads() == 2
    with pytest.raises(ZeroDivisionError):
        threads.for_each(lambda task: 1 / task, [1, 0], [1, 1])
