"""One stage: what it holds between its actions, and what each kind of action adds to that."""

from collections.abc import Iterator, Mapping

from meshmoe.trainer.parallel.pipeline.schedules import Kind
from meshmoe.trainer.planner.cost.memory import activations
from meshmoe.trainer.planner.cost.memory.layer import LayerBytes, Turn, Unit
from meshmoe.trainer.planner.cost.memory.parts import Bytes, Scale
from meshmoe.trainer.planner.cost.shapes import Layer, Part, Setting

Term = tuple[Bytes, float]  # and its size, with the margin


class StageBytes:
    def __init__(
        self, setting: Setting, part: Part, layers: Mapping[Layer, LayerBytes], scale: Scale
    ) -> None:
        self._setting, self._part, self._scale, choice = setting, part, scale, setting.choice
        self._keeps, self._postpones = choice.keep_gathered, choice.stages.splits_backward
        self._runs = runs = [(layers[layer], count) for layer, count in part.layers]
        self._root = root = Unit(setting, setting.root(part), experts=False, root=True)
        self._head = activations.head(setting) if part.last else activations.Head(0, 0, 0)
        self._vocabulary, self._tied = setting.units["first"].whole, setting.model.tie_embeddings
        # Outside FSDP, an embedding that is only looked up has no 16-bit copy.
        self._in_fp32 = part.first and not (self._tied or root.inside)
        stream, narrow = setting.stream * setting.row, setting.shapes.element == 2
        held = Bytes(
            weights=-2 * self._vocabulary * (self._in_fp32 and narrow),
            optimizer=-root.held.optimizer * (self._tied and not part.first),
        )
        output = 0 if part.last else stream  # its input is among what its first layer keeps
        flight, put_off = Bytes(activations=output, logits=self._head.saved), Bytes()
        units = [(root, 1)]
        for layer, count in runs:
            units += (layer.dense, count), (layer.experts, count)
            flight, put_off = flight.plus(layer.kept, count), put_off.plus(layer.put_off, count)
        self._stays = self._shards = self._sums = self._replicated = 0.0
        for unit, count in units:
            held = held.plus(unit.held, count)
            self._stays += count * unit.stays
            self._shards += count * unit.shard
            self._sums += count * unit.sums
            self._replicated += count * unit.replicated
        self._held, self._buffers = held, [unit.sums for unit, _ in units if unit.sums] or [0]
        self._carried = self._buffers[-1 if self._postpones else 0] * (not self._keeps)
        sent = Bytes(pipeline=stream if part.sends_gradients else 0)  # the latest is kept
        self._grad_output = self._term(Bytes(pipeline=output))
        self._flight, self._put_off, self._sent = map(self._term, (flight, put_off, sent))
        self._carry = self._term(Bytes(gradients=self._carried))  # a rank's stages have one
        self._known: dict[tuple[object, ...], Term] = {}

    def _term(self, level: Bytes) -> Term:
        return level, self._scale.size(level)

    def terms(
        self, forwards: int, backwards: int, finished: int, kind: Kind | None
    ) -> list[tuple[Term, int]]:
        """With so many of each action behind it: at rest, or at the peak of one of this kind."""
        count = self._setting.micro_batches
        gathered = forwards > backwards or (self._keeps and forwards > 0 and backwards < count)
        state = gathered, finished > 0, backwards > finished, finished == count
        if state not in self._known:
            self._known[state] = self._term(self.rest(*state))
        terms = [(self._known[state], 1), (self._flight, forwards - backwards)]
        terms += (self._put_off, backwards - finished), (self._sent, min(backwards, 1))
        if kind is None:
            return terms
        if kind == "B":
            terms.append((self._grad_output, 1))
        last = kind == "B" and self._keeps and backwards == count - 1
        key = kind, gathered if kind == "F" else finished > 0, last
        if key not in self._known:
            self._known[key] = self._term(max(self._moments(*key), key=self._scale.size))
        return [*terms, (self._known[key], 1), (self._carry, finished > 0)]

    def rest(self, gathered: bool, begun: bool, waiting: bool, done: bool) -> Bytes:
        """`begun`: some micro-batch's gradients are complete. `waiting`: some are put off."""
        if done:
            return self._held.plus(Bytes(gradients=self._shards))
        gradients: float = self._root.sums * waiting
        if begun and self._keeps:
            gradients = self._sums
        elif begun:
            gradients += self._shards + self._replicated * self._postpones
        return self._held.plus(Bytes(gradients=gradients, gathered=self._stays * gathered))

    def _moments(self, kind: Kind, again: bool, last: bool) -> Iterator[Bytes]:
        if kind == "F":
            return self._forward(gathered=again)
        turn = Turn.of(self._setting, begun=again, last=last)
        return self._backward(turn) if kind == "B" else self._weights(turn)

    def _forward(self, *, gathered: bool) -> Iterator[Bytes]:
        level = self._flight[0].plus(Bytes(gathered=self._stays * (not gathered)))
        arriving = self._root.arriving  # FSDP keeps its latest gather's buffer to the end
        if self._runs:
            layer = self._runs[-1][0]
            unit = layer.experts if layer.experts.copy else layer.dense
            arriving = unit.arriving * (not (gathered and unit.stays))
            yield level.plus(layer.forward(arriving)).plus(Bytes(logits=-self._head.saved))
        yield level.plus(Bytes(gathered=arriving, logits=self._head.forward))

    def _backward(self, turn: Turn) -> Iterator[Bytes]:
        root, part = self._root, self._part
        carried: float = self._carried * turn.begun
        aheads = [layer.dense.arriving * (not layer.dense.stays) for layer, _ in self._runs]
        yield Bytes(logits=self._head.backward, gathered=sum(aheads[-1:]))
        both = self._tied and part.first and part.last  # the two gradients meet in autograd
        waits = part.last and root.inside and not (turn.summed and root.gradient >= root.sums)
        of_head = self._vocabulary * root.element * (both or waits)
        level = Bytes(gradients=of_head, logits=-self._head.saved)
        for layer, count in reversed(self._runs):
            own = aheads.pop()
            # Between a run's second layer and its last, the level changes evenly.
            early = [(1, own), (count - 2, own)][: count - 1]
            for times, ahead in (*early, (1, sum(aheads[-1:]))):
                peak, end, carried = layer.backward(turn, carried, ahead)
                yield level.plus(peak)
                level = level.plus(end, times)
        of_embedding = self._vocabulary * (4 if self._in_fp32 else root.element) * part.first
        yield level.plus(Bytes(gradients=of_embedding * (1 + both)))
        if turn.reduces and root.inside:
            yield level.plus(root.reduction(turn, carried + of_head))
        elif root.sums > root.gradient:  # they are widened
            yield level.plus(
                Bytes(gradients=root.gradient - of_head + root.sums * (not turn.begun))
            )

    def _weights(self, turn: Turn) -> Iterator[Bytes]:
        """All of the stage's gradients are whole at once, and are reduced only after that."""
        setting, shapes = self._setting, self._setting.shapes
        passing = max((layer.experts.gradient for layer, _ in self._runs), default=0)
        passing *= not (shapes.on_cpu and setting.resident[True])
        yield Bytes(gradients=passing, dispatch=setting.rows * setting.row * (not shapes.on_cpu))
        sums, level = self._sums - self._root.sums, Bytes().plus(self._put_off[0], -1)
        narrow = sums * shapes.gathered / shapes.reduced * (shapes.gathered < shapes.reduced)
        yield level.plus(Bytes(gradients=(narrow or passing) if turn.summed else sums))
        more = max(self._buffers) - self._carried * turn.begun
        yield level.plus(Bytes(gradients=sums * (not turn.summed) + more))
