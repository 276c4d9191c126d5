"""A user's callbacks are told of a run, add metrics to it, and stop it on all ranks."""

import json
import re
import sys
import threading
from pathlib import Path

import pytest

import meshmoe
from meshmoe.launch import stop
from meshmoe.trainer.checkpoint import saver
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.slurm import SlurmConfig
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.run import driver, slurm_task
from meshmoe.trainer.sweep.jobs import Trial
from meshmoe.trainer.sweep.slurm import SlurmRunner
from tests.helpers import SMALL, column, compose, read_metrics, small_config, small_job, words
from tests.trainer.checkpoint.helpers import (
    SIX,
    assert_same_tensors,
    run,
    saved,
    state,
    step_folder,
)
from tests.warm import warm

MODULE = "tests.trainer.run.callbacks"


def recorder(arguments="rank:0"):
    return f"callbacks=[{{_target_:{MODULE}.Recorder,{arguments}}}]"


def calls(rank=0):
    return " ".join(json.loads(Path(f"run/calls-{rank}.json").read_text()))


def test_a_callback_is_told_of_everything_in_order_and_changes_nothing(uninterrupted):
    source, plain = uninterrupted()
    rows = run("run", recorder(), "checkpoint.background=false eval.at_start=true")
    assert calls() == (
        "start0 eval0 step1 step2 eval2 step3 save3 step4 eval4 step5 step6 eval6 save6 end"
    )
    for key in ("loss", "tokens"):
        assert column(rows[1:], f"callback/{key}") == column(plain, key)
    assert column(rows, "callback/eval_loss") == column(rows, "eval_loss")
    assert_same_tensors(step_folder("run", 6), step_folder(source, 6))


def test_a_stop_saves_and_the_run_resumes_with_the_callbacks_state(uninterrupted):
    rows = run("run", recorder("stop:eval2"))
    assert column(rows, "step") == [1, 2] and calls().endswith("eval2 save2 end")
    assert state(step_folder("run", 2))["stop_reason"] == f"{MODULE}.Recorder: enough"
    rows = run("run", recorder("stop:eval2"))
    assert calls().startswith("start2 step3")
    assert column(rows, "callback/steps") == [1, 2, 3, 4, 5, 6]
    assert column(rows, "callback/tokens") == column(rows, "tokens")
    assert_same_tensors(step_folder("run", 6), step_folder(uninterrupted()[0], 6))


def test_where_the_host_runs_ahead_a_stop_waits_for_the_next_pause(uninterrupted, monkeypatch):
    source, _ = uninterrupted()
    monkeypatch.setattr(Job, "pauses_at", lambda job, step: step % 3 == 0)  # as on a GPU
    run("run", recorder("stop:step1"), "eval.every=0")
    assert calls() == "start0 step1 step2 step3 save3 end"
    assert_same_tensors(step_folder("run", 3), step_folder(source, 3))


def test_a_background_save_is_reported_once_complete_and_before_it_is_pruned(monkeypatch):
    write, evaluate, moved_on = saver.save_distributed, driver._evaluate_if_due, threading.Event()

    def evaluating(live, step, answer):
        if step == 6:
            moved_on.set()
        return evaluate(live, step, answer)

    monkeypatch.setattr(saver, "save_distributed", lambda *a: moved_on.wait(20) and write(*a))
    monkeypatch.setattr(driver, "_evaluate_if_due", evaluating)
    run("run", recorder(), "eval.every=0 checkpoint.background=true checkpoint.keep=1")
    assert calls() == "start0 step1 step2 step3 step4 step5 step6 save3 save6 end"
    assert saved("run") == ["step-000006"]


@pytest.mark.slow
@pytest.mark.parametrize(("what", "status"), [("stop", 0), ("fail", 1)])
def test_one_rank_ends_the_run_on_all(what, status):
    settings = *SMALL, SIX, "run_dir=run parallel=pp2_fsdp launch.max_restarts=1 eval.every=0"
    done = warm("train", *words(*settings, recorder(f"{what}:step4,rank:1")))
    assert done.returncode == status, done.stderr
    assert saved("run") == ["step-000003", "step-000004"]
    assert re.fullmatch("start0 step1 step2 step3 (save3 step4|step4 save3) save4 end", calls())
    if what == "stop":
        assert calls(1) == calls()
        assert (
            f"stopped  after step 4 by {MODULE}.Recorder: enough."
            in Path("run/train.log").read_text()
        )
    else:
        assert done.stderr.count("KeyError: 'a mistake'") == 1
        assert "failed on rank 1" in done.stderr and "Step 4 is saved" in done.stderr


