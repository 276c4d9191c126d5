"""Supplies the cost model with a model's parameters and block traces, and caches them on disk.

Each result is computed when the search first asks for it, and is one small JSON file in
`~/.cache/meshmoe/traces`. Its name is a hash of all that decides it: the settings that the probe
is given, meshmoe's source, torch's version, and the source of a user's classes. With a warm cache
and no such classes, planning does not import torch.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import logging
import math
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
from pydantic import TypeAdapter

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.models.config import ModelConfig, divisors
from meshmoe.trainer.cache import cache_folder
from meshmoe.trainer.checks.requirements import check_patterns
from meshmoe.trainer.config.job import Job, TeacherModel
from meshmoe.trainer.config.layout import Layout, with_replicated_heads
from meshmoe.trainer.config.parallel import ParallelConfig
from meshmoe.trainer.config.plans import EpPlanConfig
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.teacher import frozen_config
from meshmoe.trainer.config.train import OptimizerConfig, TrainConfig
from meshmoe.trainer.config.vision_plan import VisionPlanConfig
from meshmoe.trainer.data.corpus import Corpus
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import replace_file
from meshmoe.trainer.planner.cost.machine import Machine
from meshmoe.trainer.planner.cost.profile import (
    BlockTrace,
    EncoderParameters,
    ImageProfile,
    ModelParameters,
    Variant,
)

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SAMPLED_TOKENS, _LEAST_SAMPLED_ROWS = 1 << 19, 8
_MOST_DOCUMENTS = 32  # in a traced sequence: each is a call of the attention kernel
_adapter: Callable[[type], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def typical_document_length(config: RunConfig, corpus: Corpus | None) -> int | None:
    """Return the length of equal documents that cost attention as much as the corpus's do.

    That is the mean over tokens of the length of a token's document, in the first rows of the run.
    Without the data, a row is taken for one document. None means that documents are not masked.
    """
    length = config.train.seq_length
    if corpus is None and config.objective.kind == "dpo":
        return -(-length // 2)
    if corpus is None:
        return length if config.data.mask_documents else None
    if not corpus.separates_documents:
        return None
    assert config.model.vocab_size is not None
    count = min(64, max(_LEAST_SAMPLED_ROWS, _SAMPLED_TOKENS // length))
    rows = corpus.train.draw(np.arange(count), config.seed, config.model.vocab_size)
    starts = rows.starts[:, :length].copy()
    starts[:, 0] = True
    lengths = np.diff(np.flatnonzero(starts), append=starts.size)
    return max(round((lengths**2).sum() / starts.size), math.ceil(length / _MOST_DOCUMENTS))


class Profiler:
    """The `ModelProfile` of a run's model, in the precision of a machine."""

    def __init__(
        self,
        config: RunConfig,
        machine: Machine,
        document_length: int | None,
        teacher: TeacherModel | None = None,
        images: ImageProfile | None = None,
        *,
        trains: bool = True,
    ) -> None:
        self.document_length, self.teacher, self.trains = document_length, teacher, trains
        self.images = images
        self.frozen: Profiler | None = None
        if trains and (frozen := frozen_config(config, teacher.model if teacher else None)):
            self.frozen = Profiler(frozen, machine, document_length, images=images, trains=False)
        self.trace_failure: str | None = None
        self._config, self._precision = _settings_that_matter(config), machine.precision
        self._results: dict[object, Any] = {}
        rank = rank_from_environment()
        self._announces = rank is None or rank.index == 0

    def parameters(self, tensor: int) -> ModelParameters:
        def read() -> ModelParameters:
            from meshmoe.trainer.planner.probe.meta_model import read_parameters

            return read_parameters(self._job(self._config, tensor))

        return self._cached(tensor, ModelParameters, read)

    def encoder(self, tensor: int) -> EncoderParameters:
        has_images = self.images is not None

        def read() -> EncoderParameters:
            from meshmoe.trainer.planner.probe.meta_model import read_encoder

            plan = VisionPlanConfig("dist_train", tensor_parallel_size=tensor)
            job = self._job(replace(self._config, vision_plan=plan), 1)
            return read_encoder(replace(job, trains_on_images=has_images))

        return self._cached(("encoder", tensor, has_images), EncoderParameters, read)

    def block(self, variant: Variant) -> BlockTrace:
        if variant.ulysses > 2:
            variant = variant._replace(ulysses=self._least_ulysses(variant.tensor, variant.ulysses))
        trace = self._cached(variant, BlockTrace, lambda: self._trace(variant))
        if trace.failure:
            self.trace_failure = trace.failure
        return trace

    def _least_ulysses(self, tensor: int, ulysses: int) -> int:
        """Return the smallest Ulysses size whose trace scales to this one's.

        Ulysses splits the heads as more tensor ranks would. What a token costs changes only when
        there are too few heads to split, so that some are replicated.
        """

        def replicas(size: int) -> int:
            layout = Layout(tensor=tensor * size)
            return with_replicated_heads(layout, self._config.model).kv_replicas

        return next(size for size in divisors(ulysses)[1:] if replicas(size) == replicas(ulysses))

    def _trace(self, variant: Variant) -> BlockTrace:
        from meshmoe.trainer.planner.probe.block_trace import TraceError, trace_block

        if self._announces:
            logger.info("Tracing the model's blocks, which are not in the cache yet.")
            self._announces = False

        def trace(config: RunConfig) -> BlockTrace:
            job = self._job(config, variant.tensor, variant.ulysses, variant.ring)
            if config.model.has_custom_code:  # it may not work on a shard of the sequence
                check_patterns(job.config)
            return trace_block(job, variant, self.document_length)

        try:
            return trace(self._config)
        except TraceError as error:
            if not self._config.model.has_custom_code:
                raise
            # Code that reads a tensor's values trains well enough, so it must not stop a plan.
            train = replace(self._config.train, freeze=[])
            model = self._config.model.without_custom_code()
            default = RunConfig(model=model, train=train, parallel=self._config.parallel)
            return replace(trace(default), failure=str(error))

    def _job(self, config: RunConfig, tensor: int, ulysses: int = 1, ring: int = 1) -> Job:
        """Return a job of one sequence, on just the ranks that share it."""
        parallel = replace(
            config.parallel,
            tensor_parallel_size=tensor,
            ulysses_parallel_size=ulysses,
            ring_attention_size=ring,
        )
        layout = Layout(tensor * ulysses * ring, tensor=tensor, ulysses=ulysses, ring=ring)
        layout = with_replicated_heads(layout, config.model)
        masks = self.document_length is not None
        config = replace(config, parallel=parallel)
        return Job(config, layout, "cpu", self._precision, 1, 1, masks, trains=self.trains)

    @functools.cached_property
    def _key(self) -> str | None:
        """What all of this model's results depend on, or None if that cannot be known."""
        user_source = _user_source_hash(self._config.model)
        if user_source is None:
            return None
        settings = self._config, self._precision, self.document_length, self.trains
        return repr((settings, _library_hash(), user_source))

    def _cached(self, request: object, kind: type[T], compute: Callable[[], T]) -> T:
        """Return a result from memory, from disk, or from `compute`. Refusals stay in memory."""
        if request not in self._results:
            try:
                key = None if self._key is None else f"{self._key} {request!r}"
                self._results[request] = _through_disk(key, kind, compute)
            except UserError as error:
                self._results[request] = error
        result = self._results[request]
        if isinstance(result, UserError):
            raise result.with_traceback(None)
        return result


