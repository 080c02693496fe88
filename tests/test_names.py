"""Ranking options by name and by letter, against the stock forward pass."""

from dataclasses import replace
from pathlib import Path

import plain
import pytest
import tiny
import torch
from conftest import read_lines

import ttrl
from ttrl.data.types import Question
from ttrl.models import logprobs
from ttrl.models.paths import STANDARD, LayerPath
from ttrl.models.prompts import plain_picture
from ttrl.rewards.panel import Panel
from ttrl.rewards.voters import VOTERS
from ttrl.rollouts.local import TransformersEngine
from ttrl.rollouts.types import GREEDY, Ranking, Sampling, Variant
from ttrl.rollouts.wording import BY_NAME, Wording, caption_prompt, in_a_caption, option_prompt, spoken, suits_names

NAMES = ("cat", "cat bed", "car", "water_lily", "St", "St. Bernard")
PATHS = [STANDARD, LayerPath(2, 4, 2), LayerPath(1, 2, 3, 0.5, "every-step"), LayerPath(6, 8, 2, tokens="language")]


def one_by_one(model, chat, path, reply):
    logits = plain.uncached_logits(model, chat, path if path != STANDARD else LayerPath(1, 1, 1), reply)
    return plain.mean_logprob(logits, reply) * len(reply)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_one_tree_gives_each_name_its_own_likelihood(checkpoint, tmp_path, monkeypatch, family):
    monkeypatch.setattr(logprobs, "_LOGIT_ROWS", 7)
    model = plain.load(checkpoint(family))
    questions = [replace(question, choices=NAMES) for question in plain.mixed_questions(model, tmp_path)]
    menus = [option_prompt(model.prompter, BY_NAME, question) for question in questions]
    rankings = [
        Ranking(q.id, shown.chat, shown.replies, path)
        for q, shown in zip(questions, menus, strict=True)
        for path in PATHS
    ]
    ranked = TransformersEngine(model).rank(rankings)
    for number in (0, 5, 10, 15, 8):  # each question, and each path
        ranking, values = rankings[number], ranked[number]
        expected = [one_by_one(model, ranking.chat, ranking.path, reply) for reply in ranking.replies[::3]]
        assert values[::3] == pytest.approx(expected, abs=2e-3)
    trained_on = plain.option_logprobs(model, menus[1:2])[0]
    torch.testing.assert_close(trained_on, torch.tensor(ranked[4]).view(-1, 2).logsumexp(1))


def test_no_name_takes_what_belongs_to_another(checkpoint):
    prompter = plain.load(checkpoint()).prompter
    shown = option_prompt(prompter, BY_NAME, Question("q", "What?", choices=NAMES, kind="choice"))
    assert not any(a != b and a == b[: len(a)] for a in shown.replies for b in shown.replies)
    assert prompter.tokenizer.decode(shown.replies[6]) == " Water lily." and "cat" not in shown.chat.turns[0]
    assert [spoken(name) for name in ("iPhone case", "t-shirt", "Émeu")] == ["iPhone case", "T-shirt", "Émeu"]
    hostile = option_prompt(prompter, BY_NAME, Question("q", "What?", choices=("<image>", "<end_of_utterance>")))
    assert not {token for reply in hostile.replies for token in reply[:-1]} & set(
        prompter.tokenizer.added_tokens_decoder
    )


def test_a_name_reads_the_same_in_a_caption_however_it_was_typed():
    assert {in_a_caption(name) for name in ("water_lily", "Water Lily", "Water lily.")} == {"a water lily"}
    names = ("emu", "BMW", "iPhone", "T-Shirt", "T-shirt", "3", "The Alps")
    assert list(map(in_a_caption, names)) == ["an emu", "a BMW", "an iPhone", "a t-shirt", "a t-shirt", "3", "the alps"]


def test_a_captions_evidence_is_its_stock_likelihood_less_that_on_blank_pictures(checkpoint, tmp_path):
    model = plain.load(checkpoint())
    asked = replace(plain.mixed_questions(model, tmp_path)[1], choices=NAMES)
    questions = [replace(asked, id=str(number)) for number in range(10)]
    panel = Panel(VOTERS, BY_NAME, questions).on(plain.policy(TransformersEngine(model), BY_NAME))
    (found,) = VOTERS["caption"](questions[:1], [NAMES], panel)
    shown = caption_prompt(model.prompter, asked)
    assert not any(a != b and a == b[: len(a)] for a in shown.replies for b in shown.replies)
    blanks = [replace(shown.chat, images=(plain_picture(c, 448, 448),)) for c in ("white", "grey", "black")]
    for reply, value in zip(shown.replies, found, strict=True):
        photo, *blank = (one_by_one(model, chat, STANDARD, reply) for chat in (shown.chat, *blanks))
        assert value == pytest.approx(photo - sum(blank) / 3, abs=2e-3)


@pytest.mark.parametrize(
    ("text", "choices"),
    [
        ("What is it?", ("cat", "dog", "None of the above")),
        ("What is it?", ("A", "B", "C")),
        ("Which of the following is absent?", ("cat", "dog")),
        ("Why?", ("Because the pressure on the left side has doubled", "It has not")),
    ],
)
def test_options_that_only_make_sense_as_a_list_keep_their_letters(text, choices):
    assert not suits_names(Question("q", text, choices=choices)) and suits_names(Question("q", "What?", choices=NAMES))


def test_a_ranked_letter_is_the_stock_models_in_every_order(checkpoint, tmp_path):
    model = plain.load(checkpoint())
    question = plain.mixed_questions(model, tmp_path)[1]
    policy = plain.policy(TransformersEngine(model), Wording(closed=True))
    (pool,) = policy.sample([question], [[Variant(shift=shift, sampling=GREEDY) for shift in range(4)]])
    ids = [model.prompter.tokenizer.encode(f" {letter}")[0] for letter in "ABCD"]
    for shift, rollout in enumerate(pool):
        shown = model.module(**plain.stock_inputs(model, Wording().chat(question.rotated(shift)))).logits[0, -1]
        expected = shown.log_softmax(-1)[ids].roll(shift)
        assert (
            rollout.option_logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            and rollout.answer == "ABCD"[expected.argmax()]
        )
    (pool,) = policy.sample([question], [[Variant(sampling=Sampling(2.0))] * 1500])
    chances = (torch.tensor(pool[0].option_logprobs) / 2).softmax(0).tolist()
    assert [sum(r.answer == letter for r in pool) / 1500 for letter in "ABCD"] == pytest.approx(chances, abs=0.04)


def test_a_thousand_names_from_a_file_are_labelled_and_trained_on(small):
    Path("data/questions.jsonl").unlink()
    names = [f"kind {number}" for number in range(1000)]
    Path("names.txt").write_text("\n".join(names))
    settings = small | {"data": "data", "question": "What?", "choices": "names.txt", "limit": 2}
    assert {one.answer for one in ttrl.predict(**settings)} <= set(names)
    summary = ttrl.train(**settings, adapt=1, epochs=1, guard=False, preflight=False, output="run")
    assert summary["training"]["updates"] == 1 and len(read_lines("run/rollouts.jsonl")) < 40
    with pytest.raises(ttrl.UserError, match="at most 26 options"):
        ttrl.evaluate(**settings, ask="letters")


def test_layer_paths_vote_on_names(small):
    alone, along_paths = (
        ttrl.predict(**small | more, limit=3) for more in ({}, {"rollouts": "arch", "paths": "2:4,5:7"})
    )
    assert [one.confidence for one in alone] != pytest.approx([one.confidence for one in along_paths], abs=1e-3)
