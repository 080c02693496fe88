"""What the first pools say about a run, before any step is taken."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from ttrl.processes import spread, world
from ttrl.rewards.vote import vote
from ttrl.rollouts.types import Rollout
from ttrl.training.groups import GroupSampler, Visit, has_signal

_FIRST_LOOK = 8
_LONGEST_LOOK = 64
_UPDATE_IN_POOLS, _GUARD_IN_POOLS = 2.0, 0.7  # their cost for each visit, as seen on a CPU
MAX_UNREADABLE = 0.8
WORRYING_UNREADABLE = 0.2


@dataclass(frozen=True)
class Preflight:
    prompt: str
    example: str  # a reply; an unreadable one if there is any
    groups: int
    unreadable: float
    truncated: float
    agreement: float
    signal: float  # the share of groups whose rewards differ
    expected_seconds: float

    def obstacle(self, reads_answers: bool) -> str | None:
        if reads_answers and self.unreadable > MAX_UNREADABLE:
            advice = "Raise --max_new_tokens." if self.truncated > 0.5 else "Check the prompt, the model and --paths."
            return (
                f"{self.unreadable:.0%} of the replies commit to no answer ({self.truncated:.0%} were cut off), "
                f"such as {self.example!r}. {advice} --reward certainty needs no answers."
            )
        if not self.signal:
            return (
                f"the rewards are equal within each of {self.groups} groups (agreement {self.agreement:.0%}), so no "
                "step would change the model. Try more or harder questions, a higher --temperature or a larger --n."
            )
        return None


def preflight(sampler: GroupSampler, visits: Sequence[Visit]) -> Preflight:
    groups: list[list[Rollout]] = []
    started = time.perf_counter()
    # Look further only while there is no signal: with no step taken, training would see these very pools.
    while len(groups) < min(len(visits), _LONGEST_LOOK) and not any(map(has_signal, groups)):
        batch = visits[len(groups) : len(groups) + _FIRST_LOOK]
        groups += spread(sampler.sample, batch)
        sampler.observe(batch, groups[-len(batch) :])
        if not any(rollout.answer for group in groups for rollout in group):
            break
    first_pool = (time.perf_counter() - started) / len(groups)
    rollouts = [rollout for group in groups for rollout in group]
    signal = sum(map(has_signal, groups)) / len(groups)
    return Preflight(
        prompt=sampler.policy.engine.prompter.text(sampler.policy.wording.chat(visits[0].question)),
        example=next((rollout for rollout in rollouts if rollout.answer is None), rollouts[0]).text[:200],
        groups=len(groups),
        unreadable=sum(rollout.answer is None for rollout in rollouts) / len(rollouts),
        truncated=sum(rollout.truncated for rollout in rollouts) / len(rollouts),
        agreement=sum(vote(group).agreement for group in groups) / len(groups),
        signal=signal,
        expected_seconds=_expected_seconds(sampler, visits, first_pool, signal),
    )


def _expected_seconds(sampler: GroupSampler, visits: Sequence[Visit], first_pool: float, signal: float) -> float:
    """A rough figure. A question's first pool pays for its image, so a repeated one is timed too."""
    started = time.perf_counter()
    spread(sampler.sample, visits[:1])
    pool = (time.perf_counter() - started) / world().num_processes
    images = max(0.0, first_pool - pool) * len({visit.question.id for visit in visits[_FIRST_LOOK:]})
    return images + pool * len(visits) * (1 + _GUARD_IN_POOLS + signal * _UPDATE_IN_POOLS)
