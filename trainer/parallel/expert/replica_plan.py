"""Decides which hot experts get replicas, on which ranks, and which tokens each replica takes.

The plan is a pure function of the counts, so every rank makes the same one. The planner calls it
too, so this module does not import torch.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

# Relative to the mean load. Below the first, replicas would cost more than they save.
WORTH_BALANCING, _BALANCED = 1.05, 1.01


class Replica(NamedTuple):
    rank: int  # that hosts it
    expert: int
    pairs: int  # the (token, expert) pairs that it takes over


def rank_loads(loads: Sequence[int], ranks: int, replicas: Sequence[Replica] = ()) -> list[int]:
    """Return the pairs that each rank computes, given the pairs of each expert."""
    per_rank = len(loads) // ranks
    totals = [sum(loads[first : first + per_rank]) for first in range(0, len(loads), per_rank)]
    for rank, expert, pairs in replicas:
        totals[rank] += pairs
        totals[expert // per_rank] -= pairs
    return totals


def plan_replicas(loads: Sequence[int], ranks: int, slots: int) -> list[Replica]:
    """Place at most `slots` replicas on each rank, and return them sorted.

    Greedily, the busiest rank's hottest expert fills the idlest rank up to the mean. That may take
    the owner below the mean, and then it can host replicas in turn.
    """
    per_rank, totals = len(loads) // ranks, rank_loads(loads, ranks)
    mean = -(-sum(totals) // ranks)
    if max(totals) <= WORTH_BALANCING * mean:
        return []
    kept, free, replicas = list(loads), [slots] * ranks, []
    busy = [(-total, rank) for rank, total in enumerate(totals) if total > mean]
    idle = [(total, rank) for rank, total in enumerate(totals) if total < mean and slots]
    heapq.heapify(busy)
    heapq.heapify(idle)
    while busy and idle and -busy[0][0] > _BALANCED * mean:
        (_, owner), (_, host) = heapq.heappop(busy), heapq.heappop(idle)
        expert = max(range(owner * per_rank, (owner + 1) * per_rank), key=kept.__getitem__)
        pairs = min(kept[expert], mean - totals[host])
        replicas.append(Replica(host, expert, pairs))
        kept[expert] -= pairs
        totals[owner] -= pairs
        totals[host] += pairs
        free[host] -= 1
        for rank in (owner, host):
            if totals[rank] > mean:
                heapq.heappush(busy, (-totals[rank], rank))
            elif totals[rank] < mean and free[rank]:
                heapq.heappush(idle, (totals[rank], rank))
    return sorted(replicas)


def local_destinations(
    counts: Sequence[Sequence[int]], replicas: Sequence[Replica], rank: int, slots: int
) -> list[tuple[int, int]]:
    """Say where `rank` sends its pairs, in the order of their experts: runs of (slot, pairs).

    `counts` are each rank's pairs by expert. Slots are numbered through the ranks, each of which
    has its own experts and then `slots` spare ones.
    """
    per_rank = len(counts[0]) // len(counts)
    hosts: dict[int, list[tuple[int, int, int]]] = defaultdict(list)  # rank, slot and quota
    used = [0] * len(counts)
    for host, expert, pairs in replicas:
        hosts[expert].append((host, host * (per_rank + slots) + per_rank + used[host], pairs))
        used[host] += 1
    runs = []
    for expert, count in enumerate(counts[rank]):
        owner = expert // per_rank
        slot = expert + owner * slots
        if expert not in hosts:
            runs.append((slot, count))
            continue
        by_source = [row[expert] for row in counts]
        kept = sum(by_source) - sum(quota for *_, quota in hosts[expert])
        runs += _share_out(by_source, [(owner, slot, kept), *hosts[expert]], rank)
    return runs


def _share_out(
    by_source: list[int], hosts: list[tuple[int, int, int]], rank: int
) -> list[tuple[int, int]]:
    """Fill each host's quota with its own tokens first, and then with the others' in rank order."""
    runs, open_quotas = [], []
    for host, slot, quota in hosts:
        local = min(quota, by_source[host])
        by_source[host] -= local
        open_quotas.append((slot, quota - local))
        if host == rank:
            runs.append((slot, local))
    start, filled = sum(by_source[:rank]), 0
    for slot, quota in open_quotas:
        if (taken := min(start + by_source[rank], filled + quota) - max(start, filled)) > 0:
            runs.append((slot, taken))
        filled += quota
    return runs
