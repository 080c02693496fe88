"""What the first pools say about a run, before any step is taken."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from ttrl.errors import CannotWork
from ttrl.processes import spread, world
from ttrl.rewards.functions import traits_of
from ttrl.rewards.vote import vote
from ttrl.training import noise
from ttrl.training.groups import Group, GroupSampler, Visit

_FIRST_LOOK = 8
_LONGEST_LOOK = 64
_UPDATE_IN_POOLS, _GUARD_IN_POOLS = 2.0, 0.7  # their cost for each visit, as seen on a CPU
MAX_UNREADABLE = 0.8
WORRYING_UNREADABLE = 0.2

logger = logging.getLogger(__name__)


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


def preflight(sampler: GroupSampler, visits: Sequence[Visit], exact: bool, has_names: bool) -> Preflight:
    """Raises if training cannot work. `has_names` says that the vote does not rest on letters alone."""
    groups: list[Group] = []
    started = time.perf_counter()
    # Look further only while there is no signal: with no step taken, training would see these very pools.
    while len(groups) < min(len(visits), _FIRST_LOOK if exact else _LONGEST_LOOK):
        batch = visits[len(groups) : len(groups) + _FIRST_LOOK]
        groups += spread(sampler.sample, batch)
        sampler.observe(batch, groups[-len(batch) :])
        if any(group.has_signal for group in groups) or not any(r.answer for group in groups for r in group.entries):
            break
    first_pool = (time.perf_counter() - started) / len(groups)
    rollouts = [rollout for group in groups for rollout in group.trained]
    signal = 1.0 if exact else sum(group.has_signal for group in groups) / len(groups)
    found = Preflight(
        prompt=sampler.policy.engine.prompter.text(sampler.policy.wording.chat(visits[0].question)),
        example=next((rollout for rollout in rollouts if rollout.answer is None), rollouts[0]).text[:200],
        groups=len(groups),
        unreadable=sum(rollout.answer is None for rollout in rollouts) / len(rollouts),
        truncated=sum(rollout.truncated for rollout in rollouts) / len(rollouts),
        agreement=sum(vote(group.entries).agreement for group in groups) / len(groups),
        signal=signal,
        expected_seconds=_expected_seconds(sampler, visits, first_pool, signal, exact),
    )
    logger.info(
        "Preflight, on %d pools. The first prompt:\n    %s\n"
        "  unreadable %.0f%%, cut off %.0f%%, agreement %.0f%%, groups with signal %.0f%%; expect about %s of training",
        found.groups,
        found.prompt[:2000].replace("\n", "\n    "),
        *(100 * share for share in (found.unreadable, found.truncated, found.agreement, found.signal)),
        timedelta(seconds=round(found.expected_seconds)),
    )
    traits = traits_of(sampler.reward)
    reads_answers = traits.votes or "is_gold" in traits.takes
    obstacle = _obstacle(found, reads_answers)
    if traits.votes and not obstacle:
        obstacle = noise.flat_noise([visit.question for visit in _first_epoch(visits)], sampler.wide_votes)
    if traits.votes and not obstacle and not has_names:
        obstacle = _lettered_noise(sampler, _first_epoch(visits), groups)
    if obstacle:
        raise CannotWork(f"Training cannot work: {obstacle} (--preflight false trains anyway.)")
    if reads_answers and found.unreadable > WORRYING_UNREADABLE:
        logger.warning("Many replies are unreadable, such as %r.", found.example)
    return found


def _first_epoch(visits: Sequence[Visit]) -> list[Visit]:
    return [visit for visit in visits if not visit.epoch]


def _obstacle(found: Preflight, reads_answers: bool) -> str | None:
    if reads_answers and found.unreadable > MAX_UNREADABLE:
        advice = "Raise --max_new_tokens." if found.truncated > 0.5 else "Check the prompt, the model and --paths."
        return (
            f"{found.unreadable:.0%} of the replies commit to no answer ({found.truncated:.0%} were cut off), "
            f"such as {found.example!r}. {advice} --reward certainty needs no answers."
        )
    if not found.signal:
        return (
            f"the rewards are equal within each of {found.groups} groups (agreement {found.agreement:.0%}), so no "
            "step would change the model. Try more or harder questions, a higher --temperature or a larger --n."
        )
    return None


def _lettered_noise(sampler: GroupSampler, visits: Sequence[Visit], groups: Sequence[Group]) -> str | None:
    """Looks further for as long as the pools could be noise."""
    visits, groups = visits[:_LONGEST_LOOK], list(groups[: len(visits)])
    if len(visits) < noise.LEAST_QUESTIONS or not any(r.shift for group in groups for r in group.trained):
        return None
    while True:
        batch = visits[len(groups) : max(len(groups) + _FIRST_LOOK, noise.LEAST_QUESTIONS)]
        groups += spread(sampler.sample, batch)
        asked = [visit.question for visit in visits[: len(groups)]]
        reason = noise.lettered_noise(asked, [group.trained for group in groups])
        if not reason or len(groups) == len(visits):
            return reason


def _expected_seconds(
    sampler: GroupSampler, visits: Sequence[Visit], first_pool: float, signal: float, exact: bool
) -> float:
    """A rough figure. A question's first pool pays for its image, so a repeated one is timed too."""
    started = time.perf_counter()
    spread(sampler.sample, visits[:1])
    pool = (time.perf_counter() - started) / world().num_processes
    if exact:  # the vote has paid for the images, and only the standard path is trained
        return pool * len(visits) * (1 + (1 + _UPDATE_IN_POOLS) / len(sampler.pool.paths) ** 0.5)
    images = max(0.0, first_pool - pool) * len({visit.question.id for visit in visits[_FIRST_LOOK:]})
    return images + pool * len(visits) * (1 + _GUARD_IN_POOLS + signal * _UPDATE_IN_POOLS)
