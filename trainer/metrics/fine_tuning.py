"""The lines about LoRA and the objective in a run's start-up summary."""

from collections.abc import Iterator

from meshmoe.models.adapters import is_adapter
from meshmoe.models.build import meta_model
from meshmoe.models.decoder import Decoder
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.display import human, human_bytes


def describe_fine_tuning(job: Job, model: Decoder) -> Iterator[str]:
    """Yield those lines, if there are any. `model` is the run's meta model, with its adapters."""
    lora, objective = job.config.lora, job.config.objective
    if lora:
        weights = dict(model.named_parameters())
        adapters = sum(weight.numel() for name, weight in weights.items() if is_adapter(name))
        base = sum(weight.nbytes for name, weight in weights.items() if not is_adapter(name))
        stored = job.precision if lora.base_dtype == "auto" else lora.base_dtype
        yield (
            f"lora     {human(adapters)} trained parameters, at rank {lora.rank} and alpha "
            f"{lora.alpha:g}; the frozen base is {human_bytes(base)} in {stored}"
        )
    if objective.kind == "dpo":
        yield f"loss     DPO with beta {objective.beta:g}, against the model as it started"
    if job.teacher is not None:
        parameters, _ = meta_model(job.teacher.model).count_parameters()
        yield (
            f"loss     {objective.weight:g} of it distils {job.teacher.path}, of "
            f"{human(parameters)} parameters, at temperature {objective.temperature:g}"
        )
