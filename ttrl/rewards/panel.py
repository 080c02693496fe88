"""The holding of a vote: the panel asks each voter, what they say is saved, and `combine` concludes."""

import base64
import copy
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy
from scipy.special import log_softmax

from ttrl.data.types import OTHERWISE, Question
from ttrl.errors import UserError
from ttrl.journal import EVIDENCE, Batches, Journal, Row, Work
from ttrl.models.paths import STANDARD, LayerPath
from ttrl.models.prompts import Chat, plain_picture
from ttrl.plugins import declares, traits_of
from ttrl.predictions import option_named
from ttrl.processes import from_main
from ttrl.rewards.combine import (
    LOOKS,
    NEIGHBOURS,
    NONE,
    POOL,
    Said,
    combine,
)
from ttrl.rewards.proposals import CANDIDATES, Proposals
from ttrl.rewards.vote import Vote, majority_vote
from ttrl.rollouts.policy import Policy
from ttrl.rollouts.types import Rollout, Variant
from ttrl.rollouts.wording import (
    OptionPrompt,
    Wording,
)

Scores = Iterable[Any]  # for each question: its candidates' log-scores, or one answer, or None where it cannot help
TEACHER, SURVEY, AFTER, EVALUATION = "teacher", "survey", "after", "eval"  # phases of evidence.jsonl
Voter = Callable[..., Scores]
Candidates = Sequence[tuple[str, ...]]
Draw = Callable[[], Sequence[Sequence[Rollout]]]
_ODDS_ON_AN_ANSWER = 9  # from a voter that gives no scores, before it is weighed
_BLANKS, _BLANK_SIDE = ("white", "grey", "black"), 448
_UNSEEN = 0.25  # the votes that an option is given for not having been drawn
_LOWEST = -100.0  # below a voter's best score: what stands for minus infinity


class Contrast(NamedTuple):
    """What a contrastive model says of a question."""

    scores: numpy.ndarray
    looks: numpy.ndarray
    none: numpy.ndarray | None  # one score, for no listed class


@dataclass(frozen=True)
class VoterTraits:
    applies: Callable[["Panel", Question], bool] = lambda panel, question: True  # judged before any model is loaded
    on_open: bool = True  # it scores the candidates of open questions too
    proposes: Callable[["Panel", Question], list[Chat]] = lambda panel, question: []  # whose replies are candidates
    needs: str | None = None  # of the engine's `Offers`
    takes_panel: bool = False  # as a third argument. Its `policy` is the model


voter = declares(VoterTraits)


class Panel:
    """The voters on a set of questions. Each is asked only where it applies."""

    policy: Policy

    def __init__(self, voters: Mapping[str, Voter], wording: Wording, questions: Sequence[Question]) -> None:
        self.voters, self.wording = voters, wording
        self.repeats = Counter(question.text for question in questions if question.images and question.choices)
        self.has_open = any(question.is_open for question in questions)
        self.pools: dict[str, Sequence[Rollout]] = {}
        self._blanks: dict[object, dict[object, float]] = {}
        self._proposals: Proposals | None = None

    def asks(self, name: str, question: Question) -> bool:
        traits = traits_of(self.voters[name], VoterTraits) if name in self.voters else None
        return bool(traits and (traits.on_open or not question.is_open) and traits.applies(self, question))

    def used(self, questions: Sequence[Question]) -> list[str]:
        return [name for name in self.voters if any(self.asks(name, question) for question in questions)]

    def on(self, policy: Policy, journal: Journal | None = None) -> "Panel":
        """It remembers the blank pictures, so seat it anew when the weights change.

        Open questions are voted on only with a `journal`, which has what was proposed so far.
        """
        seated = copy.copy(self)
        seated.policy, seated._blanks = policy, {}
        seated._proposals = Proposals.of(journal) if journal and self.has_open and self.wording.opens else None
        return seated

    def hear(self, questions: Sequence[Question], draw: Draw) -> dict[str, dict[str, numpy.ndarray]]:
        """What each voter says of each question, whose pool `draw` gives.

        The voters' results are read only after that, so one pass over an image serves them all.
        """
        draw = functools.cache(draw)
        if self._proposals:
            questions = self._proposals.gather(self.policy, questions, self._proposing, draw)
        asked = {name: [q for q in questions if q.choices and self.asks(name, q)] for name in self.voters}
        scores = {name: self._ask(name, some) for name, some in asked.items() if some}
        self.pools = dict(zip((question.id for question in questions), draw(), strict=True))
        if self._proposals and self.wording.is_direct:  # its paths score the candidates, as they would options
            ranked = [question for question in questions if question.proposed]
            variants = [[Variant(path) for path in self.paths(question)] for question in ranked]
            self.pools |= zip((question.id for question in ranked), self.policy.sample(ranked, variants), strict=True)
        said = {q.id: {POOL: self._pool(q)} for q in questions if q.choices and self.pools[q.id]}
        for name, given in scores.items():
            for question, row in zip(asked[name], one_for_each(name, asked[name], given), strict=True):
                said.get(question.id, {}).update(as_said(name, question, row))
        return said

    def poll(self, phase: str, questions: Sequence[Question], draw: Draw) -> list[Row]:
        said, found = self.hear(questions, draw), self._proposals.candidates if self._proposals else {}
        rows = (evidence_row(question, phase, said.get(question.id, {})) for question in questions)
        return [row | ({CANDIDATES: found[name]} if (name := row["question_id"]) in found else {}) for row in rows]

    def _proposing(self, question: Question) -> list[Chat]:
        return [chat for one in self.voters.values() for chat in traits_of(one, VoterTraits).proposes(self, question)]

    def paths(self, question: Question) -> list[LayerPath]:
        pool = self.pools[question.id]
        return list(dict.fromkeys(rollout.request.path for rollout in pool if rollout.request)) or [STANDARD]

    def _ask(self, name: str, questions: Sequence[Question]) -> Scores:
        function = self.voters[name]
        return function(
            questions, [q.choices for q in questions], *[self] * traits_of(function, VoterTraits).takes_panel
        )

    def _pool(self, question: Question) -> numpy.ndarray:
        pool = self.pools[question.id]
        ranked = numpy.array(list({(r.path, r.shift): r.option_logprobs for r in pool if r.option_logprobs}.values()))
        if not len(ranked):
            vote = majority_vote(pool)
            shares = [vote.shares.get(vote.candidate(letter) or "", 0.0) for letter in question.letters]
            return numpy.log(numpy.add(shares, _UNSEEN / len(pool)))
        # A mean of logarithms: over the orders, a liking for one position then cancels.
        return (ranked if self.wording.by_name(question) else log_softmax(ranked, axis=1)).mean(0)

    def on_blanks(self, question: Question, prompt: OptionPrompt, paths: Sequence[LayerPath]) -> numpy.ndarray:
        """Each option's mean log-probability with blank pictures in place of the question's."""
        options, count = prompt.by_option(), len(question.images)
        known = [self._blanks.setdefault((replace(prompt.chat, images=()), count, path), {}) for path in paths]
        if any(option not in values for values in known for option in options):
            chats = {
                c: replace(prompt.chat, images=(plain_picture(c, _BLANK_SIDE, _BLANK_SIDE),) * count) for c in _BLANKS
            }
            blanks = [(replace(question, id=f"<{c}>"), replace(prompt, chat=chat)) for c, chat in chats.items()]
            asked = [[self.policy.rank(*blank, path) for blank in blanks] for path in paths]
            for values, results in zip(known, asked, strict=True):
                values.update(zip(options, numpy.mean([result() for result in results], 0).tolist(), strict=True))
        return numpy.mean([[values[option] for option in options] for values in known], axis=0)


