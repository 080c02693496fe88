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
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy
from torch import Tensor

from ttrl.answers.equality import same_answer
from ttrl.data.types import OTHERWISE, Question
from ttrl.journal import EVIDENCE, Batches, Journal, Rows
from ttrl.models.paths import STANDARD
from ttrl.processes import from_main
from ttrl.rewards.favourite import Favourites
from ttrl.rewards.panel import SURVEY, Panel, hold_vote
from ttrl.rewards.proposals import Proposals
from ttrl.rewards.vote import Vote, majority_vote
from ttrl.rollouts.policy import LogProbs, Policy, unrotate
from ttrl.rollouts.types import Pool, Rollout, Variant
from ttrl.seeds import derive_seed
from ttrl.training.recipe import Recipe

ABSENT = -1e4  # the log-probability that pads a shorter list of options
LIKELIHOOD = 0.25  # the weight of the best answers' cross-entropy, beside the exact GRPO loss
_EPSILON = 1e-4  # TRL's, beside a group's standard deviation


@dataclass(frozen=True)
class Visit:
    question: Question
    epoch: int
    number: int = 0


@dataclass(frozen=True)
class Group:
    rollouts: Sequence[Rollout]  # those with a reward are trained on
    agreement: float = 0.0  # of the vote
    sft: bool = False
    exact: bool = False  # its rollouts are the options, so even a lone one can be learnt

    @property
    def trained(self) -> list[Rollout]:
        return [rollout for rollout in self.rollouts if rollout.reward is not None]

    @property
    def has_signal(self) -> bool:
        rewards = {rollout.reward or 0.0 for rollout in self.trained}
        any_positive = max(rewards, default=0.0) > 0
        return any_positive if self.sft else len(rewards) > 1 or (self.exact and any_positive)

    @property
    def targets(self) -> list[float]:
        """Of a cross-entropy. SFT shares it by the positive rewards; beside GRPO, the best rollouts have it all."""
        rewards = [rollout.reward or 0.0 for rollout in self.trained]
        best = max(rewards) if self.has_signal else None
        weights = [max(0.0, reward) if self.sft else float(reward == best) for reward in rewards]
        return [weight / (sum(weights) or 1) for weight in weights]

    def by_option(self, question: Question, values: Sequence[Any]) -> list[float]:
        """From a value for each trained rollout. Equal options have the same."""
        by_answer = dict(zip((rollout.answer for rollout in self.trained), values, strict=True))
        return [by_answer[unrotate(question, letter, 0)] for letter in question.letters]


