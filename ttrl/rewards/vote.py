"""The majority vote, for the trainer and the evaluator alike."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ttrl.answers import group_answers
from ttrl.rollouts.types import Entry, Rollout


@dataclass(frozen=True)
class Vote:
    winner: str | None  # None if no voter was readable
    answers: Sequence[str | None]  # each rollout's, with equal answers spelled alike
    shares: dict[str, float]  # of all the voters, the unreadable ones included

    @property
    def agreement(self) -> float:
        return self.shares[self.winner] if self.winner is not None else 0.0


def vote(rollouts: Sequence[Rollout], weights: Sequence[float] | None = None) -> Vote:
    """Unreadable replies never win. A tie goes to the answer of the rollout with the highest mean log-probability.

    A repaired reply counts only where no other is readable: many forced guesses would outvote the few that knew.
    """
    if weights is None:
        weights = [rollout.weight if isinstance(rollout, Entry) else 1.0 for rollout in rollouts]
    spelling = group_answers(rollout.answer for rollout in rollouts if rollout.answer)
    answers = [spelling[rollout.answer] if rollout.answer else None for rollout in rollouts]
    any_written = any(rollout.answer and not rollout.repaired for rollout in rollouts)
    tally: dict[str, float] = defaultdict(float)
    best: dict[str, float] = {}
    for rollout, answer, weight in zip(rollouts, answers, weights, strict=True):
        if answer is not None and weight > 0 and not (rollout.repaired and any_written):
            tally[answer] += weight
            best[answer] = max(rollout.logprob, best.get(answer, rollout.logprob))
    winner = max(sorted(tally), key=lambda answer: (round(tally[answer], 9), best[answer]), default=None)
    total = sum(weights)
    return Vote(winner, answers, {answer: weight / total for answer, weight in tally.items()})


def support(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Each answer's share of a pool. A lone reply has nothing to agree with, so it gets its tokens' probability."""
    shares = vote(rollouts).shares
    return dict.fromkeys(shares, math.exp(min(0.0, rollouts[0].logprob))) if len(rollouts) == 1 else shares
