"""`meshmoe verify`: compare a layout with a single process, and exit 1 if they differ."""

from collections.abc import Sequence

from meshmoe.trainer.cli.show import show_config
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.run.commands import verify


def main(argv: Sequence[str]) -> int:
    app = App("verify", argv)
    if show_config(app):
        return 0
    return 0 if verify(app.config()) else 1
