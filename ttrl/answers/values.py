"""The numbers, units and mathematics in a text, and one spelling for each."""

import re
from decimal import Context
from fractions import Fraction

from ttrl.answers import markup
from ttrl.answers.markup import unwrap

# Each unit's symbol, then its other names.
_UNITS = (
    "mm millimeter, cm centimeter, m meter, km kilometer, in inch, ft foot feet, yd yard, mi mile, "
    "mg milligram, g gram, kg kilogram, lb pound, oz ounce, ml milliliter, l liter, ms millisecond, s sec second, "
    "min minute, h hr hour, yr year, ° deg degree, °c celsius, °f fahrenheit, rad radian, % percent, "
    "$ dollar usd, € euro eur, n newton, j joule, w watt, v volt, k kelvin, hz hertz, pa pascal, ω ohm, / per"
)
_SYMBOLS = {name: names.split()[0] for names in _UNITS.split(", ") for name in names.split()}
_SHORT = "|".join(symbol for symbol in sorted(set(_SYMBOLS.values())) if len(symbol) > 1 and symbol.isalpha())
_ANY_WORD = r"[^\W\d_]{2,20}"
_POWER = r"(?:\^\{?-?[123]\}?|[²³])?"
_PER = rf"{_POWER}(?: ?/ ?[a-zA-Z]{{1,8}}{_POWER})?"
# After a number. A lone letter is a variable, unless it is a common unit.
UNIT = re.compile(
    rf" ?(?:\\?%|(?:°|\^\{{?\\circ\}}?) ?[CF]?|[€£Ω]|[mg]|{_SHORT}|[\u4e00-\u9fff]{{1,4}}"
    rf"|(?<= )(?:[sLhNJWVK]|{_ANY_WORD}(?: {_ANY_WORD}){{0,2}})){_PER}"
)
# After an expression, where letters are variables unless they are set as text or are a known unit.
_AFTER_EXPRESSION = re.compile(
    rf"(?:\\[ ,;]|[ ~]){{0,3}}(?:\\(?:text|mathrm|mbox)\{{[ ~a-zA-Z/^23]{{2,30}}\}}|\\text\{{[a-zA-Z]\}}"
    r"|°|\^\{?\\circ\}?"
    rf"|(?<=[ \d}})π])(?<![-+=*/] )(?:{_SHORT}|(?<= )m|(?:square )?(?:[a-z]{{3,12}}s|feet))){_PER}$"
)
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:pi|or|and|to|than|plus|minus|sqrt|squared|cubed|factorial|dozen|trillion|am|pm"
    r"|half|halves|thirds?|quarters?|(?:four|fif|six|seven|eigh|nin|ten)ths?)\b|π",
    re.IGNORECASE,
)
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
_FUNCTIONS = "sqrt|sin|cos|tan|cot|sec|csc|log|ln|exp|pi"
_NOT_WORDS = re.compile(
    rf"\\(?:text|mathrm|mbox|begin|end|operatorname)\{{[^{{}}]{{0,60}}\}}|\\[a-zA-Z]+|{_FUNCTIONS}|\band\b"
)
_ONLY_IN_MATHS = re.compile(r"\\[a-zA-Z{]|[\^=√∛π≤≥≠∞∅½¼¾⅓⅔]| \+ \w{1,9} [-+] ")
_OPERATOR = re.compile(
    r"[-−+*/×÷<>,|()\[\]{}²³]|\d(?!st|nd|rd|th|[ap]m)[a-z]{1,2}\b|\d [a-z]\b|\d_\{?\d"
    r"|(?:\d|\b[nk])!|\d and \d|^\d+ ?: ?\d+$"
)
# Clock times, ranges, dates and numbers in a base, which math-verify would work out as something else.
_NOT_A_SUM = re.compile(r"\d:\d\d|\d_\{?\d|^\d{1,20} ?[-–] ?\d{1,20}$|^\d{1,4}([-/.])\d{1,4}\1\d{1,4}$")
_SIGNS = str.maketrans(
    {"−": "-", "×": r"\times ", "·": r"\cdot ", "÷": r"\div ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "±": r"\pm "}
    | {"∞": r"\infty ", "∪": r"\cup ", "π": r"\pi ", "²": "^2", "³": "^3", "∅": r"\emptyset "}
    | {"½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}", "⅓": r"\frac{1}{3}", "⅔": r"\frac{2}{3}"}
)
_ROOT = re.compile(r"(√|∛|(?<!\\)sqrt) ?(?:\(([^()]{1,200})\)|(\d{1,40}(?:\.\d{1,40})?|[a-zA-Z])|(?=\{))")
_ALL_TEXT = re.compile(r"\\(?:text|math|mbox)[a-z]{0,2} ?\{([^{}]*)\}")


def is_unit(text: str, start: int) -> bool:
    """Whether the rest of `text` leaves the number that ends at `start` a plain number."""
    return bool(UNIT.fullmatch(text, start)) and not _CHANGES_THE_VALUE.search(text[start:])


def measure_after(text: str, start: int) -> str:
    """The key of the known unit that follows a number in running text, where any other word may follow too."""
    word = re.match(r" ?(?!in )([^\W\d_]+|[°%])", text[start : start + 20])
    return key if word and (key := unit_key(word[1])) in _SYMBOLS else ""


def split_expression(text: str) -> tuple[str, str]:
    """An expression, and the unit after it."""
    match = _AFTER_EXPRESSION.search(text, max(1, len(text) - 60))
    return (text[: match.start()], match[0]) if match else (text, "")


def unit_key(unit: str) -> str:
    """The same for all spellings of a unit: "square metres" and "m²"."""
    unit = re.sub(r"\bM(?=[WVJΩ]|Hz|Pa)", "mega", unit)  # else it would fold into milli
    unit = re.sub(r"\^\{?\\circ\}?", "°", unit).casefold().replace("²", "2").replace("³", "3")
    unit = re.sub(r"(?<=met|lit)re", "er", unit).replace("mph", "mi/h")
    unit = re.sub(r"\b(square|sq|cubic) (\w+)", lambda match: f"{match[2]} {3 if match[1] == 'cubic' else 2}", unit)
    words = [re.sub(r"(?<=\wx|ch|sh)es$|(?<=\w\w)s$", "", word) for word in re.findall(r"[^\W\d_]+|[-\d°%$€£/]", unit)]
    return "".join(_SYMBOLS.get(word, word) for word in words).replace("°°", "°")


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


def has_words(text: str, letters: int = 3) -> bool:
    return bool(re.search(rf"[^\W\d_π²³]{{{letters}}}", _NOT_WORDS.sub(" ", text)))


def looks_like_maths(text: str) -> bool:
    """Whether all of `text` is an expression. Beside a sure sign, three letters in a row may be variables."""
    if _ONLY_IN_MATHS.search(text):
        return not has_words(text, letters=4) and not re.search(r"\b(?:is|are|the|so|we|get)\b", text, re.IGNORECASE)
    return bool(_OPERATOR.search(text)) and not has_words(text)


def can_be_worked_out(text: str) -> bool:
    return looks_like_maths(text) and not _NOT_A_SUM.search(text)


def without_delimiters(text: str) -> str:
    return re.sub(r"(?<!\\)\$|(?<!\\)\\[()\[\]]|^\*\*|\*\*$|`", "", text).strip()


def _latex_root(root: re.Match[str]) -> str:
    command, radicand = r"\sqrt[3]" if root[1] == "∛" else r"\sqrt", root[2] or root[3]
    return f"{command}{{{radicand}}}" if radicand else command


def as_latex(text: str) -> str:
    text = _ROOT.sub(_latex_root, text).replace(r"\varnothing", "∅")
    text = re.sub(rf"(?<![\\a-zA-Z{{])({_FUNCTIONS})(?![a-zA-Z])", r"\\\1", text)
    # The parser would take 3(1/2) for three and a half.
    return re.sub(r"(?<=\d)(?=(?:\\left)?\(\\[dt]?frac)", r"\\cdot", text).translate(_SIGNS).strip()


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
