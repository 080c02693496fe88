"""A model as the trainer and the evaluator both use it: it samples pools, ranks options and embeds pictures."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy
from scipy.special import logsumexp, softmax

from ttrl.answers import Reader, extract_answer
from ttrl.data.types import Question
from ttrl.rollouts.checked import CheckedEngine
from ttrl.rollouts.options import Menu, menu
from ttrl.rollouts.paths import STANDARD, LayerPath
from ttrl.rollouts.types import Ranking, Reply, Request, Rollout, Sampling, Variant
from ttrl.rollouts.wording import Wording, spoken
from ttrl.seeds import derive_seed

Odds = tuple[float, ...]  # the log-likelihood of each option, in the question's own order


def read_reply(question: Question, text: str, shift: int, truncated: bool, reader: Reader | None = None) -> str | None:
    """The answer in `text`, with a letter moved back to the question's own option order."""
    choices = question.rotated(shift).choices or None
    if reader:
        answer = reader(text, choices, question.kind)
    else:
        answer = extract_answer(text, choices, question.kind, truncated=truncated, question=question.text)
    if not question.choices:
        return answer or None
    return unrotate(question, answer, shift) if answer and answer in question.letters else None


def unrotate(question: Question, letter: str, shift: int) -> str:
    """The question's own letter for the option that was shown under `letter`."""
    original = (question.letters.index(letter) + shift) % len(question.choices)
    return question.letters[question.choices.index(question.choices[original])]  # equal options are one answer


def as_shown(question: Question, letter: str, shift: int) -> str:
    """The letter under which the question's own option `letter` was shown."""
    return question.letters[(question.letters.index(letter) - shift) % len(question.choices)]


@dataclass(frozen=True)
class Policy:
    engine: CheckedEngine
    wording: Wording = Wording()
    seed: int = 0
    reader: Reader | None = None

    def request(self, question: Question, variant: Variant, *salt: object) -> Request:
        chat = self.wording.chat(question.rotated(variant.shift))
        seed = derive_seed(self.seed, question.id, *salt)
        return Request(question.id, chat, self.wording.token_limit(question), variant.sampling, variant.path, seed)

    def rollout(self, question: Question, request: Request, reply: Reply, shift: int = 0) -> Rollout:
        text = reply.text
        if self.engine.prompter.starts_thinking(request.chat):  # else a cut-off thought would read as an answer
            text = f"<think>\n{text}"
        return Rollout(
            question.id,
            text,
            read_reply(question, text, shift, reply.truncated, self.reader),
            path=str(request.path),
            shift=shift,
            logprob=reply.logprob,
            tokens=len(reply.token_ids),
            truncated=reply.truncated,
            certainty=reply.certainty,
            request=request,
            token_ids=reply.token_ids,
        )

    def sample(
        self,
        questions: Sequence[Question],
        pools: Sequence[Sequence[Variant]],
        salts: Sequence[object] | None = None,
        first: int = 0,
    ) -> list[list[Rollout]]:
        """A pool for each question. `salts` tell repeated draws apart; `first` is the number of the first variant."""
        return self.poll(questions, pools, (), salts, first)[0]

    def poll(
        self,
        questions: Sequence[Question],
        pools: Sequence[Sequence[Variant]],
        extra: Sequence[tuple[Question, Menu]],
        salts: Sequence[object] | None = None,
        first: int = 0,
    ) -> tuple[list[list[Rollout]], list[Odds]]:
        """As `sample`; and the odds on each `extra` menu, from the same pass over their images."""
        jobs = [
            (question, self.request(question, variant, salt, number), self._shift(question, variant))
            for question, pool, salt in zip(questions, pools, salts or [None] * len(questions), strict=True)
            for number, variant in enumerate(pool, start=first)
        ]
        ranks = {question.id: self.wording.ranks(question) for question in questions}
        replies = iter(self.engine.generate([request for question, request, _ in jobs if not ranks[question.id]]))
        menus = [(q, self.menu(q, shift), request.path) for q, request, shift in jobs if ranks[q.id]]
        odds = iter(self.rank([*menus, *((q, shown, STANDARD) for q, shown in extra)]))
        rollouts = (
            self._drawn(question, request, shift, next(odds))
            if ranks[question.id]
            else self.rollout(question, request, next(replies), shift)
            for question, request, shift in jobs
        )
        return [list(islice(rollouts, len(pool))) for pool in pools], list(odds)

    def _shift(self, question: Question, variant: Variant) -> int:
        return 0 if self.wording.by_name(question) else variant.shift

    def menu(self, question: Question, shift: int = 0) -> Menu:
        return menu(self.engine.prompter, self.wording, question, shift)

    def rank(self, jobs: Iterable[tuple[Question, Menu, LayerPath]]) -> list[Odds]:
        asked = [(Ranking(question.id, shown.chat, shown.replies, path), shown.ways) for question, shown, path in jobs]
        distinct = sorted(dict.fromkeys(ranking for ranking, _ in asked), key=lambda ranking: ranking.question_id)
        values = dict(zip(distinct, self.engine.rank(distinct), strict=True))
        return [
            tuple(logsumexp(numpy.reshape(values[ranking], (-1, ways)), axis=1).tolist()) for ranking, ways in asked
        ]

    def embed(self, question: Question) -> numpy.ndarray | None:
        return self.engine.embed(question)

    def _drawn(self, question: Question, request: Request, shift: int, odds: Odds) -> Rollout:
        if question.id in self.engine.lost:
            return Rollout(question.id, "", None, str(request.path), shift, request=request)
        at, shown = _draw(odds, request.sampling, request.seed), self.menu(question, shift)
        letter, ids = question.letters[at], shown.replies[at * shown.ways]
        text = spoken(question.choices[at]) if self.wording.by_name(question) else as_shown(question, letter, shift)
        answer, logprob = unrotate(question, letter, 0), odds[at] - float(logsumexp(odds))
        details = {"request": request, "token_ids": ids, "odds": odds}
        return Rollout(question.id, text, answer, str(request.path), shift, logprob, len(ids), **details)  # type: ignore[arg-type]


def _draw(odds: Odds, sampling: Sampling, seed: int) -> int:
    order = numpy.argsort(-numpy.array(odds), kind="stable")[: sampling.top_k or None]
    if not sampling.temperature:
        return int(order[0])
    chances = softmax(numpy.array(odds)[order] / sampling.temperature)
    chances[chances.cumsum() - chances >= sampling.top_p] = 0
    return int(numpy.random.default_rng(seed).choice(order, p=chances / math.fsum(chances)))
