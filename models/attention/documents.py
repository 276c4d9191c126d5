"""Where the documents in the rows of a micro-batch begin."""

import itertools

import torch
from torch import Tensor


class Documents:
    """Of whole sequences. The host has its own copy, so that nothing waits for the device.

    A plain class, for the reason that `PassContext` is one.
    """

    def __init__(self, starts: Tensor) -> None:
        """`starts` is [B, S] on the host, and true where one begins. Each row begins one."""
        length, starts = starts.shape[1], starts.clone()
        starts[:, 0] = True
        places = torch.arange(length)
        # By row, from 0 to S.
        self.edges = [[*places[row].tolist(), length] for row in starts]
        self.lengths = [[b - a for a, b in itertools.pairwise(row)] for row in self.edges]
        self.longest = max(map(max, self.lengths))
        self.positions = places - (places * starts).cummax(1).values  # [B, S], from each start
        # Over the rows laid end to end, as variable-length kernels take them.
        self.offsets = torch.tensor([0, *itertools.chain(*self.lengths)]).cumsum(0).int()
