"""Callbacks for the tests, in a module that the ranks can import."""

import json

import meshmoe


class Recorder(meshmoe.Callback):
    """Writes its calls to `calls-RANK.json`, and stops or fails on one rank where it is told to."""

    def __init__(self, stop=None, fail=None, rank=0):
        self.stop, self.fail, self.rank, self.calls, self.steps = stop, fail, rank, [], 0

    def note(self, run, call):
        self.calls.append(call)
        (run.folder / f"calls-{run.rank}.json").write_text(json.dumps(self.calls))
        if run.rank == self.rank and call == self.stop:
            run.stop("enough")
        if run.rank == self.rank and call == self.fail:
            raise KeyError("a mistake")

    def on_start(self, run):
        self.note(run, f"start{run.step}")

    def on_step(self, run, metrics):
        self.note(run, f"step{run.step}")
        self.steps += 1
        return {"steps": self.steps, "loss": metrics["loss"], "tokens": metrics["tokens"]}

    def on_evaluation(self, run, metrics):
        self.note(run, f"eval{metrics['step']}")
        return {"eval_loss": metrics["eval_loss"]}

    def on_save(self, run, step, checkpoint):
        assert json.loads((checkpoint / "state.json").read_text())["step"] == step
        self.note(run, f"save{step}")

    def on_end(self, run):
        self.note(run, "end")

    def state_dict(self):
        return {"steps": self.steps, "best": float("inf")}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Misspelt(meshmoe.Callback):
    def on_eval(self, run, metrics): ...


class TooFewArguments(meshmoe.Callback):
    def on_step(self, metrics): ...


class ReturnsText(meshmoe.Callback):
    def on_step(self, run, metrics):
        return {"mood": "good"}


class KeepsASet(meshmoe.Callback):
    def state_dict(self):
        return {"seen": {1}}
