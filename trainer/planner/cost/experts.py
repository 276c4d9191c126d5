"""Counts the rows that reach a rank's routed experts, and sizes the buffers that they need.

A block's trace says what its experts were given, and what they keep for each (token, expert) pair.
The formulas here spread that over the expert and expert-tensor axes, for each dispatcher.
"""

import functools
import math

import numpy as np

from meshmoe.models.config import MoEConfig
from meshmoe.models.config.fp8 import FP8_BLOCK
from meshmoe.models.kernels.sizes import CPU_BLOCK_BYTES, CPU_ROW_MULTIPLE
from meshmoe.trainer.parallel.expert.replica_plan import WORTH_BALANCING
from meshmoe.trainer.planner.cost.profile import ExpertsTrace, elements_per_expert, without_adapters
from meshmoe.trainer.planner.cost.routing import Imbalance
from meshmoe.trainer.planner.cost.setting import Block, Layer, Setting

_INDEX_BYTES = 8
_SAMPLED_TOKENS = 4096


def ranks_per_token(moe: MoEConfig, ranks: int) -> float:
    """Return how many expert ranks a token visits on average, if no expert is favoured."""
    router, local = moe.router, moe.num_experts // ranks
    if router.force_balance:
        return _visits_in_turn(moe.num_experts, moe.top_k, ranks)
    if router.num_groups > 1:
        rule = router.num_groups, router.top_groups, router.group_score
        return _visits_in_groups(moe.num_experts, moe.top_k, rule, local)
    missed = math.comb(moe.num_experts - local, moe.top_k) / math.comb(moe.num_experts, moe.top_k)
    return ranks * (1 - missed)


