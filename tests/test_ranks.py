"""The pools of ranks that the other tests run on."""

import logging
import time

import torch.distributed as dist

logger = logging.getLogger("meshmoe.test")


def log_and_return():
    for line in range(3):
        logger.info("line %d of rank %d", line, dist.get_rank())


def test_what_a_rank_logs_is_handled_before_its_result_returns(ranks, caplog, monkeypatch):
    """A late record would be printed in the next test, which may assert that nothing is."""
    monkeypatch.setattr(logger, "filters", [lambda record: time.sleep(0.05) or True])
    ranks(2, log_and_return)
    assert sorted(caplog.messages) == [
        f"line {line} of rank {rank}" for line in range(3) for rank in range(2)
    ]
