"""Planning with overlap, the hierarchical dispatcher and replicas, and from a real load."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from meshmoe.trainer.errors import UserError
from meshmoe.trainer.planner.cost.routing import read_load
from tests.helpers import ROOT, small_run
from tests.trainer.planner.helpers import QWEN, plan, search, values

EP8 = "parallel=ep8_fsdp train.micro_batch_size=4 recompute_plan=full"


def logged(counts):
    Path("run").mkdir(exist_ok=True)
    Path("run/metrics.jsonl").write_text(json.dumps({"step": 1, "expert_load": counts}) + "\n")
    return "ep_plan.load_from=run"


def test_a_run_and_its_checkpoint_have_the_same_load():
    counts = np.array(small_run("run_dir=run")[-1]["expert_load"])
    by_rank = counts.reshape(2, 4, 3).sum(2)
    busiest = by_rank.max(1) / by_rank.mean(1)
    alone = shutil.move("run/checkpoints/step-000003", "step-000003")
    for path in ("run", "run/metrics.jsonl", alone):
        found = read_load(path, 12).imbalance(4, 0)
        assert found[:2] == pytest.approx((busiest.mean(), busiest.max()))


@pytest.mark.parametrize(
    ("counts", "path", "message"),
    [
        ([[1, 2]], "absent", "absent is not a folder"),
        ([[1, 2]], "~nobody_here/run", "is not a folder"),
        ([[1, 2]], "run", "load of 2 experts, and model.moe.num_experts=4"),
        ([[0, 0, 0, 0]], "run", "has no expert load"),
        ([[1, -1, "x", 0]], "run", "has no expert load"),
        (None, f"{ROOT}/tests/trainer/checkpoint/format_1", "has no expert load"),
    ],
)
def test_a_load_that_cannot_be_used_is_refused(counts, path, message):
    logged(counts)
    with pytest.raises(UserError, match=f"ep_plan.load_from.*{message}"):
        read_load(path, 4)


def test_the_owner_of_one_hot_expert_sends_a_copy_to_every_rank():
    logged([[10_000] + [1] * 15])
    assert read_load("run", 16).imbalance(8, 1).most_lent == 7


@pytest.mark.slow
def test_auto_resumes_after_the_load_has_gone():
    logged([[9] * 6 + [1] * 6])
    settings = "parallel=ep2_fsdp parallel.search=[redundant_experts] ep_plan.load_from=run"
    settings += " cluster=h100 cluster.devices_per_node=2 run_dir=tuned"
    small_run(settings, "train.steps=1")
    shutil.rmtree("run")
    assert small_run(settings, "train.steps=2")[-1]["step"] == 2


def test_a_hot_rank_costs_time_and_memory_and_replicas_win_them_back(capsys):
    def estimate(hot, slots):
        load = logged([[hot] * 2 + [100] * 126])
        pins = f"parallel.search=[] ep_plan.redundant_experts={slots} cluster.memory_bytes=2e11"
        return search(QWEN, EP8, load, pins).ranked()[0]

    even, hot, replicated = estimate(100, 0), estimate(1800, 0), estimate(1800, 2)
    assert hot.memory.extra_rows == pytest.approx(5000 / 2025 - 1)
    assert hot.memory.peak > replicated.memory.peak >= even.memory.peak
    assert hot.time.total > 1.3 * even.time.total
    assert even.time.total < replicated.time.total < 1.1 * even.time.total
    best = plan(QWEN, EP8, "ep_plan.load_from=run cluster.nodes=2 ep_plan=alltoall")[0]
    assert values(best)["ep_plan.redundant_experts"] != "0"
    assert "Without replicas it has 2.47" in " ".join(capsys.readouterr().out.split())


def test_between_nodes_it_picks_the_hierarchical_dispatcher_and_overlap():
    pins = "parallel=fsdp parallel.expert_parallel_size=64 train.micro_batch_size=2"
    ranked = search(QWEN, pins, "cluster.nodes=8 recompute_plan=full").ranked()
    best = ranked[0].choice
    assert (best.dispatcher, best.overlap) == ("hierarchical", True)
    times = {one.choice: one.time for one in ranked}
    plain, two_level = (
        times[best._replace(dispatcher=name, overlap=False)]
        for name in ("alltoall", "hierarchical")
    )
    # A token visits 7.8 of the 64 ranks, and 5.3 of the 8 nodes.
    assert two_level.traffic["expert_across"] == pytest.approx(
        plain.traffic["expert"] * 5.3 / 7.8, rel=0.1
    )
    assert times[best].hidden - two_level.hidden > 0.3 * two_level.traffic["expert_across"]
