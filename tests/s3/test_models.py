"""Models are read from a bucket and written to one, with the bytes that a disk would have."""

import itertools
import threading
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save

from meshmoe import load_model
from meshmoe.trainer.checkpoint import ranges, storage, writing
from meshmoe.trainer.checkpoint.writing import ChecksummedFile, atomic_folder
from meshmoe.trainer.cli.main import main
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import locate
from tests.helpers import column, small_run
from tests.s3.test_corpora import upload
from tests.s3.test_runs import download, run_in
from tests.trainer.checkpoint.helpers import assert_same_tensors, run, step_folder
from tests.trainer.pretrained.helpers import save as save_model


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.mark.parametrize("least", [1, 40, 1 << 18])
def test_any_slice_is_read_by_ranges(url, s3, proxy, monkeypatch, least):
    monkeypatch.setattr(ranges, "_MIN_REQUEST_BYTES", least)
    monkeypatch.setattr(ranges, "_MAX_REQUEST_BYTES", 200)
    tensors = {"a": torch.randn(3, 4, 6), "b": torch.randn(5).bfloat16(), "c": torch.tensor(2.0)}
    s3.pipe_file(f"{url}/file", save(tensors))
    file = ranges.open_tensors(locate(url) / "file")
    for name, tensor in tensors.items():
        assert torch.equal(file.get_tensor(name), tensor)
    for index in (*itertools.product([slice(None), slice(1, 3)], repeat=3), (slice(2, 2),)):
        proxy.requests.clear()
        assert torch.equal(values := file.get_slice("a")[index], tensors["a"][index])
        if least == 1:
            assert sum(one.received for one in proxy.requests) == values.nbytes


def test_a_rank_uploads_several_files_in_parts(url, s3, proxy, monkeypatch):
    monkeypatch.setattr(storage, "_MIN_BYTES_PER_FILE", 12 << 20)
    monkeypatch.setattr(writing, "_UPLOAD_PART_BYTES", 5 << 20)
    large = "model.vocab_size=40000 train.steps=1 train.global_batch_size=2 eval.every=0"
    run_in(url, large), run("local", large)
    assert_same_tensors(step_folder(download(s3, url), 1), step_folder("local", 1))
    assert len(list(step_folder("copy", 1).glob("*.safetensors"))) == 2
    assert any("partNumber=2" in one.path for one in proxy.requests)


def test_an_export_is_the_same_and_is_trained_scored_and_sampled_from(url, s3, capsys):
    run_in(url)
    assert main(["checkpoint", "export", url, f"{url}/model"]) == 0
    assert main(["checkpoint", "export", str(download(s3, url)), "model"]) == 0
    assert contents("copy/model") == contents("model")
    assert main(["checkpoint", "export", url, f"{url}/model"]) == 1
    assert "already exists" in capsys.readouterr().err

    def outputs(model):
        tuned = small_run(
            f"model.path={model} lora=all objective=distill", f"objective.teacher={model}"
        )
        capsys.readouterr()
        assert main(["generate", model, "--prompt", "def", "--max-new-tokens", "4"]) == 0
        return column(tuned, "loss"), capsys.readouterr().out

    assert outputs(f"{url}/model") == outputs("model")
    assert main(["eval", url]) == main(["checkpoint", "inspect", url]) == 0
    assert "ok, all match" in capsys.readouterr().out


def test_a_rank_requests_several_experts_at_once(url, s3, proxy):
    upload(s3, folder := save_model("mixtral"), url)
    requests, counts, lock = [], [], threading.Lock()

    def count_overlap(method, path):
        if method == "GET" and path.endswith(".safetensors"):
            with lock:
                requests.append(path)
                counts.append(len(requests))
            time.sleep(0.05)
            with lock:
                requests.remove(path)

    proxy.fault = count_overlap
    weights = [load_model(str(path)).state_dict() for path in (url, folder)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert max(counts) > 1


def test_shards_averages_and_adapters_go_through_a_bucket(url, s3):
    run_in(url)
    assert main(["checkpoint", "split", url, f"{url}/shards", "--ep", "2"]) == 0
    assert main(["checkpoint", "merge", f"{url}/shards", f"{url}/merged"]) == 0
    assert_same_tensors(download(s3, url) / "merged", step_folder("copy", 6))
    first = f"{url}/checkpoints/step-000003"
    assert main(["checkpoint", "average", first, f"{url}/merged", f"{url}/mean"]) == 0
    assert main(["checkpoint", "export", f"{url}/mean", f"{url}/base"]) == 0
    run_in(f"{url}/tuned", f"model.path={url}/base lora=all")
    assert main(["checkpoint", "export", f"{url}/tuned", f"{url}/adapter", "--adapter"]) == 0
    rows = [
        small_run(f"model.path={url}/base lora=all train.steps=1 lora.path={folder}/adapter")
        for folder in (url, download(s3, url))
    ]
    assert column(rows[0], "loss") == column(rows[1], "loss")


def test_an_output_is_whole_or_absent(url, s3):
    with pytest.raises(KeyboardInterrupt), atomic_folder(locate(url)) as folder:
        ChecksummedFile(folder / "whole", b"1").finish()
        ChecksummedFile(folder / "half", b"1")
        raise KeyboardInterrupt
    assert s3.du(url) == 0
    assert not s3.exists(f"{url}/.unfinished")

    s3.pipe({f"{url}/.unfinished": b"", f"{url}/model.safetensors": b"1"})  # as a kill leaves it
    s3.pipe_file(f"{url}/notes.txt", b"a user's")
    with pytest.raises(UserError, match="already exists"), atomic_folder(locate(url)):
        pass
    s3.rm_file(f"{url}/notes.txt")
    with pytest.raises(UserError, match="is unfinished"):
        small_run(f"model.path={url}")
    with atomic_folder(locate(url)) as folder:
        ChecksummedFile(folder / "new", b"2").finish()
    assert s3.find(url) == [f"{url.removeprefix('s3://')}/new"]
