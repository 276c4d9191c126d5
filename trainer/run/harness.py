"""Runs the tasks of lm-eval (Gao et al., 2024) on a sharded model. lm-eval is optional.

Rank 0 runs the library, and broadcasts each list of requests, which all ranks then compute. Text is
tokenised and truncated as by lm-eval's own `hf` model, so the scores are those of the export.
"""

import functools
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from lm_eval import evaluator, utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager

from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.engine import inference
from meshmoe.trainer.engine.loop import Run
from meshmoe.trainer.errors import UserError, nearest
from meshmoe.trainer.metrics.jsonl import finite_or_none
from meshmoe.trainer.parallel.world import WATCHED_TIMEOUT, new_gloo_group
from meshmoe.trainer.run.answers import run_end_tokens, run_tokenizer

if TYPE_CHECKING:
    from meshmoe.trainer.run.scoring import Tasks

_MAX_NEW_TOKENS = 256  # lm-eval's default


@functools.cache
def task_manager(names: tuple[str, ...], include_path: str | None) -> TaskManager:
    """Return lm-eval's index of tasks, and refuse a name that it lacks."""
    if include_path is not None:
        include_path = str(history.existing_folder("--include-path", include_path))
        own = TaskManager(include_path=include_path, include_defaults=False)
        if names and set(names) <= set(own.all_tasks):  # indexing the built-in ones takes seconds
            return own
    manager = TaskManager(include_path=include_path)
    for name in names or [""]:
        if name not in manager.all_tasks:
            near = nearest(name, manager.all_tasks)
            hint = (
                f"Did you mean {' or '.join(near)}?" if near else "`lm-eval ls tasks` lists them."
            )
            raise UserError(f"--tasks: lm-eval has no task '{name}'. {hint}")
    return manager


class _ShardedLM(TemplateLM):
    """lm-eval's interface to the run's model. Rank 0 calls its methods, and the others `serve`."""

    backend = "causal"

    def __init__(self, run: Run, files: Mapping[str, bytes]) -> None:
        super().__init__()
        config, self._group = run.job.config, new_gloo_group(WATCHED_TIMEOUT)
        self._model, self._tokenizer = run.stepper.model, run_tokenizer(run, files)
        self._ends = run_end_tokens(run, files)
        self._batch_tokens = run.job.micro_batch_size * config.train.seq_length
        self.max_length = max(config.train.seq_length, config.model.max_position_embeddings or 0)

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.end_token or 0

    @property
    def prefix_token_id(self) -> int:
        bos = self._tokenizer.id_of(self._tokenizer.special_tokens_map.get("bos_token", ""))
        return self.eot_token_id if bos is None else bos

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        has_prefix = string.startswith(self._tokenizer.decode([self.prefix_token_id]))
        if add_special_tokens or (add_special_tokens is None and not has_prefix):
            return self._tokenizer.encode_prompt(string)
        return self._tokenizer.encode_with_offsets(string)[0]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = []
        for *_text, context, continuation in requests:
            if not 0 < len(continuation) <= self.max_length:
                raise UserError(
                    f"--tasks: a continuation has {len(continuation):,} tokens, and the model "
                    f"takes 1 to {self.max_length:,}. Raise train.seq_length."
                )
            pairs.append((context[len(continuation) - self.max_length - 1 :], continuation))
        return self._on_all_ranks("_score", pairs)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        by_request = []
        for request in requests:
            tokens = self.tok_encode(request.args[0])
            windows = utils.get_rolling_token_windows(
                tokens, self.prefix_token_id, self.max_length, 1
            )
            by_request.append(list(map(utils.make_disjoint_window, windows)))
        scores = iter(self._loglikelihood_tokens([one for many in by_request for one in many]))
        return [sum(next(scores)[0] for _ in windows) for windows in by_request]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        prompts = []
        for text, settings in (request.args for request in requests):
            settings = normalize_gen_kwargs(settings, _MAX_NEW_TOKENS)
            limit = settings["max_gen_toks"]
            if settings.get("do_sample"):
                raise UserError("--tasks: a task samples its answers, and meshmoe's are greedy.")
            if limit >= self.max_length:
                raise UserError(
                    f"--tasks: a task asks for {limit:,} new tokens, and the model's context is "
                    f"{self.max_length:,}. Raise train.seq_length."
                )
            context = self.tok_encode(text)[limit - self.max_length :] or [self.prefix_token_id]
            prompts.append((context, limit, [stop for stop in settings.get("until") or [] if stop]))
        return self._on_all_ranks("_generate", prompts)

    def _score(self, pairs: list[tuple[list[int], list[int]]]) -> list[inference.Score]:
        return inference.score(self._model, pairs, self._batch_tokens)

    def _generate(self, prompts: list[tuple[list[int], int, list[str]]]) -> list[str]:
        def is_done(index: int, new: list[int]) -> bool:
            _, limit, stops = prompts[index]
            text = self._tokenizer.decode(new)
            return new[-1] in self._ends or len(new) == limit or any(one in text for one in stops)

        special = set(self._tokenizer.special_ids.values())
        completions = inference.complete(self._model, [ids for ids, *_ in prompts], is_done)
        texts = (
            self._tokenizer.decode([n for n in ids if n not in special]) for ids in completions
        )
        return [
            postprocess_generated_text(text, stops, None)
            for text, (*_, stops) in zip(texts, prompts, strict=True)
        ]

    def _on_all_ranks(self, method: str | None, requests: Any = None) -> Any:
        dist.broadcast_object_list([method, requests], 0, self._group)
        return method and getattr(self, method)(requests)

    def serve(self) -> None:
        """Take part in rank 0's calls, until it has finished."""
        while True:
            call: list[Any] = [None, None]
            dist.broadcast_object_list(call, 0, self._group)
            if call[0] is None:
                return
            getattr(self, call[0])(call[1])

    def finish(self) -> None:
        """Release the other ranks."""
        self._on_all_ranks(None)


def run_tasks(run: Run, files: Mapping[str, bytes], tasks: "Tasks") -> dict[str, Any]:
    """Return each task's metrics, on rank 0. Every rank must call it."""
    model = _ShardedLM(run, files)
    if dist.get_rank() != 0:
        model.serve()
        return {}
    try:
        results = evaluator.simple_evaluate(
            model,
            tasks=list(tasks.names),
            num_fewshot=tasks.num_fewshot,
            limit=tasks.limit,
            task_manager=task_manager(tuple(tasks.names), tasks.include_path),
            log_samples=False,
        )
    except OSError as error:  # `datasets` raises these where the hub or a file cannot be reached
        cause = str(error).splitlines()[0]
        raise UserError(f"--tasks: a task's data cannot be read: {cause}") from None
    model.finish()
    assert results is not None
    plain = json.loads(json.dumps(results["results"], default=utils.handle_non_serializable))
    return {
        task: {key: finite_or_none(value) for key, value in metrics.items()}
        for task, metrics in plain.items()
    }
