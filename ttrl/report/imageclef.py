"""The submission file of ImageCLEF's Visual MCQ task."""

import io
import json
import zipfile

from ttrl.data.types import QuestionSet
from ttrl.errors import UserError
from ttrl.runs.records import Records


def check_questions(data: QuestionSet) -> None:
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
