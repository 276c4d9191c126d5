"""`python train.py ...` is `meshmoe train ...`."""

import sys

from meshmoe.trainer.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
