"""GRPO's expected gradient, and training by it."""

import itertools
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import numpy
import plain
import pytest
import tiny
import torch
from conftest import read_lines, write_lines, write_questions
from PIL import Image
from plain import lora_b

import ttrl
from ttrl.data.images import Picture
from ttrl.data.types import Question
from ttrl.models.prompts import plain_picture
from ttrl.rewards.functions import majority
from ttrl.rollouts.policy import Policy
from ttrl.rollouts.types import Pool, Rollout
from ttrl.rollouts.wording import BY_NAME, option_prompt
from ttrl.training import learn
from ttrl.training.guard import Vitals
from ttrl.training.loop import Group, Loop, Visit, expected_loss
from ttrl.training.recipe import Recipe

SHADES = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}


@pytest.mark.parametrize("rewards", [[0, 0, 1, 0], [0.5, 0.3, 0.2, 0]])
def test_it_is_the_mean_gradient_of_many_sampled_groups(rewards):
    torch.manual_seed(0)
    logits, reference = torch.randn(4, requires_grad=True), torch.randn(4).log_softmax(0)
    rewards, beta = torch.tensor(rewards).float(), 0.2
    (expected,) = torch.autograd.grad(expected_loss(logits.log_softmax(0), reference, rewards, beta)[0], logits)

    def sampled(size, groups):
        logprobs = logits.log_softmax(0)
        drawn = torch.multinomial(logprobs.exp(), groups * size, replacement=True).view(groups, size)
        now, before, earned = logprobs[drawn], reference[drawn], rewards[drawn]
        advantages = (earned - earned.mean(1, keepdim=True)) / (earned.std(1, keepdim=True) + 1e-4)
        ratio = (now - now.detach()).exp()
        divergence = ((before - now).exp() - (before - now) - 1) * ratio  # TRL's estimate, with its bias correction
        return torch.autograd.grad((beta * divergence - advantages * ratio).mean(), logits)[0]

    assert (sampled(512, 2000) - expected).norm() < 0.02 * expected.norm()
    assert torch.cosine_similarity(sampled(6, 50_000), expected, dim=0) > 0.9, "small groups"


def test_a_vote_that_would_never_be_drawn_still_gives_a_signal():
    logits = torch.tensor([9.0, 0.0, 0.0], requires_grad=True)
    expected_loss(logits.log_softmax(0), logits.detach().log_softmax(0), torch.tensor([0.0, 1, 0]), 0.02)[0].backward()
    assert logits.grad[1] < -0.005 < 0 < logits.grad[0]


def paint(path, colour, seed):
    pixels = numpy.random.default_rng(seed).normal(SHADES[colour], 25, (32, 32, 3)).clip(0, 255)
    Image.fromarray(pixels.astype("uint8")).save(path)
    return str(path)


@pytest.fixture(scope="module")
def stubborn(checkpoint, tmp_path_factory):
    """A tiny model that can tell three colours apart, and yet always answers "red"."""
    folder, model = tmp_path_factory.mktemp("stubborn"), plain.load(checkpoint(), max_pixels=1024)
    pictures = [Picture(paint(folder / f"{colour}.png", colour, 99)) for colour in SHADES]
    pictures += [plain_picture(colour, 448, 448) for colour in ("white", "grey", "black")]
    menus = [option_prompt(model.prompter, BY_NAME, Question("", "Colour?", (one,), tuple(SHADES))) for one in pictures]
    target = (torch.tensor([2.5, 0, 0]) + torch.cat([1.5 * torch.eye(3), torch.zeros(3, 3)])).softmax(1)
    optimiser = torch.optim.Adam(model.decoder.layers.requires_grad_().parameters(), 2e-3)
    for _ in range(600):
        logprobs = plain.option_logprobs(model, menus).log_softmax(1)
        if (logprobs - target.log()).abs().max() < 0.1:
            break
        optimiser.zero_grad()
        (-target * logprobs).sum(1).mean().backward()
        optimiser.step()
    model.module.save_pretrained(folder)
    model.prompter.processor.save_pretrained(folder)
    return str(folder)


def painted(colours):
    return [{"image": paint(f"{seed}.png", colour, seed), "answer": colour} for seed, colour in enumerate(colours)]


def test_accuracy_rises_on_a_learnable_task(small, stubborn):
    settings = small | {"model": stubborn, "data": painted([*SHADES] * 14), "question": "Colour?", "choices": [*SHADES]}
    summary = ttrl.train(**settings, learning_rate=1e-3, epochs=2)
    assert (
        summary["before"]["greedy"] < 0.5 and summary["before"]["majority"] > 0.9 and summary["after"]["greedy"] > 0.9
    )
    assert "Training helped" in summary["verdict"] and not summary["training"]["stopped"]
    own = ttrl.train(**settings, learning_rate=1e-3, epochs=1, consult="none")
    assert own["after"]["greedy"] < 0.5, "a model learns only what its vote knows"


