"""A callback that logs the held-out perplexity, and stops a run that no longer improves it."""

import math
from collections.abc import Mapping
from typing import Any

import meshmoe


class EarlyStopping(meshmoe.Callback):
    """Stops after `patience` evaluations in a row that have not lowered the loss by `min_delta`."""

    def __init__(self, patience: int = 3, min_delta: float = 0.0) -> None:
        self.patience, self.min_delta = patience, min_delta
        self.best, self.waited = math.inf, 0

    def on_evaluation(
        self, run: meshmoe.RunContext, metrics: Mapping[str, Any]
    ) -> dict[str, float]:
        loss = metrics["eval_loss"]
        self.waited += 1
        if loss < self.best - self.min_delta:
            self.best, self.waited = loss, 0
        if self.waited >= self.patience:
            run.stop(f"no gain on {self.best:.4f} in {self.waited} evaluations")
        return {"eval_perplexity": math.exp(loss)}

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.waited = state["best"], state["waited"]
