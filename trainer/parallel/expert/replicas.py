"""Redundant experts (DeepSeek-AI, 2024): spare slots on each rank hold replicas of hot experts.

Each micro-batch plans its own, from its own counts. Owners send the weights along with the tokens,
and get the replicas' gradients back in the backward pass. A replica computes what its expert would,
and is no parameter, so neither the optimizer nor a checkpoint knows of it.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from meshmoe.models.kernels.adapted_experts import ExpertAdapters
from meshmoe.models.kernels.fp8.cast import Fp8Cast
from meshmoe.models.kernels.wgrad import GradientSum
from meshmoe.models.moe.backends import Backend, Matrices, Routing
from meshmoe.models.moe.dispatcher import Dispatcher
from meshmoe.models.recomputation import once
from meshmoe.trainer import compat
from meshmoe.trainer.parallel.expert.async_collective import AsyncCollective
from meshmoe.trainer.parallel.expert.hop import all_to_all
from meshmoe.trainer.parallel.expert.overlap import to_host
from meshmoe.trainer.parallel.expert.replica_plan import (
    local_destinations,
    plan_replicas,
    rank_loads,
)
from meshmoe.trainer.parallel.mesh import Axis

_FEWEST_PAIRS = 512  # on a rank, for which a pass without gradients gets replicas


class _Plan(NamedTuple):
    """This rank's part in one micro-batch's replicas."""

    slot_ids: Tensor  # [T, K], in place of the expert ids
    lent: list[int]  # the local experts to send, in the order of their hosts
    input_splits: list[int]  # experts sent to each rank
    output_splits: list[int]  # experts received from each rank
    own_pairs: int
    replica_pairs: int


class _Lend(torch.autograd.Function):
    """Returns a stacked weight and a copy of some experts. Their gradients are added in place."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, experts: list[int]) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.experts, ctx.running, ctx.shape = experts, GradientSum.of(weight), weight.shape
        copies = torch.cat([weight[:0], *(weight[expert, None] for expert in experts)])
        return weight.view_as(weight), copies

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, returned: Tensor) -> tuple[Tensor | None, None]:
        if not ctx.experts:
            return grad, None
        if ctx.running is not None:
            total = ctx.running.total.zero_() if ctx.running.claim() else ctx.running.total
        else:
            total = grad = returned.new_zeros(ctx.shape) if grad is None else grad
        # index_add_ would use atomics, whose order differs from run to run.
        for expert, replica_grad in zip(ctx.experts, returned, strict=True):
            total[expert] += replica_grad
        return grad, None


