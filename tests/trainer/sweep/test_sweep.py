"""Sweeps on this machine."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

from meshmoe.trainer.cli.main import main
from meshmoe.trainer.sweep.jobs import folder_name
from tests.helpers import SMALL, TRAIN, column, read_metrics, words


@pytest.fixture
def sweep(capfd):
    """Return a function that runs a sweep, and gives its exit status, stdout and stderr."""
    return lambda *overrides: (
        main(["train", "-m", *SMALL, *words(*overrides)]),
        *capfd.readouterr(),
    )


def table(out):
    """Return the rows of the results table, each as [job, loss, the rest]."""
    lines = out[out.rindex("\njob  ") :].strip().partition("\n\n")[0].splitlines()
    return [line.split(maxsplit=2) for line in lines[1:]]


@pytest.mark.slow
def test_a_failure_stops_no_other_job_and_the_same_command_runs_the_rest(sweep):
    settings = "run_dir=sweep eval.every=3 optimizer=sgd train.max_skipped_steps=1"
    settings += " checkpoint.every=1 parallel=fsdp,ep2_fsdp"
    status, out, errors = sweep(settings, "optimizer.lr=1e38,0.3")
    good = [f"optimizer.lr=0.3,parallel={layout}" for layout in ("fsdp", "ep2_fsdp")]
    bad = [name.replace("0.3", "1e+38") for name in good]
    rows = table(out)
    assert status == 1 and {row[0] for row in rows[:2]} == set(good)
    assert [row[:2] for row in rows[2:]] == [[name, "FAILED:"] for name in bad]
    assert errors.endswith(f"error: 2 of 4 jobs failed: {'; '.join(bad)}\n")
    for name, loss, speed in rows[:2]:
        metrics = read_metrics(Path("sweep", name))
        assert loss == f"{metrics[-1]['eval_loss']:.4f}"
        assert speed == f"{sum(column(metrics, 'tokens_per_second')[1:]) / 2:,.0f}"
    logs = [Path("sweep", name, "train.log") for name in good]
    assert "meshmoe: 1 rank " in logs[0].read_text() and "meshmoe: 2 ranks" in logs[1].read_text()

    Path("sweep", good[1], "checkpoints", "step-000003").rename("lost")
    status, again, _ = sweep("optimizer.lr=0.3,0.30", settings)
    assert status == 0 and f"has run already: {good[0]}" in again
    assert [log.read_text().count("meshmoe: ") for log in logs] == [1, 2]
    assert "resumes  after step 2" in logs[1].read_text()
    assert sorted(row[:2] for row in table(again)) == sorted(row[:2] for row in rows[:2])
    status, narrowed, _ = sweep(settings.replace(",ep2_fsdp", ""), "optimizer.lr=0.3")
    assert status == 0 and f"has run already: {good[0]}" in narrowed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "parallel.expert_parallel_size=2,5",
            "1 of 2 are refused.\nparallel.expert_parallel_size=5:",
        ),
        ("train.micro_batch_size=2,7 run_dir=a/b", "7 does not divide"),
        ("parallel=fsdp,nonsense", "Unknown preset parallel=nonsense"),
        ("seed=1,2 hydra.sweep.subdir=x", "has no effect"),
        ("seed=1,2 hydra.sweeper.max_batch_size=1", "before all are checked"),
        ("seed=1,2 hydra.launcher.nodes=2", "Add hydra/launcher=slurm"),
        ("hydra/sweeper=optuna_tpe", "nothing to search"),
        ("optimizer.lr=interval(0,1)", "add hydra/sweeper=optuna_tpe"),
        ("hydra/sweeper=optuna_tpe optimizer.lr=interval(1,0)", "hydra.sweeper: "),
    ],
)
def test_every_job_is_checked_before_the_first_starts(sweep, overrides, message):
    status, out, errors = sweep(overrides)
    assert (status, out) == (1, "") and message in errors
    assert not list(Path().iterdir())


def test_values_that_are_unsafe_in_a_path_get_distinct_folders():
    texts = ["a=b/c", "a=b_c", "a=b c", "a=../..", "a=" + "é" * 300, "a=" + "é" * 301]
    names = [folder_name(text) for text in texts]
    assert len(set(names)) == len(texts) and names[1] == "a=b_c"
    assert all("/" not in name and len(name.encode()) <= 120 for name in names)


@pytest.mark.slow
def test_optuna_minimises_the_evaluation_loss_and_proposes_the_same_again(sweep):
    settings = "experiment=lr_search hydra.sweeper.n_trials=3 eval.every=3 run_dir=search"
    status, out, _ = sweep(settings)
    losses = {job.name: read_metrics(job)[-1]["eval_loss"] for job in Path("search").glob("*=*")}
    best = yaml.safe_load(Path("search/optimization_results.yaml").read_text())
    assert status == 0 and len(losses) == 3 and best["best_value"] == min(losses.values())
    assert [row[0] for row in table(out)] == sorted(losses, key=losses.get)
    assert table(out)[0][0] == f"optimizer.lr={best['best_params']['optimizer.lr']}"
    status, again, _ = sweep(settings)
    assert (status, again.count("has run already"), table(again)) == (0, 3, table(out))


def test_a_search_in_which_every_trial_fails_ends_with_its_table(sweep):
    status, out, errors = sweep(
        "hydra/sweeper=optuna hydra.sweeper.n_trials=2 model.moe.top_k=13,14"
    )
    assert status == 1 and "Traceback" not in errors
    assert {row[1] for row in table(out)} == {"FAILED:"}


@pytest.mark.slow
def test_a_killed_job_costs_only_itself_and_a_signal_ends_the_sweep():
    command = [*TRAIN, "-m", *SMALL, "train.steps=1e6", "seed=1,2,3", "checkpoint.every=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as parent:
        assert any(line.startswith("step ") for line in parent.stdout)
        holder = next(Path("runs").glob("*_sweep/seed=1/.lock")).read_text().split()[1]
        os.kill(int(holder), signal.SIGKILL)
        assert any(line.startswith("job 2 of 3") for line in parent.stdout)
        assert any(line.startswith("step ") for line in parent.stdout)
        parent.terminate()
        out = parent.stdout.read()
    assert parent.returncode == 128 + signal.SIGTERM
    assert [row[1] for row in table(out)] == ["FAILED:", "stopped", "not"]


@pytest.mark.slow
def test_a_key_may_have_no_effect_on_some_jobs_but_not_on_all(sweep):
    assert sweep("run_dir=sweep optimizer=adamw,sgd optimizer.momentum=0.5")[0] == 0
    configs = (Path(f"sweep/optimizer={kind}/config.yaml").read_text() for kind in ("adamw", "sgd"))
    assert [yaml.safe_load(text)["optimizer"]["momentum"] for text in configs] == [0, 0.5]
    status, _, errors = sweep("seed=1,2 optimizer.momentum=0.5")
    assert status == 1 and "optimizer.momentum has no effect" in errors
