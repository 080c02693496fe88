"""Families that ttrl has no entry for, mixtures of experts, and the model's own forward as the engine's reference."""

import logging
from dataclasses import replace

import plain
import pytest
import tiny
import torch
import transformers

import ttrl
from ttrl.models import adapters
from ttrl.models.decoder import Decoder
from ttrl.models.logprobs import reply_logprobs
from ttrl.models.own_forward import OwnForward
from ttrl.models.paths import STANDARD, LayerPath
from ttrl.rollouts.local import TransformersEngine
from ttrl.rollouts.types import Sampling, Variant
from ttrl.rollouts.wording import BY_NAME, Wording, option_prompt

FAST = [*tiny.FAMILIES, *(family for family, is_fast in tiny.OTHERS.items() if is_fast)]
PATHS = [STANDARD, LayerPath(2, 4, 2), LayerPath(7, 8, 2, 0.5, "every-step")]
NAMES = ("red", "red cross", "reed", "Z", "blue moon")


def sample(model, folder):
    policy = plain.policy(TransformersEngine(model), Wording(max_new_tokens=4))
    pool = [Variant(path, at % 2, Sampling(3.0)) for at, path in enumerate([STANDARD, STANDARD, *PATHS])]
    return [rollout for pool in policy.sample(questions_for(model, folder), [pool] * 3) for rollout in pool]


def questions_for(model, folder):
    without, one, another, two = plain.mixed_questions(model, folder)
    return [without, one, another if "llava" in model.prompter.family.name else two]


@pytest.mark.parametrize("family", FAST)
def test_the_fast_engine_samples_ranks_and_differentiates_as_the_models_own_forward(checkpoint, tmp_path, family):
    fast = plain.load(checkpoint(family))
    assert isinstance(fast.decoder, Decoder)
    adapters.add_adapter(fast, 4, 8, 0.0, 0)
    plain.move_adapter(fast.module)
    slow = replace(fast, decoder=OwnForward(fast.decoder.model, fast.prompter, fast.decoder.encoder))
    ours, theirs = sample(fast, tmp_path), sample(slow, tmp_path)
    assert [r.token_ids for r in ours] == [r.token_ids for r in theirs] and max(r.tokens for r in ours) == 4
    assert [r.logprob for r in ours] == pytest.approx([r.logprob for r in theirs], abs=2e-3)

    questions = [replace(question, choices=NAMES) for question in questions_for(fast, tmp_path)[::2]]
    asked = [option_prompt(fast.prompter, wording, q) for q in questions for wording in (BY_NAME, Wording())]
    wanted = dict.fromkeys(PATHS[:2], [(fast.prompter.prompt(one.chat), one.replies) for one in asked])
    weights = [weight for weight in fast.module.parameters() if weight.requires_grad]
    values = [torch.cat([*map(reply_logprobs(model.decoder, wanted).get, wanted)]) for model in (fast, slow)]
    torch.testing.assert_close(*values, atol=5e-3, rtol=0)
    ours, theirs = (torch.cat([g.flatten() for g in torch.autograd.grad(one.sum(), weights)]) for one in values)
    assert (ours - theirs).norm() < 5e-3 * theirs.norm()


@pytest.mark.parametrize("family", [family for family, is_fast in tiny.OTHERS.items() if not is_fast])
def test_cached_replies_of_the_own_forward_equal_uncached_ones(checkpoint, tmp_path, family):
    model = plain.load(checkpoint(family))
    for rollout in sample(model, tmp_path):
        path, prompt = rollout.request.path, model.prompter.prompt(rollout.request.chat)
        (total,) = reply_logprobs(model.decoder, {path: [(prompt, (rollout.token_ids,))]})[path]
        assert rollout.logprob == pytest.approx(float(total) / rollout.tokens, abs=1e-3)


@pytest.mark.parametrize("family", tiny.OTHERS)
def test_it_trains_by_both_gradients_with_layer_reuse_and_says_on_which_engine(small, checkpoint, caplog, family):
    settings = small | {"model": checkpoint(family), "limit": 3, "adapt": 2, "epochs": 1, "preflight": False}
    settings |= {"guard": False, "rollouts": "arch", "paths": "2:4", "n": 3, "max_pixels": 2048}
    with caplog.at_level(logging.INFO, "ttrl"):
        ttrl.train(**settings, output="exact")
    assert ("through its own forward" in caplog.text) == (not tiny.OTHERS[family])
    assert ("fast engine gives" in caplog.text) == (tiny.OTHERS[family] and "qwen" not in family)
    ttrl.train(**settings, ask="letters", consult="none", reward="certainty", output="sampled")
    assert plain.lora_b("exact").any() and plain.lora_b("sampled").any()
    plain.main("export", "exact", "--output", "merged")


def test_a_family_that_treats_several_pictures_otherwise_takes_its_own_forward_for_such_data(small, checkpoint, caplog):
    rows = [{"question": "Which?", "images": ["data/0.png", "data/1.png"], "choices": ["left", "right"]}]
    ttrl.predict(**small | {"model": checkpoint("llava-onevision"), "data": rows, "max_pixels": 2048})
    assert "its own forward, which is slower: a picture's tokens depend on the rest" in caplog.text


@pytest.mark.parametrize("kind", ["GPT2Config", "GraniteConfig"])
def test_a_text_model_of_another_layout_gives_its_own_logits(checkpoint, tmp_path, kind):
    transformers.AutoTokenizer.from_pretrained(checkpoint("text")).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "num_hidden_layers": 8, "num_attention_heads": 2, "vocab_size": 400, "eos_token_id": 1}
    config = getattr(transformers, kind)(**sizes, intermediate_size=16, logits_scaling=4.0)  # Granite looks like Llama
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model = plain.load(str(tmp_path))
    assert isinstance(model.decoder, OwnForward)
    rollout = sample(model, tmp_path)[0]
    logits = model.module(**plain.stock_inputs(model, rollout.request.chat, rollout.token_ids)).logits
    expected = plain.mean_logprob(logits[0, -rollout.tokens - 1 : -1], rollout.token_ids)
    assert rollout.logprob == pytest.approx(expected, abs=1e-4)
