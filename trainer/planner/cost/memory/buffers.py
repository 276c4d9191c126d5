"""Sizes the buffers that lie outside a block's trace: those of FSDP, and those of the loss."""

import operator
from typing import NamedTuple

from meshmoe.trainer.planner.cost.experts import rank_imbalance
from meshmoe.trainer.planner.cost.setting import Part, Setting, UnitSize

_LEAST_MARGIN = 0.2
_FP32_LOGITS = {"lm": 1, "dpo": 4, "distill": 4}  # the copies of a chunk's that each loss holds


class Bytes(NamedTuple):
    """An amount of memory, or a change in it, by what it holds. The fields are JSON keys."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    gathered: float = 0  # FSDP's unsharded weights
    activations: float = 0
    dispatch: float = 0  # what grows with the rows that the routed experts receive
    logits: float = 0
    pipeline: float = 0
    margin: float = 0  # what imbalanced routing may add

    def plus(self, other: "Bytes", times: float = 1) -> "Bytes":
        more = other if times == 1 else [size * times for size in other]
        return tuple.__new__(Bytes, map(operator.add, self, more))  # the search's hottest line

    def minus(self, other: "Bytes") -> "Bytes":
        return tuple.__new__(Bytes, map(operator.sub, self, other))


class Margin:
    """Allows for imbalanced routing, so that the peak is the moment that may need the most."""

    def __init__(self, setting: Setting) -> None:
        busiest = rank_imbalance(setting)
        # Under recompute one layer's rows are alive at a time, and a stage has only some layers.
        holds_all = setting.choice.recompute.kind != "full" and setting.layout.pipeline == 1
        extra = (busiest.fullest_rank if holds_all else busiest.worst_layer) - 1
        # The fraction by which the rows that reach a rank may exceed the mean.
        self.extra_rows = max(extra, _LEAST_MARGIN) if extra else 0

    def total(self, level: Bytes) -> float:
        return sum(level) + self.extra_rows * level.dispatch


class BackwardPass(NamedTuple):
    """Which of a step's backward passes this is, and what FSDP does with its gradients."""

    is_first: bool
    reduces: bool
    accumulates: bool  # into unsharded gradients that an earlier pass has left
    reshards: bool  # the units that have stayed gathered are freed

    @staticmethod
    def of(setting: Setting, *, is_first: bool, is_last: bool) -> "BackwardPass":
        keeps = setting.choice.keep_gathered
        reshards = is_last or not keeps
        reduces = reshards and not setting.defers_wgrad
        return BackwardPass(is_first, reduces, keeps and not is_first, reshards)


