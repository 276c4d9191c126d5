"""Ways to see what a config does, for test_every_key.py.

An observer takes overrides, runs meshmoe, and returns what happened. It must return equal
values for equal configs, so it leaves out timings. And it must not read anything that merely
echoes the config, such as `config.yaml` or the start-up summary.
"""

import contextlib
import json
import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from meshmoe.trainer.cli.main import main
from meshmoe.trainer.config.schema import to_plain
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.loop import train
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics.jsonl import PART_KEYS
from meshmoe.trainer.metrics.loggers.process import RunInfo
from meshmoe.trainer.parallel.vision import encoder
from meshmoe.trainer.run.commands import train as train_config
from tests.helpers import CPU, ROOT, SMALL, compose, read_metrics, small_config, small_job, words

SHORT = "eval.every=2 eval.batches=1 train.steps=3 train.global_batch_size=4"
TEXT = f"data=text data.path={ROOT}/LICENSE"


def _with_data(overrides):
    """Default to one short file, which opens much faster than the standard library."""
    has_preset = any(word.startswith("data=") for word in overrides.split())
    return overrides if has_preset else f"{TEXT} {overrides}"


def _run(overrides, make_config=small_config):
    config = make_config(f"run_dir={tempfile.mkdtemp(dir='.')}", SHORT, _with_data(overrides))
    train_config(config)
    return Path(config.run_dir)


def _deterministic_metrics(folder):
    varying = "tokens_per_second", "peak_memory_bytes", *PART_KEYS
    rows = read_metrics(folder)
    for row in rows:
        if "mfu" in row:
            row["mfu"] = f"{row['mfu'] / row['tokens_per_second']:.6g}"
    return [{key: value for key, value in row.items() if key not in varying} for row in rows]


def metrics(overrides):
    """The rows of `metrics.jsonl`."""
    return _deterministic_metrics(_run(overrides))


def metrics_through_hydra(overrides):
    """The same, with the defaults that only a full composition derives from other keys."""
    return _deterministic_metrics(_run(overrides, lambda *more: compose(*SMALL, *more)))


def steps_before_failing(overrides):
    """How many steps a run logs before it stops itself."""
    folder = tempfile.mkdtemp(dir=".")
    with contextlib.suppress(UserError):
        _run(f"run_dir={folder} {overrides}")
    return len(read_metrics(folder))


def requests_in_a_second_epoch(overrides):
    """How many requests a store gets when 20 MB of tokens are read from it again."""
    store = fsspec.filesystem("memory")
    store.pipe_file("/ids.bin", np.arange(10**7).astype("<u2").tobytes())
    config = small_config("data=tokens data.path=memory://ids.bin", overrides)
    (samples,) = open_corpus(config).train.sources.values()
    samples.tokens.ids(0, 10**7)
    with mock.patch.object(type(store), "cat_file", wraps=store.cat_file) as cat_file:
        samples.tokens.ids(0, 10**7)
    store.rm_file("/ids.bin")
    return cat_file.call_count


def files(overrides):
    """The folders that a run leaves behind."""
    with contextlib.chdir(tempfile.mkdtemp(dir=".")):
        _run(f"run_dir=run {overrides}")
        return {path for path in Path().glob("*/**/") if path.parts[0][:3] != "tmp"}


def exported_processor(overrides):
    """The image processor's settings, and the image token, in the run's export."""
    folder = _run(overrides)
    assert main(["checkpoint", "export", str(folder), str(folder / "out")]) == 0
    config, processor = (
        json.loads((folder / "out" / name).read_text())
        for name in ("config.json", "preprocessor_config.json")
    )
    return config["image_token_id"], processor


def profile(overrides):
    """How many steps the profiler's trace has, and which kinds of event."""
    (trace,) = _run(overrides).glob("profile/*")
    events = json.loads(trace.read_text())["traceEvents"]
    steps = sum(event["name"] == "step" for event in events)
    kinds = {event.get("cat") for event in events}
    return steps, kinds, any("Input Dims" in event.get("args", {}) for event in events)


def torch_calls(overrides):
    """Whether a run compiles, its timeout, which threads write its files, and its decode pools."""
    writes = set()

    def note_write(descriptor):
        writes.add(threading.current_thread() is threading.main_thread())

    start_group = torch.distributed.init_process_group
    with (
        mock.patch("torch.compile", side_effect=lambda function, **_: function) as compiler,
        mock.patch("torch.distributed.init_process_group", wraps=start_group) as started,
        mock.patch.object(os, "fsync", note_write),
        mock.patch.object(encoder, "ThreadPoolExecutor", wraps=ThreadPoolExecutor) as pools,
    ):
        _run(overrides)
    return compiler.called, started.call_args.kwargs["timeout"], writes, pools.call_args


def wandb_arguments(overrides):
    """What `wandb.init` is called with, besides the config itself."""
    from meshmoe.trainer.metrics.loggers.wandb import Writer

    config = to_plain(small_config("logger=wandb", overrides))
    with mock.patch("wandb.init") as init, mock.patch("wandb.setup") as setup:
        setup.return_value.settings.mode = "offline"
        Writer(RunInfo(config, "run", 0, "id", is_new=True))
    return init.call_args.kwargs | {"config": None}


def plan(overrides):
    """The memory and speed that `meshmoe plan` predicts for each layout that fits."""
    output = Path(tempfile.mkdtemp(dir="."), "plan.json")
    main(["plan", *words(*SMALL, "model.vocab_size=256", overrides), f"+json={output}"])
    entries = json.loads(output.read_text())
    return [(entry["peak_memory_bytes"], entry["tokens_per_second"]) for entry in entries]


def operations(overrides, ranks):
    """Every operator and collective of rank 0's second step, with its tensors' shapes and dtypes.

    The first step is left out, as it fills caches that the next run would find full.
    """
    job = small_job("train.global_batch_size=4 model.moe.num_experts=4", _with_data(overrides))
    return ranks(job.world_size, _record_second_step, job)[0]


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [(tuple(t.shape), t.dtype) for t in tree_leaves(args) if torch.is_tensor(t)]
        self.operations.append((str(op), tensors))
        return op(*args, **(kwargs or {}))


def _record_second_step(job):
    with contextlib.closing(train(build(job, CPU))) as steps:
        next(steps)
        with _Recorder() as recorder:
            next(steps)
    return recorder.operations