@functools.cache
def _visits_in_turn(experts: int, top_k: int, ranks: int) -> float:
    """With forced balance, a token's experts are consecutive."""
    local, starts = experts // ranks, range(0, experts, math.gcd(top_k, experts))
    return sum(min(ranks, (n % local + top_k - 1) // local + 1) for n in starts) / len(starts)


@functools.cache
def _visits_in_groups(experts: int, top_k: int, rule: tuple[int, int, str], local: int) -> float:
    """Group-limited routing has no short formula, so it is sampled."""
    groups, top_groups, group_score = rule
    scores = np.random.default_rng(0).random((_SAMPLED_TOKENS, groups, experts // groups))
    by_group = np.sort(scores)[..., -2 if group_score == "top2" else -1 :].sum(-1)
    scores[by_group < np.sort(by_group)[:, -top_groups, None]] = -1
    chosen = np.sort(np.argsort(scores.reshape(len(scores), -1))[:, -top_k:])
    return 1 + float((np.diff(chosen // local) > 0).sum(1).mean())


def imbalance(setting: Setting, groups: int) -> float:
    """Return the likely load of the busiest of so many groups of experts, over the mean load."""
    moe = setting.model.moe
    if moe.router.force_balance or groups == 1:
        return 1
    if (real := setting.workload.real_load) is not None:
        return real.imbalance(groups, 0).per_layer
    deviation = setting.workload.overheads.load_deviation * math.sqrt(groups / moe.num_experts)
    # The expected maximum of n normal variables is about sqrt(2 ln n) deviations above the mean.
    return min(1 + deviation * math.sqrt(2 * math.log(groups)), moe.num_experts / moe.top_k)


def rank_imbalance(setting: Setting) -> Imbalance:
    """Return the load of the busiest expert rank over the mean, with any replicas at work."""
    ranks, real = setting.layout.expert, setting.workload.real_load
    if real is not None and not setting.model.moe.router.force_balance:
        return real.imbalance(ranks, setting.spare_slots)
    likely = imbalance(setting, ranks)
    likely = min(likely, WORTH_BALANCING) if setting.spare_slots else likely
    return Imbalance(likely, likely, likely)


class ExpertLoad:
    """The routed experts of one layer on one rank, for one micro-batch with balanced routing."""

    def __init__(self, setting: Setting, layer: Layer, block: Block) -> None:
        assert block.trace.experts is not None
        layout, workload, dispatcher = setting.layout, setting.workload, setting.choice.dispatcher
        self._setting, self.trace = setting, block.trace.experts
        self.token_bytes, top_k = self.trace.token_bytes, self.trace.top_k
        self.routing_bytes = 8 * top_k  # a token's expert ids and weights, which are sent in fp32

        self.sent_token_bytes = self.token_bytes  # on the way to the experts
        if workload.fp8:
            size, blockwise = (
                self.token_bytes // workload.element,
                setting.model.fp8.recipe == "blockwise",
            )
            self.sent_token_bytes = size + 4 * (-(-size // FP8_BLOCK) if blockwise else 1)

        parameters = workload.profile.parameters(1).blocks[layer.kind]
        routed = without_adapters([one for one in parameters if "expert" in one.axes])
        width = routed[0].size_of("width")
        self.trainable = any(one.trainable for one in routed)
        self.experts = routed[0].size_of("expert") // layout.expert
        self.flops_per_row = 2 * elements_per_expert(parameters) / layout.expert_tensor
        # A GLU has three matrices, and a plain expert two.
        self.matrices = elements_per_expert(routed) * workload.element / (width * self.token_bytes)
        self._width_bytes = width * workload.element / layout.expert_tensor

        self.dispatches = layout.expert > 1 or layout.expert_tensor > 1
        self.chunks = 1
        if dispatcher == "mc2" and layout.expert > 1:
            self.chunks = workload.config.ep_plan.num_chunks
        # Expert-tensor ranks gather each other's tokens before they dispatch them.
        self.tokens = self.trace.tokens * block.scale * layout.expert_tensor
        self.rows = self.tokens * top_k  # of the grouped GEMM
        if layout.expert == 1:
            self.received = self.tokens
        elif dispatcher == "allgather":
            self.received = self.tokens * layout.expert
        elif dispatcher == "megablocks":
            self.received = self.rows
        else:
            self.received = self.tokens * ranks_per_token(setting.model.moe, layout.expert)
        self.relayed = 0.0  # the rows that the hierarchical dispatcher passes on inside the node
        if layout.has_two_hops:
            nodes = layout.size("expert_across")
            self.relayed = self.tokens * ranks_per_token(setting.model.moe, nodes)
        # With every spare slot in use, and for the owner that sends the most copies.
        self.replica_bytes = self.lent_bytes = 0.0
        if setting.spare_slots and imbalance(setting, layout.expert) > WORTH_BALANCING:
            unit = setting.units.blocks[layer.kind][1]
            stacked: float = (unit.unsharded - unit.packed * layout.expert_fsdp) * workload.element
            stacked += unit.packed_bytes * layout.expert_fsdp
            self.replica_bytes = setting.spare_slots * stacked / self.experts
            copies = max(setting.spare_slots, rank_imbalance(setting).most_lent)
            self.lent_bytes = copies * stacked / self.experts
        if workload.on_cpu and workload.low_precision:  # each expert's rows are padded
            self.rows += self.experts * self.chunks * CPU_ROW_MULTIPLE / 2
        self._received_bytes = self.received * self.token_bytes
        # On a GPU, adapted experts add their low-rank term to the rows from another such tensor.
        # With NF4, w_in is held dequantised.
        is_packed = routed[0].element_bytes not in (2, 4)
        has_adapters = any("expert" in one.axes and "rank" in one.axes for one in parameters)
        self.adapter_rows = self.dequantised = 0.0
        if not workload.on_cpu and (has_adapters or is_packed):
            self.adapter_rows = self.rows / self.chunks * self.token_bytes
        if is_packed:
            self.dequantised = math.prod(routed[0].local_shape(layout)) * workload.element
        if is_packed and workload.on_cpu:  # a block at a time
            self.dequantised *= self._cpu_block(0) / self.token_bytes / (self.rows / self.chunks)
        self._cast_bytes = 0.0  # a GEMM's operands in FP8, or the fp32 temporaries of its emulation
        if workload.fp8:
            rows = self.rows / self.chunks * self.token_bytes / workload.element
            elements = rows + math.prod(routed[0].local_shape(layout))
            self._cast_bytes = elements * (8 if workload.on_cpu else 1)

    def _scaled(self, traced: int, trace: ExpertsTrace) -> float:
        """Scale bytes from the trace, which are proportional to the rows and to the width."""
        traced_rows = trace.tokens * trace.top_k
        return traced * self.rows / traced_rows / self._setting.layout.expert_tensor

    @property
    def saved(self) -> float:
        """The bytes kept for the backward pass, with the tokens that were received."""
        saved = self._scaled(self.trace.saved, self.trace)
        if self.dispatches and saved:
            indices = _INDEX_BYTES * (3 + self.trace.top_k)
            saved += self._received_bytes + self.received * (indices + self.routing_bytes)
            saved += self.replica_bytes
        elif self._setting.workload.fp8 and saved:  # the tokens, rounded as if they had been sent
            saved += self._received_bytes
        return saved

    def deferred(self, trace: ExpertsTrace) -> float:
        """Return the bytes kept for a deferred wgrad, with the received rows and gradients."""
        if not self.trainable:
            return 0
        setting, intermediates = self._setting, self._scaled(trace.deferred, trace)
        if (
            setting.model.moe.num_shared_experts
            and setting.layout.tensor == 1
            and not self.dispatches
        ):
            return intermediates  # the shared experts keep the same tokens and gradients
        return intermediates + 2 * self._received_bytes

    @property
    def _passing_through(self) -> float:
        """The bytes of relayed rows, and of replicas in transit and their separate sums."""
        sums = self._received_bytes if self.replica_bytes else 0
        return self.relayed * self.token_bytes + self.replica_bytes + self.lent_bytes + sums

    def forward_buffers(self) -> float:
        """Return the most that the forward pass needs besides what it saves."""
        size = self.rows / self.chunks * self.token_bytes + self._received_bytes
        if self._setting.layout.expert > 1:  # the combine's buffer
            size += self._received_bytes / self.chunks
        if self._setting.workload.on_cpu:
            size += self._cpu_block(2)
        return size + self.adapter_rows + self._cast_bytes + self._passing_through

    def backward_buffers(self, gradients: float) -> tuple[float, float]:
        """Return the bytes of rows, and of the weights' `gradients`, when their sum is largest."""
        rows = self.rows / self.chunks
        grad_rows = rows * self.token_bytes + 2 * self.adapter_rows + self._cast_bytes
        if self.dispatches:
            grad_rows += self._received_bytes + self._passing_through
        unpermuted, intermediate = self._received_bytes / self.chunks, rows * self._width_bytes
        earlier_chunks = gradients if self.chunks > 1 else 0
        if self._setting.workload.on_cpu:
            block = self._cpu_block(self.matrices + 2)
            return grad_rows + max(unpermuted, block), gradients + earlier_chunks
        # After the down-projection's wgrad, and after the up-projection's.
        early = grad_rows + (self.matrices + 2) * intermediate, gradients / self.matrices
        late = grad_rows + max(unpermuted, (self.matrices - 1) * intermediate), gradients
        buffers, gradients = max(early, late, key=sum)
        return buffers, gradients + earlier_chunks

    def busiest_expert_margin(self) -> float:
        """Return what the busiest expert adds on a CPU, which never splits an expert's rows."""
        if not self._setting.workload.on_cpu:
            return 0
        busiest = imbalance(self._setting, self._setting.model.moe.num_experts)
        return self._cpu_block(self.matrices + 2, busiest) - self._cpu_block(self.matrices + 2)

    def _cpu_block(self, intermediates: float, load: float = 1) -> float:
        """Size a CPU's block of experts: its permuted tokens, and so many `[rows, W]` tensors."""
        rows = self.rows / self.chunks
        least_rows = CPU_BLOCK_BYTES / max(self.token_bytes, 2 * self._width_bytes)
        expert_rows = load * rows / self.experts
        block_rows = min(rows, max(expert_rows, least_rows + expert_rows / 2))
        return block_rows * (self.token_bytes + intermediates * self._width_bytes)
