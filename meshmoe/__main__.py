"""`python -m meshmoe COMMAND` is `meshmoe COMMAND`."""

import sys

from meshmoe.trainer.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
