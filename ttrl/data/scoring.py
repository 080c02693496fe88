"""Whether an answer is right: by equality, or by a benchmark's own rule."""

import re
from collections.abc import Callable
from fractions import Fraction
from functools import partial

from ttrl.answers import same_answer
from ttrl.answers.open_ended import normalise_text
from ttrl.answers.values import parse_number
from ttrl.data.types import Gold


def _numeric(matches: Callable[[Fraction, Fraction], bool], answer: str, gold: str) -> bool:
    given, expected = parse_number(answer), parse_number(gold)
    return same_answer(answer, gold) if given is None or expected is None else matches(given, expected)


def _rounded(places: int) -> Callable[[str, str], bool]:
    return partial(_numeric, lambda given, expected: round(float(given), places) == round(float(expected), places))


def _words(text: str) -> list[str]:
    return re.sub(r"[^\w\s]", "", normalise_text(text) or text).casefold().split()


def _mmmu_open(answer: str, gold: str) -> bool:
    if parse_number(gold) is not None:
        return _rounded(2)(answer, gold)
    # A lone letter would be found inside nearly any word.
    found = gold.casefold() in (answer.casefold().split() if len(gold) == 1 else answer.casefold())
    return found or same_answer(answer, gold)


RULES: dict[str, Callable[[str, str], bool]] = {
    "equal": same_answer,
    "words": lambda answer, gold: _words(answer) == _words(gold),
    "truncated": partial(_numeric, lambda given, expected: int(given) == expected),
    "mmmu-open": _mmmu_open,
    **{f"rounded-{places}": _rounded(places) for places in range(7)},
}


def is_correct(answer: str | None, gold: Gold) -> bool:
    return answer is not None and any(RULES[gold.rule](answer, accepted) for accepted in gold.accepted)


def is_within(answer: str | None, gold: Gold, tolerance: Fraction) -> bool:
    close = partial(_numeric, lambda given, expected: abs(given - expected) <= tolerance * abs(expected))
    return answer is not None and any(close(answer, accepted) for accepted in gold.accepted)
