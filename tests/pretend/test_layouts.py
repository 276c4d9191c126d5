"""Each axis, dispatcher and recompute plan on pretended GPUs, against one process on the CPU."""

from functools import partial

import pytest
import torch

from meshmoe.models.attention.kernels import usable_kernels
from meshmoe.models.kernels.triton.common import gpu_of
from meshmoe.trainer.parallel.mesh import Meshes
from tests import gpu_layouts
from tests.gpu_layouts import CASES, FEW, TUNED, schedule
from tests.helpers import NO_TRIAL, small_job
from tests.images import image_corpus
from tests.pretend.machine import machine
from tests.trainer.parallel.context.helpers import (
    data,  # noqa: F401
)
from tests.trainer.parallel.helpers import EP, RING, TP, ULYSSES
from tests.trainer.parallel.test_vision import APART, ENCODER, V_TP, V_ULYSSES


def learn_on(arch, job):
    machine().arch = arch
    for cached in (gpu_of, usable_kernels):
        cached.cache_clear()
    return gpu_layouts.learn(job)


def check(gpus, size, precision, layout, model="", arch="sm90"):
    gpu_layouts.check(gpus, size, precision, layout, model, partial(learn_on, arch))


@pytest.mark.parametrize("case", CASES)
def test_a_layout_learns_what_the_cpu_learns(gpus, case):
    check(gpus, 4, *CASES[case])


@pytest.mark.parametrize(
    ("layout", "frozen"),
    [
        (f"{EP}=2 {V_ULYSSES}=2 vision_plan.max_saved_patches=0", ""),
        (f"{schedule('1f1b')} {APART}=2 {V_TP}=2", ""),
        (f"{TP}=2 {APART}=2", "vision"),
    ],
)
def test_images(gpus, tmp_path, layout, frozen):
    model = f"{ENCODER} data=tokens data.path={image_corpus(tmp_path / 'images')}"
    check(gpus, 4, "bf16", f"{NO_TRIAL} {layout}", f"{model} train.freeze=[{frozen}]")


@pytest.mark.parametrize("layout", ["parallel=ddp", f"{RING}=2 {ULYSSES}=2"])
def test_document_masks(gpus, data, layout):  # noqa: F811
    check(gpus, 4, "bf16", f"{NO_TRIAL} {layout}", data)


@pytest.mark.parametrize(("precision", "arch"), [("fp16", "sm90"), ("bf16", "sm80")])
def test_the_tuned_kernels_need_no_host_sync_where_grouped_mm_would_loop(gpus, precision, arch):
    check(gpus, 4, precision, f"{TUNED} {EP}=2", "model.num_layers=1", arch)


def settings_of_a_rank(job):
    meshes = Meshes(job.layout, torch.device("cuda"), 60)
    links = {meshes.link(0, 1), meshes.link(1, 0), meshes["pipeline"].group}
    return len(links), torch._C._accelerator_getAllocatorSettings()


def test_a_gpu_has_a_group_for_each_link_and_expandable_segments(gpus):
    job = small_job(FEW, "device=cuda parallel.world_size=4", NO_TRIAL, schedule("1f1b"))
    assert gpus(4, settings_of_a_rank, job) == [(3, "expandable_segments:True")] * 4
