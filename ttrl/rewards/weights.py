"""What each voter is worth on this data, judged without labels. See docs/method.md."""

from collections.abc import Mapping, Sequence

import numpy
from scipy import optimize
from scipy.special import expit, log_softmax, logsumexp, softmax

from ttrl.rewards.neighbours import joined, nearest

_LEAST = 0.03  # a voter that shows nothing still breaks a tie
_TRUST = 3.0  # the odds on a voter that the user brought, before the data has spoken
_SURE_LEAD, _TRUST_IN_CONTRAST = 1.0, 9.0
_UNSURE = 0.15  # a mean confidence, where 0 is an even split and 1 is certainty
_FEW_DISPUTES = 2.0
_NEAREST = 5
_CLEARLY_STEADIER = 0.15  # in kappa
_PULL = 2.0  # of a weight towards 1


def weighed_sum(tables: Mapping[str, numpy.ndarray], weights: Mapping[str, float]) -> numpy.ndarray:
    is_offered = numpy.isfinite(next(iter(tables.values())))
    total = sum(weights[voter] * numpy.nan_to_num(table, neginf=0) for voter, table in tables.items())
    return numpy.where(is_offered, total, -numpy.inf)


def by_disputes(
    name: str, own: numpy.ndarray, others: Mapping[str, numpy.ndarray], looks: Mapping[str, numpy.ndarray]
) -> dict[str, float]:
    """For many photos with one question: each of `others` is tried against the model's `own` scores. They sum to 1."""
    neighbours = nearest(joined(looks), _NEAREST) if others and looks and len(own) > 2 * _NEAREST else None
    odds = {name: 1.0}
    for voter, table in others.items():
        # With one class, or few photos of each, agreement shows little. A contrastive model that is sure is believed.
        is_sure = voter in looks and numpy.median(leads(table)) > _SURE_LEAD
        shares = numpy.unique(table.argmax(1), return_counts=True)[1] / len(table)
        least = is_sure * max(float(shares @ shares), len(shares) / len(table)) * _TRUST_IN_CONTRAST
        odds[voter] = max(_LEAST, least, _odds(own, table, neighbours))
    return {voter: value / sum(odds.values()) for voter, value in odds.items()}


def _odds(own: numpy.ndarray, other: numpy.ndarray, neighbours: numpy.ndarray | None) -> float:
    spoke = leads(other) > 0
    if not spoke.any():
        return 0.0
    even = 1 / numpy.isfinite(own).sum(1)
    if (softmax(own, axis=1).max(1) - even).sum() < _UNSURE * (1 - even).sum():  # such a model is no judge
        return _TRUST
    agrees, chance = _agreement(own[spoke], other[spoke])
    knows = _knows(agrees, chance)
    # Each is probably right where it is surest, so the other's agreement there is about the other's accuracy.
    theirs, kappa = _kappa_where_sure(own[spoke], other[spoke]), _kappa(agrees, chance)
    has_confidence = numpy.ptp(leads(other)[spoke]) > 1e-3
    ours = _kappa_where_sure(other[spoke], own[spoke]) if has_confidence else min(1, kappa / max(theirs, 0.05))
    doubt = 1 / numpy.sqrt(spoke.sum())
    standing = min(1.0, (max(0, theirs) + doubt) / (max(0, ours) + doubt)) ** 3
    if neighbours is None:
        return _TRUST * standing * knows

    labels, is_known = (own.argmax(1), other.argmax(1)), spoke[:, None] & spoke[neighbours]
    ours, theirs = (_steadiness(one[:, None], one[neighbours], is_known) for one in labels)
    # They agree only by chance, and it is the model's fault. Far less than that would be a mix-up of the labels.
    if knows < 0.5 and theirs > ours + _CLEARLY_STEADIER and agrees.sum() > 0.75 * chance.sum():
        return 1 / _LEAST
    # Where the two differ, whose label do the look-alikes bear out on which they agree?
    agreed, disputed = spoke & (labels[0] == labels[1]), numpy.flatnonzero(spoke & (labels[0] != labels[1]))
    witnesses = numpy.where(agreed, labels[0], -1)[neighbours[disputed]]
    by_chance = numpy.bincount(witnesses[witnesses >= 0], minlength=own.shape[1]) / max(1, witnesses.size)
    ours, theirs = (
        max(0, ((witnesses == one[disputed, None]).mean(1) - by_chance[one[disputed]]).sum()) for one in labels
    )
    return float(((theirs + _TRUST**0.5 * _FEW_DISPUTES) / (ours + _FEW_DISPUTES)) ** 2 * standing * knows)


