"""What is asked of SLURM, and what is refused first. `tests/slurm` runs the jobs."""

from pathlib import Path

import pytest

from meshmoe.launch import launcher
from meshmoe.launch.cpu import share_cores
from meshmoe.launch.rank import Rank
from meshmoe.launch.slurm import step
from meshmoe.trainer.cli.main import main
from meshmoe.trainer.config.schema import key_types
from meshmoe.trainer.config.slurm import SlurmConfig
from meshmoe.trainer.run.commands import train
from meshmoe.trainer.sweep.jobs import Trial
from meshmoe.trainer.sweep.slurm import SlurmRunner
from tests.helpers import SMALL, compose, words

# Each key with the lines that it must put in the script.
EFFECTS = {
    "nodes=2": ["--nodes=2", "--ntasks-per-node=2"],
    "gpus_per_node=2": [],
    "gpu_type=h100": ["--gpus-per-node=h100:2"],
    "cpus_per_task=6": ["#SBATCH --cpus-per-task=6", "=1 --cpus-per-task=6"],
    "mem_gb=1.5": ["--mem=1536M"],
    "timeout_min=30": ["--time=30"],
    "signal_delay_s=90": ["--signal=USR2@90"],
    "partition=a,b": ["--partition=a,b"],
    "account=007": ["--account=007"],
    "qos=high": ["--qos=high"],
    "name=my run": ["--job-name='my run'"],
    "array_parallelism=2": ["--array=0-2%2"],
    "setup=[module load cuda/12.4, export A=b]": ["\nmodule load cuda/12.4\nexport A=b\n"],
    "additional_parameters.exclusive=true": ["#SBATCH --exclusive\n"],
    "additional_parameters.mail-type=END,FAIL": ["--mail-type=END,FAIL"],
    "srun_args=--mounts=/a:/a,/b:/b": [" --export=ALL --mounts=/a:/a,/b:/b "],
    "dry_run=true": ["Nothing was submitted"],
}


@pytest.fixture
def submit(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")  # no SLURM, wherever the tests run
    return lambda *args: (main(["train", *SMALL, *args]), *capsys.readouterr())


def test_every_key_reaches_the_script(submit):
    keys = [f"hydra.launcher.{key}" for key in EFFECTS]
    sweep = "-m", "seed=1,2,3", "device=auto", "parallel=ep2_fsdp"
    status, out, errors = submit("hydra/launcher=slurm", *sweep, *keys)
    assert (status, errors) == (0, "")
    assert [line for lines in EFFECTS.values() for line in lines if line not in out] == []
    tested = {key.replace("=", ".").partition(".")[0] for key in EFFECTS}
    assert key_types(SlurmConfig).keys() - tested == {"wait"}  # which tests/slurm has
    assert not list(Path().iterdir())


def test_jobs_of_different_sizes_get_separate_arrays(submit):
    settings = "hydra/launcher=slurm hydra.launcher.dry_run=true hydra.launcher.nodes=2 device=cuda"
    _, out, _ = submit("-m", *words(settings, "parallel=fsdp,ep2_fsdp,ep4_fsdp"))
    pair, alone = out.split("# For ")[1:]
    assert "--array=0-1" in pair and "--ntasks-per-node=1" in pair and "--gpus-per-node=1" in pair
    assert "--array" not in alone and "--gpus-per-node=2" in alone and "-per-task=4" in alone


def test_gpus_that_a_flag_asks_for_are_all_used(submit):
    settings = "hydra/launcher=slurm hydra.launcher.dry_run=true hydra.launcher.nodes=2 device=auto"
    _, out, _ = submit(*words(settings, "hydra.launcher.additional_parameters.gres=gpu:a100:4"))
    assert "--ntasks-per-node=4" in out and "--gpus-per-node" not in out


def test_a_recipe_can_choose_the_launcher_and_still_be_rehearsed(submit):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/big.yaml").write_text(
        "defaults:\n  - override /hydra/launcher: slurm\n"
        "hydra:\n  launcher:\n    nodes: 2\n    dry_run: true\n"
        "    additional_parameters:\n      begin: 16:00\n"
    )
    recipe = "--config-dir", "mine", "experiment=big"
    status, out, _ = submit(*recipe)
    assert status == 0 and "--nodes=2" in out and "--begin=16:00" in out
    assert "done     3 steps" in submit(*recipe, "hydra/launcher=basic")[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("", "sbatch is not on the path"),
        ("model.moe.top_k=13", "top_k"),
        ("data=text data.path=missing.txt", "missing.txt"),
        ("fsdp_plan.apply_modules=[nothing]", "nothing"),
        ("hydra.launcher.nodes=5", "does not divide over 5"),
        ("hydra.launcher.nodes=3 parallel.world_size=4", "nodes=3 does not divide the world size"),
        ("hydra.launcher.gpus_per_node=2 parallel=ep4_fsdp", "expert_parallel_size=4 does not"),
        ("hydra.launcher.gpus_per_node=2 parallel.world_size=4 device=auto", "need a GPU each"),
        ("hydra.launcher.gpus_per_node=0 device=cuda", "is set to use GPUs"),
        ("hydra.launcher.timeout_min=10", "leaves no time to train"),
        ("hydra.launcher.timeout_min=1:30:00", "It takes an integer"),
        ("hydra.launcher.partiton=a", "Did you mean hydra.launcher.partition"),
        ("hydra.launcher.additional_parameters.time=5", "Use hydra.launcher.timeout_min"),
        ("hydra.launcher.setup=${HOME}", "write $NAME"),
        ("hydra.launcher.constraint=a", "additional_parameters.FLAG"),
        ("launch.max_restarts=1", "Under SLURM, submit again"),
        ("-m experiment=lr_search hydra.launcher.wait=false", "needs each result"),
        ("experiment=lr_search", "Add -m"),
    ],
)
def test_a_bad_job_is_refused_before_the_queue(submit, overrides, message):
    status, out, errors = submit("hydra/launcher=slurm", *overrides.split())
    assert (status, out) == (1, "") and message in errors
    assert not list(Path().iterdir())


