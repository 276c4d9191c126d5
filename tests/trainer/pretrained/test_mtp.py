"""Multi-token prediction: its targets, its loss against transformers' layers, and its export."""

import pytest
import torch
from torch.nn import functional as F
from transformers.modeling_layers import MtpLayer

import meshmoe as api
from meshmoe.models.attention.mixer import Documents
from meshmoe.models.kernels.loss import IGNORED_LABEL
from meshmoe.models.mtp import mtp_targets
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.micro_batch import make_context
from meshmoe.trainer.engine.objective import Objective
from meshmoe.trainer.verify.reference import Reference
from tests.helpers import CPU, column
from tests.trainer.pretrained.helpers import (
    CASES,
    UNCHANGED,
    config_of,
    edit_config,
    exported,
    job_for,
    load,
    randomised,
    save,
    some_tokens,
    store,
    stored,
    trained,
)

NO = IGNORED_LABEL
MTP = "model.mtp.num_layers=1"
QWEN_ENDS = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "post_norm": "mtp.norm",
}
FAMILIES = ["deepseek_v3", "glm4_moe", "qwen3_5_moe_text"]


def test_targets_stop_at_a_documents_end_and_keep_the_label_mask():
    tokens = torch.tensor([[1, 2, 3, 4, 5, 6, 7]])
    labels = torch.tensor([[2, NO, 4, NO, 6, 7, 8]])
    documents = Documents(tokens == 5)
    targets = mtp_targets(tokens, labels, documents, depth=2)
    assert targets.tokens[0].T.tolist() == [[2, 3, 4, 0, 6, 7, 0], [3, 4, 0, 0, 7, 0, 0]]
    assert targets.labels[0].T.tolist() == [[NO, 4, NO, NO, 7, 8, NO], [4, NO, NO, NO, 8, NO, NO]]
    assert mtp_targets(tokens, labels, None, depth=1).labels[0, :, 0].tolist() == [
        *(NO, 4, NO, 6, 7, 8, NO)
    ]


