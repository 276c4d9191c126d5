"""Reads a model's parameters and its kinds of block from the meta model."""

from dataclasses import replace

from torch import nn

from meshmoe.models.build import meta_model
from meshmoe.models.config import Span
from meshmoe.models.layers.parameters import parameter_specs
from meshmoe.trainer.checks.requirements import check_patterns
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.optim.optimizer import rule_for, state_names
from meshmoe.trainer.parallel.blueprint import Blueprint
from meshmoe.trainer.parallel.placement import Placement, place_all
from meshmoe.trainer.parallel.plans import Selection, select_modules
from meshmoe.trainer.parallel.vision.apply import meta_encoder
from meshmoe.trainer.planner.cost.profile import EncoderParameters, ModelParameters, Parameter


def read_parameters(job: Job) -> ModelParameters:
    """Describe the parameters as the trainer would place them at the job's tensor-parallel size."""
    config = job.config
    if config.model.has_custom_code:
        check_patterns(config)
    blueprint = Blueprint.of(job)
    model = blueprint.unsharded
    selection = select_modules(model, config)
    # A placement lists only the axes that have several ranks, so give the expert axes two each.
    world_size = 4 * job.layout.world_size
    job = replace(job, layout=replace(job.layout, world_size=world_size, expert=2, expert_tensor=2))

    def parameters_of(layers: range, *, first: bool, last: bool) -> list[Parameter]:
        part = blueprint.stage(Span(layers, first, last))
        if last:  # the MTP layers' blocks are listed with the other blocks
            part.layers.clear()
        return _describe(part, job, selection)

    signatures = [_signature(layer, int(n)) for n, layer in model.layers.items()]
    kinds = list(dict.fromkeys(signatures))
    examples = [signatures.index(kind) for kind in kinds]
    return ModelParameters(
        count=meta_model(config.model).count_parameters()[0],
        layer_kinds=tuple(map(kinds.index, signatures)),
        blocks=[parameters_of(range(n, n + 1), first=False, last=False) for n in examples],
        first=parameters_of(range(0), first=True, last=False),
        last=parameters_of(range(0), first=False, last=True),
        both=parameters_of(range(0), first=True, last=True),
    )


def read_encoder(job: Job) -> EncoderParameters:
    """Describe the vision encoder's parameters, at the job's tensor-parallel size for it."""
    root, selection = meta_encoder(Blueprint.of(job), job)
    backward_layers = root.vision.backward_layers() or 0
    return EncoderParameters(_describe(root, job.vision_job(), selection), backward_layers)


def _describe(part: nn.Module, job: Job, selection: Selection) -> list[Parameter]:
    specs, optimizer = parameter_specs(part), job.config.optimizer

    def describe(name: str, placement: Placement) -> Parameter:
        weight, spec = part.get_parameter(name), specs[name]
        shape, element_bytes = (placement.rows, *placement.shape[1:]), float(weight.itemsize)
        if spec.nf4 is not None:  # count its values, and not its bytes
            shape, element_bytes = (*shape[:-1], spec.nf4.size), shape[-1] / spec.nf4.size
        return Parameter(
            shape=shape,
            axes=spec.local_axes,
            splits=placement.sharded_dims,
            replicated_over=placement.tensor_replicated_over,
            in_expert_unit=any(axis == "expert" for _, axis in placement.sharded_dims),
            trainable=weight.requires_grad,
            optimizer_states=len(state_names(spec, optimizer)),
            uses_muon=rule_for(spec, optimizer) == "muon",
            element_bytes=element_bytes,
        )

    return [describe(*placed) for placed in place_all(part, job, selection).items()]


def _signature(layer: nn.Module, index: int) -> tuple[object, ...]:
    """Return a value that is equal for layers that run the same operations on the same shapes."""
    modules = [
        (name, type(module), _settings(module, index)) for name, module in layer.named_modules()
    ]
    parameters = [(name, one.shape, one.requires_grad) for name, one in layer.named_parameters()]
    return *modules, *parameters


def _settings(module: nn.Module, index: int) -> str:
    """Describe the attributes that may choose a code path or a size, such as a window.

    Floats are left out, as they only scale values. So is the layer's index, or no two layers with a
    router would be of the same kind.
    """

    def is_setting(name: str, value: object) -> bool:
        if isinstance(value, list | tuple):
            return all(is_setting(name, item) for item in value)
        if isinstance(value, int) and value == index and ("layer" in name or "index" in name):
            return False
        return value is None or isinstance(value, int | str)

    return repr([(name, value) for name, value in vars(module).items() if is_setting(name, value)])
