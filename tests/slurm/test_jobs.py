"""Submitting, waiting and failing, on a real SLURM cluster."""

import json
import os
import pty
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from meshmoe.launch.slurm import queue, step
from tests.helpers import SMALL, column, read_metrics, shell, small_run, words
from tests.slurm.helpers import (
    HOOKED_FILE,
    NO_WAIT,
    TWO_BY_TWO,
    checkout,
    ended,
    field,
    jobs,
    record,
    slurm,
    submit,
    wait_until,
)
from tests.trainer.sweep.test_snapshot import (
    USER_ARGUMENTS,
    edit_user_code,
    install_beside_user_code,
)

pytestmark = pytest.mark.timeout(400)


def losses(folder):
    return column(read_metrics(folder), "loss")


def local_losses(*overrides):
    return pytest.approx(column(small_run(*overrides), "loss"), abs=1e-5)


def test_a_queued_job_runs_the_code_and_config_that_were_submitted():
    train = checkout()
    settings = TWO_BY_TWO, NO_WAIT, "run_dir=run device=auto"
    settings += "hydra.launcher.additional_parameters.hold=true", "hydra.launcher.setup=cd"
    settings += ("hydra.launcher.additional_parameters.export=MASTER_ADDR,SLURM_CONF",)
    script = submit(train, *settings, "hydra.launcher.dry_run=true").stdout
    assert not Path("run").exists()
    result = submit(train, *settings)
    job, log = record()
    assert result.returncode == 0 and f"job {job}" in result.stdout and str(log) in result.stdout
    assert Path(f"run/slurm/{job}_submission.sh").read_text() in script
    assert "in queue" in submit(train, *settings).stdout and jobs() == [job]
    assert f"scancel {job}" in submit(train, *settings, "seed=1").stderr

    for edited in (HOOKED_FILE, "trainer/run/slurm_task.py", "conf/config.yaml"):
        Path(edited).write_text("raise SystemExit('a later edit')")
    slurm("scontrol", "release", job)
    assert ended(job) == ("COMPLETED", 0)
    assert (field(job, "NumNodes"), field(job, "NumTasks")) == ("2", "4")
    assert losses("run") == local_losses("parallel=ep4_fsdp")
    assert "Warning" not in log.read_text() and "[W" not in log.read_text()


def test_an_installed_meshmoe_runs_the_users_packages_as_they_were_submitted(monkeypatch):
    install_beside_user_code(monkeypatch)
    train = sys.executable, "-P", "-m", "meshmoe", "train", *SMALL, *USER_ARGUMENTS
    held = "hydra.launcher.additional_parameters.hold=true"
    result = submit(train, held, NO_WAIT, "parallel=ep2_fsdp run_dir=run")
    assert result.returncode == 0, result.stderr
    edit_user_code()
    job, log = record()
    slurm("scontrol", "release", job)
    assert ended(job) == ("COMPLETED", 0)
    assert "the submitted router" in log.read_text() and len(losses("run")) == 3


def test_an_exception_on_rank_3_fails_the_job_and_is_shown():
    raising = "Path('raised').touch(); raise ZeroDivisionError('injected on rank three')"
    result = submit(checkout(f"if step == 2 and RANK == 3: {raising}"), TWO_BY_TWO, "run_dir=run")
    assert time.time() - Path("raised").stat().st_mtime < 60
    job, log = record()
    assert result.returncode == 1 and ended(job) == ("FAILED", 0)
    for text in (result.stderr, log.read_text()):
        assert "rank 3 failed:" in text and text.count("Traceback") == 1
        assert "ZeroDivisionError: injected on rank three" in text


