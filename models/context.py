"""What one forward pass needs besides its tokens, and what it reports back."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from meshmoe.models.attention.documents import Documents


class RouterReport(NamedTuple):
    """One layer's routing of one micro-batch. Sums run over real tokens; nothing has a gradient."""

    choices: Tensor  # [B, S, K]
    counts: Tensor  # [E], int64, before any dropping
    balance_loss: Tensor
    z_loss: Tensor
    entropy: Tensor
    dropped: Tensor  # (token, expert) pairs
    metrics: dict[str, Tensor]  # a user's router's own
    replay_gap: Tensor | None  # how far a forced choice scored below the router's own


class PassContext:
    """Handed down through every module of one micro-batch.

    This is a plain class on purpose: FSDP casts the tensors that it finds in tuples and
    dataclasses, and those in here must keep their precision.
    """

    def __init__(
        self,
        positions: Tensor,
        real: Tensor,
        samples: Tensor,
        *,
        length: int | None = None,
        documents: Documents | None = None,
        training: bool = False,
        seed: int = 0,
        dtype: torch.dtype = torch.float32,
        router_loss_scale: Tensor | float = 0.0,
        forced_choices: Mapping[int, Tensor] | None = None,
    ) -> None:
        self.positions = positions  # [B or 1, S]
        self.length = length or real.shape[1]  # of a whole sequence, of which S may be a part
        self.documents = documents
        self.real = real  # [B, S], false on padding
        self.samples = samples  # [B], each sequence's number in the run
        self.training = training  # jitter, dropping and pooled counts are for training only
        self.seed = seed
        self.dtype = dtype
        # The loss scale over the step's count of real tokens: what one token's router loss weighs.
        self.router_loss_scale = router_loss_scale
        self.forced_choices = forced_choices or {}  # layer -> [B, S, K]
        self.rotation: tuple[Tensor, Tensor] | None = None  # the decoder makes it, once
        # Keyed by layer, so a recomputed forward replaces its report and never counts twice.
        self.reports: dict[int, RouterReport] = {}

    def rotary_positions(self) -> Tensor:
        """[B or 1, S]. They start again with each document."""
        if self.documents is None:
            return self.positions
        return self.documents.positions.index_select(1, self.positions[0])

    def part(self, own: slice) -> "PassContext":
        """For a router that sees only these of the S tokens. It reports to the same place."""
        part = copy.copy(self)
        part.positions, part.real = self.positions[:, own], self.real[:, own]
        part.forced_choices = {layer: ids[:, own] for layer, ids in self.forced_choices.items()}
        return part
