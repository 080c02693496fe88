"""The wide vote: from the evidence on every question to each option's share. See docs/method.md."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy
from scipy.special import softmax

from ttrl.data.types import MAX_OPTIONS, Question
from ttrl.journal import Shares
from ttrl.rewards.evidence import LEAST_CAPTIONS, LEAST_NEIGHBOURHOOD, Evidence
from ttrl.rewards.neighbours import NEIGHBOURS, agreement_over_chance, nearest, spread_votes

_BLANK_IN_PHOTOS = 20  # what the blank picture weighs in a name's baseline
_FARTHEST_BASELINE = 0.75  # from the blank's, in standard deviations of the folder's scores
_BASELINE_ROUNDS = 10
_SAMPLED_PHOTOS = 5000
_LEAST_AGREEMENT = 0.1  # below it, looks say nothing of the answers
_LEAST_CORRELATION = 0.3  # below it, captions speak of something other than the question

Member = tuple[Question, Evidence]


def conclude(questions: Sequence[Question], evidence: Mapping[str, Evidence]) -> dict[str, Shares]:
    """Every option's share, the leader first, for each question that has evidence."""
    votes = {}
    for members in _groups([(q, evidence[q.id]) for q in questions if evidence.get(q.id, Evidence()).own is not None]):
        names = {name: at for at, name in enumerate(_names(members))}
        places = {choices: numpy.array([names[c] for c in choices]) for choices in {q.choices for q, _ in members}}
        columns = [places[question.choices] for question, _ in members]
        shares = _shares([found for _, found in members], columns, len(names))
        for (question, _), row, own in zip(members, shares, columns, strict=True):
            firsts = numpy.sort(numpy.unique(own, return_index=True)[1])  # options of the same text are one answer
            values = row[own[firsts]] / row[own[firsts]].sum()
            leading = numpy.argsort(-values, kind="stable")
            votes[question.id] = {question.letters[firsts[at]]: float(values[at]) for at in leading}
    return votes


def _names(members: Sequence[Member]) -> list[str]:
    return sorted({name for choices in {question.choices for question, _ in members} for name in choices})


def _groups(members: Sequence[Member]) -> Iterator[Sequence[Member]]:
    """Photos with the same question can learn from one another. Each other question stands alone."""
    groups = defaultdict(list)
    for question, found in members:
        has = tuple(part is not None for part in (found.names, found.blank, found.look, found.caption))
        groups[(question.text, has) if any(has[1:]) else question.id].append((question, found))
    for group in groups.values():
        yield from [group] if len(_names(group)) <= MAX_OPTIONS else ([member] for member in group)


def _shares(found: Sequence[Evidence], columns: Sequence[numpy.ndarray], width: int) -> numpy.ndarray:
    def table(part: str) -> numpy.ndarray:
        """A row for each question, and minus infinity for a name that is not among its options."""
        values = numpy.full((len(found), width), -numpy.inf, "float32")
        for row, one, own in zip(values, found, columns, strict=True):
            numpy.logaddexp.at(row, own, getattr(one, part))
        return values

    first = found[0]
    by_name, by_letter = (table("own"), 0) if first.names is None else (table("names"), table("own"))
    if first.blank is not None:
        by_name -= numpy.nan_to_num(table("blank"), neginf=0)
    if first.caption is not None and len(found) >= LEAST_CAPTIONS and _go_together(by_name, table("caption")):
        by_name = (by_name + table("caption")) / 2
    if first.blank is not None:
        by_name = less_baseline(by_name)
    shares = softmax(by_name + by_letter, axis=1)
    if first.look is None or len(found) < LEAST_NEIGHBOURHOOD:
        return shares
    neighbours = nearest(numpy.array([one.look for one in found]), NEIGHBOURS)
    return spread_votes(shares, neighbours) if agreement_over_chance(shares, neighbours) >= _LEAST_AGREEMENT else shares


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
