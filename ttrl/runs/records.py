"""What a run folder holds, written and read back without a model."""

import base64
import hashlib
import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ttrl.data.images import Picture
from ttrl.data.types import Gold, Question, QuestionSet
from ttrl.errors import UserError
from ttrl.rollouts.types import Rollout
from ttrl.runs.folder import PREDICTIONS, QUESTIONS, ROLLOUTS, THUMBNAILS, read_state

MAX_THUMBNAILS = 5000


def question_row(data: QuestionSet, question: Question) -> dict[str, Any]:
    """In the columns of a question file, so that it can be read back as one."""
    row: dict[str, Any] = {"id": question.id, "images": [image.name for image in question.images]}
    row |= {"question": question.text, "choices": list(question.choices), "kind": question.kind}
    if gold := data.key.get(question.id):
        row["answer"] = gold.accepted[0] if len(gold.accepted) == 1 else list(gold.accepted)
        row |= {"scoring": gold.rule} if gold.rule != "equal" else {}
    return row


def stored_question_rows(data: QuestionSet) -> Iterator[dict[str, Any]]:
    for question in data.questions:
        sketches = [image.sketch for image in question.images]
        yield question_row(data, question) | {"strata": data.strata.get(question.id, {}), "sketches": sketches}


def fingerprints(data: QuestionSet) -> dict[str, str]:
    def digest(values: Iterable[object]) -> str:
        return hashlib.sha256(repr(list(values)).encode()).hexdigest()

    return {
        "data's questions": digest((q.id, q.text, q.choices, q.kind) for q in data.questions),
        "data's images": digest([image.sketch for image in q.images] for q in data.questions),
        "data's answers": digest(sorted(data.key.items())),
    }


def thumbnail_rows(questions: Sequence[Question]) -> Iterator[dict[str, Any]]:
    """Kept in the run folder, so that a report can be remade after the images have gone."""
    side = 320 if len(questions) <= 500 else 192 if len(questions) <= 1500 else 112
    for question in questions[:MAX_THUMBNAILS]:
        yield {"id": question.id, "images": [_thumbnail(image, side) for image in question.images]}


def _thumbnail(picture: Picture, side: int) -> str:
    buffer = io.BytesIO()
    picture.load(side * side, rough=True).save(buffer, "JPEG", quality=65)
    return base64.b64encode(buffer.getvalue()).decode()


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    if path.exists():
        with path.open("rb") as file:
            yield from map(json.loads, file)


Pools = Mapping[str, list[Rollout]]


@dataclass(frozen=True)
class Records:
    path: Path
    state: dict[str, Any]
    data: QuestionSet
    phases: Mapping[str, Pools]  # by phase, then by question
    predictions: Mapping[str, dict[str, Any]]

    @property
    def command(self) -> str:
        return self.state["identity"]["command"]

    @property
    def settings(self) -> dict[str, Any]:
        return self.state["identity"]["settings"]

    @property
    def notes(self) -> dict[str, Any]:
        return self.state["notes"]

    def thumbnails(self) -> dict[str, list[str]]:
        return {row["id"]: row["images"] for row in read_lines(self.path / THUMBNAILS)}


def read_records(path: Path) -> Records:
    state = read_state(path)
    if not state["notes"].get("sampled"):
        raise UserError(f"The run in {path} is not finished. Finish it with --output {path} --resume true.")
    questions, key, strata = [], {}, {}
    for row in read_lines(path / QUESTIONS):
        images = tuple(Picture(name) for name in row["images"])
        for image, sketch in zip(images, row["sketches"], strict=True):
            image.sketch = sketch
        questions.append(Question(row["id"], row["question"], images, tuple(row["choices"]), row["kind"]))
        strata[row["id"]] = row["strata"]
        if answer := row.get("answer"):
            key[row["id"]] = Gold(tuple(answer) if isinstance(answer, list) else (answer,), row.get("scoring", "equal"))
    phases: dict[str, dict[str, list[Rollout]]] = defaultdict(lambda: defaultdict(list))
    for row in read_lines(path / ROLLOUTS):
        phases[row["phase"]][row["question_id"]].append(Rollout(**row))
    predictions = {row["question_id"]: row for row in read_lines(path / PREDICTIONS)}
    return Records(
        path, state, QuestionSet(questions, key, strata, state["notes"].get("benchmark")), phases, predictions
    )
