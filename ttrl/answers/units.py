"""The unit, or the thing counted, that stands beside a value."""

import re

# Each unit's symbol, then its other names.
_UNITS = (
    "mm millimeter, cm centimeter, m meter, km kilometer, in inch, ft foot feet, yd yard, mi mile, "
    "mg milligram, g gram, kg kilogram, lb pound, oz ounce, ml milliliter, l liter, ms millisecond, s sec second, "
    "min minute, h hr hour, yr year, ° deg degree, °c celsius, °f fahrenheit, rad radian, % percent, "
    "$ dollar usd, € euro eur, n newton, j joule, w watt, v volt, k kelvin, hz hertz, pa pascal, ω ohm, / per"
)
_SYMBOLS = {name: names.split()[0] for names in _UNITS.split(", ") for name in names.split()}
_SHORT = "|".join(symbol for symbol in sorted(set(_SYMBOLS.values())) if len(symbol) > 1 and symbol.isalpha())
_WORD = r"[^\W\d_]{2,20}"
_POWER = r"(?:\^\{?-?[123]\}?|[²³])?"
_PER = rf"{_POWER}(?: ?/ ?[a-zA-Z]{{1,8}}{_POWER})?"
# After a number. A lone letter is a variable, unless it is a common unit.
UNIT = re.compile(
    rf" ?(?:\\?%|(?:°|\^\{{?\\circ\}}?) ?[CF]?|[€£Ω]|[mg]|{_SHORT}|[\u4e00-\u9fff]{{1,4}}"
    rf"|(?<= )(?:[sLhNJWVK]|{_WORD}(?: {_WORD}){{0,2}})){_PER}"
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
