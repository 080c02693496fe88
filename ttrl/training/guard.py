"""The collapse guard. It compares the model with its own start, on the training questions, and sees no labels."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ttrl.answers.values import parse_number
from ttrl.data.types import Question
from ttrl.processes import spread
from ttrl.rewards.vote import majority_vote
from ttrl.rollouts.policy import Policy, shown_letter
from ttrl.rollouts.types import GREEDY, Rollout, Variant
from ttrl.rollouts.wording import can_be_named

PROBE_QUESTIONS = 32
_MAX_ORDERS = 4
_MIN_QUESTIONS_MOVED = 2.5  # a change counts only if it amounts to more questions than this
_MANY_QUESTIONS = 7  # fewer with one answer, or one kind of answer, show no drift
_LETTER = "the letter "


@dataclass(frozen=True)
class Vitals:
    questions: int
    rotated: int  # how many of them were asked in several orders
    unreadable: float
    # These two count readable replies only, so that learning the format raises no alarm.
    top_answer: float  # the share of questions that get the commonest answer
    top_letter: float  # the share of rotated replies with the commonest letter; 1/options if there is no bias
    consistency: float  # the share of a question's orders that give its commonest option
    counts: dict[str, float] = field(default_factory=dict)  # of each answer's questions, and each letter's
    due: dict[str, float] = field(default_factory=dict)  # what each would get if all were equally common
    voted: dict[str, float] = field(default_factory=dict)  # what each answer gets in the first vote, if there is one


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
    letters: dict[str, float] = defaultdict(float)
    fair: dict[str, float] = defaultdict(float)
    agreements = []
    for question, pool in zip(questions, pools, strict=True):
        result = majority_vote(pool)
        if result.winner is not None:
            answers[known_as(question, result.winner)] += 1
            rivals = question.letters or (("yes", "no") if result.winner in ("yes", "no") else ())
            for rival in rivals:
                fair[known_as(question, rival)] += 1 / len(rivals)
        if len(pool) > 1:
            agreements.append(result.agreement)
            for rollout in pool:
                if rollout.answer:
                    letters[_LETTER + shown_letter(question, rollout.answer, rollout.shift)] += 1 / len(pool)
                    for letter in question.letters:
                        fair[_LETTER + letter] += 1 / len(pool) / len(question.letters)
    return Vitals(
        questions=len(questions),
        rotated=len(agreements),
        unreadable=sum(sum(r.answer is None for r in pool) / len(pool) for pool in pools) / max(1, len(pools)),
        top_answer=max(answers.values(), default=0) / max(1, answers.total()),
        top_letter=max(letters.values(), default=0) / (sum(letters.values()) or 1),
        consistency=sum(agreements) / max(1, len(agreements)),
        counts={**answers, **letters},
        due={name: count for name, count in fair.items() if count >= _MANY_QUESTIONS},
    )


def known_as(question: Question, answer: str) -> str:
    """An option that rotates is known by its text; one that cannot, by its letter."""
    rotates = question.choices and (can_be_named(question) or question.can_rotate)
    return question.choices[question.letters.index(answer)] if rotates else answer


def with_the_vote(start: Vitals, winners: Sequence[str]) -> Vitals:
    """To move towards the first vote is no collapse, also where that finds one answer commonest."""
    commonest = max((voted := Counter(winners)).values()) / len(winners)
    due = {name: fair if name.startswith(_LETTER) else min(fair, voted[name]) for name, fair in start.due.items()}
    return replace(start, top_answer=max(start.top_answer, commonest), due=due, voted=dict(voted))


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
        return f"consistency across option orders fell from {start.consistency:.0%} to {now.consistency:.0%}"
    # Relative to the start, so that an answer that really is the commonest raises no alarm.
    if now.top_answer >= 0.75 and moved(now.top_answer - start.top_answer, 0.3, now.questions):
        return f"one answer spread from {start.top_answer:.0%} to {now.top_answer:.0%} of the questions"
    for name, due in start.due.items():
        had, has = start.counts.get(name, 0), now.counts.get(name, 0)
        least = _MIN_QUESTIONS_MOVED if name.startswith(_LETTER) else _MANY_QUESTIONS  # a letter is seen in each order
        if min(had, due) >= least and min(had, due) - has > tolerance * 2 / 3 * min(had, due):
            what = name if name.startswith(_LETTER) else "one answer"  # a card is published, so it quotes no answer
            return f"{what} is being abandoned: it fell from {had:.0f} to {has:.0f} of {now.questions} questions"
    first, voted, last = map(_top_number, (start.counts, start.voted, now.counts))
    if last >= 0.75 and last - (first := max(first, voted) or 1) > tolerance * 0.3:
        return f"one number spread from {first:.0%} to {last:.0%} of the answers that are numbers"
    return None


def _top_number(counts: Mapping[str, float]) -> float:
    numbers = [count for answer, count in counts.items() if parse_number(answer) is not None]
    return max(numbers) / sum(numbers) if sum(numbers) >= _MANY_QUESTIONS else 0.0
