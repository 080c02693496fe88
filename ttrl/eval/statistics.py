"""Intervals and tests. Every interval is at 95%."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from sacrebleu.metrics import BLEU
from scipy import stats

_Z = 1.959963984540054


def wilson(correct: int, total: int) -> tuple[float, float]:
    interval = stats.binomtest(correct, total).proportion_ci(method="wilson")
    return float(interval.low), float(interval.high)


def pass_at_k(size: int, correct: int, k: int) -> float:
    """The chance that k of the pool's rollouts, drawn without replacement, include a correct one."""
    if not 1 <= k <= size:
        raise ValueError(f"pass@{k} needs a pool of at least {k}, and this one has {size}")
    return 1 - math.comb(size - correct, k) / math.comb(size, k)


def guessing_at_k(options: int, k: int) -> float:
    """pass@k of independent blind guesses. An open question cannot be guessed."""
    return 1 - (1 - 1 / options) ** k if options else 0.0


@dataclass(frozen=True)
class Paired:
    questions: int
    fixed: int
    broken: int
    difference: float
    interval: tuple[float, float]
    p_value: float


def paired(before: Sequence[bool], after: Sequence[bool]) -> Paired:
    """McNemar's exact test, and Agresti and Min's interval, which stays honest when few answers differ."""
    fixed = sum(new and not old for old, new in zip(before, after, strict=True))
    broken = sum(old and not new for old, new in zip(before, after, strict=True))
    total = len(before) + 2
    centre = (fixed - broken) / total
    margin = _Z * math.sqrt(fixed + broken + 1 - (fixed - broken) ** 2 / total) / total
    p_value = float(stats.binomtest(fixed, fixed + broken).pvalue) if fixed + broken else 1.0
    interval = max(-1.0, centre - margin), min(1.0, centre + margin)
    return Paired(len(before), fixed, broken, (fixed - broken) / len(before), interval, p_value)


def vote_is_settled(first: int, second: int) -> bool:
    """Adaptive-Consistency's Beta rule, on the two largest counts."""
    return bool(stats.beta.sf(0.5, first + 1, second + 1) >= 0.95)


def diversity(texts: Sequence[str]) -> float:
    """1 - Self-BLEU: each text is scored against the others."""
    bleu = BLEU(effective_order=True)
    scores = (bleu.sentence_score(text, [*texts[:at], *texts[at + 1 :]]).score for at, text in enumerate(texts))
    return max(0.0, 1 - fmean(scores) / 100)
