"""Flags, with mistakes that read like any other."""

import argparse
from typing import NoReturn

from trainer.errors import UserError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. `{self.prog} --help` lists the flags.")
