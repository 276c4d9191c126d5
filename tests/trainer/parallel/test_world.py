"""The network interface that gloo is given. The other nodes are mocked, and traffic is loopback."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from meshmoe.launch import network
from meshmoe.launch.network import LOOPBACK, Interface
from meshmoe.launch.rank import LaunchError, Rank
from meshmoe.trainer.run import driver
from tests.helpers import small_run

NODE = [
    Interface(LOOPBACK, "127.0.0.1"),
    Interface("docker0", "198.51.100.1"),
    Interface("eth0", "192.0.2.1"),
    Interface("ib0", "203.0.113.1"),
    Interface("ib1", "203.0.113.129"),
]


def on_all(ranks, work):
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=3))
    with ThreadPoolExecutor(len(ranks)) as pool:
        return [pool.submit(work, rank, store) for rank in ranks]


@pytest.mark.parametrize(
    ("connections", "expected"),
    [
        ([("127.0.0.1", "127.0.1.1"), ("192.0.2.2", "192.0.2.1")], ["192.0.2.1", "192.0.2.2"]),
        ([("198.51.100.1",) * 2, ("192.0.2.2", "192.0.2.1")], ["192.0.2.1", "192.0.2.2"]),
        ([("127.0.0.1", "127.0.1.1"), ("192.0.2.1",) * 2], [None, None]),
    ],
    ids=["its name is loopback", "its name is on another network", "one node"],
)
def test_the_first_node_takes_the_route_back_to_the_others(monkeypatch, connections, expected):
    monkeypatch.setattr(network, "_connection_to", lambda _, port: connections[port])
    monkeypatch.setattr(network, "_route_to", {"192.0.2.2": "192.0.2.1"}.get)

    def twice(rank, store):  # as a process may join the same store again
        return [network.routed_address(rank, store, ("first", rank.index)) for _ in range(2)]

    found = on_all([Rank(0, 2), Rank(1, 2)], twice)
    assert [one.result() for one in found] == [[address] * 2 for address in expected]


@pytest.mark.parametrize(
    ("routed", "gloo", "nccl", "expected"),
    [
        ("192.0.2.1", "", "", "eth0"),
        ("192.0.2.1", "ib1,ib0", "eth", "ib1"),
        ("192.0.2.1", "", "ib", "ib0"),
        ("203.0.113.129", "", "ib", "ib1"),
        ("192.0.2.1", "", "=ib,ib1", "ib1"),
        ("192.0.2.1", "", "^lo,docker", "eth0"),
        ("192.0.2.1", "", "bond", "eth0"),
        (None, "", "ib", LOOPBACK),
    ],
)
def test_the_choice_of_interface(monkeypatch, routed, gloo, nccl, expected):
    monkeypatch.setattr(network, "interfaces", lambda: NODE)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", gloo)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", nccl)
    assert network.choose_interface(routed, nccl=True).name == expected
    if routed == "192.0.2.1" and not gloo:
        assert network.choose_interface(routed, nccl=False).name == "eth0"


def test_an_interface_that_is_not_there_is_refused(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib9")
    with pytest.raises(LaunchError, match=f"no interface 'ib9'.* choose from .*{LOOPBACK}"):
        small_run()


@pytest.mark.slow
def test_a_node_that_cannot_be_reached_is_named(monkeypatch):
    here, connect = threading.local(), network._connection_to

    def behind_a_firewall(*address):
        if here.index == 1:
            raise TimeoutError("timed out")
        return connect(*address)

    def check(rank, store):
        here.index = rank.index
        network.require_reachable(rank, store, NODE[0])

    ranks = [Rank(index, 4, index % 2, 2) for index in range(4)]
    assert [one.exception() for one in on_all(ranks, check)] == [None] * 4
    monkeypatch.setattr(network, "_connection_to", behind_a_firewall)
    errors = [one.exception() for one in on_all(ranks, check)]
    place = f"{socket.gethostname()} ({LOOPBACK}, 127.0.0.1)"
    assert str(errors[1]).startswith(f"rank 1 on {place} cannot reach rank 3 on {place}: timed out")
    assert all(errors)  # none goes on to wait in gloo


def test_the_gloo_groups_are_made_before_the_data_is_opened(monkeypatch):
    events, new_gloo_group, open_sources = [], driver.new_gloo_group, driver.open_sources

    def recording_group(seconds):
        events.append(os.environ["GLOO_SOCKET_IFNAME"])
        return new_gloo_group(seconds)

    monkeypatch.setattr(driver, "new_gloo_group", recording_group)
    monkeypatch.setattr(driver, "open_sources", lambda c: events.append("data") or open_sources(c))
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    small_run("train.steps=1")
    assert events == [LOOPBACK, LOOPBACK, "data"]
    assert "GLOO_SOCKET_IFNAME" not in os.environ
