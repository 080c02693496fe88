"""The number that a sentence, or a reply without an answer cue, puts forward among the others that it mentions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from ttrl.answers import markup
from ttrl.answers.asked import Asked, content_words
from ttrl.answers.values import (
    NUMBER,
    format_number,
    looks_like_maths,
    measure_after,
    parse_number,
    plain_maths,
    split_unit,
    value_of,
)

_RESTATES = 0.6  # the share of the question's words that a sentence repeats when it answers it

_ASIDE = re.compile(r"(?<!\S)\((?=[^()\\]{0,40}[a-z]{3})[^()\\]{1,100}\)|(?<=[\da-z]) \([^()]{1,60}\)(?=[.,]|$)")
_NOT_A_COUNT = re.compile(
    r"\b(?:this|that|the|each|no|which|any|\w+est) one\b|\bone (?:of|another)\b"
    r"|\b(?:the|these|those|all) (?:two|three)\b|^\W{0,3}(?:step )?\d{1,2}[.):] (?=\S)",
    re.IGNORECASE,
)
_NOTHING = re.compile(
    r"(?<=there are )no\b|(?<=there were )no\b|^none(?= of|\W*$)|^no(?= \w+s (?:have|has|are|were|sold))"
    r"|(?<=there are)(?:n't| not) any\b",
    re.IGNORECASE,
)
_THEREFORE = re.compile(
    r"[,;] (?:and )?(?:so|then|thus|therefore|hence|giving|leaving|making|totall?ing|resulting in)\b|\band so\b"
)
_PREMISE = re.compile(r"^(?:if|since|because|after|when|given|as|with|out of)\b.{1,200}?, ", re.IGNORECASE)
_ROUGHLY = r"(?:(?:about|approximately|around|roughly|nearly|only|just|exactly|also|now|still|therefore|then),? ){0,2}"
_STATES = re.compile(
    r"(?:\b(?:is|are|was|were|be|equals?|(?:equal|comes?|amounts?|up) to|gives?|get|ha(?:s|ve|d)|(?:an? \w+|total) of"
    r"|left with|costs?|pa(?:ys?|id)|needs?|see|makes?|leaves|yields|total(?:s|l?ing)"
    rf"|(?:total|sum) to):?|[=≈是为]|\\approx) ?{_ROUGHLY}$",
    re.IGNORECASE,
)
_LISTED = re.compile(r"[^\s,]{0,2}(?: (?!is |are )[a-z]+){0,3}(?:,|,? and) ")  # between "4 cubes" and "3 balls"
_CONDITION = re.compile(r"\b(?:when|at|for|where) \w{1,2} ?= ?-?[\d.]+(?=[,.]?$|,? [a-z]{2}|, )")
_LOCATES = re.compile(
    r"\b(?:out of|from|to|in|at|for|per|by|after|before"
    rf"|figure|question|step|row|column|image|day|week|year) {_ROUGHLY}$",
    re.IGNORECASE,
)
_RULED_OUT_BEFORE = re.compile(  # a bound, a denial, or a part of an expression
    rf"\b(?:than(?: or equal to)?|below|above|over|under|least|most|exceed(?:s|ing)?) {_ROUGHLY}$|[<>≤≥] ?$|"
    r"(?:\bnot|n't) (?:\w+ )?$|(?:[+×*/÷^√_]|[\d)] ?[-x]|\\[a-z]{3,5}(?<!\\quad)|\}) ?[({]?$",
    re.IGNORECASE,
)
_RULED_OUT_AFTER = re.compile(
    r" ?(?:[-x] ?[\d(]|[+×*/÷^=](?!\{?\\circ|[a-z])|\\(?:times|cdot|div|pi|sqrt)|[√π])|[a-z]\b"
)
_UNIT_LETTER = re.compile(r"(?<=\d)(?=[mgsh]\b)")
_HEDGE = re.compile(
    r"\d\S{0,3} (?:or|to) \d|\bbetween \d\S* and \d|\d[-–]\d+ [a-z]|\b(?:one|two|three|four) or \w+(?<!more)\b"
    r"|\d (?:feet|ft|hours?|minutes?|pounds?) (?:and )?\d"  # one quantity in two units
)
_SYMBOLIC = re.compile(r"\\(?:pi|sqrt|[dt]?frac|log|ln|sin|cos|tan|infty)|[√π]|sqrt|\d\^(?!\{?\\circ)")
_RESULT = re.compile(r"=|\b(?:total|result|le(?:ft|aves)|remain\w*|gets?|gives|altogether)\b", re.IGNORECASE)
_LIST_ITEM = re.compile(r"[-*•] |\d{1,2}[.)](?: |$)|.*\|")


class Role(IntEnum):
    LOCATES = 0  # "in 2019", "out of 5"
    MENTIONED = 1
    SUBJECT = 2  # "3 bars are red"
    STATED = 3  # "is 3", "= 3"


@dataclass(frozen=True)
class Stated:
    number: str
    role: Role
    unit: str = ""


def stated_number(sentence: str, asked: Asked) -> Stated | None:
    bold = {parse_number(span) for span in markup.bold_spans(sentence)} - {None}
    if len(bold) == 1 and (value := bold.pop()) is not None:
        return Stated(format_number(value), Role.STATED)
    sentence = _ASIDE.sub("", plain_maths(markup.after_refusal(sentence[: markup.EDGE])))
    sentence = _NOT_A_COUNT.sub("", markup.conclusion(sentence) or sentence)
    if asked.wants_quantity or not asked.text:
        sentence = _NOTHING.sub(" 0", sentence).replace("  ", " ")
    result = next((part for part in reversed(_THEREFORE.split(sentence)) if NUMBER.search(part)), sentence).strip()
    main, *asides = markup.clauses(_PREMISE.sub("", result))
    found = _in_clause(main, asked)
    if found is None or found.role < Role.SUBJECT:  # "half of 4, which is 2"
        for aside in asides:
            is_result = re.fullmatch(r"which (?:is|gives|equals|makes|\w+ to)(?: \S+){1,3}", aside)
            if is_result or (found is None and aside.startswith(("which", "with", "but"))):
                return _in_clause(aside, asked) or found
    return found


def _in_clause(clause: str, asked: Asked) -> Stated | None:
    if re.search(r"\d", unconditional := _CONDITION.sub("", clause)):
        clause = unconditional
    tail = re.split(r"=|≈|\\approx|\b(?:is|equals)\b", clause)[-1].strip(" .")
    if _SYMBOLIC.search(tail) and parse_number(tail) is None:
        expression = split_unit(tail)[0]
        return Stated(expression, Role.STATED) if expression and looks_like_maths(expression) else None
    if clock := re.fullmatch(r"\D{0,60}?(\d{1,2}:\d\d)\D{0,20}", tail):
        return Stated(clock[1], Role.STATED)
    mentions = list(_mentions(_UNIT_LETTER.sub(" ", clause), asked))
    best = max((rank for rank, _ in mentions), default=None)
    leading = {found.number: found for rank, found in mentions if rank == best}
    return leading.popitem()[1] if len(leading) == 1 else None


def _mentions(clause: str, asked: Asked) -> Iterator[tuple[tuple[int, ...], Stated]]:
    """Each number that could be the answer, with its rank."""
    hedges = [hedge.span() for hedge in _HEDGE.finditer(clause)]
    role, previous_end = Role.MENTIONED, 0
    for match in NUMBER.finditer(clause, max(0, clause.rfind("="))):
        before, value = clause[max(0, match.start() - 50) : match.start()], value_of(match)
        if not (previous_end and _LISTED.fullmatch(clause, previous_end, match.start())):
            role = _role(before)
        previous_end = match.end()
        in_hedge = any(start < match.end() and match.start() < end for start, end in hedges)
        if value is None or in_hedge or _RULED_OUT_BEFORE.search(before) or _RULED_OUT_AFTER.match(clause, match.end()):
            continue
        is_new, is_year = value not in asked.numbers, bool(re.fullmatch(r"(?:1[5-9]|20)\d\d", match[0]))
        if not is_new and (role < Role.SUBJECT or asked.stated(before, match[0])):
            continue
        phrase = re.split(r"[,:;\d]| and ", clause[match.end() : match.end() + 40])[0]
        is_counted = role > Role.LOCATES and bool(asked.counted) and asked.counted <= set(content_words(phrase))
        subject = content_words(before)[-1:] if _STATES.search(before) and not asked.counted else []
        is_named = any(word in asked.words for word in subject)
        rank = (asked.wants_year and is_year, role, is_counted or is_named, is_new, role > Role.LOCATES or not is_year)
        yield rank, Stated(format_number(value), role, measure_after(clause, match.end()))


def _role(before: str) -> Role:
    if not before.strip():
        return Role.SUBJECT
    return Role.STATED if _STATES.search(before) else Role.LOCATES if _LOCATES.search(before) else Role.MENTIONED


def concluded_number(text: str, asked: Asked, cut_off: bool) -> str | None:
    """The closing conclusion; else the number in bold; else the sentence that restates the question; else the last."""
    sentences = markup.sentences(
        text if len(text) <= 2 * markup.EDGE else f"{text[: markup.EDGE]}\n{text[-markup.EDGE :]}"
    )
    if (
        len(sentences) > cut_off
        and not re.match(r"1\.\s+\S", text)
        and not markup.thinks_again(" ".join(sentences))
        and (alone := parse_number(sentences[0])) is not None
    ):
        return format_number(alone)
    if cut_off:  # only an answer given before the working can count
        sentences = sentences[:-1][:2]
    sentences = [sentence for sentence in sentences if not sentence.endswith(("?", ":")) and not _is_marker(sentence)]
    stated = {sentence: found for sentence in sentences if (found := stated_number(sentence, asked))}
    numeric = [sentence for sentence in sentences if sentence in stated or re.search(r"\d", sentence)]
    if not stated:
        return None
    last, refuses = numeric[-1], any(not markup.after_refusal(sentence) for sentence in sentences)
    if not cut_off and last in stated and markup.conclusion(last) and markup.after_refusal(sentences[-1]):
        return stated[last].number
    prose = [sentence for sentence in numeric if sentence in stated and not _LIST_ITEM.match(sentence)]
    if bold := [sentence for sentence in prose if any(map(NUMBER.search, markup.bold_spans(sentence)))]:
        return stated[max(reversed(bold), key=lambda sentence: asked.share_repeated(sentence) >= _RESTATES)].number
    if restating := [sentence for sentence in prose if asked.share_repeated(sentence) >= _RESTATES]:
        best = max(reversed(restating), key=lambda sentence: (stated[sentence].role, asked.share_repeated(sentence)))
        is_worked_on = best != last and "=" in last and best not in sentences[:1] and not markup.conclusion(best)
        if not is_worked_on and (stated[best].role >= Role.SUBJECT or not refuses):
            return stated[best].number
    if cut_off or refuses or last not in stated or (len(stated) > 1 and last not in sentences[-2:]):
        return None
    is_off_topic = bool(asked.words) and not asked.share_repeated(last) and not _RESULT.search(last)
    is_sure = stated[last].role >= Role.SUBJECT and not is_off_topic and (_RESULT.search(last) or last in prose)
    return stated[last].number if is_sure or len({found.number for found in stated.values()}) == 1 else None


def _is_marker(sentence: str) -> bool:
    """The "2." of a numbered list, which splitting leaves as a sentence."""
    return bool(re.fullmatch(r"\d{1,2}\.", sentence))
