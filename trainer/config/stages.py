"""Which layers each pipeline stage holds, where it runs, and how many micro-batches it needs."""

import itertools
from dataclasses import dataclass
from typing import Literal

from meshmoe.models.config import Span, divisors
from meshmoe.trainer.errors import UserError, listed

ScheduleName = Literal["gpipe", "1f1b", "interleaved_1f1b", "zero_bubble", "zbv", "dualpipev"]

_ONE_STAGE, _V_SHAPED = ("gpipe", "1f1b"), ("zbv", "dualpipev")
_AMPLE = 4  # micro-batches for each pipeline rank: 1F1B then idles for under a fifth of the step


@dataclass(frozen=True)
class Stages:
    schedule: ScheduleName
    ranks: int
    layer_counts: tuple[int, ...]  # by stage

    @property
    def spans(self) -> list[Span]:
        ends, last = list(itertools.accumulate(self.layer_counts)), len(self.layer_counts) - 1
        return [
            Span(range(end - count, end), first=stage == 0, last=stage == last)
            for stage, (end, count) in enumerate(zip(ends, self.layer_counts, strict=True))
        ]

    @property
    def splits_backward(self) -> bool:
        """Whether weights' gradients are put off, to fill the time that a rank would wait."""
        return self.schedule in ("zero_bubble", *_V_SHAPED)

    def home(self, stage: int) -> int:
        """Its place on the pipeline axis. Stages go round the ranks, or there and back."""
        if self.schedule in _V_SHAPED:
            return min(stage, 2 * self.ranks - 1 - stage)
        return stage % self.ranks

    def held_by(self, place: int) -> dict[int, Span]:
        return {stage: span for stage, span in enumerate(self.spans) if self.home(stage) == place}

    @property
    def least_micro_batches(self) -> int:
        return self.ranks * (2 if self.schedule == "dualpipev" else 1)

    def takes(self, micro_batches: int) -> bool:
        in_rounds = self.schedule in ("interleaved_1f1b", "zero_bubble")
        enough = micro_batches >= self.least_micro_batches
        return enough and not (in_rounds and micro_batches % (micro_batches // self.ranks))

    def micro_batch_size(self, global_batch: int, wish: int | None, data: int) -> int:
        """With no wish, the largest that fills the pipeline."""
        share, rest = divmod(global_batch, data)
        sizes = [size for size in divisors(0 if rest else share) if self.takes(share // size)]
        if wish in sizes or (wish is None and sizes):
            ample = [size for size in sizes if share // size >= _AMPLE * self.ranks]
            return wish or max(ample or sizes[:1])
        size, least = wish or 1, self.least_micro_batches
        counts = [n for n in range(least, least + share // size + self.ranks) if self.takes(n)]
        near = sorted(sorted(counts, key=lambda n: abs(n - share / size))[:2])
        batches = " or ".join(str(count * size * data) for count in near)
        smaller = f"train.micro_batch_size to one of {listed(sizes)}, or " * bool(sizes)
        raise UserError(
            f"train.global_batch_size={global_batch}, in micro-batches of {size}, gives a data "
            f"rank {global_batch / data / size:g} of them. {self.schedule} on {self.ranks} "
            f"pipeline ranks needs {least} or more whole ones, in equal rounds.\n"
            f"Set {smaller}train.global_batch_size to {batches}."
        )


def _stages_a_rank(
    ranks: int,
    layers: int,
    fixed: int | None,
    virtual: int | None,
    each: int | None,
    counts: list[int] | None,
) -> int | None:
    """Whichever of the three settings are given must agree. `fixed` is what the schedule takes."""
    said = {f"parallel.virtual_pipeline_size={virtual}": virtual} if virtual else {}
    if each is not None:
        if layers % (each * ranks):
            sizes = (n for n in divisors(layers) if layers % (n * ranks) == 0)
            fitting = listed(n for n in sizes if fixed in (None, layers // n // ranks)) or "none"
            raise UserError(
                f"parallel.layers_per_virtual_stage={each} on {ranks} pipeline ranks does not "
                f"divide model.num_layers={layers}. Sizes that would: {fitting}. For uneven "
                "stages, list them in parallel.layers_per_stage."
            )
        said[f"parallel.layers_per_virtual_stage={each}"] = layers // (each * ranks)
    if counts is not None:
        key = f"parallel.layers_per_stage={_typed(counts)}"
        if not counts or len(counts) % ranks or sum(counts) != layers or 0 in counts[1:-1]:
            raise UserError(
                f"{key} must add up to model.num_layers={layers}, in a multiple of {ranks} stages, "
                f"and only the first and the last may be 0. "
                + _example(layers, ranks * (fixed or virtual or 1))
            )
        if each is not None and set(counts) != {each}:
            raise UserError(
                f"{key} contradicts parallel.layers_per_virtual_stage={each}. Drop one."
            )
        said[key] = len(counts) // ranks
    if len(set(said.values())) > 1:
        claims = " and ".join(f"{key} makes it {count}" for key, count in said.items())
        raise UserError(f"A rank cannot have two numbers of stages: {claims}. Keep one setting.")
    return next(iter(said.values()), None)


def _typed(counts: list[int]) -> str:
    return f"[{','.join(map(str, counts))}]"


def deal_layers(layers: int, stages: int) -> list[int]:
    """The ends get the fewest, as they also hold the embedding and the output layer."""
    more = [*range(1, stages - 1), 0][: layers % stages]
    return [layers // stages + (stage in more) for stage in range(stages)]


def _example(layers: int, stages: int) -> str:
    if layers < stages - 2:
        return f"{layers} layers are enough for at most {layers + 2} stages."
    counts = deal_layers(layers, stages)
    return f"For {stages} stages, parallel.layers_per_stage={_typed(counts)} would do."


def plan_stages(
    ranks: int,
    layers: int,
    schedule: ScheduleName | Literal["auto"],
    *,
    virtual: int | None,
    each: int | None,
    counts: list[int] | None,
) -> Stages:
    if ranks == 1:
        return Stages("1f1b", 1, (layers,))
    fixed = 1 if schedule in _ONE_STAGE else 2 if schedule in _V_SHAPED else None
    virtual = _stages_a_rank(ranks, layers, fixed, virtual, each, counts)
    if schedule == "auto":
        schedule = "1f1b" if (virtual or 1) == 1 else "interleaved_1f1b"
    usual = 1 if schedule in (*_ONE_STAGE, "zero_bubble") else 2
    virtual = virtual or usual
    if fixed not in (None, virtual):
        raise UserError(
            f"parallel.pipeline_schedule={schedule} gives a rank {usual} stage{'s' * (usual > 1)}, "
            f"and these settings give it {virtual}. interleaved_1f1b and zero_bubble take any."
        )
    stages = ranks * virtual
    if counts is None and layers % stages:
        below = layers - layers % stages
        near = " or ".join(str(count) for count in (below, below + stages) if count)
        raise UserError(
            f"model.num_layers={layers} does not divide over {stages} stages ({ranks} pipeline "
            f"ranks with {virtual} each), as {near} would.\n{_example(layers, stages)}"
        )
    return Stages(schedule, ranks, tuple(counts or [layers // stages] * stages))
