"""The number or the short text that a reply commits to."""

import re

from ttrl.answers import markup
from ttrl.answers.numbers import NUMBER, format_number, parse_number, plain_maths, value_of

MAX_WORDS = 8  # a longer sentence is no short answer, and would never share a vote
_EDGE = 1500
_LOOKS_LIKE_MATHS = re.compile(r"\\[a-zA-Z]|[\^=√π]|\d\s?[-+*/(]|[-+*/(]\s?\d|\d[a-z]\b|\b[a-z]\s?[+*/]\s?[a-z]\b")
_SYMBOLIC = re.compile(r"\\(?:pi|sqrt|[dt]?frac|log|ln|sin|cos|tan|infty)|[√π]|\d\^(?!\{?\\circ)")
_HEDGE = re.compile(r"\b(?:or|between)\b")
_ANSWER_FRAME = re.compile(r"(?:it(?:'s| is)|th(?:is|at) is|they are|these are|the [\w ]{1,50}? (?:is|are)) ", re.I)


def looks_like_maths(text: str) -> bool:
    return bool(_LOOKS_LIKE_MATHS.search(text))


def _stated_number(statement: str, first_wins: bool = False) -> str | None:
    statement = re.sub(r"\([^()\d]{0,40}[a-z]{3}[^()]{0,60}\)", "", plain_maths(statement))
    statement = re.sub(r"\b(?:this|that|the|each|no|which|any) one\b|\bone of\b", "", statement, flags=re.IGNORECASE)
    result = re.split(r"=|≈|\\approx|\bequals\b", statement)[-1].strip()
    if (value := parse_number(result)) is not None:
        return format_number(value)
    if _SYMBOLIC.search(result):
        return result.rstrip(". ") if first_wins and len(result.split()) <= MAX_WORDS else None
    if clock := re.fullmatch(r"\D{0,60}?(\d{1,2}:\d\d)\D{0,20}", result):
        return clock[1]
    matches = list(NUMBER.finditer(result))
    if len(matches) > 1 and not _HEDGE.search(result):
        stated = [m for m in matches if re.search(r"\b(?:is|are|be|gives?|get|of):? $", result[: m.start()][-12:])]
        leads = (first_wins or "=" in statement) and not matches[0].start()
        matches = matches[:1] if leads else [m for m in stated[-1:] if m is matches[-1]] or matches
    values = {value_of(match) for match in matches}
    if len(values) != 1 or re.match(r"\s?[-+*×/^]\s?[\d(]|\s?[+×*]", result[matches[-1].end() :]):
        return None
    if re.search(r"\bnot (?:\w+ )?$", result[: matches[0].start()][-20:]) or (value := values.pop()) is None:
        return None
    return format_number(value)


def read_number(text: str, cut_off: bool) -> str | None:
    for commitment in markup.commitments(text):
        statement = commitment.text if commitment.boxed else next(iter(markup.sentences(commitment.text)), "")
        if cut_off and not commitment.boxed and text.endswith(statement):
            continue  # its last digits may be lost
        if (number := _stated_number(statement, first_wins=True)) is not None:
            return number
        if commitment.boxed or markup.refuses(statement) or _HEDGE.search(statement):
            return None
    opening, closing = markup.sentences(text[:_EDGE]), markup.sentences(text[-_EDGE:])
    if not opening or not closing:
        return None
    is_list = bool(re.match(r"1\.\s+\S", text))
    alone = None if is_list or (cut_off and len(opening) == 1) else parse_number(opening[0])
    if alone is not None:
        return format_number(alone)
    if cut_off or markup.refuses(closing[-1]):
        return None
    bold = [value for span in markup.bold_spans(closing[-1]) if (value := parse_number(span)) is not None]
    if bold:
        return format_number(bold[-1])
    with_numbers = [sentence for sentence in closing[-2:] if NUMBER.search(sentence) and not sentence.endswith("?")]
    return _stated_number(with_numbers[-1]) if with_numbers else None


def normalise_text(text: str) -> str | None:
    """One spelling for a short answer: a plain number, LaTeX as written, or lower-case words."""
    text = text.strip().rstrip(".。!").strip()
    if (value := parse_number(text)) is not None and not re.match(r"[A-Za-z]+ (?!\w+$)|one [a-z]", text, re.I):
        return format_number(value)
    if looks_like_maths(markup.unwrap(text)):
        return re.sub(r"^(?:\$+|\\[(\[]|\*\*)|(?:\$+|\\[)\]]|\*\*)$", "", text).strip()
    words = markup.unwrap(text).casefold().strip(" \"'“”.,;:!?").split()
    if len(words) > 1 and words[0] in ("a", "an", "the"):  # a lone "A" is an answer
        words = words[1:]
    return " ".join(words) if any(character.isalnum() for character in "".join(words)) else None


def _short_answer(statement: str) -> str | None:
    if markup.refuses(statement) or statement.endswith(("?", ":")):
        return None
    if verdict := re.match(r"\W{0,3}(yes|no)\W{0,2}[,.!;]", statement, re.IGNORECASE):
        return verdict[1].lower()
    if bold := markup.bold_spans(statement):
        return normalise_text(bold[-1])
    if re.fullmatch(r"[^=a-zA-Z]*\d[^=a-zA-Z]*=[^=]+", statement):  # a sum worked out, as against an equation
        return _stated_number(statement)
    if frame := _ANSWER_FRAME.match(statement):
        statement = statement[frame.end() :]
    statement = re.split(r",? (?:because|since)\b", statement)[0]
    if re.match(r"there (?:is|are) ", statement, re.IGNORECASE) and (count := _stated_number(statement)):
        return count
    return normalise_text(statement) if len(statement.split()) <= MAX_WORDS or "$" in statement[:1] else None


def read_text(text: str, cut_off: bool) -> str | None:
    for commitment in markup.commitments(text):
        if commitment.boxed:
            return (
                commitment.text if looks_like_maths(markup.unwrap(commitment.text)) else normalise_text(commitment.text)
            )
        lines = [line for line in markup.sentences(commitment.text) if markup.unwrap(line)]
        if lines and not (cut_off and text.endswith(lines[0])):
            if markup.refuses(lines[0]):
                return None
            if answer := _short_answer(lines[0]):
                return answer
    opening = markup.sentences(text[:_EDGE])
    if not opening or (cut_off and len(opening) == 1):
        return None
    if len(opening) == 1 or len(opening[0].split()) <= 3 or re.match(r"(?:yes|no),", opening[0], re.IGNORECASE):
        return None if re.fullmatch(r"1\.|step 1\W*", opening[0], re.I) and opening[1:] else _short_answer(opening[0])
    closing = markup.sentences(text[-_EDGE:])
    return _short_answer(closing[-1]) if closing and not cut_off and markup.bold_spans(closing[-1]) else None
