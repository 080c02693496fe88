"""From what the voters said to each question's vote. Arrays in, votes out, and no model. See docs/method.md."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy
from scipy.special import softmax
from scipy.stats import median_abs_deviation

from ttrl.data.types import MAX_OPTIONS, OTHERWISE, Question
from ttrl.rewards.correction import corrected
from ttrl.rewards.neighbours import NEAREST, SPREAD, agreement_over_chance, joined, links_of, nearest, propagate, unit
from ttrl.rewards.vote import Vote
from ttrl.rewards.weights import by_agreement, by_disputes, weighed_sum
from ttrl.rollouts.wording import OTHER_WORDINGS

POOL, NAMES, CAPTION, BLANK, NEIGHBOURS, WORDINGS = "pool", "names", "caption", "blank", "neighbours", "wordings"
LOOKS, NONE = " (looks)", " (none)"  # after a voter's name: its vector for the photo, and its score for no listed class
LEAST_REPEATS = 5  # of a question, for its photos to learn from one another
LEAST_CAPTIONS = 10  # fewer cannot show whether captions have a bearing on the question
LEAST_NEIGHBOURHOOD = 40  # among fewer photos, the nearest are too seldom of the same class
_OWN = (POOL, NAMES, CAPTION, BLANK, NEIGHBOURS, WORDINGS)
_BLANK_IN_PHOTOS = 20  # what the blank picture weighs in a name's baseline
_BLANK_OF_ITS_OWN = 0.5  # for a question of its own, whose words hold a part of the answer
_FARTHEST_BASELINE = 0.75  # from the blank's, in standard deviations of the folder's scores
_BASELINE_ROUNDS = 10
_SAMPLED_PHOTOS = 5000
_LEAST_AGREEMENT = 0.1  # below it, looks say nothing of the answers
_LEAST_SAY = 0.15  # the looks of a voter with less weight would overrule a better one
_LEAST_CORRELATION = 0.3  # below it, captions speak of something other than the question
_STRANGE = 1.5  # deviations from the folder's median, at which a photo is as likely a stranger as not
_STEEP = 3.0  # log-odds for each deviation
_REWORDED = len(OTHER_WORDINGS) / (1 + len(OTHER_WORDINGS))
Said = Mapping[str, numpy.ndarray]  # of one question, by voter
Tables = dict[str, numpy.ndarray]  # by voter: a row for each question, and minus infinity where it has no such option


def combine(
    questions: Sequence[Question], said: Mapping[str, Said], answers: Mapping[str, str] | None = None
) -> dict[str, Vote]:
    """The user's `answers` correct the other photos. An answered photo's own vote is cross-validated."""
    voted = [question for question in questions if POOL in said.get(question.id, ())]
    groups, votes = defaultdict[tuple[str, frozenset[str]], list[Question]](list), dict[str, Vote]()
    alone: dict[frozenset[str], list[Question]] = defaultdict(list)
    has_others = any(voter not in _OWN for one in said.values() for voter in one)
    for question in voted:
        voters = frozenset(said[question.id]) & set(_OWN)
        (alone[voters | {"open"}] if question.proposed else groups[question.text, voters]).append(question)
    for (_, voters), group in groups.items():
        # A teacher is judged better on all the questions than on a handful.
        least = LEAST_NEIGHBOURHOOD if has_others and not group[0].otherwise else LEAST_REPEATS
        if len(group) >= min(least, len(voted)) and len(_names(group)) <= MAX_OPTIONS:
            votes |= _on_one_question(group, [said[question.id] for question in group], answers or {})
        else:
            alone[voters] += group
    for group in alone.values():
        votes |= _each_on_its_own(group, [said[question.id] for question in group])
    return votes


def _each_on_its_own(questions: Sequence[Question], said: Sequence[Said]) -> dict[str, Vote]:
    """Questions of their own share only the voters' weights."""
    columns = [numpy.array([q.choices.index(choice) for choice in q.choices]) for q in questions]
    tables = _tables(said, columns)
    if BLANK in tables:
        tables[NAMES if NAMES in tables else POOL] -= _BLANK_OF_ITS_OWN * numpy.nan_to_num(tables[BLANK], neginf=0)
    weighed = {voter: table for voter, table in _with_wordings(tables).items() if voter != BLANK}
    weights = by_agreement(weighed, [voter for voter in weighed if voter in _OWN], questions[0].proposed)
    shares, named = softmax(weighed_sum(weighed, weights), axis=1), NAMES if NAMES in tables else POOL
    if WORDINGS in tables:
        weights |= {named: (1 - _REWORDED) * weights[named], WORDINGS: _REWORDED * weights[named]}
    if questions[0].proposed:  # the rest is the model's chance of giving none of the candidates
        shares *= numpy.exp(weighed[POOL]).sum(1, keepdims=True).clip(1e-6, 1)
    return _votes(questions, said, columns, shares, shares, tables, weights)