def save_with_mtp(case, depth=1):
    """Save a model with MTP layers as the hub has them. Return it, and them, in transformers."""
    longer = {"num_hidden_layers": 2 + depth}
    if "layer_types" in CASES[case]:
        longer["layer_types"] = CASES[case]["layer_types"] + ["full_attention"] * depth
    donor = load(save(case, "donor", **longer))
    tensors, layers = stored("donor"), []
    for number in range(2, 2 + depth):
        block, prefix = donor.model.layers[number], f"model.layers.{number}."
        layer = randomised(MtpLayer(donor.config, type(block), type(donor.model.norm), number))
        layer.mtp_block = block
        ends = {name: prefix + name for name in QWEN_ENDS} | {
            "post_norm": f"{prefix}shared_head.norm"
        }
        if "qwen" in case:
            ends = QWEN_ENDS
            tensors = {name.replace(prefix, "mtp.layers.0."): one for name, one in tensors.items()}
        else:
            tensors[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        tensors |= {
            f"{theirs}.weight": getattr(layer, end).weight.data for end, theirs in ends.items()
        }
        layers.append(layer)
    store(save(case), tensors)
    edit_config("source", **{count_key(case): depth})
    del donor.model.layers[2:]
    return donor, layers


def count_key(case):
    return "mtp_num_hidden_layers" if "qwen" in case else "num_nextn_predict_layers"


def transformers_losses(model, layers, ids):
    """Return the mean loss of the next tokens of `ids`, and that of all the MTP layers' targets."""
    hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state
    loss, ahead = F.cross_entropy(model.lm_head(hidden).mT, ids[:, 1:]), []
    for depth, layer in enumerate(layers, 1):
        embedded, length = model.model.embed_tokens(ids[:, depth:-1]), ids.shape[1] - 1 - depth
        positions = torch.arange(depth, depth + length)[None]
        is_mrope = "qwen" in model.config.model_type
        rope = model.model.rotary_emb(
            embedded, positions.expand(3, 1, -1) if is_mrope else positions
        )
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        hidden = layer(embedded, hidden[:, :length], rope, mask, positions, None)
        ahead.append(
            F.cross_entropy(model.lm_head(hidden).mT, ids[:, depth + 1 :], reduction="none")
        )
    return loss, torch.cat(ahead, 1).mean()


@pytest.mark.parametrize(("case", "depth"), list(zip(FAMILIES, (2, 1, 1), strict=True)))
def test_the_loss_and_the_gradients_are_those_of_transformers_layers(case, depth):
    model, layers = save_with_mtp(case, depth)
    ids = some_tokens(17)
    loss, mtp_loss = transformers_losses(model, layers, ids)
    (loss + 0.3 * mtp_loss).backward()

    job = job_for("source", f"model.mtp.num_layers={depth} model.mtp.loss_weight=0.3")
    reference = Reference(job.config, CPU)
    mask = torch.ones(2, 16, dtype=torch.bool)
    losses = reference.backward([Batch(ids[:, :-1], ids[:, 1:], mask, torch.arange(2))]).losses
    assert (losses["loss"], losses["mtp_loss"]) == pytest.approx(
        (loss.item(), mtp_loss.item()), abs=1e-5
    )
    expected = {
        "embed.weight": model.model.embed_tokens,
        "head.weight": model.lm_head,
        "layers.0.attention_norm.weight": model.model.layers[0].input_layernorm,
        "mtp.2.input.proj.weight": layers[0].eh_proj,
        f"layers.{1 + depth}.attention.o_proj.weight": layers[-1].mtp_block.self_attn.o_proj,
    }
    for name, module in expected.items():
        error = reference.gradients()[name] - module.weight.grad
        assert error.norm() <= 1e-4 * module.weight.grad.norm(), name


@pytest.mark.parametrize("case", FAMILIES)
@pytest.mark.parametrize("overrides", ["", MTP], ids=["carried", "trained"])
def test_an_export_has_every_mtp_tensor_bit_for_bit(case, overrides):
    save_with_mtp(case)
    rows = trained("run", "model.path=source", UNCHANGED, overrides)
    assert ("mtp_loss" in rows[0]) == bool(overrides)
    torch.testing.assert_close(stored(exported("run")), stored("source"), rtol=0, atol=0)
    assert config_of("out")[count_key(case)] == 1


def test_the_second_of_two_stored_layers_is_carried_while_the_first_trains():
    save_with_mtp("glm4_moe", depth=2)
    trained("run", "model.path=source", MTP)
    before, after = stored("source"), stored(exported("run"))
    assert before.keys() == after.keys() and config_of("out")["num_nextn_predict_layers"] == 2
    for layer, is_trained in ((2, True), (3, False)):
        name = f"model.layers.{layer}.eh_proj.weight"
        assert torch.equal(before[name], after[name]) != is_trained
    assert torch.equal(after["model.layers.2.shared_head.head.weight"], after["lm_head.weight"])


def test_added_tokens_reach_a_carried_layers_copies():
    save_with_mtp("glm4_moe")
    trained("run", "model.path=source model.vocab_size=270", UNCHANGED)
    tensors = stored(exported("run"))
    assert torch.equal(
        tensors["model.layers.2.embed_tokens.weight"], tensors["model.embed_tokens.weight"]
    )


def test_a_new_layer_learns_and_is_exported_only_where_it_has_a_place(capsys):
    for case, has_place in (("qwen3_next", True), ("mixtral", False)):
        save(case, case, attention_bias=False)
        rows = trained(f"{case}-run", f"model.path={case} train.steps=8 optimizer.lr=0.01", MTP)
        first, *_, last = column(rows, "mtp_loss")
        assert (
            last < first - 0.5 and "1 of model.mtp's layers start anew" in capsys.readouterr().out
        )
        out = exported(f"{case}-run", f"{case}-out")
        assert ("mtp.fc.weight" in stored(out)) == has_place
        assert ("are left out" in capsys.readouterr().out) != has_place
        ours = api.load_model(f"{case}-run").logits(some_tokens())
        torch.testing.assert_close(ours, load(out)(some_tokens()).logits, atol=1e-5, rtol=0)


def test_carried_layers_are_not_declared_absent_where_the_source_has_no_count():
    store(
        "source",
        stored(save("qwen3_next", attention_bias=False)) | {"mtp.fc.weight": torch.randn(32, 64)},
    )
    trained("run", "model.path=source", UNCHANGED)
    assert "mtp.fc.weight" in stored(exported("run"))
    assert "num_nextn_predict_layers" not in config_of("out")


def test_init_from_adds_a_layer_that_the_export_keeps_and_drops_it_again():
    save_with_mtp("glm4_moe")
    trained("plain", "model.path=source", UNCHANGED)
    rows = trained("added", "model.path=source checkpoint.init_from=plain", MTP, UNCHANGED)
    assert "mtp_loss" in rows[0]
    name = "model.layers.2.eh_proj.weight"
    ours = api.load_model("added").state_dict()["mtp.2.input.proj.weight"]
    assert torch.equal(stored(exported("added"))[name].float(), ours)
    assert not torch.equal(ours, stored("source")[name])
    dropped = trained("dropped", "model.path=source checkpoint.init_from=added", UNCHANGED)
    assert "mtp_loss" not in dropped[0] and dropped[0]["loss"] == rows[0]["loss"]


def test_the_next_document_changes_no_bit_of_the_loss():
    save("qwen3_5_moe_text")
    config = job_for("source", "model.mtp.num_layers=2 router=balanced").config
    model, objective = Reference(config, CPU).model, Objective(config.model.mtp)
    starts = torch.arange(16)[None] == 6

    def mtp_loss_of_the_first_document(ids):
        labels = ids.roll(-1).where(torch.arange(16) < 5, NO)
        batch = Batch(
            ids, labels, torch.ones_like(starts), torch.zeros(1).long(), Documents(starts)
        )
        weights = objective.loss_weights(objective.count([batch]), 1.0)
        context = make_context(batch, **objective.training_context(batch, weights))
        model(ids, context, labels)
        return context.mtp_loss

    ids = some_tokens(16)[:1]
    other = torch.cat([ids[:, :6], ids[:, 6:].flip(1)], 1)
    assert mtp_loss_of_the_first_document(ids) == mtp_loss_of_the_first_document(other) > 0