def _settings_that_matter(config: RunConfig) -> RunConfig:
    """Return the config that the probes see. It is also their key, so no setting can be missed."""
    # Dropping tokens needs their values. Where the counts are pooled changes only a few bytes.
    moe = replace(config.model.moe, capacity_factor=None)
    if isinstance(moe.lbl_process_group, int):
        moe = replace(moe, lbl_process_group="global_group")
    optimizer = config.optimizer  # formulas add FP8, and the dtypes of the state and the master
    return RunConfig(
        model=replace(config.model.without_source().without_fp8(), moe=moe),
        train=TrainConfig(seq_length=config.train.seq_length, freeze=config.train.freeze),
        parallel=ParallelConfig(sequence_parallel=config.parallel.sequence_parallel),
        ep_plan=EpPlanConfig(config.ep_plan.apply_modules, config.ep_plan.apply_efsdp_modules),
        tp_plan=config.tp_plan,
        lora=replace(config.lora, path=None, base_path=None),
        optimizer=OptimizerConfig(kind=optimizer.kind, momentum=optimizer.momentum),
    )


def _through_disk(key: str | None, kind: type[T], compute: Callable[[], T]) -> T:
    """Read a result, or compute and write it. A damaged or unwritable cache only costs time."""
    if key is None:
        return compute()
    name = Path("traces", f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json")
    # RuntimeError: there is no home folder. ValueError: pydantic finds the content invalid.
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        return _adapter(kind).validate_json((cache_folder() / name).read_bytes())
    result = compute()
    with contextlib.suppress(OSError, RuntimeError):
        path = cache_folder() / name
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, _adapter(kind).dump_json(result))
    return result


def _hash_of(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in sorted(files):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


@functools.cache
def _library_hash() -> str:
    root = Path(__file__).parents[3]  # the meshmoe package
    files = [file for package in ("models", "trainer") for file in (root / package).rglob("*.py")]
    return f"{_hash_of(files)} torch {importlib.metadata.version('torch')}"


def _user_source_hash(model: ModelConfig) -> str | None:
    """Hash the code that a user's classes may run. Return None if it cannot be read.

    That is every imported module from a `_target_`'s package, and from outside meshmoe and the
    installed libraries: the class may take its layers from a neighbouring file.
    """
    if not model.has_custom_code:
        return ""
    from meshmoe.trainer.checks.requirements import check_patterns

    targets = [one for one in (model._target_, model.moe.router._target_) if one]
    with contextlib.suppress(UserError):  # this imports them. The probes report what is wrong.
        check_patterns(RunConfig(model=model))
    homes = [sys.modules.get(target.rpartition(".")[0]) for target in targets]
    if not all(getattr(module, "__file__", None) for module in homes):
        return None  # such as a class from a notebook
    packages = {target.partition(".")[0] for target in targets}
    installed = tuple(
        sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")
    )
    files = set()
    for name, module in list(sys.modules.items()):
        package, file = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or package in ("meshmoe", "torch"):
            continue
        if package in packages or (Path(file).is_file() and not file.startswith(installed)):
            files.add(Path(file))
    try:
        # A file that changed while this process ran may no longer be the code that it imported.
        if any(file.stat().st_mtime > psutil.Process().create_time() for file in files):
            return None
        return _hash_of(files)
    except OSError:
        return None
