"""Splits the layers into pipeline stages, and places the stages on the pipeline ranks.

A rank may hold several (virtual) stages. Interleaved schedules place them round-robin (Narayanan
et al., 2021). V-shaped schedules place two on each rank, down the ranks and back up, so that the
first rank holds both the embedding and the head. The order in which a rank runs its forward and
backward passes is in `meshmoe.trainer.parallel.pipeline`.
"""

import itertools
from dataclasses import dataclass, replace
from typing import Literal

from meshmoe.models.config import Span, divisors
from meshmoe.trainer.config.layout import nearest_multiples
from meshmoe.trainer.errors import UserError, listed

ScheduleName = Literal["gpipe", "1f1b", "interleaved_1f1b", "zero_bubble", "zbv", "dualpipev"]

_V_SHAPED = "zbv", "dualpipev"
_REQUIRED_STAGES_PER_RANK = {"gpipe": 1, "1f1b": 1, "zbv": 2, "dualpipev": 2}
# With this many micro-batches for each pipeline rank, 1F1B's bubble is under a fifth of the step.
_TARGET_MICRO_BATCHES = 4


@dataclass(frozen=True)
class Stages:
    """A pipeline: its schedule, its number of ranks, and the layers in each stage."""

    schedule: ScheduleName
    ranks: int
    layer_counts: tuple[int, ...]  # by stage
    overlaps: bool = False  # a forward and a backward pass run as a pair, where both are due

    @property
    def can_overlap(self) -> bool:
        """Whether the schedule has forward and backward passes that are due at the same time."""
        return self.schedule not in ("gpipe", "zbv")

    def overlapping(self) -> "Stages":
        """Return these stages as `ep_plan.overlap_microbatches` runs them."""
        if not self.can_overlap:
            raise UserError(
                f"ep_plan.overlap_microbatches has no passes to pair in {self.schedule}. Set "
                "parallel.pipeline_schedule to 1f1b, interleaved_1f1b, zero_bubble or dualpipev."
            )
        return replace(self, overlaps=True)

    @property
    def spans(self) -> list[Span]:
        """The layers of each stage, in order."""
        ends, last = list(itertools.accumulate(self.layer_counts)), len(self.layer_counts) - 1
        return [
            Span(range(end - count, end), first=stage == 0, last=stage == last)
            for stage, (end, count) in enumerate(zip(ends, self.layer_counts, strict=True))
        ]

    @property
    def splits_backward(self) -> bool:
        """Whether the schedule defers wgrad to fill the pipeline bubble."""
        return self.schedule in ("zero_bubble", *_V_SHAPED)

    def rank_of(self, stage: int) -> int:
        """Return the pipeline rank on which a stage runs."""
        if self.schedule in _V_SHAPED:
            return min(stage, 2 * self.ranks - 1 - stage)
        return stage % self.ranks

    def held_by(self, rank: int) -> dict[int, Span]:
        """Return the stages of a pipeline rank, by stage index."""
        return {stage: span for stage, span in enumerate(self.spans) if self.rank_of(stage) == rank}

    @property
    def min_micro_batches(self) -> int:
        """The fewest micro-batches in a step that the schedule can run."""
        if self.schedule == "dualpipev":
            return 2 * self.ranks
        return max(self.ranks, 2) if self.overlaps else self.ranks

    def takes(self, micro_batches: int) -> bool:
        """Return whether the schedule can run a step of this many micro-batches."""
        if micro_batches < self.min_micro_batches:
            return False
        if self.schedule in ("interleaved_1f1b", "zero_bubble"):  # these run in equal rounds
            rounds = micro_batches // self.ranks
            return micro_batches % rounds == 0
        return True

    def micro_batch_size(self, global_batch: int, requested: int | None, data: int) -> int:
        """Check the requested micro-batch size, or choose the largest that fills the pipeline.

        `data` is the data-parallel size.
        """
        local_batch, remainder = divmod(global_batch, data)
        sizes = []
        if remainder == 0:
            sizes = [size for size in divisors(local_batch) if self.takes(local_batch // size)]
        if requested is None and sizes:
            target = _TARGET_MICRO_BATCHES * self.ranks
            return max((size for size in sizes if local_batch // size >= target), default=sizes[0])
        if requested is not None and requested in sizes:
            return requested
        raise self._batch_error(global_batch, requested or 1, data, sizes)

    def _batch_error(self, global_batch: int, size: int, data: int, sizes: list[int]) -> UserError:
        """Return an error that offers the valid `sizes` and the two nearest global batch sizes."""
        local_batch, minimum = global_batch // data, self.min_micro_batches
        candidates = range(minimum, minimum + local_batch // size + self.ranks)
        counts = sorted(filter(self.takes, candidates), key=lambda n: abs(n - local_batch / size))
        batches = " or ".join(str(count * size * data) for count in sorted(counts[:2]))
        remedy = f"train.global_batch_size to {batches}"
        if sizes:
            remedy = f"train.micro_batch_size to one of {listed(sizes)}, or {remedy}"
        need = f"ep_plan.overlap_microbatches needs {minimum} or more full ones"
        if self.ranks > 1:
            need = f"{self.schedule} on {self.ranks} pipeline ranks needs {minimum} or more full "
            need += "ones, in equal rounds"
        return UserError(
            f"train.global_batch_size={global_batch}, in micro-batches of {size}, gives a data "
            f"rank {global_batch / data / size:g} of them. {need}.\nSet {remedy}."
        )


def _stages_per_rank(
    ranks: int,
    layers: int,
    required: int | None,
    virtual: int | None,
    each: int | None,
    counts: list[int] | None,
) -> int | None:
    """Return the stages per rank on which the given settings agree, or None if none is given.

    `required` is the number that the schedule demands, if any. It only shapes the advice.
    """
    implied = {f"parallel.virtual_pipeline_size={virtual}": virtual} if virtual else {}
    if each is not None:
        if layers % (each * ranks):
            sizes = (n for n in divisors(layers) if layers % (n * ranks) == 0)
            fitting = listed(n for n in sizes if required in (None, layers // n // ranks)) or "none"
            raise UserError(
                f"parallel.layers_per_virtual_stage={each} on {ranks} pipeline ranks does not "
                f"divide model.num_layers={layers}. Sizes that would: {fitting}. For uneven "
                "stages, list them in parallel.layers_per_stage."
            )
        implied[f"parallel.layers_per_virtual_stage={each}"] = layers // (each * ranks)
    if counts is not None:
        key = f"parallel.layers_per_stage={_as_override(counts)}"
        if not counts or len(counts) % ranks or sum(counts) != layers or 0 in counts[1:-1]:
            raise UserError(
                f"{key} must add up to model.num_layers={layers}, in a multiple of {ranks} stages, "
                f"and only the first and the last may be 0. "
                + _example(layers, ranks * (required or virtual or 1))
            )
        if each is not None and set(counts) != {each}:
            raise UserError(
                f"{key} contradicts parallel.layers_per_virtual_stage={each}. Drop one."
            )
        implied[key] = len(counts) // ranks
    if len(set(implied.values())) > 1:
        claims = " and ".join(f"{key} makes it {count}" for key, count in implied.items())
        raise UserError(f"A rank cannot have two numbers of stages: {claims}. Keep one setting.")
    return next(iter(implied.values()), None)


def _as_override(counts: list[int]) -> str:
    return f"[{','.join(map(str, counts))}]"


def distribute_layers(layers: int, stages: int) -> list[int]:
    """Split the layers as evenly as possible, and return each stage's count.

    The first and last stages get the fewest, as they also hold the embedding and the head.
    """
    counts = [layers // stages] * stages
    for stage in [*range(1, stages - 1), 0][: layers % stages]:
        counts[stage] += 1
    return counts


def _example(layers: int, stages: int) -> str:
    """Return a sentence that suggests an uneven split."""
    if layers < stages - 2:
        return f"{layers} layers are enough for at most {layers + 2} stages."
    counts = distribute_layers(layers, stages)
    return f"For {stages} stages, parallel.layers_per_stage={_as_override(counts)} would do."


def plan_stages(
    ranks: int,
    layers: int,
    schedule: ScheduleName | Literal["auto"],
    *,
    virtual: int | None,
    each: int | None,
    counts: list[int] | None,
) -> Stages:
    """Split `layers` over `ranks` pipeline ranks, or raise a `UserError` that says what would fit.

    `virtual` is the number of stages per rank, `each` the number of layers per stage, and `counts`
    an uneven split, stage by stage. Any of them may be None.
    """
    if ranks == 1:
        return Stages("1f1b", 1, (layers,))
    required = _REQUIRED_STAGES_PER_RANK.get(schedule)
    virtual = _stages_per_rank(ranks, layers, required, virtual, each, counts)
    if schedule == "auto":
        schedule = "1f1b" if (virtual or 1) == 1 else "interleaved_1f1b"
    if virtual is None:
        virtual = 1 if schedule in ("gpipe", "1f1b", "zero_bubble") else 2
    if required not in (None, virtual):
        noun = "stage" if required == 1 else "stages"
        raise UserError(
            f"parallel.pipeline_schedule={schedule} gives a rank {required} {noun}, "
            f"and these settings give it {virtual}. interleaved_1f1b and zero_bubble take any."
        )
    stages = ranks * virtual
    if counts is None and layers % stages:
        near = " or ".join(map(str, nearest_multiples(layers, stages)))
        raise UserError(
            f"model.num_layers={layers} does not divide over {stages} stages ({ranks} pipeline "
            f"ranks with {virtual} each), as {near} would.\n{_example(layers, stages)}"
        )
    return Stages(schedule, ranks, tuple(counts or [layers // stages] * stages))
