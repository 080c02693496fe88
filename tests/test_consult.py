"""The wide vote, on made-up evidence whose truth is known; and the test for a vote that is noise."""

import random
from dataclasses import replace

import numpy
import plain
import pytest
from conftest import COLOURS, read_lines, save_noise, write_questions
from hypothesis import given
from hypothesis import strategies as st
from plain import ScriptedEngine, shown_letter

import ttrl
from ttrl.data.images import Picture
from ttrl.data.types import Question
from ttrl.errors import CannotWork
from ttrl.rewards import functions, neighbours
from ttrl.rewards.consult import conclude
from ttrl.rewards.evidence import PARTS, Consultation, Evidence
from ttrl.rollouts.pools import Pool
from ttrl.rollouts.wording import BY_NAME, Wording
from ttrl.training.groups import GroupSampler, schedule
from ttrl.training.noise import flat_noise
from ttrl.training.preflight import preflight

CLASSES = ("ant", "bee", "cat", "dog", "eel")


def photos(count, text="What is it?", choices=CLASSES):
    return [Question(str(number), text, (Picture("photo"),), choices, "choice") for number in range(count)]


def accuracy(truth, parts, seed=0, looks_matter=True):
    """A model that knows a little, and likes some names. The blank picture shows only a part of that liking."""
    rng = numpy.random.default_rng(seed)
    liking, centres = rng.normal(0, 2, 5), rng.normal(0, 1, (5, 16))
    scores = 1.5 * numpy.eye(5)[truth] + liking + rng.normal(0, 1, (len(truth), 5))
    blank, looks = liking + rng.normal(0, 0.7, 5), centres[truth] * looks_matter + rng.normal(0, 0.7, (len(truth), 16))
    evidence = {
        str(at): Evidence(
            scores[at], blank if "blank" in parts else None, None, looks[at] if "neighbours" in parts else None
        )
        for at in range(len(truth))
    }
    votes = conclude(photos(len(truth)), evidence)
    return numpy.mean([next(iter(votes[str(at)])) == "ABCDE"[label] for at, label in enumerate(truth)])


@pytest.mark.parametrize(
    "truth",
    [[0, 1, 2, 3, 4] * 40, [0, 1, 2, 3, 4] * 6, [1, 3] * 60, [2] * 102 + [0, 1, 3] * 6],
    ids=["even", "thirty", "two classes", "85% one class"],
)
def test_each_part_helps_or_stands_down(truth):
    names, blank, whole = (
        numpy.mean([accuracy(truth, parts, seed) for seed in range(12)]) for parts in ((), ["blank"], PARTS)
    )
    assert blank > names and (whole == blank if len(truth) == 30 else whole > blank + 0.03)


def right(truth, scores, captions=None):
    evidence = {
        str(at): Evidence(row, numpy.zeros(5), caption=None if captions is None else captions[at])
        for at, row in enumerate(scores)
    }
    votes = conclude(photos(len(truth)), evidence)
    return numpy.mean([next(iter(votes[str(at)])) == "ABCDE"[label] for at, label in enumerate(truth)])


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
    assert accuracy(truth, PARTS, looks_matter=False) == accuracy(truth, ["blank"], looks_matter=False)


def test_the_parts_that_a_set_of_questions_gets():
    def used(questions, wording=BY_NAME):
        return Consultation(PARTS, wording, questions).used(questions)

    assert used(photos(50)) == ["caption", "blank", "neighbours"] and used(photos(30)) == ["caption", "blank"]
    assert used(photos(9)) == used(photos(1)) == ["blank"]
    assert used(photos(50), Wording()) == list(PARTS)
    assert used(photos(50, choices=("ant", "bee", "Both A and B")), Wording()) == []
    assert used([replace(question, images=()) for question in photos(50)]) == []
    assert used([replace(q, text=f"Which one has {q.id} legs?") for q in photos(50)]) == [], (
        "the words may hold the answer"
    )


@given(st.integers(0, 1000), st.integers(1, 60))
def test_a_vote_is_a_distribution_over_its_own_options_in_any_order(seed, count):
    rng = numpy.random.default_rng(seed)
    questions = [replace(q, choices=tuple(rng.choice(CLASSES, 3))) for q in photos(count)]  # some repeat an option
    evidence = {q.id: Evidence(*rng.normal(0, 3, (3, 3)), rng.normal(0, 1, 8)) for q in questions}
    evidence = {name: replace(one, caption=one.names + rng.normal(0, 1, 3)) for name, one in evidence.items()}
    votes, backwards = conclude(questions, evidence), conclude(questions[::-1], evidence)
    for question in questions:
        shares = votes[question.id]
        assert set(shares) == {"ABC"[question.choices.index(choice)] for choice in question.choices}
        assert (
            sum(shares.values()) == pytest.approx(1, abs=1e-5)
            and list(shares.values()) == sorted(shares.values())[::-1]
        )
        assert backwards[question.id] == pytest.approx(shares, abs=1e-4)


def test_the_search_in_slices_finds_the_true_nearest_and_blocks_bound_it(monkeypatch):
    monkeypatch.setattr(neighbours, "_ROWS_AT_ONCE", 7)
    looks = numpy.random.default_rng(0).normal(3, 1, (50, 6))
    unit = (looks - looks.mean(0)) / numpy.linalg.norm(looks - looks.mean(0), axis=1, keepdims=True)
    assert (numpy.sort(neighbours.nearest(looks, 4)) == numpy.sort((-unit @ unit.T).argsort()[:, 1:5])).all()
    monkeypatch.setattr(neighbours, "_BLOCK", 20)
    found = neighbours.nearest(looks, 4)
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

    groups = GroupSampler(plain.policy(ScriptedEngine(script)), Pool(6, rotate=True), 6, functions.majority)
    return preflight(groups, schedule(questions, 48, 0), exact=False, has_names=False)


@pytest.mark.parametrize("options", [4, 10])
def test_a_vote_that_is_noise_stops_the_run_and_one_that_knows_something_does_not(options):
    with pytest.raises(CannotWork, match=r"no better than chance.* of the replies are 'A', where \d+% is fair"):
        look_ahead(0.0, options)
    assert look_ahead(0.55, options).signal


def test_names_that_the_pictures_do_not_move_are_noise():
    questions = photos(20, choices=tuple(COLOURS))
    assert "no better than chance" in flat_noise(questions, {q.id: {"A": 0.255, "B": 0.25} for q in questions})
    assert flat_noise(questions, {q.id: {"A": 0.4, "B": 0.2} for q in questions}) is None