@pytest.mark.parametrize("gradient", ["exact", "sampled"])
def test_a_step_moves_the_model_towards_its_vote_and_away_under_the_opposite_reward(small, stubborn, gradient):
    Path("mine.py").write_text(
        "from ttrl.rewards.functions import majority, reward\n"
        "@reward(answer_only=True)\n"
        "def opposite(question, rollouts):\n"
        "    return [-value for value in majority(question, rollouts)]\n"
    )
    task = small | {"model": stubborn, "data": painted(["blue"] * 6), "question": "Colour?", "choices": [*SHADES]}
    settings = task | {"gradient": gradient, "temperature": 1.0, "learning_rate": 1e-4, "guard": False, "n": 8}

    def blue(adapter):
        run = f"asked-{len(list(Path().glob('asked-*')))}"
        ttrl.predict(**task, consult="none", adapter=adapter, output=run)
        return fmean(row["shares"]["C"] for row in read_lines(f"{run}/predictions.jsonl"))

    towards, away = (
        blue(ttrl.train(**settings, reward=reward)["output"]) for reward in ("majority", "mine.py:opposite")
    )
    assert towards > 1.1 * blue(None) > 1.2 * away


def test_the_guard_raises_no_alarm_where_one_class_is_most_of_the_folder(small, stubborn):
    settings = small | {"model": stubborn, "data": painted(["blue"] * 34 + ["red", "green"] * 3)}
    summary = ttrl.train(**settings, question="Colour?", choices=[*SHADES], learning_rate=1e-3, epochs=2)
    assert not summary["training"]["stopped"] and summary["after"]["greedy"] >= 0.8 > summary["before"]["greedy"]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_deleting_or_scrambling_gold_changes_nothing(small, checkpoint, tmp_path, family):
    rows = read_lines(write_questions(tmp_path / "data", 4, images=family != "text"))
    versions = plain.with_and_without_gold(rows)
    ask = "letters" if tiny.FAMILIES.index(family) % 2 else "names"
    for name, version in versions.items():
        settings = {"model": checkpoint(family), "data": write_lines(tmp_path / f"data/{name}.jsonl", version)}
        ttrl.train(**small | settings, ask=ask, adapt=2, epochs=2, preflight=False, output=name)
    assert lora_b("kept").any()
    assert plain.adapter_bytes("kept") == plain.adapter_bytes("deleted") == plain.adapter_bytes("scrambled")
    assert len({Path(name, "predictions.csv").read_bytes() for name in versions}) == 1


@pytest.mark.parametrize("ask", ["names", "letters"])
def test_the_votes_odds_serve_the_kl_as_fresh_ones_would(small, monkeypatch, ask):
    settings = small | {"ask": ask, "limit": 3, "epochs": 3, "learning_rate": 1e-2, "guard": False, "grpo": {"beta": 5}}
    ttrl.train(**settings, output="kept")
    monkeypatch.setattr("ttrl.training.loop._starts", lambda journal: {})
    ttrl.train(**settings, output="fresh")
    assert (lora_b("kept") - lora_b("fresh")).norm() < 0.02 * lora_b("fresh").norm()


def test_a_step_split_over_accumulation_gives_the_same_adapter(small):
    for name, (rows, steps) in {"whole": (12, 1), "by question": (6, 2), "finer": (4, 3)}.items():
        batches = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": steps}
        ttrl.train(**small, limit=4, epochs=2, guard=False, preflight=False, grpo=batches, output=name)
    for name in ("by question", "finer"):
        assert (lora_b("whole") - lora_b(name)).norm() < 0.02 * lora_b("whole").norm()


@pytest.mark.parametrize("reward", ["frequency", "gated", "random", "gold"])
def test_each_reward_of_the_answer_has_an_exact_gradient(small, reward):
    summary = ttrl.train(
        **small,
        limit=3,
        epochs=2,
        guard=False,
        reward=reward,
        min_agreement=0.1,
        revote=reward in ("frequency", "gated"),
        output="run",
    )
    assert (
        summary["gradient"] == "exact" and lora_b("run").any() and summary["control"] == (reward in ("random", "gold"))
    )
    votes = [
        sorted((r["question_id"], r["weight"]) for r in read_lines("run/rollouts.jsonl") if r.get("epoch") == epoch)
        for epoch in (0, 1)
    ]
    assert (votes[0] != votes[1]) == (reward in ("frequency", "gated")), "only these vote anew"


def test_a_reward_that_declares_nothing_is_sampled_and_still_sees_the_wide_vote(small):
    Path("mine.py").write_text(
        "from ttrl.rewards.functions import majority\n"
        "def brief(question, rollouts):\n"
        "    assert sorted(rollouts[0].vote.shares) == list('ABCD')\n"
        "    return [value - 0.01 * r.tokens for value, r in zip(majority(question, rollouts), rollouts)]\n"
    )
    summary = ttrl.train(**small, limit=3, epochs=1, reward="mine.py:brief", output="run")
    rows = [row for row in read_lines("run/rollouts.jsonl") if row["phase"] == "train"]
    assert summary["gradient"] == "sampled" and lora_b("run").any()
    assert 0 < sum(row["weight"] for row in rows) < 3, "the rollouts of an answer divide its share"


