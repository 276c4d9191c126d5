"""Chooses the micro-batch size. A run has one, and a batch-size ramp changes only their number."""

import math
from collections.abc import Sequence

from meshmoe.models.config import divisors
from meshmoe.trainer.config.layout import resolve_micro_batch
from meshmoe.trainer.config.stages import Stages
from meshmoe.trainer.config.train import TrainConfig
from meshmoe.trainer.errors import UserError, listed


def micro_batch_sizes(batches: Sequence[int], stages: Stages, data: int) -> list[int]:
    """Return the micro-batch sizes in which `data` ranks can run all of these global batches."""
    local, remainder = divmod(math.gcd(*batches), data)
    sizes = [] if remainder else divisors(local)
    return [n for n in sizes if all(stages.takes(batch // data // n) for batch in batches)]


def choose_micro_batch(train: TrainConfig, stages: Stages, data: int) -> int:
    """Check `train.micro_batch_size`, or choose the default. `data` is the data-parallel size."""
    requested = train.micro_batch_size
    # A pipeline or an overlap has a say in the number of micro-batches.
    resolve = stages.micro_batch_size if stages.min_micro_batches > 1 else resolve_micro_batch
    size = resolve(train.global_batch_size, requested, data)
    if not train.batch_size_ramp:
        return size
    fitting = micro_batch_sizes(train.batch_sizes.distinct, stages, data)
    if fitting and requested is None:
        return max((n for n in fitting if n <= size), default=fitting[0])
    if size in fitting:
        return size
    raise _ramp_error(train, stages, data, fitting)


def _ramp_error(train: TrainConfig, stages: Stages, data: int, fitting: list[int]) -> UserError:
    """Name the first size that cannot run, and the nearest that can."""
    size, least = train.micro_batch_size or 1, stages.min_micro_batches
    unit = size * data
    batch = next(n for n in train.batch_sizes.distinct if n % unit or not stages.takes(n // unit))
    counts = range(least, least + batch // unit + stages.ranks + 1)
    near = sorted(filter(stages.takes, counts), key=lambda n: abs(n * unit - batch))[:2]
    need = "A step needs a whole number"
    if stages.ranks > 1:
        need = f"{stages.schedule} on {stages.ranks} pipeline ranks needs {least} or more full ones"
        need += ", in equal rounds"
    elif least > 1:
        need = f"ep_plan.overlap_microbatches needs {least} or more full ones"
    remedy = f"Change it to {' or '.join(str(count * unit) for count in sorted(near))}"
    if fitting:
        remedy += f", or set train.micro_batch_size to one of {listed(fitting)}"
    return UserError(
        f"train.batch_size_ramp: a global batch of {batch}, with a data-parallel size of {data}, "
        f"gives a rank {batch / unit:g} micro-batches of {size}. {need}.\n{remedy}."
    )
