"""What an answer cell says and which option it names; checked, so that a right reply can score."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from ttrl.answers import LETTERS, extract_answer
from ttrl.answers.choices import label_index
from ttrl.answers.equality import loosely
from ttrl.answers.values import parse_number
from ttrl.data.formats.cells import Unsettled, as_list, as_text, mostly, some_of, unpacked
from ttrl.data.formats.chats import as_turns, content_of
from ttrl.data.formats.options import labelled
from ttrl.data.types import LABELS, AnswerFormat, Gold, Question
from ttrl.errors import UserError

Readings = dict[AnswerFormat, int]
_LETTER = re.compile(r"(?:option |choice )?[(\[（]?(\w)[)\]）.:]{0,2}", re.IGNORECASE)
_FIELDS = ("ground_truth", "answer", "text", "value", "target")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.IGNORECASE | re.DOTALL)
_LAST_LINE = re.compile(r"(?:^|[\s*])(?:####|answer is\b:?|(?i:answer):)[\s*]*([^\n]{1,200})\Z")
MAX_ANSWER_WORDS = 12
_USUAL_LETTERS = range(8)  # A to H
_WORD = re.compile(r"(?<!\S)[^\W\d_]{2,}(?=[.,;:!?]?(?!\S))")
_IDEOGRAPH = re.compile("[\u3040-\u9fff]")  # Chinese and Japanese put no spaces between words
_MATHS = re.compile(r"[\\^√π=!]|\d\s?[-+*/:]|[-+*/]\s?\d|\d ?[a-z]\b|^\$.+\$$")
_WANTS_A_LETTER = re.compile(
    r"\b(?:letters?|characters?|points?|vertex|label(?:l?ed|s)?|marked|grade|vitamin|note|key|variable|blood)\b", re.I
)
_WANTS_DIGITS = re.compile(r"\d|\b(?:how|count|digit|number|year|age|value|sum|find|compute|calculate)\b", re.I)
_FORMAT_NAMES = {"letter": "letters", "text": "texts", "index0": "indices from 0", "index1": "indices from 1"}
logger = logging.getLogger(__name__)


def accepted_answers(cell: Any) -> tuple[str, ...]:
    """The answers in a cell, without their working and their markup."""
    cell = unpacked(cell)
    if turns := as_turns(cell):
        return accepted_answers(content_of(turns[-1])[0])
    if isinstance(cell, dict):
        if not (fields := [name for name in _FIELDS if name in cell]):
            raise UserError(f"its answer has none of the fields {', '.join(_FIELDS)}. Name another --columns.answer")
        return tuple(dict.fromkeys(accepted_answers(cell[fields[0]])))
    # `['stop', 'stop sign']` lists answers, where `[2, 7]` is one.
    if isinstance(cell, str) and re.match(r"""\s*\[\s*['"{]""", cell):
        cell = as_list(cell) or cell
    if isinstance(cell, list):
        return tuple(answer for item in cell for answer in accepted_answers(item))
    return (answer,) if (answer := _marked(as_text(cell))) else ()


def _marked(text: str) -> str:
    if tagged := _TAGGED.findall(text):
        text = tagged[-1]
    text = text.rpartition("</think>")[2].strip()
    if "\\boxed{" in text:
        inner, depth = text.rpartition("\\boxed{")[2], 1
        for brace in re.finditer(r"\\.|[{}]", inner):
            if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
                return inner[: brace.start()].strip()
    return last[1].strip("* ").removesuffix(".").strip("* ") if (last := _LAST_LINE.search(text[-300:])) else text


def as_letter(answer: str) -> int | None:
    """The position that `B`, `(b)` or `Option B` stands for."""
    return label_index(label[1]) if (label := _LETTER.fullmatch(answer)) else None


def names_several(answers: Sequence[str], choices: Sequence[str]) -> bool:
    """True for `A, C`, `AC` or a list of two: the key of a question at which several options are right."""
    parts = re.split(r"(?:[\s,;&]|\band\b)+|(?<=[A-Z])(?=[A-Z])", answers[0]) if len(answers) == 1 else answers
    return len(set(parts)) > 1 and all({"letter", "text"} & readings(part, choices).keys() for part in parts)


@lru_cache(maxsize=8)  # a file's rows often share one long list
def _positions(choices: tuple[str, ...]) -> tuple[dict[str, int], ...]:
    numbered = list(enumerate(choices))[::-1]
    return tuple({spell(choice): at for at, choice in numbered} for spell in (str, str.casefold, loosely))


def readings(answer: str, choices: Sequence[str]) -> Readings:
    """The option that `answer` names under each format that fits it."""
    exact, folded, loose = _positions(tuple(choices))
    found: dict[AnswerFormat, int | None] = {"letter": as_letter(answer)}
    index, rest = labelled(answer)
    if rest and index is not None and index < len(choices) and loosely(choices[index]) == loosely(rest):
        found["letter"] = index
    found["text"] = exact.get(answer, folded.get(answer.casefold()))
    if found["text"] is None and len(answer) > 2:
        found["text"] = loose.get(loosely(answer))
    if re.fullmatch(r"(?:0|[1-9]\d{0,3})(?:\.0)?", answer):
        found |= {"index0": int(float(answer)), "index1": int(float(answer)) - 1}
    # Options of the same text are one answer, under the first one's letter.
    return {form: exact[choices[at]] for form, at in found.items() if at is not None and 0 <= at < len(choices)}


def settle_format(rows: Sequence[Readings]) -> list[AnswerFormat]:
    """The formats that the whole file's answers agree on. A row that fits none has no say."""
    fits = Counter(form for found in rows for form in found)
    voters = sum(map(bool, rows))
    return [form for form, number in fits.items() if number == voters] or ["letter", "text"]


@dataclass(slots=True)
class KeyEntry:
    where: str
    question: Question
    answers: tuple[str, ...]  # as the row gives them
    rule: str | None = None  # how it is scored, where a benchmark or the row says so
    is_reply: bool = False  # written as a reply is, so it may hold no short answer
    is_class: bool = False  # from a column such as `label`, which nobody has said to be the key
    is_trusted: bool = False  # the user or a benchmark has said that it is an open question's text
    gold: Gold | None = None
    problem: str = ""  # why there is no gold
    fault: Literal["long", "unmatched", "several", "letter"] = "unmatched"


def read_key(entries: Sequence[KeyEntry], answer_format: AnswerFormat, are_listed: bool) -> str:
    """Gives each entry its gold or its problem. Returns how the answers name options, in words."""
    entries = [entry for entry in entries if entry.answers and entry.answers != ("?",)]
    if _are_withheld(entries):
        return ""
    closed = [entry for entry in entries if entry.question.choices]
    open_ended = [entry for entry in entries if not entry.question.choices]
    for entry in open_ended:
        _read_open(entry)
    _doubt_letters(open_ended, among_choices=len(closed) >= len(open_ended))
    return _read_closed(closed, answer_format, are_listed) if closed else ""


def _are_withheld(entries: Sequence[KeyEntry]) -> bool:
    """Test splits fill their key with `hidden`, or with the index -1."""
    return len(entries) > 1 and all(
        entry.answers == ("hidden",)
        or (entry.answers == ("-1",) and entry.question.choices and "-1" not in entry.question.choices)
        for entry in entries
    )


def _read_closed(entries: Sequence[KeyEntry], answer_format: AnswerFormat, are_listed: bool) -> str:
    possible = [_readings(entry) for entry in entries]
    formats = settle_format(possible) if answer_format == "auto" else [answer_format]
    if are_listed and "text" in formats:  # options that were printed with letters have no index
        formats = [form for form in formats if not form.startswith("index")]
    # A file of letters with a stray text still means the letter, where an option's text is a letter too.
    ruling = [form for form in formats if sum(form in found for found in possible) >= 0.9 * len(possible)]
    used = set()
    for entry, found in zip(entries, possible, strict=True):
        named = {form: LABELS[at] for form, at in found.items() if form in ruling} or {
            form: LABELS[at] for form, at in found.items() if form in formats
        }
        answer = entry.answers[0] if len(set(entry.answers)) == 1 else list(entry.answers)
        if len(set(named.values())) > 1:
            ways = ", ".join(f"{letter} as {form}" for form, letter in named.items())
            raise Unsettled(
                f"{entry.where}: the answer {answer!r} is ambiguous: {ways}. Say which with --answer_format."
            )
        if named:
            form, letter = next(iter(named.items()))
            entry.gold = Gold((letter,))
            used.add(form)
        elif names_several(entry.answers, entry.question.choices):
            entry.fault = "several"
            entry.problem = f"a choice question takes one answer, and {answer!r} names several"
        else:
            entry.problem = (
                f"the answer {str(answer)[:100]!r} is none of the options [{some_of(entry.question.choices, 26)}]. "
                "Use a letter or an option's text, or set --answer_format"
            )
    return " or ".join(name for form, name in _FORMAT_NAMES.items() if form in used)


def _readings(entry: KeyEntry) -> dict[AnswerFormat, int]:
    choices = entry.question.choices
    if len(set(entry.answers)) > 1:
        return {}
    found = readings(entry.answers[0], choices)
    if not found and entry.is_reply and len(choices) <= len(LETTERS):
        letter = extract_answer(entry.answers[0], choices, truncated=False)
        return {"letter": LETTERS.index(letter)} if letter else {}
    return found


def _read_open(entry: KeyEntry) -> None:
    answers = tuple(_short(answer, entry) for answer in entry.answers)
    if entry.rule:  # a benchmark's key is taken as it is published
        entry.gold = Gold(entry.answers, entry.rule)
    elif all(map(_is_prose, answers)):
        entry.fault = "long"
        entry.problem = (
            f"the answer {answers[0][:60]!r}... is too long for a reply to match. Shorten it, "
            "or name another column with --columns.answer (`none` runs without a key)"
        )
    elif entry.question.kind == "number" and not any(map(_is_numeric, answers)):
        entry.problem = (
            f"the question is read as asking for a number, and its answer {answers[0]!r} is none. "
            "Set --kind text, or `text` in this row of a `kind` column"
        )
    elif (
        entry.is_class
        and entry.question.kind == "text"
        and answers[0].isdigit()
        and not _WANTS_DIGITS.search(entry.question.text)
    ):
        entry.problem = (
            f"the answer {answers[0]!r} seems to be a class's number. Give the names in their order with --choices, "
            "or name the column in --columns.answer if the number is the answer"
        )
    else:
        entry.gold = Gold(answers)


def _short(answer: str, entry: KeyEntry) -> str:
    """The answer that a sentence gives, as it would be read from the model."""
    kind = entry.question.kind
    if kind == "number" and answer.lower() == "none":
        return "0"
    words_a_number = kind == "number" and _WORD.match(answer) and not _is_prose(answer) and not _MATHS.search(answer)
    if not (words_a_number or entry.is_reply and len(_WORD.findall(answer)) > 1) or parse_number(answer) is not None:
        return answer
    return extract_answer(answer, kind=kind, truncated=False) or answer


def _is_prose(answer: str) -> bool:
    return len(_WORD.findall(answer)) + len(_IDEOGRAPH.findall(answer)) // 3 > MAX_ANSWER_WORDS


def _is_numeric(answer: str) -> bool:
    return answer.isdigit() or parse_number(answer) is not None or bool(_MATHS.search(answer))


def _doubt_letters(entries: Sequence[KeyEntry], among_choices: bool) -> None:
    """A letter may answer an open question. Where that is the rule, or the others have options, options were missed."""
    are_letters = [len(entry.answers) == 1 and as_letter(entry.answers[0]) in _USUAL_LETTERS for entry in entries]
    is_the_rule = among_choices or mostly(
        is_letter for entry, is_letter in zip(entries, are_letters, strict=True) if entry.question.kind == "text"
    )
    for entry, is_letter in zip(entries, are_letters, strict=True):
        text = entry.question.text
        if not is_letter or entry.is_trusted:
            continue
        speaks_of_options = re.search(r"\b(?:option|choice)s?\b", text, re.IGNORECASE)
        if speaks_of_options or entry.question.kind == "number" or (is_the_rule and not _WANTS_A_LETTER.search(text)):
            entry.gold, entry.fault = None, "letter"
            entry.problem = (
                f"the answer {entry.answers[0]!r} is a letter, and the question has no options. Name their columns "
                "with --columns.choices; if they are in the image, give --choices A,B,C,D; if the letter itself is "
                "the answer, set --kind text"
            )


def refuse_problems(entries: Sequence[KeyEntry], strays: float) -> None:
    """Refuse a key that no reply could match. Rows whose answers were never meant as a key are only left unscored.

    `strays` is the share of rows to forgive.
    """
    faulty = [entry for entry in entries if entry.problem]
    keyed = sum(entry.gold is not None for entry in entries)
    serious = [
        entry
        for entry in faulty
        if entry.fault == "letter"
        or not (entry.is_reply or (entry.is_class and not keyed) or (keyed and entry.fault == "several"))
    ]
    if len(serious) > strays * len(entries):
        others = f" {len(serious) - 1:,} more rows have answers that cannot be used." if serious[1:] else ""
        raise Unsettled(f"{serious[0].where}: {serious[0].problem}.{others}")
    if faulty:
        places = some_of([entry.where.rpartition(", ")[2] for entry in faulty], 10)
        logger.warning("Not scored: %s. %s: %s.", places, faulty[0].where, faulty[0].problem)