def test_the_gate_reads_a_winners_share_of_all_the_classes(small):
    names = [a + b for a in "abcdefgh" for b in "stuvw"]
    task = small | {"data": sorted(Path("data").glob("*.png"))[:4], "question": "What?", "choices": names}
    votes = ttrl.predict(**task, output="labels")
    leading = [sum(row["shares"].values()) for row in read_lines("labels/predictions.jsonl")]
    bar = max(one.confidence for one in votes) + 0.01
    assert any(one.confidence / mass > bar for one, mass in zip(votes, leading, strict=True)), "five shares would pass"
    summary = ttrl.train(**task, reward="gated", min_agreement=bar, epochs=1, guard=False, preflight=False)
    assert summary["training"]["updates"] == 0


def test_frozen_and_revote_take_effect_or_are_refused(small):
    summary = ttrl.train(**small, limit=2, epochs=1, guard=False, preflight=False, reward="frozen")
    assert (summary["gradient"], summary["consult"]) == ("sampled", "none")
    for idle in ({"reward": "frozen", "consult": "auto"}, {"revote": True, "ask": "letters", "consult": "none"}):
        with pytest.raises(ttrl.UserError, match="frozen already|--revote has no effect"):
            ttrl.train(**small | idle)


@pytest.mark.parametrize("ask", ["names", "letters"])
def test_trainings_sheet_is_that_of_predict_and_its_summary_names_the_voters_that_it_had(small, tmp_path, ask):
    small |= {"data": write_questions(tmp_path / "many", 44)}
    summary = ttrl.train(**small, ask=ask, guard=False, preflight=False, grpo={"max_steps": 2}, output="run")
    assert "neighbours" not in summary["consult"] and "neighbours" in summary["labels_consult"]
    rows, labels = plain.rows_of("run/predictions.csv"), ttrl.predict(**small, adapter="run")
    assert [float(row["confidence"]) for row in rows] == pytest.approx([one.confidence for one in labels], abs=1e-3)


def test_going_on_from_an_adapter_takes_the_kl_for_orders_that_the_vote_did_not_see(small):
    settings = small | {"ask": "letters", "limit": 2, "n": 2, "guard": False, "preflight": False}
    ttrl.train(**settings, output="first")
    ttrl.train(**settings, adapter="first", output="second")
    assert (lora_b("first") != lora_b("second")).any()


@pytest.mark.parametrize(("sick_at", "kept"), [({1}, 3), ({2, 3}, 1)])
def test_under_a_frozen_vote_a_swing_may_pass_and_one_that_lasts_is_undone(small, monkeypatch, sick_at, kept):
    monkeypatch.setattr(learn, "_probe", lambda loop, questions, step: Vitals(32, 0, float(step in sick_at), 0.3, 0, 0))
    training = ttrl.train(**small, limit=4, epochs=3, check_every=1, preflight=False)["training"]
    assert (training["steps"], training["kept_step"], bool(training["stopped"])) == (3, kept, kept < 3)


def test_a_run_that_is_undone_shows_no_change_at_all(small, monkeypatch):
    monkeypatch.setattr(learn, "_probe", lambda loop, questions, step: Vitals(32, 0, float(step > 0), 0.3, 0, 0))
    sample, rounding = Policy.sample, itertools.count()

    def rounded_by_the_batch(*arguments, **keywords):
        error = next(rounding) * 1e-6
        return [[replace(one, logprob=one.logprob - error) for one in pool] for pool in sample(*arguments, **keywords)]

    monkeypatch.setattr(Policy, "sample", rounded_by_the_batch)
    summary = ttrl.train(**small, ask="letters", preflight=False, epochs=1, output="run")
    rows = read_lines(Path("run/rollouts.jsonl"))
    before, after = ([row | {"phase": ""} for row in rows if row["phase"] == phase] for phase in ("before", "after"))
    assert summary["training"]["stopped"] and before and before == after


@pytest.mark.parametrize("rewards", [[0, 1, 0], [10, 11, 10], [-2, -1, -2]])
def test_an_abandoned_answer_is_pulled_back_whatever_the_rewards_offset(rewards):
    question = Question("q", "Colour?", (), tuple(SHADES))
    group = Group([Rollout("q", "", at, reward=reward) for at, reward in zip("ABC", rewards, strict=True)], exact=True)
    policy = SimpleNamespace(wording=BY_NAME, option_prompt=lambda *_: None)
    logits = torch.tensor([[30.0, 0.0, 0.0]], requires_grad=True)
    loop = Loop(policy, policy, Pool(1), Recipe(majority, exact=True))
    loop.exact_loss([(Visit(question, 0), group)], lambda _: logits.log_softmax(1), 0)[0].backward()
    assert logits.grad[0].tolist() == pytest.approx([0.25, -0.25, 0], abs=1e-3)
