import pytest

from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.planner.search.choice import Choice
from meshmoe.trainer.run.preflight import Allocation, prepare_job
from tests.helpers import compose
from tests.trainer.planner.helpers import DEEPSEEK, LITTLE, QWEN, search


def test_every_proposal_starts_and_every_axis_is_among_them():
    found = search(LITTLE, "parallel.world_size=4 train.global_batch_size=4 model.num_layers=4")
    choices, corpus = list(found.space.completions()), open_corpus(found.config)
    options = [{choice[field] for choice in choices} for field in range(len(Choice._fields))]
    assert all(len(some) > 1 for some in options)
    assert len({stages.schedule for stages in options[4]}) == 6
    for choice in choices[:: len(choices) // 60]:
        job = prepare_job(choice.applied(found.config, 4), corpus, Allocation(1, 4, "cpu"))
        assert Choice.of(job.resolved_config()) == choice


@pytest.mark.slow
def test_the_overrides_give_the_config_that_was_estimated():
    settings = f"{DEEPSEEK} train.global_batch_size=1024 cluster.nodes=64"
    found = search(settings, "parallel.pipeline_parallel_size=8")
    choice = found.ranked()[0].choice
    assert len(set(choice.stages.layer_counts)) > 1
    typed = choice.overrides(found.config, 512)
    assert compose(settings, *typed) == choice.applied(found.config, 512)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pin",
    ["parallel.tensor_parallel_size=1", "ep_plan=alltoall", "recompute_plan=none", "parallel=fsdp"],
)
def test_a_default_value_pins_too(pin):
    field = {"parallel.": "tensor", "ep_plan=": "dispatcher", "recompute": "recompute"}
    name = next((field[start] for start in field if pin.startswith(start)), "expert")
    free, pinned = (search(LITTLE, "parallel.world_size=2", more) for more in ("", pin))
    assert name in free.config.parallel.search
    assert len({getattr(one, name) for one in pinned.space.completions()}) == 1


def test_a_schedule_asks_for_a_pipeline():
    found = search(LITTLE, "parallel.pipeline_schedule=1f1b")
    assert {one.pipeline for one in found.space.completions()} == {2}


def test_the_search_key_says_what_is_open():
    found = search(LITTLE, "parallel.world_size=2 parallel.search=[ring]")
    assert {(one.ring, one.tensor, one.expert) for one in found.space.completions()} == {
        (1, 1, 1),
        (2, 1, 1),
    }


@pytest.mark.slow
def test_best_first_finds_what_trying_everything_does():
    pins = "cluster.nodes=4 parallel.ring_attention_size=1 parallel.ulysses_parallel_size=1"
    pins += " parallel.expert_tensor_parallel_size=1 parallel.tensor_parallel_size=1"
    settings = QWEN, pins, "train.global_batch_size=64 ep_plan=alltoall"
    every, some = search(*settings), search(*settings)
    best, found = every.ranked(most_tried=10**6)[0], some.ranked(most_tried=500)[0]
    assert every.exhaustive and some.tried < every.tried / 3
    assert not found.excess and found.time.total <= 1.01 * best.time.total


def test_less_memory_brings_recompute_and_costs_time():
    pins = "parallel=ep8_fsdp train.micro_batch_size=2 cluster.nodes=8"
    ample, tight = (
        search(QWEN, pins, f"cluster.memory_bytes={size}e9").ranked()[0] for size in (200, 40)
    )
    assert ample.choice.recompute.kind == "none" and not ample.time.recompute
    assert (
        tight.time.recompute and tight.memory.peak <= 38e9 and tight.time.total > ample.time.total
    )


def test_an_axis_pays_for_the_link_that_it_crosses():
    def seconds(*more):
        pins = (
            "parallel=ep8_fsdp parallel.world_size=16 train.micro_batch_size=1 recompute_plan=full"
        )
        return (
            search(QWEN, pins, "parallel.search=[] parallel.keep_weights_gathered=false", *more)
            .ranked()[0]
            .time
        )

    within, across = seconds(), seconds("cluster.devices_per_node=4")
    assert across.traffic["expert"] > 3 * within.traffic["expert"]
    assert seconds("cluster.network_bandwidth=1e9").traffic["expert"] == within.traffic["expert"]
    assert 0 < within.hidden < sum(within.traffic.values()) and not within.bubble
