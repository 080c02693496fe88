"""A question's options, from a list, a cell or the question's own text; and which of them a gold answer names."""

import ast
import json
import math
import re
from collections.abc import Sequence
from typing import Any

from ttrl.answers import LETTERS
from ttrl.answers.choices import label_index
from ttrl.data.settings import AnswerFormat
from ttrl.data.types import LABELS
from ttrl.errors import UserError

_OPTION_LINE = re.compile(r"\s*(?:\((\w)\)\s*|(\w)[.):](?:\s+|$))(.*)")
_ONE_LINE = re.compile(r"\bOptions: A: ")
_HEADING = re.compile(r"(?:\s|^)(?:(?:options|choices)\s?:|select from the following choices\W?)\s*$", re.IGNORECASE)
_FORMAT_INSTRUCTION = re.compile(r"\b(?:answer|respond|reply|select|choose)\b.*\b(?:letter|options?|choices?)\b", re.I)
_LABEL = re.compile(r"\(?(\w)[).:]{0,2}")


def as_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():  # an integer column with gaps arrives as floats
        value = int(value)
    return str(value).replace("\r\n", "\n").strip()


def as_list(value: Any) -> list[Any] | None:
    """A list, or a JSON or Python list written in a cell. None for anything else."""
    if isinstance(value, list | tuple):
        return list(value)
    if not (isinstance(value, str) and value.strip().startswith("[") and value.strip().endswith("]")):
        return None
    try:
        return json.loads(value, parse_float=str, parse_int=str)
    except (ValueError, RecursionError):
        pass
    if re.search(r"""(?<![\[,\s])['"]\s+['"](?![,\]])""", value):  # NumPy prints no commas, and Python would join them
        value = re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", value)
    try:
        items = ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return None
    return items if isinstance(items, list) else None


def parse_choices(value: Any) -> tuple[str, ...]:
    if isinstance(value, dict):
        value = value["text"] if "text" in value else [value[label] for label in sorted(value) if value[label]]
    items = as_list(value)
    if items is None:
        text = as_text(value)
        separator = next((mark for mark in "\n|;" if mark in text), None)
        if text and not separator:
            raise UserError(f'cannot tell the options apart in {text[:60]!r}. Write ["one", "two"] or one|two')
        items = text.split(separator) if text else []
    choices = [as_text(item) for item in items]
    labelled = [_OPTION_LINE.fullmatch(choice) for choice in choices]
    if all(match and match[3] and label_index(match[1] or match[2]) == at for at, match in enumerate(labelled)):
        return tuple(match[3] for match in labelled if match)
    return tuple(choices)


def split_options(text: str) -> tuple[str, tuple[str, ...]]:
    """Take lettered options out of a question's text, so that they can be rotated."""
    if start := _ONE_LINE.search(text):
        return text[: start.start()].strip(), _one_line_options(text[start.end() :])
    lines = text.split("\n")
    run: list[tuple[int, str]] = []
    best = run
    for number, line in enumerate(lines):
        if match := _OPTION_LINE.fullmatch(line):
            index = label_index(match[1] or match[2])
            if index == 0:
                run = []
            if index == len(run):
                run.append((number, match[3].strip()))
                best = run if len(run) > 1 else best
    if len(best) < 2:
        return text, ()
    # Lines between two labels continue the earlier option.
    ends = [number for number, _ in best[1:]] + [best[-1][0] + 1]
    choices = tuple(
        "\n".join([first, *lines[at + 1 : end]]).strip() for (at, first), end in zip(best, ends, strict=True)
    )
    if not all(choices) or any(choice.endswith("?") for choice in choices):  # parts of one exercise, not options
        return text, ()
    before = _HEADING.sub("", "\n".join(lines[: best[0][0]]).rstrip())
    after = [line for line in lines[ends[-1] :] if line.strip() and not _FORMAT_INSTRUCTION.search(line[:300])]
    return "\n".join([before, *after]).strip(), choices


def _one_line_options(text: str) -> tuple[str, ...]:
    choices = []
    for letter in LETTERS[1:]:
        choice, found, text = text.partition(f", {letter}: ")
        choices.append(choice.strip())
        if not found:
            break
    while len(choices) > 2 and choices[-1] == "nan":  # MMStar's unused slots
        choices.pop()
    return tuple(choices)


def readings(answer: str, choices: Sequence[str]) -> dict[AnswerFormat, int]:
    """The option that `answer` names under each format that fits it."""
    found: dict[AnswerFormat, int | None] = {}
    if label := _LABEL.fullmatch(answer):
        found["letter"] = label_index(label[1])
    elif line := _OPTION_LINE.fullmatch(answer):
        index = label_index(line[1] or line[2])
        if index is not None and choices[index : index + 1] == (line[3],):
            found["letter"] = index
    folded = [choice.casefold() for choice in choices]
    if answer.casefold() in folded:
        found["text"] = choices.index(answer) if answer in choices else folded.index(answer.casefold())
    if re.fullmatch(r"(?:0|[1-9]\d?)(?:\.0)?", answer):
        found |= {"index0": int(float(answer)), "index1": int(float(answer)) - 1}
    # Options of the same text are one answer, under the first one's letter.
    return {form: choices.index(choices[at]) for form, at in found.items() if at is not None and 0 <= at < len(choices)}


def resolve_answers(rows: Sequence[tuple[str, str, Sequence[str]]], answer_format: AnswerFormat) -> list[str]:
    """The letter for each (where, answer, choices). The format is settled for the whole file, never row by row."""
    possible = [readings(answer, choices) for _, answer, choices in rows]
    formats = {answer_format}
    if answer_format == "auto":
        every: tuple[AnswerFormat, ...] = ("letter", "text", "index0", "index1")
        # A row that fits no format is reported below, and has no say here.
        formats = {form for form in every if all(form in found for found in possible if found)} or {"letter", "text"}
    letters = []
    for (where, answer, choices), found in zip(rows, possible, strict=True):
        named = {form: LABELS[index] for form, index in found.items() if form in formats}
        if len(set(named.values())) > 1:
            ways = ", ".join(f"{letter} as {form}" for form, letter in named.items())
            raise UserError(f"{where}: the answer {answer!r} is ambiguous: {ways}. Say which with --answer_format.")
        if not named:
            raise UserError(
                f"{where}: the answer {answer!r} is none of the options {list(choices)}. "
                "Use a letter or an option's text, or set --answer_format."
            )
        letters.append(next(iter(named.values())))
    return letters
