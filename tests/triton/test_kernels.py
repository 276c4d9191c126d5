"""The kernels against their plain twin: under TRITON_INTERPRET=1 on the CPU, else on a GPU."""

import os
from dataclasses import dataclass, replace

import pytest
import torch

pytest.importorskip("triton")

from models.kernels.triton.experts import triton_experts
from models.kernels.triton.permute import sort_by_expert
from models.kernels.triton.tiles import TILES
from models.moe.backends import Matrices, Routing, reference
from tests.helpers import assert_within_bounds

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ON_CPU = pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(INTERPRETED, reason="TRITON_INTERPRET is set")]
LEAVES = ("tokens", "weights", "w_in", "w_out")


def with_loads(*loads, top_k=2, elsewhere=3):
    """Ids that give each expert so many pairs, shuffled among at least so many of -1."""
    ids = torch.arange(len(loads)).repeat_interleave(torch.tensor(loads))
    ids = torch.cat([ids, torch.full([elsewhere + -(len(ids) + elsewhere) % top_k], -1)])
    return ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].view(-1, top_k)


@dataclass(frozen=True)
class Case:
    ids: torch.Tensor
    experts: int = 4
    hidden: int = 16
    width: int = 8
    parts: int = 2
    activation: str = "silu"
    counted: bool = True

    def inputs(self, device, dtype):
        torch.manual_seed(0)
        values = {
            "tokens": torch.randn(len(self.ids), self.hidden),
            "w_in": torch.randn(self.experts, self.parts, self.width, self.hidden),
            "w_out": torch.randn(self.experts, self.hidden, self.width) / self.width**0.5,
            "grad": torch.randn(len(self.ids), self.hidden),
        }
        values["w_in"] /= self.hidden**0.5
        inputs = {name: value.to(device, dtype) for name, value in values.items()}
        return inputs | {"weights": torch.rand(self.ids.shape).to(device)}

    def backend(self, name, device):
        ids = self.ids.to(device)
        pairs = int((self.ids >= 0).sum()) if self.counted else None

        def kernels(tokens, weights, w_in, w_out):
            return triton_experts(tokens, ids, weights, pairs, w_in, w_out, self.activation)

        def twin(tokens, weights, w_in, w_out):
            matrices = Matrices(w_in, w_out, self.activation)
            return reference(tokens, Routing(ids, weights, pairs), matrices)

        return {"kernels": kernels, "twin": twin}[name]