@pytest.fixture
def srun(monkeypatch):
    """Set the variables of an srun task, and return a function that sets more."""

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    set_variables(JOB_ID=7, STEP_ID=0, STEP_NUM_TASKS=11, STEP_TASKS_PER_NODE="4(x2),3")
    set_variables(PROCID=9, LOCALID=1, NODEID=2, STEP_NODELIST="127.0.0.[1-2,5],other[3-4]")
    return set_variables


def test_a_task_knows_its_rank_its_cores_and_its_gpu(srun, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("meshmoe.launch.cpu.usable_cores", lambda: 6)
    rank = launcher.rank_from_environment()
    assert rank == Rank(9, 11, 1, 3) and launcher.store_address()[0] == "127.0.0.1"
    assert (step.gpus_are_bound(), share_cores(rank)) == (False, 2)
    srun(GPUS_PER_TASK=1, CPUS_PER_TASK=6)
    assert (step.gpus_are_bound(), share_cores(rank)) == (True, 6)
    for name, value in {"RANK": 9, "WORLD_SIZE": 11, "LOCAL_RANK": 1, "MASTER_ADDR": "a"}.items():
        monkeypatch.setenv(name, str(value))  # as a container's hook does
    assert launcher.rank_from_environment() == rank


def test_jobs_and_steps_get_different_rendezvous_ports(srun):
    ports = set()
    for job in range(99_990, 100_020):
        for number in range(8):
            srun(JOB_ID=job, STEP_ID=number)
            ports.add(step.rendezvous_port())
    assert len(ports) == 240 and max(ports) < 32_768


def test_a_lone_task_is_not_a_rank(srun):
    srun(STEP_NUM_TASKS=1)
    assert launcher.rank_from_environment() is None


@pytest.mark.slow
def test_the_same_command_asks_for_the_same_once_the_job_has_a_checkpoint():
    def digest():
        runner, trial = SlurmRunner(Path("run").absolute()), Trial("run")
        config = compose("device=cpu precision=fp32 train.seq_length=8 run_dir=run")
        runner.validate(trial, config, SlurmConfig(dry_run=True))
        return runner._requests[trial.folder].digest

    before = digest()
    train(compose("device=cpu precision=fp32 train.seq_length=8 run_dir=run"))
    assert digest() == before
