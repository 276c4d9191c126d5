import torch

from meshmoe.models.config import ModelConfig, MoEConfig, RouterConfig
from meshmoe.models.context import PassContext
from meshmoe.models.decoder import Decoder
from meshmoe.models.layers.parameters import initialise


def small_config(moe=None, router=None, **settings):
    moe = {"num_experts": 6, "top_k": 2, "ffn_hidden_size": 16, **(moe or {})}
    moe = MoEConfig(**moe, router=RouterConfig(**router or {}))
    return ModelConfig(**{"hidden_size": 32, "vocab_size": 50, "moe": moe, **settings})


def small_model(moe=None, router=None, **settings):
    model = Decoder(small_config(moe, router, **settings))
    initialise(model, seed=1, std=0.2)
    return model


def random_tokens(batch=3, length=20):
    return torch.randint(50, (batch, length), generator=torch.Generator().manual_seed(0))


def context_for(x, token_mask=None, **settings):
    token_mask = torch.ones(x.shape[:2], dtype=torch.bool) if token_mask is None else token_mask
    settings = {"samples": torch.arange(len(x)), "training": True, **settings}
    return PassContext(torch.arange(x.shape[1])[None], token_mask, **settings)