SMALL = Case(with_loads(9, 0, 1, 5))
CASES = {
    "uneven, with an idle expert": SMALL,
    "one pair": Case(with_loads(0, 0, 1, 0, top_k=1, elsewhere=0)),
    "the count is unknown": replace(SMALL, counted=False),
    "the count is unknown, and 0": Case(torch.full((3, 2), -1), counted=False),
    "odd sizes": Case(with_loads(0, 7, 11, 0, 2, top_k=3), experts=5, hidden=13, width=7),
    "several ragged tiles": Case(with_loads(131, 0, 20), experts=3, hidden=133, width=131),
    "several whole tiles": Case(with_loads(128, 128, elsewhere=0), 2, hidden=128, width=128),
    "several tiles, plain": Case(with_loads(3, 130), 2, hidden=24, width=136, parts=1),
    "more row tiles than a band": Case(with_loads(*[1] * 9, 70), 10, width=65, counted=False),
    "a wide token": Case(with_loads(5, 4), experts=2, hidden=530),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@pytest.fixture(params=[pytest.param("cpu", marks=ON_CPU), pytest.param("cuda", marks=ON_GPU)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def poisoned_memory():
    """Makes torch.empty give NaN, or the largest integer, so that a read of it shows."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(before)


def run(backend, inputs, frozen=()):
    leaves = {name: inputs[name].detach().requires_grad_(name not in frozen) for name in LEAVES}
    out = backend(**leaves)
    out.backward(inputs["grad"])
    grads = {name: leaf.grad for name, leaf in leaves.items() if name not in frozen}
    return {"out": out.detach()} | grads


def check(case, device, inputs):
    """The twin runs in fp32, on the same rounded inputs."""
    actual = run(case.backend("kernels", device), inputs)
    expected = run(case.backend("twin", device), {k: v.float() for k, v in inputs.items()})
    dtype = inputs["tokens"].dtype
    assert actual["out"].dtype == dtype
    if dtype == torch.float32:
        assert_within_bounds(actual, expected)
    else:
        for name, tensor in expected.items():
            error = (actual[name] - tensor).norm()
            assert error <= 2 * torch.finfo(dtype).eps * tensor.norm(), name


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_equals_the_twin(case, device, dtype):
    check(case, device, case.inputs(device, dtype))


@each_case
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
def test_equals_the_twin_in_bf16(case, device):
    check(case, device, case.inputs(device, torch.bfloat16))


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("activation", ["silu", "gelu", "relu"])
def test_each_kind_of_expert(device, parts, activation):
    case = replace(SMALL, parts=parts, activation=activation)
    check(case, device, case.inputs(device, torch.float32))


def test_sizes_of_one(device):
    """Only in fp32: in 16 bits, the error of a lone number that cancels has no relative bound."""
    case = replace(CASES["one pair"], hidden=1, width=1)
    check(case, device, case.inputs(device, torch.float32))


def test_inputs_may_be_strided(device):
    inputs = SMALL.inputs(device, torch.float32)
    check(SMALL, device, {name: value.mT.contiguous().mT for name, value in inputs.items()})


def test_routing_weights_may_have_16_bits(device):
    inputs = SMALL.inputs(device, torch.float16)
    check(SMALL, device, inputs | {"weights": inputs["weights"].half()})


def test_what_is_not_used_gets_exact_zeros_whatever_it_holds(device):
    case = Case(torch.tensor([[-1, -1], [0, -1], [2, 0], [-1, 3]]))
    inputs = case.inputs(device, torch.float32)
    unused = {"tokens": 0, "weights": case.ids.to(device) < 0, "w_in": 1, "w_out": 1}
    for name, place in (unused | {"grad": 0}).items():
        inputs[name][place] = torch.nan
    results = run(case.backend("kernels", device), inputs)
    for name, place in (unused | {"out": 0}).items():
        assert results[name].isfinite().all() and not results[name][place].any(), name


@pytest.mark.parametrize("frozen", [("tokens", "w_out"), ("weights", "w_in")])
def test_frozen_inputs_leave_the_other_gradients_alone(device, frozen):
    inputs = SMALL.inputs(device, torch.float32)
    actual, expected = (run(SMALL.backend(b, device), inputs, frozen) for b in ("kernels", "twin"))
    assert_within_bounds(actual, expected)


def test_only_the_first_product_is_kept(device):
    leaves = [SMALL.inputs(device, torch.float32)[name].requires_grad_() for name in LEAVES]
    backend, saved = SMALL.backend("kernels", device), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        out = backend(*leaves)
    inputs = {leaf.data_ptr() for leaf in leaves}
    others = [t for t in saved if t.is_floating_point() and t.data_ptr() not in inputs]
    assert [t.shape for t in others] == [(15, 2 * SMALL.width)]
    assert vars(out.grad_fn).keys() == {"activation", "gradients"}
    assert out.grad_fn.gradients._weights == ()
    assert out._base is None
    with torch.no_grad():
        torch.testing.assert_close(backend(*leaves), out)


@pytest.mark.parametrize("num_experts", [255, 256])
def test_rows_are_sorted_on_either_side_of_one_byte_keys(device, num_experts):
    last = num_experts - 1
    ids = torch.tensor([[last, -1], [0, last], [last, 7]], device=device)
    rows = sort_by_expert(ids, num_experts, num_rows=5, tile_rows=2)
    assert rows.row_of_slot.tolist() == [[2, -1], [0, 3], [4, 1]]
    assert rows.tiles.tolist() == [[0, 0, 1], [7, 1, 2], [last, 2, 5], [last, 4, 5], [0, 0, 0]]


def test_kernels_that_share_the_row_tiles_agree_on_their_height():
    assert all(t.glu.m == t.glu_backward.m == t.product.m for t in TILES.values())


def test_fp64_and_mixed_dtypes_are_refused(device):
    inputs = SMALL.inputs(device, torch.float32)
    for bad in (SMALL.inputs(device, torch.float64), inputs | {"w_out": inputs["w_out"].half()}):
        with pytest.raises(TypeError, match="all in fp32"):
            run(SMALL.backend("kernels", device), bad)


@ON_CPU
def test_the_interpreter_is_refused_bf16():
    with pytest.raises(TypeError, match="bf16 wrongly"):
        run(SMALL.backend("kernels", "cpu"), SMALL.inputs("cpu", torch.bfloat16))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
class TestAtFullSize:
    @pytest.fixture(params=[True, False], ids=["counted", "not counted"])
    def case(self, request):
        ids = with_loads(0, *range(17, 1040, 33), top_k=4, elsewhere=4000)
        return Case(ids, experts=32, hidden=2048, width=768, counted=request.param)

    @pytest.mark.parametrize("dtype", TILES, ids=str)
    def test_equals_the_twin(self, case, device, dtype):
        check(case, device, case.inputs(device, dtype))

    def test_the_host_never_waits_and_the_bits_repeat(self, case, device):
        torch.use_deterministic_algorithms(False)  # as in training
        backend, inputs = case.backend("kernels", device), case.inputs(device, torch.bfloat16)
        first = run(backend, inputs)
        torch.cuda.set_sync_debug_mode("error")
        try:
            second = run(backend, inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert all(torch.equal(first[name], second[name]) for name in first)