def _with_wordings(tables: Tables) -> Tables:
    """Each wording counts as much as the run's own."""
    named = NAMES if NAMES in tables else POOL
    mean = {named: (1 - _REWORDED) * tables[named] + _REWORDED * tables[WORDINGS]} if WORDINGS in tables else {}
    return {voter: table for voter, table in (tables | mean).items() if voter != WORDINGS}


def _on_one_question(
    questions: Sequence[Question], said: Sequence[Said], answers: Mapping[str, str]
) -> dict[str, Vote]:
    """Many photos with one question, which can learn from one another."""
    names = {name: at for at, name in enumerate(_names(questions))}
    places = {choices: numpy.array([names[c] for c in choices]) for choices in {q.choices for q in questions}}
    columns = [places[question.choices] for question in questions]
    tables, looks = _tables(said, columns), _looks(said)
    own, parts = own_scores(tables)
    others = {voter: table for voter, table in tables.items() if voter not in _OWN}
    weights = by_disputes(POOL, own, others, looks)
    scores = weighed_sum({POOL: own} | others, weights)
    features = joined(looks, weights) if looks else None
    is_overruled = sum(weights[voter] for voter in looks) < _LEAST_SAY
    if questions[0].otherwise:  # in a last column
        odds = _stranger_odds(said, tables, weights, scores, features)
        scores = numpy.column_stack([scores, scores.max(1) + odds])
    weights |= {voter: part * weights[POOL] for voter, part in parts.items()}
    first = shares = softmax(scores, axis=1)
    if features is None:
        return _votes(questions, said, columns, shares, first, tables, weights)

    links = None
    if len(questions) >= LEAST_NEIGHBOURHOOD:
        labels = first.argmax(1)
        neighbours = nearest(features, max(1, min(NEAREST, round(numpy.bincount(labels)[labels].mean()) - 1)))
        if not is_overruled and agreement_over_chance(first, neighbours) >= _LEAST_AGREEMENT:
            links = links_of(neighbours)
        tables[NEIGHBOURS] = numpy.log(sum(first[column, : len(names)] for column in neighbours.T) + 1e-9)
        # A model's own looks add nothing where its scores come from those very looks.
        weights[NEIGHBOURS] = SPREAD * (links is not None and (looks.keys() != {POOL} or NEIGHBOURS in said[0]))
        shares = propagate(first, links) if weights[NEIGHBOURS] else first
    votes = _votes(questions, said, columns, shares, first, tables, weights)

    known = {
        row: len(names) if answer == OTHERWISE else columns[row][question.letters.index(answer)]
        for row, question in enumerate(questions)
        if (answer := answers.get(question.id)) and (answer != OTHERWISE or question.otherwise)
    }
    if not known:
        return votes
    shares = corrected(scores, features, links, known)
    taught = _votes(questions, said, columns, shares, first, tables, weights)
    return {name: replace(vote, uncorrected=votes[name].winner) for name, vote in taught.items()}


def _names(questions: Sequence[Question]) -> list[str]:
    return sorted({name for choices in {question.choices for question in questions} for name in choices})


def _tables(said: Sequence[Said], columns: Sequence[numpy.ndarray]) -> Tables:
    """Options of the same text share a column. Where a voter said nothing, its row is flat."""
    voters = dict.fromkeys(v for one in said for v in one if v != NEIGHBOURS and not v.endswith((LOOKS, NONE)))
    shape = len(said), max(1, *map(max, columns)) + 1
    tables = {voter: numpy.full(shape, -numpy.inf, "float32") for voter in voters}
    for voter, table in tables.items():
        for row, one, own in zip(table, said, columns, strict=True):
            if voter in one:
                numpy.logaddexp.at(row, own, one[voter])
            else:
                row[own] = 0
    return tables


