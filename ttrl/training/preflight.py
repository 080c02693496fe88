"""What the first pools say about a run before any step is taken, and whether its vote is better than chance."""

import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import combinations
from statistics import fmean, stdev

from ttrl.data.types import Question
from ttrl.errors import CannotWork
from ttrl.processes import spread, world
from ttrl.rewards.vote import Vote
from ttrl.rollouts.policy import shown_letter
from ttrl.rollouts.types import Rollout
from ttrl.training.loop import Group, Loop, Visit

_FIRST_LOOK = 8
_LONGEST_LOOK = 64
_UPDATE_IN_POOLS, _GUARD_IN_POOLS = 2.0, 0.7  # their cost for each visit, as seen on a CPU
MAX_UNREADABLE = 0.8
WORRYING_UNREADABLE = 0.2
LEAST_QUESTIONS = 16  # fewer cannot show that a model knows nothing
_SURE = 1.64  # standard errors: 95%, on one side
_WORTH_LEARNING = 0.1  # of the way from chance to certainty. While that much is still plausible, the run goes on
_LEAST_LEAD = 0.02  # of the way from an even split to certainty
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


def preflight(loop: Loop, visits: Sequence[Visit], has_names: bool) -> Preflight:
    """Raises if training cannot work. `has_names` says that the vote does not rest on letters alone."""
    groups: list[Group] = []
    started = time.perf_counter()
    # Look further only while there is no signal: with no step taken, training would see these very pools.
    while len(groups) < min(len(visits), _FIRST_LOOK if loop.recipe.exact else _LONGEST_LOOK):
        batch = visits[len(groups) : len(groups) + _FIRST_LOOK]
        groups += spread(loop.groups, batch)
        loop.observe(batch, groups[-len(batch) :])
        if any(group.has_signal for group in groups) or not any(r.answer for group in groups for r in group.rollouts):
            break
    first_pool = (time.perf_counter() - started) / len(groups)
    rollouts = [rollout for group in groups for rollout in group.trained]
    signal = 1.0 if loop.recipe.exact else sum(group.has_signal for group in groups) / len(groups)
    found = Preflight(
        prompt=loop.policy.engine.prompter.text(loop.policy.wording.chat(visits[0].question)),
        example=next((rollout for rollout in rollouts if rollout.answer is None), rollouts[0]).text[:200],
        groups=len(groups),
        unreadable=sum(rollout.answer is None for rollout in rollouts) / len(rollouts),
        truncated=sum(rollout.truncated for rollout in rollouts) / len(rollouts),
        agreement=sum(group.agreement for group in groups) / len(groups),
        signal=signal,
        expected_seconds=_expected_seconds(loop, visits, first_pool, signal),
    )
    logger.info(
        "Preflight, on %d questions. The first prompt:\n    %s\n"
        "  unreadable %.0f%%, cut off %.0f%%, agreement %.0f%%, groups with signal %.0f%%; expect about %s of training",
        found.groups,
        found.prompt[:2000].replace("\n", "\n    "),
        *(100 * share for share in (found.unreadable, found.truncated, found.agreement, found.signal)),
        timedelta(seconds=round(found.expected_seconds)),
    )
    traits = loop.recipe.traits
    reads_answers = traits.votes or "is_gold" in traits.takes
    obstacle = _obstacle(found, reads_answers)
    if traits.votes and not obstacle:
        obstacle = flat_noise([visit.question for visit in _first_epoch(visits)], loop.votes)
    if traits.votes and not obstacle and not has_names:
        obstacle = _look_for_noise(loop, _first_epoch(visits), groups)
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


def _look_for_noise(loop: Loop, visits: Sequence[Visit], groups: Sequence[Group]) -> str | None:
    """Looks further for as long as the pools could be noise."""
    visits, groups = visits[:_LONGEST_LOOK], list(groups[: len(visits)])
    if len(visits) < LEAST_QUESTIONS or not any(r.shift for group in groups for r in group.trained):
        return None
    while True:
        batch = visits[len(groups) : max(len(groups) + _FIRST_LOOK, LEAST_QUESTIONS)]
        groups += spread(loop.groups, batch)
        asked = [visit.question for visit in visits[: len(groups)]]
        reason = lettered_noise(asked, [group.trained for group in groups])
        if not reason or len(groups) == len(visits):
            return reason


def _expected_seconds(loop: Loop, visits: Sequence[Visit], first_pool: float, signal: float) -> float:
    """A rough figure. A question's first pool pays for its image, so a repeated one is timed too."""
    started = time.perf_counter()
    spread(loop.groups, visits[:1])
    pool = (time.perf_counter() - started) / world().num_processes
    if loop.recipe.exact:  # the vote has paid for the images, and only the standard path is trained
        return pool * len(visits) * (1 + (1 + _UPDATE_IN_POOLS) / len(loop.pool.paths) ** 0.5)
    images = max(0.0, first_pool - pool) * len({visit.question.id for visit in visits[_FIRST_LOOK:]})
    return images + pool * len(visits) * (1 + _GUARD_IN_POOLS + signal * _UPDATE_IN_POOLS)


def lettered_noise(questions: Sequence[Question], pools: Sequence[Sequence[Rollout]]) -> str | None:
    """A model that knows something agrees with itself across orders more than its liking for letters explains."""
    asked = [(q, [r for r in pool if r.answer]) for q, pool in zip(questions, pools, strict=True) if q.choices]
    asked = [(question, pool) for question, pool in asked if len({rollout.shift for rollout in pool}) > 1]
    if len({question.id for question, _ in asked}) < LEAST_QUESTIONS:
        return None
    letters = Counter(shown_letter(question, r.answer or "", r.shift) for question, pool in asked for r in pool)
    seen, expected = [], []
    for question, pool in asked:
        total = sum(letters[letter] for letter in question.letters)
        liking = [letters[letter] / total for letter in question.letters]
        pairs = [(first, second) for first, second in combinations(pool, 2) if first.shift != second.shift]
        seen.append(fmean(first.answer == second.answer for first, second in pairs))
        gaps = [first.shift - second.shift for first, second in pairs]
        expected.append(fmean(sum(p * liking[(at + gap) % len(liking)] for at, p in enumerate(liking)) for gap in gaps))
    excess = [have - chance for have, chance in zip(seen, expected, strict=True)]
    mean, error = fmean(excess), stdev(excess) / len(excess) ** 0.5
    if mean > _SURE * error or mean + error > _WORTH_LEARNING * (1 - fmean(expected)):
        return None
    ((favourite, count),) = letters.most_common(1)
    return (
        f"the vote is no better than chance. Two orders of the options give the same answer {fmean(seen):.0%} of the "
        f"time, where guessing gives {fmean(expected):.0%}, and {count / letters.total():.0%} of the replies are "
        f"{favourite!r}, where {fmean(1 / len(question.choices) for question, _ in asked):.0%} is fair. "
        "Try --ask names, --consult auto, or a stronger model."
    )


def flat_noise(questions: Sequence[Question], votes: Mapping[str, Vote]) -> str | None:
    """If the pictures do not move the names, the vote is an even split."""
    voted = [(votes[q.id].agreement, 1 / len(q.choices)) for q in questions if q.choices and q.id in votes]
    if len(voted) < LEAST_QUESTIONS:
        return None
    lead, even = (fmean(column) for column in zip(*voted, strict=True))
    if lead - even > _LEAST_LEAD * (1 - even):
        return None
    return (
        f"the vote is no better than chance. Its winner gets {lead:.0%} on average, where an even split gives "
        f"{even:.0%}: the pictures do not tell these options apart for this model. Check the question and the options."
    )
