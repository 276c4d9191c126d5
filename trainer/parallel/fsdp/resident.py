"""Weights that FSDP does not hold: cast once a step, with their gradients summed in fp32."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from meshmoe.models.decoder import Decoder
from meshmoe.models.kernels.gradient_sum import GradientSum
from meshmoe.models.moe.router import Router
from meshmoe.trainer import compat
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.parallel.fsdp.units import DTYPES
from meshmoe.trainer.parallel.shards import local


def working_dtype(model: Decoder, parameter: str, job: Job) -> torch.dtype:
    """The precision in which a weight outside FSDP is handed to its module."""
    module = model.get_submodule(parameter.rpartition(".")[0])
    only_looked_up = module is model.embed and not model.config.tie_embeddings
    if only_looked_up or isinstance(module, Router) or len(job.precisions) > 1:
        return torch.float32
    return DTYPES[job.precision]


class ResidentWeights:
    """While they are in use, the modules hold working copies in place of their fp32 masters.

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
        """The backward passes inside this replace the masters' gradients with their sum."""
        cast = [name for name, copy in self._copies.items() if copy.dtype != torch.float32]
        if cast:  # an fp32 copy shares its master's memory
            copies, masters = ([local(of[n]) for n in cast] for of in (self._copies, self._masters))
            compat.copy_each(copies, masters)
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
