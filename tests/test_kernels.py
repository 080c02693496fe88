"""Each hand-written kernel against torch's own."""

from types import SimpleNamespace

import plain
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from ttrl.models import adapters, kernels, logprobs
from ttrl.models.kv_cache import additive
from ttrl.models.paths import STANDARD
from ttrl.models.prompts import Chat
from ttrl.rollouts.local import TransformersEngine
from ttrl.rollouts.types import Request, Sampling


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
    monkeypatch.setattr(kernels, "_SCORES_AT_ONCE", at_once)
    inputs = attention_inputs(groups)
    visible = (torch.rand(3, 6, 90, 90) < 0.3) | torch.eye(90, dtype=torch.bool)
    masks = {"shared": visible[0, 0], "by row": additive(visible[:, :1], torch.bfloat16), "by head": visible}
    options = {"is_causal": mask == "causal", "enable_gqa": True, "scale": 0.3 if groups == 2 else None}
    ours = kernels.by_products(*inputs, masks.get(mask), options["is_causal"], options["scale"])
    exact_mask = visible[:, :1] if mask == "by row" else masks.get(mask)
    exact = scaled_dot_product_attention(*(part.float() for part in inputs), exact_mask, **options)
    outer = torch.randn_like(exact)
    gradients = (torch.autograd.grad((result * outer).sum(), inputs) for result in (ours, exact))
    assert distance(ours, exact) < 0.015
    assert max(map(distance, *gradients)) < 0.02


def test_scores_that_bf16_would_round_take_the_fused_kernel():
    inputs = attention_inputs(6, spread=8)
    assert kernels.by_products(*inputs, None, False, None) is None


def test_a_model_takes_those_products_through_its_own_setting_and_gives_the_same_logits(checkpoint, monkeypatch):
    used, by_products = [], kernels.by_products
    monkeypatch.setattr(kernels, "PRODUCTS_ARE_FASTER", True)
    monkeypatch.setattr(kernels, "by_products", lambda *given: used.append(by_products(*given)) or used[-1])
    module, ids = plain.load(checkpoint(), dtype="bfloat16").module, torch.arange(70, 270)[None]
    ours = module(ids).logits
    module.set_attn_implementation("sdpa")
    assert used[-1] is not None and distance(ours, module(ids).logits) < 0.03
    assert torch.nn.functional.scaled_dot_product_attention is scaled_dot_product_attention


@pytest.mark.parametrize("rows", [3, 256])
def test_logprobs_entropies_and_their_gradient_equal_autograds(checkpoint, monkeypatch, rows):
    monkeypatch.setattr(logprobs, "_LOGIT_ROWS", rows)
    monkeypatch.setattr(logprobs, "_CPU_LOGITS", 1)
    model = with_moved_adapter(checkpoint("text"))
    prompt, replies = model.prompter.prompt(Chat(("Hello",))), [(70, 71, 72, 73), (70, 71, 74), (75,), (70, 71, 74)]
    weights = [weight for weight in model.module.parameters() if weight.requires_grad]

    def stock(reply):
        logits = model.module(torch.tensor([prompt.ids + reply])).logits[0, len(prompt.ids) - 1 : -1]
        policy = torch.distributions.Categorical(logits=logits / 3)
        return torch.stack([policy.log_prob(torch.tensor(reply)), policy.entropy()], 1)

    both = (
        logprobs.token_logprobs(model.decoder, [(prompt, reply) for reply in replies], 3.0),
        list(map(stock, replies)),
    )
    outer = torch.randn(11, 2)
    ours, expected = ((all_, torch.autograd.grad((all_ * outer).sum(), weights)) for all_ in map(torch.cat, both))
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=1e-3)


def test_without_torchs_private_products_replies_stay_the_same(checkpoint, monkeypatch):
    request = Request("q", Chat(("Hello",)), 20, Sampling(3.0))
    (expected,) = TransformersEngine(plain.load(checkpoint("text"))).generate([request])
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    (reply,) = TransformersEngine(plain.load(checkpoint("text"))).generate([request])
    assert reply.token_ids == expected.token_ids and len(reply.token_ids) > 10


def test_training_never_takes_the_recurrent_kernel_that_has_no_backward(checkpoint, monkeypatch):
    model = with_moved_adapter(checkpoint("qwen3.5"))
    replies = [(70, 71, 72, 73), (70, 74, 75), (70, 74, 76, 77), (78, 79), (80,)]
    wanted = {STANDARD: [(model.prompter.prompt(Chat((text,))), tuple(replies)) for text in ("Hello", "Hell", "Hi")]}
    with torch.no_grad():
        expected = logprobs.reply_logprobs(model.decoder, wanted)
    monkeypatch.setattr("transformers.models.qwen3_5.modeling_qwen3_5.torch_recurrent_gated_delta_rule", None)
    torch.testing.assert_close(logprobs.reply_logprobs(model.decoder, wanted), expected, atol=1e-3, rtol=1e-4)


def with_moved_adapter(folder, dtype="float32", dropout=0.0):
    model = plain.load(folder, dtype=dtype)
    adapters.add_adapter(model, 4, 8, dropout, 0)
    plain.move_adapter(model.module)
    return model


def test_dropout_is_pefts_with_a_mask_that_follows_torchs_seed(checkpoint, monkeypatch):
    masks = [torch.manual_seed(seed) and kernels._kept(torch.Size([7, 14_287]), 0.2) for seed in (1, 1, 2)]
    assert torch.equal(masks[0], masks[1])
    assert float(masks[0].float().mean()) == pytest.approx(0.8, abs=0.005)
    assert float((masks[0] & masks[2]).float().mean()) == pytest.approx(0.64, abs=0.005)

    layer = with_moved_adapter(checkpoint(), dropout=0.2).decoder.layers[0].mlp.up_proj.train()
    inputs = torch.randn(2, 5, layer.in_features)
    kept = kernels._kept(inputs.shape, 0.2)
    monkeypatch.setattr(kernels, "_kept", lambda shape, chance: kept)
    ours = layer(inputs)
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda values, chance, *_: values * kept / (1 - chance))
    torch.testing.assert_close(ours, type(layer).forward(layer, inputs))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("most_bytes", [0, 1 << 30])
@pytest.mark.parametrize("state", ["on", "off", "merged", "on some"])
@torch.no_grad()
def test_joined_projections_equal_pefts(checkpoint, monkeypatch, dtype, most_bytes, state):
    monkeypatch.setattr(kernels, "_MOST_BYTES", most_bytes)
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
    assert distance(decoder.fused(*layers)(inputs), expected) < (1e-5 if dtype == "float32" else 0.01)
