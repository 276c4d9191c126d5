"""Builds a run's model on the meta device, with its adapters and its frozen weights.

Placement, the planner and `verify` all start from here. They read from each parameter whether it is
trained, as `requires_grad`, and how it is stored, as its dtype and shape.
"""

import torch
from torch import nn

from meshmoe.models.adapters import adaptable_modules, add_adapter, freeze_base
from meshmoe.models.build import meta_model
from meshmoe.models.config import Span
from meshmoe.models.config.fields import DTYPE_NAMES, Precision
from meshmoe.models.decoder import Decoder
from meshmoe.models.vision.encoder import VISION
from meshmoe.trainer.config.fine_tuning import LoraConfig
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.patterns import is_within, select
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.parallel.plans import enclosing, select_frozen


def select_adapted(model: Decoder, lora: LoraConfig) -> list[str]:
    """Resolve `lora.apply_modules` to the linear layers and stacks of experts that get adapters."""
    if not lora:
        return []
    adaptable, what = adaptable_modules(model), "module that holds a linear layer or experts"
    chosen = select("lora.apply_modules", lora.apply_modules, enclosing(adaptable), what)
    return [name for name in adaptable if is_within(name, chosen)]


class Blueprint:
    """The meta model of a run, as `unsharded` or stage by stage.

    A model that a job never `trains`, such as a teacher, is frozen and has no fp32 master. Without
    `images` to train on, a vision encoder is frozen too, as weight decay would only wear it away.
    Trained weights are stored in the precision `master`.
    """

    def __init__(
        self,
        config: RunConfig,
        precision: Precision = "fp32",
        *,
        trains: bool = True,
        images: bool = True,
        master: Precision = "fp32",
    ) -> None:
        self._config, self._trains = config, trains
        self._master_dtype: torch.dtype = getattr(torch, DTYPE_NAMES[master])
        self._dtype: torch.dtype = getattr(torch, DTYPE_NAMES[precision])
        self.unsharded = model = meta_model(config.model)
        self.adapted = select_adapted(model, config.lora)
        self._frozen = select_frozen(model, config.train.freeze)
        if not images:
            self._frozen.append(VISION)
        self.adapt(model)
        # How many of the encoder's layers its backward pass runs through. None: it has none.
        self.vision_backward_layers = (
            None if model.vision is None else model.vision.backward_layers()
        )
        self.trains_vision = self.vision_backward_layers is not None

    @staticmethod
    def of(job: Job) -> "Blueprint":
        return Blueprint(
            job.config,
            job.precision,
            trains=job.trains,
            images=job.trains_on_images,
            master=job.config.optimizer.master_dtype,
        )

    def stage(self, span: Span) -> Decoder:
        """Build one pipeline stage."""
        self.adapt(model := meta_model(self._config.model, span))
        return model

    def adapt(self, model: nn.Module) -> None:
        """Add the adapters to a meta model or a part of it, and freeze what is not trained."""
        lora, modules = self._config.lora, dict(model.named_modules())
        for name in filter(modules.__contains__, self.adapted):
            add_adapter(modules[name], lora.rank, lora.alpha)
        if lora or not self._trains:
            stored = torch.bfloat16 if lora.base_dtype == "bf16" else self._dtype
            freeze_base(model, stored, self._dtype, nf4=lora.base_dtype == "nf4")
        for name, weight in model.named_parameters():
            if not self._trains or is_within(name, self._frozen):
                weight.requires_grad_(False)
            if weight.requires_grad and self._master_dtype != torch.float32:
                weight.data = weight.data.to(self._master_dtype)
