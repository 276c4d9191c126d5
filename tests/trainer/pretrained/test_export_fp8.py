"""Exports in block-scaled FP8, as transformers and meshmoe read them."""

import pytest
import torch

from meshmoe.models.kernels.fp8.cast import E4M3
from tests.trainer.pretrained.helpers import (
    CASES,
    UNCHANGED,
    assert_same_logits,
    config_of,
    exported,
    load,
    meshmoe,
    save,
    stored,
    trained,
)

pytestmark = pytest.mark.slow


def test_the_form_is_that_of_qwens_checkpoints(capsys):
    sizes = "model.hidden_size=256 model.moe.num_experts=2 model.moe.ffn_hidden_size=160"
    trained("run", sizes, "model.fc_type=fp8 model.fp8.recipe=blockwise train.steps=1")
    tensors, plain = stored(exported("run", "out", "--dtype fp8")), stored(exported("run", "plain"))
    scheme = config_of("out")["quantization_config"]
    assert scheme.pop("modules_to_not_convert") == [
        "lm_head",
        "model.embed_tokens",
        *(f"model.layers.{layer}.mlp.gate" for layer in (0, 1)),
    ]
    assert scheme == {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    for name, exact in plain.items():
        if "_proj" not in name:
            assert torch.equal(tensors[name], exact.bfloat16())
            continue
        codes, scales = tensors[name], tensors[f"{name}_scale_inv"]
        assert (codes.dtype, scales.dtype) == (E4M3, torch.float32)
        assert scales.shape == tuple(-(-size // 128) for size in codes.shape)
        by_element = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        values = codes.float() * by_element[: len(codes), : codes.shape[1]]
        torch.testing.assert_close(values, exact, rtol=2**-4 + 2**-8, atol=1e-6)
    assert_same_logits("out", "out")
    assert meshmoe("checkpoint export run adapter --adapter --dtype fp8") == 1
    assert "--dtype fp8" in capsys.readouterr().err


@pytest.mark.parametrize("case", [case for case in CASES if " " not in case])
def test_transformers_reads_a_family_as_we_do(case, capsys):
    trained("run", f"model=pretrained model.path={save(case)}", UNCHANGED)
    if case in ("gpt_oss", "gemma4_text", "granitemoe"):
        assert meshmoe("checkpoint export run out --dtype fp8 --transformers-only") == 1
        assert "this family stacks them" in capsys.readouterr().err
        return
    exported("run", "out", "--dtype fp8 --transformers-only")
    assert_same_logits("out", "out")
    original = load("source").state_dict()
    for name, tensor in load("out").state_dict().items():
        torch.testing.assert_close(tensor, original[name], rtol=2**-4 + 2**-8, atol=1e-5)
