"""Each hand-written kernel against torch's own."""

import plain
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from ttrl.models import adapters, attention, lora, packed
from ttrl.models.shared import additive
from ttrl.training import token_scores


def distance(ours, exact):
    return float((ours.detach().float() - exact.detach().float()).norm() / exact.detach().float().norm())


def attention_inputs(groups, spread=1.0):
    torch.manual_seed(0)
    shapes = (3, 6, 90, 16), (3, groups, 90, 16), (3, groups, 90, 16)
    return [(torch.randn(shape) * spread).bfloat16().requires_grad_() for shape in shapes]


@pytest.mark.parametrize("groups", [6, 2])
@pytest.mark.parametrize("mask", ["none", "causal", "shared", "by row", "by head"])
@pytest.mark.parametrize("at_once", [1, 1 << 20])
def test_attention_by_products_equals_the_fused_kernel(monkeypatch, groups, mask, at_once):
    monkeypatch.setattr(attention, "fused", None)  # so that it cannot fall back
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", at_once)
    inputs = attention_inputs(groups)
    visible = (torch.rand(3, 6, 90, 90) < 0.3) | torch.eye(90, dtype=torch.bool)
    masks = {"shared": visible[0, 0], "by row": additive(visible[:, :1], torch.bfloat16), "by head": visible}
    options = {"is_causal": mask == "causal", "enable_gqa": True, "scale": 0.3 if groups == 2 else None}
    ours = attention.by_products(*inputs, masks.get(mask), **options)
    exact_mask = visible[:, :1] if mask == "by row" else masks.get(mask)
    exact = scaled_dot_product_attention(*(part.float() for part in inputs), exact_mask, **options)
    outer = torch.randn_like(exact)
    gradients = (torch.autograd.grad((result * outer).sum(), inputs) for result in (ours, exact))
    assert distance(ours, exact) < 0.015
    assert max(map(distance, *gradients)) < 0.02


def test_scores_that_bf16_would_round_take_the_fused_kernel():
    inputs = attention_inputs(6, spread=8)
    assert torch.equal(attention.by_products(*inputs), scaled_dot_product_attention(*inputs))


def test_a_callers_attention_is_torchs_own_again_after_a_failure(monkeypatch):
    monkeypatch.setattr(attention, "PRODUCTS_ARE_FASTER", True)
    with pytest.raises(ZeroDivisionError), attention.steady_attention():
        assert torch.nn.functional.scaled_dot_product_attention is attention.by_products
        raise ZeroDivisionError
    assert torch.nn.functional.scaled_dot_product_attention is scaled_dot_product_attention


@pytest.mark.parametrize("rows", [3, 256])
def test_token_scores_and_their_gradient_equal_autograds(checkpoint, monkeypatch, rows):
    monkeypatch.setattr(token_scores, "_LOGIT_ROWS", rows)
    monkeypatch.setattr(token_scores, "_CPU_LOGITS", 1)
    decoder = plain.load(checkpoint()).decoder
    torch.manual_seed(0)
    head = decoder.model.get_output_embeddings().weight.normal_().requires_grad_()
    hidden = torch.randn(11, decoder.config.hidden_size, requires_grad=True)
    targets, outer = torch.randint(90, (11,)), torch.randn(11, 2)
    model = torch.distributions.Categorical(logits=decoder.logits(hidden) / 3)
    both = (
        token_scores.token_scores(decoder, hidden, targets, 3.0),
        torch.stack([model.log_prob(targets), model.entropy()], 1),
    )
    ours, expected = ((scores, torch.autograd.grad((scores * outer).sum(), [hidden, head])) for scores in both)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def with_moved_adapter(folder, dtype="float32", dropout=0.0):
    model = plain.load(folder, dtype=dtype)
    adapters.add_adapter(model, 4, 8, dropout, 0)
    plain.move_adapter(model.module)
    return model


def test_dropout_is_pefts_with_a_mask_that_follows_torchs_seed(checkpoint, monkeypatch):
    masks = [torch.manual_seed(seed) and lora._kept(torch.Size([7, 14_287]), 0.2) for seed in (1, 1, 2)]
    assert torch.equal(masks[0], masks[1])
    assert float(masks[0].float().mean()) == pytest.approx(0.8, abs=0.005)
    assert float((masks[0] & masks[2]).float().mean()) == pytest.approx(0.64, abs=0.005)

    layer = with_moved_adapter(checkpoint(), dropout=0.2).decoder.layers[0].mlp.up_proj.train()
    inputs = torch.randn(2, 5, layer.in_features)
    kept = lora._kept(inputs.shape, 0.2)
    monkeypatch.setattr(lora, "_kept", lambda shape, chance: kept)
    ours = layer(inputs)
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda values, chance, *_: values * kept / (1 - chance))
    torch.testing.assert_close(ours, type(layer).forward(layer, inputs))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("most_bytes", [0, 1 << 30])
@pytest.mark.parametrize("state", ["on", "off", "merged", "on some"])
@torch.no_grad()
def test_joined_projections_equal_pefts(checkpoint, monkeypatch, dtype, most_bytes, state):
    monkeypatch.setattr(packed, "_MOST_BYTES", most_bytes)
    decoder = with_moved_adapter(checkpoint("qwen2.5-vl"), dtype).decoder
    layers = [getattr(decoder.layers[0].self_attn, f"{name}_proj") for name in "qkv"]
    for layer in layers:
        del layer.forward  # PEFT's own
        layer.base_layer.bias.normal_(0, 0.1)
        layer.enable_adapters(state != "off")
        if state == "merged":
            layer.merge()
    if state == "on some":
        layers[1] = layers[1].base_layer
    inputs = torch.randn(5, layers[0].in_features).to(decoder.dtype)
    expected = torch.cat([layer(inputs) for layer in layers], 1)
    assert distance(decoder.packed(*layers)(inputs), expected) < (1e-5 if dtype == "float32" else 0.01)
