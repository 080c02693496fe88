"""The majority vote, for the trainer and the evaluator alike."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ttrl.answers import group_answers
from ttrl.rollouts.types import Rollout


@dataclass(frozen=True)
class Vote:
    winner: str | None  # None if no voter was readable
    answers: Sequence[str | None]  # each rollout's, with equal answers spelled alike
    shares: dict[str, float]  # of all the voters, the unreadable ones included

    @property
    def agreement(self) -> float:
        return self.shares[self.winner] if self.winner is not None else 0.0


def vote(rollouts: Sequence[Rollout], weights: Sequence[float] | None = None) -> Vote:
    """Unreadable replies never win. A tie goes to the answer of the rollout with the highest mean log-probability."""
    weights = [rollout.weight for rollout in rollouts] if weights is None else weights
    spelling = group_answers(rollout.answer for rollout in rollouts if rollout.answer)
    answers = [spelling[rollout.answer] if rollout.answer else None for rollout in rollouts]
    tally: dict[str, float] = defaultdict(float)
    best: dict[str, float] = {}
    for rollout, answer, weight in zip(rollouts, answers, weights, strict=True):
        if answer is not None and weight > 0:
            tally[answer] += weight
            best[answer] = max(rollout.logprob, best.get(answer, rollout.logprob))
    winner = max(sorted(tally), key=lambda answer: (round(tally[answer], 9), best[answer]), default=None)
    return Vote(winner, answers, {answer: weight / sum(weights) for answer, weight in tally.items()})
