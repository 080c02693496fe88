"""When two answers are the same."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from ttrl.answers.latex import checker
from ttrl.answers.values import as_latex, can_be_worked_out, looks_like_maths, split_unit, unit_key


@dataclass(frozen=True)
class _Value:
    key: str  # the same for spellings that differ only in form
    latex: str | None  # None for words, which only their key can match
    is_plain: bool  # a decimal, a letter or words: two of these are equal only by their keys


@lru_cache(maxsize=10_000)
def _parse(answer: str) -> tuple[_Value, str]:
    """An answer's value and its unit."""
    text, unit = split_unit(answer)
    if text is None:
        return _Value(answer, None, True), ""
    key = re.sub(r" (?!\w)|(?<!\w) ", "", text)
    if re.fullmatch(r"-?\d+(?:\.\d+)?|[a-z]", text):
        return _Value(key, text, True), unit_key(unit)
    if can_be_worked_out(text):
        return _Value(key, as_latex(text), False), unit_key(unit)
    return _Value(key.casefold() if looks_like_maths(text) else key, None, True), unit_key(unit)


def _same_value(one: _Value, other: _Value) -> bool:
    if one.key == other.key:
        return True
    if one.latex is None or other.latex is None or (one.is_plain and other.is_plain):
        return False
    return one.latex == other.latex or checker.equal(*sorted((one.latex, other.latex)))


def same_answer(first: str, second: str) -> bool:
    """Not transitive: 5 equals both 5 cm and 5 km, which differ. For a vote, use `group_answers`."""
    (one, unit), (other, other_unit) = _parse(first), _parse(second)
    return (unit == other_unit or not unit or not other_unit) and _same_value(one, other)


def group_answers(answers: Iterable[str]) -> dict[str, str]:
    """Maps each answer to one spelling that stands for all that equal it, whatever their order."""
    votes = Counter(answers)
    spelling: dict[str, str] = {}
    for same_value in _by_value(sorted(votes, key=_shortest)):
        for group in _without_conflicts(same_value):
            # A stray "12" must not stand for ten "12 March": it would match a gold "12 April".
            with_unit = sum(votes[answer] for answer in group if _parse(answer)[1])
            keep_unit = 2 * with_unit > sum(votes[answer] for answer in group)
            name = min((answer for answer in group if bool(_parse(answer)[1]) == keep_unit), key=_shortest)
            spelling |= dict.fromkeys(group, name)
    return spelling


def _shortest(answer: str) -> tuple[int, str]:
    return len(answer), answer


def _by_value(answers: list[str]) -> Iterable[list[str]]:
    """Plain answers meet by their keys. An expression is compared with the first of each group."""
    groups: dict[str, list[str]] = defaultdict(list)
    leaders: list[_Value] = []
    for answer in sorted(answers, key=lambda answer: not _parse(answer)[0].is_plain):
        value = _parse(answer)[0]
        if not value.is_plain and value.key not in groups:
            value = next((leader for leader in leaders if _same_value(leader, value)), value)
        if value.key not in groups:
            leaders.append(value)
        groups[value.key].append(answer)
    return groups.values()


def _without_conflicts(same_value: list[str]) -> Iterable[list[str]]:
    """A bare 5 sides with 5 cm, but with neither of 5 cm and 5 km. Likewise for x=5 and y=5."""
    units = {answer: _parse(answer)[1] for answer in same_value}
    unknowns = {answer: "".join(re.findall(r"^([a-z])=[^a-z]*$", _parse(answer)[0].key)) for answer in same_value}
    disputed = [marks for marks in (units, unknowns) if len(set(marks.values()) - {""}) > 1]
    groups = defaultdict(list)
    for answer in same_value:
        groups[tuple(marks[answer] for marks in disputed)].append(answer)
    return groups.values()


def loosely(name: str) -> str:
    """One spelling for `Blue_Jay`, `blue-jay` and `blue jay.`, which keeps `-5` apart from `5`."""
    spaced = re.sub(r"_|(?<=[^\W\d])[-‐–](?=[^\W\d])", " ", unicodedata.normalize("NFC", name).casefold())
    return " ".join(spaced.replace("’", "'").split()).removesuffix(".")
