"""The wide vote, on made-up evidence whose truth is known; and the test for a vote that is noise."""

import random
from dataclasses import replace
from pathlib import Path

import numpy
import plain
import pytest
from conftest import COLOURS, read_lines, save_noise, write_questions
from hypothesis import given
from hypothesis import strategies as st
from plain import ScriptedEngine, shown_letter
from scipy.special import softmax

import ttrl
from ttrl.data.images import Picture
from ttrl.data.types import Question
from ttrl.errors import CannotWork
from ttrl.rewards import neighbours
from ttrl.rewards.combine import combine
from ttrl.rewards.panel import Panel
from ttrl.rewards.vote import Vote
from ttrl.rewards.voters import VOTERS
from ttrl.rollouts.local import TransformersEngine
from ttrl.rollouts.types import Pool
from ttrl.rollouts.wording import BY_NAME, Wording
from ttrl.training.loop import schedule
from ttrl.training.preflight import flat_noise, preflight

CLASSES = ("ant", "bee", "cat", "dog", "eel")


def photos(count, text="What is it?", choices=CLASSES):
    return [Question(str(number), text, (Picture("photo"),), choices, "choice") for number in range(count)]


def accuracy(truth, parts, seed=0, looks_matter=True):
    """A model that knows a little, and likes some names. The blank picture shows only a part of that liking."""
    rng = numpy.random.default_rng(seed)
    liking, centres = rng.normal(0, 2, 5), rng.normal(0, 1, (5, 16))
    scores = 1.5 * numpy.eye(5)[truth] + liking + rng.normal(0, 1, (len(truth), 5))
    blank, looks = liking + rng.normal(0, 0.7, 5), centres[truth] * looks_matter + rng.normal(0, 0.7, (len(truth), 16))
    said = {"pool": scores, "blank": [blank] * len(truth), "neighbours": looks}
    return share_right(truth, {voter: said[voter] for voter in said if voter == "pool" or voter in parts})


def share_right(truth, said):
    by_question = {str(at): {voter: rows[at] for voter, rows in said.items()} for at in range(len(truth))}
    votes = combine(photos(len(truth)), by_question)
    return numpy.mean([votes[str(at)].winner == "ABCDE"[label] for at, label in enumerate(truth)])


@pytest.mark.parametrize(
    "truth",
    [[0, 1, 2, 3, 4] * 40, [0, 1, 2, 3, 4] * 6, [1, 3] * 60, [2] * 102 + [0, 1, 3] * 6],
    ids=["even", "thirty", "two classes", "85% one class"],
)
def test_each_part_helps_or_stands_down(truth):
    names, blank, whole = (
        numpy.mean([accuracy(truth, parts, seed) for seed in range(12)]) for parts in ((), ["blank"], VOTERS)
    )
    assert blank > names and (whole == blank if len(truth) == 30 else whole > blank + 0.03)


def right(truth, scores, captions=None):
    said = {"pool": scores, "blank": numpy.zeros_like(scores)}
    return share_right(truth, said if captions is None else said | {"caption": captions})


@pytest.mark.parametrize("count", [30, 3000])
def test_a_folder_of_one_class_keeps_it_however_large(count):
    truth = [2] * count
    assert right(truth, 4 * numpy.eye(5)[truth] + numpy.random.default_rng(0).normal(0, 1, (count, 5))) > 0.9


def test_captions_count_only_where_they_bear_on_the_question():
    rng, truth = numpy.random.default_rng(0), [0, 1, 2, 3, 4] * 60
    scores, related, unrelated = (
        2 * numpy.eye(5)[shown] + rng.normal(0, 1, (300, 5)) for shown in (truth, truth, rng.permutation(truth))
    )
    assert right(truth, scores, related) > right(truth, scores) + 0.1
    assert right(truth, scores, unrelated) == right(truth, scores)


def test_neighbours_stand_down_where_looks_say_nothing():
    truth = [0, 1, 2, 3, 4] * 40
    assert accuracy(truth, VOTERS, looks_matter=False) == accuracy(truth, ["blank"], looks_matter=False)


def test_the_parts_that_a_set_of_questions_gets():
    def used(questions, wording=BY_NAME):
        return [name for name in Panel(VOTERS, wording, questions).used(questions) if name != "wordings"]

    assert used(photos(50)) == ["caption", "blank", "neighbours"] and used(photos(30)) == ["caption", "blank"]
    assert used(photos(9)) == used(photos(1)) == ["blank"]
    assert used(photos(50), Wording()) == list(VOTERS)[:4]
    assert used(photos(50, choices=("ant", "bee", "Both A and B")), Wording()) == []
    assert used([replace(question, images=()) for question in photos(50)]) == []
    assert used([replace(q, text=f"Which one has {q.id} legs?") for q in photos(50)]) == [], (
        "the words may hold the answer"
    )


@given(st.integers(0, 1000), st.integers(1, 60))
def test_a_vote_is_a_distribution_over_its_own_options_in_any_order(seed, count):
    rng = numpy.random.default_rng(seed)
    questions = [replace(q, choices=tuple(rng.choice(CLASSES, 3))) for q in photos(count)]  # some repeat an option
    evidence = {q.id: dict(zip(("pool", "blank", "names"), rng.normal(0, 3, (3, 3)), strict=True)) for q in questions}
    for said in evidence.values():
        said |= {"neighbours": rng.normal(0, 1, 8), "caption": said["names"] + rng.normal(0, 1, 3)}
    votes, backwards = combine(questions, evidence), combine(questions[::-1], evidence)
    for question in questions:
        shares = votes[question.id].shares
        assert set(shares) == {"ABC"[question.choices.index(choice)] for choice in question.choices}
        assert (
            sum(shares.values()) == pytest.approx(1, abs=1e-5)
            and list(shares.values()) == sorted(shares.values())[::-1]
        )
        assert backwards[question.id].shares == pytest.approx(shares, abs=1e-4)


