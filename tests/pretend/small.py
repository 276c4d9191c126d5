"""`python -m tests.pretend.small COMMAND ...` is meshmoe, with the doctor at a CPU's sizes."""

import sys

from meshmoe.trainer.checks import worker
from meshmoe.trainer.cli.main import main
from meshmoe.trainer.doctor import collectives, suite

suite._GPU = suite._CPU
suite.matmul_case = lambda _, case=suite.matmul_case: case("cpu")
collectives.message_bytes = lambda _: 1 << 16
worker.PROGRAM = ["-m", __spec__.name]

if __name__ == "__main__":
    sys.exit(worker.serve() if sys.argv[1].isdecimal() else main())
