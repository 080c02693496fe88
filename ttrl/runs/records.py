"""What a run folder holds, written and read back without a model."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ttrl.data.images import Picture
from ttrl.data.types import Gold, Question, QuestionSet
from ttrl.errors import UserError
from ttrl.journal import PREDICTIONS, ROLLOUTS, Progress, Row
from ttrl.predictions import decision
from ttrl.rewards.vote import support
from ttrl.rollouts.types import Entry
from ttrl.runs.files import ANSWERS, QUESTIONS, THUMBNAILS, read_lines
from ttrl.runs.state import State, read_state

Pools = Mapping[str, list[Entry]]


def question_row(data: QuestionSet, question: Question) -> Row:
    """In the columns of a question file, so that it can be read back as one."""
    row: Row = {"id": question.id, "images": [image.name for image in question.images]}
    row |= {"question": question.text, "choices": list(question.choices), "kind": question.kind}
    if gold := data.key.get(question.id):
        row["answer"] = gold.accepted[0] if len(gold.accepted) == 1 else list(gold.accepted)
        row |= {"scoring": gold.rule} if gold.rule != "equal" else {}
    return row


def stored_question_rows(data: QuestionSet) -> Iterator[Row]:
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


def read_questions(path: Path) -> QuestionSet:
    questions, key, strata = [], {}, {}
    try:
        for row in read_lines(path / QUESTIONS):
            images = tuple(Picture(name) for name in row["images"])
            for image, sketch in zip(images, row["sketches"], strict=True):
                image.sketch = sketch
            questions.append(Question(row["id"], row["question"], images, tuple(row["choices"]), row["kind"]))
            strata[row["id"]] = row["strata"]
            if answer := row.get("answer"):
                accepted = tuple(answer) if isinstance(answer, list) else (answer,)
                key[row["id"]] = Gold(accepted, row.get("scoring", "equal"))
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path / QUESTIONS} is damaged: {error!r}") from None
    return QuestionSet(questions, key, strata)


def with_lost_questions(data: QuestionSet, stored: QuestionSet) -> QuestionSet:
    """For a resumed run: a question whose picture has since broken or gone keeps its place, and is noted as lost."""
    loaded = {question.id: question for question in data.questions}
    lost = dict(data.unreadable) | {
        q.id: f"the image {image.name} is missing"
        for q in stored.questions
        for image in q.images
        if q.id not in loaded and not Path(image.name).exists()
    }
    if not lost or not all(q.id in loaded or q.id in lost for q in stored.questions):
        return data
    if len(lost) == len(stored.questions):
        raise UserError(f"None of the run's images can be read: {next(iter(lost.values()))}.")
    questions = [q if q.id in lost else loaded[q.id] for q in stored.questions]
    key = {q.id: gold for q in questions if (gold := (stored if q.id in lost else data).key.get(q.id))}
    return replace(data, questions=questions, key=key, unreadable=lost)


@dataclass(frozen=True)
class Records:
    path: Path
    state: State
    data: QuestionSet
    phases: Mapping[str, Pools]  # by phase, then by question. Lost questions are left out of these and the next
    predictions: Mapping[str, Row]
    answers: Mapping[str, Row]  # what a person has said of some questions since

    @property
    def command(self) -> str:
        return self.state.identity.command

    @property
    def settings(self) -> dict[str, Any]:
        return self.state.identity.settings

    @property
    def progress(self) -> Progress:
        return self.state.notes

    @property
    def held_out(self) -> list[str]:
        trained_on = set(self.progress.adapt or ())
        wanted = set(self.phases["after"] if self.progress.held_out is None else self.progress.held_out) - trained_on
        return [name for name in self.phases["after"] if name in wanted]

    def thumbnails(self) -> dict[str, list[str]]:
        return {row["id"]: row["images"] for row in read_lines(self.path / THUMBNAILS)}


def read_records(path: Path) -> Records:
    state = read_state(path)
    if not state.notes.sampled:
        raise UserError(f"The run in {path} is not finished. Finish it with --output {path} --resume.")
    data, lost = replace(read_questions(path), benchmark=state.notes.benchmark), state.notes.lost
    if fingerprints(data)["data's questions"] != state.identity.inputs["data's questions"]:
        raise UserError(f"{path / QUESTIONS} is missing or damaged: it does not hold the run's questions.")
    phases: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for row in read_lines(path / ROLLOUTS):
        try:
            if (entry := Entry(**row)).question_id not in lost:
                phases[entry.phase][entry.question_id].append(entry)
        except TypeError as error:
            raise UserError(f"{path / ROLLOUTS} is damaged: {error}") from None
    stored = {row["question_id"]: row for row in read_lines(path / PREDICTIONS) if row["question_id"] not in lost}
    pools = phases["after" if state.identity.command == "train" else "eval"]
    predictions = {}
    for name in (question.id for question in data.questions if question.id in stored or question.id in pools):
        row = stored.get(name) or {"answer": pools[name][0].answer}
        predictions[name] = row if "shares" in row else row | decision(row["answer"], support(pools.get(name, [])))
    return Records(path, state, data, phases, predictions, {row["id"]: row for row in read_lines(path / ANSWERS)})
