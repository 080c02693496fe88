"""The collapse guard. It compares the model with its own start, on the training questions, and sees no labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ttrl.data.types import Question
from ttrl.processes import spread
from ttrl.rewards.vote import majority_vote
from ttrl.rollouts.policy import Policy, shown_letter
from ttrl.rollouts.types import GREEDY, Rollout, Variant
from ttrl.rollouts.wording import can_be_named

PROBE_QUESTIONS = 32
_MAX_ORDERS = 4
_MIN_QUESTIONS_MOVED = 2.5  # a change counts only if it amounts to more questions than this


@dataclass(frozen=True)
class Vitals:
    questions: int
    rotated: int  # how many of them were asked in several orders
    unreadable: float
    # These two count readable replies only, so that learning the format raises no alarm.
    top_answer: float  # the share of questions that get the commonest answer
    top_letter: float  # the share of rotated replies with the commonest letter; 1/options if there is no bias
    consistency: float  # the share of a question's orders that give its commonest option


def probe(policy: Policy, questions: Sequence[Question]) -> Vitals:
    """Greedy answers on the standard path. A list is shown in several orders, whether or not training rotates it."""
    policy = replace(policy, wording=replace(policy.wording, closed=False))  # a ranked letter is never unreadable

    def ask(share: Sequence[Question]) -> list[list[Rollout]]:
        pools = policy.sample(share, [[Variant(shift=s, sampling=GREEDY) for s in _shifts(policy, q)] for q in share])
        return [[] if q.id in policy.engine.lost else pool for q, pool in zip(share, pools, strict=True)]

    questions = questions[:PROBE_QUESTIONS]
    asked = [(question, pool) for question, pool in zip(questions, spread(ask, questions), strict=True) if pool]
    return vitals([question for question, _ in asked], [pool for _, pool in asked])


def _shifts(policy: Policy, question: Question) -> list[int]:
    options = len(question.choices) if not policy.wording.by_name(question) and question.can_rotate else 1
    orders = min(options, _MAX_ORDERS)
    return [number * options // orders for number in range(orders)]


def vitals(questions: Sequence[Question], pools: Sequence[Sequence[Rollout]]) -> Vitals:
    answers: Counter[str] = Counter()
    letters: Counter[str] = Counter()
    agreements = []
    for question, pool in zip(questions, pools, strict=True):
        result = majority_vote(pool)
        if result.winner is not None:
            # An option that rotates is known by its text; one that cannot, by its letter.
            rotates = can_be_named(question) or question.can_rotate
            answers[question.choices[question.letters.index(result.winner)] if rotates else result.winner] += 1
        if len(pool) > 1:
            agreements.append(result.agreement)
            for rollout in pool:
                if rollout.answer:
                    letters[shown_letter(question, rollout.answer, rollout.shift)] += 1
    return Vitals(
        questions=len(questions),
        rotated=len(agreements),
        unreadable=sum(sum(r.answer is None for r in pool) / len(pool) for pool in pools) / max(1, len(pools)),
        top_answer=max(answers.values(), default=0) / max(1, answers.total()),
        top_letter=max(letters.values(), default=0) / max(1, letters.total()),
        consistency=sum(agreements) / max(1, len(agreements)),
    )


def is_clearly_healthy(start: Vitals, now: Vitals) -> bool:
    """A collapse is under way before it crosses a limit, so an adapter to fall back on must be well inside them."""
    return diagnose(start, now, tolerance=0.5) is None


def diagnose(start: Vitals, now: Vitals, tolerance: float = 1.0) -> str | None:
    """Why training must stop, or None."""

    def moved(change: float, limit: float, questions: int) -> bool:
        return change > tolerance * max(limit, _MIN_QUESTIONS_MOVED / max(1, questions))

    if moved(now.unreadable - start.unreadable, 0.2, now.questions):
        return f"unreadable replies rose from {start.unreadable:.0%} to {now.unreadable:.0%}"
    if moved(now.top_letter - start.top_letter, 0.125, now.rotated):
        return f"one letter rose from {start.top_letter:.0%} to {now.top_letter:.0%} of replies, whatever the order"
    if moved(start.consistency - now.consistency, 0.125, now.rotated):
        return f"consistency under rotation fell from {start.consistency:.0%} to {now.consistency:.0%}"
    # Relative to the start, so that an answer that really is the commonest raises no alarm.
    if now.top_answer >= 0.75 and moved(now.top_answer - start.top_answer, 0.3, now.questions):
        return f"one answer spread from {start.top_answer:.0%} to {now.top_answer:.0%} of the questions"
    return None
