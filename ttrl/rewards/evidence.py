"""What the model says of one question, for the wide vote: as asked, by name, in a caption, and how it looks."""

import base64
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial

import numpy
from scipy.special import log_softmax

from ttrl.data.types import Question
from ttrl.journal import Row
from ttrl.models.prompts import plain_picture
from ttrl.rewards.vote import vote
from ttrl.rollouts.options import Menu, caption_menu, menu
from ttrl.rollouts.paths import STANDARD, LayerPath
from ttrl.rollouts.policy import Odds, Policy
from ttrl.rollouts.types import Rollout, Variant
from ttrl.rollouts.wording import BY_NAME, Wording, suits_names

PARTS = ("names", "caption", "blank", "neighbours")
LEAST_NEIGHBOURHOOD = 40  # among fewer photos, the nearest are too seldom of the same class
LEAST_CAPTIONS = 10  # fewer cannot show whether captions have a bearing on the question
_BLANKS = ("white", "grey", "black")
_BLANK_SIDE = 448
_LEAST_REPEATS = 5
_UNSEEN = 0.25  # the votes that an option is given for not having been drawn

Asking = Callable[[Question], Menu]


@dataclass(frozen=True)
class Evidence:
    own: numpy.ndarray | None = None  # log-likelihood of each option, as the question is asked
    blank: numpy.ndarray | None = None  # of its name on a blank picture
    names: numpy.ndarray | None = None  # of its name, where the question is asked by letter
    look: numpy.ndarray | None = None
    caption: numpy.ndarray | None = None  # of its name in a caption, less the same on a blank picture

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
        tests = self.asks_names, self.asks_caption, self.asks_blank, self.asks_neighbours
        return [part for part, test in zip(PARTS, tests, strict=True) if any(map(test, questions))]

    def asks_names(self, question: Question) -> bool:
        is_lettered = bool(question.images) and not self.wording.by_name(question)
        return "names" in self.parts and is_lettered and suits_names(question)

    def asks_caption(self, question: Question) -> bool:
        has_names = bool(question.images) and (self.wording.by_name(question) or self.asks_names(question))
        return "caption" in self.parts and has_names and self._repeats[question.text] >= LEAST_CAPTIONS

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
        self._by_name = partial(menu, policy.engine.prompter, BY_NAME)
        self._in_a_caption = partial(caption_menu, policy.engine.prompter)
        self._blanks: dict[object, dict[object, float]] = {}

    def poll(
        self, questions: Sequence[Question], variants: Sequence[Sequence[Variant]], voters_from: int = 0
    ) -> tuple[list[list[Rollout]], list[Evidence]]:
        menus = self._menus([question for question, pool in zip(questions, variants, strict=True) if pool])
        pools, odds = self._policy.poll(questions, variants, list(menus.values()))
        return pools, self._gather(
            questions, [pool[voters_from:] or pool for pool in pools], dict(zip(menus, odds, strict=True))
        )

    def add_to(self, questions: Sequence[Question], pools: Sequence[Sequence[Rollout]]) -> list[Evidence]:
        menus = self._menus(questions)
        odds = self._policy.poll([], [], list(menus.values()))[1]
        return self._gather(questions, pools, dict(zip(menus, odds, strict=True)))

    def _menus(self, questions: Sequence[Question]) -> dict[tuple[str, str], tuple[Question, Menu]]:
        """By question and part."""
        parts: list[tuple[str, Callable[[Question], bool], Asking]] = [
            ("names", self._consultation.asks_names, self._by_name),
            ("caption", self._consultation.asks_caption, self._in_a_caption),
        ]
        return {(q.id, part): (q, ask(q)) for q in questions for part, is_asked, ask in parts if is_asked(q)}

    def _gather(
        self, questions: Sequence[Question], pools: Sequence[Sequence[Rollout]], odds: dict[tuple[str, str], Odds]
    ) -> list[Evidence]:
        found = []
        for question, pool in zip(questions, pools, strict=True):
            look = self._policy.embed(question) if pool and self._consultation.asks_neighbours(question) else None
            if not (pool and question.choices) or question.id in self._policy.engine.lost:
                found.append(Evidence())
                continue
            names, caption = (odds.get((question.id, part)) for part in ("names", "caption"))
            paths = [] if names else list(dict.fromkeys(rollout.request.path for rollout in pool if rollout.request))
            has_blank = self._consultation.asks_blank(question)
            found.append(
                Evidence(
                    own=self._own(question, pool),
                    blank=self._blank(question, self._by_name, paths or [STANDARD]) if has_blank else None,
                    names=numpy.array(names) if names else None,
                    look=look,
                    caption=caption - self._blank(question, self._in_a_caption, [STANDARD]) if caption else None,
                )
            )
        return found

    def _own(self, question: Question, pool: Sequence[Rollout]) -> numpy.ndarray:
        ranked = numpy.array(list({(r.path, r.shift): r.odds for r in pool if r.odds}.values()))
        if not len(ranked):
            shares = vote(pool).shares
            return numpy.log([shares.get(letter, 0.0) + _UNSEEN / len(pool) for letter in question.letters])
        # A mean of logarithms: over the orders, a liking for one position then cancels.
        return (ranked if self._policy.wording.by_name(question) else log_softmax(ranked, axis=1)).mean(0)

    def _blank(self, question: Question, ask: Asking, paths: Sequence[LayerPath]) -> numpy.ndarray:
        shown, count = ask(question), len(question.images)
        options = shown.by_option()
        known = [self._blanks.setdefault((ask, shown.chat.turns, count, path), {}) for path in paths]
        if any(option not in values for values in known for option in options):
            blanks = [
                replace(question, id=f"<{colour}>", images=(plain_picture(colour, _BLANK_SIDE, _BLANK_SIDE),) * count)
                for colour in _BLANKS
            ]
            odds = self._policy.rank((blank, ask(blank), path) for path in paths for blank in blanks)
            for values, means in zip(known, numpy.reshape(odds, (len(paths), len(blanks), -1)).mean(1), strict=True):
                values.update(zip(options, means.tolist(), strict=True))
        return numpy.mean([[values[option] for option in options] for values in known], axis=0)
