"""The error that is extracted from a failed SLURM job's log."""

import pytest

from meshmoe.launch.slurm.queue import Status
from meshmoe.launch.slurm.submit import Submitted
from meshmoe.trainer.sweep.monitor import describe_ending

FRAME = '  File "loop.py", line 1, in train'
EXCEPTION = "RuntimeError: Connection reset by peer"
AFTERMATH = [
    "srun: launch/slurm: _step_signal: Terminating StepId=34.0",
    "srun: error: n2: tasks 2-3: Exited with exit code 1",
    "srun: error: n1: task 0: Terminated",
]


def traceback(frames):
    return ["error: rank 2 failed:", *[FRAME] * frames, EXCEPTION]


def shown(tmp_path, *lines):
    (log := tmp_path / "log.out").write_text("\n".join(lines))
    return describe_ending(Submitted("34", str(log)), Status("FAILED")).splitlines()


@pytest.mark.parametrize("frames", [3, 78, 300])
@pytest.mark.parametrize("place", [0, 2, None], ids=["before", "within", "after"])
@pytest.mark.parametrize("cause", ["Killed", "Out Of Memory", "Exited with exit code 137"])
def test_a_dead_rank_is_named_first_whenever_srun_notices(tmp_path, frames, place, cause):
    death, error = f"srun: error: n1: task 1: {cause}", traceback(frames)
    error.insert(len(error) if place is None else place, death)
    lines = shown(tmp_path, *error, *AFTERMATH)
    assert lines[:2] == [death, "rank 2 failed:"] and lines.count(death) == 1


@pytest.mark.parametrize("frames", [3, 78, 79, 300])
def test_a_traceback_of_any_length_keeps_its_rank_and_its_exception(tmp_path, frames):
    lines = shown(tmp_path, *traceback(frames), *AFTERMATH)
    assert lines[0] == "rank 2 failed:" and EXCEPTION in lines and len(lines) < 90


def test_a_death_in_an_earlier_attempt_is_left_out(tmp_path):
    death = "srun: error: n1: task 1: Killed"
    assert death not in shown(tmp_path, death, "meshmoe: again", *traceback(3))
