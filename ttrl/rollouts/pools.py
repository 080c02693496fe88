"""Which variants a question gets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ttrl.answers import LETTERS
from ttrl.data.types import Question
from ttrl.rollouts.paths import STANDARD, LayerPath
from ttrl.rollouts.types import Sampling, Variant
from ttrl.seeds import derive_seed

LABELLING_SIZE = 9


@dataclass(frozen=True)
class Pool:
    size: int
    paths: Sequence[LayerPath] = (STANDARD,)  # taken in turn
    sampling: Sampling = Sampling()
    rotate: bool = False

    def variants(self, question: Question, epoch: int = 0) -> list[Variant]:
        orders = (
            len(question.choices)
            if self.rotate and len(question.choices) <= len(LETTERS) and question.can_rotate
            else 1
        )
        start = derive_seed(question.id)
        variants = []
        for number in range(self.size):
            turn = epoch * self.size + number
            # Orders are dealt in turn across the epochs. Skipping one after each full cycle unties paths from orders.
            shift = (start + turn + turn // math.lcm(self.size, orders)) % orders
            variants.append(Variant(self.paths[number % len(self.paths)], shift, self.sampling))
        return variants
