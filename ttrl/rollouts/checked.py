"""Stands before any engine. It checks what comes back, counts the cost, and outlives a picture that has broken."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy
from scipy.special import softmax

from ttrl.data.images import UnreadableImage
from ttrl.data.types import Question
from ttrl.errors import NotFinite, UserError
from ttrl.rollouts.types import Engine, Ranking, Reply, Request, offers_of

UNITS = ("calls", "tokens", "layer_applications")

_Job = TypeVar("_Job", Request, Ranking)
_Result = TypeVar("_Result")


class Ledger:
    """What each question has cost, and which have lost their picture. A run's engines share one."""

    def __init__(self, lost: dict[str, str] | None = None) -> None:
        self.by_question: dict[str, Counter[str]] = defaultdict(Counter)
        self.lost = {} if lost is None else lost

    def settle(self, question_id: str) -> dict[str, int]:
        spent = self.by_question.pop(question_id, Counter())
        return {unit: spent[unit] for unit in UNITS}


class _Later(Generic[_Job, _Result]):
    """All the jobs that are waiting run together when the first result is wanted, so each photo is prefilled once."""

    def __init__(self, run: Callable[[Sequence[_Job]], Sequence[_Result]]) -> None:
        self._run: Callable[[Sequence[_Job]], Sequence[_Result]] = run
        self._waiting: dict[Hashable, tuple[_Job, list[_Result]]] = {}

    def __call__(self, job: _Job) -> Callable[[], _Result]:
        _, result = self._waiting.setdefault(job if isinstance(job, Ranking) else object(), (job, []))

        def get() -> _Result:
            if not result:
                (jobs, places), self._waiting = zip(*self._waiting.values(), strict=True), {}
                for place, value in zip(places, self._run(jobs), strict=True):
                    place.append(value)
            return result[0]

        return get


class CheckedEngine:
    def __init__(self, engine: Engine, ledger: Ledger | None = None) -> None:
        self._engine: Any = engine
        self.ledger, self.prompter, self.offers = ledger or Ledger(), engine.prompter, offers_of(engine)
        self.lost = self.ledger.lost
        self.generate_later, self.rank_later = _Later(self._generate), _Later(self.rank)

    def generate(self, requests: Sequence[Request]) -> list[Reply]:
        return [reply() for reply in list(map(self.generate_later, requests))]

    def _generate(self, requests: Sequence[Request]) -> list[Reply]:
        ranked = [request for request in requests if request.allowed and self.offers.ranks]
        written = [request for request in requests if not (request.allowed and self.offers.ranks)]
        choices = iter(self._choose(ranked))
        replies = iter(self._accept(written, self._run(self._engine.generate, written, _silence)))
        return [next(choices if request.allowed and self.offers.ranks else replies) for request in requests]

    def _choose(self, requests: Sequence[Request]) -> Iterator[Reply]:
        """The likeliest of each request's allowed words."""
        words = [tuple((self.prompter.first_token(r.chat, word),) for word in r.allowed) for r in requests]
        rankings = [Ranking(r.question_id, r.chat, ids, r.path) for r, ids in zip(requests, words, strict=True)]
        for request, ids, values in zip(requests, words, self.rank(rankings), strict=True):
            best = int(numpy.argmax(values))
            self.ledger.by_question[request.question_id]["tokens"] += 1
            yield Reply(request.allowed[best], ids[best], values[best], odds=tuple(softmax(values).tolist()))

    def beam_search(self, request: Request, width: int) -> list[Reply]:
        if not hasattr(self._engine, "beam_search"):
            raise UserError("This engine has no beam search.")
        (beams,) = self._run(lambda _: [self._engine.beam_search(request, width)], [request], lambda _: [Reply("")])
        return self._accept([request] * len(beams), beams)

    def rank(self, rankings: Sequence[Ranking]) -> list[Sequence[float]]:
        results = self._run(lambda some: self._engine.rank(some), rankings, lambda job: [0.0] * len(job.replies))
        for ranking, values in zip(rankings, results, strict=True):
            self._charge(ranking, 0, values)
        return list(results)

    def expect(self, questions: Iterable[Question]) -> None:
        """An engine may then read their pictures ahead."""
        if hasattr(self._engine, "expect"):
            self._engine.expect(
                image for question in questions if question.id not in self.lost for image in question.images
            )

    def embed(self, question: Question) -> numpy.ndarray | None:
        if not (self.offers.embeds and question.images) or question.id in self.lost:
            return None
        try:
            looks = [self._engine.embed(image) for image in question.images]
            return None if looks[0] is None else numpy.mean(looks, axis=0)
        except UnreadableImage as error:
            self.lost[question.id] = str(error)
            return None

    def _run(
        self,
        call: Callable[[Sequence[_Job]], Sequence[_Result]],
        jobs: Sequence[_Job],
        blank: Callable[[_Job], _Result],
    ) -> list[_Result]:
        while True:
            alive = [job for job in jobs if job.question_id not in self.lost]
            try:
                results = list(call(alive)) if alive else []
                break
            except UnreadableImage as error:
                names = {job.question_id for job in alive if error.picture in job.chat.images}
                if not names:
                    raise
                self.lost.update(dict.fromkeys(names, str(error)))
        if len(results) != len(alive):
            raise UserError(f"The engine gave {len(results)} replies to {len(alive)} requests.")
        made = iter(results)
        return [blank(job) if job.question_id in self.lost else next(made) for job in jobs]

    def _accept(self, requests: Sequence[Request], replies: list[Reply]) -> list[Reply]:
        for request, reply in zip(requests, replies, strict=True):
            self._charge(request, len(reply.token_ids), [reply.logprob, reply.certainty or 0.0, *reply.odds])
        return replies

    def _charge(self, job: Request | Ranking, tokens: int, numbers: Iterable[float]) -> None:
        if not all(map(math.isfinite, numbers)):
            raise NotFinite(f"The model's logits for question {job.question_id} are not finite.")
        # The paper's measure: the layers on the path, before any sharing.
        layers = job.path.layer_applications(self.prompter.layer_count)
        self.ledger.by_question[job.question_id].update(calls=1, tokens=tokens, layer_applications=layers)


def _silence(request: Request) -> Reply:
    return Reply(request.allowed[0], odds=(0.0,) * len(request.allowed)) if request.allowed else Reply("")
