"""What one forward pass needs besides its tokens, and what it reports back."""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from meshmoe.models.attention.mixer import Documents, KVCache

if TYPE_CHECKING:
    from meshmoe.models.attention.rope import RopeTables
    from meshmoe.models.layers.head import LossFunction
    from meshmoe.models.mtp import MtpTargets
    from meshmoe.models.vision.images import Image, ImageFeatures


class RouterReport(NamedTuple):
    """One layer's routing of one micro-batch. Sums leave out padding, and have no gradient."""

    choices: Tensor  # [B, S, K]. SparseMixer appends its masks.
    counts: Tensor  # [E], int64: tokens per expert, before any dropping
    balance_loss: Tensor
    z_loss: Tensor
    entropy: Tensor
    dropped: Tensor  # (token, expert) pairs over capacity
    metrics: dict[str, Tensor]  # those of a custom router
    replay_gap: Tensor | None  # how far a forced choice scored below the router's own


class PassContext:
    """The inputs of one micro-batch that every layer is handed beside the hidden states.

    It is not a dataclass on purpose: FSDP casts the tensors that it finds in tuples and
    dataclasses, and these must keep their precision.
    """

    def __init__(
        self,
        positions: Tensor,
        token_mask: Tensor,
        samples: Tensor,
        *,
        seq_length: int | None = None,
        documents: Documents | None = None,
        kv_cache: KVCache | None = None,
        training: bool = False,
        seed: int = 0,
        dtype: torch.dtype = torch.float32,
        aux_loss_scale: Tensor | float = 0.0,
        forced_choices: Mapping[int, Tensor] | None = None,
        mtp_targets: "MtpTargets | None" = None,
        mtp_loss_scale: Tensor | float = 0.0,
        loss: "LossFunction | None" = None,
        mrope_positions: Tensor | None = None,
        images: "Sequence[Image]" = (),
        image_features: "ImageFeatures | None" = None,
    ) -> None:
        self.positions = positions  # [B or 1, S]: where the local tokens lie in the full sequence
        self.token_mask = token_mask  # [B, S], false on padding
        self.samples = samples  # [B], each sequence's number in the run
        self.seq_length = seq_length or token_mask.shape[1]  # of the full sequence; S may be less
        self.documents = documents
        self.kv_cache = kv_cache
        self.training = training  # jitter, dropping and pooled counts are for training only
        self.seed = seed
        self.dtype = dtype
        # The weight of one token's auxiliary loss: the loss scale over the step's global tokens.
        self.aux_loss_scale = aux_loss_scale
        self.forced_choices = forced_choices or {}  # layer -> expert ids [B, S, K], for `verify`
        self.mtp_targets = mtp_targets  # without them, the MTP layers do not run
        self.mtp_loss_scale = mtp_loss_scale  # the weight of one MTP label's loss
        self.mtp_loss: Tensor | None = None  # the last stage reports its sum here
        self.loss = loss  # what the head computes from its labels. None: the cross-entropy.
        self.mrope_positions = mrope_positions  # [B, S, 3], of the local tokens. None: no images.
        self.images = images  # for an unsharded model, which encodes them itself
        self.image_features = image_features
        self.metrics: dict[str, Tensor] = {}  # the sums that such a function reports
        # The decoder sets these, once: the tables of the first and last of `ModelConfig.rotaries`.
        self.rope: RopeTables | None = None
        self.full_attention_rope: RopeTables | None = None
        # Keyed by layer, so a recomputed forward pass replaces its report and never counts twice.
        self.reports: dict[int, RouterReport] = {}

    def rope_positions(self) -> Tensor:
        """Return the positions [B or 1, S] that RoPE encodes. They restart in each document.

        Among images, they are mRoPE's [B, S, 3].
        """
        if self.mrope_positions is not None:
            return self.mrope_positions
        if self.documents is None:
            return self.positions
        return self.documents.positions.index_select(1, self.positions[0])

    def rope_tables(self, rotary: int) -> "RopeTables":
        """Return the cos and sin tables of this index into `ModelConfig.rotaries`."""
        tables = self.full_attention_rope if rotary else self.rope
        assert tables is not None, "the decoder has not set context.rope"
        return tables

    def for_tokens(self, tokens: slice) -> "PassContext":
        """Return the context for a router that sees only these tokens. Reports are shared."""
        sliced = copy.copy(self)
        sliced.positions, sliced.token_mask = self.positions[:, tokens], self.token_mask[:, tokens]
        sliced.forced_choices = {n: ids[:, tokens] for n, ids in self.forced_choices.items()}
        return sliced
