"""A short continuation by the model, to see what it has learnt."""

import time
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.launch.watchdog import note_progress
from meshmoe.models.decoder import Decoder
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.step import own_pass
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.parallel.model import ShardedModel

_TEMPERATURE = 0.7
_STOP = -1


def _logits_at(model: ShardedModel, row: Tensor, position: int) -> Tensor:
    """[V], at least on rank 0. Others may hold that position, the head, or some of its rows."""
    meshes, layout = model.meshes, model.meshes.layout
    one = own_pass(model, Batch(row, row, torch.ones_like(row, dtype=torch.bool), row.new_zeros(1)))
    own = model.forward(one._replace(labels=None))
    if own is not None and layout.size("data") == layout.world_size:
        return own[0, position]
    logits = torch.zeros(model.whole.config.vocab_size or 0, device=meshes.device)
    head = next((stage.module.head for stage in model.stages if stage.module.head), None)
    if own is not None and head is not None and meshes["data"].rank == 0:
        first = head.share.first if head.share else 0
        logits[first : first + own.shape[2]] = own[0, one.context.positions[0] == position].sum(0)
    dist.all_reduce(logits)
    return logits


def continue_tokens(
    model: ShardedModel,
    prompt: list[int],
    *,
    count: int,
    window: int,
    vocabulary: int,
    seed: int,
    seconds: float,
) -> list[int]:
    """Every rank takes part, as the weights are spread over all. Rank 0 draws the tokens."""
    device, generator = model.meshes.device, torch.Generator().manual_seed(seed % 2**63)
    tokens, deadline = list(prompt), time.monotonic() + seconds
    with model.inference():
        for _ in range(count):
            # Always one shape: a new one would have its kernels chosen or compiled anew.
            recent = tokens[-window:]
            row = torch.tensor([recent + [0] * (window - len(recent))], device=device)
            logits = _logits_at(model, row, len(recent) - 1)
            odds = (logits[:vocabulary] / _TEMPERATURE).softmax(-1).cpu()
            token = torch.tensor([_STOP])
            if time.monotonic() < deadline and odds.isfinite().all():
                token = torch.multinomial(odds, 1, generator=generator)
            dist.broadcast(token := token.to(device), src=0)
            if token.item() == _STOP:
                break
            tokens.append(int(token))
            note_progress()
    return tokens[len(prompt) :]


@torch.no_grad()
def continue_alone(
    model: Decoder,
    prompt: list[int],
    *,
    count: int,
    window: int,
    vocabulary: int,
    temperature: float,
    seed: int,
    ends: Collection[int | None],
) -> list[int]:
    """With a whole model in this process. It keeps no keys and values, so each token costs more."""
    device, tokens = next(model.parameters()).device, list(prompt)
    generator = torch.Generator().manual_seed(seed % 2**63)
    for _ in range(count):
        row = torch.tensor([tokens[-window:]], device=device)
        logits = model.logits(row)[0, -1, :vocabulary].double().cpu()
        if not logits.isfinite().all():
            raise UserError("The model's output is not finite. Try an earlier checkpoint.")
        odds = ((logits - logits.max()) / max(temperature, 1e-30)).softmax(-1)
        if (token := int(torch.multinomial(odds, 1, generator=generator))) in ends:
            break
        tokens.append(token)
    return tokens[len(prompt) :]
