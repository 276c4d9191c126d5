"""Finds stragglers: ranks and links that are much slower than others of the same kind."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import TypeVar

K = TypeVar("K")

# GPUs of one model differ by up to a tenth. CPU ranks and links compete with other work.
_SLOW_GPU, _SLOW_CPU, _SLOW_LINK = 1.25, 3.0, 3.0


def _slowdowns(seconds: Mapping[K, float], kinds: Mapping[K, Hashable]) -> dict[K, float]:
    """Divide each time by the lower quartile of its kind, which a few slow ones do not move."""
    by_kind = defaultdict(list)
    for key, value in seconds.items():
        by_kind[kinds[key]].append(value)
    usual = {kind: sorted(times)[(len(times) - 1) // 4] for kind, times in by_kind.items()}
    return {key: value / usual[kinds[key]] for key, value in seconds.items()}


def slow_devices(
    seconds: Mapping[int, float], devices: Mapping[int, str], device_type: str
) -> Iterator[tuple[list[int], str]]:
    """Yield the ranks whose matmul is slow, each with a message. `seconds` is by rank."""
    limit = _SLOW_CPU if device_type == "cpu" else _SLOW_GPU
    for rank, factor in _slowdowns(seconds, devices).items():
        if factor > limit:
            yield [rank], f"a matmul takes {factor:.1f} times as long as on the other ranks"


def slow_links(
    times: Mapping[int, Mapping[int, float]], nodes: Mapping[int, int]
) -> Iterator[tuple[list[int], str]]:
    """Yield the ranks at fault and a message for each slow link. `times` is by rank and peer.

    If all of a rank's links of one kind are slow, that rank is named. Otherwise both ends are.
    """
    seconds = {
        (a, b): min(value, times[b][a]) for a in times for b, value in times[a].items() if a < b
    }
    where = {(a, b): "in a node" if nodes[a] == nodes[b] else "between nodes" for a, b in seconds}
    factors = _slowdowns(seconds, where)
    links = defaultdict(list)
    for pair in seconds:
        for rank in pair:
            links[rank, where[pair]].append(pair)
    unexplained = {pair for pair, factor in factors.items() if factor > _SLOW_LINK}
    for (rank, kind), pairs in links.items():
        least = min(factors[pair] for pair in pairs)
        if len(pairs) > 1 and least > _SLOW_LINK:
            unexplained -= set(pairs)
            yield [rank], f"its transfers take {least:.1f} times as long as others {kind}"
    for pair in sorted(unexplained):
        yield [*pair], f"their link takes {factors[pair]:.1f} times as long as others {where[pair]}"
