"""A short continuation by the model, to see what it has learnt."""

import time

import torch
import torch.distributed as dist

from launch.watchdog import note_progress
from trainer.data.loader import Batch
from trainer.parallel.apply import ShardedModel
from trainer.step import make_context

_TEMPERATURE = 0.7
_STOP = -1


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
            batch = Batch(row, row, torch.ones_like(row, dtype=torch.bool), row.new_zeros(1))
            logits = model.module(row, make_context(batch, dtype=model.dtype))[0, len(recent) - 1]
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
