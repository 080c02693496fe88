"""Selectors: one answer from each question's pool."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ttrl.data.types import Question
from ttrl.errors import UserError
from ttrl.rewards import judges
from ttrl.rewards.judges import Chain, Scorer, split_steps
from ttrl.rewards.vote import majority_vote
from ttrl.rollouts.policy import shown_letter
from ttrl.rollouts.types import Rollout

Pools = Sequence[Sequence[Rollout]]
Rule = Callable[[Question, Sequence[Rollout]], str | None]
Selector = Callable[[Sequence[Question], Pools], tuple[list[str | None], Pools]]  # the pools come back with any scores


def majority(question: Question, rollouts: Sequence[Rollout]) -> str | None:
    return majority_vote(rollouts).winner


def confidence(question: Question, rollouts: Sequence[Rollout]) -> str | None:
    """Each vote weighs the geometric mean of its tokens' probabilities."""
    best = max((rollout.logprob for rollout in rollouts), default=0.0)
    return majority_vote([replace(r, weight=math.exp(r.logprob - best)) for r in rollouts]).winner


@dataclass(frozen=True)
class Judge:
    """A selector that takes the chain which a model scores best."""

    needs_prm: bool  # else it needs the policy's engine
    scorer: Callable[[Any, bool], Scorer]  # from what it needs, and whether to score step by step


SELECTORS = {
    "majority": majority,
    "confidence": confidence,
    "critic": Judge(False, lambda engine, _: judges.Critic(engine)),
    "prm": Judge(True, lambda prm, by_step: (judges.mean_over_steps if by_step else judges.as_one_step)(prm)),
}


def one_by_one(rule: Rule) -> Selector:
    def select(questions: Sequence[Question], pools: Pools) -> tuple[list[str | None], Pools]:
        return [_as_answer(q, rule(q, pool)) for q, pool in zip(questions, pools, strict=True)], pools

    return select


def _as_answer(question: Question, chosen: object) -> str | None:
    if chosen is None or not question.choices:
        return None if chosen is None else str(chosen)
    if chosen in question.letters:
        return str(chosen)
    for options in (question.labels, question.choices):
        if chosen in options:
            return question.letters[options.index(chosen)]
    raise UserError(f"The selector gave {chosen!r} for question {question.id}, which is no option's letter or text.")


@dataclass(frozen=True)
class BestScored:
    """The answer of the best-scored readable chain, the earliest on a tie. A confident majority is left alone."""

    scorer: Scorer
    skip_agreement: float

    def __call__(self, questions: Sequence[Question], pools: Pools) -> tuple[list[str | None], Pools]:
        votes, judged = [majority_vote(pool) for pool in pools], [list(pool) for pool in pools]
        contenders = [
            [at for at, r in enumerate(pool) if r.answer] if result.agreement < self.skip_agreement - 1e-9 else []
            for pool, result in zip(pools, votes, strict=True)
        ]
        jobs = [(q, pool, at) for q, pool, some in zip(questions, judged, contenders, strict=True) for at in some]
        scores = judges.scored(self.scorer, [_chain(question, pool[at]) for question, pool, at in jobs])
        for (_, pool, at), score in zip(jobs, scores, strict=True):
            pool[at] = replace(pool[at], score=score)
        answers = [
            max((pool[at] for at in some), key=lambda rollout: rollout.score or 0.0).answer if some else result.winner
            for pool, some, result in zip(judged, contenders, votes, strict=True)
        ]
        return answers, judged


def _chain(question: Question, rollout: Rollout) -> Chain:
    text = rollout.text
    if rollout.repaired and rollout.answer:  # the scorer should judge the answer that would be taken
        answer = shown_letter(question, rollout.answer, rollout.shift) if question.choices else rollout.answer
        text += f"\n\nAnswer: {answer}"
    return Chain(question.rotated(rollout.shift), split_steps(text))
