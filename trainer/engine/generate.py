"""Samples text from a model: a sharded one at the end of a run, or one in this process."""

import time
from collections.abc import Collection, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.launch.watchdog import note_progress
from meshmoe.models.attention.mixer import KVCache
from meshmoe.models.attention.rope import uses_long_factors
from meshmoe.models.decoder import Decoder
from meshmoe.models.vision.images import Image
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.micro_batch import local_micro_batch
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.parallel.model import ShardedModel

_TEMPERATURE = 0.7
_STOP = -1


def _logits_at(model: ShardedModel, row: Tensor, position: int) -> Tensor:
    """Return the logits [V] at `position`, at least on rank 0.

    Other ranks may hold that position, the head, or a shard of the vocabulary.
    """
    meshes, layout = model.meshes, model.meshes.layout
    batch = Batch(row, row, torch.ones_like(row, dtype=torch.bool), row.new_zeros(1))
    micro_batch = local_micro_batch(model, batch)
    local_logits = model.forward(micro_batch._replace(labels=None))
    if local_logits is not None and layout.size("data") == dist.get_world_size():
        return local_logits[0, position]
    logits = torch.zeros(model.meta_model.config.vocab_size or 0, device=meshes.device)
    head = next(filter(None, (module.standard_head() for module in model.modules())), None)
    if local_logits is not None and meshes["data"].rank == 0:
        first = head.shard.first if head and head.shard else 0
        at_position = local_logits[0, micro_batch.context.positions[0] == position]
        logits[first : first + local_logits.shape[2]] = at_position.sum(0)  # zeros, if not local
    dist.all_reduce(logits)
    return logits


def generate_sharded(
    model: ShardedModel,
    prompt: list[int],
    *,
    count: int,
    window: int,
    vocabulary: int,
    seed: int,
    seconds: float,
) -> list[int]:
    """Sample up to `count` tokens from a sharded model. Every rank must call it; rank 0 draws."""
    device, generator = model.meshes.device, torch.Generator().manual_seed(seed % 2**63)
    tokens, deadline = list(prompt), time.monotonic() + seconds
    with model.inference():
        for _ in range(count):
            # Pad to one shape, so that no kernel has to be chosen or compiled again.
            recent = tokens[-window:]
            row = torch.tensor([recent + [0] * (window - len(recent))], device=device)
            logits = _logits_at(model, row, len(recent) - 1)
            probabilities = (logits[:vocabulary] / _TEMPERATURE).softmax(-1).cpu()
            token = torch.tensor([_STOP])
            if time.monotonic() < deadline and probabilities.isfinite().all():
                token = torch.multinomial(probabilities, 1, generator=generator)
            dist.broadcast(token := token.to(device), src=0)
            if token.item() == _STOP:
                break
            tokens.append(int(token))
            note_progress()
    return tokens[len(prompt) :]


@torch.inference_mode()
def generate(
    model: Decoder,
    prompt: list[int],
    *,
    count: int,
    window: int,
    vocabulary: int,
    temperature: float,
    seed: int,
    ends: Collection[int | None],
    images: Sequence[Image] = (),
) -> Iterator[int]:
    """Yield up to `count` tokens from an unsharded model, which sees the last `window` tokens.

    If the prompt has `images`, the window does not slide past them: it stops when that is full.
    """
    device, tokens, config = next(model.parameters()).device, list(prompt), model.config
    generator = torch.Generator().manual_seed(seed % 2**63)
    # A user's layer may mix tokens without knowing of the cache.
    cache = None if config.has_custom_code else KVCache()
    for _ in range(min(count, window + 1 - len(prompt)) if images else count):
        if len(tokens) > window:  # the context now slides, which changes every cached key
            cache = None
        elif cache and uses_long_factors(config, len(tokens)) > uses_long_factors(
            config, cache.length
        ):
            cache = KVCache()  # so does LongRoPE's change of frequencies
        unseen = tokens[-window:] if cache is None else tokens[cache.length :]
        unseen_images = () if cache and cache.length else images
        logits = model.next_token_logits(
            torch.tensor([unseen], device=device), cache, unseen_images
        )
        if (token := _draw(logits[0, :vocabulary].cpu(), temperature, generator)) in ends:
            return
        tokens.append(token)
        yield token


def _draw(logits: Tensor, temperature: float, generator: torch.Generator) -> int:
    if not logits.isfinite().all():
        raise UserError("The model's output is not finite. Try an earlier checkpoint.")
    if temperature == 0:
        return int(logits.argmax())
    probabilities = ((logits.double() - logits.max()) / temperature).softmax(-1)
    return int(torch.multinomial(probabilities, 1, generator=generator))
