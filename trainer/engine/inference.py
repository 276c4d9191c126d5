"""Scores and completes lists of token sequences with a sharded model, in any layout.

Every rank calls these with the same arguments, and gets the same result. The data-parallel ranks
each take some of the sequences, and run in step with each other.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.launch.watchdog import note_progress
from meshmoe.models.attention.mixer import KVCache
from meshmoe.models.kernels.loss import IGNORED_LABEL
from meshmoe.models.kernels.sizes import loss_chunk
from meshmoe.models.layers.head import OutputLayer
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.micro_batch import local_micro_batch
from meshmoe.trainer.parallel import collectives
from meshmoe.trainer.parallel.model import ShardedModel


class _Predictions(NamedTuple):
    """What the model makes of each labelled position, [B, S]. Other positions have zeros."""

    log_probs: Tensor  # of the label
    likeliest: Tensor  # the token


def _padded_length(model: ShardedModel, length: int) -> int:
    """Round up to a length that the layout can shard."""
    layout = model.meshes.layout
    multiple = layout.size("sequence") * (2 if layout.ring > 1 else 1)
    return length + -length % multiple


def _predict(
    model: ShardedModel,
    tokens: Tensor,
    labels: Tensor,
    vocabulary: int | None = None,
    cache: KVCache | None = None,
) -> _Predictions:
    """Run every data-parallel rank's rows [data, B, S], and return all of their predictions.

    Only ids below `vocabulary` can be the likeliest. With a `cache`, the tokens follow those in it.
    """
    meshes, tensor, data = model.meshes, model.meshes["tensor"], model.meshes["data"].rank

    def at_labels(output: OutputLayer, hidden: Tensor, labels: Tensor) -> Tensor:
        first, found = output.shard.first if output.shard else 0, []
        out, labelled = hidden.new_zeros(*labels.shape, 2, dtype=torch.float64), labels >= 0
        size = loss_chunk(on_cpu=hidden.is_cpu, lean=True)
        for rows, targets in zip(*(x[labelled].split(size) for x in (hidden, labels)), strict=True):
            # One more column keeps all of this defined on a rank whose shard is only padding.
            logits = torch.nn.functional.pad(output.logits(rows), (0, 1), value=-torch.inf)
            is_local = (targets >= first) & (targets < first + logits.shape[1] - 1)
            columns = (targets - first).where(is_local, logits.shape[1] - 1)
            label_logits, lse = logits.gather(1, columns[:, None])[:, 0], logits.logsumexp(1)
            if vocabulary is not None:
                logits[:, max(0, vocabulary - first) :] = -torch.inf
            best, ids = logits.max(1)
            found.append(
                torch.stack([one.double() for one in (label_logits, lse, best, ids + first)])
            )
        by_rank = collectives.all_gather(torch.cat(found, 1)[None], tensor, 0)
        label_logits, lse, best, ids = by_rank.unbind(1)
        likeliest = ids.gather(0, best.argmax(0, keepdim=True))[0]
        out[labelled] = torch.stack([label_logits.amax(0) - lse.logsumexp(0), likeliest], 1)
        return out

    rows, targets = (one[data].to(meshes.device) for one in (tokens, labels))
    batch = Batch(rows, targets, torch.ones_like(rows, dtype=torch.bool), rows.new_zeros(len(rows)))
    micro_batch = local_micro_batch(model, batch, loss=at_labels, kv_cache=cache)
    context, positions = micro_batch.context, micro_batch.context.positions[0]
    if cache is not None:
        context.positions = context.positions + cache.length
        context.seq_length += cache.length
    local = model.forward(micro_batch)
    if cache is not None:
        cache.length = context.seq_length
    every = torch.zeros(*tokens.shape, 2, dtype=torch.float64, device=meshes.device)
    if local is not None and tensor.rank == 0:
        every[data, :, positions] = local
    dist.all_reduce(every)
    note_progress()
    log_probs, likeliest = every.cpu().unbind(-1)
    return _Predictions(log_probs, likeliest.long())


class Score(NamedTuple):
    """How likely a continuation is."""

    log_prob: float
    is_greedy: bool  # each of its tokens is the likeliest


def score(
    model: ShardedModel, requests: Sequence[tuple[list[int], list[int]]], batch_tokens: int
) -> list[Score]:
    """Score each (context, continuation), in passes of about `batch_tokens` on a rank."""
    ranks, scores = model.meshes["data"].size, dict[int, Score]()
    waiting = sorted(range(len(requests)), key=lambda index: -sum(map(len, requests[index])))
    with model.inference():
        while waiting:
            length = _padded_length(model, sum(map(len, requests[waiting[0]])) - 1)
            per_rank = min(max(1, batch_tokens // length), -(-len(waiting) // ranks))
            taken, waiting = waiting[: ranks * per_rank], waiting[ranks * per_rank :]
            tokens = torch.zeros(ranks * per_rank, length, dtype=torch.int64)
            labels = torch.full_like(tokens, IGNORED_LABEL)
            for row, index in enumerate(taken):
                context, continuation = requests[index]
                inputs = (context + continuation)[:-1]
                tokens[row, : len(inputs)] = torch.tensor(inputs)
                labels[row, len(context) - 1 : len(inputs)] = torch.tensor(continuation)
            shape = ranks, per_rank, length
            predictions = _predict(model, tokens.view(shape), labels.view(shape))
            log_probs, likeliest = (one.flatten(0, 1) for one in predictions)
            greedy = ((likeliest == labels) | (labels == IGNORED_LABEL)).all(1).tolist()
            scores |= zip(taken, map(Score, log_probs.sum(1).tolist(), greedy), strict=False)
    return [scores[index] for index in range(len(requests))]


def complete(
    model: ShardedModel,
    prompts: Sequence[list[int]],
    is_done: Callable[[int, list[int]], bool],
    vocabulary: int | None = None,
) -> list[list[int]]:
    """Continue each prompt greedily, until `is_done(its index, its new tokens)`."""
    ranks, completions = model.meshes["data"].size, list[list[int]]()
    with model.inference():
        for first in range(0, len(prompts), ranks):
            group = prompts[first : first + ranks]
            completions += _complete_in_step(model, group, first, is_done, vocabulary)
    return completions


def _complete_in_step(
    model: ShardedModel,
    prompts: Sequence[list[int]],
    first: int,
    is_done: Callable[[int, list[int]], bool],
    vocabulary: int | None,
) -> list[list[int]]:
    """Complete up to one prompt on each data-parallel rank. Their indices start at `first`."""
    ranks, config = model.meshes["data"].size, model.meta_model.config
    # One token cannot be sharded by position, and LongRoPE's frequencies change with the length.
    caches = model.meshes["sequence"].size == 1 and config.rope.scaling.kind != "longrope"
    cache = KVCache() if caches and not config.has_custom_code else None
    rows = [list(prompts[min(row, len(prompts) - 1)]) for row in range(ranks)]
    active = set(range(len(prompts)))
    while active:
        # With a cache, all ranks take the same positions: a longer prompt goes on token by token.
        start = cache.length if cache else 0
        stop = max(start + 1, min(map(len, rows))) if cache else max(map(len, rows))
        tokens = torch.zeros(ranks, 1, _padded_length(model, stop - start), dtype=torch.int64)
        labels = torch.full_like(tokens, IGNORED_LABEL)
        due = [row for row in active if len(rows[row]) <= stop]
        for row, ids in enumerate(rows):
            known = torch.tensor(ids[start:stop], dtype=torch.int64)
            tokens[row, 0, : len(known)] = known
            if row in due:
                labels[row, 0, len(known) - 1] = 0
        likeliest = _predict(model, tokens, labels, vocabulary, cache).likeliest
        for row in due:
            rows[row].append(int(likeliest[row].sum()))
            if is_done(first + row, rows[row][len(prompts[row]) :]):
                active.remove(row)
    return [row[len(prompt) :] for row, prompt in zip(rows, prompts, strict=False)]