def test_a_sweep_of_four_with_one_failure_keeps_its_cap_and_a_rerun_submits_the_rest():
    failing = "run.job.config.seed == 1 and run.job.layout.expert == 2 and RANK == 0"
    train = checkout(f"if {failing}: raise KeyError('injected')")
    settings = "-m seed=1,2 parallel=fsdp,ep2_fsdp run_dir=sweep hydra.launcher.array_parallelism=1"
    command = [*train, "hydra/launcher=slurm", *words(settings)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        running = set()
        wait_until(lambda: running.add(len(jobs("-t", "R"))) or process.poll() is not None, 240)
        out, errors = process.communicate()
    assert process.returncode == 1 and max(running) == 1
    assert errors.endswith("error: 1 of 4 jobs failed: parallel=ep2_fsdp,seed=1\n")
    assert (
        out.count("(training loss)") == 3 and "FAILED: rank 0 failed: KeyError: 'injected'" in out
    )
    assert all("_" in record(job)[0] for job in Path("sweep").glob("parallel=*"))

    result = submit(checkout(), settings)
    assert result.returncode == 0 and "KeyError: 'injected'" in result.stderr
    assert (result.stdout.count("has run already"), result.stdout.count("submitted")) == (3, 1)
    assert losses("sweep/parallel=ep2_fsdp,seed=1") == local_losses("seed=1")


def test_a_search_submits_its_trials():
    search = (
        "-m experiment=lr_search hydra.sweeper.n_trials=2 hydra.sweeper.n_jobs=2 run_dir=search"
    )
    assert submit(checkout(), search).returncode == 0
    best = min(losses(job)[-1] for job in Path("search").glob("optimizer.lr=*"))
    assert f"best_value: {best}" in Path("search/optimization_results.yaml").read_text()


def test_what_slurm_refuses_is_shown_and_leaves_nothing():
    result = submit(checkout(), "hydra.launcher.partition=nowhere")
    assert result.returncode == 1 and "nvalid partition" in result.stderr
    assert "Traceback" not in result.stderr and not Path("runs").exists()


def submit_script(*lines):
    """Submit a batch script as a user would write it, and return the job's id."""
    Path("job.sh").write_text("\n".join(["#!/bin/bash", *lines, ""]))
    return slurm("sbatch", "--parsable", "-N2", "--ntasks-per-node=2", "job.sh").strip()


def test_two_concurrent_sruns_do_not_collide_even_with_a_late_rank():
    """In one batch script, each run gets a separate folder and rendezvous port."""
    late = shlex.join(["bash", "-c", 'sleep $((SLURM_PROCID == 1 ? 2 : 0)); exec "$@"', "-"])
    srun = f"srun --overlap {late} {shlex.join(checkout())} parallel=ep4_fsdp"
    job = submit_script(f"{srun} seed=0 &", f"{srun} seed=1 && wait $!")
    assert ended(job) == ("COMPLETED", 0)
    found = sorted(losses(run) for run in Path("runs").iterdir())
    expected = sorted(column(small_run(f"seed={seed}"), "loss") for seed in (0, 1))
    assert found == [pytest.approx(one, abs=1e-5) for one in expected]


def test_two_concurrent_submissions_do_not_collide():
    command = [*checkout(), "hydra/launcher=slurm", "parallel=ep2_fsdp"]
    holding = "hydra.launcher.additional_parameters.hold=true", NO_WAIT
    both = [subprocess.Popen([*command, *holding, f"seed={seed}"]) for seed in (0, 1)]
    assert [one.wait(120) for one in both] == [0, 0]
    first, second = Path("runs").iterdir()
    slurm("scontrol", "release", ",".join(jobs()))
    wait_until(lambda: len(jobs("-t", "R")) == 2, 30)
    assert [ended(record(run)[0]) for run in (first, second)] == [("COMPLETED", 0)] * 2
    assert len(losses(first)) == 3 and losses(first) != losses(second)


def test_under_a_users_srun_a_mistake_is_shown_once():
    result = shell("srun", "-N2", "-n4", *checkout(), "model.moe.top_k=13")
    assert result.returncode == 1
    assert result.stderr.count("top_k=13") == 1 and "Traceback" not in result.stderr


def test_a_shell_in_a_job_is_not_a_rank_but_the_tasks_of_its_srun_are():
    show = "from meshmoe.launch.launcher import rank_from_environment as r; "
    show += "print('is', r() and r().world_size)"
    python = shlex.join([sys.executable, "-c", show])
    controller, terminal = pty.openpty()
    script = '[ "$SLURM_PROCID" = 0 ] || exit 0; '  # the other task has no terminal
    script += f"{python} >shell.txt; srun --overlap -n2 {python} >tasks.txt"
    command = ["srun", "-n2", "--pty", "bash", "-c", script]
    subprocess.run(command, stdin=terminal, stdout=terminal, timeout=60, check=True)
    os.close(controller)
    assert Path("shell.txt").read_text() == "is None\n"
    assert Path("tasks.txt").read_text() == "is 2\n" * 2


def test_a_node_whose_name_does_not_resolve_is_found_by_its_address(monkeypatch):
    def unknown(*args):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    monkeypatch.delenv("MASTER_ADDR")
    monkeypatch.setenv("SLURM_STEP_NODELIST", "n[1-2]")
    assert step.rendezvous_host() == "127.0.0.1"
    assert not queue.has_gpus(None)


def test_the_doctor_examines_two_nodes():
    checkout()
    launcher = "hydra/launcher=slurm", "hydra.launcher.nodes=2"
    doctor = sys.executable, "-m", "meshmoe", "doctor", "--json", "doctor.json"
    result = shell(*doctor, *launcher, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(Path("doctor.json").read_text())
    assert report["passed"] and [about["node"] for about in report["ranks"].values()] == [0, 1]
    assert {"loss", "collective", "ring"} < {one["name"].split("/")[0] for one in report["checks"]}
    assert result.stdout.count("passed  all") == 1
