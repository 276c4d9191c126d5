"""A run in a bucket keeps every promise that it keeps on a disk."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.soak import deterministic_metrics
from meshmoe.trainer import lease
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.cli.main import main
from meshmoe.trainer.errors import Unreadable, UserError
from meshmoe.trainer.files import lease_folder
from meshmoe.trainer.metrics.folder import METRICS
from meshmoe.trainer.run.commands import train
from meshmoe.trainer.stores import locate
from tests.helpers import SMALL, column, read_metrics, small_config, words
from tests.s3 import server
from tests.s3.proxy import FAIL, REFUSE, THROTTLE, VANISH
from tests.trainer.checkpoint.helpers import SIX, assert_same_tensors, run, step_folder
from tests.warm import warm


def run_in(url, *overrides):
    train(small_config(SIX, f"run_dir={url}", *overrides))


def arguments(url, *overrides):
    values = dict(one.split("=") for one in words(*SMALL, SIX, f"run_dir={url}", *overrides))
    return list(map("=".join, values.items()))


def download(s3, url):
    shutil.rmtree("copy", ignore_errors=True)
    s3.get(f"{url}/", "copy", recursive=True)
    return Path("copy")


def steps(url):
    return list(history.saved_steps(locate(url)))


def assert_ends_as_a_local_run(s3, url):
    copy = download(s3, url)
    assert deterministic_metrics(read_metrics(copy)) == run("local")
    assert_same_tensors(step_folder(copy, 6), step_folder("local", 6))


@pytest.fixture
def short_leases(monkeypatch):
    for name, seconds in (("_RENEWAL", 0.2), ("_EXPIRY", 1.5), ("_POLL", 0.05)):
        monkeypatch.setattr(lease, f"{name}_SECONDS", seconds)


def test_a_run_is_that_of_a_disk_and_holds_no_credentials(url, s3, capsys):
    run_in(url, "logger=tensorboard profile.step_start=2 checkpoint.background=true")
    assert_ends_as_a_local_run(s3, url)
    names = {path.name for path in Path("copy").iterdir()}
    expected = ".lock checkpoints config.yaml metrics.jsonl profile run.json tensorboard train.log"
    assert names == set(expected.split())
    stored = b"".join(map(s3.cat_file, s3.find(url))) + capsys.readouterr().out.encode()
    assert server.SECRET.encode() not in stored and server.KEY.encode() not in stored
    assert not list(Path("cache/meshmoe/runs").iterdir())


def test_each_rank_reads_and_writes_only_its_bytes_in_any_layout(url, s3, proxy, capsys):
    model = "model.hidden_size=64 schedule=constant"
    three, six = (arguments(url, model, f"train.steps={count}") for count in (3, 6))
    assert (done := warm("train", *three, "parallel=ep2_fsdp")).returncode == 0, done.stderr
    size = sum(s3.size(key) for key in s3.find(url) if key.endswith(".safetensors"))
    assert sum(one.sent for one in proxy.requests if ".safetensors" in one.path) == size

    proxy.requests.clear()
    shutil.rmtree("cache", ignore_errors=True)
    assert (done := warm("train", *six, "parallel=ep4_fsdp")).returncode == 0, done.stderr
    assert f"resumes  after step 3 of {url}" in capsys.readouterr().out
    read = sum(one.received for one in proxy.requests if ".safetensors" in one.path)
    assert read < 2.2 * size  # once for the checksums, and once for the tensors
    expected = run("local", model)
    losses = column(read_metrics(download(s3, url)), "loss")
    assert losses == pytest.approx(column(expected, "loss"), abs=1e-5)


def test_a_run_killed_in_a_save_resumes_on_another_machine(url, s3, proxy, short_leases):
    command = [sys.executable, "-m", "meshmoe", "train", *arguments(url)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)

    def kill_before_the_manifest(method, path):
        if method == "PUT" and path.endswith("step-000006/manifest.json"):
            process.kill()
            return VANISH
        return None

    proxy.fault = kill_before_the_manifest
    assert process.wait(120) == -signal.SIGKILL
    proxy.fault = lambda *_: None
    assert steps(url) == [3]
    with pytest.raises(UserError, match="is unfinished"):
        history.candidates("PATH", f"{url}/checkpoints/step-000006")

    (lock,) = s3.find(f"{url}/.lock")
    s3.pipe_file(lock, json.dumps(json.loads(s3.cat_file(lock)) | {"host": "another"}).encode())
    shutil.rmtree("cache")
    key = url.removeprefix("s3://bucket/")
    for name in (f"{key}/checkpoints/step-000006/abandoned", f"{key}-neighbour/file"):
        s3.call_s3("create_multipart_upload", Bucket="bucket", Key=name)
    run_in(url)
    assert_ends_as_a_local_run(s3, url)
    assert len(list(step_folder("copy", 6).glob("*.safetensors"))) == 1
    left = [one["Key"] for one in s3.list_multipart_uploads("bucket") if key in one["Key"]]
    assert left == [f"{key}-neighbour/file"]


@pytest.mark.parametrize("file", ["safetensors", "manifest.json"])
def test_damage_is_named_and_moved_aside(url, s3, capsys, file):
    run_in(url)
    (key,) = (key for key in s3.find(f"{url}/checkpoints/step-000006") if key.endswith(file))
    if file == "manifest.json":
        s3.rm_file(key)
    else:
        s3.pipe_file(key, s3.cat_file(key)[:-1] + b"?")
    run_in(url)
    printed = capsys.readouterr().out
    assert f"step-000006 is damaged: {key.rpartition('/')[2]}" in printed
    assert_ends_as_a_local_run(s3, url)
    assert Path("copy/checkpoints/step-000006.damaged/state.json").exists()


def test_old_checkpoints_are_pruned_but_not_another_runs_base(url, s3):
    run_in(url, "train.steps=3 schedule=constant checkpoint.keep=1")
    lora = f"lora=all checkpoint.init_from={url} train.steps=1"
    train(small_config(lora, f"run_dir={url}-lora"))
    run_in(url, "schedule=constant checkpoint.every=1 checkpoint.keep=1")
    assert steps(url) == [6, 3]
    assert not [key for key in s3.find(url) if "step-000004" in key or "step-000005" in key]


def test_two_runs_cannot_share_a_folder(url, short_leases):
    with lease_folder(locate(url)), pytest.raises(UserError, match=f"process {os.getpid()} on"):
        run_in(url)
    run_in(url, "train.steps=1")


def test_a_lease_is_never_numbered_again_and_has_one_winner(url, s3, proxy, short_leases):
    for _ in range(2):
        with lease_folder(locate(url)):
            pass
    assert [key[-1] for key in s3.find(f"{url}/.lock")] == ["2"]

    def race(method, path):
        if method == "PUT" and path.endswith(".lock/3"):
            s3.pipe_file(f"{url}/.lock/3", b'{"token": "theirs", "released": true}')

    proxy.fault = race
    with lease_folder(locate(url)):
        assert [key[-1] for key in s3.find(f"{url}/.lock")] == ["4"]


def test_a_stores_error_is_never_taken_for_a_missing_checkpoint(url, proxy, capsys):
    run_in(url, "train.steps=1")
    for place in ("state.json", "manifest.json", "checkpoints"):
        proxy.fault = lambda method, path, place=place: REFUSE if place in path else None
        with pytest.raises(Unreadable):
            history.newest_state(url)
    proxy.fault = lambda method, path: REFUSE if METRICS in path else None
    assert main(["report", url]) == 1 and "cannot be read" in capsys.readouterr().err


def test_a_run_that_has_lost_its_folder_saves_nothing_more(url, s3, proxy):
    def take_over(method, path):
        if method == "PUT" and "step-000006/rank" in path:
            s3.pipe_file(f"{url}/.lock/9", b'{"token": "theirs"}')

    proxy.fault = take_over
    with pytest.raises(UserError, match="taken over by another run"):
        run_in(url)
    assert steps(url) == [3] and s3.exists(f"{url}/.lock/9")


def test_a_store_that_throttles_fails_and_vanishes_costs_no_checkpoint(url, s3, proxy):
    faults = {"step-000003/rank": THROTTLE, "step-000003/manifest": FAIL, "6/rank": VANISH}

    def once_each(method, path):
        place = next((place for place in faults if place in path and method == "PUT"), None)
        return faults.pop(place, None)

    proxy.fault = once_each
    run_in(url, "checkpoint.background=true")
    assert steps(url) == [6, 3] and not faults
    assert_ends_as_a_local_run(s3, url)


def test_a_sweep_in_a_bucket_is_continued_and_reported(url, s3, capsys):
    sweep = "train", "-m", *SMALL, "optimizer.lr=0.01,0.02", f"run_dir={url}"
    assert warm(*sweep).returncode == 0 and f"meshmoe report {url}" in capsys.readouterr().out
    assert warm(*sweep).returncode == 0 and capsys.readouterr().out.count("has run already") == 2
    done = warm("report", url, "--out", f"{url}/report.html")
    assert "Wrote 2 runs" in done.stdout, done.stderr
    assert b"optimizer.lr=0.02" in s3.cat_file(f"{url}/report.html")


@pytest.mark.parametrize("key", ["run_dir", "checkpoint.init_from", "checkpoint.resume_from"])
def test_a_missing_bucket_is_one_line(key):
    done = warm("train", *SMALL, "parallel=ep2_fsdp", f"{key}=s3://absent/run")
    assert done.returncode == 1
    assert done.stderr == f"error: {key}: the bucket of s3://absent/run does not exist.\n"
