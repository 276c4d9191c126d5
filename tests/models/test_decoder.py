import ast
import math

import pytest
import torch
from torch.nn import functional as F

from benchmarks.peer import qwen3_moe
from meshmoe.models.config import RopeConfig, Span
from meshmoe.models.decoder import Decoder
from meshmoe.models.kernels.loss import IGNORED_LABEL, summed_cross_entropy
from meshmoe.models.moe.backends import BACKENDS
from tests.helpers import ROOT, assert_within_bounds
from tests.models.helpers import context_for, random_tokens, small_model

RENAMES = {
    "embed.": "embed_tokens.",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention.": "self_attn.",
    "ffn.": "mlp.",
    "moe.router": "mlp.gate",
    "moe.experts.w_in": "mlp.experts.gate_up_proj",
    "moe.experts.w_out": "mlp.experts.down_proj",
}


def their_name(name):
    for ours, theirs in RENAMES.items():
        name = name.replace(ours, theirs)
    return f"lm_{name}" if name.startswith("head") else f"model.{name}"


@pytest.mark.parametrize("backend", ["fused", "reference"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tie_embeddings": True, "num_query_groups": None},
        {"head_dim": 12, "num_query_groups": 1, "rope": RopeConfig(500.0), "norm_eps": 1e-3},
        {"moe": {"top_k": 1}},
        {"moe": {"first_dense_layers": 1}, "ffn_hidden_size": 40},
    ],
)
def test_matches_transformers_qwen3_moe(settings, backend):
    ours = small_model(**settings)
    theirs = qwen3_moe(ours.config, "eager")
    for layer in ours.config.moe_layers:
        ours.layers[str(layer)].moe.experts.backend = BACKENDS[backend]
    pairs = {
        name: (w, theirs.get_parameter(their_name(name))) for name, w in ours.named_parameters()
    }
    assert len(pairs) == len(list(theirs.parameters()))
    torch.manual_seed(0)
    with torch.no_grad():
        for weight, other in pairs.values():
            if weight.ndim == 1:
                weight.uniform_(0.5, 1.5)
            other.copy_(weight.view(other.shape))
    tokens = random_tokens()
    labels = tokens.roll(1)

    expected = theirs(tokens).logits
    expected_loss = F.cross_entropy(expected.flatten(0, 1), labels.flatten())
    expected_loss.backward()
    loss = ours(tokens, context_for(tokens), labels) / labels.numel()
    loss.backward()

    assert (ours(tokens, context_for(tokens)) - expected).abs().max() < 1e-5
    assert abs(loss - expected_loss) < 1e-5
    assert_within_bounds(
        {name: weight.grad for name, (weight, _) in pairs.items()},
        {name: other.grad.view(weight.shape) for name, (weight, other) in pairs.items()},
    )


def test_ranges_of_layers_chain_to_the_full_model():
    model, tokens = small_model(num_layers=3), random_tokens()
    x = tokens
    for layers, first, last in ((range(0), 1, 0), (range(2), 0, 0), (range(2, 3), 0, 1)):
        part = Decoder(model.config, Span(layers, first, last))
        assert not part.load_state_dict(model.state_dict(), strict=False).missing_keys
        x = part(x, context_for(tokens))
    assert torch.equal(x, model(tokens, context_for(tokens)))


def test_parameter_counts():
    attention = 32 * 32 * 2 + 32 * 16 * 2 + 2 * 8
    dense = 2 * 50 * 32 + 32 + 2 * (attention + 2 * 32 + 6 * 32)
    expert = 2 * 3 * 16 * 32
    assert small_model().count_parameters() == (dense + 6 * expert, dense + 2 * expert)


def test_chunked_loss_equals_its_reference():
    torch.manual_seed(0)
    x, weight = (torch.randn(n, 8, dtype=torch.float64, requires_grad=True) for n in (1300, 40))
    labels = torch.randint(40, (1300,))
    labels[400:1100] = IGNORED_LABEL  # one chunk has no label at all
    losses = (
        summed_cross_entropy(x, weight, labels),
        F.cross_entropy(x @ weight.T, labels, reduction="sum"),
    )
    ours, plain = ((loss, *torch.autograd.grad(loss * 0.3, (x, weight))) for loss in losses)
    torch.testing.assert_close(ours, plain)


def test_the_loss_scale_saves_small_fp16_gradients():
    x, labels = torch.ones(4, 1, dtype=torch.float16), torch.zeros(4, dtype=torch.long)
    weight = torch.tensor([[0.0], [-18.0]], dtype=torch.float16, requires_grad=True)
    (summed_cross_entropy(x, weight, labels) * 2**14).backward()
    assert weight.grad[1].item() == pytest.approx(4 * math.exp(-18) * 2**14, rel=0.01)


def test_models_never_touch_torch_distributed():
    """import-linter sees only the top of another project's package."""
    for file in (ROOT / "models").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom | ast.Attribute):
                assert "distributed" not in ast.unparse(node), file


def test_the_parallel_code_knows_no_module_by_its_class():
    files = list((ROOT / "trainer/parallel").rglob("*.py"))
    calls = [
        node
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass")
    ]
    classes = {name for call in calls for name in ast.unparse(call.args[1]).split(" | ")}
    assert files and classes <= {"Tensor", "DTensor", "nn.Parameter"}
