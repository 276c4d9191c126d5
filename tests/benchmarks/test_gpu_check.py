"""`make gpu-check` goes on past whatever happens to a part, and writes one report."""

import sys
import time
import zipfile
from pathlib import Path

import pytest

from benchmarks.gpu_check import packages, parts, profile
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.runner import Part, Runner, Stage
from tests.helpers import ROOT, shell


@pytest.mark.slow
def test_a_failure_a_crash_a_hang_and_a_missing_package_each_cost_one_part():
    scripts = {
        "fails": "print('so far'); raise ValueError('a | b')",
        "crashes": "import os; os.kill(os.getpid(), 9)",
        "hangs": "import time; print('compiling', flush=True); time.sleep(1000)",
        "passes": "print('3 TFLOP/s')",
    }
    stages = [Stage([Part(name, ("-c", code))], 1) for name, code in scripts.items()]
    stages.append(Stage([Part("lacks", ("-c", ""), ("absent",))], 0.01))
    report = Report(Path("report.md"))
    runner, started = Runner(Path.cwd(), {}, report.add), time.monotonic()
    runner.missing = {"absent"}
    runner.run_stages(stages, started + 8)
    assert not report.finish() and time.monotonic() - started < 8
    text = Path("report.md").read_text()
    rows = [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")]
    assert [(name, outcome, summary) for name, outcome, _, summary in rows[1:]] == [
        ("fails", "FAILED", r"ValueError: a \| b"),
        ("crashes", "FAILED", "killed: Killed"),
        ("hangs", "TIMED OUT", "stopped after: compiling"),
        ("passes", "passed", "3 TFLOP/s"),
        ("lacks", "NOT RUN", "needs absent"),
    ]
    assert text.startswith("# gpu-check: fails, crashes, hangs, lacks did not pass")


@pytest.mark.slow
def test_the_command_times_a_layer_and_profiles_a_step():
    arguments = f"ARGS=--small --parts layer,profile --out {Path('out').absolute()}"
    done = shell(
        "make", "-C", ROOT, "gpu-check", f"PYTHON={sys.executable}", arguments, timeout=280
    )
    text = Path("out/report.md").read_text()
    assert done.returncode == 0 and text.startswith("# gpu-check: every part passed"), text
    assert "fused, measured" in text and Path("out/trace.json").stat().st_size


def test_wheels_for_another_python_and_broken_ones_are_left_out():
    for name in ("good-1-py3-none-any.whl", "old-1-cp39-cp39-linux_x86_64.whl"):
        with zipfile.ZipFile(name, "w") as wheel:
            wheel.writestr(f"{name.partition('-')[0]}.py", "")
    Path("torn-1-py3-none-any.whl").write_bytes(b"PK")
    lines = list(packages.unpack(Path(), Path("site")))
    assert [file.name for file in Path("site").iterdir()] == ["good.py"]
    assert [line.split()[2][:4] for line in lines if line.startswith("Left out")] == [
        "old-",
        "torn",
    ]


def test_every_file_with_a_gpu_test_is_run():
    files = parts.gpu_test_files()
    assert {"tests/triton/test_experts.py", "tests/trainer/engine/test_step.py"} < set(files)


def test_a_profile_ranks_the_kernels_by_their_time():
    spans = ("gemm", 0, 3000), ("norm", 3000, 1000), ("gemm", 6000, 4000)
    events = [{"cat": "kernel", "name": name, "ts": at, "dur": time} for name, at, time in spans]
    _, first, _, summary = profile.kernel_lines([*events, {"cat": "cpu_op"}])
    assert first.split() == ["7.00", "87.5%", "2", "gemm"]
    assert summary == "3 launches took 8.0 ms of a step of 10.0 ms"


@pytest.mark.parametrize("argument", ["--parts=doctr", "--minutes=0", "--wheels=."])
def test_mistakes_are_refused(argument):
    done = shell(sys.executable, "-S", "-m", "benchmarks.gpu_check", argument, cwd=ROOT)
    assert done.returncode == 2 and f"error: {argument.partition('=')[0]}" in done.stderr
