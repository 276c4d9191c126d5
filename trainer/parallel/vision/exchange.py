"""Sends the encoder's features to the decoder's ranks, and their gradients back.

Each wave is one asynchronous all_to_all each way. All ranks start them in one order: the features
of every wave, and then the gradients of every wave.
"""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from meshmoe.models.config import Span
from meshmoe.models.vision.images import ImageFeatures
from meshmoe.trainer.parallel.pipeline.p2p import P2PHandle
from meshmoe.trainer.parallel.vision.routes import Route


class Exchange:
    """One wave's features and gradients on this rank."""

    def __init__(self, route: Route, group: dist.ProcessGroup | None, outputs: Tensor) -> None:
        """Start sending `outputs` [rows, levels, H], the results of this rank's encoder passes.

        With no `group`, no rank has anything to send.
        """
        self._route, self._group = route, group
        self._features = self._start(outputs[route.sent], route.input_splits, route.output_splits)
        self._leaves: list[Tensor] | None = None
        self._gradients: P2PHandle | None = None

    def _start(self, sent: Tensor, input_splits: list[int], output_splits: list[int]) -> P2PHandle:
        if self._group is None:
            return P2PHandle(sent)
        received = sent.new_empty(sum(output_splits), *sent.shape[1:])
        work = dist.all_to_all_single(
            received, sent, output_splits, input_splits, self._group, async_op=True
        )
        return P2PHandle(received, work)

    def features(self, *, requires_grad: bool) -> list[Tensor]:
        """Wait for the features, and return those of each of the wave's micro-batches."""
        if self._leaves is None:
            values = self._features.wait()[self._route.order]
            self._features = P2PHandle(values[:0].clone())  # frees both buffers
            parts = values.split([len(indices) for indices in self._route.indices])
            self._leaves = [part.detach().requires_grad_(requires_grad) for part in parts]
        return self._leaves

    def return_gradients(self) -> None:
        """Start the gradients' all_to_all, unless it has started."""
        if self._gradients is not None:
            return
        route, grads = self._route, self._features.tensor[:0]
        if len(route.order):
            leaves, self._leaves = self.features(requires_grad=True), []
            grads = leaves[0].new_zeros(len(route.order), *leaves[0].shape[1:])
            for leaf, rows in zip(leaves, route.order.split(list(map(len, leaves))), strict=True):
                if leaf.grad is not None:
                    grads.index_copy_(0, rows, leaf.grad)
        self._gradients = self._start(grads, route.output_splits, route.input_splits)

    def output_gradient(self) -> Tensor:
        """Wait for the gradient of `outputs`. A row's is the sum over the ranks that got it."""
        assert self._gradients is not None
        self._features.wait()
        route, received = self._route, self._gradients.wait()
        grad = received.new_zeros(route.output_rows, *received.shape[1:])
        return grad.index_copy_(0, route.owned, received[route.places].sum(0))


class Features:
    """The decoder's side of a global batch's exchanges. With no arguments, a text model's."""

    def __init__(
        self,
        waves: Sequence[tuple[Route, Exchange]] = (),
        readers: Sequence[Span] = (),
        *,
        requires_grad: bool = False,
    ) -> None:
        """`readers` are this rank's stages that take features."""
        self._by_micro_batch = [
            (exchange, slot, indices)
            for route, exchange in waves
            for slot, indices in enumerate(route.indices)
        ]
        self._readers, self._requires_grad = readers, requires_grad
        self._streams = requires_grad and len(waves) > 1
        if self._streams and not readers:  # a collective needs the ranks that send nothing too
            for _, exchange in waves:
                exchange.return_gradients()

    def of(self, micro_batch: int) -> ImageFeatures | None:
        """Wait for a micro-batch's features, if this rank reads any.

        They may be empty. They still need a gradient then, so that every rank's backward pass
        reaches the same layers, and their collectives.
        """
        if not self._readers:
            return None
        exchange, slot, indices = self._by_micro_batch[micro_batch]
        return ImageFeatures(indices, exchange.features(requires_grad=self._requires_grad)[slot])

    def after_backward(self, span: Span, micro_batch: int) -> None:
        """Return a micro-batch's gradients early, once the first stage that read them is done."""
        if self._streams and self._readers and span == self._readers[0]:
            self._by_micro_batch[micro_batch][0].return_gradients()
