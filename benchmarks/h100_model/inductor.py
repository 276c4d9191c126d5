"""Stands in for `torch.compile`: charges the kernels that Inductor would launch, and runs none.

A function is traced on fake CUDA tensors, and each of its two graphs goes through Inductor as far
as fusion. Every node that is left is one launch.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import torch
from functorch.compile import aot_function, make_boxed_func, min_cut_rematerialization_partition
from torch import Tensor
from torch._inductor import scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.h100_model import costs

Charge = Callable[[str, costs.Launch], None]


class _Lowered(NamedTuple):
    outputs: tuple[Tensor, ...]  # fake
    forward: list[costs.Launch]
    backward: list[costs.Launch]


_known: dict[object, _Lowered] = {}


def _launches(graph: Any, inputs: list[Tensor], mode: FakeTensorMode) -> list[costs.Launch]:
    lowering, launches = GraphLowering(graph, inputs, mode.shape_env), []
    with V.set_fake_mode(mode), DebugContext(), V.set_graph_handler(lowering):
        lowering.run(*inputs)
        lowering.init_wrapper_code()
        lowering._update_scheduler()
        for node in lowering.scheduler.nodes:
            if not isinstance(node, scheduler.NopKernelSchedulerNode):
                launches.append(costs.memory_bound(node.get_read_write_buffers_sizes()))
            if isinstance(node, scheduler.FusedMixOrderReductions):  # the sum of its partials
                launches.append(costs.memory_bound(0))
    return launches


def _as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def _lower(function: Callable[..., Any], args: tuple[Any, ...]) -> _Lowered:
    mode, passes = FakeTensorMode(), []

    def compiler(graph: Any, inputs: list[Tensor]) -> Any:
        passes.append(_launches(graph, inputs, mode))
        return make_boxed_func(graph)

    def of_tensors(*tensors: Tensor) -> Any:
        left = iter(tensors)
        return function(*(next(left) if isinstance(one, Tensor) else one for one in args))

    likes = [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in args if isinstance(x, Tensor)]
    partition, decompositions = min_cut_rematerialization_partition, select_decomp_table()
    with mode, mock.patch("torch.compiler.is_compiling", lambda: True):
        fakes = [
            torch.empty_strided(shape, strides, dtype=dtype, device="cuda", requires_grad=trained)
            for shape, strides, dtype, trained in likes
        ]
        traced = aot_function(of_tensors, compiler, compiler, partition, decompositions)
        outputs = _as_tuple(traced(*fakes))
        torch.autograd.backward(outputs, [torch.empty_like(out) for out in outputs])
    return _Lowered(outputs, *passes)


class _Charged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, lowered: _Lowered, charge: Charge, *inputs: Tensor) -> Any:
        ctx.call = name, lowered, charge
        ctx.save_for_backward(*inputs)
        for launch in lowered.forward:
            charge(name, launch)
        return tuple(inputs[0].new_empty_strided(x.shape, x.stride()) for x in lowered.outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        name, lowered, charge = ctx.call
        for launch in lowered.backward:
            charge(f"{name}, backward", launch)
        return None, None, None, *map(torch.empty_like, ctx.saved_tensors)


def charged(function: Callable[..., Any], charge: Charge) -> Callable[..., Any]:
    """Return what `torch.compile(function)` would, for tensors that have no values."""

    def call(*args: Any) -> Any:
        tensors = [one for one in args if isinstance(one, Tensor)]
        if (key := (function, *((x.shape, x.stride()) for x in tensors))) not in _known:
            with ThreadPoolExecutor(1) as pool:  # outside the caller's recompute and backward pass
                _known[key] = pool.submit(_lower, function, args).result()
        outputs = _Charged.apply(f"compiled {function.__name__}", _known[key], charge, *tensors)
        return outputs if len(outputs) > 1 else outputs[0]

    return call
