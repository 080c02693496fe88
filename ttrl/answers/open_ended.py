"""The number or the short text that a reply commits to."""

import re

from ttrl.answers import markup
from ttrl.answers.asked import Asked
from ttrl.answers.commitments import Commitment, commitments
from ttrl.answers.prose import concluded_number, stated_number
from ttrl.answers.values import NUMBER, looks_like_maths, parse_number, plain_maths, spell, split_unit

MAX_WORDS = 8  # a longer sentence is no short answer, and would never share a vote; mathematics has no limit
_ANSWER_FRAME = re.compile(r"(?:it(?:'s| is)|th(?:is|at) is|they are|these are|the [\w ]{1,50}? (?:is|are)) ", re.I)
_VERB = re.compile(r" (?:is|are|was|were|has|have|had) ")
_PREAMBLE = re.compile(
    r"#|1\.$|(?:sure|okay|ok|well|hmm|certainly|of course|let|step|solution|first|I|we)\b"
    r"|\w+ (?:it|them|the|this|both|each|(?-i:[a-z]{3,}ly))\b|.* [a-z]+!$",
    re.I,
)
_REMARK = re.compile(r"(?:\w+,? )?(?:this|the|our) answer is\b|I hope\b", re.IGNORECASE)
_WORKING_IN_BRACKETS = re.compile(
    r"\d \((?:[-\d .,+*×/=%]|x(?= ?\d)|\\times|\\cdot|\\div|\\text\{\w+\})+\)"
)  # "12 (3 × 4)"


def normalise_text(text: str) -> str | None:
    """One spelling for a short answer, less its unit: a plain number, LaTeX as written, or lower-case words."""
    return split_unit(text)[0]


def _claim(statement: str) -> str:
    """A statement without the reason after it, or an exclamation mark that is no factorial."""
    claim = markup.clauses(statement)[0]
    return claim[:-1] if claim.endswith("!") and parse_number(claim[:-1]) is not None else claim


def _is_value(statement: str) -> bool:
    value = normalise_text(_claim(statement)) or ""
    return parse_number(value) is not None or looks_like_maths(value)


def _may_be_cut_short(commitment: Commitment, text: str, cut_off: bool) -> bool:
    return cut_off and not commitment.boxed and text.endswith(commitment.statement)


def _committed_number(commitment: Commitment, asked: Asked) -> str | None:
    claim = commitment.text if commitment.boxed else _claim(commitment.statement)
    result = re.split(r"=|≈|\\approx", claim)[-1] if claim.count("=") < 2 or "," not in claim else claim
    if _is_value(result) and not re.search(r"\bor\b", result) and not _WORKING_IN_BRACKETS.search(result):
        return normalise_text(result)
    plain = plain_maths(claim)
    first = NUMBER.match(plain)
    if first and re.match(r"[,;]? (?!or\b|to\b|and\b)[a-z(]", plain[first.end() :]) and "=" not in plain:
        asked = Asked(None)  # "Answer: 5 of the bars" holds even where the question gave a 5
    found = stated_number(commitment.statement, asked)
    return found.number if found else None


def read_number(text: str, asked: Asked, cut_off: bool) -> str | None:
    for commitment in commitments(text, _is_value):
        if _may_be_cut_short(commitment, text, cut_off):
            continue
        if (number := _committed_number(commitment, asked)) is not None:
            return number
        statement = commitment.statement
        if commitment.boxed or markup.refuses(statement) or re.search(r"\b(?:or|between)\b", statement):
            return None
    return concluded_number(text, asked, cut_off)


