"""Label propagation among photos that look alike."""

from collections.abc import Mapping

import numpy
from scipy import sparse

NEAREST = 10
SPREAD = 0.7
_ROUNDS = 20
_BLOCK = 20_000  # the search is quadratic, so a larger set is dealt into blocks: each has neighbours enough
_ROWS_AT_ONCE = 1000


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
