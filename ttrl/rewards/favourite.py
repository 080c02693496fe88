"""Keeps a favourite answer from winning every vote, on questions whose options cannot rotate."""

from collections import Counter
from collections.abc import Sequence

from ttrl.data.types import Question
from ttrl.rollouts.types import Rollout

_MIN_QUESTIONS = 5


class Favourites:
    """Discounts a vote by how far its answer is over-represented on the other questions."""

    def __init__(
        self, first: dict[str, dict[str, float]] | None = None, latest: dict[str, dict[str, float]] | None = None
    ):
        self.first = first or {}  # by question: each answer's share of its first pool
        self.latest = latest or {}

    def observe(self, question: Question, rollouts: Sequence[Rollout]) -> None:
        if not question.can_rotate:
            counts = Counter(rollout.answer for rollout in rollouts if rollout.answer)
            self.latest[question.id] = {answer: count / len(rollouts) for answer, count in counts.items()}
            self.first.setdefault(question.id, self.latest[question.id])

    def weigh(self, question: Question, rollouts: Sequence[Rollout]) -> None:
        others = [name for name in self.latest if name != question.id]
        if question.can_rotate or len(others) < _MIN_QUESTIONS:
            return
        for rollout in rollouts:
            if rollout.answer:
                rollout.weight *= self._weight(question, rollout.answer, others)

    def _weight(self, question: Question, answer: str, others: Sequence[str]) -> float:
        now = sum(self.latest[name].get(answer, 0.0) for name in others)
        fair = sum(self.first[name].get(answer, 0.0) for name in others)
        if question.choices:
            fair = len(others) / len(question.choices)
        return min(1.0, (fair + 1) / (now + 1))
