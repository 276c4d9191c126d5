"""The objective's loss and metrics on held-out data."""

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.launch.watchdog import note_progress
from meshmoe.trainer.data.corpus import Corpus
from meshmoe.trainer.data.loader import Batch, Loader
from meshmoe.trainer.data.sources import SINGLE_SOURCE
from meshmoe.trainer.engine.frozen import FrozenWork
from meshmoe.trainer.engine.micro_batch import local_micro_batch
from meshmoe.trainer.engine.step import StepImages, Stepper
from meshmoe.trainer.metrics.load import Load


def evaluate(
    stepper: Stepper, loader: Loader, corpus: Corpus, batches: int | None
) -> dict[str, float]:
    """Return `eval_loss/NAME` for each evaluation set. Every rank must call it.

    `eval_loss`, the objective's metrics and the experts' imbalance cover the held-out training
    sources, with the mixture's weights. If nothing is held out, they cover all sets equally.
    """
    model, sets = stepper.model, corpus.evaluation
    config, meshes = model.meta_model.config, model.meshes
    weights = corpus.held_out or dict.fromkeys(sets, 1 / len(sets))
    names = "loss", *stepper.objective.metrics
    # For each set: the sum of each of those, and then the count of their terms.
    sums = torch.zeros(len(sets), len(names) + 1, dtype=torch.float64, device=meshes.device)
    layers = config.without_mtp().moe_layers  # the MTP layers run only in training
    tokens_per_expert = sums.new_zeros(len(layers), config.moe.num_experts)
    for row, (name, samples) in zip(sums, sets.items(), strict=True):
        for micro_batches, images in loader.evaluation_batches(samples, batches):
            stepper.prefetch_images(images)
            loaded = stepper.load_images(images, loader.to_device)
            for layer, counts in _add_batch(stepper, micro_batches, loaded, row):
                if weights.get(name):
                    tokens_per_expert[layers.index(layer)] += counts
    # All ranks that share a sequence have counted all of its terms.
    sums[:, -1] /= meshes.layout.world_size // meshes["data"].size
    for tensor in (sums, tokens_per_expert):
        dist.all_reduce(tensor)

    metrics = {}
    for metric, means in zip(names, (sums[:, :-1] / sums[:, -1:]).T.tolist(), strict=True):
        by_set, key = dict(zip(sets, means, strict=True)), f"eval_{metric}"
        metrics[key] = sum(weight * by_set[name] for name, weight in weights.items() if weight)
        metrics |= {f"{key}/{name}": one for name, one in by_set.items() if name != SINGLE_SOURCE}
    load = Load(layers, tokens_per_expert.long().cpu())
    return metrics | load.imbalance("eval_expert_imbalance")


def _add_batch(
    stepper: Stepper, batches: list[Batch], images: StepImages, sums: Tensor
) -> list[tuple[int, Tensor]]:
    """Add a global batch to a set's `sums`. Return each pass's tokens per expert, by layer."""
    model, objective, counts = stepper.model, stepper.objective, []
    work = FrozenWork(batches, images.frozen, objective.frozen_head)
    frozen = stepper.frozen and stepper.frozen.outputs(work)
    features = model.image_features(images.model)
    with model.inference():
        for index, batch in enumerate(batches):
            note_progress()
            micro_batch = local_micro_batch(model, batch, image_features=features.of(index))
            objective.set_loss(context := micro_batch.context, frozen(index) if frozen else None)
            if (loss := model.forward(micro_batch)) is not None:
                metrics = (context.metrics[name] for name in objective.metrics)
                sums[:-1] += torch.stack([loss.double(), *metrics])
            counts += [(layer, report.counts) for layer, report in context.reports.items()]
    if model.meshes.is_member:
        sums[-1] += objective.count(batches)[0]
    return counts
