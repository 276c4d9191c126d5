"""A weight's gradient over a whole step, in fp32 memory that is allocated once."""

from torch import Tensor

_CPU_PIECE = 1 << 17
_ATTRIBUTE = "gradient_sum"


def _add(total: Tensor, grad: Tensor) -> None:
    if not total.is_cpu or total.dtype == grad.dtype:
        total += grad
        return
    # A CPU first makes a widened copy of the whole operand. That of a piece stays in cache.
    pieces = total.view(-1).split(_CPU_PIECE), grad.reshape(-1).split(_CPU_PIECE)
    for piece, more in zip(*pieces, strict=True):
        piece += more


def write_product(total: Tensor, left: Tensor, right: Tensor, *, first: bool) -> None:
    """Add left @ right to `total`, or if it is the first term, replace whatever is there."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=0 if first else 1)
    elif first:
        total.copy_(left @ right)
    else:
        _add(total, left @ right)


class GradientSum:
    """A kernel that finds one on its weight may write there, and give autograd no gradient."""

    def __init__(self, total: Tensor) -> None:
        self.total = total
        self._stale = True

    def attach(self, weight: Tensor) -> None:
        """Take all of this weight's gradients. It is not passed on to a view or a cast of it."""
        setattr(weight, _ATTRIBUTE, self)
        weight.register_post_accumulate_grad_hook(self._take)

    @staticmethod
    def of(weight: Tensor) -> "GradientSum | None":
        return getattr(weight, _ATTRIBUTE, None)

    def restart(self) -> None:
        """The next term replaces the sum, which saves a pass that would fill it with zeros."""
        self._stale = True

    def claim(self) -> bool:
        """For a caller that is about to write a term to all of it: whether that is the first."""
        first, self._stale = self._stale, False
        return first

    def _take(self, weight: Tensor) -> None:
        if weight.grad is None:
            return
        if self.claim():
            self.total.copy_(weight.grad)
        else:
            _add(self.total, weight.grad)
        weight.grad = None
