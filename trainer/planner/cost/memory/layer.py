"""One layer: its units' buffers, and the fullest moment of its forward and its backward pass."""

from collections.abc import Iterator
from typing import NamedTuple

from meshmoe.trainer.planner.cost.memory import activations
from meshmoe.trainer.planner.cost.memory.parts import Bytes, Scale
from meshmoe.trainer.planner.cost.shapes import Layer, Setting, Weights


class Turn(NamedTuple):
    """Which of a step's backward passes this is, and what that means for the gradients."""

    begun: bool  # an earlier one's gradients are there
    reduces: bool
    summed: bool  # they are added to whole sums that are there already
    frees: bool  # the units that stay gathered are let go

    @staticmethod
    def of(setting: Setting, *, begun: bool, last: bool) -> "Turn":
        keeps, postpones = setting.choice.keep_gathered, setting.choice.stages.splits_backward
        frees = last or not keeps
        return Turn(begun, frees and not postpones, keeps and begun, frees)


class Unit:
    """The bytes of an FSDP unit's buffers. Outside FSDP there is only a passing `gradient`."""

    def __init__(self, setting: Setting, weights: Weights, *, experts: bool, root: bool) -> None:
        shapes, ranks, replicas = setting.shapes, setting.shards[experts], setting.replicas[experts]
        self.inside = inside = not setting.resident[experts]
        padded = inside * weights.shard * ranks
        self.copy = padded * shapes.gathered
        self.arriving = self.copy * (ranks > 1)  # a gather's one buffer, which is then copied out
        self.stays = self.copy * (root or not setting.reshards[experts])
        self.element = shapes.gathered if inside else shapes.element
        self.gradient = weights.whole * self.element
        self.sums = padded * shapes.reduced  # a reduction's input, or a sum over micro-batches
        self.reduced = self.sums / ranks * (1 + 2 * (shapes.reduced == 2))
        if ranks == 1 < replicas:  # FSDP divides by 1, into a copy
            self.reduced += self.sums
        self.replicated = self.sums / ranks * (replicas > 1)
        master = 4 * weights.shard * shapes.holds_state
        self.shard = master * inside  # of the gradient, which FSDP makes anew in each step
        working = 2 * weights.whole * (not inside and shapes.element == 2)
        self.held = Bytes(master + working, master - self.shard, master * shapes.states(root))

    def reduction(self, turn: Turn, freed: float) -> Bytes:
        """The gradients are copied into one buffer and let go, and that is reduced into another."""
        copying = self.sums + self.gradient * (not turn.summed)
        reducing = self.sums * (not turn.summed) + self.reduced
        return Bytes(gradients=max(copying, reducing) - freed, gathered=-self.stays)

    def settled(self, turn: Turn, *, postponed: bool) -> Bytes:
        """What a finished backward pass has changed."""
        gradients = self.shard * (turn.summed or not turn.begun) if turn.reduces else self.sums
        gradients -= self.sums * turn.summed
        return Bytes(gradients=gradients * (not postponed), gathered=-self.stays * turn.frees)


class LayerBytes:
    def __init__(self, setting: Setting, layer: Layer, scale: Scale) -> None:
        self._setting, self._sparse, self._scale = setting, layer.sparse, scale
        self._postponed = setting.choice.stages.splits_backward
        dense, experts = setting.layer_units(layer)
        self.dense = Unit(setting, dense, experts=False, root=False)
        self.experts = Unit(setting, experts, experts=True, root=False)
        self._saved, self._stream = activations.saved(setting, layer), setting.stream * setting.row
        self._whole = Bytes(activations=sum(self._saved[:2]), dispatch=self._saved.routed)
        self.kept = Bytes(activations=self._stream) if layer.recompute == "full" else self._whole
        linear, routed = activations.put_off(setting, layer) if self._postponed else (0, 0)
        self.put_off = Bytes(activations=linear, dispatch=routed)
        self._known: dict[tuple[Turn, float, float], tuple[Bytes, Bytes, float]] = {}

    def forward(self, arriving: float) -> Bytes:
        """Above the level at its end. `arriving` is its latest gather's buffer."""
        passing = Bytes(
            gathered=sum(unit.copy - unit.stays for unit in (self.dense, self.experts)) + arriving,
            activations=2 * self._stream,
            dispatch=activations.experts_forward(self._setting) if self._sparse else 0,
        )
        return passing.plus(self._whole).plus(self.kept, -1)

    def backward(self, turn: Turn, carried: float, ahead: float) -> tuple[Bytes, Bytes, float]:
        """Its peak and its end, above the level at its start, and what is `carried` after it.

        FSDP carries its latest reduction's buffer until the next. `ahead` is the buffer in which
        the next layer is being gathered.
        """
        if (key := (turn, carried, ahead)) not in self._known:
            end = self.put_off.plus(self.kept, -1)
            for unit in (self.experts, self.dense):
                end = end.plus(unit.settled(turn, postponed=self._postponed))
            latest = (self.dense.sums or self.experts.sums or carried) if turn.reduces else carried
            peak = max(self._moments(*key), key=self._scale.size)
            self._known[key] = peak, end.plus(Bytes(gradients=latest - carried)), latest
        return self._known[key]

    def _moments(self, turn: Turn, carried: float, ahead: float) -> Iterator[Bytes]:
        setting, dense, experts, saved = self._setting, self.dense, self.experts, self._saved
        now = not self._postponed
        level = Bytes(gathered=dense.copy - dense.stays + ahead, activations=self._stream)
        level = level.plus(self.kept, -1)
        whole = level.plus(self._whole)
        width = setting.model.shared_width if self._sparse else setting.model.dense_width
        copy, passing = (
            experts.copy - experts.stays,
            activations.feed_forward_backward(setting, width),
        )
        yield whole.plus(Bytes(gathered=copy, activations=passing))
        if self._sparse:
            yield whole.plus(Bytes(gathered=copy + experts.arriving * bool(copy) - ahead))
            in_place = setting.shapes.on_cpu and not experts.inside
            rows, made = activations.experts_backward(setting, experts.gradient * (now > in_place))
            rows += self.put_off.dispatch * activations.PUT_OFF_ANEW
            yield whole.plus(
                Bytes(
                    gradients=made,
                    gathered=copy,
                    dispatch=rows,
                    margin=activations.busiest_block(setting),
                )
            )
            level = level.plus(Bytes(dispatch=self.put_off.dispatch))
            after = level.plus(Bytes(activations=saved.attention + saved.rest + self._stream))
            if turn.reduces and experts.inside:
                yield after.plus(experts.reduction(turn, carried))
                level = level.plus(Bytes(gradients=experts.sums - carried))
                carried = experts.sums
            elif now and not turn.begun:  # the first of a sum, which may be widened
                narrow = experts.gradient * (experts.sums > experts.gradient)
                yield after.plus(Bytes(gradients=experts.sums + narrow))
            level = level.plus(experts.settled(turn, postponed=self._postponed))
        # In attention's core, about half of the layer's other gradients have been made.
        waits = now and dense.inside and not (turn.summed and dense.gradient >= dense.sums)
        passing = saved.attention + activations.attention_backward(setting)
        passing += self.put_off.activations / 2
        yield level.plus(Bytes(gradients=dense.gradient * waits / 2, activations=passing))
        if turn.reduces and dense.inside:
            yield level.plus(dense.reduction(turn, carried)._replace(gathered=-dense.copy))
