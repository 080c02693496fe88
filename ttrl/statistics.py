"""Intervals and tests. Every interval is at 95%."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from sacrebleu.metrics import BLEU
from sacrebleu.metrics.helpers import extract_all_word_ngrams
from scipy import stats

_Z = 1.959963984540054


def wilson(correct: float, total: int) -> tuple[float, float]:
    """With parts of a point it errs on the wide side."""
    size = total + _Z**2
    centre, margin = (
        (correct + _Z**2 / 2) / size,
        _Z * math.sqrt(correct * (total - correct) / total + _Z**2 / 4) / size,
    )
    return max(0.0, centre - margin) * (correct > 0), min(1.0, centre + margin) if correct < total else 1.0


def clopper_pearson(correct: int, total: int) -> tuple[float, float]:
    """Wider than Wilson's, which covers too seldom on a dozen answers."""
    interval = stats.binomtest(correct, total).proportion_ci(method="exact")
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


def paired(before: Sequence[float], after: Sequence[float]) -> Paired:
    """McNemar's exact test, and Agresti and Min's interval, which stays honest when few answers differ."""
    changes = [float(new) - float(old) for old, new in zip(before, after, strict=True)]
    fixed, broken = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    net, total = sum(changes), len(before) + 2
    margin = _Z * math.sqrt(sum(change**2 for change in changes) + 1 - net**2 / total) / total
    p_value = float(stats.binomtest(fixed, fixed + broken).pvalue) if fixed + broken else 1.0
    interval = max(-1.0, net / total - margin), min(1.0, net / total + margin)
    return Paired(len(before), fixed, broken, net / len(before), interval, p_value)


def over_seeds(runs: Sequence[Mapping[str, float]]) -> tuple[float, tuple[float, float]]:
    """The mean of runs that each have a value for some questions, with an interval that covers seeds and questions.

    The two variances are added, which errs on the wide side, with Welch and Satterthwaite's degrees of freedom.
    """
    names = dict.fromkeys(name for run in runs for name in run)
    by_seed = [fmean(run.values()) for run in runs]
    by_question = [fmean(run[name] for run in runs if name in run) for name in names]
    # Half a question's worth keeps an interval open where every question has the same value.
    parts = [((variance(by_question) if len(names) > 1 else 1) + 0.5 / len(names), len(names))]
    parts += [(variance(by_seed), len(runs))] if len(runs) > 1 else []
    total = sum(spread / count for spread, count in parts)
    freedom = total**2 / sum((spread / count) ** 2 / max(1, count - 1) for spread, count in parts)
    mean, margin = fmean(by_seed), float(stats.t.ppf(0.975, freedom)) * math.sqrt(total)
    return mean, (max(-1.0, mean - margin), min(1.0, mean + margin))


def vote_is_settled(first: int, second: int) -> bool:
    """Adaptive-Consistency's Beta rule, on the two largest counts."""
    return bool(stats.beta.sf(0.5, first + 1, second + 1) >= 0.95)


def sampled_gain(fixed: int, broken: int, checked: int, changed: int, total: int) -> tuple[float, tuple[float, float]]:
    """The gain on `total` questions, of which `changed` have another answer, from a random sample of those.

    With every changed answer checked, it comes close to `paired`.
    """
    share, size = changed / total, checked + 2  # Agresti and Min's added cases again
    centre = (fixed - broken) / size
    spread = share**2 * ((fixed + broken + 1) / size - centre**2) / size + centre**2 * share * (1 - share) / total
    margin = float(stats.t.ppf(0.975, size - 1)) * math.sqrt(spread)
    return share * (fixed - broken) / checked, (max(-1.0, share * centre - margin), min(1.0, share * centre + margin))


def diversity(texts: Sequence[str]) -> float:
    """1 - Self-BLEU: each text is scored against the others, as sacreBLEU would, in time that is linear in them."""
    bleu = BLEU(effective_order=True)
    counted = [extract_all_word_ngrams(bleu.tokenizer(text.rstrip()), 1, 4) for text in texts]
    largest: dict[tuple[str, ...], list[int]] = {}  # for each n-gram, its two highest counts in a text
    for counts, _ in counted:
        for gram, count in counts.items():
            largest[gram] = sorted([*largest.get(gram, (0, 0)), count])[1:]
    scores = []
    for at, (counts, length) in enumerate(counted):
        correct, total = [0] * 4, [0] * 4
        for gram, count in counts.items():
            second, first = largest[gram]
            correct[len(gram) - 1] += min(count, second if count == first else first)
            total[len(gram) - 1] += count
        closest = min((abs(other - length), other) for number, (_, other) in enumerate(counted) if number != at)[1]
        scores.append(BLEU.compute_bleu(correct, total, length, closest, "exp", effective_order=True).score)
    return max(0.0, 1 - fmean(scores) / 100)
