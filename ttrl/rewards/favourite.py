"""Keeps a favourite answer from winning every vote, on questions whose options do not rotate."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ttrl.data.types import Question

_ByQuestion = dict[str, dict[str, float]]  # by question, each answer's share of a pool

_MIN_QUESTIONS = 5


class Favourites:
    """Discounts a vote by how far its answer is over-represented on the other questions.

    A letter that is only a position should be no commoner than any other. An answer with a meaning of its own may
    really be the commonest, so it is held to its share of the first pools.
    """

    def __init__(self, questions: Sequence[Question], state: Mapping[str, _ByQuestion] | None = None) -> None:
        self._names = {question.id for question in questions}
        option_lists = Counter(question.choices for question in questions)
        self._positional = {
            question.id
            for question in questions
            if question.options_in_image or (question.choices and 2 * option_lists[question.choices] <= len(questions))
        }
        self.state = dict(state or {"first": {}, "latest": {}})

    def observe(self, question: Question, shares: dict[str, float]) -> None:
        if question.id in self._names:
            self.state["latest"][question.id] = shares
            self.state["first"].setdefault(question.id, shares)

    def weights(self, question: Question, answers: Iterable[str | None]) -> list[float]:
        others = [name for name in self.state["latest"] if name != question.id]
        applies = question.id in self._names and len(others) >= _MIN_QUESTIONS
        return [self._weight(question, answer, others) if answer and applies else 1.0 for answer in answers]

    def _weight(self, question: Question, answer: str, others: Sequence[str]) -> float:
        now, fair = (sum(self.state[when][name].get(answer, 0.0) for name in others) for when in ("latest", "first"))
        if question.id in self._positional:
            fair = len(others) / len(question.choices)
        return min(1.0, (fair + 1) / (now + 1))
