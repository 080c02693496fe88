"""`--answers`: the file that the report saves, an edited sheet, or a user's own, read into the record of answers.

The record has a row for each answered question: its `answer`, and how it was `drawn`. A file with a `drawn` column is
a whole record, and replaces the run's. Any other adds to it.
"""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

from ttrl.answers.equality import loosely
from ttrl.data.formats.cells import STATED_ANSWERS, among, as_text, role_of, some_of
from ttrl.data.formats.tables import read_file
from ttrl.data.types import Question, QuestionSet
from ttrl.errors import UserError
from ttrl.journal import Row
from ttrl.predictions import CHECKED, CORRECTED, name_of, option_named, shown_label
from ttrl.report import sheet
from ttrl.report.answers import PICKED, RANDOM, UNKNOWN, check_queue, same
from ttrl.runs.files import STATE
from ttrl.runs.records import Records, read_records
from ttrl.runs.state import State

logger = logging.getLogger(__name__)


def read_answers(path: Path, records: Records) -> dict[str, Row]:
    rows, finder = list(read_file(path, ("id", "answer")).rows), Finder(records.stored.questions)
    is_whole = any("drawn" in row.cells for row in rows)
    said: dict[str, Row] = {}
    for row in rows:
        cells = {name: sheet.from_cell(as_text(value)) for name, value in row.cells.items()}
        try:
            question = finder.question(cells)
            own = sheet.own_columns(records, question.id)  # such a column is no one's word until it is edited
            cells = {name: "" if own.get(name) == cell else cell for name, cell in cells.items()}
            is_sheet = bool(cells.keys() & {"confidence", "runner_up"}) or path.stem.lower().startswith("predictions")
            entry = _entry(question, cells, records, is_sheet, is_whole)
            if entry and not same(said.setdefault(question.id, entry)["answer"], entry["answer"]):
                raise UserError(f"{question.id!r} has another answer in an earlier row")
        except UserError as error:
            raise UserError(f"{row.where}: {error}.") from None
    merged = said if is_whole else {**records.answers, **said}
    record = {name: entry for name, entry in merged.items() if entry["answer"] or entry["drawn"] == RANDOM}
    if not any(entry["answer"] for entry in said.values()) and not (records.answers and (is_whole or said)):
        raise UserError(f"{path} holds no answers. It needs the columns id and answer.")
    if withdrawn := [
        n for n, entry in records.answers.items() if entry["answer"] and not record.get(n, {}).get("answer")
    ]:
        logger.info("%d earlier answers are not in %s, and so are withdrawn.", len(withdrawn), path)
    return _with_places_kept(record, records)


def _with_places_kept(record: dict[str, Row], records: Records) -> dict[str, Row]:
    """An answer that is withdrawn from the middle of the draw must not take the later ones out of it."""
    queue = check_queue(records) if records.answers else []
    last = max((at for at, name in enumerate(queue) if record.get(name, {}).get("drawn") == RANDOM), default=0)
    were_drawn = (name for name in queue[:last] if records.answers.get(name, {}).get("drawn") == RANDOM)
    return record | {n: {"id": n, "answer": record.get(n, {}).get("answer"), "drawn": RANDOM} for n in were_drawn}


def _entry(
    question: Question, cells: Mapping[str, str], records: Records, is_sheet: bool, is_whole: bool
) -> Row | None:
    """What a row says, or None if it is no one's word."""
    columns = sorted((name for name in cells if role_of(name) == "answer"), key=lambda name: name != "answer")
    if not columns:
        raise UserError(f"--answers needs the columns id and answer, and has {', '.join(cells)}")
    beside = among(columns[1:], STATED_ANSWERS)[:1]  # such as correct_answer, beside the labels that it corrects
    earlier, note = records.answers.get(question.id, {}), cells.get("note")
    answer = _as_stored(question, cells[(beside or columns)[0]])
    drawn = loosely(cells.get("drawn", "")) or earlier.get("drawn") or (PICKED if is_sheet or beside else UNKNOWN)
    if drawn not in (RANDOM, PICKED, UNKNOWN):
        raise UserError(f"`drawn` is {RANDOM}, {PICKED} or blank, not {drawn!r}")
    entry = {"id": question.id, "answer": answer, "drawn": drawn}
    if is_sheet and not records.predictions:
        raise UserError("a sheet's edits can be told only beside its run. Leave it there, or `rescore` with it first")
    if not is_sheet:
        return entry if answer or cells.get("drawn") or (earlier and not beside and not is_whole) else None
    if answer and beside:
        return entry
    entry["answer"] = _as_stored(question, cells[columns[0]])
    is_marked = bool(cells.get("drawn", note)) and note != ""
    if is_marked and (earlier.get("answer") if note is None else note in (CHECKED, CORRECTED)):
        return entry
    # The sheet had the run's label here, so only an edit is the user's.
    label = records.predictions.get(question.id, {})
    if all(_is_edited(one, entry["answer"]) for one in (label.get("answer"), shown_label(label) if earlier else None)):
        _refuse_another_runs(cells.get("confidence", ""), label.get("confidence", 0.0))
        return entry
    if earlier.get("answer") and not is_whole and _is_edited(earlier["answer"], label.get("answer")):
        raise UserError(
            f"it lacks your correction of {question.id}, and has no `drawn` column to show whether you took that "
            f"back. Edit the sheet in {records.path}, and keep its columns"
        )
    return entry | {"answer": None} if is_marked and cells.get("drawn") else None


