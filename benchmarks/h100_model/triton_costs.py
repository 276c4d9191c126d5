"""What a Triton launch costs, from its arguments.

A kernel moves each tensor argument once, and twice if it works in place. A kernel with a `tl.dot`
is a GEMM, and needs a row in `_FLOPS_PER_ROW`. The experts' buffers have room for the worst
routing, and only their rows that hold a (token, expert) pair are counted.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from benchmarks.h100_model import costs
from tests.pretend.interpreter import tensors_in

Arguments = dict[str, Any]

_FLOPS_PER_ROW: dict[str, Callable[[Arguments], int]] = {
    "_glu_kernel": lambda a: 2 * a["H"] * a["PARTS"] * a["W"],
    "_glu_backward_kernel": lambda a: 2 * a["H"] * a["W"],
    "_matmul_kernel": lambda a: 2 * a["DEPTH"] * a["N"],
    "_wgrad_kernel": lambda a: 2 * a["M"] * a["N"],
}
_UPDATED = "weights", "firsts", "first_scales", "seconds", "second_scales"
_IN_PLACE: dict[str, Callable[[Arguments], list[Tensor]]] = {
    "_grad_logits_kernel": lambda a: [a["logits"]],
    "_wgrad_kernel": lambda a: [a["out"]] if a["accumulate"] else [],
    "_update_kernel": lambda a: [a[name] for name in _UPDATED if a[name] is not None],
    # A weight's columns are too long for a second sweep to find them in the L2 cache.
    "_cast_kernel": lambda a: [a["x"]] if a["column_stride"] > 1 and not a["BLOCKWISE"] else [],
}


class TritonCosts:
    """Prices Triton launches. It remembers the size of the experts' buffers between launches."""

    def __init__(self, pairs: int) -> None:
        """`pairs` is how many (token, expert) pairs one call of the experts computes."""
        self._pairs, self._buffer_rows = pairs, 0

    def bytes_moved(self, kernel: Any, arguments: Arguments) -> float:
        """Return the bytes that a launch reads and writes."""
        if arguments.get("slot_of_row") is not None:
            self._buffer_rows = len(arguments["slot_of_row"])
        again = _IN_PLACE.get(kernel.__name__, lambda _: [])(arguments)
        tensors = [*tensors_in(arguments.values()), *again]
        return sum(costs.bytes_of([tensor]) * self._used(tensor) for tensor in tensors)

    def _used(self, tensor: Tensor) -> float:
        """Return the fraction of a tensor that is touched. Only the experts' buffers have slack."""
        rows = tensor.shape[:-1].numel() if tensor.ndim > 1 else tensor.numel()
        return self._pairs / rows if rows == self._buffer_rows > self._pairs else 1

    def launch(self, kernel: Any, arguments: Arguments) -> costs.Launch:
        """Return the cost of one launch."""
        size = self.bytes_moved(kernel, arguments)
        if kernel.__name__ in _FLOPS_PER_ROW:
            flops = self._pairs * _FLOPS_PER_ROW[kernel.__name__](arguments)
            return costs.matmul("grouped GEMM", flops, costs.GROUPED_FLOPS, size)
        if kernel.__name__ == "_fp8_matmul_kernel":
            per_row = 2 * arguments["DEPTH"] * arguments["N"]
            if arguments["tiles"] is None:
                flops, kind, rate = (
                    arguments["num_rows"] * per_row,
                    "dense matmul",
                    costs.DENSE_FLOPS,
                )
            else:
                flops, kind, rate = self._pairs * per_row, "grouped GEMM", costs.GROUPED_FLOPS
            return costs.matmul(kind, flops, costs.FP8_GAIN * rate, size)
        if "tl.dot(" in inspect.getsource(kernel.fn):
            raise KeyError(f"{kernel.__name__} has a tl.dot, and no row in _FLOPS_PER_ROW")
        contiguous = all(tensor.is_contiguous() for tensor in tensors_in(arguments.values()))
        return costs.memory_bound(size, 1 if contiguous else costs.STRIDED)
