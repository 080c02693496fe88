"""A model as the trainer and the evaluator both use it: it samples pools, ranks options and repairs replies."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

import numpy
from scipy.special import logsumexp, softmax

from ttrl.answers import Reader, extract_answer
from ttrl.data.types import Question
from ttrl.models.paths import STANDARD, LayerPath
from ttrl.rollouts.checked import CheckedEngine
from ttrl.rollouts.types import GREEDY, Ranking, Reply, Request, Rollout, Sampling, Variant
from ttrl.rollouts.wording import ANSWER_CUE, OptionPrompt, Wording, option_prompt, spoken
from ttrl.seeds import derive_seed

LogProbs = tuple[float, ...]  # of each option, in the question's own order
Repair = Literal["every", "all-unreadable", "none"]
_TOKENS_FOR_AN_ANSWER = 32


def read_reply(
    wording: Wording, question: Question, text: str, shift: int, truncated: bool, reader: Reader | None = None
) -> str | None:
    """The answer in `text`, with a letter moved back to the question's own option order."""
    choices = question.rotated(shift).choices or None
    if reader:
        answer = reader(text, choices, question.kind)
    else:
        answer = extract_answer(text, choices, question.kind, truncated=truncated, question=question.text)
    if not question.choices:
        return answer if answer and (reader or not wording.is_echo(question, answer)) else None
    return unrotate(question, answer, shift) if answer and answer in question.letters else None


def unrotate(question: Question, letter: str, shift: int) -> str:
    """The question's own letter for the option that was shown under `letter`."""
    original = (question.letters.index(letter) + shift) % len(question.choices)
    return question.letters[question.choices.index(question.choices[original])]  # equal options are one answer


def shown_letter(question: Question, letter: str, shift: int) -> str:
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
            read_reply(self.wording, question, text, shift, reply.truncated, self.reader),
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
            (
                question,
                self.request(question, variant, salt, number),
                variant.shift * (not self.wording.by_name(question)),
            )
            for question, pool, salt in zip(questions, pools, salts or [None] * len(questions), strict=True)
            for number, variant in enumerate(pool, start=first)
        ]
        ranks = {question.id: self.wording.ranks(question) for question in questions}
        ranked = iter([self.rank(q, self.option_prompt(q, shift), r.path) for q, r, shift in jobs if ranks[q.id]])
        replies = iter(self.engine.generate([request for question, request, _ in jobs if not ranks[question.id]]))
        rollouts = (
            self._drawn(question, request, shift, next(ranked)())
            if ranks[question.id]
            else self.rollout(question, request, next(replies), shift)
            for question, request, shift in jobs
        )
        return [list(islice(rollouts, len(pool))) for pool in pools]

    def option_prompt(self, question: Question, shift: int = 0) -> OptionPrompt:
        return option_prompt(self.engine.prompter, self.wording, question, shift)

    def rank(self, question: Question, prompt: OptionPrompt, path: LayerPath = STANDARD) -> Callable[[], LogProbs]:
        """Call the result for the options' log-probabilities. All that is asked before then shares one pass."""
        logprobs = self.engine.rank_later(Ranking(question.id, prompt.chat, prompt.replies, path))
        return lambda: prompt.summed(logprobs())

    def answer_ids(self, question: Question, rollout: Rollout) -> tuple[int, ...]:
        """The tokens that gave the answer. What follows an opening letter earned nothing, and would add noise."""
        if question.choices and self.wording.is_direct and not self.wording.by_name(question) and rollout.answer:
            first = self.engine.prompter.tokenizer.decode(rollout.token_ids[:1]).strip()
            if first in question.letters and unrotate(question, first, rollout.shift) == rollout.answer:
                return rollout.token_ids[:1]
        return rollout.token_ids

    def _drawn(self, question: Question, request: Request, shift: int, logprobs: LogProbs) -> Rollout:
        if question.id in self.engine.lost:
            return Rollout(question.id, "", None, str(request.path), shift, request=request)
        at, prompt = _draw(logprobs, request.sampling, request.seed), self.option_prompt(question, shift)
        letter, ids = question.letters[at], prompt.replies[at * prompt.ways]
        text = spoken(question.choices[at]) if self.wording.by_name(question) else shown_letter(question, letter, shift)
        read = question.id, text, unrotate(question, letter, 0), str(request.path), shift
        logprob = logprobs[at] - float(logsumexp(logprobs))
        return Rollout(*read, logprob, len(ids), request=request, token_ids=ids, option_logprobs=logprobs)


def _draw(logprobs: LogProbs, sampling: Sampling, seed: int) -> int:
    order = numpy.argsort(-numpy.array(logprobs), kind="stable")[: sampling.top_k or None]
    if not sampling.temperature:
        return int(order[0])
    chances = softmax(numpy.array(logprobs)[order] / sampling.temperature)
    chances[chances.cumsum() - chances >= sampling.top_p] = 0
    return int(numpy.random.default_rng(seed).choice(order, p=chances / math.fsum(chances)))


def needing_repair(pool: Sequence[Rollout], mode: Repair) -> list[int]:
    unreadable = [at for at, rollout in enumerate(pool) if rollout.answer is None]
    return [] if mode == "none" or (mode == "all-unreadable" and len(unreadable) < len(pool)) else unreadable


def repair(
    policy: Policy, questions: Sequence[Question], pools: Sequence[Sequence[Rollout]], mode: Repair
) -> list[list[Rollout]]:
    """Makes an unreadable reply commit, by having the model finish "Answer:"."""
    repaired = [list(pool) for pool in pools]
    jobs = [
        (question, pool, at, _forcing_request(question, pool[at], request))
        for question, pool in zip(questions, repaired, strict=True)
        for at in needing_repair(pool, mode)
        if (request := pool[at].request) and question.id not in policy.engine.lost
    ]
    for (question, pool, at, _), reply in zip(jobs, policy.engine.generate([job[3] for job in jobs]), strict=True):
        if answer := _forced_answer(policy, question, reply, pool[at].shift):
            pool[at] = replace(pool[at], answer=answer, repaired=True)
    return repaired


def _forced_answer(policy: Policy, question: Question, reply: Reply, shift: int) -> str | None:
    if question.choices:
        return unrotate(question, reply.text, shift)
    text = f"{ANSWER_CUE} {reply.text.strip()}"
    return read_reply(policy.wording, question, text, 0, reply.truncated, policy.reader)


def _forcing_request(question: Question, rollout: Rollout, request: Request) -> Request:
    # On the rollout's own path: the standard one would lend its answer to a path that had none.
    written = request.chat.prefill + rollout.text.removeprefix("<think>\n").rstrip()
    if rollout.text.rfind("<think>") > rollout.text.rfind("</think>"):
        written += "\n</think>"
    chat = replace(request.chat, prefill=f"{written}\n\n{ANSWER_CUE}".lstrip(), thought=not request.chat.prefill)
    if question.choices:
        return replace(request, chat=chat, max_new_tokens=1, sampling=GREEDY, allowed=question.letters, stop="")
    return replace(request, chat=chat, max_new_tokens=_TOKENS_FOR_AN_ANSWER, sampling=GREEDY, stop="\n")