def _is_edited(written: str | None, now: str | None) -> bool:
    """A spreadsheet respells numbers, but adds no unit."""
    if not now or not written:
        return bool(now)
    return loosely(written) != loosely(now) and (bool(re.search(r"[^\W\d]", written + now)) or not same(written, now))


def _refuse_another_runs(shown: str, confidence: float) -> None:
    if (digits := re.fullmatch(r"0[.,](\d+)", shown)) and abs(float(f"0.{digits[1]}") - confidence) > 0.1 ** len(
        digits[1][:4]
    ):
        raise UserError(
            "its confidence is not this run's, so the sheet is of other labels, and your edits cannot be told from "
            "those. Give only the rows that you checked, with the columns id and answer, in a file such as answers.csv"
        )


def _as_stored(question: Question, text: str) -> str | None:
    if not (text and question.choices):
        return text or None
    if letter := option_named(question, text):
        return letter
    raise UserError(
        f"{text!r} is none of the options of {question.id} ({some_of(question.labels or question.choices, 10)})"
    )


def answers_for(path: Path, data: QuestionSet) -> dict[str, Row]:
    """The record that a new run starts with. A file that lies in a run folder is read as that run would read it."""
    if not (path.parent / STATE).exists():
        return read_answers(path, Records(path.parent, cast(State, None), data, defaultdict(dict), {}, {}))
    run, ours = read_records(path.parent), {question.id: question for question in data.questions}
    record = read_answers(path, run)
    labels = {q.id: name_of(q, record[q.id]["answer"]) for q in run.stored.questions if q.id in record and q.id in ours}
    if not labels:
        raise UserError(f"{path} answers none of these questions.")
    return {name: record[name] | {"answer": _as_stored(ours[name], label or "")} for name, label in labels.items()}


class Finder:
    """A row's question: by its id, or by the longest end of its image's path that the run knows."""

    def __init__(self, questions: Sequence[Question]) -> None:
        self._by_id = {question.id: question for question in questions}
        self._by_path: dict[str, set[str]] = defaultdict(set)
        for question in questions:
            for tail in _tails(" | ".join(image.name for image in question.images)):
                self._by_path[tail].add(question.id)

    def question(self, cells: Mapping[str, str]) -> Question:
        columns = sorted(cells, key=lambda name: name != "id")
        names = [cells[name] for role in ("id", "image") for name in columns if role_of(name) == role and cells[name]]
        names = names or [
            cells[name] for name in among(cells, ("file", "path", "file_path", "filepath")) if cells[name]
        ]
        if not names:
            raise UserError(f"--answers needs an id or an image in each row, and has the columns {', '.join(cells)}")
        if names[0] in self._by_id:
            return self._by_id[names[0]]
        found = next((self._by_path[tail] for name in names for tail in _tails(name) if tail in self._by_path), set())
        if len(found) != 1:
            raise UserError(f"the run has {len(found) or 'no'} question{'s' * bool(found)} {names[0]!r}")
        return self._by_id[next(iter(found))]


def _tails(path: str) -> list[str]:
    parts = re.split(r"[/\\]", unicodedata.normalize("NFKC", path))[-32:]
    return ["/".join(parts[at:]) for at in range(len(parts))]
