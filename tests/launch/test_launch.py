"""Ranks start, fail and stop together."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from benchmarks.soak import rank_processes
from meshmoe.launch import local, stop
from meshmoe.launch.local import LocalRanks
from meshmoe.launch.rank import Rank
from meshmoe.trainer.metrics import folder
from tests.helpers import SMALL, TRAIN, column, read_metrics, shell, small_run, with_fault

EP2 = [*SMALL, "parallel=ep2_fsdp"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def alive(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(running, processes))


def assert_all_leave(processes, seconds=10):
    deadline = time.monotonic() + seconds
    while alive(processes) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not alive(processes)


@pytest.fixture
def training():
    """Yield a run that has taken a step and started wandb, and all of its child processes."""
    command = [*TRAIN, *EP2, "train.steps=1e6", "train.log_every=50", "logger=wandb"]
    with subprocess.Popen(command, start_new_session=True, **PIPES) as parent:
        # wandb starts in the background, which can take longer than many steps.
        steps = (line for line in parent.stdout if line.startswith("step"))
        assert any(list(Path("runs").rglob("*.wandb")) for _ in steps)
        family = psutil.Process(parent.pid).children(recursive=True)
        yield parent, family
        for process in [parent, *alive(family)]:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_parent(training, number):
    parent, family = training
    parent.send_signal(number)
    assert_all_leave(family)
    _, errors = parent.communicate(timeout=10)
    assert parent.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert "Traceback" not in errors
    assert len(list(Path("runs").glob("*/checkpoints/step-*"))) >= (number == signal.SIGTERM)


def test_a_killed_rank_is_named_and_ends_the_rest(training):
    parent, family = training
    rank_processes(parent.pid)[1].kill()
    _, errors = parent.communicate(timeout=10)
    assert parent.returncode == 1
    assert "error: rank 1 was killed by SIGKILL" in errors
    assert "Traceback" not in errors
    assert_all_leave(family)


def test_a_ranks_error_is_shown_once():
    module, env = with_fault("exception")
    result = shell(
        sys.executable, *module, "train", *SMALL, "parallel=ep4_fsdp", env=env, timeout=60
    )
    assert result.returncode == 1
    assert result.stderr.startswith("error: rank 1 failed:")
    assert result.stderr.count("Traceback") == 1
    assert result.stderr.endswith("ZeroDivisionError: planted on rank one\n")


def test_two_runs_at_once_do_not_mix_even_with_a_late_rank():
    module, env = with_fault("late rank")
    runs = [
        subprocess.Popen([sys.executable, *module, "train", *EP2, f"seed={seed}"], env=env, **PIPES)
        for seed in (0, 1)
    ]
    assert [(run.communicate(timeout=90)[1], run.returncode) for run in runs] == [("", 0)] * 2
    first, second = (column(read_metrics(run), "loss") for run in Path("runs").iterdir())
    assert len(first) == len(second) == 3
    assert first != second


def test_runs_that_start_in_one_second_get_different_folders(monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda _: "noon")
    assert [folder.create(None).name for _ in range(3)] == ["noon", "noon_2", "noon_3"]


def test_ranks_do_not_import_another_meshmoe_from_the_working_folder():
    for package in ("meshmoe", "models", "conf", "launch"):
        Path(package).mkdir()
        Path(package, "__init__.py").write_text("raise SystemExit('the wrong package')")
    result = shell(*TRAIN, *EP2)
    assert (result.returncode, result.stderr) == (0, "")


def test_ranks_can_be_spawned_as_for_gpus_and_on_macos():
    script = "import sys, meshmoe.launch.local; meshmoe.launch.local._USE_FORK_SERVER = False\n"
    script += "from meshmoe.trainer.cli.main import main; sys.exit(main())"
    result = shell(sys.executable, "-c", script, "train", *EP2)
    assert (result.returncode, result.stderr) == (0, "")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def on_two_nodes(*overrides, fault="none"):
    """Run two torchruns of two ranks each, and return their exit statuses and all output."""
    port = free_port()
    module, env = with_fault(fault)
    del env["GLOO_SOCKET_IFNAME"]  # the ranks choose it
    torchrun = (
        f"-m torch.distributed.run --nnodes 2 --nproc-per-node 2 --master-port {port}".split()
    )
    nodes = [
        subprocess.Popen(
            [
                sys.executable,
                *torchrun,
                "--master-addr=127.0.0.1",
                f"--node-rank={node}",
                *module,
                "train",
                *SMALL,
                *overrides,
            ],
            env=env,
            **PIPES,
        )
        for node in (0, 1)
    ]
    try:
        printed = "".join(text for node in nodes for text in node.communicate(timeout=120))
    finally:
        for node in nodes:
            node.terminate()
    return [node.returncode for node in nodes], printed


def test_torchrun_on_two_nodes_learns_what_one_process_learns():
    statuses, printed = on_two_nodes("parallel=hsdp", "parallel.expert_parallel_size=2")
    assert statuses == [0, 0], printed
    assert printed.count("replicate 2 x fsdp 2") == 1
    (run,) = Path("runs").iterdir()
    assert column(read_metrics(run), "loss") == pytest.approx(column(small_run(), "loss"), abs=1e-5)


@pytest.mark.parametrize(
    ("override", "fault", "message"),
    [
        ("parallel.world_size=8", "none", "but the launcher started 4 ranks"),
        ("parallel=ep4_fsdp", "exception", "ZeroDivisionError: planted on rank one"),
    ],
)
def test_torchrun_shows_an_error_once_and_ends_every_node(override, fault, message):
    statuses, printed = on_two_nodes(override, fault=fault)
    assert all(statuses)
    assert printed.count(message) == printed.count("\nerror: ") + printed.startswith("error: ") == 1


def terminate_a_subprocess_and_signal_itself(rank):
    with subprocess.Popen(["sleep", "10"]) as process:
        process.terminate()
    os.kill(os.getpid(), signal.SIGUSR1)
    with stop.listening(show_hint=False) as request:
        return process.returncode, request.number


def test_a_rank_defers_stop_signals_and_its_subprocesses_do_not():
    """lm-eval's `Pool` ends its workers with SIGTERM, and waits for them."""
    results = LocalRanks(1).run(terminate_a_subprocess_and_signal_itself)
    assert results == [(-signal.SIGTERM, signal.SIGUSR1)]


def spin_beside_idle_threads(_rank):
    for _ in range(16):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    Path("spinning").touch()
    while True:
        Rank()


def test_the_stack_of_a_stopped_rank_is_its_main_threads_and_is_whole():
    rank = LocalRanks(1)._start(spin_beside_idle_threads, Rank())
    try:
        while not Path("spinning").exists():
            assert rank.process.is_alive()
            time.sleep(0.05)
        for _ in range(5):
            rank.send_signal(signal.SIGSTOP)
            time.sleep(0.02)
            _, *frames = local._dump_stack(rank).splitlines()
            assert all(frame.startswith('  File "') for frame in frames)
            assert any(frame.endswith("in spin_beside_idle_threads") for frame in frames)
    finally:
        rank.process.kill()
