"""Signals, kills, hangs and second runs, from the command line."""

import _thread
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from benchmarks.soak import deterministic_metrics, rank_processes
from meshmoe.launch import watchdog
from meshmoe.launch.watchdog import RankStatus, describe_hang, find_hung_ranks
from meshmoe.trainer import files
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.errors import UserError
from tests.helpers import SMALL, TRAIN, column, read_metrics, shell, small_run, with_fault
from tests.launch.test_launch import PIPES, assert_all_leave, free_port, on_two_nodes
from tests.trainer.checkpoint.helpers import saved, step_folder

EP2 = "parallel=ep2_fsdp"
ENDLESS = "train.steps=1e6", "schedule=constant", "checkpoint.every=0", "run_dir=run"


@contextlib.contextmanager
def training(*overrides, fault="none", until="step "):
    module, env = with_fault(fault)
    command = [sys.executable, *module, "train", *SMALL, *overrides]
    with subprocess.Popen(command, env=env, start_new_session=True, **PIPES) as parent:
        try:
            assert any(line.startswith(until) for line in parent.stdout), parent.stderr.read()
            yield parent
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)


def assert_saved_at_its_last_step():
    steps = column(read_metrics("run"), "step")
    assert saved("run") == [f"step-{len(steps):06d}"] and steps == list(range(1, len(steps) + 1))
    Checkpoint.open(step_folder("run", len(steps))).require_checksums()
    return len(steps)


@pytest.mark.parametrize(
    ("layout", "number", "whom"),
    [
        ("parallel=fsdp", signal.SIGTERM, "parent"),
        (EP2, signal.SIGINT, "group, and the reader of its output"),
        (EP2, signal.SIGUSR1, "group"),
        (EP2, signal.SIGUSR2, "one rank, then all"),
    ],
)
def test_a_signal_finishes_the_step_saves_once_and_exits(layout, number, whom):
    with training(*ENDLESS, layout) as parent:
        family = psutil.Process(parent.pid).children(recursive=True)
        if whom == "one rank, then all":
            rank_processes(parent.pid)[1].send_signal(number)
            assert any(line.startswith("saved") for line in parent.stdout)
        if "reader" in whom:
            parent.stdout.close()
        (os.kill if whom == "parent" else os.killpg)(parent.pid, number)
        _, errors = parent.communicate(timeout=30)
    assert parent.returncode == 128 + number
    hint = "Saving after this step. Ctrl-C again leaves at once."
    assert errors.strip() == (hint if number == signal.SIGINT else "")
    assert (
        f"stopped  after step {assert_saved_at_its_last_step()}."
        in Path("run/train.log").read_text()
    )
    assert_all_leave(family)


@pytest.mark.parametrize("layout", ["parallel=fsdp", EP2])
def test_a_second_ctrl_c_exits_at_once(layout):
    with training(*ENDLESS, layout, fault="hang") as parent:
        family = psutil.Process(parent.pid).children(recursive=True)
        os.killpg(parent.pid, signal.SIGINT)
        assert any("Ctrl-C again" in line for line in parent.stderr)
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.wait(3) == 128 + signal.SIGINT
        assert_all_leave(family, 2)
        assert "Traceback" not in parent.stderr.read()


def test_a_live_run_is_refused_and_a_killed_one_comes_back_under_its_id(monkeypatch):
    settings = *ENDLESS, EP2, "checkpoint.every=4", "logger=wandb"
    with training(*settings, until="saved") as parent:
        monkeypatch.setattr(files, "_LOCK_WAIT_SECONDS", 0.2)
        with pytest.raises(UserError, match=r"in use by a run that is still going \(process \d+"):
            small_run(*settings)
        parent.kill()
    steps = f"train.steps={len(read_metrics('run')) + 2}"
    result = shell(*TRAIN, *SMALL, *settings, steps)
    assert result.returncode == 0 and "resumes  after step" in result.stdout, result.stderr
    assert deterministic_metrics(read_metrics("run")) == deterministic_metrics(
        small_run("schedule=constant", EP2, steps)
    )
    identity = json.loads(Path("run/run.json").read_text())["wandb_id"]
    assert [file.name for file in Path("run").rglob("*.wandb")] == [f"run-{identity}.wandb"] * 2


def test_max_restarts_brings_the_ranks_back_to_the_same_folder():
    settings = EP2, "train.steps=6", "checkpoint.every=2", "checkpoint.background=false"
    module, env = with_fault("dies at steps 4 and 6, once each")
    result = shell(
        sys.executable, *module, "train", *SMALL, *settings, "launch.max_restarts=1", env=env
    )
    assert result.returncode == 1
    assert result.stderr.count("rank 1 was killed by SIGKILL") == 2
    assert (
        result.stderr.count("restart 1 of 1") == result.stdout.count("resumes  after step 2") == 1
    )
    (run,) = Path("runs").iterdir()
    assert deterministic_metrics(small_run(*settings, f"run_dir={run}")) == deterministic_metrics(
        small_run(*settings)
    )


def test_a_users_mistake_is_not_restarted():
    diverging = "optimizer=sgd optimizer.lr=1e38 train.steps=20 launch.max_restarts=2"
    with pytest.raises(Exception, match="not finite"):
        small_run(diverging, "run_dir=run")
    assert Path("run/train.log").read_text().count("meshmoe: 1 rank") == 1


