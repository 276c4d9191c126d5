"""Models by hub name: from a mock on loopback, and one real one."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
import yaml

from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint.changes import ConfigDiff
from meshmoe.trainer.config.schema import to_plain
from meshmoe.trainer.errors import UserError
from tests.helpers import ROOT, TRAIN, compose, words
from tests.trainer.pretrained.helpers import (
    RUN,
    UNCHANGED,
    config_of,
    exported,
    load,
    meshmoe,
    save,
    skip_if_hub_unreachable,
    store,
    stored,
    trained,
)
from tests.trainer.pretrained.mock_hub import NAME, MockHub

FROM_HUB = f"model=pretrained model.path={NAME} data=text data.path={ROOT}/LICENSE"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


def version(number):
    """Save a model whose config, tokenizer and weights all depend on `number`."""
    folder = save("llama", f"version{number}", vocab_size=300, rms_norm_eps=number * 1e-5)
    store(folder, {name: tensor * number for name, tensor in stored(folder).items()})
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train([str(ROOT / "LICENSE")], vocab_size=260 + number, show_progress=False)
    inner.save(str(folder / hub.TOKENIZER))
    (folder / hub.TOKENIZER_CONFIG).write_text("{}")
    return folder


def assert_is(out, folder):
    torch.testing.assert_close(stored(out), stored(folder), rtol=0, atol=0)
    assert config_of(out)["rms_norm_eps"] == config_of(folder)["rms_norm_eps"]
    assert (out / hub.TOKENIZER).read_bytes() == (folder / hub.TOKENIZER).read_bytes()


def recorded(run):
    """Return the revision in the run's config.yaml, which its newest checkpoint has too."""
    revision = yaml.safe_load(Path(run, "config.yaml").read_text())["model"]["revision"]
    state = json.loads(max(Path(run).glob("checkpoints/*/state.json")).read_text())
    assert state["config"]["model"]["revision"] == revision
    return revision


def as_a_new_process():
    hub._snapshots.clear()


@pytest.fixture
def server(monkeypatch):
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        variables = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        for name, value in (variables | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}).items():
            monkeypatch.setenv(name, value)
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(Path("cache").absolute()),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(hub, "_snapshots", {})
        yield server
        server.shutdown()


def test_a_revision_chooses_config_tokenizer_and_weights(server):
    tagged, newest = server.publish(first := version(1), "v1"), server.publish(version(2))
    assert compose(FROM_HUB).model.revision == newest  # which leaves main in the cache
    rows = trained("run", FROM_HUB, "model.revision=v1", UNCHANGED)
    assert recorded("run") == tagged and f"at commit {tagged}" in Path("run/train.log").read_text()
    assert_is(exported("run"), first)
    assert rows[0]["loss"] == trained("local", FROM_HUB, f"model.path={first}")[0]["loss"]
    assert recorded("local") is None
    as_a_new_process()
    assert compose(FROM_HUB, f"model.revision={tagged}").model.norm_eps == 1e-5


@pytest.mark.slow
def test_two_nodes_load_one_commit_while_main_moves(server):
    folders = {server.publish(folder): folder for folder in map(version, (1, 2))}
    server.pushes = list(folders)[:1]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    rendezvous = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "1",
        "LOCAL_RANK": "0",
        "MASTER_PORT": port,
    }
    env = os.environ | rendezvous | {"MASTER_ADDR": "127.0.0.1"}
    command = [*TRAIN, *words(RUN, FROM_HUB, "run_dir=run train.steps=1 optimizer.lr=0")]
    nodes = [
        subprocess.Popen(command, env=env | {"RANK": rank, "HF_HUB_CACHE": f"cache{rank}"})
        for rank in "01"
    ]
    try:
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    resolved = [next(Path(f"cache{rank}").glob("*/refs/main")).read_text() for rank in "01"]
    assert resolved[0] != resolved[1] and recorded("run") == resolved[0]
    assert_is(exported("run"), folders[resolved[0]])  # each rank holds half of each tensor


def test_ranks_that_share_an_old_cache_agree_and_download_each_file_once(server):
    server.publish(version(1))
    hub.weight_files("key", NAME)
    newest, server.downloads = server.publish(version(2)), []
    script = (
        "from meshmoe.trainer import hub\n"
        f"commit = hub.resolve_commit('key', '{NAME}', None)\n"
        f"print(*hub.weight_files('key', '{NAME}', commit))"
    )
    env = os.environ | {"WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "HF_HUB_CACHE": "cache"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", script], env=env | {"RANK": rank}, stdout=subprocess.PIPE
        )
        for rank in "0123"
    ]
    try:
        files = {rank.communicate(timeout=240)[0].decode().splitlines()[-1] for rank in ranks}
    finally:
        for rank in ranks:
            rank.kill()
    (weights,) = map(Path, files)
    assert weights.parent.name == newest
    assert weights.read_bytes() == server.commits[newest][hub.WEIGHTS]
    assert sorted(server.downloads) == [hub.CONFIG, hub.WEIGHTS, hub.TOKENIZER]  # the changed ones


