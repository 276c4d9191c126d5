"""The bytes that one layer keeps of one micro-batch, and those that it needs for a moment."""

from typing import NamedTuple

from meshmoe.models.kernels.sizes import CPU_BLOCK_BYTES, loss_chunk
from meshmoe.trainer.planner.cost.shapes import Layer, Setting

_INDEX = 8
PUT_OFF_ANEW = 0.6  # of what the experts put off, the share that was not saved before


class Saved(NamedTuple):
    attention: float  # with the layer's input
    rest: float  # the second norm, the router, and dense or shared experts
    routed: float  # what reaches this rank's experts, and their first product


def saved(setting: Setting, layer: Layer) -> Saved:
    """Without full recompute, or after its second forward pass."""
    cheap = layer.recompute != "selective"  # whether a norm's or an activation's result is kept
    stream, gathered = setting.stream * setting.row, setting.tokens * setting.row
    normed = gathered * (cheap or setting.split)
    attention = stream + normed + _attention(setting, cheap)
    if not layer.sparse:
        rest = stream + normed + _feed_forward(setting, setting.model.dense_width, cheap)
        return Saved(attention, rest, 0)
    moe, tensor, routed = setting.model.moe, setting.layout.tensor, setting.routed
    rest = stream + routed * setting.row * (cheap or (tensor > 1 and not setting.split))
    rest += routed * (8 * moe.num_experts + 20 * moe.top_k)
    rest += 8 * routed * setting.model.hidden_size * bool(moe.router.jitter)
    if moe.num_shared_experts:
        rest += _feed_forward(setting, setting.model.shared_width, cheap)
        rest += gathered * ((tensor > 1) + moe.shared_expert_gate)
    hidden = setting.rows * (1 + moe.gated) * setting.width * setting.shapes.element
    indexes = _INDEX * (3 * setting.pairs + setting.arrived * (1 + moe.top_k))
    if setting.travels:
        indexes += setting.arrived * (setting.row + 2 * _INDEX + 8 * moe.top_k)
    return Saved(attention, rest, hidden + indexes)


def _feed_forward(setting: Setting, width: int, cheap: bool) -> float:
    one = setting.tokens * width // setting.layout.tensor * setting.shapes.element
    return one * (1 + setting.model.moe.gated + cheap)


def _attention(setting: Setting, cheap: bool) -> float:
    model, layout, shapes = setting.model, setting.layout, setting.shapes
    size = setting.head_size
    queries, keys, repeated = (n * size for n in (setting.heads, setting.groups, setting.repeated))
    swapped, ring = layout.ulysses > 1, layout.ring > 1
    out, wide = queries, 0  # elements of a token: in the run's precision, and in fp32
    if model.latent.kv_rank:
        before = ((model.latent.q_rank or 0) + model.latent.kv_rank) * (1 + cheap)
        core = 3 * queries
        if model.value_size < size:
            out += setting.heads * model.value_size * (not swapped)
        elif not (swapped or ring):  # the values are a view of a wider product
            core += setting.heads * (model.head_size - model.rotary_dim)
    elif model.qk_norm == "none":
        before, core = 0, queries + 2 * keys
    else:
        if model.qk_norm == "all_heads" and layout.tensor > 1:
            cheap, wide = True, (queries + keys) * (1 + (shapes.element == 2))
        before, core = queries + 2 * keys, queries * cheap + keys * (2 if ring else cheap)
    if swapped:
        core = queries + 2 * repeated * (1 + ring)
        out += setting.heads * model.value_size
    masks = 0.0
    if not ring:
        cut = shapes.on_cpu and shapes.separates_documents  # and the pieces' results are joined
        masks = shapes.windowed * _windowed(setting, queries, repeated, cut)
        out += queries * cut * (not swapped and model.value_size == size)
    elements = before + core + out + masks
    return setting.tokens * (elements * shapes.element + 4 * (wide + 3 * setting.heads))


def _windowed(setting: Setting, queries: int, keys: int, cut: bool) -> float:
    """What a sliding window adds for each token: every head's own keys, a copy, and the masks."""
    length, window = setting.shapes.config.train.seq_length, setting.model.sliding_window or 0
    if setting.shapes.separates_documents and not cut:
        return 0
    masks = length * min(length, window + 1024) / setting.tokens
    return masks + 2 * queries * (queries > keys) + queries * (setting.layout.ulysses == 1)