def _agreement(first: numpy.ndarray, second: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
    """For each question: whether they agree, and how likely that is from the second's habits alone."""
    ours, theirs = first.argmax(1), second.argmax(1)
    habits = numpy.bincount(theirs, minlength=first.shape[1]) + 0.5
    return ours == theirs, (habits[ours] / (numpy.isfinite(first) @ habits)).clip(max=0.999)


def _kappa(agrees: numpy.ndarray, chance: numpy.ndarray) -> float:
    return float((agrees - chance).sum() / (1 - chance).sum())


def _kappa_where_sure(judge: numpy.ndarray, other: numpy.ndarray) -> float:
    return _kappa(*(values[surest(judge, 4)] for values in _agreement(judge, other)))


def _steadiness(labels: numpy.ndarray, of_neighbours: numpy.ndarray, is_known: numpy.ndarray) -> float:
    """Cohen's kappa between a voter's labels and its labels for their look-alikes."""
    if not is_known.any():
        return 0.0
    counts = numpy.bincount(of_neighbours[is_known])
    chance = float((counts**2).sum() / counts.sum() ** 2)
    return ((labels == of_neighbours)[is_known].mean() - chance) / (1.1 - chance)  # one answer for all shows nothing


def _knows(agrees: numpy.ndarray, chance: numpy.ndarray) -> float:
    """The probability that two voters agree more than by chance."""
    kappas = numpy.linspace(0.1, 0.95, 18)[:, None]
    evidence = numpy.log(1 - kappas + agrees * kappas / chance).sum(1)
    return float(expit(logsumexp(evidence) + numpy.log(_TRUST / len(kappas))))


def by_agreement(tables: Mapping[str, numpy.ndarray], own: Sequence[str], is_open: bool = False) -> dict[str, float]:
    """For questions of their own. The model's `own` voters agree in their errors too, so the fit flatters them.

    Open questions get no fit: most candidates are the model's own, so it would silence any teacher.
    """
    model = sum((tables[voter] for voter in own[1:]), tables[own[0]])
    odds = {voter: _odds(model, table, None) for voter, table in tables.items() if voter not in own}
    heard = {voter: table for voter, table in tables.items() if odds.get(voter, 1) > _LEAST}
    fitted = dict.fromkeys(heard, 1.0) if is_open else _likeliest(heard, own)
    return {voter: fitted.get(voter, 0.0) * odds.get(voter, 2) / 2 for voter in tables}


def _likeliest(tables: Mapping[str, numpy.ndarray], own: Sequence[str]) -> dict[str, float]:
    """The weights under which independent voters would likeliest agree as these do."""
    scores = numpy.array(list(tables.values()), float)
    finite, mask = numpy.nan_to_num(scores, neginf=0), numpy.where(numpy.isfinite(scores[0]), 0, -numpy.inf)

    def loss(weights: numpy.ndarray) -> tuple[float, numpy.ndarray]:
        each, offsets = log_softmax(weights[:, None, None] * finite + mask, axis=2), weights - 1
        slopes = ((softmax(each.sum(0), axis=1) - numpy.exp(each)) * finite).sum((1, 2))
        return _PULL * offsets @ offsets / 2 - logsumexp(each.sum(0), axis=1).sum(), _PULL * offsets - slopes

    start = [float(voter in own) for voter in tables]  # from an equal start, the louder of two would silence the other
    best = optimize.minimize(loss, start, jac=True, bounds=[(1e-3, 5)] * len(tables)).x
    return dict(zip(tables, best.round(4).tolist(), strict=True))


def surest(scores: numpy.ndarray, one_in: int) -> numpy.ndarray:
    """The rows with the widest lead, for each label: the surest of all may be of one easy class."""
    order = numpy.argsort(-leads(scores), kind="stable")
    labels = scores.argmax(1)[order]
    return numpy.concatenate([(r := order[labels == one])[: -(-len(r) // one_in)] for one in numpy.unique(labels)])


def leads(scores: numpy.ndarray) -> numpy.ndarray:
    """Of the best option over the second. It is 0 only for a flat row."""
    ordered = numpy.sort(scores, axis=1)
    spread = ordered[:, -1] - numpy.where(numpy.isfinite(scores), scores, numpy.inf).min(1)
    return numpy.nan_to_num(ordered[:, -1] - ordered[:, -2], posinf=0) + 1e-6 * (spread > 0)
