"""How layers are split into pipeline stages, and the default micro-batch size."""

import pytest

from tests.helpers import small_job


@pytest.mark.parametrize(
    ("setting", "schedule", "layers"),
    [
        ("pipeline_schedule=auto", "1f1b", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("virtual_pipeline_size=2", "interleaved_1f1b", [[0, 1, 4, 5], [2, 3, 6, 7]]),
        ("layers_per_virtual_stage=2", "interleaved_1f1b", [[0, 1, 4, 5], [2, 3, 6, 7]]),
        ("layers_per_virtual_stage=1", "interleaved_1f1b", [[0, 2, 4, 6], [1, 3, 5, 7]]),
        ("layers_per_stage=[0,3,4,1]", "interleaved_1f1b", [[3, 4, 5, 6], [0, 1, 2, 7]]),
        ("pipeline_schedule=dualpipev", "dualpipev", [[0, 1, 6, 7], [2, 3, 4, 5]]),
    ],
)
def test_which_layers_a_pipeline_rank_holds(setting, schedule, layers):
    stages = small_job(f"parallel=pp2_fsdp model.num_layers=8 parallel.{setting}").stages
    held = [[n for span in stages.held_by(rank).values() for n in span.layers] for rank in (0, 1)]
    assert (stages.schedule, held) == (schedule, layers)


@pytest.mark.parametrize(("batch", "micro_batches"), [(2, 2), (6, 6), (24, 8), (64, 8)])
def test_the_default_micro_batch_fills_the_pipeline(batch, micro_batches):
    job = small_job(f"parallel=pp2_fsdp train.global_batch_size={batch}")
    assert job.micro_batches == micro_batches
