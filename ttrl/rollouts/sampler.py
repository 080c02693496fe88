"""Turns questions and variants into rollouts. The trainer and the evaluator both sample through this."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from ttrl.answers import LETTERS, Reader, extract_answer
from ttrl.data.types import Question
from ttrl.rollouts.types import Engine, Reply, Request, Rollout, Variant
from ttrl.rollouts.wording import Wording
from ttrl.seeds import derive_seed


def read_reply(question: Question, text: str, shift: int, truncated: bool, reader: Reader | None = None) -> str | None:
    """The answer in `text`, with a letter moved back to the question's own option order."""
    choices = question.rotated(shift).choices or None
    if reader:
        answer = reader(text, choices, question.kind)
    else:
        answer = extract_answer(text, choices, question.kind, truncated=truncated)
    if not question.choices:
        return answer or None
    return unrotate(question, answer, shift) if answer and answer in question.letters else None


def unrotate(question: Question, letter: str, shift: int) -> str:
    """The question's own letter for the option that was shown under `letter`."""
    original = (LETTERS.index(letter) + shift) % len(question.choices)
    return LETTERS[question.choices.index(question.choices[original])]  # options of the same text are one answer


def as_shown(question: Question, letter: str, shift: int) -> str:
    """The letter under which the question's own option `letter` was shown."""
    return LETTERS[(question.letters.index(letter) - shift) % len(question.choices)]


@dataclass(frozen=True)
class Sampler:
    engine: Engine
    wording: Wording = Wording()
    seed: int = 0
    reader: Reader | None = None

    def request(self, question: Question, variant: Variant, *salt: object) -> Request:
        chat = self.wording.chat(question.rotated(variant.shift))
        seed = derive_seed(self.seed, question.id, *salt)
        return Request(question.id, chat, self.wording.token_limit(question), variant.sampling, variant.path, seed)

    def rollout(self, question: Question, request: Request, reply: Reply, shift: int = 0) -> Rollout:
        text = reply.text
        if self.engine.prompter.opens_think_block:  # else a reply cut off while thinking would read as an answer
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
        jobs = [
            (question, self.request(question, variant, salt, number), variant.shift)
            for question, pool, salt in zip(questions, pools, salts or [None] * len(questions), strict=True)
            for number, variant in enumerate(pool, start=first)
        ]
        replies = self.engine.generate([request for _, request, _ in jobs])
        rollouts = (
            self.rollout(question, request, reply, shift)
            for (question, request, shift), reply in zip(jobs, replies, strict=True)
        )
        return [list(islice(rollouts, len(pool))) for pool in pools]
