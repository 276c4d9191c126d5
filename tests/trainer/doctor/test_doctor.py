"""`meshmoe doctor`, as a user starts it, on healthy machines and on faulty ones."""

import json
import os
import socket
import sys
from pathlib import Path

import pytest

from meshmoe.trainer.cli import doctor
from meshmoe.trainer.doctor.stragglers import slow_devices, slow_links
from meshmoe.trainer.errors import UserError
from tests.helpers import ROOT, shell

PLANTED = "-m", "tests.trainer.checks.planted"
FLAGS = "doctor", "device=cpu", "--json", "doctor.json"


def run(*command, faults="", **variables):
    """Return the process, and the file with its checks by name."""
    env = os.environ | {"PYTHONPATH": str(ROOT), "FAULTS": faults, "TRITON_INTERPRET": "0"}
    env["CXX"] = "absent"  # which spares torch.compile's checks
    result = shell(sys.executable, *command, env=env | variables, timeout=280)
    assert Path("doctor.json").exists(), result.stderr
    report = json.loads(Path("doctor.json").read_text())
    return result, report | {"checks": {check["name"]: check for check in report["checks"]}}


def failures(report):
    return {name: check for name, check in report["checks"].items() if not check["passed"]}


@pytest.mark.slow
def test_a_healthy_machine_passes_under_torchrun():
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    result, report = run(
        *torchrun, *rendezvous, "-m", "meshmoe", *FLAGS, "precision=bf16", CXX="g++"
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert report["passed"] and report["precision"] == "bf16"
    assert result.stdout.count("doctor: 2 ranks") == result.stdout.count("passed  all") == 1
    checks = report["checks"]
    kernels = "experts/fused/uneven, some empty", "attention/torch/MLA", "rope/compiled/QK norm"
    for name in (*kernels, "norm/compiled/residual", "router/torch/groups", "ring/documents"):
        assert 1e-4 < checks[name]["error"] < checks[name]["bound"] and checks[name]["seconds"] > 0
    for kind in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send"):
        assert checks[f"collective/{kind}"]["rate"].endswith("GB/s")
    assert "needs a GPU" in report["skipped"]["attention/flash"]


@pytest.mark.slow
def test_planted_faults_are_each_named_and_the_rest_go_on():
    faults = "wrong forward,wrong backward,crashing loss,slow rank,wrong broadcast"
    result, report = run(*PLANTED, *FLAGS, "precision=fp32", faults=faults)
    assert result.returncode == 1 and not report["passed"] and report["finished"]
    failed = failures(report)
    (crashed,) = (name for name in failed if name.startswith("loss"))
    assert failed[crashed]["message"].endswith("killed by SIGSEGV: last words")
    assert failed["experts/fused/even"]["error"] == pytest.approx(0.1, rel=1e-3)
    assert "out is off" in failed["experts/fused/even"]["message"]
    assert "grad_weights is off" in failed["experts/reference/even"]["message"]
    assert failed["collective/broadcast"]["ranks"] == [1]
    others = {name for name in failed if not name.startswith("experts/")}
    through_fused = {f"fp8_experts/fused/{recipe}" for recipe in ("rows", "blocks")}
    through_fused |= {f"fp8/emulated/{recipe}, grouped" for recipe in ("rows", "blocks")}
    assert others == {crashed, "collective/broadcast", *through_fused}
    assert {"optimizer/AdamW", "ring/GQA"} <= report["checks"].keys()
    assert [one["ranks"] for one in report["slow"]] == [[1]]
    assert f"SLOW    rank 1 ({socket.gethostname()}): a matmul" in result.stdout


@pytest.mark.slow
def test_the_rank_that_the_others_wait_for_is_named():
    result, report = run(*PLANTED, *FLAGS, "--timeout=10", faults="stuck rank")
    ((name, check),) = failures(report).items()
    assert (result.returncode, name, check["ranks"]) == (1, "collective/gloo", [1])
    assert "ring/GQA" in report["skipped"]


@pytest.mark.slow
def test_an_absent_rank_is_named_and_the_others_check_their_kernels():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launcher_variables = {
        "RANK": "0",
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    result, report = run("-m", "meshmoe", *FLAGS, "--timeout=6", **launcher_variables)
    assert result.returncode == 1
    assert "rank 1: absent after 6 s" in result.stdout
    assert list(failures(report)) == ["ranks/present"]
    assert report["checks"]["experts/fused/even"]["passed"]
    assert report["skipped"]["collective/all_reduce"] == "not all ranks are there"


def test_a_slow_gpu_is_compared_with_gpus_of_its_kind():
    seconds, names = {0: 1.0, 1: 1.1, 2: 1.4, 3: 3.0}, dict(enumerate(["H100"] * 3 + ["A100"]))
    assert [ranks for ranks, _ in slow_devices(seconds, names, "cuda")] == [[2]]


@pytest.mark.parametrize(
    ("slowed", "named"),
    [([], []), ([(1, 2), (2, 3)], [[2]]), ([(5, 6)], [[5, 6]]), ([(1, 5), (5, 9)], [[5]])],
)
def test_a_slow_rank_is_told_from_a_slow_link(slowed, named):
    nodes, times = {rank: rank // 4 for rank in range(12)}, {rank: {} for rank in range(12)}
    for a, b in [(a, a + stride) for stride in (1, 4) for a in range(12 - stride)]:
        usual = 1.0 if nodes[a] == nodes[b] else 9.0
        times[a][b] = times[b][a] = usual * (4 if (a, b) in slowed else 1)
    assert [ranks for ranks, _ in slow_links(times, nodes)] == named


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model=tiny", "model=tiny has no effect on the doctor"),
        ("--timeout=0", "takes a number"),
        ("hydra.launcher.nodes=2", "Add hydra/launcher=slurm"),
        ("--json absent/doctor.json", "--json: cannot write absent/doctor.json"),
    ],
)
def test_mistakes_are_refused(words, message):
    with pytest.raises(UserError, match=message):
        doctor.main(words.split())


def test_a_dry_run_shows_the_batch_script_and_leaves_nothing(capsys):
    launcher = ["nodes=2", "gpus_per_node=8", "dry_run=true"]
    assert doctor.main(["hydra/launcher=slurm", *(f"hydra.launcher.{k}" for k in launcher)]) == 0
    script = capsys.readouterr().out
    for flag in ("nodes=2", "ntasks-per-node=8", "gpus-per-node=8", "time=15"):
        assert f"#SBATCH --{flag}\n" in script
    assert not list(Path().glob("runs/*"))
