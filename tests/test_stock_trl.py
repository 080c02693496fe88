"""Our scoring inside TRL's loss, against an unmodified GRPOTrainer on the same rollouts."""

from functools import partial

import datasets
import peft
import plain
import pytest
import tiny
import torch
from trl import GRPOConfig, GRPOTrainer

from ttrl.models import logprobs
from ttrl.models.adapters import add_adapter
from ttrl.models.paths import STANDARD, LayerPath
from ttrl.rollouts.local import TransformersEngine
from ttrl.rollouts.types import Pool, Sampling
from ttrl.rollouts.wording import Wording
from ttrl.training import recipe
from ttrl.training.loop import Visit
from ttrl.training.trainers import SampledTrainer

GROUP = 4


def with_new_adapter(folder):
    model = plain.load(folder, max_pixels=1024)
    add_adapter(model, rank=4, alpha=8, dropout=0.0, seed=0)
    return model


def loss_and_gradients(trainer, batch):
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    loss = trainer.compute_loss(trainer.model, batch)
    loss.backward()
    return loss.detach(), {name: p.grad for name, p in trainer.model.named_parameters() if p.requires_grad}


def policy_logprobs(trainer, batch):
    ids, mask = (torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], 1) for part in ("ids", "mask"))
    with torch.no_grad():
        values = trainer._get_per_token_logps_and_entropies(
            trainer.model, ids, mask, batch["completion_ids"].shape[1], images=batch.get("images")
        )[0]
    return values * batch["completion_mask"]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logprobs_loss_and_gradients_equal_stock_trl(checkpoint, tmp_path, family, checkpointing):
    model = with_new_adapter(checkpoint(family))
    questions = plain.mixed_questions(model, tmp_path)[1:]  # the first two differ in their image alone
    sampler = plain.policy(TransformersEngine(model), Wording(max_new_tokens=4))
    pool = Pool(GROUP, [STANDARD, LayerPath(2, 4, 2)], Sampling(2.0), rotate=True)
    batch_size = {"per_device_train_batch_size": GROUP * len(questions), "use_cpu": True}
    grpo = batch_size | {"activation_checkpointing": checkpointing}
    loop, visits = (
        plain.loop_of(sampler, pool, lambda *_: [1.0, 0.0, 0.0, 0.5], grpo=grpo),
        [Visit(q, 0) for q in questions],
    )
    ours = SampledTrainer(model, recipe.build_arguments(loop.recipe, tmp_path), loop, visits)
    plain.move_adapter(ours.model.train())
    batch = ours._generate_and_score_completions([row for row in ours.train_dataset for _ in range(GROUP)])

    rollouts = [rollout for group in loop.groups(visits) for rollout in group.rollouts]
    reference = plain.load(checkpoint(family), max_pixels=1024)
    processor = reference.prompter.processor
    for name, value in reference.prompter.image_settings.items():
        setattr(processor.image_processor, name, value)
    settings = recipe.RECIPE | batch_size | {"num_generations": GROUP, "temperature": 0.6, "report_to": "none"}
    chats = [rollout.request.chat for rollout in rollouts]
    stock = GRPOTrainer(
        peft.get_peft_model(reference.module, model.module.peft_config["default"]),
        reward_funcs=lambda **_: [rollout.reward for rollout in rollouts],
        args=GRPOConfig(str(tmp_path / "stock"), activation_checkpointing=checkpointing, **settings),
        train_dataset=datasets.Dataset.from_dict({"prompt": ["unused"]}),
        processing_class=processor,
        rollout_func=lambda *_: {
            "prompt_ids": [plain.stock_inputs(reference, chat)["input_ids"][0].tolist() for chat in chats],
            "completion_ids": [list(rollout.token_ids) for rollout in rollouts],
            "logprobs": None,
        },
    )
    if checkpointing:
        stock.model.activation_checkpointing_enable()
    plain.move_adapter(stock.model.train())
    rows = [
        {"prompt": [{"role": "user", "content": chat.turns[0]}]}
        | ({"images": [image.load(1024) for image in chat.images]} if chat.images else {})
        for chat in chats
    ]
    expected = stock._generate_and_score_completions(rows)

    close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-3)
    close(policy_logprobs(ours, batch), policy_logprobs(stock, expected))
    close(*(b["ref_per_token_logps"] * b["completion_mask"] for b in (batch, expected)))
    close(batch["advantages"], expected["advantages"])
    (loss, gradients), (stock_loss, stock_gradients) = (
        loss_and_gradients(ours, batch),
        loss_and_gradients(stock, expected),
    )
    close(loss, stock_loss, atol=1e-6)
    close(gradients, stock_gradients, atol=1e-5)
    assert loss > 1e-5 and all(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("family", ["smolvlm", "qwen3.5"])
def test_small_packs_and_chunked_logits_change_no_score(checkpoint, tmp_path, monkeypatch, family):
    model = with_new_adapter(checkpoint(family))
    plain.move_adapter(model.module)
    prompts = [model.prompter.prompt(Wording().chat(q), q.id) for q in plain.mixed_questions(model, tmp_path)]
    completions = [(prompt, ids) for prompt in prompts for ids in ((70, 71, 72), (70, 73), (), (70, 73))]

    def scores_and_gradient():
        scores = torch.cat(logprobs.token_logprobs(model.decoder, completions, 0.6))
        return scores, torch.autograd.grad(scores.sum(), [p for p in model.module.parameters() if p.requires_grad])

    expected = scores_and_gradient()
    monkeypatch.setattr(logprobs, "_LOGIT_ROWS", 2)
    monkeypatch.setattr(logprobs, "_batches", lambda items: (([item], 1) for item in items))
    torch.testing.assert_close(scores_and_gradient(), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_long_replies_score_apart_as_they_do_in_one_tree(checkpoint, tmp_path, monkeypatch, family):
    model = with_new_adapter(checkpoint(family))
    plain.move_adapter(model.module)
    prompts = [model.prompter.prompt(Wording().chat(q), q.id) for q in plain.mixed_questions(model, tmp_path)]
    replies = [tuple(70 + at * length % 9 for at in range(length)) for length in (1, 2, 11, 13, 70)]
    completions = [(prompt, ids) for prompt in prompts for ids in (*replies, (70, 73))]
    weights = [weight for weight in model.module.parameters() if weight.requires_grad]

    def scores_and_gradient(long, checkpointing):
        monkeypatch.setattr(logprobs, "_LONG_TOKENS", long)
        scores = torch.cat(logprobs.token_logprobs(model.decoder, completions, 0.6, checkpointing))
        return scores, torch.autograd.grad(scores.mean(), weights)

    expected = scores_and_gradient(10**6, False)
    for checkpointing in (False, True):
        torch.testing.assert_close(scores_and_gradient(1, checkpointing), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_scores_on_the_gpu_equal_those_on_the_cpu(checkpoint, tmp_path, family):
    scores = []
    for device in ("cpu", "cuda"):
        model = plain.load(checkpoint(family), device)
        prompts = [model.prompter.prompt(Wording().chat(q), q.id) for q in plain.mixed_questions(model, tmp_path)]
        completions = [(prompt, ids) for prompt in prompts for ids in ((70, 71, 72), (70, 73) * 70)]
        scores.append(torch.cat(logprobs.token_logprobs(model.decoder, completions, 0.6)).cpu())
    torch.testing.assert_close(*scores, atol=2e-2, rtol=0)
