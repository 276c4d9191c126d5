"""Each collective and its gradient, against the same linear map applied in one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from meshmoe.trainer.parallel import collectives
from meshmoe.trainer.parallel.mesh import Axis

# Each collective, and a function from all ranks' inputs [ranks, ...] to all ranks' outputs.
CASES = {
    "all_reduce": (collectives.all_reduce, lambda x: [x.sum(0)] * 2),
    "all_gather 0": (partial(collectives.all_gather, dim=0), lambda x: [torch.cat([*x])] * 2),
    "all_gather 1": (partial(collectives.all_gather, dim=1), lambda x: [torch.cat([*x], 1)] * 2),
    "reduce_scatter": (partial(collectives.reduce_scatter, dim=1), lambda x: x.sum(0).chunk(2, 1)),
    "all_to_all": (collectives.all_to_all, lambda x: x.unbind(1)),
}


def compare_with_one_process(name):
    collective, in_one_process = CASES[name]
    rank = dist.get_rank()
    torch.manual_seed(0)
    inputs = torch.randn(2, 2, 4, 3, requires_grad=True)
    outputs = torch.stack(list(in_one_process(inputs)))
    grad_outputs = torch.randn_like(outputs)
    outputs.backward(grad_outputs)

    x = inputs[rank].detach().requires_grad_()
    out = collective(x, Axis(rank, 2, dist.group.WORLD))
    out.backward(grad_outputs[rank])
    torch.testing.assert_close((out, x.grad), (outputs[rank], inputs.grad[rank]))


@pytest.mark.parametrize("name", CASES)
def test_the_backward_pass_is_the_transpose(ranks, name):
    ranks(2, compare_with_one_process, name)
