"""One spelling for a short answer."""

import re

from ttrl.answers import markup
from ttrl.answers.maths import looks_like_maths, without_delimiters
from ttrl.answers.numbers import format_number, parse_quantity
from ttrl.answers.units import split_expression

_ALL_TEXT = re.compile(r"\\(?:text|math|mbox)[a-z]{0,2} ?\{([^{}]*)\}")


def split_unit(text: str) -> tuple[str | None, str]:
    """A plain number, LaTeX as written or lower-case words; and the unit that came with it, if any."""
    text = text.strip().rstrip(".。").strip()
    if quantity := parse_quantity(text):
        return format_number(quantity[0]), quantity[1]
    bare = without_delimiters(text)
    expression, unit = split_expression(match[1] if (match := _ALL_TEXT.fullmatch(bare)) else bare)
    if looks_like_maths(expression):
        return expression, markup.unwrap(unit)
    words = markup.unwrap(text).casefold().strip(" \"'“”.,;:!?").split()
    if len(words) > 1 and words[0] in ("a", "an", "the"):  # a lone "A" is an answer
        words = words[1:]
    return " ".join(words) if any(character.isalnum() for character in "".join(words)) else None, ""


def spell(text: str) -> str | None:
    """`text` as the reader returns it: with its unit, so that 5 cm and 5 km stay apart in a vote."""
    value, unit = split_unit(text)
    written = without_delimiters(text.strip().rstrip(".。"))
    if value and (re.search(r"\\[dt]?frac", written) or (unit and not parse_quantity(value))):
        return written
    if value is None or not unit:
        return value
    if written[:1].isalpha():  # "one way"
        return written.casefold()
    if unit in "$€£":
        return unit + value
    gap = " " if unit[0].isalpha() else ""
    return value + gap + (unit if len(unit) <= 3 else unit.casefold())  # a symbol's case matters: mW, MW
