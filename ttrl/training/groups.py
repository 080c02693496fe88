"""The order in which questions are visited, and the rewarded group of rollouts that a visit gives."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ttrl.data.types import Question
from ttrl.journal import Shares
from ttrl.predictions import SHOWN_SHARES
from ttrl.rewards.favourite import Favourites
from ttrl.rewards.functions import Reward, traits_of
from ttrl.rollouts.policy import Policy, unrotate
from ttrl.rollouts.pools import Pool
from ttrl.rollouts.types import Entry, Rollout, Variant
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


@dataclass(frozen=True)
class Group:
    entries: Sequence[Entry]  # all that vote; those with a reward are trained on
    trained_ids: Sequence[tuple[int, ...]] = ()  # for each of those, the tokens that enter the loss

    @property
    def trained(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.reward is not None]

    @property
    def has_signal(self) -> bool:
        return len({entry.reward for entry in self.trained}) > 1


def ballots(policy: Policy, visit: Visit, shares: Shares, letters: Sequence[str]) -> list[Entry]:
    """A wide vote in the form that rewards read: an entry for each of `letters`, which weighs its share."""
    question = visit.question
    request, names = (
        policy.request(question, Variant(), visit.epoch),
        dict(zip(question.letters, question.choices, strict=True)),
    )
    return [
        Entry(
            question.id,
            names[letter],
            letter,
            path="wide vote",
            request=replace(request, seed=derive_seed(request.seed, letter)),
            phase="train",
            weight=shares.get(letter, 0.0),
            epoch=visit.epoch,
        )
        for letter in letters
    ]


def leading(ballots: Sequence[Entry]) -> list[Entry]:
    """As many as are recorded."""
    kept = sorted(ballots, key=lambda entry: -entry.weight)[:SHOWN_SHARES]
    return [entry for entry in ballots if entry in kept]


@dataclass
class GroupSampler:
    policy: Policy
    pool: Pool  # every rollout votes
    size: int  # the first so many are trained on
    reward: Reward
    frozen_voter: Policy | None = None  # if given, its rollouts vote in place of the policy's
    favourites: Favourites | None = None
    wide_votes: Mapping[str, Shares] = field(default_factory=dict)  # these stand in for a question's own pool

    def sample(self, visits: Sequence[Visit]) -> list[Group]:
        questions, epochs = [visit.question for visit in visits], [visit.epoch for visit in visits]
        pools = [self.pool.variants(visit.question, visit.epoch) for visit in visits]
        frozen: list[list[Rollout]] = [[] for _ in visits]
        if self.frozen_voter:
            own = self.policy.sample(questions, [pool[: self.size] for pool in pools], epochs)
            frozen = self.frozen_voter.sample(questions, pools, epochs, self.size)
        else:
            own = self.policy.sample(questions, pools, epochs)
        return [self._reward(*parts) for parts in zip(visits, own, frozen, strict=True)]

    def _reward(self, visit: Visit, own: Sequence[Rollout], frozen: Sequence[Rollout]) -> Group:
        question, rollouts = visit.question, [*own, *frozen]
        wide = self.wide_votes.get(question.id, {})
        weights = [float(not wide and not frozen)] * len(own) + [float(not wide)] * len(frozen)
        if self.favourites:
            discounts = self.favourites.weights(question, (rollout.answer for rollout in rollouts))
            weights = [weight * discount for weight, discount in zip(weights, discounts, strict=True)]
        entries = [r.entry(phase="train", epoch=visit.epoch, weight=w) for r, w in zip(rollouts, weights, strict=True)]
        entries += ballots(self.policy, visit, wide, list(wide))
        is_lost = question.id in self.policy.engine.lost
        rewards = [0.0] * self.size if is_lost else self.reward(question, entries)[: self.size]
        trained = [replace(entry, reward=value) for entry, value in zip(entries, rewards, strict=False)]
        return Group([*trained, *entries[self.size :]], [self._trained_ids(question, entry) for entry in trained])

    def _trained_ids(self, question: Question, rollout: Rollout) -> tuple[int, ...]:
        """What follows an opening letter, a full stop or the end of the turn, earned nothing and would add noise."""
        wording = self.policy.wording
        is_lettered = question.choices and wording.is_direct and not wording.by_name(question)
        if traits_of(self.reward).answer_only and is_lettered and rollout.answer:
            first = self.policy.engine.prompter.tokenizer.decode(rollout.token_ids[:1]).strip()
            if first in question.letters and unrotate(question, first, rollout.shift) == rollout.answer:
                return rollout.token_ids[:1]
        return rollout.token_ids

    def observe(self, visits: Sequence[Visit], groups: Sequence[Group]) -> None:
        """Called with the groups of every process, so that all of them weigh the next votes alike."""
        for visit, group in zip(visits, groups, strict=True):
            if self.favourites and visit.question.id not in self.wide_votes:
                counts = Counter(entry.answer for entry in group.entries if entry.answer)
                self.favourites.observe(visit.question, {name: n / len(group.entries) for name, n in counts.items()})