class UnitBytes:
    """The bytes of one FSDP unit's buffers. Outside FSDP, only `gradient` and `state` are not 0."""

    def __init__(self, part: Part, unit: UnitSize) -> None:
        workload, sharding = part.workload, part.sharding(unit)
        self.in_fsdp = not sharding.resident
        self.element = workload.gather_element if self.in_fsdp else workload.element
        self.gradient = unit.trainable * self.element  # as autograd produces it
        self.unsharded = 0.0  # the gathered weights
        self.gather_buffer = 0.0  # the all-gather's output, from which they are copied
        self.stays_gathered = 0.0  # between the forward and the backward pass
        self.reduce_input = 0.0  # also the size of a gradient accumulated over micro-batches
        self.reduce_output = 0.0
        self.all_reduce_buffer = 0.0  # between replicas
        self.gradient_shard = 0.0  # which FSDP allocates again in each step

        on_device = 0 if workload.offloaded else 1
        weights = on_device * unit.stored_bytes
        trained = on_device * workload.master_element * unit.trainable_shard
        if workload.config.objective.kind == "dpo":  # the reference's copy of what is trained
            weights += trained
        states = on_device * (1 - workload.offloaded_state) * unit.optimizer_bytes
        self.state = Bytes(weights=weights, optimizer=states)
        if not self.in_fsdp:
            working_copy = 2 * unit.masters if workload.low_precision and not sharding.reuses else 0
            if workload.master_element == 2 and workload.machine.precision != "bf16":
                working_copy += workload.element * unit.trainable_shard
            self.state = self.state.plus(Bytes(working_copy, trained))
            return
        self.gradient_shard = trained
        self.unsharded = unit.gathered_bytes(workload.gather_element) * sharding.shards
        if sharding.reuses:  # it is gathered before the first pass, and stays so past the last
            self.state = self.state.plus(Bytes(weights=-2 * unit.masters, gathered=self.unsharded))
            self.unsharded = 0
        if sharding.shards > 1:
            self.gather_buffer = self.unsharded
        if unit.root or not sharding.reshards:
            self.stays_gathered = self.unsharded
        self.reduce_output = unit.trainable_shard * workload.reduce_element
        self.reduce_input = self.reduce_output * sharding.shards
        if sharding.replicas > 1:
            self.all_reduce_buffer = self.reduce_output
        if workload.reduce_element != workload.master_element:  # the result is then cast
            self.reduce_output += workload.master_element * unit.trainable_shard
        if sharding.shards == 1 and sharding.replicas > 1:  # FSDP divides by 1, into a copy
            self.reduce_output += self.reduce_input

    @property
    def regathered(self) -> float:
        """The weights that are gathered only while the unit runs."""
        return self.unsharded - self.stays_gathered

    def keeps_new_gradient(self, backward: BackwardPass) -> bool:
        """Return whether autograd's gradient stays until the unit's backward pass ends."""
        added_in_place = backward.accumulates and self.gradient >= self.reduce_input
        return self.in_fsdp and not added_in_place

    def reduction(self, backward: BackwardPass, freed: float) -> Bytes:
        """Return the peak of the reduce-scatter, which first copies the gradients to one buffer."""
        copying, reducing = self.reduce_input, self.reduce_output
        if not backward.accumulates:
            copying += self.gradient
            reducing += self.reduce_input
        return Bytes(gradients=max(copying, reducing) - freed, gathered=-self.stays_gathered)

    def after_backward(self, backward: BackwardPass, *, deferred: bool) -> Bytes:
        """Return what a finished backward pass has changed."""
        if deferred:
            gradients = 0.0
        elif not backward.reduces:
            gradients = 0 if backward.accumulates else self.reduce_input
        elif backward.accumulates:
            gradients = self.gradient_shard - self.reduce_input
        else:
            gradients = self.gradient_shard if backward.is_first else 0
        return Bytes(gradients=gradients, gathered=-self.stays_gathered if backward.reshards else 0)


class HeadBytes(NamedTuple):
    """The memory of the final norm and the chunked cross-entropy, for one micro-batch."""

    saved: float = 0
    forward: float = 0  # on top of what is saved
    backward: float = 0  # likewise, and with the weight's gradient

    @staticmethod
    def of(setting: Setting) -> "HeadBytes":
        """Each MTP layer runs the head again, and saves four hidden states before its block."""
        one, depth = HeadBytes._of_one_pass(setting), setting.model.mtp.num_layers
        return one._replace(saved=one.saved + depth * (one.saved + 4 * setting.hidden_bytes))

    @staticmethod
    def _of_one_pass(setting: Setting) -> "HeadBytes":
        workload, head = setting.workload, setting.units.head
        hidden, gathered = setting.hidden_bytes, setting.gathered_hidden_bytes
        chunk = min(setting.tokens, setting.loss_chunk)
        logits = chunk * head.unsharded // setting.model.hidden_size
        workspace = (
            4 * _FP32_LOGITS[workload.config.objective.kind] * logits + chunk * setting.token_bytes
        )
        if setting.model.logit_softcap:  # its derivative
            workspace += workload.element * logits
        grad_input = gathered
        if workload.low_precision:  # the logits and each chunk's wgrad come in 16 bits first
            workspace += 2 * logits + 2 * head.trainable
            grad_input *= 4  # it is scaled in fp32
        grad_weight = 4 * head.trainable
        if setting.recomputes_logits:
            return HeadBytes(hidden + gathered, workspace, workspace + gathered + grad_weight)
        forward = workspace + gathered + (hidden if setting.sequence_parallel else 0)
        backward = workload.element * head.trainable + grad_input
        return HeadBytes(hidden + gathered + grad_weight, forward, backward)