class _Attach(torch.autograd.Function):
    """Makes `out` depend on empty tensors, so that their collectives run in the backward pass."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *empty: Tensor) -> Tensor:
        ctx.grads = [torch.empty_like(tensor) for tensor in empty]
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *ctx.grads


def _stacked(matrices: Matrices) -> list[Tensor]:
    """Return every tensor that has an entry for each local expert."""
    tensors = matrices.w_in, matrices.w_out, matrices.b_in, *(matrices.adapters or ())
    return [tensor for tensor in tensors if isinstance(tensor, Tensor)]


def _with_stacked(matrices: Matrices, tensors: Sequence[Tensor]) -> Matrices:
    """Invert `_stacked`."""
    w_in, w_out, *others = tensors
    b_in, adapters = None if matrices.b_in is None else others.pop(0), matrices.adapters
    if adapters is not None:
        adapters = ExpertAdapters(others[0], others[1], others[2], others[3], adapters.scale)
    return matrices._replace(w_in=w_in, w_out=w_out, b_in=b_in, adapters=adapters)


@dataclass(frozen=True)
class RedundantExperts(Dispatcher[tuple[Any, _Plan | None], Any]):
    """Gives each rank of `axis` so many spare `slots`, to which the `inner` dispatcher sends."""

    axis: Axis
    inner: Dispatcher
    slots: int
    is_asynchronous = True

    def send_in_fp8(self, cast: Fp8Cast) -> None:
        self.inner.send_in_fp8(cast)

    def dispatch(
        self, tokens: Tensor, routing: Routing, num_local_experts: int
    ) -> tuple[Any, _Plan | None]:
        with record_function("dispatch"):
            plan = once(lambda: self._plan(routing.expert_ids, num_local_experts))
        if plan is None:
            return self.inner.dispatch(tokens, routing, num_local_experts), None
        routing = routing._replace(expert_ids=plan.slot_ids)
        return self.inner.dispatch(tokens, routing, num_local_experts + self.slots), plan

    def compute(
        self, dispatched: tuple[Any, _Plan | None], matrices: Matrices, backend: Backend
    ) -> Any:
        inner, plan = dispatched
        if plan is None:
            return self.inner.compute(inner, matrices, backend)
        with record_function("dispatch"):
            own, receive = self._send_weights(matrices, plan)
        return self.inner.compute(inner, own, functools.partial(_run, backend, plan, receive))

    def combine(self, computed: Any) -> Tensor:
        return self.inner.combine(computed)

    def _plan(self, expert_ids: Tensor, per_rank: int) -> _Plan | None:
        """Gather every rank's pairs by expert, and plan. Return None if they are balanced."""
        rank, ranks, ids = self.axis.rank, self.axis.size, expert_ids.flatten()
        local = ids.new_zeros(ranks * per_rank + 1).scatter_add_(0, ids + 1, torch.ones_like(ids))
        table = local.new_empty(ranks, ranks * per_rank)
        compat.all_gather(table.flatten(), local[1:], group=self.axis.group)
        counts = self._read(table, expert_ids)
        loads = [sum(by_rank) for by_rank in zip(*counts, strict=True)]
        if not torch.is_grad_enabled() and sum(loads) < _FEWEST_PAIRS * ranks:
            return None  # as in decoding, where an expert would be sent to save a row or two
        if not (replicas := plan_replicas(loads, ranks, self.slots)):
            return None
        dropped = -1, len(ids) - sum(counts[rank])
        runs = [dropped, *local_destinations(counts, replicas, rank, self.slots)]
        on_host = torch.tensor(runs, pin_memory=not ids.is_cpu)
        slots, lengths = on_host.to(ids.device, non_blocking=True).unbind(1)
        by_expert = slots.repeat_interleave(lengths, output_size=len(ids))
        slot_ids = torch.empty_like(ids).scatter_(0, ids.int().argsort(stable=True), by_expert)

        lent, input_splits, output_splits, hosted = [], [0] * ranks, [0] * ranks, 0
        for host, expert, pairs in replicas:
            if expert // per_rank == rank:
                lent.append(expert % per_rank)
                input_splits[host] += 1
            elif host == rank:
                output_splits[expert // per_rank] += 1
                hosted += pairs
        own = rank_loads(loads, ranks, replicas)[rank] - hosted
        return _Plan(slot_ids.view_as(expert_ids), lent, input_splits, output_splits, own, hosted)

    def _read(self, table: Tensor, expert_ids: Tensor) -> list[list[int]]:
        """Copy the counts to the host. A trace on fake tensors overrides this."""
        return to_host(table)

    def _send_weights(
        self, matrices: Matrices, plan: _Plan
    ) -> tuple[Matrices, Callable[[], Matrices]]:
        """Return the local experts' matrices, and a function that waits for the replicas'."""
        send = functools.partial(all_to_all, self.axis, plan.input_splits, plan.output_splits)
        give_back = functools.partial(all_to_all, self.axis, plan.output_splits, plan.input_splits)
        own, arriving = [], []
        for weight in _stacked(matrices):
            alias, copies = _Lend.apply(weight, plan.lent)
            # A wgrad that is fused or deferred bypasses autograd, and needs the weight itself.
            bypasses = GradientSum.of(weight) is not None or matrices.matmul.deferred is not None
            own.append(weight if bypasses else alias)
            arriving.append(AsyncCollective(copies, send, give_back))

        @functools.cache
        def receive() -> Matrices:
            # The owners wait for these wgrads, so they are never deferred.
            now = [replace(one, deferred=None) for one in matrices.matmuls]
            hosted = _with_stacked(matrices, [one.wait() for one in arriving])
            return hosted._replace(matmul=now[0], out_matmul=matrices.out_matmul and now[1])

        return _with_stacked(matrices, own), receive


def _run(
    backend: Backend,
    plan: _Plan,
    receive: Callable[[], Matrices],
    tokens: Tensor,
    routing: Routing,
    own: Matrices,
) -> Tensor:
    """Run the local experts while the replicas arrive, and then the replicas."""
    ids, weights, per_rank = routing.expert_ids, routing.weights, len(own.w_out)
    pairs: tuple[int | None, int | None] = plan.own_pairs, plan.replica_pairs
    if routing.num_pairs != plan.own_pairs + plan.replica_pairs:  # it is one of several chunks
        pairs = None, None
    if not plan.replica_pairs:
        return _Attach.apply(backend(tokens, routing, own), *_stacked(receive()))
    out = backend(tokens, Routing(ids.where(ids < per_rank, -1), weights, pairs[0]), own)
    hosted = Routing((ids - per_rank).clamp(min=-1), weights, pairs[1])
    return out + backend(tokens, hosted, receive())
