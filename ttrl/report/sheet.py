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
from ttrl.journal import EVIDENCE
from ttrl.predictions import NOT_TOLD, Prediction, name_of, prediction_of, with_answer
from ttrl.report.answers import given_answers
from ttrl.rewards.panel import AFTER, EVALUATION, conclude
from ttrl.rewards.vote import Shares
from ttrl.runs.files import read_lines
from ttrl.runs.migrate import current_evidence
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
    questions, rows = {question.id: question for question in records.data.questions}, []
    has_own_texts, shares = len({question.text for question in questions.values()}) > 1, _all_shares(records)
    for one in predictions_of(records):
        question, drawn = questions[one.id], records.answers.get(one.id, {}).get("drawn")
        name = dict(zip(question.labels, question.choices, strict=False)).get(one.answer or "")
        row = dict(zip(COLUMNS, (one.id, one.image, one.answer, f"{one.confidence:.4f}", one.runner_up), strict=True))
        row |= {"name": name, "note": one.note, "drawn": drawn, "question": question.text * has_own_texts}
        row |= own_columns(records, one.id)
        rows.append(
            row | {f"share: {name_of(question, a)}": f"{v:.4f}" for a, v in sorted(shares.get(one.id, {}).items())}
        )
    used = {name for row in rows for name, cell in row.items() if cell or name in COLUMNS}
    header = [name for name in dict.fromkeys(name for row in rows for name in row) if name in used]
    return write_csv([header, *([row.get(name) or "" for name in header] for row in rows)])


def own_columns(records: Records, name: str) -> dict[str, str]:
    """The other cells of a question's row in the user's file."""
    ours = (*COLUMNS, "name", "note", "drawn", "question")
    return {f"your_{c}" if c.casefold() in ours else c: cell for c, cell in records.stored.strata.get(name, {}).items()}


def _all_shares(records: Records) -> dict[str, Shares]:
    """predictions.jsonl has only the leading ones, so the vote is concluded again."""
    if not records.settings.get("shares"):
        return {}
    closed = [
        question for question in records.data.questions if question.choices and question.id in records.predictions
    ]
    evidence = map(current_evidence, read_lines(records.path / EVIDENCE))
    votes = conclude(
        closed, evidence, [AFTER, EVALUATION], {} if records.is_answered else given_answers(records.answers)
    )
    return {
        q.id: votes[q.id].shares
        if q.id in votes
        else dict.fromkeys(q.letters, 0.0) | records.predictions[q.id]["shares"]
        for q in closed
    }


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
