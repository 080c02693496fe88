"""A vote; and the papers' majority, which is the vote of one pool."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

from ttrl.answers.equality import group_answers, same_answer
from ttrl.predictions import decision
from ttrl.rollouts.types import Rollout

Shares = dict[str, float]  # by answer, the leader first


@dataclass(frozen=True)
class Vote:
    """Its candidates are answers as a rollout gives them, the leader first. Each array follows their order."""

    candidates: Sequence[str]
    values: Sequence[float]  # their shares. Unreadable replies keep what is missing from 1
    voters: Mapping[str, numpy.ndarray] = field(default_factory=dict)  # the log-scores that each gave
    weights: Mapping[str, float] = field(default_factory=dict)  # what each voter counted for
    without_neighbours: numpy.ndarray | None = None  # the shares before look-alikes had their say
    uncorrected: str | None = None  # the winner without the user's answers, if it learnt from some
    spelling: Mapping[str, str] = field(default_factory=dict)  # the candidate for each answer that equals it

    @classmethod
    def of(cls, weights: Mapping[str, float]) -> "Vote":
        candidates = sorted(weights, key=lambda candidate: -weights[candidate])
        return cls(candidates, numpy.divide([weights[one] for one in candidates], sum(weights.values())).tolist())

    @property
    def winner(self) -> str | None:
        return self.candidates[0] if self.candidates else None

    @property
    def agreement(self) -> float:
        return float(self.values[0]) if self.candidates else 0.0

    @property
    def shares(self) -> Shares:
        return dict(zip(self.candidates, map(float, self.values), strict=True))

    def candidate(self, answer: str | None) -> str | None:
        """The one that `answer` equals, if any does."""
        if not answer or (known := self.spelling.get(answer, answer)) in self.candidates:
            return answer and known
        return next((one for one in self.candidates if same_answer(one, answer)), answer)

    def parts(self) -> dict[str, Any]:
        """For its row of predictions.jsonl: each voter's choice and weight."""
        chosen = {voter: self.best(self.voters[voter]) for voter in self.weights if voter in self.voters}
        return {"voters": {voter: [answer, round(self.weights[voter], 3)] for voter, answer in chosen.items()}}

    def decision(self) -> dict[str, Any]:
        return decision(self.winner, self.shares) | ({"uncorrected": self.uncorrected} if self.uncorrected else {})

    def best(self, scores: numpy.ndarray) -> str:
        return self.candidates[int(scores.argmax())]


def majority_vote(rollouts: Sequence[Rollout]) -> Vote:
    """Unreadable replies never win. A tie goes to the answer of the rollout with the highest mean log-probability.

    A repaired reply counts only where no other is readable: many forced guesses would outvote the few that knew.
    """
    spelling = group_answers(rollout.answer for rollout in rollouts if rollout.answer)
    any_written = any(rollout.answer and not rollout.repaired for rollout in rollouts)
    tally: dict[str, float] = defaultdict(float)
    best: dict[str, float] = {}
    for rollout in rollouts:
        if rollout.answer and rollout.weight > 0 and not (rollout.repaired and any_written):
            tally[answer := spelling[rollout.answer]] += rollout.weight
            best[answer] = max(rollout.logprob, best.get(answer, rollout.logprob))
    candidates = sorted(tally, key=lambda answer: (-round(tally[answer], 9), -best[answer], answer))
    total = sum(rollout.weight for rollout in rollouts)
    return Vote(candidates, [tally[answer] / total for answer in candidates], spelling=spelling)


def support(rollouts: Sequence[Rollout]) -> Shares:
    """Each answer's share of a pool. A lone reply has nothing to agree with, so it gets its tokens' probability."""
    shares = majority_vote(rollouts).shares
    return dict.fromkeys(shares, math.exp(min(0.0, rollouts[0].logprob))) if len(rollouts) == 1 else shares
