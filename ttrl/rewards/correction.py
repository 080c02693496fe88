"""The user's answers correct the other photos' scores, by a ridge-penalised linear map from their looks."""

from collections.abc import Mapping, Sequence

import numpy
from scipy import optimize, sparse
from scipy.special import log_softmax, softmax

from ttrl.rewards.neighbours import propagate
from ttrl.rewards.weights import surest

_MOST_ANCHORS, _ANCHORING = 500, 20  # what they weigh together, in answers, where every answer is a correction
_RIDGE, _INTERCEPT = 0.1, 0.3**0.5
_FOLDS = 10


def corrected(
    scores: numpy.ndarray, looks: numpy.ndarray, links: sparse.csr_array | None, known: Mapping[int, int]
) -> numpy.ndarray:
    """Shares, given the `known` column of some rows. Those rows get theirs from a fit that did not see them."""
    before, anchors = softmax(scores, axis=1), surest(scores, 2)

    def after(rows: list[int]) -> numpy.ndarray:
        shares, truth = before, numpy.eye(scores.shape[1])[[known[row] for row in rows]]
        if rows:
            # Someone who mends only the errors has shown none of what is right. So the surest others hold it in place.
            wrong = (scores[rows].argmax(1) != truth.argmax(1)).mean()
            sure = numpy.setdiff1d(anchors, rows)
            sure = sure[:: -(-len(sure) // _MOST_ANCHORS) or 1]
            targets = numpy.vstack([truth, before[sure] * _ANCHORING * len(rows) * wrong**5 / max(1, len(sure))])
            shares = softmax(scores + _fitted(scores, looks, [*rows, *sure], targets, len(rows)), axis=1)
            shares[rows] = truth
        return shares if links is None else propagate(shares, links)

    shares = after(sorted(known))
    for fold in (list(known)[start::_FOLDS] for start in range(min(_FOLDS, len(known)))):
        shares[fold] = after(sorted(known.keys() - fold))[fold]
    return shares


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
