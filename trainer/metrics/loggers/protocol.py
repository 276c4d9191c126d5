"""What rank 0 and a logger's process tell each other, a line of JSON at a time.

Rank 0 sends a `Start`, waits for `READY`, sends rows, and ends with true if the run failed, else
false. Any other answer than `READY` is the reason why the logger has given up.
"""

from typing import Any, NamedTuple, Protocol

READY = "ready"
NEW_RUN_ID = "new_run_id"  # in a row: after a rollback, wandb starts over under this id


class Start(NamedTuple):
    config: dict[str, Any]  # the whole run's, resolved
    folder: str
    step: int  # the rows come after this one
    run_id: str
    new: bool  # whether the id is
    argv: list[str]  # the run's command line
    offline: bool = False


class Writer(Protocol):
    def write(self, row: dict[str, Any]) -> None: ...

    def close(self, *, failed: bool) -> None: ...
