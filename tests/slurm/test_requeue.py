"""Time limits, pre-emption, signals and kills, on a real SLURM cluster."""

import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from benchmarks.soak import deterministic_metrics
from meshmoe.trainer.run import slurm_task
from tests.helpers import read_metrics, small_run, words
from tests.slurm.helpers import (
    NO_WAIT,
    TWO_BY_TWO,
    checkout,
    ended,
    field,
    reached,
    record,
    slurm,
    submit,
    wait_until,
    wandb_files,
)
from tests.slurm.test_jobs import submit_script

pytestmark = pytest.mark.timeout(400)

STEPS = "train.steps=40 checkpoint.every=0 checkpoint.keep=null"
RUN = f"{STEPS} {TWO_BY_TWO} run_dir=run logger=wandb"
# The first attempt starts quickly and is then too slow to finish. The next is not slowed.
SLOW = "if ATTEMPT == 0: time.sleep(step / 12)"


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    os.chdir(tmp_path_factory.mktemp("uninterrupted"))
    return deterministic_metrics(small_run(STEPS, "parallel=ep4_fsdp"))


def assert_requeued_once(job, uninterrupted):
    assert ended(job, 240) == ("COMPLETED", 1)
    assert deterministic_metrics(read_metrics("run")) == uninterrupted
    assert len(list(Path("run/checkpoints").iterdir())) == 2
    assert not Path("run/metrics.undone.jsonl").exists()
    files, expected = wandb_files()
    assert files == [expected] * 2


def test_one_rank_is_signalled_in_mid_step_and_then_all(uninterrupted):
    everyone = "os.system('scancel --signal=USR2 $SLURM_JOB_ID')"
    fault = (
        f"if (step, RANK, ATTEMPT) == (5, 2, 0): signal.raise_signal({signal.SIGUSR2}); {everyone}"
    )
    result = submit(checkout(fault), RUN)
    assert result.returncode == 0, result.stderr
    assert_requeued_once(record()[0], uninterrupted)


def test_a_job_that_reaches_its_time_limit(uninterrupted):
    # SLURM may signal a minute early, so the second attempt is given longer.
    limit = "hydra.launcher.timeout_min=2 hydra.launcher.signal_delay_s=60"
    assert submit(checkout(SLOW), RUN, NO_WAIT, limit).returncode == 0
    job, log = record()
    wait_until(lambda: field(job, "Restarts") == "1", 150)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=10")
    assert_requeued_once(job, uninterrupted)
    assert "DUE TO TIME LIMIT" not in log.read_text()


def test_a_job_of_an_array_is_pre_empted(uninterrupted):
    sweep = f"{STEPS} {TWO_BY_TWO} logger=wandb -m seed=0,1 run_dir=sweep"
    assert (
        submit(checkout(SLOW), sweep, NO_WAIT, "hydra.launcher.array_parallelism=1").returncode == 0
    )
    Path("run").symlink_to("sweep/seed=0")
    slurm("scontrol", "hold", other := record("sweep/seed=1")[0])
    reached(3)
    slurm("sbatch", "-p", "urgent", "-N2", "--exclusive", "--wrap", "sleep 1")
    assert_requeued_once(record()[0], uninterrupted)
    assert field(other, "Restarts") == "0"


def test_scancel_saves_and_does_not_requeue():
    assert submit(checkout(SLOW), RUN, NO_WAIT).returncode == 0
    reached(3)
    slurm("scancel", job := record()[0])
    assert ended(job) == ("CANCELLED", 0)
    (saved,) = Path("run/checkpoints").iterdir()
    assert saved.name == f"step-{len(read_metrics('run')):06d}"


def test_after_sigkill_the_same_command_resumes_with_the_same_wandb_id(uninterrupted):
    dying = "Path('died').touch(); os.kill(os.getpid(), signal.SIGKILL)"
    train = checkout(f"if (step, RANK) == (24, 1) and not Path('died').exists(): {dying}")
    saving = "checkpoint.every=10 checkpoint.background=false"
    result = submit(train, RUN, saving)
    assert result.returncode == 1 and "task 1: Killed" in result.stderr
    assert submit(train, RUN, saving).returncode == 0
    assert "resumes  after step 20" in record()[1].read_text()
    assert deterministic_metrics(read_metrics("run")) == uninterrupted
    files, expected = wandb_files()
    assert files == [expected] * 2


def test_a_users_batch_script_is_requeued_on_the_time_limit_signal(uninterrupted):
    train = [*checkout(SLOW), *words(STEPS, "parallel=ep4_fsdp run_dir=run logger=wandb")]
    job = submit_script(f"srun {shlex.join(train)}")
    reached(3)
    subprocess.run(["scancel", "--signal=USR2", job], check=True)
    assert_requeued_once(job, uninterrupted)


def test_a_job_that_has_not_advanced_is_not_requeued_again(monkeypatch):
    job = slurm("sbatch", "--parsable", "--wrap", "sleep 300").strip()
    monkeypatch.setenv("SLURM_JOB_ID", job)
    for restarts, (step, obstacle) in enumerate([(5, None), (5, "no further than step 5")]):
        wait_until(lambda: field(job, "JobState") == "RUNNING")
        assert int(field(job, "Restarts")) == restarts
        result = slurm_task._requeue(".", step)
        assert obstacle in result if obstacle else result is None
    assert field(job, "JobState") == "RUNNING"
