"""Vote, reward, loss, step.

    votes = hold_vote(questions)                   # once, by every voter; or each pool's majority, at its visit
    for visits in schedule(questions):
        groups = loop.groups(visits)               # rollouts, or every option; each with its reward
        loss = expected_loss(groups)               # or TRL's GRPO loss, for rollouts that were sampled
        step(loss)

`learn` sets this up, and a trainer takes the steps.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from ttrl.data.types import OTHERWISE, Question
from ttrl.journal import EVIDENCE, Batches, Rows
from ttrl.models.paths import STANDARD
from ttrl.rewards.favourite import Favourites
from ttrl.rewards.vote import Vote, majority_vote
from ttrl.rewards.voters import SURVEY, Panel, hold_vote
from ttrl.rollouts.policy import LogProbs, Policy, unrotate
from ttrl.rollouts.types import Pool, Rollout, Variant
from ttrl.seeds import derive_seed
from ttrl.training.recipe import Recipe

_EPSILON = 1e-4  # TRL's, beside a group's standard deviation


@dataclass(frozen=True)
class Visit:
    question: Question
    epoch: int


@dataclass(frozen=True)
class Group:
    rollouts: Sequence[Rollout]  # those with a reward are trained on
    agreement: float = 0.0  # of the vote
    sft: bool = False

    @property
    def trained(self) -> list[Rollout]:
        return [rollout for rollout in self.rollouts if rollout.reward is not None]

    @property
    def has_signal(self) -> bool:
        return any(self.targets) if self.sft else len({rollout.reward for rollout in self.trained}) > 1

    @property
    def targets(self) -> list[float]:
        """For SFT: each rollout's share of the positive rewards."""
        rewards = [max(0.0, rollout.reward or 0.0) for rollout in self.trained]
        return [reward / (sum(rewards) or 1) for reward in rewards]


