"""For a worker, which would be slow to import a test module."""

import time


def hang(device):
    time.sleep(1000)
