"""From what the voters said to each question's vote. Arrays in, votes out, and no model. See docs/method.md."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy
from scipy.special import softmax

from ttrl.data.types import LABELS, MAX_OPTIONS, Question
from ttrl.rewards.neighbours import agreement_over_chance, nearest, propagate
from ttrl.rewards.vote import Vote

POOL, NAMES, CAPTION, BLANK, NEIGHBOURS = "pool", "names", "caption", "blank", "neighbours"
LEAST_NEIGHBOURHOOD = 40  # among fewer photos, the nearest are too seldom of the same class
LEAST_CAPTIONS = 10  # fewer cannot show whether captions have a bearing on the question
_BLANK_IN_PHOTOS = 20  # what the blank picture weighs in a name's baseline
_FARTHEST_BASELINE = 0.75  # from the blank's, in standard deviations of the folder's scores
_BASELINE_ROUNDS = 10
_SAMPLED_PHOTOS = 5000
_LEAST_AGREEMENT = 0.1  # below it, looks say nothing of the answers
_LEAST_CORRELATION = 0.3  # below it, captions speak of something other than the question
Said = Mapping[str, numpy.ndarray]  # of one question, by voter


def combine(questions: Sequence[Question], said: Mapping[str, Said]) -> dict[str, Vote]:
    votes = {}
    for group in _groups([question for question in questions if question.id in said], said):
        names = {name: at for at, name in enumerate(_names(group))}
        places = {choices: numpy.array([names[c] for c in choices]) for choices in {q.choices for q in group}}
        # A row for each question, and minus infinity for a name that is not among its options.
        voters = [voter for voter in said[group[0].id] if voter != NEIGHBOURS]
        scores = {voter: numpy.full((len(group), len(names)), -numpy.inf, "float32") for voter in voters}
        for row, question in enumerate(group):
            for voter, table in scores.items():
                numpy.logaddexp.at(table[row], places[question.choices], said[question.id][voter])
        own = shared = _shares(scores)
        if NEIGHBOURS in said[group[0].id] and len(group) >= LEAST_NEIGHBOURHOOD:
            neighbours = nearest(numpy.array([said[question.id][NEIGHBOURS] for question in group]))
            if agreement_over_chance(own, neighbours) >= _LEAST_AGREEMENT:
                shared = propagate(own, neighbours)
        firsts = {choices: numpy.sort(numpy.unique(at, return_index=True)[1]) for choices, at in places.items()}
        for row, question in enumerate(group):
            options = firsts[question.choices]  # options of the same text are one answer
            options = options[numpy.argsort(-shared[row, places[question.choices][options]], kind="stable")]
            columns = places[question.choices][options]
            values = shared[row, columns] / shared[row, columns].sum()
            parts = {voter: table[row, columns] for voter, table in scores.items()}
            votes[question.id] = Vote([LABELS[at] for at in options], values, parts, own[row, columns])
    return votes


def _names(questions: Sequence[Question]) -> list[str]:
    return sorted({name for choices in {question.choices for question in questions} for name in choices})


def _groups(questions: Sequence[Question], said: Mapping[str, Said]) -> Iterator[Sequence[Question]]:
    """Photos with the same question can learn from one another. Each other question stands alone."""
    groups = defaultdict(list)
    for question in questions:
        voters = frozenset(said[question.id])
        groups[(question.text, voters) if voters & {BLANK, CAPTION, NEIGHBOURS} else question.id].append(question)
    for group in groups.values():
        yield from [group] if len(_names(group)) <= MAX_OPTIONS else ([question] for question in group)


def _shares(scores: Mapping[str, numpy.ndarray]) -> numpy.ndarray:
    """The model's likelihoods of the names are calibrated together. Every other voter's scores are added to them."""
    named = NAMES if NAMES in scores else POOL
    total = scores[named] - numpy.nan_to_num(scores.get(BLANK, 0), neginf=0)
    if CAPTION in scores and len(total) >= LEAST_CAPTIONS and _go_together(total, scores[CAPTION]):
        total = (total + scores[CAPTION]) / 2
    if BLANK in scores:
        total = less_baseline(total)
    return softmax(
        total + sum(table for voter, table in scores.items() if voter not in (named, BLANK, CAPTION)), axis=1
    )


def _go_together(first: numpy.ndarray, second: numpy.ndarray) -> bool:
    """Whether the pictures move two voters the same way."""
    one, other = _variation(_sample(first)), _variation(_sample(second))
    return (one * other).sum() > _LEAST_CORRELATION * numpy.linalg.norm(one) * numpy.linalg.norm(other)


def less_baseline(scores: numpy.ndarray) -> numpy.ndarray:
    """Takes out what each name scores on photos that are not of it, beyond the blank picture.

    The mean over all photos would assume even classes, and so punish one that really is the commonest. A lead that is
    large beside the differences between the photos is taken as real: the folder may hold that class alone.
    """
    sample = _sample(scores)
    offered, centred = numpy.isfinite(sample), _centred(sample)
    limit = _FARTHEST_BASELINE * numpy.linalg.norm(_variation(sample)) / numpy.sqrt(offered.sum(dtype=scores.dtype))
    baseline = numpy.zeros(scores.shape[1], scores.dtype)
    for _ in range(_BASELINE_ROUNDS):
        is_another = offered * (1 - softmax(sample - baseline, axis=1))
        baseline = ((is_another * centred).sum(0) / (is_another.sum(0) + _BLANK_IN_PHOTOS)).clip(-limit, limit)
    return scores - baseline


def _sample(scores: numpy.ndarray) -> numpy.ndarray:
    return scores[:: -(-len(scores) // _SAMPLED_PHOTOS)]


def _centred(scores: numpy.ndarray) -> numpy.ndarray:
    """About each photo's mean, and 0 for a name that is not among its options."""
    offered = numpy.isfinite(scores)
    return numpy.where(offered, scores - scores.mean(1, where=offered, keepdims=True), 0)


def _variation(scores: numpy.ndarray) -> numpy.ndarray:
    """What is left when each photo's mean and each name's are taken out."""
    offered, centred = numpy.isfinite(scores), _centred(scores)
    return offered * (centred - centred.sum(0) / offered.sum(0, dtype=scores.dtype).clip(1))
