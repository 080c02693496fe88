"""The order in which questions are visited, and the rewarded group of rollouts that a visit gives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ttrl.data.types import Question
from ttrl.errors import UserError
from ttrl.rewards.favourite import Favourites
from ttrl.rewards.functions import Reward
from ttrl.rollouts.pools import Pool
from ttrl.rollouts.sampler import Sampler, unrotate
from ttrl.rollouts.types import Rollout
from ttrl.seeds import derive_seed


@dataclass(frozen=True)
class Visit:
    question: Question
    epoch: int


def schedule(questions: Sequence[Question], count: int, seed: int) -> list[Visit]:
    """`count` visits, in shuffled epochs."""
    epochs = range(math.ceil(count / len(questions)))
    orders = (sorted(questions, key=lambda question: derive_seed(seed, epoch, question.id)) for epoch in epochs)
    return [Visit(question, epoch) for epoch, order in enumerate(orders) for question in order][:count]


def trained(group: Sequence[Rollout]) -> list[Rollout]:
    return [rollout for rollout in group if rollout.reward is not None]


def has_signal(group: Sequence[Rollout]) -> bool:
    return len({rollout.reward for rollout in trained(group)}) > 1


@dataclass
class GroupSampler:
    policy: Sampler
    pool: Pool  # every rollout votes
    size: int  # the first so many are trained on
    reward: Reward
    frozen_voter: Sampler | None = None  # if given, its rollouts vote in place of the policy's
    favourites: Favourites | None = None
    answer_token_only: bool = False  # for rewards that depend on the answer alone

    def sample(self, visits: Sequence[Visit]) -> list[list[Rollout]]:
        questions, epochs = [visit.question for visit in visits], [visit.epoch for visit in visits]
        pools = [self.pool.variants(visit.question, visit.epoch) for visit in visits]
        if self.frozen_voter:
            groups = self.policy.sample(questions, [pool[: self.size] for pool in pools], epochs)
            for group, voters in zip(
                groups, self.frozen_voter.sample(questions, pools, epochs, self.size), strict=True
            ):
                for rollout in group:
                    rollout.weight = 0.0
                group += voters
        else:
            groups = self.policy.sample(questions, pools, epochs)
        for visit, group in zip(visits, groups, strict=True):
            self._reward(visit, group)
        return groups

    def _reward(self, visit: Visit, group: list[Rollout]) -> None:
        for rollout in group:
            rollout.phase, rollout.epoch = "train", visit.epoch
        if self.favourites:
            self.favourites.weigh(visit.question, group)
        rewards = list(self.reward(visit.question, group))
        if len(rewards) != len(group) or not all(value is not None and math.isfinite(value) for value in rewards):
            raise UserError(f"The reward must give {len(group)} finite numbers for {visit.question.id}, not {rewards}.")
        for rollout, value in zip(group[: self.size], rewards, strict=False):
            rollout.reward = float(value)
            if self.answer_token_only and self._opens_with_its_letter(visit.question, rollout):
                # What follows the letter, a full stop or the end of the turn, earned nothing and would only add noise.
                rollout.token_ids = rollout.token_ids[:1]

    def _opens_with_its_letter(self, question: Question, rollout: Rollout) -> bool:
        if not (question.choices and rollout.answer and self.policy.wording.is_direct):
            return False
        first = self.policy.engine.prompter.tokenizer.decode(rollout.token_ids[:1]).strip()
        return first in question.letters and unrotate(question, first, rollout.shift) == rollout.answer

    def observe(self, visits: Sequence[Visit], groups: Sequence[Sequence[Rollout]]) -> None:
        """Called with the groups of every process, so that all of them weigh the next votes alike."""
        if self.favourites:
            for visit, group in zip(visits, groups, strict=True):
                self.favourites.observe(visit.question, group)
