"""The pages on object storage and Kubernetes work as they are written, on fewer ranks."""

import os
import subprocess
import time
from pathlib import Path

import yaml

from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.stores import locate
from tests.docs.test_commands import blocks, checkout, run, shortened  # noqa: F401
from tests.launch.test_launch import free_port


def test_the_commands_on_object_storage(url, s3, checkout):  # noqa: F811
    ((_, block),) = blocks("docs/object-storage.md")
    for command in block.replace("s3://bucket", url).splitlines()[1:]:
        run(shortened(command))
    assert s3.exists(f"{url}/models/first/config.json") and s3.exists(f"{url}/report.html")


def start_pods(url, steps):
    """Start the job's pods with a rank each. They share no disk, and log to 0.log and 1.log."""
    job = [*yaml.safe_load_all(blocks("docs/kubernetes.md")[0][1])][-1]
    (container,) = job["spec"]["template"]["spec"]["containers"]
    (script,) = container["args"]
    here = {
        "train-0.train": "127.0.0.1",
        "29500": str(free_port()),
        "node 8": "node 1",
        "ep8": "ep2",
        "s3://bucket/runs/first": f"{url} train.seq_length=8 eval.every=0 train.steps={steps}",
    }
    for written, replacement in here.items():
        script = script.replace(written, replacement)
    for index in range(job["spec"]["completions"]):
        disk = Path(f"pod-{index}-{steps}").absolute()
        disk.mkdir()
        variables = os.environ | {"JOB_COMPLETION_INDEX": str(index), "XDG_CACHE_HOME": str(disk)}
        with Path(f"{index}.log").open("w") as log:
            command = [*container["command"], script]
            yield subprocess.Popen(command, cwd=disk, env=variables, stdout=log, stderr=log)


def test_a_pre_empted_pod_saves_the_run_and_fails_every_pod(url, checkout):  # noqa: F811
    pods, log = list(start_pods(url, 100_000)), Path("0.log")
    try:
        while "\nstep " not in log.read_text():
            assert all(pod.poll() is None for pod in pods), log.read_text()
            time.sleep(0.1)
        pods[1].terminate()
        assert all(pod.wait(90) != 0 for pod in pods)
        step = max(history.saved_steps(locate(url)))
        assert f"stopped  after step {step}." in log.read_text()

        pods = list(start_pods(url, step + 1))
        assert [pod.wait(200) for pod in pods] == [0, 0], log.read_text()
        assert f"resumes  after step {step} " in log.read_text()
    finally:
        for pod in pods:
            pod.kill()
