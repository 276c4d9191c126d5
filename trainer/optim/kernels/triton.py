"""The low-precision update as one Triton kernel. `chunked.py` is its reference."""

from typing import Any

import triton
import triton.language as tl

from meshmoe.trainer.config.train import STATE_BLOCK
from meshmoe.trainer.optim.kernels.update import Chunk, Update
from meshmoe.trainer.optim.state import MIN_SCALE

_BLOCKS_PER_PROGRAM = 128
_BLOCK, _MIN_SCALE = tl.constexpr(STATE_BLOCK), tl.constexpr(MIN_SCALE)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _round_to_bf16(x: tl.tensor, noise_16: tl.tensor) -> tl.tensor:
    upper = (x.to(tl.uint32, bitcast=True) + noise_16) >> 16
    return upper.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _expand(code: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    return code * tl.abs(code) if SIGNED else (code * code) * (code * code)


@triton.jit
def _decode(values: tl.tensor, scales: tl.tensor, blocks: tl.tensor, count: int) -> tl.tensor:
    at = blocks * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    x = tl.load(values + at, mask=at < count, other=0).to(tl.float32)
    if scales is not None:
        SIGNED: tl.constexpr = values.dtype.element_ty == tl.int8
        scale = tl.load(scales + blocks, mask=blocks * _BLOCK < count, other=0).to(tl.float32)
        x = _expand(x, SIGNED) * (scale * (1 / 127**2 if SIGNED else 1 / 255**4))
    return x


@triton.jit
def _encode(
    values: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tensor,
    count: int,
    x: tl.tensor,
    indices: tl.tuple,
    seed: tl.tensor,
) -> None:
    """Store x rounded. `indices` are the global ones of each element, and of each block's first."""
    at, noise = blocks * _BLOCK + tl.arange(0, _BLOCK)[None, :], _mix(indices[0] ^ _mix(seed))
    if scales is not None:
        SIGNED: tl.constexpr = values.dtype.element_ty == tl.int8
        TOP: tl.constexpr = 127.0 if SIGNED else 255.0
        magnitude = tl.abs(x)
        largest = tl.maximum(tl.max(magnitude, 1, keep_dims=True), _MIN_SCALE)
        scale = _round_to_bf16(largest, _mix(indices[1] ^ _mix(seed)) & 0xFFFF)
        tl.store(scales + blocks, scale, mask=blocks * _BLOCK < count)
        level = magnitude * ((127.0**2 if SIGNED else 255.0**4) / scale.to(tl.float32))
        code = tl.floor(tl.sqrt(level) if SIGNED else tl.sqrt(tl.sqrt(level)))
        low, high = _expand(code, SIGNED), _expand(code + 1, SIGNED)
        uniform = ((noise >> 16).to(tl.float32) + 0.5) * 2.0**-16
        code = tl.where(level - low > uniform * (high - low), code + 1, code)
        code = tl.where((code < TOP) & (magnitude < largest), code, TOP)
        if SIGNED:
            code = tl.where(x < 0, -code, code)
        else:
            code = tl.where(x > 0, tl.maximum(code, 1.0), code)
        tl.store(values + at, code.to(tl.int32), mask=at < count)
    elif values.dtype.element_ty == tl.bfloat16:
        tl.store(values + at, _round_to_bf16(x, noise >> 16), mask=at < count)
    else:
        tl.store(values + at, x, mask=at < count)


_VARYING = ["weight_key", "first_key", "second_key", "start", "base", "run", "stride"]


@triton.jit(do_not_specialize=_VARYING)
def _update_kernel(
    grads: tl.tensor,
    weights: tl.tensor,
    firsts: tl.tensor,
    first_scales: tl.tensor,
    seconds: tl.tensor,
    second_scales: tl.tensor,
    on_device: tl.tensor,
    weight_key: tl.tensor,
    first_key: tl.tensor,
    second_key: tl.tensor,
    count: int,
    start: int,
    base: int,
    run: int,
    stride: int,
    lr: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    rest1: float,
    rest2: float,
    eps: float,
    RULE: tl.constexpr,
    ALIGNED_RUNS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Decode BLOCKS blocks of each tensor, apply the rule, and store them rounded."""
    if tl.load(on_device + 1) != 0:
        return
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    grad = _decode(grads, None, blocks, count) * tl.load(on_device)
    weight = _decode(weights, None, blocks, count)
    if RULE == "sgd":
        grad += weight * weight_decay
        if firsts is not None:
            first = _decode(firsts, first_scales, blocks, count) * beta1 + grad
            grad = first
        weight -= grad * lr
    else:
        first = _decode(firsts, first_scales, blocks, count)
        first += (grad - first) * rest1
        if RULE == "nesterov":
            weight = grad + (first - grad) * beta1
        else:
            second = _decode(seconds, second_scales, blocks, count) * beta2 + grad * grad * rest2
            denominator = tl.sqrt(second) * tl.load(on_device + 4) + eps
            weight -= (first * tl.load(on_device + 3) / denominator + weight * weight_decay) * lr

    local, columns = start + blocks * _BLOCK, tl.arange(0, _BLOCK)[None, :]
    of_block = (base + local // run * stride + local % run).to(tl.uint32)
    if ALIGNED_RUNS:  # which spares each element a 64-bit division
        of_each = of_block + columns.to(tl.uint32)
    else:
        of_each = (base + (local + columns) // run * stride + (local + columns) % run).to(tl.uint32)
    indices = of_each, of_block
    seed = tl.load(on_device + 2).to(tl.uint32) * 0x9E3779B9
    _encode(weights, None, blocks, count, weight, indices, seed + weight_key.to(tl.uint32))
    if firsts is not None:
        _encode(firsts, first_scales, blocks, count, first, indices, seed + first_key.to(tl.uint32))
    if seconds is not None:
        seed += second_key.to(tl.uint32)
        _encode(seconds, second_scales, blocks, count, second, indices, seed)


def update(step: Update, chunk: Chunk) -> None:
    """Update the chunk in place, or leave it as it is if the step is skipped."""
    count, missing = len(chunk.weight), 2 - len(chunk.states)
    states: list[Any] = [tensor for state in chunk.states for tensor in state]
    _update_kernel[(triton.cdiv(count, _BLOCKS_PER_PROGRAM * STATE_BLOCK),)](
        *(chunk.grad, chunk.weight, *states, *[None, None] * missing, step.on_device),
        *(*chunk.keys, *[0] * missing, count, chunk.start, *chunk.indices),
        *(step.lr, step.weight_decay, step.beta1, step.beta2, 1 - step.beta1, 1 - step.beta2),
        *(step.eps, step.rule, chunk.indices.run % STATE_BLOCK == 0, _BLOCKS_PER_PROGRAM),
        num_warps=8,
        enable_fp_fusion=False,  # each variant must round alike, as a layout picks the variant
    )