def one_for_each(name: str, questions: Sequence[Question], given: Scores) -> list[Any]:
    rows = list(given) if isinstance(given, Iterable) else []
    if len(rows) != len(questions):
        raise UserError(f"The voter {name} must give scores, or None, for each of {len(questions)} questions.")
    return rows


def as_said(name: str, question: Question, row: Any) -> dict[str, numpy.ndarray]:
    if isinstance(row, Contrast):
        return {name: row.scores, name + LOOKS: row.looks} | ({} if row.none is None else {name + NONE: row.none})
    if isinstance(row, str):
        letter = option_named(question, row)
        lead = numpy.log(_ODDS_ON_AN_ANSWER * max(1, len(question.choices) - 1))
        if letter == OTHERWISE and question.otherwise:
            return {name: numpy.zeros(len(question.choices)), name + NONE: numpy.array([lead])}
        row = lead * numpy.equal(question.letters, letter) if letter and letter != OTHERWISE else None
    if row is None or name == NEIGHBOURS:
        return {} if row is None else {name: row}
    try:
        values = numpy.array(row.tolist() if hasattr(row, "tolist") else row, float).reshape(len(question.choices))
        numpy.asarray_chkfinite(values.max())
    except (TypeError, ValueError):
        count = len(question.choices)
        raise UserError(f"The voter {name} must give {count} log-scores for {question.id}, not {row}.") from None
    return {name: numpy.nan_to_num(values, neginf=values.max() + _LOWEST)}


def evidence_row(question: Question, phase: str, said: Said) -> Row:
    texts = {voter: base64.b64encode(values.astype("<f4").tobytes()).decode() for voter, values in said.items()}
    return {"question_id": question.id, "phase": phase, "said": texts}


def conclude(
    questions: Sequence[Question], evidence: Iterable[Row], phases: Collection[str], answers: Mapping[str, str]
) -> dict[str, Vote]:
    """The vote of these `phases` of a run. The teachers, which are asked once, have their say in each."""
    said: dict[str, dict[str, numpy.ndarray]] = defaultdict(dict)
    proposals = Proposals()
    for row in evidence if phases else ():
        proposals.note(row)
        if row["phase"] in phases or row["phase"].startswith(TEACHER):
            said[row["question_id"]] |= {
                v: numpy.frombuffer(base64.b64decode(t), "<f4") for v, t in row["said"].items()
            }
    return combine(list(map(proposals.closed, questions)), said, answers)


def hold_vote(
    questions: Sequence[Question],
    poll: Work,
    batches: Batches,
    counter: str,
    answers: Mapping[str, str],
    *phases: Collection[str],
) -> list[dict[str, Vote]]:
    """Gathers what the voters say, saving as it goes, and concludes a vote for each of `phases`."""
    batches.run(counter, questions, poll)
    batches.ask_teachers()
    return from_main(lambda: [conclude(questions, batches.journal.read(EVIDENCE), some, answers) for some in phases])
