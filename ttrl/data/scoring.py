"""What an answer is worth: by equality, or by a benchmark's own rule."""

import re
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import partial

from rapidfuzz.distance import Levenshtein

from ttrl.answers import same_answer
from ttrl.answers.open_ended import normalise_text
from ttrl.answers.values import parse_number
from ttrl.data.types import Gold, QuestionSet


def _numeric(matches: Callable[[Fraction, Fraction], bool], answer: str, gold: str) -> bool:
    given, expected = parse_number(answer), parse_number(gold)
    return same_answer(answer, gold) if given is None or expected is None else matches(given, expected)


def _rounded(places: int) -> Callable[[str, str], bool]:
    return partial(_numeric, lambda given, expected: round(float(given), places) == round(float(expected), places))


def _words(text: str) -> list[str]:
    return re.sub(r"[^\w\s]", "", normalise_text(text) or text).casefold().split()


def _same_words(answer: str, gold: str) -> bool:
    return _words(answer) == _words(gold)


def _mmmu_open(answer: str, gold: str) -> bool:
    if parse_number(gold) is not None:
        return _rounded(2)(answer, gold)
    # A lone letter would be found inside nearly any word.
    found = gold.casefold() in (answer.casefold().split() if len(gold) == 1 else answer.casefold())
    return found or same_answer(answer, gold)


def _within(tolerance: Fraction) -> Callable[[str, str], bool]:
    return partial(_numeric, lambda given, expected: abs(given - expected) <= tolerance * abs(expected))


def _anls(answer: str, gold: str) -> float:
    similarity = Levenshtein.normalized_similarity(*(" ".join(text.lower().split()) for text in (answer, gold)))
    return similarity if similarity > 0.5 else 0.0


RULES: dict[str, Callable[[str, str], float]] = {
    "equal": same_answer,
    "relaxed": _within(Fraction(1, 20)),
    "anls": _anls,
    "vqa": lambda answer, gold: same_answer(answer, gold) or _same_words(answer, gold),
    "words": _same_words,
    "truncated": partial(_numeric, lambda given, expected: int(given) == expected),
    "mmmu-open": _mmmu_open,
    **{f"rounded-{places}": _rounded(places) for places in range(7)},
}


def score(answer: str | None, gold: Gold) -> float:
    """From 0 to 1. Only ANLS and VQA accuracy give a part of a point."""
    marks = [answer is not None and RULES[gold.rule](answer, accepted) for accepted in gold.accepted]
    if gold.rule == "vqa" and len(marks) > 3:  # three people must agree, with each left out in turn
        return sum(min(1, (sum(marks) - mark) / 3) for mark in marks) / len(marks)
    return max(marks, default=False)


def is_correct(answer: str | None, gold: Gold) -> bool:
    return score(answer, gold) > 0.5


def with_metric(data: QuestionSet, metric: str | None) -> QuestionSet:
    """It is for open answers. Without one, each keeps its benchmark's rule."""
    if not metric:
        return data
    rule, is_open = metric.replace("exact", "equal"), {question.id for question in data.questions if question.is_open}
    return replace(data, key={n: replace(gold, rule=rule) if n in is_open else gold for n, gold in data.key.items()})


def is_reworded(first: str, second: str) -> bool:
    """One is the other, put more briefly or spelt another way."""
    fewer, more = sorted((set(first.casefold().split()), set(second.casefold().split())), key=len)
    if re.search(r"\d", first + second):
        return fewer <= more
    return set(_words(" ".join(fewer))) <= set(_words(" ".join(more))) or _anls(first, second) >= 0.8


def is_within(answer: str | None, gold: Gold, tolerance: Fraction) -> bool:
    return answer is not None and any(_within(tolerance)(answer, accepted) for accepted in gold.accepted)
