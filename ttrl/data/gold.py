"""What an answer cell says, and which option it names."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ttrl.answers.choices import label_index
from ttrl.data.cells import as_list, as_text, loosely, unpacked
from ttrl.data.chats import as_turns, content_of
from ttrl.data.listings import labelled
from ttrl.data.settings import AnswerFormat
from ttrl.errors import UserError

Readings = dict[AnswerFormat, int]

_LABEL = re.compile(r"(?:option |choice )?[(\[（]?(\w)[)\]）.:]{0,2}", re.IGNORECASE)
_FIELDS = ("ground_truth", "answer", "text", "value", "target")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.IGNORECASE | re.DOTALL)
_LAST_LINE = re.compile(r"(?:^|[\s*])(?:####|answer is\b:?|(?i:answer):)[\s*]*([^\n]{1,200})\Z")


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
    return label_index(label[1]) if (label := _LABEL.fullmatch(answer)) else None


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
