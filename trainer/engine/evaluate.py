"""The loss on data that is not trained on."""

import torch
import torch.distributed as dist

from meshmoe.launch.watchdog import note_progress
from meshmoe.models.kernels.loss import IGNORED_LABEL
from meshmoe.trainer.data.corpus import Corpus
from meshmoe.trainer.data.loader import Loader
from meshmoe.trainer.data.sources import ONLY
from meshmoe.trainer.engine.step import own_pass
from meshmoe.trainer.metrics.load import Load
from meshmoe.trainer.parallel.model import ShardedModel


def evaluate(
    model: ShardedModel, loader: Loader, corpus: Corpus, batches: int | None
) -> dict[str, float]:
    """`eval_loss/NAME` for each set. The other keys are the held-out data's, or else of all."""
    sets, config = corpus.evaluation, model.whole.config
    sums = torch.zeros(len(sets), 2, dtype=torch.float64, device=model.meshes.device)
    layers, shares = config.moe_layers, corpus.held_out or dict.fromkeys(sets, 1 / len(sets))
    counts = sums.new_zeros(len(layers), config.moe.num_experts)
    with model.inference():
        for row, (name, samples) in zip(sums, sets.items(), strict=True):
            for batch in loader.evaluation(samples, batches):
                note_progress()
                if (loss := model.forward(one := own_pass(model, batch))) is not None:
                    row[0] += loss
                row[1] += (batch.labels != IGNORED_LABEL).sum()
                if shares.get(name):
                    for layer, report in one.context.reports.items():
                        counts[layers.index(layer)] += report.counts
    sums[:, 1] /= (
        model.meshes.layout.world_size // model.meshes["data"].size
    )  # all count whole rows
    for tensor in (sums, counts):
        dist.all_reduce(tensor)
    losses = dict(zip(sets, (sums[:, 0] / sums[:, 1]).tolist(), strict=True))
    main = sum(share * losses[name] for name, share in shares.items() if share)
    named = {f"eval_loss/{name}": loss for name, loss in losses.items() if name != ONLY}
    load = Load(layers, counts.long().cpu())
    return {"eval_loss": main} | named | load.imbalance("eval_expert_imbalance")
