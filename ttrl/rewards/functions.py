"""Rewards: a question and all its rollouts in, a number for each rollout out."""

import functools
import math
import numbers
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ttrl.data.types import Question
from ttrl.errors import UserError
from ttrl.plugins import declares, traits_of
from ttrl.rewards.vote import Vote, majority_vote
from ttrl.rollouts.types import Rollout

Reward = Callable[[Question, Sequence[Rollout]], Sequence[float]]
UNREADABLE = -0.5  # below a wrong answer, so that saying nothing is never the safe move


@dataclass(frozen=True)
class Traits:
    answer_only: bool = False  # it depends on the answer alone, so only that is trained on, and exactly if it can be
    votes: bool = False  # it rests on the vote, which must then be readable and better than chance
    frozen: bool = False  # the model as the run found it casts the votes
    needs_certainty: bool = False
    takes: tuple[str, ...] = ()  # given by keyword: min_agreement, or is_gold(question, answer) for a control
    control: str | None = None  # if it is a control, what the report says of it


reward = declares(Traits)


def bind(function: Callable[..., Any], **available: Any) -> Reward:
    """With what it declared that it takes, and nothing else; and with its result checked."""
    taken = {name: available[name] for name in traits_of(function, Traits).takes}

    @functools.wraps(function)
    def checked(question: Question, rollouts: Sequence[Rollout]) -> list[float]:
        result = function(question, rollouts, **taken)
        values = list(result.tolist() if hasattr(result, "tolist") else result) if hasattr(result, "__iter__") else []
        if len(values) != len(rollouts) or not all(isinstance(v, numbers.Real) and math.isfinite(v) for v in values):
            raise UserError(f"The reward must give {len(rollouts)} finite numbers for {question.id}, not {result}.")
        return [float(value) for value in values]

    return checked


def vote_of(rollouts: Sequence[Rollout]) -> Vote:
    """The vote that training holds on their question; or else their own majority."""
    return (rollouts and rollouts[0].vote) or majority_vote(rollouts)


@reward(answer_only=True, votes=True)
def majority(question: Question, rollouts: Sequence[Rollout]) -> list[float]:
    vote = vote_of(rollouts)
    return [float(vote.candidate(r.answer) == vote.winner) if r.answer else UNREADABLE for r in rollouts]


@reward(answer_only=True, votes=True)
def frequency(question: Question, rollouts: Sequence[Rollout]) -> list[float]:
    """TTRV's reward. Its entropy term is one number for the whole group, which GRPO subtracts again."""
    shares = (vote := vote_of(rollouts)).shares
    return [shares.get(vote.candidate(r.answer) or "", 0.0) if r.answer else UNREADABLE for r in rollouts]


@reward(answer_only=True, votes=True, takes=("min_agreement",))
def gated(question: Question, rollouts: Sequence[Rollout], min_agreement: float) -> list[float]:
    """The majority reward where more than `min_agreement` of the votes agree, and no signal elsewhere."""
    strong = vote_of(rollouts).agreement > min_agreement + 1e-9
    return majority(question, rollouts) if strong else [0.0] * len(rollouts)


@reward(answer_only=True, votes=True, frozen=True)
def frozen(question: Question, rollouts: Sequence[Rollout]) -> list[float]:
    return majority(question, rollouts)


@reward(needs_certainty=True)
def certainty(question: Question, rollouts: Sequence[Rollout]) -> list[float]:
    """Intuitor's self-certainty, which needs no answer to be read."""
    return [rollout.certainty or 0.0 for rollout in rollouts]


@reward(answer_only=True, control="rewards were random")
def coin_flip(question: Question, rollouts: Sequence[Rollout]) -> list[float]:
    return [float(random.Random(rollout.request.seed if rollout.request else 0).random() < 0.5) for rollout in rollouts]


@reward(control="only readability was rewarded")
def readable(question: Question, rollouts: Sequence[Rollout]) -> list[float]:
    return [float(rollout.answer is not None) for rollout in rollouts]


@reward(answer_only=True, takes=("is_gold",), control="gold answers set the rewards")
def gold(question: Question, rollouts: Sequence[Rollout], is_gold: Callable[[Question, Any], bool]) -> list[float]:
    return [float(is_gold(question, rollout.answer)) for rollout in rollouts]


REWARDS = {
    "majority": majority,
    "frequency": frequency,
    "gated": gated,
    "frozen": frozen,
    "certainty": certainty,
    "random": coin_flip,
    "format": readable,
    "gold": gold,
}
