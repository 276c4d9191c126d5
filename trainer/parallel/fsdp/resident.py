"""Mixed precision for the weights outside FSDP: those that it ignores, or all on a single rank.

Each has an fp32 master. Its low-precision working copy is cast once a step, and its gradient is
accumulated in fp32.
"""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from meshmoe.models.kernels.wgrad import GradientSum
from meshmoe.models.layers.module import style_of
from meshmoe.trainer import compat
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.parallel.fsdp.units import DTYPES
from meshmoe.trainer.parallel.placement import local


def working_dtype(model: nn.Module, parameter: str, job: Job) -> torch.dtype:
    """Return the precision in which a weight outside FSDP is handed to its module."""
    module = model.get_submodule(parameter.rpartition(".")[0])
    if style_of(module).fp32_weights or len(job.precisions) > 1:
        return torch.float32
    return DTYPES[job.precision]


class ResidentWeights:
    """Swaps the fp32 masters for their working copies while the model runs.

    A master's gradient is allocated once, so the first step needs all the memory that any will.
    """

    def __init__(self, model: nn.Module, dtypes: Mapping[str, torch.dtype]) -> None:
        """`dtypes` has the working copy's precision, by parameter name."""
        self._model = model
        self._masters = {name: model.get_parameter(name) for name in dtypes}
        self._copies: dict[str, nn.Parameter] = {}
        self._sums: list[GradientSum] = []
        for name, master in self._masters.items():
            trained = master.requires_grad
            copy = self._copies[name] = nn.Parameter(local(master).to(dtypes[name]), trained)
            if trained:
                master.grad = torch.zeros_like(master)
                self._sums.append(GradientSum(local(master.grad)))
                self._sums[-1].attach(copy)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Install fresh working copies. Backward passes inside overwrite the masters' gradients."""
        cast = [name for name, copy in self._copies.items() if copy.dtype != torch.float32]
        if cast:  # an fp32 copy shares its master's memory
            copies = [local(self._copies[name]) for name in cast]
            masters = [local(self._masters[name]) for name in cast]
            compat.foreach_copy(copies, masters)
        for total in self._sums:
            total.restart()
        self._install(self._copies)
        try:
            yield
        finally:
            self._install(self._masters)

    def _install(self, weights: Mapping[str, nn.Parameter]) -> None:
        for name, weight in weights.items():
            module, _, attribute = name.rpartition(".")
            self._model.get_submodule(module).register_parameter(attribute, weight)