def attention_backward(setting: Setting) -> float:
    """On top of what was saved."""
    element, size, layout = setting.shapes.element, setting.head_size, setting.layout
    queries, keys = (n * size * setting.tokens for n in (setting.heads, setting.repeated))
    gradients = (2 * queries + 2 * keys) * element
    if layout.ring > 1:  # sums in fp32, and blocks that are on their way
        gradients += 4 * queries + (3 * 4 + 2 * element) * 2 * keys
    return gradients + setting.stream * setting.row


def feed_forward_backward(setting: Setting, width: int) -> float:
    one = setting.tokens * width // setting.layout.tensor * setting.shapes.element
    return one * (2 + setting.model.moe.gated) + setting.stream * setting.row


def experts_forward(setting: Setting) -> float:
    results = setting.rows / setting.chunks * setting.row
    sent = setting.arrived * setting.row * (1 + (setting.layout.expert > 1) / setting.chunks)
    return results + sent + _block(setting, 1, 2) * setting.shapes.on_cpu


def experts_backward(setting: Setting, gradients: float) -> tuple[float, float]:
    """Of rows, and of the weights' `gradients`, as the sum of the two is largest."""
    rows, arrived = setting.rows / setting.chunks, setting.arrived * setting.row
    come, collected = arrived * setting.travels, arrived / setting.chunks
    narrow, parts = rows * setting.width * setting.shapes.element, 1 + setting.model.moe.gated
    earlier = gradients * (setting.chunks > 1)
    results = come + rows * setting.row
    if setting.shapes.on_cpu:
        return results + max(collected, _block(setting, 1, 3 + parts)), gradients + earlier
    opening = results + (3 + parts) * narrow, gradients / (1 + parts) + earlier
    closing = results + max(collected, parts * narrow), gradients + earlier
    return max(opening, closing, key=sum)


def busiest_block(setting: Setting) -> float:
    """What the busiest expert adds to the backward pass on a CPU, which takes it in one piece."""
    narrow, busiest = 4 + setting.model.moe.gated, setting.busiest(setting.model.moe.num_experts)
    return (
        _block(setting, 1, narrow, busiest) - _block(setting, 1, narrow)
    ) * setting.shapes.on_cpu


def _block(setting: Setting, wide: int, narrow: int, busiest: float = 1) -> float:
    """So many tensors of a CPU's block of experts, of the hidden size and of the width."""
    width, rows = setting.width * setting.shapes.element, setting.rows / setting.chunks
    least, each = CPU_BLOCK_BYTES / max(setting.row, 2 * width), busiest * rows / setting.experts
    return min(rows, max(each, least + each / 2)) * (wide * setting.row + narrow * width)


def put_off(setting: Setting, layer: Layer) -> tuple[float, float]:
    """What waits for the weights' gradients: of the linear maps, and of the routed experts."""
    model, moe, tensor = setting.model, setting.model.moe, setting.layout.tensor
    hidden, heads = model.hidden_size, setting.heads
    elements = 2 * hidden + heads * model.value_size
    if rank := model.latent.kv_rank:
        elements += 2 * (model.latent.q_rank or 0) + 2 * rank
        elements += heads * (2 * model.head_size - model.rotary_dim + model.value_size)
    else:
        elements += (heads + 2 * setting.groups) * model.head_size
    if width := model.shared_width if layer.sparse else model.dense_width:
        elements += 2 * hidden + (2 + moe.gated) * width // tensor
    linear = setting.tokens * elements * setting.shapes.element
    if not layer.sparse:
        return linear, 0
    narrow = setting.rows * (2 + moe.gated) * setting.width * setting.shapes.element
    views = bool(width) and tensor == 1 and not setting.travels  # of the shared experts' own
    return linear, narrow + 2 * setting.arrived * setting.row * (not views)


class Head(NamedTuple):
    saved: float
    forward: float
    backward: float  # on top of what was saved, and with the weight's gradient


def head(setting: Setting) -> Head:
    element, hidden = setting.shapes.element, setting.model.hidden_size
    weights, narrow = setting.units["first"].whole, element == 2
    chunk = min(setting.tokens, loss_chunk(on_cpu=setting.shapes.on_cpu))
    logits = (
        chunk * weights // hidden * (4 + 2 * narrow) + 2 * narrow * weights + chunk * setting.row
    )
    tokens, stream = setting.tokens * setting.row, setting.stream * setting.row
    gpipe = setting.choice.stages.schedule == "gpipe"
    if gpipe or setting.shapes.machine.precision == "fp16":  # it makes the logits twice
        return Head(stream + tokens, logits, logits + tokens + 4 * weights)
    again = element * weights + tokens * (1 + 3 * narrow)
    return Head(stream + tokens + 4 * weights, logits + tokens + stream * setting.split, again)
