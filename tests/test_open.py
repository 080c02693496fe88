"""Open questions: their wording, their candidates, their vote, and training on it."""

import json
from pathlib import Path

import numpy
import plain
import pytest
from conftest import read_lines, save_noise, write_lines
from hypothesis import given
from hypothesis import strategies as st

import ttrl
from ttrl.answers import same_answer
from ttrl.commands.plan import plan_evaluation
from ttrl.commands.sources import InMemory
from ttrl.data.load import load_questions
from ttrl.data.types import DataConfig, Question
from ttrl.models.adapters import load_adapter
from ttrl.models.prompts import Prompter
from ttrl.report.tables import headline
from ttrl.rewards.combine import combine
from ttrl.rewards.proposals import merged
from ttrl.rollouts.policy import read_reply
from ttrl.rollouts.types import Rollout
from ttrl.rollouts.wording import BRIEF, OTHER_WORDINGS, Wording, option_prompt
from ttrl.training.guard import diagnose, vitals, with_the_vote

SHORT = {"preflight": False, "guard": False, "epochs": 1}


@pytest.fixture
def asked(small):
    rows = [
        {"id": f"q{n}", "image": f"data/{n}.png", "question": f"What is number {n}?", "answer": "moon"}
        for n in range(8)
    ]
    return small | {"data": write_lines("open.jsonl", rows), "kind": "text", "max_new_tokens": 20}


def candidates(run):
    return {row["question_id"]: row["candidates"] for row in read_lines(f"{run}/evidence.jsonl") if "candidates" in row}


def test_a_labelling_runs_table_has_only_accuracies_under_right(asked):
    ttrl.predict(**asked, output="run")
    summary = plain.summary_of("run")
    summary["metrics"] |= {"unreadable": 0.055, "truncated": 0.225}
    table = headline(summary | {"without_repair": {"majority": 0.4}})
    assert (list(table.header[1:]), [row[0] for row in table.rows]) == (
        ["Right", "95% interval"],
        ["The vote", "The model alone"],
    )
    assert "Unreadable replies: 5.5%. Cut-off replies: 22.5%." in table.note


@pytest.mark.parametrize(
    ("wording", "question", "reply", "answer"),
    [
        (Wording(classic=True), "What is she holding?", "Number.", None),
        (Wording(classic=True), "What is she holding?", "A short phrase", None),
        (Wording(), "What is she holding?", "Briefly.", None),
        (Wording(classic=True), "Is her hair long or short?", "Short.", "short"),
        (Wording(), "How is her hair?", "Short.", "short"),
        (Wording(instruction="Say red or dark blue."), "Which?", "Dark blue.", "dark blue"),
        (Wording(instruction="Name the main object only."), "Which?", "Name the main object.", None),
    ],
)
def test_a_reply_that_only_echoes_the_instruction_is_unreadable(wording, question, reply, answer):
    assert read_reply(wording, Question("", question), reply, 0, False) == answer


@given(st.lists(st.sampled_from(["2", "2.0", "sofa", "ct", "0.5", "1/2", "yes", "bed"]), min_size=1))
def test_equal_proposals_are_merged_whatever_their_order_and_a_yes_brings_a_no(answers):
    found = merged((answer, f" {answer.upper()}.") for answer in answers)
    assert all(sum(same_answer(answer, one) for one in found) == 1 for answer in answers)
    assert set(found) == set(merged((answer, answer) for answer in reversed(answers)))
    assert ("no" in found) == ("yes" in answers) and found.get("ct", "CT") == "CT"


def test_wordings_outvote_the_pool_and_a_doubtful_lone_candidate_has_little_confidence():
    split = Question("split", "?").with_candidates({"bed": "Bed", "sofa": "Sofa"})
    lone = Question("lone", "?").with_candidates({"lamp": "Lamp"})
    said = {"split": {"pool": numpy.log([0.5, 0.3]), "wordings": numpy.log([0.2, 0.6])}}
    said["lone"] = {"pool": numpy.log([0.1]), "wordings": numpy.log([0.1])}
    votes = combine([split, lone], said)
    assert votes["split"].winner == "sofa" and votes["lone"].shares == pytest.approx({"lamp": 0.1})


