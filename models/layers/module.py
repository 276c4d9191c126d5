"""The base class of meshmoe's modules, and the style by which one describes itself to a layout.

The parallel code never looks at a layer's class or name. It reads `parallel_style`, hands the
module a `Runtime`, and puts collectives or activation checkpointing around it with `wrap`. A plain
`nn.Module` has the default style: replicated weights, and each token on its own.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from meshmoe.models.kernels.nf4 import Nf4Layout

if TYPE_CHECKING:
    from meshmoe.models.runtime import Runtime

# What tensor parallelism does around a module. `trainer/parallel/tensor/apply.py` has the table.
TensorStyle = Literal["tokenwise", "norm", "mixer", "mlp", "moe", "embedding", "head"]
# How a module fares on a shard of the sequence:
#   tokenwise  it treats each token on its own, so any shard will do
#   attention  it mixes tokens only in `Runtime.attention_core`, which does the communication
#   heads      it mixes tokens between the all_to_alls of `Runtime.ulysses`. The ring is refused.
#   None       it needs the full sequence, so Ulysses and ring attention are refused
ContextStyle = Literal["tokenwise", "attention", "heads"] | None

# Maps float64 values that are uniform between 0 and 1 to a parameter's initial values.
Draw = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class CompileRegion:
    """A method with static shapes, which `train.compile` turns into one graph."""

    method: str = "forward"
    children: tuple[str, ...] | None = None  # the submodules that it calls. None: all of them.


@dataclass(frozen=True)
class ParallelStyle:
    """All that the parallel code knows about a module, besides its parameters' axes."""

    tensor: TensorStyle = "tokenwise"
    context: ContextStyle = "tokenwise"
    compile: CompileRegion | None = None
    fp32_weights: bool = False  # it casts its weights itself, so outside FSDP they stay in fp32
    fp32_output: bool = False  # `fsdp_plan.output_dtype` must not round its output
    has_cheap_op: bool = False  # it calls `Runtime.run_cheap`, for selective recompute


@dataclass(frozen=True)
class ParameterSpec:
    """What a parameter's dimensions mean, and how it is initialised.

    Layouts shard the axes `expert`, `heads`, `kv_heads`, `width` and `vocabulary`. Any other axis,
    such as `hidden`, is replicated, except that FSDP shards every parameter's first dimension.
    """

    axes: tuple[str, ...]
    constant: float | None = None  # without this or `draw`: normal, with the model's init_std
    declared: bool = True  # if not, it is a user's, and starts as its constructor left it
    draw: Draw | None = None
    decays: bool = True  # whether weight decay applies, unless the config exempts it
    nf4: Nf4Layout | None = None  # how it is packed, if it is frozen in 4 bits

    @property
    def local_axes(self) -> tuple[str, ...]:
        """The axes in the order of the parameter's dimensions, which NF4 may have swapped."""
        return self.axes if self.nf4 is None else self.nf4.swapped(self.axes)

    @property
    def is_matrix(self) -> bool:
        """Whether it is a matmul's weight or a stack of them, and not a bias or a filter."""
        return len(self.axes) >= 2 and self.constant is None and self.draw is None

    @property
    def stored_axes(self) -> tuple[str, ...]:
        """The axes as checkpoints name them, where all heads are `heads`."""
        return tuple("heads" if axis == "kv_heads" else axis for axis in self.axes)


class Module(nn.Module):
    """An `nn.Module` that declares its parameters' axes and its parallel style."""

    parallel_style = ParallelStyle()

    def __init__(self) -> None:
        super().__init__()
        # Kept on the module, because sharding replaces the parameter objects.
        self.declared_specs: dict[str, ParameterSpec] = {}
        self.buffer_constants: dict[str, float] = {}  # for buffers that do not start at zero

    def declare(
        self,
        name: str,
        sizes: dict[str, int],
        constant: float | None = None,
        *,
        draw: Draw | None = None,
        decays: bool = True,
    ) -> None:
        """Register an uninitialised parameter. `sizes` maps its axes, in order, to their sizes."""
        self.declared_specs[name] = ParameterSpec(tuple(sizes), constant, True, draw, decays)
        self.register_parameter(name, nn.Parameter(torch.empty(*sizes.values())))

    def bind_runtime(self, runtime: "Runtime") -> None:
        """Take what this module needs from the layout. Its parameters are already sharded."""

    def last_summand(self) -> nn.Module | None:
        """Return the submodule whose output is only added to this module's, if there is one.

        No gradient depends on that output, so recompute lets the submodule skip producing it.
        """
        return None


def style_of(module: nn.Module) -> ParallelStyle:
    """Return the style that `module` states, or the default one."""
    return getattr(module, "parallel_style", Module.parallel_style)


def runs_only(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Return whether calling `module` runs this `forward` and nothing else.

    Only then may a fused kernel read the module's weight in place of calling it. A subclass with
    its own `forward`, a hook, FSDP and `wrap` all make it false.
    """
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return False
    if module._backward_hooks or module._backward_pre_hooks:
        return False
    return type(module).forward is forward


def last_summand(module: nn.Module | None) -> nn.Module | None:
    """Return `module.last_summand()`, or None for a module that does not say."""
    return module.last_summand() if isinstance(module, Module) else None


def call(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Call `function`. This is `Runtime.run_cheap` when nothing is recomputed."""
    return function(*args)


Forward = Callable[..., Any]
Wrapper = Callable[[Forward], Forward]


class _Wrapped(nn.Module):
    wrapped_forward: Forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapped_forward(*args, **kwargs)


@functools.cache
def _wrapped_class(cls: type) -> type[nn.Module]:
    return type(cls.__name__, (_Wrapped, cls), {"__module__": cls.__module__})


def wrap(module: nn.Module, wrapper: Wrapper) -> None:
    """Run `module` inside `wrapper`, a decorator. Each new wrapper encloses the earlier ones.

    Like FSDP2, this gives the module a subclass, so no parameter's name changes. Hooks, FSDP's
    among them, stay outside all wrappers.
    """
    if isinstance(module, _Wrapped):
        inner = module.wrapped_forward
    else:
        inner = module.forward
        vars(module).pop("forward", None)  # one that was set on the instance would hide ours
        module.__class__ = _wrapped_class(type(module))  # type: ignore[arg-type]
    vars(module)["wrapped_forward"] = wrapper(inner)