def _looks(said: Sequence[Said]) -> Tables:
    """By the voter that saw them, if it saw every photo."""
    names = [name for name in said[0] if (name == NEIGHBOURS or name.endswith(LOOKS)) and all(name in s for s in said)]
    return {POOL if n == NEIGHBOURS else n.removesuffix(LOOKS): numpy.array([one[n] for one in said]) for n in names}


def _votes(
    questions: Sequence[Question],
    said: Sequence[Said],
    columns: Sequence[numpy.ndarray],
    shares: numpy.ndarray,
    first: numpy.ndarray,
    tables: Tables,
    weights: Mapping[str, float],
) -> dict[str, Vote]:
    votes, width = {}, tables[POOL].shape[1]
    for row, (question, own) in enumerate(zip(questions, columns, strict=True)):
        places, options = numpy.unique(own, return_index=True)
        if shares.shape[1] > width:
            places, options = numpy.append(places, width), numpy.append(options, MAX_OPTIONS)
        order = numpy.lexsort((options, -shares[row, places]))
        places, values = places[order], shares[row, places[order]]
        voters = [voter for voter in tables if voter in said[row] or voter == NEIGHBOURS]
        scores = {voter: numpy.append(tables[voter][row], -numpy.inf)[places] for voter in voters}
        candidates = [question.letters[at] if at < MAX_OPTIONS else OTHERWISE for at in options[order]]
        votes[question.id] = Vote(
            candidates, values / (1 if question.proposed else values.sum()), scores, weights, first[row, places]
        )
    return votes


def own_scores(tables: Tables, with_baseline: bool = True) -> tuple[numpy.ndarray, dict[str, float]]:
    """What the model itself says, and each voter's part. Its likelihoods of the names are calibrated together."""
    named = NAMES if NAMES in tables else POOL
    total = _with_wordings(tables)[named] - numpy.nan_to_num(tables.get(BLANK, 0), neginf=0)
    parts = {POOL: 1.0, named: 1.0}
    if CAPTION in tables:
        counts = not with_baseline or (len(total) >= LEAST_CAPTIONS and _go_together(total, tables[CAPTION]))
        total = (total + tables[CAPTION]) / 2 if counts else total
        parts |= {named: 1 - counts / 2, CAPTION: counts / 2}
    if WORDINGS in tables:
        parts |= {named: (1 - _REWORDED) * parts[named], WORDINGS: _REWORDED * parts[named]}
    if BLANK in tables and with_baseline:
        total = less_baseline(total)
    return total + tables[POOL] if named == NAMES else total, parts


def _stranger_odds(
    said: Sequence[Said],
    tables: Tables,
    weights: Mapping[str, float],
    scores: numpy.ndarray,
    looks: numpy.ndarray | None,
) -> numpy.ndarray:
    """The log-odds that each photo is of no listed class."""
    if judges := [voter for voter in weights if weights[voter] >= 0.25 and any(voter + NONE in one for one in said)]:
        odds = [[one[v + NONE][0] - one[v].max() if v + NONE in one else -_STEEP for one in said] for v in judges]
        return numpy.mean(odds, axis=0)
    # A model that scores names has no scale for "none". A stranger lifts no name, and looks like no class.
    lifts = tables[NAMES if NAMES in tables else POOL] - numpy.nan_to_num(tables.get(BLANK, 0), neginf=0)
    signs = [-(lifts + tables.get(CAPTION, 0)).max(1)]
    if looks is not None:
        centres = unit(softmax(scores, axis=1).T @ looks)
        signs.append(-(looks * centres[scores.argmax(1)]).sum(1))
    deviations = [(sign - numpy.median(sign)) / max(1e-6, median_abs_deviation(sign, scale="normal")) for sign in signs]
    return _STEEP * (numpy.mean(deviations, axis=0) - _STRANGE)


def _go_together(first: numpy.ndarray, second: numpy.ndarray) -> bool:
    """Whether the pictures move two voters the same way."""
    one, other = _variation(_sample(first)), _variation(_sample(second))
    return bool((one * other).sum() > _LEAST_CORRELATION * numpy.linalg.norm(one) * numpy.linalg.norm(other))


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
