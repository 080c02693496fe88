"""Telling mathematics from words, and writing it so that math-verify can parse it."""

import re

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