def test_a_cached_commit_needs_no_request(server, monkeypatch):
    commit = server.publish(version(1))
    files = hub.weight_files("key", NAME)
    as_a_new_process()
    monkeypatch.setattr(server, "look_up", look_up := mock.Mock(wraps=server.look_up))
    assert hub.resolve_commit("key", NAME, commit) == commit
    assert hub.weight_files("key", NAME, commit) == files
    look_up.assert_not_called()


@pytest.mark.slow
def test_a_start_from_a_checkpoint_keeps_its_commit(server, capsys):
    commit = server.publish(first := version(1))
    trained("run", FROM_HUB, UNCHANGED)
    newest = server.publish(version(2))
    shutil.rmtree("cache")
    as_a_new_process()
    assert compose(FROM_HUB).model.revision == newest
    trained("run", FROM_HUB, "model.revision=main optimizer.lr=0 train.steps=2")
    assert recorded("run") == commit and "model." not in capsys.readouterr().out.split("resumes")[1]
    assert_is(exported("run"), first)
    for key in ("resume_from", "init_from"):
        assert compose(FROM_HUB, f"checkpoint.{key}=run").model.revision == commit
    assert compose(FROM_HUB, f"run_dir=run model.revision={newest}").model.revision == newest
    assert compose("checkpoint.init_from=run model.path=null").model.revision is None


@pytest.mark.slow
def test_a_resumed_sweep_keeps_each_jobs_commit(server):
    commit = server.publish(version(1))
    assert meshmoe("train -m", RUN, FROM_HUB, "run_dir=sweep seed=1,2 train.steps=1") == 0
    server.publish(version(2))
    as_a_new_process()
    assert meshmoe("train -m", RUN, FROM_HUB, "run_dir=sweep seed=1 train.steps=2") == 0
    assert recorded("sweep/seed=1") == commit


def test_a_checkpoint_that_recorded_no_commit_shows_no_change(server):
    server.publish(version(1))
    saved = to_plain(config := compose(FROM_HUB))
    del saved["model"]["revision"]
    assert not ConfigDiff(saved, config).in_model()


@pytest.mark.slow
@pytest.mark.parametrize("optional_file", ["cached", "absent"])
@pytest.mark.parametrize("outage", ["offline mode", "server down"])
def test_without_the_hub_the_cache_serves(server, monkeypatch, outage, optional_file):
    commit = server.publish(version(1))
    files = hub.weight_files("key", NAME)
    if optional_file == "absent":  # as when another tool has filled the cache
        files[0].with_name(hub.GENERATION).unlink()
    if outage == "offline mode":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    else:
        server.shutdown()
        server.server_close()
        monkeypatch.setattr("huggingface_hub.utils._http.time", mock.Mock(wraps=time, sleep=id))
    for revision in (None, commit):
        as_a_new_process()
        assert hub.resolve_commit("key", NAME, revision) == commit
        assert hub.weight_files("key", NAME, commit) == files
    with pytest.raises(UserError, match=f"could not be fetched from the hub at {'f' * 40}"):
        hub.resolve_commit("key", NAME, "f" * 40)


def test_a_cache_that_another_tool_filled_in_part_is_completed(server):
    server.publish(version(1))
    huggingface_hub.snapshot_download(NAME, allow_patterns=[hub.CONFIG])
    assert (hub.model_folder("key", NAME) / hub.TOKENIZER).exists()
    as_a_new_process()
    assert (hub.model_folder("key", NAME) / hub.TOKENIZER).exists() and server.look_ups == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.path=lab/gated", "lab/gated is gated. Accept its terms"),
        ("model.path=lab/absent", "the hub has no such model"),
        (f"model.path={NAME} model.revision=v9", "has no branch, tag or commit 'v9'"),
        ("model.path=. model.revision=main", "model.revision has no effect"),
        ("model.revision=main", "model.revision has no effect"),
    ],
)
def test_what_cannot_be_fetched_is_named(server, overrides, message):
    with pytest.raises(UserError, match=message):
        compose(overrides)


def test_an_unreachable_hub_is_named(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(UserError, match=f"{NAME} is no folder here, and could not be fetched"):
        compose(FROM_HUB)


def test_the_probe_skips_only_when_the_hub_is_unreachable(server):
    server.publish(version(1))
    try:
        skip_if_hub_unreachable(NAME)
    except pytest.skip.Exception as skip:
        pytest.fail(f"skipped with a working hub: {skip}")
    server.shutdown()
    server.server_close()
    with pytest.raises(pytest.skip.Exception):
        skip_if_hub_unreachable(NAME)


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_has_transformers_loss_on_real_text():
    skip_if_hub_unreachable(SMOLLM2)
    folder = hub.weight_files("model.path", SMOLLM2)[0].parent
    text = f"data=text data.path={ROOT}/LICENSE data.shuffle=false train.seq_length=128"
    cheap = "train.global_batch_size=1 train.steps=1 optimizer=sgd train.freeze=[*,!norm]"
    (row,) = trained("run", f"model=pretrained model.path={SMOLLM2}", text, cheap)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / hub.TOKENIZER))
    ids = torch.tensor([tokenizer.encode((ROOT / "LICENSE").read_text())[:129]])
    assert row["loss"] == pytest.approx(load(folder)(ids, labels=ids).loss.item(), abs=1e-4)
