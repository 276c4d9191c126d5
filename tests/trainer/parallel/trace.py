"""Records what a rank does in one step: module calls, FSDP unshards and collectives, in order."""

import contextlib
from unittest import mock

import torch
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.utils._python_dispatch import TorchDispatchMode

from meshmoe.trainer import compat
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.loop import train
from meshmoe.trainer.parallel.fsdp.gloo import PairwiseReduceScatter
from tests.helpers import CPU


class Collectives(TorchDispatchMode):
    """Records (name, dtype, bytes) for each collective's last tensor, which this rank sends."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            sent = [t for t in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(t)][-1]
            self.events.append((op.__name__.split(".")[0].strip("_"), sent.dtype, sent.nbytes))
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def _gathers(events, names):
    unshard, free = FSDPParamGroup.unshard, FSDPParamGroup._to_sharded

    def recording_unshard(group, *args, **kwargs):
        if group._all_gather_result is None and not group.is_unsharded:
            events.append(("gather", names[group.modules[0]]))
        unshard(group, *args, **kwargs)

    def recording_free(group):
        if not group.is_sharded:
            events.append(("free", names[group.modules[0]]))
        free(group)

    with mock.patch.multiple(FSDPParamGroup, unshard=recording_unshard, _to_sharded=recording_free):
        yield


@contextlib.contextmanager
def _pairwise_reductions(events):
    """Record the sends and receives of FSDP's reduce-scatter on gloo as the collective."""
    exchange = PairwiseReduceScatter.__call__

    def recording(comm, output_tensor, input_tensor, **options):
        before = len(events)
        exchange(comm, output_tensor, input_tensor, **options)
        events[before:] = [("reduce_scatter_base", input_tensor.dtype, input_tensor.nbytes)]

    with mock.patch.object(PairwiseReduceScatter, "__call__", recording):
        yield


def trace_step(job):
    """Train one step, and return its events as tuples that start with their kind."""
    run, events = build(job, CPU), []
    model = run.stepper.model.stages[0].module
    names = {module: name for name, module in model.named_modules()}

    def record_run(module, args):
        kind = "rerun" if compat.in_backward() else "run"
        events.append((kind, names[module], args[0].dtype))

    def record_output(module, args, out):
        events.append(("output", names[module], out.dtype if torch.is_tensor(out) else None))
        if module is model:
            events.append(("backward",))

    for module in names:
        module.register_forward_pre_hook(record_run)
        module.register_forward_hook(record_output)
    with _gathers(events, names), _pairwise_reductions(events), Collectives(events):
        next(train(run))
    return events


def only(events, *kinds):
    """Return the subjects of the events of one kind, or (kind, subject) for several kinds."""
    return [event[1] if len(kinds) == 1 else event[:2] for event in events if event[0] in kinds]


def split_at_backward(events):
    """Return the events of the first micro-batch's forward pass, and all later events."""
    middle = events.index(("backward",))
    return events[:middle], events[middle:]


def before(events, kind, name):
    """Return the events before the first one of this kind and subject."""
    return events[: [event[:2] for event in events].index((kind, name))]
