"""The loss on data that is not trained on."""

import torch
import torch.distributed as dist

from models.kernels.loss import IGNORED_LABEL
from trainer.data.corpus import HELD_OUT, Corpus
from trainer.data.loader import Loader
from trainer.parallel.apply import ShardedModel
from trainer.step import make_context


@torch.no_grad()
def evaluate(
    model: ShardedModel, loader: Loader, corpus: Corpus, batches: int | None
) -> dict[str, float]:
    """`eval_loss/NAME` for each set; `eval_loss` is the held-out data's, or else their mean."""
    sets = corpus.evaluation
    sums = torch.zeros(len(sets), 2, dtype=torch.float64, device=model.meshes.device)
    for row, samples in zip(sums, sets.values(), strict=True):
        for batch in loader.evaluation(samples, batches):
            row[0] += model.module(batch.tokens, make_context(batch, model.dtype), batch.labels)
            row[1] += (batch.labels != IGNORED_LABEL).sum()
    model.units.free_all()
    dist.all_reduce(sums, group=model.meshes["data"].group)
    losses = dict(zip(sets, (sums[:, 0] / sums[:, 1]).tolist(), strict=True))
    main = losses.pop(HELD_OUT) if HELD_OUT in losses else sum(losses.values()) / len(losses)
    return {"eval_loss": main} | {f"eval_loss/{name}": loss for name, loss in losses.items()}
