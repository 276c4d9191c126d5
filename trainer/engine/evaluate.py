"""The loss on held-out data."""

import torch
import torch.distributed as dist

from meshmoe.launch.watchdog import note_progress
from meshmoe.trainer.data.corpus import Corpus
from meshmoe.trainer.data.loader import Loader
from meshmoe.trainer.data.sources import SINGLE_SOURCE
from meshmoe.trainer.engine.step import Stepper, local_micro_batch
from meshmoe.trainer.metrics.load import Load


def evaluate(
    stepper: Stepper, loader: Loader, corpus: Corpus, batches: int | None
) -> dict[str, float]:
    """Return `eval_loss/NAME` for each evaluation set. Every rank must call it.

    `eval_loss` and the experts' imbalance cover the held-out training sources, with the mixture's
    weights. If nothing is held out, they cover all sets equally.
    """
    model, sets = stepper.model, corpus.evaluation
    config, meshes = model.meta_model.config, model.meshes
    weights = corpus.held_out or dict.fromkeys(sets, 1 / len(sets))
    sums = torch.zeros(len(sets), 2, dtype=torch.float64, device=meshes.device)  # loss, labels
    layers = config.without_mtp().moe_layers  # the MTP layers run only in training
    tokens_per_expert = sums.new_zeros(len(layers), config.moe.num_experts)
    with model.inference():
        for row, (name, samples) in zip(sums, sets.items(), strict=True):
            for batch in loader.evaluation(samples, batches):
                note_progress()
                micro_batch = local_micro_batch(model, batch)
                if (loss := model.forward(micro_batch)) is not None:
                    row[0] += loss
                row[1] += stepper.objective.count([batch])[0]
                if weights.get(name):
                    for layer, report in micro_batch.context.reports.items():
                        tokens_per_expert[layers.index(layer)] += report.counts
    # All ranks that share a sequence have counted all of its labels.
    sums[:, 1] /= meshes.layout.world_size // meshes["data"].size
    for tensor in (sums, tokens_per_expert):
        dist.all_reduce(tensor)
    losses = dict(zip(sets, (sums[:, 0] / sums[:, 1]).tolist(), strict=True))
    overall = sum(weight * losses[name] for name, weight in weights.items() if weight)
    named = {f"eval_loss/{name}": loss for name, loss in losses.items() if name != SINGLE_SOURCE}
    load = Load(layers, tokens_per_expert.long().cpu())
    return {"eval_loss": overall} | named | load.imbalance("eval_expert_imbalance")
