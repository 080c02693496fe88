"""Rewards: a question and all its rollouts in, a number for each rollout out."""

import random
from collections.abc import Callable, Sequence

from ttrl.data.types import Question
from ttrl.rewards.vote import vote
from ttrl.rollouts.types import Rollout

Reward = Callable[[Question, Sequence[Rollout]], Sequence[float]]

UNREADABLE = -0.5  # below a wrong answer, so that saying nothing is never the safe move


def majority(question: Question, rollouts: Sequence[Rollout]) -> list[float]:
    result = vote(rollouts)
    return [UNREADABLE if answer is None else float(answer == result.winner) for answer in result.answers]


def frequency(question: Question, rollouts: Sequence[Rollout]) -> list[float]:
    """TTRV's reward. Its entropy term is one number for the whole group, which GRPO subtracts again."""
    result = vote(rollouts)
    return [UNREADABLE if answer is None else result.shares.get(answer, 0.0) for answer in result.answers]


def gated(question: Question, rollouts: Sequence[Rollout], min_agreement: float) -> list[float]:
    """The majority reward where more than `min_agreement` of the votes agree, and no signal elsewhere."""
    strong = vote(rollouts).agreement > min_agreement + 1e-9
    return majority(question, rollouts) if strong else [0.0] * len(rollouts)


def certainty(question: Question, rollouts: Sequence[Rollout]) -> list[float]:
    """Intuitor's self-certainty, which needs no answer to be read."""
    return [rollout.certainty or 0.0 for rollout in rollouts]


def coin_flip(question: Question, rollouts: Sequence[Rollout]) -> list[float]:
    return [float(random.Random(rollout.request.seed if rollout.request else 0).random() < 0.5) for rollout in rollouts]


def readable(question: Question, rollouts: Sequence[Rollout]) -> list[float]:
    return [float(rollout.answer is not None) for rollout in rollouts]