@pytest.mark.parametrize(
    ("layout", "culprit"), [("parallel=fsdp", 0), (f"{EP2} parallel.world_size=4", 3)]
)
def test_a_rank_that_hangs_is_named_with_its_stack(layout, culprit):
    with training(*layout.split(), "parallel.timeout_seconds=3", fault="hang") as parent:
        started = time.monotonic()
        _, errors = parent.communicate(timeout=30)
    assert parent.returncode == 1 and 2.5 < time.monotonic() - started < 15
    assert errors.startswith(f"error: rank {culprit} hung for 3 s (parallel.timeout_seconds)")
    assert errors.count("Stack of") == 1 and "in asleep_at_step_two" in errors


@pytest.mark.parametrize("layout", ["pp2_fsdp", "ring2_fsdp"])
def test_a_rank_that_keeps_a_receive_waiting_is_named(layout):
    settings = f"parallel={layout}", "train.micro_batch_size=3", "parallel.timeout_seconds=2"
    with training(*settings, fault="hang in a layer") as parent:
        _, errors = parent.communicate(timeout=30)
    assert errors.startswith("error: rank 1 hung") and "in asleep_in_a_layer" in errors


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_stopped_rank_is_named_with_its_stack(culprit):
    with training(*ENDLESS, EP2, "parallel.timeout_seconds=2") as parent:
        rank_processes(parent.pid)[culprit].suspend()
        _, errors = parent.communicate(timeout=30)
    assert parent.returncode == 1 and f"rank {culprit} " in errors.splitlines()[0]
    assert f"Stack of rank {culprit}:\n  File " in errors


def test_under_torchrun_a_hang_is_named_once():
    statuses, printed = on_two_nodes(EP2, "parallel.timeout_seconds=4", fault="hang")
    assert all(statuses)
    assert printed.count("error: rank 3 hung") == printed.count("in asleep_at_step_two") == 1


def test_torchrun_restarts_resume_and_its_ranks_die_with_it():
    module, env = with_fault("dies at steps 4 and 6, once each")
    Path("died at 6").touch()
    torchrun = (
        "-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1"
    )
    command = [sys.executable, *torchrun.split(), f"--master-port={free_port()}", *module, "train"]
    settings = *SMALL, *ENDLESS, EP2, "checkpoint.every=2", "checkpoint.background=false"
    with subprocess.Popen([*command, *settings], env=env, **PIPES) as agent:
        try:
            for start in ("resumes  after step 2", "saved"):
                assert any(line.startswith(start) for line in agent.stdout), agent.stderr.read()
            family = psutil.Process(agent.pid).children(recursive=True)
        finally:
            agent.kill()
        assert_all_leave(family)


def terminate_torchrun(fault, ranks, *overrides, pause=0):
    """Terminate it after a step, with a shutdown timeout of 1 s, and return the output."""
    module, env = with_fault(fault)
    torchrun = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1"
    command = [sys.executable, *torchrun.split(), f"--master-port={free_port()}", *module, "train"]
    env["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "1"
    with subprocess.Popen([*command, *SMALL, *ENDLESS, *overrides], env=env, **PIPES) as agent:
        try:
            assert any(line.startswith("step ") for line in agent.stdout), agent.stderr.read()
            family = psutil.Process(agent.pid).children(recursive=True)
            time.sleep(pause)
            agent.terminate()
            printed = agent.communicate(timeout=60)  # until the ranks close their output
        finally:
            agent.kill()
    assert_all_leave(family)
    return printed


def test_a_save_outlives_torchruns_shutdown_timeout():
    printed, errors = terminate_torchrun("slow save", 2, EP2)
    assert "forcefully exiting" in errors
    assert f"stopped  after step {assert_saved_at_its_last_step()}." in printed


def test_a_rank_that_is_stuck_does_not_outlive_torchrun_for_long():
    """As under NCCL, where the others wait for a rank that has died."""
    terminate_torchrun("hang", 1, pause=1)
    assert not Path("run/checkpoints").exists()


def test_a_hang_in_autograds_thread_is_seen():
    """On a GPU, the backward pass runs in a thread that Python did not start."""
    entered, over = threading.Event(), threading.Event()

    def stuck_in_backward():
        entered.set()
        over.wait()

    before = len(watchdog._position())
    _thread.start_new_thread(stuck_in_backward, ())
    entered.wait()
    stacks, after = watchdog._stacks(), len(watchdog._position())
    over.set()
    assert "in stuck_in_backward" in stacks.rpartition("and its autograd thread:")[2]
    assert after > before


def test_a_rank_that_is_making_progress_is_not_said_to_hang():
    statuses = {0: RankStatus("hashing", {"a": 1}, busy=True), 1: RankStatus("waiting", {"a": 2})}
    assert describe_hang(statuses, 2, 9).message.startswith(
        "rank 0 kept the others waiting for 9 s"
    )


def test_a_rank_that_waits_for_the_hung_one_is_not_blamed():
    counts = [{"a": 5, "c": 2}, {"a": 4}, {"c": 3}]  # 2 waits for 0, which waits for 1
    assert find_hung_ranks({rank: RankStatus("", begun) for rank, begun in enumerate(counts)}) == [
        1
    ]