def test_predict_votes_among_what_the_wordings_and_the_pool_propose(asked):
    made = ttrl.predict(**asked, output="run")
    assert plain.summary_of("run")["consult"] == "wordings" and any(len(c) > 1 for c in candidates("run").values())
    assert all(one.answer in (candidates("run")[one.id] or [one.answer]) for one in made)
    pool = {
        (r["question_id"], r["answer"]) for r in read_lines("run/rollouts.jsonl") if not r["repaired"] and r["answer"]
    }
    assert all(any(same_answer(answer, one) for one in candidates("run")[name]) for name, answer in pool)
    ttrl.predict(**asked, consult="none", output="plain")
    assert not candidates("plain")


def test_wordings_can_vote_on_a_list_of_options_too(small):
    ttrl.predict(**small, limit=3, consult="wordings", output="run")
    assert all(row["voters"]["wordings"][1] > 0 for row in read_lines("run/predictions.jsonl"))
    assert BRIEF not in dict(OTHER_WORDINGS)


def test_short_answers_train_without_sampling_on_half_the_questions_and_resume_exactly(asked, monkeypatch):
    settings = asked | {"adapt": 6, "questions_per_step": 2, "check_every": 2, "batch_size": 2}
    summary = ttrl.train(**settings, output="whole")
    assert summary["gradient"] == "exact" and summary["training"]["updates"] == summary["training"]["steps"]
    for name, progress in {"voting": {"surveyed": 4}, "stepping": {"checkpoint": "checkpoint-4"}}.items():
        with plain.stopping_at(monkeypatch, **progress):
            ttrl.train(**settings, output=name)
        ttrl.train(output=name, resume=True)
        assert plain.adapter_bytes(name) == plain.adapter_bytes("whole")
    assert ttrl.train(**asked | SHORT, consult="none", limit=2)["gradient"] == "sampled"


@pytest.mark.parametrize("more", [{}, {"gradient": "sampled"}, {"reasoning": True, "consult": "wordings"}])
def test_gold_answers_change_nothing_and_sampled_replies_are_rewarded_by_the_same_vote(asked, more):
    rows = read_lines(asked["data"])
    for name, version in {"kept": rows, "deleted": [row | {"answer": None} for row in rows]}.items():
        ttrl.train(**asked | SHORT | more | {"data": write_lines(f"{name}.jsonl", version)}, adapt=4, output=name)
    assert plain.adapter_bytes("kept") == plain.adapter_bytes("deleted") and candidates("kept")
    winners = {row["question_id"]: row["untrained"] for row in read_lines("kept/predictions.jsonl")}
    rewarded = [
        row for row in read_lines("kept/rollouts.jsonl") if row.get("reward") == 1 and row["question_id"] in winners
    ]
    assert all(same_answer(row["answer"], next(iter(winners[row["question_id"]]))) for row in rewarded)
    assert rewarded or more


def test_the_gold_control_learns_an_answer_that_no_voter_proposed(asked):
    ttrl.train(**asked | SHORT, adapt=4, reward="gold", output="run")
    assert {row["answer"] for row in read_lines("run/rollouts.jsonl") if row.get("reward") == 1} == {"moon"}
    assert not any("moon" in found for found in candidates("run").values())


def test_a_teacher_proposes_and_then_scores_every_candidate_once(asked, checkpoint, monkeypatch):
    Path("mine.py").write_text(
        "def knows(questions, candidates):\n"
        "    open('calls', 'a').write(''.join(f'{q.id} {len(c) > 0}\\n' for q, c in zip(questions, candidates)))\n"
        "    return [[50.0 * (name == 'Moon') for name in names] if names else 'The Moon.' for names in candidates]\n"
    )
    with plain.stopping_at(monkeypatch, scored=8):
        ttrl.predict(**asked, teacher="mine.py:knows", batch_size=4, output="run")
    ttrl.predict(output="run", teacher="mine.py:knows", resume=True)
    assert sorted(Path("calls").read_text().splitlines()) == [f"q{n} {has}" for n in range(8) for has in (False, True)]
    assert all(row["voters"]["teacher 1"][0] == "moon" for row in read_lines("run/predictions.jsonl"))
    for teacher in (checkpoint("qwen3-vl"), checkpoint("siglip"), "open.jsonl"):
        summary = ttrl.train(**asked | SHORT, adapt=4, teacher=teacher)
        assert summary["voters"][-1]["votes"] >= 3 and "not label-free" in summary["verdict"]


