"""A run's labels as files: predictions.csv, and the submission for ImageCLEF's Visual MCQ task."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ttrl.data.types import QuestionSet
from ttrl.errors import UserError
from ttrl.predictions import NOT_TOLD, Prediction, prediction_of, with_answer
from ttrl.runs.records import Records

COLUMNS = ("id", "image", "answer", "confidence", "runner_up")
_FORMULA = re.compile(r"'*\s*[\t\r=+\-@＝＋－＠]")
_NUMBER = re.compile(r"-\d+(?:\.\d+)?")


def predictions_of(records: Records) -> list[Prediction]:
    """With a person's answers in place of the model's."""
    made, lost = [], records.progress.lost
    for question in records.data.questions:
        if question.id not in records.predictions and question.id not in lost:
            continue
        prediction = prediction_of(question, records.predictions.get(question.id), lost.get(question.id, ""))
        if answer := records.answers.get(question.id, {}).get("answer"):
            prediction = with_answer(prediction, question, records.predictions.get(question.id, {}), answer)
        elif question.id in records.answers:
            prediction = replace(prediction, note=NOT_TOLD)
        made.append(prediction)
    return made


def as_cell(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def from_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def write_csv(rows: Iterable[Sequence[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(as_cell, row) for row in rows)
    return text.getvalue().encode("utf-8-sig", "backslashreplace")  # Excel takes a file without the mark for ANSI


def as_csv(records: Records) -> bytes:
    """A column is left out if no row needs it. `note` and `drawn` say which rows hold a person's answers."""
    names = {q.id: dict(zip(q.labels, q.choices, strict=False)) for q in records.data.questions}
    rows = [
        [p.id, p.image, p.answer or "", f"{p.confidence:.4f}", p.runner_up or "", names[p.id].get(p.answer or "", "")]
        + [p.note, records.answers.get(p.id, {}).get("drawn", "")]
        for p in predictions_of(records)
    ]
    header = [*COLUMNS, "name", "note", "drawn"]
    kept = [at for at, name in enumerate(header) if name in COLUMNS or any(row[at] for row in rows)]
    return write_csv([row[at] for at in kept] for row in (header, *rows))


def check_for_imageclef(data: QuestionSet) -> None:
    for question in data.questions:
        if not 0 < len(question.choices) <= 5:
            raise UserError(f"--imageclef takes answers from A to E, and question {question.id} has no such options.")


def submission(records: Records) -> bytes:
    rows = []
    for name, prediction in records.predictions.items():
        if not (letter := prediction["answer"]):
            raise UserError(f"ImageCLEF needs a letter for question {name}, which has none. Leave --repair on.")
        language = records.data.strata[name].get("language", "")
        # Accounts of the checker disagree on the answer's field, so each of the three is written.
        letters = dict.fromkeys(("answer_key", "predicted_answer", "prediction"), letter)
        rows.append({"question_id": name, **letters, "language": language})
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("predictions.json", json.dumps(rows, indent=1))
    return buffer.getvalue()
