"""Selectors: one answer from each question's pool."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ttrl.data.types import Question
from ttrl.rewards.judges import Chain, Scorer, split_steps
from ttrl.rewards.vote import vote
from ttrl.rollouts.sampler import as_shown
from ttrl.rollouts.types import Rollout

Rule = Callable[[Question, Sequence[Rollout]], str | None]
Selector = Callable[[Sequence[Question], Sequence[Sequence[Rollout]]], list[str | None]]


def majority(question: Question, rollouts: Sequence[Rollout]) -> str | None:
    return vote(rollouts).winner


def confidence(question: Question, rollouts: Sequence[Rollout]) -> str | None:
    """Each vote weighs the geometric mean of its tokens' probabilities."""
    best = max((rollout.logprob for rollout in rollouts), default=0.0)
    return vote(rollouts, [math.exp(rollout.logprob - best) for rollout in rollouts]).winner


RULES: dict[str, Rule] = {"majority": majority, "confidence": confidence}


def one_by_one(rule: Rule) -> Selector:
    return lambda questions, pools: [rule(question, pool) for question, pool in zip(questions, pools, strict=True)]


@dataclass(frozen=True)
class BestScored:
    """The answer of the best-scored readable chain, the earliest on a tie. A confident majority is left alone."""

    scorer: Scorer
    skip_agreement: float

    def __call__(self, questions: Sequence[Question], pools: Sequence[Sequence[Rollout]]) -> list[str | None]:
        votes = [vote(pool) for pool in pools]
        contenders = [
            [rollout for rollout in pool if rollout.answer] if result.agreement < self.skip_agreement - 1e-9 else []
            for pool, result in zip(pools, votes, strict=True)
        ]
        jobs = [(question, rollout) for question, some in zip(questions, contenders, strict=True) for rollout in some]
        scores = self.scorer([_chain(question, rollout) for question, rollout in jobs]) if jobs else []
        for (_, rollout), score in zip(jobs, scores, strict=True):
            rollout.score = float(score)
        return [
            max(some, key=lambda rollout: rollout.score or 0.0).answer if some else result.winner
            for some, result in zip(contenders, votes, strict=True)
        ]


def _chain(question: Question, rollout: Rollout) -> Chain:
    text = rollout.text
    if rollout.repaired and rollout.answer:  # the scorer should judge the answer that would be taken
        text += f"\n\nAnswer: {as_shown(question, rollout.answer, rollout.shift)}"
    return Chain(question.rotated(rollout.shift), split_steps(text))
