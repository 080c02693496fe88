"""Shares votes among photos that look alike, by label propagation."""

import numpy
from scipy import sparse

_NEAREST = 10
_SPREAD = 0.7
_ROUNDS = 20
_BLOCK = 20_000  # the search is quadratic, so a larger set is dealt into blocks: each has neighbours enough
_ROWS_AT_ONCE = 1000


def nearest(looks: numpy.ndarray, count: int = _NEAREST) -> numpy.ndarray:
    """For each photo, its `count` nearest others, by the cosine about the mean."""
    looks = looks - looks.mean(0)
    looks = (looks / numpy.linalg.norm(looks, axis=1, keepdims=True).clip(1e-12)).astype("float32")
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


def propagate(shares: numpy.ndarray, neighbours: numpy.ndarray) -> numpy.ndarray:
    size, count = neighbours.shape
    links = sparse.csr_array(
        (numpy.ones(size * count), neighbours.ravel(), numpy.arange(size + 1) * count), (size, size)
    )
    links = links.multiply(links.T)  # only where each is among the other's nearest
    scale = sparse.diags_array(1 / numpy.sqrt(links.sum(1).clip(1)))
    links = (scale @ links @ scale).astype(shares.dtype)
    result = shares
    for _ in range(_ROUNDS):
        result = _SPREAD * (links @ result) + (1 - _SPREAD) * shares
    return result
