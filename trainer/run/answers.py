"""Answers `eval.prompts` with the model that is being trained."""

import json
from collections.abc import Mapping

from meshmoe.trainer import hub
from meshmoe.trainer.checkpoint.format import SOURCE
from meshmoe.trainer.data.prepare.chat import encode_question
from meshmoe.trainer.data.tokenizer import BYTES, Tokenizer, tokenizer_files
from meshmoe.trainer.engine.inference import complete
from meshmoe.trainer.engine.loop import Run
from meshmoe.trainer.pretrained.saved import end_tokens


def run_tokenizer(run: Run, files: Mapping[str, bytes]) -> Tokenizer:
    """Return the run's tokenizer. `files` are the assets of its checkpoints."""
    name = str(run.job.config.data.tokenizer)
    return Tokenizer(tokenizer_files(BYTES) if name == BYTES else files, name)


def run_end_tokens(run: Run, files: Mapping[str, bytes]) -> set[int]:
    """Return the ids that end generation, as the run's export will list them."""
    source, generation = (json.loads(files.get(name, b"{}")) for name in (SOURCE, hub.GENERATION))
    tokenizer = run_tokenizer(run, files)
    ends = end_tokens([source.get("config", {}), generation], tokenizer.files, "the run")
    return {*ends, *run.stop_tokens}


class Answerer:
    """Answers greedily, through the chat template if there is one. Every rank must call it."""

    def __init__(self, run: Run, files: Mapping[str, bytes]) -> None:
        self._model, self._config = run.stepper.model, run.job.config.eval
        self._tokenizer = tokenizer = run_tokenizer(run, files)
        self._ends = run_end_tokens(run, files)
        self._prompts = [
            encode_question(text, tokenizer) or tokenizer.encode_prompt(text)
            for text in self._config.prompts
        ]

    def __call__(self) -> dict[str, str]:
        """Return the answers, by prompt."""

        def is_done(_: int, new: list[int]) -> bool:
            return new[-1] in self._ends or len(new) == self._config.max_new_tokens

        answers = complete(self._model, self._prompts, is_done, self._tokenizer.size)
        texts = (self._tokenizer.decode([n for n in ids if n not in self._ends]) for ids in answers)
        return dict(zip(self._config.prompts, texts, strict=True))