def test_the_search_in_slices_finds_the_true_nearest_and_blocks_bound_it(monkeypatch):
    monkeypatch.setattr(neighbours, "_ROWS_AT_ONCE", 7)
    looks = numpy.random.default_rng(0).normal(3, 1, (50, 6))
    unit = (looks - looks.mean(0)) / numpy.linalg.norm(looks - looks.mean(0), axis=1, keepdims=True)
    assert (
        numpy.sort(neighbours.nearest(neighbours.joined({"pool": looks}), 4))
        == numpy.sort((-unit @ unit.T).argsort()[:, 1:5])
    ).all()
    monkeypatch.setattr(neighbours, "_BLOCK", 20)
    found = neighbours.nearest(neighbours.joined({"pool": looks}), 4)
    assert (found != numpy.arange(50)[:, None]).all() and (unit[:, None] * unit[found]).sum(-1).mean() > 0.3


def test_trainings_vote_never_sees_a_held_out_photo(small, tmp_path):
    settings = small | {"data": write_questions(tmp_path / "many", 46), "adapt": 42, "guard": False, "preflight": False}
    settings |= {"grpo": {"max_steps": 3}, "batch_size": 64}
    summary = ttrl.train(**settings, output="first")
    assert summary["consult"] == "caption,blank,neighbours"
    trained = {row["question_id"] for row in read_lines("first/evidence.jsonl") if row["phase"] == "survey"}
    for number in (number for number in range(46) if f"q{number}" not in trained):
        save_noise(tmp_path / f"many/{number}.png", 1000 + number)
    ttrl.train(**settings, output="second")
    assert len(trained) == 42 and plain.adapter_bytes("first") == plain.adapter_bytes("second")


def look_ahead(knows, options=10):
    questions = photos(24, choices=tuple(f"class {number}" for number in range(options)))

    def script(request):
        draw = random.Random(request.seed)
        if draw.random() < knows:
            return shown_letter(request, f"class {int(request.question_id) % options}")
        return "A" if draw.random() < 0.5 else draw.choice("ABCDEFGHIJ"[:options])

    loop = plain.loop_of(plain.policy(ScriptedEngine(script)), Pool(6, rotate=True))
    return preflight(loop, schedule(questions, 48, 0), has_names=False)


@pytest.mark.parametrize("options", [4, 10])
def test_a_vote_that_is_noise_stops_the_run_and_one_that_knows_something_does_not(options):
    with pytest.raises(CannotWork, match=r"no better than chance.* of the replies are 'A', where \d+% is fair"):
        look_ahead(0.0, options)
    assert look_ahead(0.55, options).signal


def test_names_that_the_pictures_do_not_move_are_noise():
    questions = photos(20, choices=tuple(COLOURS))
    assert "no better than chance" in flat_noise(questions, {q.id: Vote("AB", [0.255, 0.25]) for q in questions})
    assert flat_noise(questions, {q.id: Vote("AB", [0.4, 0.2]) for q in questions}) is None


VOTER = """
def blue(questions, candidates):
    pairs = zip(questions, candidates)
    return [None if q.id == "q0" else [0 if name == "blue" else -60 for name in names] for q, names in pairs]

def short(questions, candidates):
    return [[0.0] for _ in questions]
"""


def test_a_users_voter_joins_the_vote_in_predict_and_in_training_and_is_not_run_unasked(small, capsys):
    Path("mine.py").write_text(VOTER)
    alone, joined = (ttrl.predict(**small, consult=voters) for voters in ("auto", "auto,mine.py:blue"))
    assert {one.answer for one in joined[1:]} == {"blue"} != {one.answer for one in alone}
    summary = ttrl.train(**small, consult=["mine.py:blue"], limit=4, epochs=1, preflight=False, output="run")
    rewarded = {r["answer"] for r in read_lines("run/rollouts.jsonl") if r.get("reward") and r["question_id"] != "q0"}
    assert rewarded == {"C"} and summary["consult"] == "mine.py:blue"
    assert read_lines("run/evidence.jsonl")[-1]["said"].keys() <= {"pool", "mine.py:blue"}
    assert "add: --consult mine.py:blue" in plain.refusal(capsys, "train", "--output", "run", "--resume")
    with pytest.raises(ttrl.UserError, match="mine.py:short must give 4 log-scores"):
        ttrl.predict(**small, consult="mine.py:short")


def test_a_vote_keeps_every_share_and_what_each_voter_said():
    names = tuple(f"class {number}" for number in range(40))
    said = {"pool": -numpy.arange(40) / 10, "mine": numpy.eye(40)[7] * 3}
    vote = combine(photos(1, choices=names), {"0": said})["0"]
    assert (vote.winner, vote.best(vote.voters["pool"]), len(vote.shares)) == ("H", "A", 40)
    assert vote.agreement == pytest.approx(softmax(sum(vote.weights[voter] * said[voter] for voter in said))[7])


def test_one_pass_over_a_photo_serves_every_voter(small, monkeypatch):
    trees, rank = [], TransformersEngine.rank
    monkeypatch.setattr(TransformersEngine, "rank", lambda self, asked: trees.append(asked) or rank(self, asked))
    ttrl.predict(**small, ask="letters")
    assert sum(any(ranking.question_id == "q0" for ranking in tree) for tree in trees) == 1
