"""Runs a dispatcher on made-up tokens and routing, without a model."""

import torch
import torch.distributed as dist

from meshmoe.models.moe.backends import Matrices, Routing
from meshmoe.trainer.config.layout import Layout
from meshmoe.trainer.parallel.mesh import Meshes

EXPERTS = 6


def expert_meshes(ranks_per_node=None):
    """Return meshes in which the expert axis is the world."""
    world = dist.get_world_size()
    layout = Layout(world, fsdp=world, expert=world, dispatch_node=ranks_per_node)
    return Meshes(layout, torch.device("cpu"), None)


def dispatch_inputs(tokens_by_rank, used_experts):
    """Return the expert ids, tensors and output gradient for all ranks, the same on each.

    Only the first `used_experts` experts are chosen, and an id of -1 is a dropped choice.
    """
    torch.manual_seed(0)
    count = sum(tokens_by_rank)
    ids = torch.rand(count, used_experts + 1).argsort()[:, :2] - 1
    shapes = {
        "x": (count, 8),
        "weights": (count, 2),
        "w_in": (EXPERTS, 2, 4, 8),
        "w_out": (EXPERTS, 8, 4),
    }
    return ids, {name: torch.randn(shape) for name, shape in shapes.items()}, torch.randn(count, 8)


def forward_and_backward(function, ids, tensors, grad_out):
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in tensors.items()}
    x, weights, w_in, w_out = leaves.values()
    out = function(x, Routing(ids, weights, None), Matrices(w_in, w_out, "silu"))
    out.backward(grad_out)
    return {"out": out.detach()} | {name: leaf.grad for name, leaf in leaves.items()}
