"""The language-model head: from hidden states to a loss, log-probabilities or logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.config import KernelsConfig
from meshmoe.models.kernels.loss import (
    Teacher,
    VocabShard,
    soft_cap,
    summed_cross_entropy,
    token_log_probs,
)
from meshmoe.models.kernels.matmul import linear
from meshmoe.models.layers.module import Module, ParallelStyle

if TYPE_CHECKING:
    from meshmoe.models.runtime import TensorGroup

_ALIGNMENT = 8  # of a GEMM's inner dimension


@dataclass(frozen=True)
class OutputLayer:
    """The head's weight during one forward pass, and what can be computed with it.

    Each method takes hidden states [B, S, H]. With a sharded vocabulary, the tensor ranks' losses
    and log-probabilities sum to the global ones, and their logits concatenate to them.
    """

    weight: Tensor  # [local V, H]
    shard: VocabShard | None
    grads_in_forward: bool
    kernel: str
    softcap: float | None = None

    def cross_entropy(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Sum the cross-entropy over the labels [B, S] that are not ignored."""
        return summed_cross_entropy(
            hidden.flatten(0, 1),
            self.weight,
            labels.flatten(),
            self.shard,
            grads_in_forward=self.grads_in_forward,
            kernel=self.kernel,
            softcap=self.softcap,
        )

    def distillation(self, hidden: Tensor, labels: Tensor, teacher: Teacher) -> Tensor:
        """Sum the teacher's mix of the cross-entropy and the KL divergence, over the labels."""
        flat = hidden.flatten(0, 1), self.weight, labels.flatten(), self.shard
        options = {"grads_in_forward": self.grads_in_forward, "softcap": self.softcap}
        return summed_cross_entropy(*flat, **options, teacher=teacher)  # type: ignore[arg-type]

    def log_probs(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Return each label's log-probability [B, S], or 0 where it is ignored."""
        flat = hidden.flatten(0, 1), self.weight, labels.flatten()
        return token_log_probs(*flat, self.shard, self.softcap).view(labels.shape)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits [B, S, local V] in fp32, without the vocabulary's padding."""
        weight = self.weight if self.shard is None else self.weight[: self.shard.rows]
        return soft_cap(linear(hidden, weight).float(), self.softcap)


# (output layer, hidden states, labels) -> what the head returns
LossFunction = Callable[[OutputLayer, Tensor, Tensor], Tensor]


class Head(Module):
    """The output layer and the loss in one module, so that no caller has to hold the logits.

    The objective's loss runs inside `forward`, where FSDP has gathered the weight and sequence
    parallelism the tokens.
    """

    parallel_style = ParallelStyle(tensor="head", fp32_output=True)
    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        vocabulary: int,
        hidden: int,
        *,
        tied: bool,
        bias: bool = False,
        divisor: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        super().__init__()
        self.vocabulary, self.divisor, self.softcap = vocabulary, divisor, softcap
        self.shard: VocabShard | None = None  # None: its rows are exactly the vocabulary
        self.kernels = KernelsConfig()
        self.grads_in_forward = True  # saves a matmul, but holds a weight gradient until backward
        if not tied:
            self.declare("weight", {"vocabulary": vocabulary, "hidden": hidden})
        self.register_parameter("bias", None)
        if bias:
            self.declare("bias", {"vocabulary": vocabulary}, constant=0.0)

    def shard_vocabulary(self, local_rows: int, group: "TensorGroup") -> None:
        """Work out which tokens this rank's `local_rows` rows are, and which rows are padding."""
        first = group.rank * local_rows
        rows = min(max(self.vocabulary - first, 0), local_rows)

        def reduce_lse(local_lse: Tensor) -> Tensor:
            return group.all_gather(local_lse[None]).logsumexp(0)

        if group.size > 1:
            self.shard = VocabShard(first, rows, reduce_lse)
        elif rows < local_rows:
            self.shard = VocabShard(first, rows, None)

    def forward(
        self,
        x: Tensor,
        labels: Tensor | None,
        embedding: Tensor | None,
        loss: LossFunction = OutputLayer.cross_entropy,
    ) -> Tensor:
        """Return the `loss`, or without labels the logits. A tied head is given the `embedding`."""
        weight = (self.weight if embedding is None else embedding).to(x.dtype)
        if self.bias is not None:  # as the weight of a constant input, it needs no other kernel
            bias = F.pad(self.bias.to(x.dtype)[:, None], (0, _ALIGNMENT - 1))
            x, weight = F.pad(x, (0, _ALIGNMENT), value=1.0), torch.cat([weight, bias], 1)
        if self.divisor != 1:
            x = x / self.divisor
        options = self.shard, self.grads_in_forward, self.kernels.loss, self.softcap
        output = OutputLayer(weight, *options)
        return output.logits(x) if labels is None else loss(output, x, labels)