@pytest.mark.parametrize(
    ("callback", "message", "kept"),
    [
        (recorder("fail:start0"), r"(?s)callbacks.py.*in on_start.*KeyError", None),
        (recorder("fail:save1"), "Step 2 is saved", 2),
        (recorder("fail:end"), "Step 3 is saved", 3),
        (f"callbacks={MODULE}.ReturnsText", "on_step must return None or a dict of numbers", 1),
        (f"callbacks=[{MODULE}.KeepsASet]", "state_dict must return what JSON can hold", 2),
    ],
)
def test_a_callback_that_fails_loses_no_step(callback, message, kept):
    settings = "run_dir=run checkpoint.every=1 checkpoint.keep=1 checkpoint.background=false"
    with pytest.raises(UserError, match=message):
        meshmoe.train(small_config(settings, callback))
    steps = [state(folder)["step"] for folder in Path("run").glob("checkpoints/*")]
    assert steps == ([kept] if kept else [])


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ("[nowhere.Class]", r"callbacks\[0\]._target_=nowhere.Class: no module nowhere"),
        ("[json.JSONDecoder]", "no subclass of meshmoe.Callback"),
        (f"[{{_target_:{MODULE}.Recorder,speed:1}}]", "unexpected keyword argument 'speed'"),
        ("[{patience:1}]", 'callbacks cannot hold {"patience": 1}'),
        (f"[{MODULE}.Recorder,{MODULE}.Misspelt]", r"callbacks\[1\].*on_eval would never be"),
        (f"[{MODULE}.TooFewArguments]", r"on_step must take \(self, run, metrics\)"),
    ],
)
def test_a_wrong_callback_is_refused_before_any_rank_starts(callbacks, message):
    with pytest.raises(UserError, match=message):
        small_job(f"callbacks={callbacks}")


def test_a_stopped_job_is_not_requeued_and_counts_as_finished_in_a_sweep(monkeypatch):
    monkeypatch.setattr(slurm_task, "_requeue", lambda *_: pytest.fail("requeued"))
    monkeypatch.setattr(stop, "SIGNALS", [])  # or this process would go on to ignore them
    settings = SIX, "run_dir=run", recorder("stop:eval2")
    assert slurm_task.train_under_srun(small_config(*settings), requeue_on=range(256)) == 0
    trial = Trial("run", small_job(*settings))
    assert trial.read_result() and trial.loss == read_metrics("run")[-1]["eval_loss"]
    assert not Trial("run", small_job(*settings, recorder("stop:eval4"))).read_result()


def test_a_resume_imports_no_class_by_itself_and_says_so(capsys):
    run("run", recorder("stop:step1"))
    config = compose("run_dir=run device=cpu precision=fp32 train.steps=2")
    meshmoe.train(config)
    assert config.callbacks == [] and "the run had callbacks" in capsys.readouterr().out


def test_a_slurm_job_takes_a_copy_of_the_callbacks_module():
    Path("my_hooks.py").write_text("import meshmoe\nclass Mine(meshmoe.Callback): ...")
    runner = SlurmRunner(Path("run").absolute())
    config = small_config("run_dir=run callbacks=my_hooks.Mine")
    runner.validate(Trial("run"), config, SlurmConfig(dry_run=True))
    assert "my_hooks.py" in runner._snapshot._files


@pytest.mark.slow
def test_a_class_from_a_notebook_reaches_the_ranks(monkeypatch):
    class Mine(meshmoe.Callback):
        def on_step(self, run, metrics):
            run.stop()
            return {"ranks": run.world_size}

    monkeypatch.setattr(sys.modules["__main__"], "Mine", Mine, raising=False)
    loss = meshmoe.train(small_config("run_dir=run parallel.world_size=2 callbacks=__main__.Mine"))
    (row,) = read_metrics("run")
    assert (row["callback/ranks"], row["loss"]) == (2, loss)
