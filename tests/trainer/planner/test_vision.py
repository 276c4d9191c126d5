import functools
import shlex

import pytest
import torch

from meshmoe.trainer.cli.plan import _entry
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.engine.out_of_memory import explaining_out_of_memory
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.parallel.vision.encoder import ShardedEncoder
from meshmoe.trainer.parallel.vision.schedule import schedule
from meshmoe.trainer.planner import report
from meshmoe.trainer.planner.probe import validate
from meshmoe.trainer.planner.probe.cluster import machine_for
from meshmoe.trainer.planner.probe.images import sample_images
from meshmoe.trainer.planner.probe.profiler import Profiler, typical_document_length
from meshmoe.trainer.planner.search.vision import make_search
from meshmoe.trainer.run.preflight import prepare_job, with_vocabulary
from tests.helpers import words
from tests.images import image_corpus
from tests.trainer.planner.helpers import plan, values

RUN = "model=tiny_vl data=tokens train.seq_length=64 train.global_batch_size=8"
# Few layouts of the decoder, and so few traces.
DECODER = (
    "parallel.pipeline_parallel_size=1 parallel.tensor_parallel_size=1 recompute_plan=none "
    "parallel.ulysses_parallel_size=1 parallel.ring_attention_size=1"
)
GPUS = "cluster=h100 parallel.world_size=4"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return f"{RUN} {DECODER} data.path={image_corpus(tmp_path_factory.mktemp('vl') / 'a', 200)}"


@functools.cache
def search(*overrides):
    config = App("plan", words(*overrides)).config()
    config = with_vocabulary(config, corpus := open_corpus(config))
    machine, length = machine_for(config, measures=False), typical_document_length(config, corpus)
    profile = Profiler(config, machine, length, images=sample_images(config, corpus))
    return make_search(config, machine, profile)


def best(*overrides):
    return search(*overrides).ranked()[0]


def test_both_plans_are_ranked_and_train_accepts_their_overrides(run, capsys):
    entries = plan(run, GPUS)
    output = capsys.readouterr().out
    assert "the corpus's largest has 64" in output and "imbalance" in output
    assert shlex.join(entries[0]["overrides"]) in output
    by_kind = {values(entry)["vision_plan"]: entry for entry in reversed(entries)}
    assert by_kind.keys() == {"hetero_parallel", "dist_train"}
    for entry in by_kind.values():
        job = prepare_job(App("train", [*words(run), *entry["overrides"]]).config())
        ranks = [part["ranks"] for part in entry["parts"].values()]
        assert ranks == [job.layout.world_size, job.vision_layout.world_size]
        assert job.world_size == 4
        assert sum(entry["memory_parts"].values()) == pytest.approx(
            entry["peak_memory_bytes"], 1e-5
        )


@pytest.mark.parametrize(
    "pin",
    [
        "vision_plan=hetero_parallel",
        "vision_plan=dist_train vision_plan.world_size=2",
        "vision_plan.tensor_parallel_size=1 vision_plan.ulysses_parallel_size=2",
        "vision_plan.fully_shard_parallel_size=1 vision_plan.micro_batch_size=3",
        "vision_plan.max_saved_patches=7",
    ],
)
def test_what_the_user_sets_is_kept(run, pin):
    for estimate in search(run, GPUS, pin).ranked():
        assert set(pin.split()) <= set(estimate.overrides())


def test_the_imbalance_is_that_of_the_trainers_schedule(run):
    pins = "vision_plan=hetero_parallel vision_plan.tensor_parallel_size=1"
    estimate = best(
        run, GPUS, pins, "vision_plan.ulysses_parallel_size=1 vision_plan.balance=false"
    )
    job, steps = validate.job_of(estimate), estimate.setting.workload.profile.images.steps
    flops = [schedule(images, job, streamed=False).flops for images in steps]
    expected = sum(one.max() for one in flops) / sum(one.mean() for one in flops)
    assert report.parts(estimate)["encoder"]["imbalance"] == pytest.approx(expected)
    assert expected > 1.05


def test_less_memory_makes_the_encoder_recompute(run):
    pins = run, GPUS, "vision_plan=hetero_parallel train.micro_batch_size=2"
    free = best(*pins)
    limit = round(free.memory.peak * 0.9)
    tight = best(*pins, f"cluster.memory_bytes={limit} cluster.reserved_bytes=0")
    assert not tight.excess and tight.time.total > free.time.total


def test_a_frozen_encoder_on_its_own_ranks_works_beside_the_decoder(run):
    pins = run, GPUS, "vision_plan=dist_train vision_plan.world_size=2"
    trained, frozen = best(*pins), best(*pins, "train.freeze=[vision]")
    seconds = report.parts(frozen)["encoder"]["seconds"]
    assert frozen.time.encoder < seconds / 10 < trained.time.encoder


def test_without_images_the_encoder_costs_only_its_weights():
    settings = f"{DECODER} {GPUS} model.vocab_size=256 train.seq_length=64"
    text, idle = (best(settings, f"model={name}") for name in ("tiny", "tiny_vl"))
    assert idle.overrides() == text.overrides() and idle.time == text.time
    encoder = idle.setting.workload.profile.encoder(1).parameters
    added = idle.memory.parts.minus(text.memory.parts)
    assert added.weights == sum(added)
    assert added.weights == pytest.approx(sum(torch.Size(p.shape).numel() for p in encoder), 0.02)
    assert _entry(idle, 1).keys() == _entry(text, 1).keys()
    with pytest.raises(UserError, match="the data has no images"):
        plan(settings, "model=tiny_vl vision_plan=dist_train")


def test_a_resumed_run_keeps_both_layouts_unless_a_pin_differs(run):
    earlier = best(run, GPUS, "vision_plan=dist_train vision_plan.world_size=2")
    saved = validate.job_of(earlier).resolved_config()
    assert search(run, GPUS).resumed(saved).overrides() == earlier.overrides()
    assert search(run, GPUS, "vision_plan=hetero_parallel").resumed(saved) is None


@pytest.mark.parametrize("kind", ["hetero_parallel", "dist_train"])
def test_the_memory_bounds_a_rehearsal(run, kind):
    pins = f"parallel.world_size=2 vision_plan={kind} model.vision.ffn_hidden_size=4096"
    estimate = best(run, pins, "train.micro_batch_size=2")
    assert 1 <= estimate.memory.peak / validate.rehearsed(estimate)["peak_memory_bytes"] < 1.6


def test_running_out_of_memory_in_the_encoder_names_its_keys(run):
    class Encoder:
        local = property(lambda _: torch.empty(1 << 60, dtype=torch.uint8))

    job = prepare_job(App("train", words(run)).config())
    expected = r"(?s)in the vision encoder.*max_saved_patches.*vision_plan.micro_batch_size=1"
    with (
        pytest.raises(UserError, match=expected),
        explaining_out_of_memory(job, torch.device("cpu")),
    ):
        ShardedEncoder._forward(Encoder(), None, None)
