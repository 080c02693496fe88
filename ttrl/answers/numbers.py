"""Numbers as people and models write them."""

import re
from decimal import Context
from fractions import Fraction

from ttrl.answers.markup import unwrap
from ttrl.answers.units import is_unit

_ONES = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: value for value, word in enumerate([*_ONES.split(), "seventeen", "eighteen", "nineteen"])}
_WORDS |= {word: 10 * tens for tens, word in enumerate(_TENS.split(), start=2)}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_WORD = "|".join(sorted([*_WORDS, *_SCALES], key=len, reverse=True))
_SCALE = "|".join(_SCALES)
_AFTER_SCALE = "|".join(f"(?<={scale})" for scale in _SCALES)
_DIGITS = r"(?:\d{1,3}(?:[, \u00a0\u202f]\d{3}){1,8}(?!\d)|\d{1,40})(?:\.\d{1,40})?|\.\d{1,40}"
NUMBER = re.compile(
    r"(?<![^\W\u4e00-\u9fff])(?<![.^])(?<!\d[,:])(?P<minus>(?<![)\d])[-−–](?=[\d.$€£\\])|(?:minus|negative) )?[$€£]?(?:"
    r"(?:(?P<whole>\d{1,20}) ?(?=\\|(?<= )\d))?(?:\\[dt]?frac\{(?P<top>-?\d{1,20})\}\{(?P<bottom>\d{1,20})\}"
    r"|(?P<over>\d{1,20}) ?/ ?(?P<under>\d{1,20})(?!\.?\d))"
    r"|(?P<comma>0,\d{1,20}|\d{1,20},\d{1,2})(?![\d,])"
    rf"|(?P<digits>{_DIGITS})(?:(?:e|\s?(?:\\times|×|x)\s?10\^\{{?)(?P<power>[-+]?\d{{1,2}})(?!\d)\}}?)?"
    rf"(?: (?P<scale>{_SCALE})\b)?(?!\d|[:.]\d)"
    rf"|(?P<words>(?:{_WORD})(?:(?:[ -]|(?:{_AFTER_SCALE}) and )(?:{_WORD})){{0,12}})\b)",
    re.IGNORECASE,
)


def value_of(match: re.Match[str]) -> Fraction | None:
    value: Fraction | None
    if match["words"]:
        value = _spelled(match["words"].lower())
    elif match["digits"] or match["comma"]:
        digits = match["comma"].replace(",", ".") if match["comma"] else re.sub(r"[^\d.]", "", match["digits"])
        value = Fraction(digits) * Fraction(10) ** int(match["power"] or 0)
        value *= _SCALES.get((match["scale"] or "").lower(), 1)
    else:
        bottom = int(match["bottom"] or match["under"])
        value = int(match["whole"] or 0) + Fraction(int(match["top"] or match["over"]), bottom) if bottom else None
    return -value if value and match["minus"] else value


def _spelled(words: str) -> Fraction | None:
    total = current = 0
    for word in re.split(r"[ -]", words):
        if word in _WORDS:
            if current % 10 or (current % 100 and (current % 100 < 20 or _WORDS[word] > 9)):
                return None  # "two three" is a list
            current += _WORDS[word]
        elif word == "hundred":
            current = (current or 1) * 100
        elif word in _SCALES:
            total, current = total + (current or 1) * _SCALES[word], 0
    return Fraction(total + current)


def plain_maths(text: str) -> str:
    text = re.sub(r"(?<=[\d)]) ?\* ?(?=[\d(])", " × ", text)  # else it would go with the emphasis marks
    return " ".join(unwrap(re.sub(r"\{,\}|,\\! ?", ",", text).replace("\\!", "")).split())


def parse_quantity(text: str) -> tuple[Fraction, str] | None:
    """The value and the unit of a text that is one number and at most a unit."""
    if len(text) > 300:
        return None
    currency = re.match(r"-?\\?([$€£])[^$]*$", text)  # two dollar signs are LaTeX
    text = plain_maths(text).rstrip(". ")
    match = NUMBER.match(text)
    if not match or (value := value_of(match)) is None:
        return None
    unit = text[match.end() :].strip()
    return (value, unit or (currency[1] if currency else "")) if not unit or is_unit(text, match.end()) else None


def parse_number(text: str) -> Fraction | None:
    quantity = parse_quantity(text)
    return quantity[0] if quantity else None


def format_number(value: Fraction) -> str:
    """A decimal where one is exact, else a fraction."""
    if value.denominator == 1:
        return str(value.numerator)
    decimal = Context(prec=200).divide(value.numerator, value.denominator)
    return f"{decimal:f}" if Fraction(decimal) == value else str(value)
