"""Where vLLM reads a family's config otherwise than transformers does, going by vLLM 0.36's source.

vLLM has model code of its own for four families. It runs the others through transformers, and
replaces their experts with its own.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from meshmoe.models.config import ModelConfig, RopeScaling
from meshmoe.models.families import families as known
from meshmoe.models.families.families import Family

_OWN_CODE = known.QWEN3, known.QWEN3_MOE, known.MIXTRAL, known.DEEPSEEK_V3
_LATENT_EPS = 1e-6  # of MLA's inner norms, here and in transformers. vLLM takes rms_norm_eps.


def miscomputed(model: ModelConfig, family: Family) -> Iterator[str]:
    """Yield each setting that vLLM would load as this family, and then compute wrongly."""
    if model.moe_layers and model.moe.activation != "silu":
        yield f"model.moe.activation={model.moe.activation} (vLLM's experts use silu)"
    if family in _OWN_CODE and model.attention_bias == "all":
        dropped = "every bias" if family is known.DEEPSEEK_V3 else "the output projection's bias"
        yield f"model.attention_bias=all (vLLM drops {dropped})"
    if family is known.QWEN3 and len({model.window(n) for n in range(model.num_layers)}) > 1:
        yield f"model.sliding_layers={model.sliding_layers} (vLLM gives no layer a window)"
    if family is known.DEEPSEEK_V3:
        if model.norm_eps != _LATENT_EPS:
            yield f"model.norm_eps={model.norm_eps:g} (vLLM uses it in MLA's inner norms too)"
        yield from _deepseek_scaling(model.rope.scaling)


def _deepseek_scaling(scaling: RopeScaling) -> Iterator[str]:
    key = "model.rope.scaling"
    if scaling.kind in ("linear", "llama3"):
        yield f"{key}.kind={scaling.kind} (vLLM takes any scaling for yarn)"
    if scaling.kind != "yarn":
        return
    if not scaling.truncate:
        yield f"{key}.truncate=false (vLLM truncates)"
    all_dim = scaling.gain(scaling.mscale_all_dim)
    same_amplitude = math.isclose(scaling.gain(scaling.mscale or 1) / all_dim, scaling.amplitude)
    # vLLM does not read attention_factor, except that at 1 it leaves the softmax scale alone.
    if scaling.attention_factor:
        if not same_amplitude or (scaling.attention_factor == 1 and all_dim != 1):
            yield f"{key}.attention_factor={scaling.attention_factor:g} (vLLM goes by mscale)"
    elif not same_amplitude:
        lone = "mscale" if scaling.mscale else "mscale_all_dim"
        yield f"{key}.{lone}={getattr(scaling, lone):g} (vLLM applies it without its partner)"


def converted(model: ModelConfig, family: Family) -> ModelConfig:
    """Return the settings to export, with which vLLM and transformers both compute `model`.

    vLLM's DeepSeek always interleaves RoPE, and never ties the head. The caller converts the
    weights to match.
    """
    if family is not known.DEEPSEEK_V3:
        return model
    latent = replace(model.latent, interleaved=True)
    return replace(model, latent=latent, tie_embeddings=False)


def longest_context(model: ModelConfig, family: Family) -> int | None:
    """Return the length of vLLM's YaRN table, past whose end it would read without a check."""
    if family in _OWN_CODE and model.rope.scaling.kind == "yarn":
        return math.ceil((model.unstretched_length or 0) * model.rope.scaling.factor)
    return None


def refuses(model: ModelConfig, family: Family) -> str | None:
    """Return a setting at which vLLM stops with an error of its own."""
    if family in _OWN_CODE and model.moe.activation != "silu":
        return f"model.moe.activation={model.moe.activation}"
    return None
