import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from benchmarks.runs import read_metrics
from meshmoe.launch.cpu import usable_cores
from meshmoe.launch.rank import RankFailure
from meshmoe.trainer.cli import plan as command
from meshmoe.trainer.cli import train
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.planner.cost.machine import Calibration
from meshmoe.trainer.planner.probe import cluster, measure
from meshmoe.trainer.run.preflight import prepare_job
from tests.helpers import shell, words
from tests.trainer.planner.helpers import DEEPSEEK, LITTLE, QWEN, plan, search, values

PINNED = "parallel=ep8_fsdp cluster.nodes=2 train.micro_batch_size=1 recompute_plan=full"
PUBLISHED = "train.max_grad_norm=null parallel=ep8_fsdp"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ("experiment=olmoe_pretrain", 32),
        ("experiment=qwen3_30b_sft", 8),
        # It has run elsewhere, with less headroom than a plan leaves by default.
        (f"{QWEN} {PUBLISHED} train.micro_batch_size=4 cluster.reserved_bytes={3 << 30}", 8),
        (
            f"{DEEPSEEK} {PUBLISHED} cluster.nodes=32 train.global_batch_size=512 "
            "train.micro_batch_size=1 parallel.expert_parallel_size=64 "
            "parallel.pipeline_parallel_size=4 parallel.virtual_pipeline_size=8",
            256,
        ),
    ],
    ids=["olmoe", "sft", "published qwen", "published deepseek"],
)
def test_the_recipes_and_the_published_runs_fit(settings, ranks, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert values(plan(settings)[0])["parallel.world_size"] == str(ranks)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen3_30b", "gpt_oss_20b"])
@pytest.mark.parametrize("method", ["lora", "qlora", "dpo"])
def test_the_fine_tuning_recipes_fit_one_gpu(model, method, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (entry,) = plan(f"experiment={model}_{method}")
    assert values(entry)["parallel.world_size"] == "1"


@pytest.mark.parametrize(
    "recipe", ["olmoe_pretrain", "qwen3_30b_sft", "qwen3_30b_sft_4gpu", "qwen3_30b_sft_selective"]
)
def test_a_recipe_leaves_a_tenth_of_an_h100_free(recipe, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    best = search(f"experiment={recipe}").ranked()[0]
    assert best.setting.workload.machine.memory == int(79.11 * 2**30)
    assert best.memory.peak <= 0.9 * 79.11 * 2**30


@pytest.mark.slow
def test_where_nothing_fits_it_names_the_settings_with_which_it_would():
    with pytest.raises(UserError, match="with a smaller optimizer state") as refusal:
        plan(QWEN, "cluster.devices_per_node=4")
    exact, rounded = re.findall(r"Add (optimizer.*)", str(refusal.value))
    assert exact.startswith("optimizer.cpu_offload=1 p")
    assert rounded.startswith("optimizer.state_dtype=bf16 optimizer.master_dtype=bf16 p")
    assert "rounds the weights" in str(refusal.value)
    for overrides in (exact, rounded):
        assert plan(QWEN, "cluster.devices_per_node=4", *shlex.split(overrides))


@pytest.mark.slow
def test_it_names_a_setting_that_would_spare_recompute_and_leaves_it_off(capsys):
    entries = plan(QWEN, "cluster.nodes=1")
    assert values(entries[0])["recompute_plan"] == "full"
    assert not any("optimizer" in word for entry in entries for word in entry["overrides"])
    (advice,) = re.findall(r"Add (optimizer.*)", capsys.readouterr().out)
    (spared,) = plan(QWEN, "cluster.nodes=1", *shlex.split(advice))
    assert spared["time_parts"]["recompute"] < entries[0]["time_parts"]["recompute"] / 2


def test_the_search_keeps_to_layouts_that_take_the_optimizers_settings():
    settings = "parallel.world_size=2 precision=bf16 optimizer.reuse_fp32_param=true"
    estimates = search(LITTLE, settings, "optimizer.state_dtype=int8").ranked()
    assert {one.choice.expert_tensor for one in estimates} == {1}  # 2 would cut a block
    by_reuse = {one.setting.reuses_master: one for one in estimates}
    assert "optimizer.reuse_fp32_param=false" in by_reuse[False].overrides()
    for estimate in by_reuse.values():
        assert prepare_job(estimate.applied(estimate.setting.workload.config))


@pytest.mark.slow
def test_where_nothing_fits_it_names_the_fewest_nodes():
    with pytest.raises(UserError, match="most of all for optimizer") as refusal:
        plan(QWEN, "cluster.devices_per_node=2")
    assert json.loads(Path("plans/plan.json").read_text()) == []
    nodes = int(re.search(r"fewest nodes that would do are (\d+)", str(refusal.value))[1])
    assert plan(QWEN, f"cluster.devices_per_node=2 cluster.nodes={nodes}")
    assert search(QWEN, f"cluster.devices_per_node=2 cluster.nodes={nodes - 1}").ranked()[0].excess


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ["parallel.world_size=2", "parallel=ep2_fsdp"])
def test_the_advice_works_as_typed(ranks):
    smallest = min(
        one.memory.peak for one in search(LITTLE, ranks, "cluster.memory_bytes=9").ranked()
    )
    settings = LITTLE, ranks, f"cluster.memory_bytes={round(smallest)}"
    with pytest.raises(UserError, match="Nothing fits") as refusal:
        plan(*settings)
    assert plan(*settings, str(refusal.value).partition(". Add ")[2].splitlines()[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("cluster=h900", "Choose from: a100, h100, h200, local"),
        (f"{QWEN} cluster.nodes=1 parallel.expert_parallel_size=16", "one of 1, 2, 4, 8"),
        (f"{QWEN} cluster.nodes=3 parallel.tensor_parallel_size=3", "one of 1, 2, 4, 8, 16, 32"),
        (f"{QWEN} cluster.nodes=2 parallel.world_size=8", "world_size=16, or cluster.nodes=1"),
        (f"{QWEN} parallel.world_size=12", "such as 8, 16"),
        (f"{QWEN} parallel=ep8_fsdp train.global_batch_size=60", "nearest that work: 56, 64"),
        (f"{QWEN} train.micro_batch_size=3", "nearest that work: 510, 513"),
        (f"{QWEN} cluster.reserved_bytes=1e12", "leaves nothing"),
        (f"{QWEN} parallel=ep8_fsdp parallel.pipeline_schedule=zbv", "has no pipeline"),
        (
            f"{QWEN} parallel=ep8_fsdp parallel.search=[expert]",
            "sets parallel.expert_parallel_size",
        ),
        ("cluster.gpu=B200", "needs cluster.memory_bytes, cluster.flops"),
        ("cluster.calibration=none.json", "No such file"),
        (f"{QWEN} +measure=2", r"Use \+rehearse=true"),
        ("+measure=many", "such as 3"),
        ("+rehearse=maybe", "true or false"),
        ("+jsn=x", r"Did you mean \+json"),
        ("+json=.", "can be written"),
        ("+calibrate=x +measure=1", "only measures"),
    ],
)
def test_bad_input(settings, message):
    with pytest.raises(UserError, match=message) as refusal:
        command.main(words(settings))
    assert len(str(refusal.value)) < 300


@pytest.mark.slow
def test_each_figure_of_a_cluster_counts():
    def best(more):
        entry = plan(QWEN, PINNED, more)[0]
        return entry["tokens_per_second"], entry["overrides"]

    usual = best("")
    for key in ("flops", "memory_bandwidth", "node_bandwidth", "network_bandwidth"):
        assert best(f"cluster.{key}=1e8")[0] < usual[0] / 2
    assert best("precision=fp32 cluster.fp32_flops=1e9")[0] < 1
    assert best("cluster.reserved_bytes=40e9")[1] != usual[1]


def test_this_machine_is_measured_once(capsys, monkeypatch):
    settings = LITTLE, "parallel=ep2_fsdp train.micro_batch_size=12"
    first = plan(*settings)
    path = re.search(r"measured here, in\s+(\S+)", capsys.readouterr().out)[1]
    speeds = json.loads(Path(path).read_text())["speeds"]
    assert 1e8 < speeds["matmul"] < 1e13 and len(speeds["within"]) == 5
    monkeypatch.setattr(cluster, "_calibrated", None)
    assert plan(*settings) == first == plan(*settings, f"cluster.calibration={path}")
    monkeypatch.setenv("OMP_NUM_THREADS", str(max(1, usable_cores() // 2)))  # as a launcher does
    assert plan(*settings) == first
    assert plan(*settings, "cluster.node_bandwidth=1e4")[0]["tokens_per_second"] < 1000


@pytest.mark.slow
def test_measuring_survives_a_failure_and_ranks_by_what_it_saw(monkeypatch, caplog):
    real, seen = measure.measure, []

    def second_fails(job):
        seen.append(job.config.run_dir)
        if len(seen) == 2:
            raise RankFailure("rank 1 was killed by SIGKILL.")
        return (
            real(job)
            if len(seen) == 1
            else measure.Measured(1e9, 1 << (10 if len(seen) == 3 else 50), 0)
        )

    monkeypatch.setattr(measure, "measure", second_fails)
    entries = plan(LITTLE, "parallel.world_size=2 router=balanced +measure=4 run_dir=untouched")
    assert "failed: rank 1 was killed" in caplog.text and "over the memory limit" in caplog.text
    assert [entry["tokens_per_second"] == 1e9 for entry in entries] == [True, False]
    ran = entries[1]
    assert ran["measured"] and ran["tokens_per_second"] != ran["predicted"]["tokens_per_second"]
    assert ran["peak_memory_bytes"] == pytest.approx(ran["predicted"]["peak_memory_bytes"], rel=0.1)
    assert len(set(seen)) == 4 and "SIGKILL" in Path(seen[1], "error.txt").read_text()
    assert not Path("untouched").exists()


@pytest.mark.slow
def test_auto_says_why_trains_and_keeps_its_layout_on_resume():
    def run(*more):
        train.main(words(LITTLE, "parallel=auto parallel.world_size=2 run_dir=run", *more))
        config = yaml.safe_load(Path("run/config.yaml").read_text())
        layout = config["parallel"], config["recompute_plan"], config["train"]["micro_batch_size"]
        return layout, " ".join(Path("run/train.log").read_text().split())

    free = plan(LITTLE, "parallel.world_size=2")[0]
    limit = f"cluster.memory_bytes={free['peak_memory_bytes'] // 2}"
    tight = values(plan(LITTLE, "parallel.world_size=2", limit)[0])
    assert tight != values(free)
    first, said = run(limit)
    assert first[2] == int(tight["train.micro_batch_size"]) and first[0]["search"] == []
    assert "chose" in said and "why it is the fastest that fits" in said
    again, said = run("train.steps=4")
    assert again == first and "keeps its layout" in said
    other, said = run("train.steps=5 parallel.world_size=1")
    assert other != first and "chosen anew: the checkpoint is of 2 ranks" in said
    assert [row["step"] for row in read_metrics("run")] == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_a_submitted_job_is_left_to_plan_for_itself(capsys):
    slurm = "hydra/launcher=slurm hydra.launcher.dry_run=true hydra.launcher.nodes=2"
    slurm += " hydra.launcher.gpus_per_node=2 parallel=auto"
    train.main(words(LITTLE, slurm))
    assert "--ntasks-per-node=2" in capsys.readouterr().out
    with pytest.raises(UserError, match="Nothing fits on 2 nodes of 2 H100"):
        train.main(
            words(
                LITTLE,
                slurm,
                "cluster=h100 cluster.memory_bytes=1e4",
            )
        )


def test_a_resumed_run_keeps_a_custom_recompute_plan():
    custom = "recompute_plan=full recompute_plan.apply_modules=[layers.0]"
    plans = []
    for more in (custom, "train.steps=4"):
        train.main(words(LITTLE, "parallel=auto run_dir=run", more))
        plans.append(yaml.safe_load(Path("run/config.yaml").read_text())["recompute_plan"])
    assert plans[0] == plans[1] and plans[1]["apply_modules"] == ["layers.0"]


def test_several_nodes_of_this_machine_need_a_launcher():
    with pytest.raises(UserError, match="needs a launcher"):
        train.main(words(LITTLE, "parallel=auto cluster.nodes=2"))


def test_a_users_plans_are_checked_and_named(capsys):
    plan(LITTLE, "cluster=h100 cluster.devices_per_node=2 fsdp_plan=sublayers")
    assert "do not follow fsdp_plan.apply_modules" in capsys.readouterr().out
    with pytest.raises(UserError, match="nowhere"):
        plan(LITTLE, "cluster=h100 cluster.devices_per_node=2 fsdp_plan.apply_modules=[nowhere]")


def planned(*overrides):
    assert command.main(words(*overrides, "+json=out.json")) == 0
    return json.loads(Path("out.json").read_text())[0]


@pytest.mark.slow
def test_where_a_recipes_pins_are_the_cause_it_names_them():
    settings = (
        "experiment=olmoe_pretrain cluster.nodes=1 train.seq_length=32768 cluster.memory_bytes=40e9"
    )
    with pytest.raises(UserError, match=r"The cause is what .* pins: ") as refusal:
        planned(settings)
    (overrides,) = re.findall(r"(?m)^Add (.*)", str(refusal.value))
    assert planned(settings, overrides)["peak_memory_bytes"] < 40e9


def test_a_plan_fits_once_the_experts_are_frozen():
    settings = "model=bench cluster=h100 cluster.devices_per_node=1 cluster.memory_bytes=7e8"
    with pytest.raises(UserError, match="Nothing fits"):
        planned(settings, "train.seq_length=16")
    frozen = planned(settings, "train.seq_length=16 train.freeze=[*.experts] +rehearse=true")
    assert max(frozen["peak_memory_bytes"], frozen["rehearsed"]["peak_memory_bytes"]) < 7e8


@pytest.mark.slow
def test_where_an_unmodelled_plan_saves_memory_a_rehearsal_shows_that_it_fits():
    settings = (
        LITTLE,
        "cluster=h100 cluster.devices_per_node=1 cluster.reserved_bytes=0 model.num_layers=4",
        "train.micro_batch_size=24 train.seq_length=256 recompute_plan=full",
    )
    limit = round(1.1 * planned(*settings)["peak_memory_bytes"])
    settings += "recompute_plan.apply_modules=[layers.*]", f"cluster.memory_bytes={limit}"
    with pytest.raises(UserError, match=r"leaves out what recompute_plan saves.*\+rehearse=true"):
        planned(*settings)
    assert "rehearsed" in planned(*settings, "+rehearse=true")


def test_a_calibration_file_of_format_1_loads_and_a_damaged_one_is_refused():
    link = {"latency": 1e-05, "bandwidth": 300000000000}
    speeds = {"matmul": 6e14, "attention": 3e14, "memory": 2e12, "operation": 1e-05}
    saved = {"format": 1, "name": "X", "device_type": "cuda", "precision": "bf16", "per_node": 2}
    saved |= {"memory": 10**10, "speeds": speeds | {"within": {"send": link}, "across": {}}}
    path = Path("ours.json")
    path.write_text(json.dumps(saved), encoding="utf-8-sig")
    assert json.loads(Calibration.read(path).to_json()) == saved
    for damage in ({"format": 2}, {"per_node": "2"}, {"memory": 0}, {"speeds": speeds}):
        path.write_text(json.dumps(saved | damage))
        with pytest.raises(UserError, match=f"is not from .* at {next(iter(damage))}"):
            Calibration.read(path)
    for content in (b"", b"\xff", b"[" * 10**5, json.dumps(saved).replace("1e-05", "NaN").encode()):
        path.write_bytes(content)
        with pytest.raises(UserError, match="is not from"):
            Calibration.read(path)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["--help", f"{QWEN} train.micro_batch_size=3"])
def test_help_and_simple_refusals_need_no_torch(arguments):
    script = "import sys; from meshmoe.trainer.cli.main import main; main()"
    script += "; assert 'torch' not in sys.modules"
    done = shell(sys.executable, "-c", script, "plan", *arguments.split())
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_offloading_is_slower_where_all_fits_without():
    offloaded = planned(QWEN, "cluster.nodes=1 fsdp_plan.cpu_offload=true")
    assert offloaded["tokens_per_second"] < planned(QWEN, "cluster.nodes=1")["tokens_per_second"]
