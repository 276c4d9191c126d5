"""The experts' kernels against the reference implementation."""

from dataclasses import dataclass, replace

import pytest
import torch

pytest.importorskip("triton")

from meshmoe.models.kernels.activations import ACTIVATIONS
from meshmoe.models.kernels.matmul import Matmul
from meshmoe.models.kernels.triton import tiles
from meshmoe.models.kernels.triton.common import Gpu
from meshmoe.models.kernels.triton.experts import triton_experts
from meshmoe.models.kernels.triton.sort import sort_by_expert
from meshmoe.models.kernels.wgrad import DeferredWgrads, GradientSum
from meshmoe.models.moe.backends import Matrices, Routing, reference
from tests.triton.helpers import DTYPES, ON_GPU, assert_close

LEAVES = ("tokens", "weights", "w_in", "w_out")


def with_loads(*loads, top_k=2, elsewhere=3):
    """Return ids that give each expert its number of pairs, shuffled among `elsewhere` of -1."""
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
    tma: bool = True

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
            return triton_experts(
                tokens, ids, weights, pairs, w_in, w_out, self.activation, allow_tma=self.tma
            )

        def reference_backend(tokens, weights, w_in, w_out):
            matrices = Matrices(w_in, w_out, self.activation)
            return reference(tokens, Routing(ids, weights, pairs), matrices)

        return {"kernels": kernels, "reference": reference_backend}[name]


