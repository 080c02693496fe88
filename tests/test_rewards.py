"""The vote, the rewards, the protection from a favourite answer, and the guard's diagnosis."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import plain
import pytest
from conftest import COLOURS
from hypothesis import given
from hypothesis import strategies as st
from plain import ScriptedEngine, pool_of, shown_letter

from ttrl.data.types import Question
from ttrl.rewards import functions
from ttrl.rewards.favourite import Favourites
from ttrl.rewards.vote import majority_vote
from ttrl.rollouts.types import Pool, Reply, Rollout
from ttrl.training import guard
from ttrl.training.loop import Visit

QUESTION = Question("q", "What colour?", (), tuple(COLOURS), "choice")
QUESTIONS = [replace(QUESTION, id=str(number)) for number in range(20)]
POOLS = st.lists(st.tuples(st.sampled_from([None, "A", "B", "C"]), st.integers(-3, 0)), min_size=1).map(
    lambda rows: [Rollout("q", "", answer, logprob=logprob) for answer, logprob in rows]
)


def test_blanks_never_win_and_come_last():
    pool = pool_of(*[None] * 5, "B", "B", "C")
    assert (majority_vote(pool).winner, majority_vote(pool).agreement) == ("B", 0.25)
    for reward in (functions.majority, functions.frequency):
        blank, *_, winner, loser = reward(QUESTION, pool)
        assert blank < loser < winner
    assert majority_vote(pool_of(None, None)).winner is None


def test_a_tie_goes_to_the_most_confident_rollout():
    assert (
        majority_vote(pool_of("A", "A", logprob=-1) + pool_of("B", logprob=-5) + pool_of("B", logprob=-0.5)).winner
        == "B"
    )


@given(POOLS, st.lists(st.sampled_from("ABC")))
def test_forced_answers_never_overturn_written_ones(pool, forced):
    repaired = pool_of(*forced, repaired=True)
    assert majority_vote(pool + repaired).winner == (majority_vote(pool).winner or majority_vote(repaired).winner)


def test_equal_answers_share_a_vote():
    assert functions.majority(QUESTION, pool_of("3", "3", "0.5", "1/2", r"\frac{1}{2}")) == [0, 0, 1, 1, 1]


@given(POOLS, st.randoms(use_true_random=False))
def test_the_vote_elects_a_commonest_answer_in_any_order(pool, random):
    counts, result = Counter(rollout.answer for rollout in pool if rollout.answer), majority_vote(pool)
    assert counts[result.winner] == max(counts.values(), default=0)
    assert result.agreement == pytest.approx(counts[result.winner] / len(pool))
    assert majority_vote(random.sample(pool, len(pool))).winner == result.winner


def test_frequency_ranks_the_minorities_and_the_gate_skips_weak_majorities():
    pool = pool_of("A", "A", "A", "B", "B", "C")
    assert functions.frequency(QUESTION, pool) == pytest.approx([3 / 6] * 3 + [2 / 6] * 2 + [1 / 6])
    assert functions.gated(QUESTION, pool, 0.5) == [0] * 6
    assert functions.gated(QUESTION, pool, 0.4) == [1, 1, 1, 0, 0, 0]


def sampler(script):
    return plain.policy(ScriptedEngine(script))


def test_rotation_votes_on_the_option_and_not_on_its_letter():
    def group(script):
        return plain.loop_of(sampler(script), Pool(4, rotate=True)).groups([Visit(QUESTION, 0)])

    (knows,) = group(lambda request: shown_letter(request, "blue"))
    assert len({r.text for r in knows.rollouts}) == 4 and {r.answer for r in knows.rollouts} == {"C"}
    assert not knows.has_signal
    assert majority_vote(group(lambda request: "A")[0].rollouts).agreement == 0.25


def test_only_the_letter_is_trained_on_where_a_direct_reply_opens_with_it():
    words = ["B", ".", "A", "red", "Answer:"]
    replies = (Reply(" ".join(words[at] for at in ids), ids) for ids in [(0, 1), (2, 3), (4, 0), (1, 1)])
    engine = ScriptedEngine(lambda _: next(replies))
    engine.prompter.tokenizer = SimpleNamespace(decode=lambda ids: words[ids[0]])
    loop = plain.loop_of(plain.policy(engine), Pool(4))
    (group,) = loop.groups([Visit(question := replace(QUESTION, choices=("blue", "green", "red")), 0)])
    assert [(r.answer, len(loop.policy.answer_ids(question, r))) for r in group.rollouts] == [
        ("B", 1),
        ("C", 2),
        ("B", 2),
        (None, 2),
    ]


def test_the_frozen_model_outvotes_the_policy():
    replies = iter("AAAB")
    loop = plain.loop_of(sampler(lambda _: next(replies)), Pool(4), functions.frozen, sampler(lambda _: "B"))
    assert [rollout.reward for rollout in loop.groups([Visit(QUESTION, 0)])[0].rollouts] == [0, 0, 0, 1, *[None] * 4]


def balanced_winner(questions, *epochs):
    favourites = Favourites(questions)
    for answers in epochs:
        for question, answer in zip(questions, answers, strict=True):
            favourites.observe(question, {answer: 1.0})
    pool = pool_of(*"AAAABB")
    return majority_vote([replace(r, weight=favourites.weights(questions[0], [r.answer])[0]) for r in pool]).winner


def test_a_favourite_is_discounted_but_a_class_that_really_is_commonest_is_not():
    in_image = [replace(question, choices=tuple("ABCD")) for question in QUESTIONS]
    skewed, even = "A" * 17 + "BCD", "ABCD" * 5
    assert balanced_winner(in_image, skewed) == "B"
    assert balanced_winner(in_image, even) == "A"
    for questions in (QUESTIONS, [replace(question, choices=()) for question in QUESTIONS]):
        assert balanced_winner(questions, skewed, skewed) == "A"
        assert balanced_winner(questions, even, skewed) == "B"


def knowing(truth, otherwise=None, share=0.0):
    """A model that knows `truth(number)`, except on a share of the questions."""

    def script(request):
        number = int(request.question_id)
        return otherwise(request) if number < 20 * share else shown_letter(request, truth(number))

    return guard.probe(sampler(script), QUESTIONS)


def spread_out(number):
    return COLOURS[number % 4]


@pytest.mark.parametrize(
    ("drift", "reason"),
    [
        (lambda request: "", "unreadable replies rose"),
        (lambda request: "D", "one letter rose"),
        (lambda request: "ABCD"[int(request.question_id) % 4], "consistency across option orders fell"),
        (lambda request: shown_letter(request, "red"), "one answer spread"),
    ],
)
def test_the_guard_names_each_collapse_and_ignores_one_question(drift, reason):
    start = knowing(spread_out)
    assert reason in guard.diagnose(start, knowing(spread_out, drift, 0.8))
    assert guard.diagnose(start, knowing(spread_out, drift, 0.05)) is None
    assert guard.diagnose(knowing(spread_out, drift, 0.8), start) is None


def test_the_guard_leaves_data_alone_on_which_one_answer_is_commonest():
    start = knowing(lambda number: "red" if number < 14 else "blue", lambda request: "A", 0.2)
    assert guard.diagnose(start, knowing(lambda number: "red" if number < 18 else "blue")) is None
