"""Makes two nodes of this machine: network namespaces, joined by a link that can be rate-limited.

They live in a user namespace of their own, so they need no privilege and leave nothing behind. It
needs Linux, with `unshare`, `nsenter`, `ip` and `tc`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.runs import ROOT, RunFailed

_LINK = "link0"
_SCRIPT = f"""
unshare --net sleep infinity & other=$!
trap 'kill $other' EXIT
until [ "$(readlink /proc/$other/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
ip link add {_LINK} type veth peer name {_LINK} netns $other
node() {{
    ip address add 10.0.0.$(($1 + 1))/24 dev {_LINK} && ip link set {_LINK} up && ip link set lo up
    exec "$2" -m torch.distributed.run --nnodes 2 --node-rank "$1" --master-addr 10.0.0.1 "${{@:3}}"
}}
export -f node
nsenter --net=/proc/$other/ns/net bash -ec 'node 1 "$@"' node "$@" & second=$!
(node 0 "$@")
wait $second
"""


def run_on_two_nodes(ranks_per_node: int, module: str, *args: str) -> Any:
    """Run a module under torchrun on both nodes. Return the JSON value that it prints last."""
    torchrun = sys.executable, "--nproc-per-node", str(ranks_per_node), "-m", module, *args
    command = "unshare", "--map-root-user", "--net", "bash", "-ec", _SCRIPT, "nodes", *torchrun
    environment = os.environ | {"GLOO_SOCKET_IFNAME": _LINK, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RunFailed(done.stderr[-3000:])
    return json.loads(done.stdout.splitlines()[-1])


def limit_rate(megabits: float) -> None:
    """Limit what this node sends to the other, in Mbit/s."""
    bucket = "tbf", "rate", f"{megabits}mbit", "burst", "128kb", "latency", "200ms"
    subprocess.run(["tc", "qdisc", "replace", "dev", _LINK, "root", *bucket], check=True)


def bytes_on_the_link() -> int:
    """Return what this node has sent and received so far, with all protocols' headers."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    counters = next(line.partition(":")[2] for line in lines if _LINK in line).split()
    return int(counters[0]) + int(counters[8])
