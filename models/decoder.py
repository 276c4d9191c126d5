"""The one decoder. Modules are registered in the order in which they run; prefetch relies on it."""

from torch import Tensor, nn

from models.attention import Attention
from models.basic import Embedding, Head, RMSNorm
from models.config import ModelConfig
from models.context import PassContext
from models.moe.layer import MoE
from models.parameters import parameter_specs


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(config.norm_eps, hidden=config.hidden_size)
        self.attention = Attention(config)
        self.ffn_norm = RMSNorm(config.norm_eps, hidden=config.hidden_size)
        self.moe = MoE(config, layer)

    def forward(self, x: Tensor, context: PassContext) -> Tensor:
        x = x + self.attention(self.attention_norm(x), context)
        return x + self.moe(self.ffn_norm(x), context)


class Decoder(nn.Module):
    """Parameters are left unfilled: see `models.parameters`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if config.vocab_size is None:
            raise ValueError("vocab_size must be resolved before a model is built")
        self.config = config
        self.embed = Embedding(config.vocab_size, config.hidden_size)
        # Keyed by number, so a layer keeps its name where only some of them are held.
        self.layers = nn.ModuleDict({str(n): Block(config, n) for n in range(config.num_layers)})
        self.norm = RMSNorm(config.norm_eps, hidden=config.hidden_size)
        self.head = Head(config.vocab_size, config.hidden_size, tied=config.tie_embeddings)

    def forward(
        self,
        x: Tensor,
        context: PassContext,
        labels: Tensor | None = None,
        layers: range | None = None,
    ) -> Tensor:
        """Run a range of the layers; all of them by default.

        A range from the first layer takes tokens [B, S], and one to the last returns what the head
        does. Anywhere else, both ends are activations [B, S, H].
        """
        layers = range(self.config.num_layers) if layers is None else layers
        if layers.start == 0:
            x = self.embed(x).to(context.dtype)
        for layer in layers:
            x = self.layers[str(layer)](x, context)
        if layers.stop < self.config.num_layers:
            return x
        embedding = self.embed.weight if self.config.tie_embeddings else None
        return self.head(self.norm(x), labels, embedding)

    def count_parameters(self) -> tuple[int, int]:
        """All of them, and those that one token uses (the embedding counts whole)."""
        specs, moe = parameter_specs(self), self.config.moe
        sizes = {name: weight.numel() for name, weight in self.named_parameters()}
        routed = sum(size for name, size in sizes.items() if "expert" in specs[name].axes)
        total = sum(sizes.values())
        return total, total - routed + routed * moe.top_k // moe.num_experts