SMALL = Case(with_loads(9, 0, 1, 5))
CASES = {
    "uneven, with an idle expert": SMALL,
    "one pair": Case(with_loads(0, 0, 1, 0, top_k=1, elsewhere=0)),
    "the count is unknown": replace(SMALL, counted=False),
    "the count is unknown, and 0": Case(torch.full((3, 2), -1), counted=False),
    "odd sizes": Case(with_loads(0, 7, 11, 0, 2, top_k=3), experts=5, hidden=13, width=7),
    "several ragged tiles": Case(with_loads(131, 0, 20), experts=3, hidden=133, width=131),
    "ragged tiles that TMA can load": Case(with_loads(131, 0, 20), 3, hidden=264, width=136),
    "several full tiles": Case(with_loads(128, 128, elsewhere=0), 2, hidden=128, width=128),
    "several tiles, plain": Case(with_loads(3, 130), 2, hidden=24, width=136, parts=1),
    "more row tiles than a band": Case(with_loads(*[1] * 9, 70), 10, width=72, counted=False),
    "a large hidden size": Case(with_loads(5, 4), experts=2, hidden=536),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def run(backend, inputs, frozen=()):
    leaves = {name: inputs[name].detach().requires_grad_(name not in frozen) for name in LEAVES}
    out = backend(**leaves)
    out.backward(inputs["grad"])
    grads = {name: leaf.grad for name, leaf in leaves.items() if name not in frozen}
    return {"out": out.detach()} | grads


def check(case, device, inputs):
    """The reference runs in fp32, on the same rounded inputs."""
    actual = run(case.backend("kernels", device), inputs)
    expected = run(case.backend("reference", device), {k: v.float() for k, v in inputs.items()})
    assert actual["out"].dtype == inputs["tokens"].dtype
    assert_close(actual, expected, inputs["tokens"].dtype)


@each_case
@pytest.mark.parametrize(
    ("dtype", "tma"),
    [(torch.float32, True), (torch.bfloat16, True), (torch.float16, False)],
    ids=str,
)
def test_equals_the_reference(case, device, dtype, tma):
    check(replace(case, tma=tma), device, case.inputs(device, dtype))


@pytest.mark.parametrize(
    ("major", "hidden", "allowed", "expected"),
    [
        (9, 16, True, (True, tiles.LARGE)),
        (10, 16, True, (True, tiles.LARGE)),
        (12, 16, True, (True, tiles.SMALL)),
        (8, 16, True, (False, tiles.SMALL)),
        (9, 12, True, (False, tiles.SMALL)),
        (9, 16, False, (False, tiles.SMALL)),
    ],
)
def test_tma_is_used_where_the_gpu_and_the_alignment_allow(
    monkeypatch, major, hidden, allowed, expected
):
    monkeypatch.setattr(tiles, "gpu_of", lambda _: Gpu(major, 132))
    inputs = replace(SMALL, hidden=hidden).inputs("cpu", torch.bfloat16)
    schedule = tiles.Schedule.choose(inputs["w_in"], inputs["w_out"], allow_tma=allowed)
    assert (schedule.tma, schedule.tiles) == expected
    assert schedule.grid(1000) == (132 if schedule.tma else 1000,)


@pytest.mark.parametrize("deferred", [False, True])
def test_wgrads_add_up_in_an_fp32_running_sum(device, deferred):
    inputs = SMALL.inputs(device, torch.bfloat16)
    expected = run(SMALL.backend("reference", device), {k: v.float() for k, v in inputs.items()})
    leaves, sums = [inputs[name].requires_grad_() for name in LEAVES], {}
    for name in ("w_in", "w_out"):
        sums[name] = torch.empty_like(inputs[name], dtype=torch.float32)
        GradientSum(sums[name]).attach(inputs[name])
    deferred_wgrads = DeferredWgrads() if deferred else None
    matmul = Matmul(deferred_wgrads)
    for _ in range(3):
        out = triton_experts(
            leaves[0], SMALL.ids.to(device), leaves[1], None, *leaves[2:], "silu", matmul
        )
        out.backward(inputs["grad"])
        if deferred:
            deferred_wgrads.take()()
    assert inputs["w_in"].grad is None and inputs["w_out"].grad is None
    assert_close(sums, {name: 3 * expected[name] for name in sums}, torch.bfloat16)


def test_gradients_need_no_down_projection(device):
    inputs, ids = SMALL.inputs(device, torch.float32), SMALL.ids.to(device)

    def backend(tokens, weights, w_in, w_out):
        return triton_experts(tokens, ids, weights, None, w_in, w_out, "silu", needs_output=False)

    actual, expected = run(backend, inputs), run(SMALL.backend("kernels", device), inputs)
    assert actual.pop("out").isnan().all()  # as torch.empty leaves it
    assert all(torch.equal(actual[name], expected[name]) for name in actual)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("activation", ACTIVATIONS)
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
    actual, expected = (
        run(SMALL.backend(b, device), inputs, frozen) for b in ("kernels", "reference")
    )
    assert_close(actual, expected, torch.float32)


def test_only_the_up_projection_is_saved(device):
    leaves = [SMALL.inputs(device, torch.float32)[name].requires_grad_() for name in LEAVES]
    backend, saved = SMALL.backend("kernels", device), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        out = backend(*leaves)
    inputs = {leaf.data_ptr() for leaf in leaves}
    others = [t for t in saved if t.is_floating_point() and t.data_ptr() not in inputs]
    assert [t.shape[1:] for t in others] == [(2 * SMALL.width,)]
    assert vars(out.grad_fn).keys() == {"call"}
    assert out.grad_fn.call.gradients._weights == ()
    assert out._base is None
    with torch.no_grad():
        torch.testing.assert_close(backend(*leaves), out)


def test_rows_are_sorted_stably_and_padded_to_tiles(device):
    ids = torch.tensor([[299, -1], [0, 299], [299, 7]], device=device)
    rows = sort_by_expert(ids, 300, num_pairs=5, tile_rows=2)
    assert rows.row_of_slot.tolist() == [[4, -1], [0, 5], [6, 2]]
    assert rows.slot_of_row[[0, 2, 4, 5, 6]].tolist() == [2, 5, 0, 3, 4]
    assert rows.tiles.tolist() == [[0, 1], [7, 3], [299, 7], [299, 7], [0, 0]]


def test_rows_are_sorted_over_many_chunks(device):
    ids = torch.randint(-1, 600, (300, 3), generator=torch.Generator().manual_seed(0)).to(device)
    rows = sort_by_expert(ids, 600, num_pairs=ids.numel(), tile_rows=1)
    order = ids.flatten().argsort(stable=True)[(ids < 0).sum() :]
    assert rows.slot_of_row[: len(order)].tolist() == order.tolist()


def test_kernels_that_share_the_row_tiles_agree_on_their_height():
    for one in (tiles.LARGE, tiles.SMALL, tiles.FP32):
        assert one.glu.m == one.glu_backward.m == one.matmul.m and one.glu.m % one.wgrad.k == 0


def test_fp64_and_mixed_dtypes_are_refused(device):
    inputs = SMALL.inputs(device, torch.float32)
    for bad in (SMALL.inputs(device, torch.float64), inputs | {"w_out": inputs["w_out"].half()}):
        with pytest.raises(TypeError, match="all in fp32"):
            run(SMALL.backend("kernels", device), bad)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
class TestAtFullSize:
    @pytest.fixture(params=[True, False], ids=["counted with TMA", "not counted, plain"])
    def case(self, request):
        ids = with_loads(0, *range(17, 1040, 33), top_k=4, elsewhere=4000)
        return Case(
            ids, experts=32, hidden=2048, width=768, counted=request.param, tma=request.param
        )

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_equals_the_reference(self, case, device, dtype):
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
