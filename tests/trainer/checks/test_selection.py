"""How a kernel key that is `auto` is resolved, on mocked GPUs."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

from meshmoe.launch.rank import Rank
from meshmoe.trainer.checks import cache, candidates, selection
from meshmoe.trainer.checks.candidates import BACKEND
from meshmoe.trainer.checks.result import Result
from meshmoe.trainer.checks.selection import resolve_kernels, try_kernels
from meshmoe.trainer.checks.workloads import workloads
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.planner.cost.limits import unmodelled
from tests.helpers import small_config, small_job, small_run

CARDS = {"H100": 9, "A100": 8, "B200": 10}
WRONG = Result("wrong", 0.5, 0.01, message="out is off")


def took(seconds):
    return Result("passed", 0.001, 0.01, seconds)


def on_a_gpu(*overrides, auto_keys=(BACKEND,), precision="bf16"):
    job = small_job(*overrides)
    config = candidates.with_settings(job.config, dict.fromkeys(auto_keys, "auto"))
    return replace(job, config=config, device_type="cuda", precision=precision)


class Node:
    """Stands in for a node's GPUs and for the worker, which answers as `results` say."""

    def __init__(self, monkeypatch):
        self.cards, self.results, self.asked, self.missing = ["H100"], {}, [], {"megablocks"}
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(self.cards))
        monkeypatch.setattr(torch.cuda, "get_device_properties", self.properties)
        monkeypatch.setattr(selection.Worker, "run", lambda worker, check, seconds: self.run(check))
        monkeypatch.setattr(candidates, "obstacle", lambda kernel, *_: kernel in self.missing)

    def properties(self, index):
        name = self.cards[index]
        return SimpleNamespace(name=name, major=CARDS[name], minor=0, multi_processor_count=100)

    def run(self, check):
        self.asked.append(check.kernel)
        result = self.results.get(check.kernel, took(9.0))
        return result(check) if callable(result) else result

    def choice(self, job):
        self.asked.clear()
        return resolve_kernels(job, [try_kernels(job, Rank())])


@pytest.fixture
def node(monkeypatch):
    return Node(monkeypatch)


def test_the_fastest_correct_kernel_is_chosen_reported_and_cached(node):
    job = on_a_gpu()
    node.results = {"fused": took(0.003), "triton": took(0.002)}
    first = node.choice(job)
    assert first.config.ep_plan.backend == "triton"
    assert "tried now" in first.kernel_lines[0]
    assert "ep_plan.backend=triton" in first.kernel_lines[1]
    assert "triton 2.00 ms, fused 3.00 ms" in first.kernel_lines[1]
    again = node.choice(job)
    assert (node.asked, again.config) == ([], first.config)
    assert "remembered" in again.kernel_lines[0]


@pytest.mark.parametrize("outcome", ["wrong", "crashed", "hung", "failed", "untried"])
def test_a_faster_kernel_that_fails_only_with_uneven_experts_is_ruled_out(node, outcome):
    job, failure = on_a_gpu(), Result(outcome, message="why")
    node.results = {"fused": took(0.003), "triton": lambda c: took(0.001) if c.timed else failure}
    chosen = node.choice(job)
    assert chosen.config.ep_plan.backend == "fused"
    assert f"    triton is ruled out ({outcome}): why" in chosen.kernel_lines
    node.choice(job)  # what may have been transient is tried again
    assert set(node.asked) == ({"triton"} if outcome in ("hung", "failed", "untried") else set())


@pytest.mark.parametrize(
    ("card", "precision", "backend"),
    [
        *[("H100", "bf16", "fused"), ("B200", "bf16", "fused")],
        *[("A100", "bf16", "triton"), ("H100", "fp16", "triton"), ("H100", "fp32", "triton")],
    ],
)
def test_grouped_mm_is_a_candidate_only_where_it_is_one_kernel(node, card, precision, backend):
    job = on_a_gpu(precision=precision)
    node.cards, node.results = [card], {"fused": took(0.001), "triton": took(0.002)}
    assert node.choice(job).config.ep_plan.backend == backend


def test_megablocks_is_a_candidate_only_if_it_is_installed(node):
    job, node.results = on_a_gpu(), {"megablocks": took(0.001)}
    assert node.choice(job).config.ep_plan.backend != "megablocks"
    node.missing.clear()
    assert node.choice(job).config.ep_plan.backend == "megablocks"
    assert set(node.asked) == {"megablocks"}


def test_a_kernel_that_is_known_to_be_wrong_never_runs(node):
    experts, attention = on_a_gpu(), on_a_gpu(auto_keys=["kernels.attention"])
    node.results = {kernel: WRONG for kernels in candidates.KERNELS.values() for kernel in kernels}
    assert node.choice(experts).config.ep_plan.backend == "reference"
    with pytest.raises(UserError, match=r"kernels\.attention=auto finds no kernel that is right"):
        node.choice(attention)


