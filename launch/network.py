"""Chooses the network interface for gloo, and checks that the nodes reach each other on it.

By default gloo binds to the address of the node's host name, which on many clusters is loopback.
So each rank looks up the interface by which it reaches the rendezvous store, and names that in
GLOO_SOCKET_IFNAME while its process groups are created.
"""

import contextlib
import ipaddress
import json
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil

from meshmoe.launch.rank import LaunchError, Rank

GLOO_INTERFACE, _NCCL_INTERFACE = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_CONNECT_SECONDS = 20.0


class Interface(NamedTuple):
    """One address of a network interface."""

    name: str
    address: str


def interfaces() -> list[Interface]:
    """List the addresses of the interfaces that are up. gloo uses each interface's first."""
    down = {name for name, stats in psutil.net_if_stats().items() if not stats.isup}
    return [
        Interface(name, entry.address)
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family and name not in down and not entry.address.startswith("fe80:")
    ]


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _connection_to(host: str, port: int) -> tuple[str, str]:
    """Connect, and return the local and remote address: a name may resolve to some that fail."""
    with socket.create_connection((host, port), _CONNECT_SECONDS) as connection:
        return connection.getsockname()[0], connection.getpeername()[0]


def _route_to(address: str) -> str:
    """Return the local address from which the kernel would send to `address`. Nothing is sent."""
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))
        return probe.getsockname()[0]


def routed_address(rank: Rank, store: Any, host: tuple[str, int]) -> str | None:
    """Return this rank's address on the network between the nodes, or None if there is one node.

    All ranks must call it. Those on the store's node may reach the store by loopback, so they use
    their route to a rank on another node instead.
    """
    near, far = _connection_to(*host)
    remote = near != far and not ipaddress.ip_address(near).is_loopback
    if remote:
        store.set("network/remote", near)
    # A barrier through the store. It is numbered, because the ranks may come here again.
    barrier, arrival = divmod(store.add("network/arrived", 1) - 1, rank.world_size)
    if arrival == rank.world_size - 1:
        store.set(f"network/complete/{barrier}", "1")
    store.get(f"network/complete/{barrier}")
    if remote:
        return near
    if store.check(["network/remote"]):
        return _route_to(store.get("network/remote").decode())
    return None


def _nccl_interfaces(known: list[Interface]) -> list[Interface]:
    """Return the interfaces that NCCL_SOCKET_IFNAME names: by prefix, or exactly after "=".

    A value that starts with "^" only excludes interfaces, and so names none.
    """
    value = os.environ.get(_NCCL_INTERFACE, "")
    if value.startswith("^"):
        return []
    names = tuple(filter(None, value.removeprefix("=").split(",")))
    if value.startswith("="):
        return [one for one in known if one.name in names]
    return [one for one in known if one.name.startswith(names)]


def choose_interface(routed: str | None, *, nccl: bool) -> Interface:
    """Return the interface for gloo.

    In order of preference, that is the one in GLOO_SOCKET_IFNAME, loopback if there is one node,
    the one in NCCL_SOCKET_IFNAME if the run uses NCCL, and the one that has the address `routed`.
    """
    known, node = interfaces(), socket.gethostname()
    names = [*dict.fromkeys(one.name for one in known)]
    if given := os.environ.get(GLOO_INTERFACE):
        if missing := [name for name in given.split(",") if name not in names]:
            raise LaunchError(
                f"{GLOO_INTERFACE}={given}, but {node} has no interface '{missing[0]}' that is up "
                f"and has an address. Unset it, or choose from {', '.join(names)}."
            )
        chosen = [given.partition(",")[0]]
    elif routed is None:
        chosen = [LOOPBACK]
    else:
        on_route = [one.name for one in known if one.address == routed]
        named = [one.name for one in _nccl_interfaces(known)] if nccl else []
        chosen = [name for name in named if name in on_route] or named or on_route
    if not chosen or chosen[0] not in names:
        raise LaunchError(
            f"No interface of {node} has its address {routed or '127.0.0.1'}. "
            f"Export {GLOO_INTERFACE} as one of {', '.join(names)}."
        )
    return next(one for one in known if one.name == chosen[0])


def require_reachable(rank: Rank, store: Any, interface: Interface) -> None:
    """Check that this rank can connect to a rank of the next node. All ranks must call it.

    gloo itself would wait for the whole timeout, and then name neither a node nor an interface.
    """
    check = store.add(f"network/rounds/{rank.index}", 1)
    peer = (rank.index + rank.local_size) % rank.world_size
    if peer == rank.index:  # a launcher need not say how many ranks a node has
        peer = (rank.index + 1) % rank.world_size
    with socket.create_server(
        (interface.address, 0), family=_family(interface.address)
    ) as listener:
        here = socket.gethostname(), *interface, listener.getsockname()[1]
        store.set(f"network/{check}/at/{rank.index}", json.dumps(here))
        node, name, address, port = json.loads(store.get(f"network/{check}/at/{peer}"))
        try:
            _connection_to(address, port)
        except OSError as error:
            raise LaunchError(
                f"rank {rank.index} on {here[0]} ({interface.name}, {interface.address}) cannot "
                f"reach rank {peer} on {node} ({name}, {address}): {error.strerror or error}. "
                f"Export {GLOO_INTERFACE} as an interface that joins all nodes, with no firewall "
                "on it."
            ) from None
        if store.add(f"network/{check}/connected", 1) == rank.world_size:
            store.set(f"network/{check}/all", "1")
        store.get(f"network/{check}/all")


@contextlib.contextmanager
def gloo_interface(
    rank: Rank, store: Any, host: tuple[str, int] | None, *, nccl: bool
) -> Iterator[None]:
    """Bind the gloo groups that are created in this block to the chosen interface.

    `host` is the store's address if a launcher started the ranks, which may then span nodes.
    """
    routed = routed_address(rank, store, host) if host else None
    interface, given = choose_interface(routed, nccl=nccl), os.environ.get(GLOO_INTERFACE)
    if host:
        require_reachable(rank, store, interface)
    os.environ[GLOO_INTERFACE] = given or interface.name
    try:
        yield
    finally:
        if not given:
            del os.environ[GLOO_INTERFACE]