@dataclass
class Loop:
    policy: Policy
    initial: Policy  # the model as the run found it
    pool: Pool
    recipe: Recipe
    favourites: Favourites | None = None
    votes: dict[str, Vote] = field(default_factory=dict)  # held before the steps. Any other question's pool votes
    vote_epoch: int = 0
    start: dict[tuple[str, int], LogProbs] = field(default_factory=dict)  # the initial model's, by question and order

    def groups(self, visits: Sequence[Visit], exact: bool = False) -> list[Group]:
        """The exact gradient rewards every option; the sampled one, the rollouts of a pool."""
        pools = [self._options(visit) for visit in visits] if exact else self._sample(visits)
        groups = []
        for visit, rollouts in zip(visits, pools, strict=True):
            question, size = visit.question, len(rollouts) if exact else self.recipe.size
            rollouts = [replace(r, phase="train", epoch=visit.epoch) for r in self._weighed(question, rollouts)]
            vote = self.votes.get(question.id) or majority_vote([*rollouts, *self._given(question)])
            if rollouts and question.id not in self.policy.engine.lost and vote.winner != OTHERWISE:
                rewards = self.recipe.reward(question, [replace(rollout, vote=vote) for rollout in rollouts])
            else:
                rewards = [0.0] * size
            trained = [replace(r, reward=reward) for r, reward in zip(rollouts[:size], rewards, strict=False)]
            groups.append(Group([*trained, *rollouts[size:]], vote.agreement, self.recipe.sft))
        return groups

    def _given(self, question: Question) -> list[Rollout]:
        """The user's answer outweighs any pool."""
        answer = self.recipe.answers.get(question.id)
        return [Rollout(question.id, answer, answer, weight=1e9)] if answer else []

    def _options(self, visit: Visit) -> list[Rollout]:
        question = visit.question
        if question.id not in self.votes or question.id in self.policy.engine.lost:
            return []
        if self.votes[question.id].winner == OTHERWISE:  # not even the KL: it is of no class
            return []
        request = self.policy.request(question, Variant(), visit.epoch)
        return [
            Rollout(question.id, text, at, "wide vote", request=replace(request, seed=derive_seed(request.seed, at)))
            for at, text in zip(question.letters, question.choices, strict=True)
            if at == unrotate(question, at, 0)
        ]

    def _sample(self, visits: Sequence[Visit]) -> list[list[Rollout]]:
        questions, epochs, size = [v.question for v in visits], [v.epoch for v in visits], self.recipe.size
        pools = [self.pool.variants(visit.question, visit.epoch) for visit in visits]
        if not self.recipe.traits.frozen:
            return self.policy.sample(questions, pools, epochs)
        own = self.policy.sample(questions, [pool[:size] for pool in pools], epochs)
        voting = self.initial.sample(questions, pools, epochs, size)
        return [[*(replace(r, weight=0.0) for r in ours), *theirs] for ours, theirs in zip(own, voting, strict=True)]

    def _weighed(self, question: Question, rollouts: Sequence[Rollout]) -> Sequence[Rollout]:
        """Under a vote that is held already, the rollouts of an answer divide its share."""
        if vote := self.votes.get(question.id):
            shares, counts = vote.shares, Counter(rollout.answer for rollout in rollouts)
            return [replace(r, weight=shares.get(r.answer or "", 0.0) / counts[r.answer]) for r in rollouts]
        if not self.favourites:
            return rollouts
        discounts = self.favourites.weights(question, (rollout.answer for rollout in rollouts))
        return [replace(r, weight=r.weight * discount) for r, discount in zip(rollouts, discounts, strict=True)]

    def observe(self, visits: Sequence[Visit], groups: Sequence[Group]) -> None:
        """Called with the groups of every process, so that all of them weigh the next votes alike."""
        for visit, group in zip(visits, groups, strict=True):
            if self.favourites and group.rollouts and visit.question.id not in self.votes:
                counts = Counter(rollout.answer for rollout in group.rollouts if rollout.answer)
                self.favourites.observe(visit.question, {name: n / len(group.rollouts) for name, n in counts.items()})

    def hold_vote(self, questions: Sequence[Question], panel: Panel, epoch: int, batches: Batches) -> None:
        """It is given the training questions alone, so it cannot see a held-out photo."""

        def poll(share: Sequence[Question]) -> Rows:
            variants = [self.pool.variants(question, epoch) for question in share]
            rows = panel.poll(SURVEY, share, lambda: panel.policy.sample(share, variants))
            for row in rows:  # for the KL
                ranked = (r for r in panel.pools[row["question_id"]] if r.option_logprobs and r.path == str(STANDARD))
                row["orders"] = list({rollout.shift: rollout.option_logprobs for rollout in ranked}.items())
            return {EVIDENCE: rows}

        questions = [question for question in questions if question.choices]
        (self.votes,) = hold_vote(questions, poll, batches, "surveyed", self.recipe.answers, [SURVEY])
        self.vote_epoch = epoch
        if favourites := self.favourites:
            voted = {question: self.votes[question.id].shares for question in questions if question.id in self.votes}
            for question, shares in voted.items():
                favourites.observe(question, shares)
            for question, shares in voted.items():
                discounts = zip(shares, favourites.weights(question, shares), strict=True)
                self.votes[question.id] = Vote.of({letter: shares[letter] * discount for letter, discount in discounts})

        self.votes |= {
            q.id: majority_vote(given) for q in questions if q.id in self.votes and (given := self._given(q))
        }

    def reference(self, question: Question, shift: int) -> LogProbs:
        """The initial model's log-probabilities. The vote has most of them."""
        if (question.id, shift) not in self.start:
            self.start[question.id, shift] = self.initial.rank(question, self.initial.option_prompt(question, shift))()
        return self.start[question.id, shift]


def expected_loss(logprobs: Tensor, reference: Tensor, rewards: Tensor, beta: float) -> tuple[Tensor, Tensor, Tensor]:
    """The loss whose gradient is GRPO's on an endless group; and its mean reward and KL. Each input is by option."""
    chances = logprobs.exp()
    mean = (chances * rewards).sum()
    deviation = (chances * (rewards - mean) ** 2).sum().sqrt().detach()
    divergence = (chances * (logprobs - reference)).sum()
    advantage = (chances * (rewards - mean.detach())).sum() / (deviation + _EPSILON)
    return beta * divergence - advantage, mean.detach(), divergence.detach()


def schedule(questions: Sequence[Question], count: int, seed: int) -> list[Visit]:
    """`count` visits, in shuffled epochs."""
    epochs = range(math.ceil(count / len(questions)))
    orders = (sorted(questions, key=lambda question: derive_seed(seed, epoch, question.id)) for epoch in epochs)
    return [Visit(question, epoch) for epoch, order in enumerate(orders) for question in order][:count]
