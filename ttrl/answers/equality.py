"""When two answers are the same."""

import re
from collections.abc import Iterable
from itertools import combinations

from ttrl.answers.latex import checker
from ttrl.answers.numbers import parse_number
from ttrl.answers.open_ended import looks_like_maths, normalise_text


def same_answer(first: str, second: str) -> bool:
    if first == second:
        return True
    one, other = normalise_text(first), normalise_text(second)
    if one is None or other is None or one == other:
        return one is not None and one == other
    is_number = [parse_number(text) is not None for text in (one, other)]
    is_maths = [looks_like_maths(text) or len(text) == 1 for text in (one, other)]
    if all(is_number) or not all(map(max, is_number, is_maths)) or (len(one) == len(other) == 1):
        return False
    if any(re.search(r"\d:\d\d", text) for text in (one, other)):  # math-verify would read a clock time as a ratio
        return False
    return one.replace(" ", "") == other.replace(" ", "") or checker.equal(*sorted((one, other)))


def group_answers(answers: Iterable[str]) -> dict[str, str]:
    """Maps each answer to one spelling that stands for all that equal it, whatever their order."""
    distinct = sorted(set(answers), key=lambda answer: (len(answer), answer))
    spelling = {answer: answer for answer in distinct}
    for first, second in combinations(distinct, 2):
        if spelling[first] != spelling[second] and same_answer(first, second):
            kept, merged = sorted((spelling[first], spelling[second]), key=distinct.index)
            spelling = {answer: kept if name == merged else name for answer, name in spelling.items()}
    return spelling
