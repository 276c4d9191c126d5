"""`python train.py ...` is `meshmoe train ...`."""

import sys

from trainer.commands.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