@dataclass
class Loop:
    policy: Policy
    initial: Policy  # the model as the run found it
    pool: Pool
    recipe: Recipe
    favourites: Favourites | None = None
    votes: dict[str, Vote] = field(default_factory=dict)  # held before the steps. Any other question's pool votes
    vote_epoch: int = 0
    proposals: Proposals = field(default_factory=Proposals)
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
            groups.append(Group([*trained, *rollouts[size:]], vote.agreement, self.recipe.sft, exact))
        return groups

    def _given(self, question: Question) -> list[Rollout]:
        """The user's answer outweighs any pool."""
        answer = self.recipe.answers.get(question.id)
        return [Rollout(question.id, answer, answer, weight=1e9)] if answer else []

    def _options(self, visit: Visit) -> list[Rollout]:
        question = self.proposals.closed(visit.question)
        if question.id not in self.votes or question.id in self.policy.engine.lost:
            return []
        if self.votes[question.id].winner == OTHERWISE:  # not even the KL: it is of no class
            return []
        request = self.policy.request(question, Variant(), visit.epoch)
        return [
            Rollout(question.id, text, at, "vote", request=replace(request, seed=derive_seed(request.seed, at)))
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
            shares, counts = vote.shares, Counter(answers := [vote.candidate(r.answer) or "" for r in rollouts])
            return [replace(r, weight=shares.get(a, 0.0) / counts[a]) for r, a in zip(rollouts, answers, strict=True)]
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

        questions = [question for question in questions if question.choices or panel.wording.opens]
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

    def recall(self, journal: Journal) -> None:
        """The vote as it was stored, so that a resumed run has the very same."""
        self.votes = {name: Vote.of(shares) for name, shares in (journal.progress.votes or {}).items()}
        self.vote_epoch, self.proposals = journal.progress.vote_epoch, Proposals.of(journal)
        self.start = from_main(lambda: _starts(journal))
        for name, answer in {**self.recipe.answers, **self.recipe.gold}.items():  # it can be learnt only as a candidate
            if (found := self.proposals.candidates.get(name)) and not any(same_answer(answer, one) for one in found):
                found[answer] = answer
                self.start.pop((name, 0), None)

    def exact_loss(
        self, batch: Sequence[tuple[Visit, Group]], score: Callable[[list[Any]], Tensor], beta: float
    ) -> list[Tensor]:
        """The means of `expected_loss`. `score` gives the policy's log-probabilities of the options of some prompts."""
        rows = [
            (self.proposals.closed(v.question), shift, group) for v, group in batch for shift in self._orders(v, group)
        ]
        # First: the initial model's weights are swapped in, which a pass that awaits its gradient would not survive.
        references = self._references([row[:2] for row in rows]) if beta else None
        logprobs = score([(question, self.policy.option_prompt(question, shift)) for question, shift, _ in rows])

        def table(values: Iterable[Sequence[float]], padding: float) -> Tensor:
            return logprobs.new_tensor([[*row, *[padding] * (logprobs.shape[1] - len(row))] for row in values])

        start = table(references, ABSENT) if references else logprobs.detach()
        rewards = table(
            (group.by_option(question, [r.reward for r in group.trained]) for question, _, group in rows), 0
        )
        loss, *figures = expected_loss(logprobs, start, rewards, beta, self.recipe.temperature or 1.0)
        targets = table((group.by_option(question, group.targets) for question, _, group in rows), 0)
        # Among all replies, so the mass cannot drain to those that are no option. And unlike GRPO's gradient, this one
        # does not vanish for an answer that has become unlikely, so an abandoned letter comes back.
        cross_entropy = -(logprobs * targets).sum(1) / targets.sum(1).clamp(min=1)
        loss = cross_entropy if self.recipe.sft else loss + LIKELIHOOD * cross_entropy
        return [values.mean() for values in (loss, *figures)]

    def _orders(self, visit: Visit, group: Group) -> list[int]:
        """Two, which put the best option under each letter in turn. Else a step would teach the model that letter."""
        question, count = visit.question, len(visit.question.choices)
        if self.policy.wording.by_name(question) or not (self.pool.rotate and question.can_rotate):
            return [0]
        best = int(numpy.argmax(group.by_option(question, [rollout.reward for rollout in group.trained])))
        return [(best - visit.number - turn) % count for turn in (0, count // 2)]

    def _references(self, asked: Sequence[tuple[Question, int]]) -> list[LogProbs]:
        """The initial model's log-probabilities. The vote has most of them."""
        missing = [(question, shift) for question, shift in asked if (question.id, shift) not in self.start]
        results = [
            self.initial.rank(question, self.initial.option_prompt(question, shift)) for question, shift in missing
        ]
        self.start |= {(q.id, shift): result() for (q, shift), result in zip(missing, results, strict=True)}
        return [self.start[question.id, shift] for question, shift in asked]


def _starts(journal: Journal) -> dict[tuple[str, int], LogProbs]:
    rows = journal.read(EVIDENCE)
    return {(row["question_id"], shift): tuple(values) for row in rows for shift, values in row.get("orders", ())}


def expected_loss(
    logprobs: Tensor, reference: Tensor, rewards: Tensor, beta: float, temperature: float = 1.0
) -> tuple[Tensor, ...]:
    """The loss whose gradient is GRPO's on an endless group; its mean reward, its KL and the chance of the best reward.

    Each input has a column for each option, and the policy is taken among those alone.
    """
    now, before = ((values / temperature).log_softmax(-1) for values in (logprobs, reference))
    chances = now.exp()
    mean = (chances * rewards).sum(-1, keepdim=True).detach()
    deviation = (chances * (rewards - mean) ** 2).sum(-1).sqrt().detach()
    divergence = (chances * (now - before)).sum(-1)
    advantage = (chances * (rewards - mean)).sum(-1) / (deviation + _EPSILON)
    agreement = (chances * (rewards == rewards.amax(-1, keepdim=True))).sum(-1)
    return beta * divergence - advantage, mean, divergence.detach(), agreement.detach()


def schedule(questions: Sequence[Question], count: int, seed: int) -> list[Visit]:
    """`count` visits, in shuffled epochs."""
    epochs = range(math.ceil(count / len(questions)))
    orders = (sorted(questions, key=lambda question: derive_seed(seed, epoch, question.id)) for epoch in epochs)
    visits = ((question, epoch) for epoch, order in enumerate(orders) for question in order)
    return [Visit(*visit, number) for number, visit in zip(range(count), visits, strict=False)]
