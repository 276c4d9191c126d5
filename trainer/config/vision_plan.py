"""The `vision_plan` section: the vision encoder's ranks and layout, beside the decoder's."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Le

from meshmoe.models.config import VisionConfig
from meshmoe.models.config.fields import Auto, Count, NonNegativeInt, Ranks, refuse_unused
from meshmoe.trainer.config.layout import (
    Layout,
    Sizes,
    fewest_ranks,
    require_divides,
    resolve_layout,
)
from meshmoe.trainer.errors import UserError

MICRO_BATCH_PATCHES = 8192  # for each rank that splits a micro-batch, unless its size is set


@dataclass(frozen=True)
class VisionPlanConfig:
    """The vision encoder's layout. See [a layout for each part](vision.md#layouts)."""

    kind: Literal["hetero_parallel", "dist_train"] = "hetero_parallel"
    """Set by the preset: on the decoder's ranks, or on ranks of its own."""
    world_size: Ranks | Auto = "auto"
    """dist_train: the encoder's ranks, which `parallel.world_size` includes. auto: the fewest that
    its sizes need."""
    fully_shard_parallel_size: Ranks | Literal["auto", "node"] = "auto"
    """Ranks over which FSDP shards one copy of the encoder. auto: all of them; node: a node's."""
    tensor_parallel_size: Ranks = 1
    """Ranks over which the encoder's heads and FFNs are sharded."""
    ulysses_parallel_size: Ranks = 1
    """Ranks that split a micro-batch's patches. The ranks that are left take different images."""
    micro_batch_size: Count | None = None
    """Images in one pass of the encoder. null: as many as have 8,192 patches for each tensor and
    Ulysses rank."""
    max_saved_patches: NonNegativeInt | Auto = "auto"
    """The encoder keeps the activations of this many of a data rank's patches for its backward
    pass, and recomputes the rest. auto: what fits in a tenth of a rank's memory, or under
    dist_train in half."""
    balance: bool = True
    """Spread each step's images over the encoder's ranks by cost. false: by their sequences."""
    num_workers: Annotated[int, Ge(1), Le(256)] = 4
    """Threads on each rank that decode images ahead of their step."""

    def __post_init__(self) -> None:
        if self.kind != "dist_train":
            refuse_unused(self, "vision_plan", ["world_size"], "without vision_plan=dist_train")

    @property
    def sizes(self) -> Sizes:
        """The requested size of each axis."""
        return Sizes(
            fsdp=self.fully_shard_parallel_size,
            tensor=self.tensor_parallel_size,
            ulysses=self.ulysses_parallel_size,
        )

    @property
    def own_ranks(self) -> int:
        """The ranks that run the encoder and not the decoder."""
        if self.kind != "dist_train":
            return 0
        return fewest_ranks(self.sizes) if self.world_size == "auto" else self.world_size

    def fewest_ranks(self, decoder: int) -> int:
        """Return the smallest world size for both parts, given the decoder's."""
        if self.kind == "dist_train":
            return decoder + self.own_ranks
        return math.lcm(decoder, fewest_ranks(self.sizes))

    def decoder_layout(self, world_size: int, ranks_per_node: int, sizes: Sizes) -> Layout:
        """Lay the decoder out on the ranks that the encoder leaves it."""
        if not (own := self.own_ranks):
            return resolve_layout(world_size, ranks_per_node, sizes)
        setting = f"vision_plan=dist_train takes {own} of the {world_size} ranks"
        if own >= world_size:
            raise UserError(
                f"{setting}, which leaves the decoder none. Use more ranks, a lower "
                "vision_plan.world_size, or vision_plan=hetero_parallel."
            )
        try:
            return resolve_layout(world_size - own, ranks_per_node, sizes, own)
        except UserError as error:
            raise UserError(f"{setting}, and the rest are the decoder's world.\n{error}") from None

    def encoder_layout(self, decoder: Layout) -> Layout:
        """Lay the encoder out, on the decoder's ranks or on those that follow them."""
        ranks = self.own_ranks or decoder.world_size
        try:
            others = decoder.world_size if self.own_ranks else 0
            return resolve_layout(
                ranks, decoder.ranks_per_node or ranks + others, self.sizes, others
            )
        except UserError as error:
            message = str(error).replace("parallel.", "vision_plan.")
            raise UserError(message.replace("the world size", "the encoder's ranks")) from None

    def require_model(self, vision: VisionConfig) -> None:
        """Refuse settings without an encoder, and sizes that do not divide what they shard."""
        if not vision:
            refuse_unused(self, "vision_plan", vars(self), "as the model has no vision encoder")
            return
        tensor, heads = self.tensor_parallel_size, vision.num_attention_heads
        key, what = "vision_plan.tensor_parallel_size", f"model.vision.num_attention_heads={heads}"
        require_divides(key, tensor, what, heads)
        width = vision.ffn_hidden_size
        require_divides(key, tensor, f"model.vision.ffn_hidden_size={width}", width)
        if tensor > 1:
            what += f", over {key}={tensor}"
        ulysses = self.ulysses_parallel_size
        require_divides("vision_plan.ulysses_parallel_size", ulysses, what, heads // tensor)
