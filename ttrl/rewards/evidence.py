"""What the model says of one question, for the wide vote: as asked, by name, on a blank picture, and how it looks."""

import base64
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace

import numpy
from scipy.special import log_softmax

from ttrl.data.types import Question
from ttrl.journal import Row
from ttrl.models.prompts import plain_picture
from ttrl.rewards.vote import vote
from ttrl.rollouts.options import menu
from ttrl.rollouts.paths import STANDARD, LayerPath
from ttrl.rollouts.policy import Odds, Policy
from ttrl.rollouts.types import Rollout, Variant
from ttrl.rollouts.wording import BY_NAME, Wording, suits_names

PARTS = ("names", "blank", "neighbours")
LEAST_NEIGHBOURHOOD = 40  # among fewer photos, the nearest are too seldom of the same class
_BLANKS = ("white", "grey", "black")
_BLANK_SIDE = 448
_LEAST_REPEATS = 5
_UNSEEN = 0.25  # the votes that an option is given for not having been drawn


@dataclass(frozen=True)
class Evidence:
    own: numpy.ndarray | None = None  # log-likelihood of each option, as the question is asked
    blank: numpy.ndarray | None = None  # of its name on a blank picture
    names: numpy.ndarray | None = None  # of its name, where the question is asked by letter
    look: numpy.ndarray | None = None

    def to_row(self) -> Row:
        present = {name: value for name, value in vars(self).items() if value is not None}
        return {name: base64.b64encode(value.astype("<f4").tobytes()).decode() for name, value in present.items()}

    @classmethod
    def from_row(cls, row: Row) -> "Evidence":
        return cls(
            **{f.name: numpy.frombuffer(base64.b64decode(row[f.name]), "<f4") for f in fields(cls) if f.name in row}
        )


class Consultation:
    """Which parts of the vote each question of a set gets. A part stands down where it cannot help."""

    def __init__(self, parts: Collection[str], wording: Wording, questions: Sequence[Question]) -> None:
        self.parts, self.wording = parts, wording
        self._repeats = Counter(question.text for question in questions if question.images and question.choices)

    def used(self, questions: Sequence[Question]) -> list[str]:
        tests = dict(zip(PARTS, (self.asks_names, self.asks_blank, self.asks_neighbours), strict=True))
        return [part for part, test in tests.items() if any(map(test, questions))]

    def asks_names(self, question: Question) -> bool:
        is_lettered = bool(question.images) and not self.wording.by_name(question)
        return "names" in self.parts and is_lettered and suits_names(question)

    def asks_blank(self, question: Question) -> bool:
        if "blank" not in self.parts or not question.images:
            return False
        # A question of its own may hold the answer in its words, and the blank picture would take that out too.
        is_repeated = self._repeats[question.text] >= min(_LEAST_REPEATS, self._repeats.total())
        return self.asks_names(question) or (self.wording.by_name(question) and is_repeated)

    def asks_neighbours(self, question: Question) -> bool:
        has_names = bool(question.images) and suits_names(question)
        return "neighbours" in self.parts and has_names and self._repeats[question.text] >= LEAST_NEIGHBOURHOOD


class Witness:
    """Gathers evidence from a policy. It remembers the blank pictures, so make a new one when the weights change."""

    def __init__(self, policy: Policy, consultation: Consultation) -> None:
        self._policy, self._consultation = policy, consultation
        self._blanks: dict[tuple[str, int, LayerPath], dict[str, float]] = {}

    def poll(
        self, questions: Sequence[Question], variants: Sequence[Sequence[Variant]]
    ) -> tuple[list[list[Rollout]], list[Evidence]]:
        named = [q for q, pool in zip(questions, variants, strict=True) if pool and self._consultation.asks_names(q)]
        pools, odds = self._policy.poll(questions, variants, named)
        return pools, self._gather(questions, pools, dict(zip((q.id for q in named), odds, strict=True)))

    def add_to(self, questions: Sequence[Question], pools: Sequence[Sequence[Rollout]]) -> list[Evidence]:
        named = list(filter(self._consultation.asks_names, questions))
        odds = self._policy.poll([], [], named)[1]
        return self._gather(questions, pools, dict(zip((q.id for q in named), odds, strict=True)))

    def _gather(
        self, questions: Sequence[Question], pools: Sequence[Sequence[Rollout]], names: dict[str, Odds]
    ) -> list[Evidence]:
        found = []
        for question, pool in zip(questions, pools, strict=True):
            look = self._policy.embed(question) if pool and self._consultation.asks_neighbours(question) else None
            if not (pool and question.choices) or question.id in self._policy.engine.lost:
                found.append(Evidence())
                continue
            paths = (
                [STANDARD] if question.id in names else list(dict.fromkeys(r.request.path for r in pool if r.request))
            )
            blank = self._blank(question, paths or [STANDARD]) if self._consultation.asks_blank(question) else None
            by_name = numpy.array(names[question.id]) if question.id in names else None
            found.append(Evidence(self._own(question, pool), blank, by_name, look))
        return found

    def _own(self, question: Question, pool: Sequence[Rollout]) -> numpy.ndarray:
        ranked = numpy.array(list({(r.path, r.shift): r.odds for r in pool if r.odds}.values()))
        if not len(ranked):
            shares = vote(pool).shares
            return numpy.log([shares.get(letter, 0.0) + _UNSEEN / len(pool) for letter in question.letters])
        # A mean of logarithms: over the orders, a liking for one position then cancels.
        return (ranked if self._policy.wording.by_name(question) else log_softmax(ranked, axis=1)).mean(0)

    def _blank(self, question: Question, paths: Sequence[LayerPath]) -> numpy.ndarray:
        known = [self._blanks.setdefault((question.text, len(question.images), path), {}) for path in paths]
        if any(choice not in values for values in known for choice in question.choices):
            blanks = [
                replace(question, id=f"<{colour}>", images=(plain_picture(colour, _BLANK_SIDE, _BLANK_SIDE),) * count)
                for colour in _BLANKS
                for count in [len(question.images)]
            ]
            prompter = self._policy.engine.prompter
            odds = self._policy.rank((q, menu(prompter, BY_NAME, q), path) for path in paths for q in blanks)
            for values, means in zip(known, numpy.reshape(odds, (len(paths), len(blanks), -1)).mean(1), strict=True):
                values.update(zip(question.choices, means.tolist(), strict=True))
        return numpy.mean([[values[choice] for choice in question.choices] for values in known], axis=0)
