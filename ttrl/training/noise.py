"""Whether a vote is better than chance, judged without labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean, stdev

from ttrl.data.types import Question
from ttrl.journal import Shares
from ttrl.rollouts.policy import as_shown
from ttrl.rollouts.types import Rollout

LEAST_QUESTIONS = 16  # fewer cannot show that a model knows nothing
_SURE = 1.64  # standard errors: 95%, on one side
_WORTH_LEARNING = 0.1  # of the way from chance to certainty. While that much is still plausible, the run goes on
_LEAST_LEAD = 0.02  # of the way from an even split to certainty


def lettered_noise(questions: Sequence[Question], pools: Sequence[Sequence[Rollout]]) -> str | None:
    """A model that knows something agrees with itself across orders more than its liking for letters explains."""
    asked = [(q, [r for r in pool if r.answer]) for q, pool in zip(questions, pools, strict=True) if q.choices]
    asked = [(question, pool) for question, pool in asked if len({rollout.shift for rollout in pool}) > 1]
    if len({question.id for question, _ in asked}) < LEAST_QUESTIONS:
        return None
    letters = Counter(as_shown(question, r.answer or "", r.shift) for question, pool in asked for r in pool)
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


def flat_noise(questions: Sequence[Question], votes: Mapping[str, Shares]) -> str | None:
    """If the pictures do not move the names, the vote is an even split."""
    voted = [(max(votes[q.id].values()), 1 / len(q.choices)) for q in questions if votes.get(q.id)]
    if len(voted) < LEAST_QUESTIONS:
        return None
    lead, even = (fmean(column) for column in zip(*voted, strict=True))
    if lead - even > _LEAST_LEAD * (1 - even):
        return None
    return (
        f"the vote is no better than chance. Its winner gets {lead:.0%} on average, where an even split gives "
        f"{even:.0%}: the pictures do not tell these options apart for this model. Check the question and the options."
    )
