"""A user's mistake gets a few lines that name it, before any rank starts."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch

from meshmoe.trainer.cli import train
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.run import attempt
from tests.helpers import SMALL, TRAIN, shell, small_job, words

TP2, PP2 = "parallel=tp2_fsdp", "parallel=pp2_fsdp"
REFUSALS = {
    "parallel=ep8_fsdp": "expert_parallel_size=8 does not divide model.moe.num_experts=12",
    "parallel=ep4_fsdp parallel.world_size=6": "=4 does not divide the world size, 6",
    "parallel.world_size=6 parallel.fully_shard_parallel_size=4": "one of 1, 2, 3, 6",
    "parallel.world_size=3 parallel.expert_fully_shard_parallel_size=2": "the world size, 3",
    "parallel.world_size=4 parallel.data_parallel_size=2": "data_parallel_size=2, but the 4 ranks",
    "parallel.world_size=5": "global_batch_size=24 does not divide over 5 .* 20, 25",
    "parallel.world_size=2 train.micro_batch_size=5": "micro_batch_size=5 does not divide",
    "parallel.tensor_parallel_size=3": "heads=4.*\n.*1, 2, 4, or .*heads=6",
    "parallel.tensor_parallel_size=6 model.num_attention_heads=12 model.num_query_groups=4 "
    "model.head_dim=4": "groups=4.\nSet it to one of 1, 2, 4, 12, or .*groups=3",
    f"{TP2} model.moe.num_shared_experts=1 model.moe.ffn_hidden_size=15": "shared, 15.\n.*14 or 16",
    f"{TP2} train.seq_length=15": "seq_length=15 does not divide .* 14, 16",
    f"{TP2} parallel.ulysses_parallel_size=4": "size=2.\nSet it to one of 1, 2, or .*heads=8",
    f"{TP2} tp_plan.colwise_parallel=[*.o_proj]": "o_proj', which would give wrong results",
    f"{TP2} tp_plan.rowwise_parallel=[]": "and not 'layers.0.attention.o_proj'",
    f"{TP2} tp_plan.sequence_parallel=[*.q_norm]": "only the norms between layers",
    f"{TP2} tp_plan.colwise_parallel=[*.query]": "matches no module",
    "parallel.expert_tensor_parallel_size=3": "an expert's width, 16.*\n.*15 or 18",
    "parallel=etp2_fsdp model.moe.num_experts=0": "nothing to spread",
    "parallel.ulysses_parallel_size=3": "heads=4.*\n.*1, 2, 4, or .*heads=6",
    "parallel=ring2_fsdp train.seq_length=18": "two chunks.* 16, 20",
    "parallel.pipeline_parallel_size=3": r"as 3 would.\n.*layers_per_stage=\[1,1,0\]",
    f"{PP2} train.micro_batch_size=5": "4.8 of them.*\n.*8, 12, or .* 20 or 25",
    f"{PP2} parallel.pipeline_schedule=zbv parallel.layers_per_stage=[1,2]": r"=\[0,1,1,0\] would",
    "parallel=pp2_ep2_fsdp parallel.world_size=2": "a multiple of 4 ranks",
    f"{PP2} train.micro_batch_size=24": "needs 2 or more.*\n.*8, 12, or .* 48 or 72",
    f"{PP2} parallel.virtual_pipeline_size=2 model.num_layers=4 train.global_batch_size=5 "
    "train.micro_batch_size=1": "in equal rounds.\n.* 4 or 6",
    f"{PP2} parallel.pipeline_schedule=gpipe parallel.virtual_pipeline_size=2": "a rank 1 stage",
    f"{PP2} parallel.layers_per_virtual_stage=3 model.num_layers=4": "Sizes that would: 1, 2",
    f"{PP2} parallel.layers_per_stage=[1,2]": "must add up to model.num_layers=2",
    f"{PP2} parallel.layers_per_stage=[1,0,0,1]": "only the first and the last may be 0",
    f"{PP2} parallel.layers_per_stage=[1,1] parallel.virtual_pipeline_size=2": "Keep one setting",
    "parallel=ep9": "Unknown preset parallel=ep9.*ep8_fsdp",
    "train.stepz=3": "Unknown key 'train.stepz'. Did you mean train.steps",
    "+train.stepz=3": "Unknown key 'train.stepz'",
    "lr=3": "Did you mean optimizer.lr",
    "paralel=fsdp": "Did you mean parallel",
    "train=3": "train is a section",
    "steps": "Write key=value",
    "~train.steps": "cannot be deleted",
    "train.steps=[1": "Cannot read the override train.steps",
    "train.steps=1,2": "--multirun",
    "train.steps=0": "train.steps cannot be 0. It takes an integer ≥ 1 or null",
    "train.steps=2.5": "cannot be 2.5",
    "train.steps=true": "cannot be true",
    "train.steps=${nowhere}": "nowhere",
    "optimizer.lr=nan": "optimizer.lr cannot be NaN",
    "optimizer.betas=[0.9]": "a list of 2",
    "precision=fp8": "bf16 or fp16 or fp32 or auto",
    "train.tokens=1e6": "train.steps and train.tokens both",
    "train.steps=null train.tokens=5": "less than one step",
    "model.num_attention_heads=6": "does not divide model.hidden_size",
    "model.num_query_groups=3": "Choose from 1, 2, 4",
    "model.head_dim=7": "even head size",
    "model.moe.top_k=13": "from 1 to 12",
    "router=deepseek_v3": "num_groups=8 does not divide .* Choose from 1, 2, 3, 4, 6, 12",
    "model.moe.router.num_groups=6 model.moe.top_k=3": "more than the 2 experts",
    "model.moe.router.num_groups=2 model.moe.router.top_groups=3": "Choose from 1 to 1",
    "router=sigmoid_bias model.moe.router.force_balance=true": "Use router=balanced",
    "router=hash": "Unknown preset router=hash.*sigmoid_bias",
    "model.moe.lbl_process_group=all": "sequence or none or expert_group or global_group or an int",
    "model.moe.lbl_process_group=3 parallel=ep4_fsdp": "group=3 does not divide(.|\n)*1, 2, 4",
    "model.moe.first_dense_layers=2": "leave no MoE",
    "model.moe.dense_every=3": "makes none",
    "model.moe.num_experts=0 parallel=ep2_fsdp": "nothing to spread",
    "model.ffn_hidden_size=8 model.expansion_ratio=2": "both give the width",
    "ep_plan.dispatcher=pigeon": "alltoall or allgather or mc2 or hierarchical or megablocks",
    "ep_plan.ranks_per_node=2": "no effect without ep_plan=hierarchical",
    "parallel=ep4_fsdp ep_plan=hierarchical ep_plan.ranks_per_node=3": "=3 does not divide",
    "ep_plan=megablocks ep_plan.overlap_microbatches=true": "cannot interrupt MegaBlocks",
    "ep_plan=megablocks ep_plan.redundant_experts=1": "which MegaBlocks fixes",
    "parallel=ep2_fsdp ep_plan.overlap_microbatches=true train.micro_batch_size=12": "2 or more",
    "parallel=pp2_ep2_fsdp ep_plan.overlap_microbatches=true parallel.pipeline_schedule=gpipe": (
        "no passes to pair in gpipe"
    ),
    "ep_plan.dispatcher=megablocks": "runs its own backend",
    "ep_plan=megablocks model.moe.capacity_factor=1": "dropless",
    "parallel=zero1 fsdp_plan.reshard_after_forward=true": "Drop one",
    "fsdp_plan.apply_modules=[layers.{*},layer.{*}]": r"'layer.{\*}' matches no(.|\n)*layers",
    "fsdp_plan.apply_modules=[layers]": "matches no module",
    "fsdp_plan.ignored_modules=[router]": "ignored_modules: the pattern 'router'",
    "fsdp_plan.hook_modules=[*.attention]": "encloses no FSDP unit",
    "fsdp_plan=sublayers model.tie_embeddings=true": "Take 'embed' out",
    "ep_plan.apply_modules=[*.attention]": "matches no module that holds experts",
    "parallel=ep2_fsdp ep_plan.apply_modules=[]": "would shard nothing",
    "ep_plan.apply_modules=[layers.0] ep_plan.apply_efsdp_modules=[layers.1]": "efsdp_modules: the",
    "recompute_plan.apply_modules=[layers.{2-5}]": "recompute_plan.apply_modules: the pattern",
    "recompute_plan=full recompute_plan.num_layers=3": "more than model.num_layers=2",
    "recompute_plan.apply_modules=[*.moe] recompute_plan.num_layers=2": "groups entire layers",
    "recompute_plan.apply_modules=[layers.1] recompute_plan.method=block": "nothing in the block",
    "recompute_plan=selective recompute_plan.apply_modules=[*.experts]": "finds no norm",
    "recompute_plan=selective recompute_plan.num_layers=2": "has no groups",
    "recompute_plan=offload recompute_plan.use_reentrant=true": "has no effect",
    "recompute_plan=full recompute_plan.use_reentrant=true train.compile=true": "route differently",
    "ep_plan.backend=triton": "triton needs (Triton|a GPU)",
    "profile.step_start=4": "step_start=4 is after the run's last step, 3",
    "profile.step_start=2 profile.step_end=1": "is before profile.step_start",
    "profile.step_start=1 profile.with_cpu=false": "nothing to trace",
    "profile.step_start=1 profile.level=2 train.compile=true": "fuses them",
    "optimizer.no_decay=[bias]": "optimizer.no_decay: the pattern",
    "optimizer=sgd optimizer.eps=1e-3": "optimizer.eps has no effect",
    "schedule=constant schedule.decay_steps=5": "schedule.decay_steps has no effect",
    "data=text": "needs data.path",
    "data=text data.path=gone.txt": "gone.txt does not exist",
    "data=text data.path=empty": "empty is empty",
    "data=text data.path=hollow": "hollow is empty",
    "data=text data.path=short.txt": "short.txt is too short: .* needs 385",
    "data=text data.path=ids.npy": "use data=tokens",
    "data=tokens data.path=empty": "empty is empty",
    "data=tokens data.path=short.txt": "not a complete .npy file",
    "data=tokens data.path=cut.npy": "not a complete .npy file",
    "data=tokens data.path=hollow": "cannot read hollow",
    "data=tokens data.path=floats.npy": "holds float64",
    "data=tokens data.path=negative.npy": "token id -1",
    "data=tokens data.path=ids.npy model.vocab_size=999": "id 999, past the vocabulary of 999",
    "data=tokens data.path=ids.npy eval.every=1 data.eval_fraction=0.001": "too short to evaluate",
    "data=tokens data.path=padded.npy": "token id 4294967295",
    "parallel.timeout_seconds=1e18": "timeout_seconds cannot be",
    "model.vocab_size=100": "past the vocabulary of 100",
    "eval.sets.mine=gone.txt": "eval.sets.mine: .*gone.txt does not exist",
    "run_dir=short.txt/run": "not a folder that can be written",
    "run_dir=taken": "would overwrite .*metrics.jsonl",
    "checkpoint.resume_from=gone": "resume_from: .*gone is not a folder",
    "checkpoint.init_from=hollow": "init_from: .*hollow is no checkpoint",
    "checkpoint.init_from=a checkpoint.resume_from=b": "both say where the run starts",
    "checkpoint.keep=0": "checkpoint.keep cannot be 0",
    "data.skip_steps=[[3,2]]": "ends before it starts",
    "data.skip_steps=[[2,3],[2,4]]": "two ranges that start at 2",
    "data.skip_steps=[2,3]": "a list of a list of 2",
    "hydra.run.dir=x": "The folder is run_dir",
    "--config-dir gone": "gone is not a folder",
    "--config-name gone": "No config named 'gone'",
    "--frobnicate": "unrecognized arguments",
}
if importlib.util.find_spec("megablocks") is None:
    REFUSALS["ep_plan=megablocks"] = "cannot import(.|\n)*pip install .*megablocks==0.10.0"
if not torch.cuda.is_available():
    REFUSALS["device=cuda"] = "device=cuda, but .* has no GPU"


@pytest.fixture(autouse=True)
def files():
    Path("empty").touch()
    Path("hollow").mkdir()
    Path("taken").mkdir()
    Path("taken/metrics.jsonl").write_text("{}\n")
    Path("short.txt").write_text("To be, or not to be")
    np.save("ids.npy", np.arange(1000))
    np.save("padded.npy", np.append(np.arange(1000), 2**32 - 1))
    np.save("floats.npy", np.ones(1000))
    np.save("negative.npy", np.arange(-1, 1000))
    Path("cut.npy").write_bytes(Path("ids.npy").read_bytes()[:4000])


@pytest.mark.slow
@pytest.mark.parametrize(("overrides", "message"), REFUSALS.items(), ids=REFUSALS)
def test_refused_before_any_rank_starts(overrides, message, monkeypatch):
    monkeypatch.setattr(attempt, "supervise", lambda *_: pytest.fail("ranks were started"))
    with pytest.raises(UserError, match=message) as refusal:
        train.main([*SMALL, *words(overrides)])
    assert len(str(refusal.value).splitlines()) <= 4
    assert not Path("runs").exists()


def test_too_few_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert small_job("device=auto parallel=ep2_fsdp").layout.world_size == 4
    for overrides in ("parallel.expert_parallel_size=6", "parallel.world_size=6"):
        with pytest.raises(UserError, match=r"GPUs visible here: 4\. Add device=cpu"):
            small_job("device=auto", overrides)


@pytest.mark.slow
def test_a_refusal_is_shown_once_with_no_traceback():
    result = shell(*TRAIN, "device=cpu", "parallel=ep8_fsdp", "train.global_batch_size=12")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("error: train.global_batch_size=12 does not divide")
    assert len(result.stderr.splitlines()) == 1
