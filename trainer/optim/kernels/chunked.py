"""The low-precision update in plain torch, a few million elements at a time."""

from torch import Tensor

from meshmoe.trainer.config.train import UPDATE_ELEMENTS
from meshmoe.trainer.optim.kernels.update import Chunk, Update
from meshmoe.trainer.optim.rounding import noise
from meshmoe.trainer.optim.state import Stored


def _apply_rule(step: Update, grad: Tensor, weight: Tensor, *states: Tensor) -> list[Tensor]:
    """Return the new weight and states. All tensors are fp32."""
    grad_factor, _, _, first_factor, second_factor = step.on_device
    grad = grad * grad_factor
    if step.rule == "sgd":
        grad = grad + weight * step.weight_decay
        momenta = [momentum * step.beta1 + grad for momentum in states]
        return [weight - (momenta[0] if momenta else grad) * step.lr, *momenta]
    first = states[0] + (grad - states[0]) * (1 - step.beta1)
    if step.rule == "nesterov":
        return [grad + (first - grad) * step.beta1, first]
    second = states[1] * step.beta2 + grad * grad * (1 - step.beta2)
    ratio = first * first_factor / (second.sqrt() * second_factor + step.eps)
    return [weight - (ratio + weight * step.weight_decay) * step.lr, first, second]


def update(step: Update, chunk: Chunk) -> None:
    """Update the chunk in place, or leave it as it is if the step is skipped."""
    skipped, updates = step.on_device[1] != 0, step.on_device[2]
    for start in range(0, len(chunk.weight), UPDATE_ELEMENTS):
        stop = start + UPDATE_ELEMENTS
        stored = [one.span(start, stop) for one in (Stored(chunk.weight), *chunk.states)]
        grad = chunk.grad[start:stop].float()
        results = _apply_rule(step, grad, *(one.decode() for one in stored))
        indices = chunk.indices.span(chunk.start + start, len(grad), grad.device)
        for one, key, result in zip(stored, chunk.keys, results, strict=True):
            rounded = one.encoded(result, noise(key, updates, indices))
            for tensor, new in zip(one.tensors, rounded.tensors, strict=True):
                tensor.copy_(tensor.where(skipped, new))
