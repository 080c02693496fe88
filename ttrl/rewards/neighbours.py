"""What looks can do for a vote: label propagation among look-alikes, and a correction from the user's answers."""

from collections.abc import Mapping, Sequence

import numpy
from scipy import optimize, sparse
from scipy.special import log_softmax, softmax

NEAREST = 10
SPREAD = 0.7
_ROUNDS = 20
_BLOCK = 20_000  # the search is quadratic, so a larger set is dealt into blocks: each has neighbours enough
_ROWS_AT_ONCE = 1000
_MOST_ANCHORS, _ANCHORING = 500, 20  # what they weigh together, in answers, where every answer is a correction
_RIDGE, _INTERCEPT = 0.1, 0.3**0.5


def unit(rows: numpy.ndarray) -> numpy.ndarray:
    return (rows / numpy.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)).astype("float32")


def joined(looks: Mapping[str, numpy.ndarray], weights: Mapping[str, float] | None = None) -> numpy.ndarray:
    """Several voters' looks as one unit vector, each about its mean."""
    return unit(
        numpy.hstack([unit(one - one.mean(0)) * (weights[v] if weights else 1) ** 0.5 for v, one in looks.items()])
    )


def nearest(looks: numpy.ndarray, count: int) -> numpy.ndarray:
    """For each photo, its `count` nearest others. The looks are unit vectors."""
    found = numpy.empty((len(looks), count), int)
    blocks = -(-len(looks) // _BLOCK)
    for members in numpy.array_split(numpy.random.default_rng(0).permutation(len(looks)), blocks):
        block = looks[members]
        for start in range(0, len(block), _ROWS_AT_ONCE):
            distances = -block[start : start + _ROWS_AT_ONCE] @ block.T
            numpy.fill_diagonal(distances[:, start:], numpy.inf)
            found[members[start : start + _ROWS_AT_ONCE]] = members[distances.argpartition(count - 1)[:, :count]]
    return found


def agreement_over_chance(shares: numpy.ndarray, neighbours: numpy.ndarray) -> float:
    """0 if look-alikes vote no more alike than any two photos do, and 1 if they vote the same."""
    centred = shares - shares.mean(0)
    together = sum(float((centred * centred[column]).sum()) for column in neighbours.T) / neighbours.shape[1]
    return together / max(float((centred**2).sum()), 1e-12)


def links_of(neighbours: numpy.ndarray) -> sparse.csr_array:
    size, count = neighbours.shape
    links = sparse.csr_array(
        (numpy.ones(size * count), neighbours.ravel(), numpy.arange(size + 1) * count), (size, size)
    )
    links = links.multiply(links.T)  # only where each is among the other's nearest
    scale = sparse.diags_array(1 / numpy.sqrt(links.sum(1).clip(1)))
    return (scale @ links @ scale).astype("float32")


def propagate(shares: numpy.ndarray, links: sparse.csr_array) -> numpy.ndarray:
    result = shares
    for _ in range(_ROUNDS):
        result = SPREAD * (links @ result) + (1 - SPREAD) * shares
    return result


def corrected(
    scores: numpy.ndarray, looks: numpy.ndarray, links: sparse.csr_array | None, known: Mapping[int, int]
) -> numpy.ndarray:
    """Shares, after a ridge-penalised linear correction on the looks is fitted to the `known` column of some rows."""
    shares = softmax(scores, axis=1)
    rows = sorted(known)
    truth = numpy.eye(scores.shape[1])[[known[row] for row in rows]]
    if rows:
        # Someone who mends only the errors has shown none of what is right. So the surest others hold it in place.
        wrong = (scores[rows].argmax(1) != truth.argmax(1)).mean()
        sure = numpy.setdiff1d(surest(scores, 2), rows)
        sure = sure[:: -(-len(sure) // _MOST_ANCHORS) or 1]
        targets = numpy.vstack([truth, shares[sure] * _ANCHORING * len(rows) * wrong**5 / max(1, len(sure))])
        shares = softmax(scores + _fitted(scores, looks, [*rows, *sure], targets, len(rows)), axis=1)
        shares[rows] = truth
    return shares if links is None else propagate(shares, links)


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


def _fitted(
    scores: numpy.ndarray, looks: numpy.ndarray, rows: Sequence[int], targets: numpy.ndarray, answered: int
) -> numpy.ndarray:
    """The change to every score. A target's sum is its weight."""
    inputs = numpy.pad(looks[rows], ((0, 0), (0, 1)), constant_values=_INTERCEPT)
    basis = numpy.linalg.svd(inputs[:answered], full_matrices=False)[2].T  # their span is far smaller than the looks
    inputs, start, weights = inputs @ basis, scores[rows], targets.sum(1, keepdims=True)

    def loss(flat: numpy.ndarray) -> tuple[float, numpy.ndarray]:
        logprobs = log_softmax(start + inputs @ flat.reshape(-1, scores.shape[1]), axis=1)
        slopes = (inputs.T @ (weights * numpy.exp(logprobs) - targets)).ravel() + _RIDGE * flat
        return _RIDGE * flat @ flat / 2 - logprobs[targets > 0] @ targets[targets > 0], slopes

    fit = optimize.minimize(loss, numpy.zeros(basis.shape[1] * scores.shape[1]), jac=True, method="L-BFGS-B").x
    change = (basis @ fit.reshape(-1, scores.shape[1])).astype("float32")
    return looks @ change[:-1] + _INTERCEPT * change[-1]