@pytest.mark.parametrize("ask", ["names", "letters"])
def test_training_on_options_raises_their_mass(small, ask):
    ttrl.train(**small | SHORT | {"epochs": 4}, ask=ask, limit=4, learning_rate=1e-3, output="run")
    model, questions = (
        plain.load(small["model"], max_pixels=1024),
        load_questions(DataConfig(small["data"], 4)).questions,
    )
    prompts = [option_prompt(model.prompter, Wording(names=ask == "names"), question) for question in questions]
    before = plain.option_logprobs(model, prompts).logsumexp(1)
    load_adapter(model, Path("run/adapter"))
    assert (plain.option_logprobs(model, prompts).logsumexp(1) > before).all()


def answered(*answers):
    questions = [Question(str(at), "?") for at in range(len(answers))]
    return vitals(questions, [[Rollout("", answer, answer)] for answer in answers])


def test_the_guard_sees_yes_or_no_and_counts_drift_among_other_questions():
    others = [f"thing {letter}" for letter in "abcdefghijklmnop"]
    start = answered(*["yes"] * 8, *["no"] * 8, *others)
    assert "being abandoned" in diagnose(start, drifted := answered(*["yes"] * 14, *["no"] * 2, *others))
    assert not diagnose(start, answered(*["yes"] * 11, *["no"] * 5, *others))
    assert not diagnose(with_the_vote(start, ["yes"] * 14 + ["no"] * 2), drifted), "the vote asked for that"
    counts = answered(*"1223344556", *others)
    assert "one number spread" in diagnose(counts, answered(*"2222222223", *others))
    assert not diagnose(counts, answered(*"2222233344", *others))


def test_the_guard_sees_one_favourite_letter_swapped_for_another():
    questions = [Question(str(at), "?", choices=tuple(f"{word}{at}" for word in "wxyz")) for at in range(32)]

    def with_letters(shown):
        replies = iter(shown * 128)
        pools = [[("ABCD".index(next(replies)) + shift) % 4 for shift in range(4)] for _ in questions]
        return vitals(questions, [[Rollout("", "", "ABCD"[a], shift=s) for s, a in enumerate(p)] for p in pools])

    assert "the letter D is being abandoned" in diagnose(with_letters("DDDDDABCA"), with_letters("AAAAABBCC"))
    assert "the letter C is being abandoned" in diagnose(with_letters("DDDDDABCA"), with_letters("ABD"))
    assert not diagnose(with_letters("DDDDDABCA"), with_letters("DCBADDCBA"))


def test_an_adapter_keeps_its_wording_and_one_from_before_there_were_two_has_the_classic(asked):
    ttrl.train(**asked | SHORT, limit=2, output="run")
    asking = json.loads((file := Path("run/adapter/ttrl.json")).read_text())
    assert BRIEF in asking["usage"]["prompt"]
    for name, stored in {"brief": asking, "classic": {k: v for k, v in asking.items() if k != "wording"}}.items():
        file.write_text(json.dumps(stored))
        ttrl.evaluate(**asked, adapter="run", limit=1, n=1, output=name)
        assert f'# wording: "{name}"' in Path(name, "config.yaml").read_text()
    assert "a single word, a number" in Wording(classic=True).chat(Question("", "?")).turns[0]


@pytest.mark.parametrize(
    ("size", "task", "pixels"),
    [((800, 557), {}, 1024**2), ((512, 389), {}, None), ((800, 557), {"choices": ["bar", "pie"]}, None)],
)
def test_large_pictures_get_more_tiles_unless_they_are_sorted_into_classes(small, monkeypatch, size, task, pixels):
    monkeypatch.setattr(Prompter, "check", lambda *_: None)  # the tiny model's tiles are tiny too
    save_noise(Path("charts/0.png"), size=size)
    plan = plan_evaluation(
        "predict", {"model": small["model"], "data": "charts", "question": "Which?", **task}, InMemory()
    )
    assert plan.config.max_pixels == pixels


def test_a_few_answers_in_prose_do_not_cost_the_file(caplog):
    prose = "soft tissue mass in the region of the terminal ileum with mesenteric nodes and some fluid"
    rows = [{"question": f"What is {n}?", "answer": prose if n == 7 else "moon"} for n in range(120)]
    assert len(load_questions(DataConfig(write_lines("long.jsonl", rows))).key) == 119 and "row 8" in caplog.text