def _short_answer(statement: str, asked: Asked) -> str | None:
    if markup.refuses(statement) or statement.endswith(("?", ":")):
        return None
    if verdict := re.match(r"\W{0,3}(yes|no)\W{0,2}[,.!;]", statement, re.IGNORECASE):
        return verdict[1].lower()
    if bold := markup.bold_spans(statement):
        return spell(bold[-1])
    if len(quoted := [span for span in re.findall(r'["“]([^"“”]{1,80})["”]', statement) if not asked.gave(span)]) == 1:
        return spell(quoted[0])
    claim = _claim(markup.conclusion(statement) or statement)
    if verb := _VERB.search(claim):  # "Spain has the most visitors": the answer is the side that is news
        news = [side for side in (claim[: verb.start()], claim[verb.end() :]) if not asked.gave(side)]
        claim = news[0] if len(news) == 1 and not re.match(r"(?:it|th\w{2,3})$", news[0], re.I) else claim
    if (doing := re.match(r"\w+ing ", claim)) and asked.gave(doing[0]):  # "holding an umbrella"
        claim = claim[doing.end() :]
    if frame := _ANSWER_FRAME.match(claim):
        claim = claim[frame.end() :]
    is_sum = re.fullmatch(r"[^=a-zA-Z]*\d[^=a-zA-Z]*=[^=a-zA-Z]+", claim)  # worked out, as against an equation
    if (is_sum or re.match(r"there (?:is|are) (?!no )", claim, re.I)) and (found := stated_number(claim, asked)):
        return found.number
    return spell(claim) if _is_value(claim) or (len(claim.split()) <= MAX_WORDS and " or " not in claim) else None


def _closing_value(text: str, asked: Asked) -> str | None:
    """The value that `text` ends by concluding. Bold alone may be a detail, if the question asks for something else."""
    last = (markup.sentences(text[-markup.EDGE :]) or [""])[-1]
    concludes = re.search(r"\b(?:so|thus|hence|therefore)\b", last, re.IGNORECASE)
    answer = _short_answer(last, asked) if concludes or (markup.bold_spans(last) and not asked.text) else None
    return answer if answer and _is_value(answer) and not asked.wants_name else None


def _without_remarks(text: str) -> list[str]:
    return [sentence for sentence in markup.sentences(text) if not _REMARK.match(sentence)]


def read_text(text: str, asked: Asked, cut_off: bool) -> str | None:
    for commitment in commitments(text, _is_value):
        if commitment.boxed:
            return spell(commitment.text) or commitment.text
        if commitment.statement and not _may_be_cut_short(commitment, text, cut_off):
            answer = _short_answer(commitment.statement, asked)
            if answer and not (commitment.explicit or cut_off or _is_value(answer) or commitment.statement.istitle()):
                return _closing_value(text[commitment.end :], asked) or answer  # "The answer is positive. So it is 7."
            if answer or commitment.explicit or markup.refuses(commitment.statement):
                return answer
    opening, closing = _without_remarks(text[: markup.EDGE]), _without_remarks(text[-markup.EDGE :])
    if not opening or not closing or (cut_off and len(opening) == 1):
        return None
    first, last = opening[0], closing[-1]
    if len(opening) == 1 or re.match(r"(?:yes|no)[,.!]", first, re.IGNORECASE):
        return _short_answer(first, asked) if len(text) <= markup.EDGE or opening[1:] else None
    concluded = None if cut_off else markup.conclusion(last)
    if concluded and (value := _closing_value(last, asked)):
        return value
    if len(first.split()) <= 3 and not _PREAMBLE.match(first):
        return _short_answer(first, asked)
    if not cut_off and (markup.bold_spans(last) or asked.share_repeated(last) >= (0.5 if concluded else 0.75)):
        return _short_answer(last, asked)
    return _short_answer(first, asked) if asked.share_repeated(first) == 1 and not _PREAMBLE.match(first) else None


def read_open(text: str, asked: Asked, cut_off: bool, wants_number: bool) -> str | None:
    """The kind is often a guess from the wording, so the question has a say in which reader is tried."""
    if wants_number and not asked.wants_name:
        return read_number(text, asked, cut_off)
    answer = read_text(text, asked, cut_off)
    if asked.wants_quantity and not _is_value(answer or ""):
        return read_number(text, asked, cut_off) or answer
    return answer
