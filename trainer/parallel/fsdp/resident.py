"""Mixed precision for the weights outside FSDP: those that it ignores, or all on a single rank.

Each has a master, in whose precision its gradient is accumulated. Its working copy is cast once a
step. The copy has no memory of its own if it has the master's precision, or with
`optimizer.reuse_fp32_param`.
"""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from meshmoe.models.kernels.wgrad import GradientSum
from meshmoe.models.layers.module import style_of
from meshmoe.trainer import compat
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.parallel.fsdp import halves
from meshmoe.trainer.parallel.fsdp.units import DTYPES
from meshmoe.trainer.parallel.placement import local


def is_master(weight: Tensor) -> bool:
    """Return whether a parameter gets a working copy. A frozen base is used as it is stored."""
    return weight.requires_grad or weight.dtype == torch.float32


def working_dtype(model: nn.Module, parameter: str, job: Job) -> torch.dtype:
    """Return the precision in which a weight outside FSDP is handed to its module."""
    module = model.get_submodule(parameter.rpartition(".")[0])
    is_fp32 = model.get_parameter(parameter).dtype == torch.float32
    if (is_fp32 and style_of(module).fp32_weights) or len(job.precisions) > 1:
        return torch.float32
    return DTYPES[job.precision]


class ResidentWeights:
    """Swaps the masters for their working copies while the model runs.

    A master's gradient is allocated once, so the first step needs all the memory that any will.
    """

    def __init__(self, model: nn.Module, dtypes: Mapping[str, torch.dtype], *, reuse: bool) -> None:
        """`dtypes` has the working copy's precision, by parameter name."""
        self._model = model
        self._masters = {name: model.get_parameter(name) for name in dtypes}
        self._copies: dict[str, nn.Parameter] = {}
        self._sums: list[GradientSum] = []
        self._cast: list[str] = []
        self._reused: list[str] = []
        for name, master in self._masters.items():
            trained, values = master.requires_grad, local(master)
            if reuse and dtypes[name] == torch.bfloat16:
                self._reused.append(name)
                values = halves.upper_half_of(values)
            elif dtypes[name] != master.dtype:
                self._cast.append(name)
                values = values.to(dtypes[name])
            copy = self._copies[name] = nn.Parameter(values, trained)
            if trained:
                master.grad = torch.zeros_like(master)
                self._sums.append(GradientSum(local(master.grad)))
                self._sums[-1].attach(copy)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Install fresh working copies. Backward passes inside overwrite the masters' gradients."""
        if self._cast:
            copies = [local(self._copies[name]) for name in self._cast]
            compat.foreach_copy(copies, [local(self._masters[name]) for name in self._cast])
        for total in self._sums:
            total.restart()
        with contextlib.ExitStack() as undo:
            for name in self._reused:
                halves.separate(master := local(self._masters[name]))
                undo.callback(halves.interleave, master)
            self._install(self._copies)
            undo.callback(self._install, self._masters)
            yield

    def _install(self, weights: Mapping[str, nn.Parameter]) -> None:
        for name, weight in weights.items():
            module, _, attribute = name.rpartition(".")
            self._model.get_submodule(module).register_parameter(attribute, weight)