def test_heterogeneous_nodes_agree_on_the_fastest_kernel_that_is_correct_everywhere(node):
    job = on_a_gpu(auto_keys=["kernels.attention"])
    node.results = {"cudnn": took(0.001), "flash3": took(0.001), "flash": took(0.002)}
    node.results["efficient"] = took(0.004)
    first = try_kernels(job, Rank())
    node.cards, node.missing = ["A100"], {"flash3"}
    node.results = {"cudnn": WRONG, "flash": took(0.006), "efficient": took(0.005)}
    chosen = resolve_kernels(job, [first, try_kernels(job, Rank())])
    assert chosen.config.kernels.attention == "efficient"
    assert "    flash3 is ruled out (untried): another node cannot run it" in chosen.kernel_lines


def test_a_nodes_ranks_divide_the_trials_only_between_identical_gpus(node):
    keys = [BACKEND, "kernels.attention"]
    job, ranks = on_a_gpu(auto_keys=keys), [Rank(n, 2, n, 2) for n in range(2)]
    node.cards = ["H100", "H100"]
    assert [list(try_kernels(job, rank).results) for rank in ranks] == [keys[:1], keys[1:]]
    node.cards = ["H100", "A100"]
    assert [list(try_kernels(job, rank).results) for rank in ranks] == [keys, keys]


def test_a_trial_ends_before_the_waiting_ranks_give_up(node, monkeypatch):
    job = on_a_gpu()
    monkeypatch.setattr(selection, "_SECONDS_FOR_ALL_CHECKS", 0.0)
    chosen = resolve_kernels(job, [try_kernels(job, Rank(0, 2))])
    assert (node.asked, chosen.config.ep_plan.backend) == ([], "fused")
    assert "unchecked" in chosen.kernel_lines[1]
    node.choice(job)
    assert "triton" in node.asked


def test_the_cache_is_keyed_by_device_version_source_precision_and_shape(node, monkeypatch):
    job, longer = on_a_gpu(), on_a_gpu("train.seq_length=32")
    other_run = on_a_gpu("optimizer.lr=0.1 seed=3")

    def is_tried(job):
        node.choice(job)
        return bool(node.asked)

    assert [is_tried(one) for one in (job, other_run, longer)] == [True, False, True]
    assert is_tried(replace(job, precision="fp16"))
    node.cards = ["B200"]
    assert is_tried(job)
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert is_tried(job)
    monkeypatch.setattr(cache, "_source_digest", lambda: "edited")
    assert is_tried(job) and not is_tried(job)
    for damage in ("{", "[]", '{"results": {"fused": {"outcome": "passed"}, "triton": 3}}'):
        for file in cache.folder().iterdir():
            file.write_text(damage)
        assert is_tried(job)
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)  # cannot be written
    assert is_tried(job) and is_tried(job)


def test_concurrent_writers_leave_one_complete_file(node):
    entry = cache.Entry(torch.device("cuda", 0), ["bf16"], "shape")

    def write_and_read(number):
        entry.write({f"kernel {n}": took(float(number)) for n in range(50)})
        return entry.read()

    with ThreadPoolExecutor(8) as pool:
        for results in pool.map(write_and_read, range(1, 65)):
            assert len(results) == 50 and len(set(results.values())) == 1
    assert len(list(cache.folder().iterdir())) == 1


def test_the_trials_use_the_local_shapes():
    layout = "parallel=tp2_ep2_fsdp train.global_batch_size=6 train.micro_batch_size=3"
    found = workloads(small_job(layout, "model.sliding_window=4 model.sliding_layers=[0]"))
    experts = found[BACKEND][0][0]
    # Each of 2 expert ranks sends the half of 3 x 16 tokens that it owns.
    assert (experts.tokens, experts.local_experts, experts.ranks, experts.width) == (48, 6, 2, 16)
    attention = [(c.batch, c.heads, c.kv_heads, c.window, n) for c, n in found["kernels.attention"]]
    assert attention == [(3, 2, 1, None, 1), (3, 2, 1, 4, 1)]


def test_on_a_cpu_auto_is_torch_with_no_trial_and_a_resume_may_change_it(monkeypatch, capsys):
    monkeypatch.setattr(selection, "Worker", None)
    assert set(candidates.settings(small_config()).values()) == {"auto"}
    small_run("run_dir=run")
    recorded = yaml.safe_load(Path("run/config.yaml").read_text())
    assert recorded["kernels"].pop("fp8") == "emulated"
    assert (recorded["ep_plan"]["backend"], *set(recorded["kernels"].values())) == (
        "fused",
        "torch",
    )
    assert len(small_run("run_dir=run train.steps=4 ep_plan.backend=reference")) == 4
    assert "backend" not in capsys.readouterr().out


def test_the_planner_models_auto_and_what_it_means_on_a_cpu():
    assert unmodelled(small_config()) == unmodelled(small_job().config) == []
    named = small_config("ep_plan.backend=triton kernels.norm=triton")
    assert unmodelled(named) == ["ep_plan.backend", "kernels.norm"]
