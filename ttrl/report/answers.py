"""Answers that a person gave after the run, and what may honestly be concluded from them."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from ttrl.answers import same_answer
from ttrl.data.cells import as_text, loosely
from ttrl.data.names import role_of
from ttrl.data.tables import read_file
from ttrl.data.types import Question
from ttrl.errors import UserError
from ttrl.journal import Row
from ttrl.report.sheet import from_text
from ttrl.runs.records import Records
from ttrl.runs.thumbnails import MAX_THUMBNAILS, drawn_order
from ttrl.statistics import clopper_pearson, sampled_gain

# How a question came to be checked: the report drew it, the person picked it, or the file does not say.
RANDOM, PICKED, UNKNOWN = "random", "picked", "unknown"
_CHANGED_FOR_EACH_RANDOM = 2


def same(first: str | None, second: str | None) -> bool:
    return first == second or (first is not None and second is not None and same_answer(first, second))


def read_answers(path: Path, records: Records) -> dict[str, Row]:
    by_id = {question.id: question for question in records.data.questions}
    file_names = [(Path(image.name).name, q) for q in by_id.values() for image in q.images]
    repeats = Counter(name for name, _ in file_names)
    known = {name: question for name, question in file_names if repeats[name] == 1}
    found: dict[str, Row] = {}
    for row in read_file(path, ("id", "answer")).rows:
        cells = {role_of(name) or name: from_text(as_text(value)) for name, value in reversed(row.cells.items())}
        name, text = cells.get("id") or cells.get("image"), cells.get("answer", "")
        if not name:
            raise UserError(f"{row.where}: --answers needs the columns id and answer, and has {', '.join(row.cells)}.")
        if not (question := by_id.get(name) or known.get(Path(name).name)):
            raise UserError(f"{row.where}: the run has no question {name!r}.")
        answer, drawn = _as_stored(question, text, row.where), cells.get("drawn", "").casefold() or UNKNOWN
        if "confidence" in cells:  # the sheet itself, edited: the rows that were left alone are no one's word
            if same(answer, records.predictions.get(question.id, {}).get("answer")):
                continue
            drawn = PICKED
        if question.id in found and not same(found[question.id]["answer"], answer):
            raise UserError(f"{row.where}: {name!r} has another answer in an earlier row.")
        if answer or drawn == RANDOM:  # a drawn photo that could not be told keeps its place in the draw
            found[question.id] = {
                "id": question.id,
                "answer": answer,
                "drawn": drawn if drawn in (RANDOM, UNKNOWN) else PICKED,
            }
    if not any(row["answer"] for row in found.values()):
        raise UserError(f"{path} holds no answers. It needs the columns id and answer.")
    return found


def _as_stored(question: Question, text: str, where: str) -> str | None:
    if not (text and question.choices):
        return text or None
    options = list(zip(question.letters, question.choices, strict=True))
    for matches in (
        lambda _, choice: choice == text,
        lambda _, choice: loosely(choice) == loosely(text),
        lambda letter, _: letter == text.upper() and len(letter) == 1,
        lambda _, choice: same_answer(choice, text),  # a spreadsheet respells numbers
    ):
        if letter := next((letter for letter, choice in options if matches(letter, choice)), None):
            return letter
    raise UserError(f"{where}: {text!r} is none of the options of {question.id} ({', '.join(question.choices[:10])}).")


def _changed(records: Records) -> list[str]:
    before, after = records.phases["before"], records.phases["after"]
    return drawn_order(name for name in _scored(records) if not same(before[name][0].answer, after[name][0].answer))


def _scored(records: Records) -> list[str]:
    return records.held_out or list(records.phases["after"])


def check_queue(records: Records) -> list[str]:
    """The order in which the report asks. The two draws are mixed, so that no photo shows which it came from."""
    everything = drawn_order(records.predictions)[:MAX_THUMBNAILS]
    shown = set(everything)
    changed, step = [name for name in _changed(records) if name in shown], _CHANGED_FOR_EACH_RANDOM
    turns = ([*changed[step * at : step * (at + 1)], name] for at, name in enumerate(everything))
    return list(dict.fromkeys(name for turn in turns for name in turn))


def estimate(records: Records) -> dict[str, Any]:
    """Only an unbroken start of a random order is a random sample. A photo that was picked is never in one."""
    answers = records.answers
    is_planned = any(row["drawn"] == RANDOM for row in answers.values())

    def sample(order: Sequence[str]) -> list[str]:
        if is_planned:
            return list(takewhile(lambda name: answers.get(name, {}).get("drawn") == RANDOM, order))
        return [name for name in order if answers.get(name, {}).get("drawn") == UNKNOWN]

    def is_right(name: str, answer: str | None) -> bool:
        return same(answer, answers[name]["answer"])

    drawn = sample(drawn_order(records.predictions))
    marks = [is_right(name, records.predictions[name]["answer"]) for name in drawn if answers[name]["answer"]]
    given = [name for name in records.predictions if answers.get(name, {}).get("answer")]
    figures: dict[str, Any] = {
        "answers": len(given),
        "corrected": sum(not is_right(name, records.predictions[name]["answer"]) for name in given),
        "drawn_by_ttrl": is_planned,
        "sampled": len(marks),
        "could_not_tell": sum(not row["answer"] for row in answers.values()),
    }
    if marks:
        figures |= {"accuracy": sum(marks) / len(marks), "interval": clopper_pearson(sum(marks), len(marks))}
    changed = _changed(records)
    if checked := sample(changed):  # one that could not be told counts as neither fixed nor broken
        told = [name for name in checked if answers[name]["answer"]]
        fixed, broken = (
            sum(is_right(n, records.phases[phase][n][0].answer) for n in told) for phase in ("after", "before")
        )
        difference, interval = sampled_gain(fixed, broken, len(checked), len(changed), len(_scored(records)))
        figures["gain"] = {"difference": difference, "interval": interval, "changed": len(changed)}
        figures["gain"] |= {"checked": len(checked), "fixed": fixed, "broken": broken}
    return figures
