"""The kernels run on the CPU under TRITON_INTERPRET=1, and otherwise on a GPU."""

import os

import pytest
import torch

from tests.helpers import assert_within_bounds

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ON_CPU = pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(INTERPRETED, reason="TRITON_INTERPRET is set")]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def assert_close(actual, expected, dtype):
    """Compare with `expected`, which was computed in fp32 or better from the same inputs."""
    assert actual.keys() == expected.keys()
    if dtype == torch.float32:
        assert_within_bounds(actual, {name: value.float() for name, value in expected.items()})
        return
    for name, tensor in expected.items():
        error = (actual[name] - tensor).norm()
        assert error <= 2 * torch.finfo(dtype).eps * tensor.norm(), name


def outputs_and_gradients(function, inputs):
    """Run forward and backward. Each output gets a fixed random gradient that is exact in bf16."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = function(*leaves)
    outputs = [outputs] if torch.is_tensor(outputs) else outputs
    random = torch.Generator().manual_seed(1)
    grads = [
        (torch.randint(1, 64, o.shape, generator=random) / 16 - 2.03125).to(o) for o in outputs
    ]
    torch.autograd.backward(outputs, grads)
    results = {f"output {n}": output.detach() for n, output in enumerate(outputs)}
    return results | {f"gradient {n}": leaf.grad for n, leaf in enumerate(leaves)}


def check_against(reference, kernel, inputs):
    """Assert that a kernel's outputs and gradients match those of a reference in fp64."""
    actual = outputs_and_gradients(kernel, inputs)
    expected = outputs_and_gradients(reference, [tensor.double() for tensor in inputs])
    assert_close(actual, expected, inputs[0].dtype)
