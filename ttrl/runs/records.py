"""What a run folder holds, written and read back without a model."""

import base64
import contextlib
import hashlib
import io
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from ttrl.data.formats.cells import some_of
from ttrl.data.images import Picture, UnreadableImage
from ttrl.data.scoring import with_metric
from ttrl.data.types import Gold, Question, QuestionSet
from ttrl.errors import UserError
from ttrl.journal import PREDICTIONS, ROLLOUTS, Progress, Row
from ttrl.predictions import decision
from ttrl.processes import spread
from ttrl.rewards.vote import support
from ttrl.rollouts.types import Rollout
from ttrl.runs.files import ANSWERS, QUESTIONS, THUMBNAILS, read_lines
from ttrl.runs.state import State, read_state
from ttrl.seeds import derive_seed

PoolsById = Mapping[str, list[Rollout]]
_DECODED = 100  # of the images that changed, to see whether they broke
MAX_THUMBNAILS = 5000
_LARGE, _LIKELY_CHECKED = 320, 150


def question_row(data: QuestionSet, question: Question) -> Row:
    """In the columns of a question file, so that it can be read back as one."""
    row: Row = {"id": question.id, "images": [image.name for image in question.images]}
    row |= {"question": question.text, "choices": list(question.choices), "kind": question.kind}
    row |= {"otherwise": question.otherwise} if question.otherwise else {}
    row |= {"class_labels": list(question.labels)} if question.labels else {}
    if gold := data.key.get(question.id):
        row["answer"] = gold.accepted[0] if len(gold.accepted) == 1 else list(gold.accepted)
        row |= {"scoring": gold.rule} if gold.rule != "equal" else {}
    return row


def stored_question_rows(data: QuestionSet) -> Iterator[Row]:
    for question in data.questions:
        images = question.images
        known = {"sketches": [image.sketch for image in images], "digests": [image.known_digest for image in images]}
        yield question_row(data, question) | {"strata": data.strata.get(question.id, {})} | known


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
            digests = row.get("digests") or [""] * len(row["images"])
            images = tuple(Picture(name, digest=digest) for name, digest in zip(row["images"], digests, strict=True))
            for image, sketch in zip(images, row["sketches"], strict=True):
                image.sketch = sketch
            choices, labels = tuple(row["choices"]), tuple(row.get("class_labels", ()))
            questions.append(
                Question(row["id"], row["question"], images, choices, row["kind"], labels, row.get("otherwise", ""))
            )
            strata[row["id"]] = row["strata"]
            if answer := row.get("answer"):
                accepted = tuple(answer) if isinstance(answer, list) else (answer,)
                key[row["id"]] = Gold(accepted, row.get("scoring", "equal"))
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path / QUESTIONS} is damaged: {error!r}") from None
    return QuestionSet(questions, key, strata)


def as_resumed(data: QuestionSet, path: Path, lost: Collection[str]) -> QuestionSet:
    """The run's own questions, or a refusal. One whose picture has broken or gone keeps its place, as unreadable.

    The picture of a question in `lost` was never seen, so it may have been replaced.
    """
    stored, loaded = read_questions(path), {question.id: question for question in data.questions}
    if not stored.questions:
        return data
    absent = [question for question in stored.questions if question.id not in loaded]
    gone = {q.id: f"the image {i.name} is missing" for q in absent for i in q.images if not Path(i.name).exists()}
    unreadable, names = dict(data.unreadable) | gone, {question.id for question in stored.questions}
    pairs = [(old, loaded[old.id]) for old in stored.questions if old.id in loaded]
    seen = [(old, new) for old, new in pairs if old.id not in unreadable and old.id not in lost]
    changed = [new for old, new in seen if not _same_images(old.images, new.images)]
    for question in changed[:_DECODED]:  # damage is no change
        try:
            for image in question.images:
                image.load(1)
        except UnreadableImage as error:
            unreadable[question.id] = str(error)
    differences = {
        "questions": [name for name in loaded if name not in names]
        + [question.id for question in absent if question.id not in gone]
        + [old.id for old, new in pairs if (old.text, old.choices) != (new.text, new.choices)],
        "images": [question.id for question in changed if question.id not in unreadable],
        "answers": [old.id for old, _ in pairs if stored.key.get(old.id) != data.key.get(old.id)],
    }
    if changes := [f"the data's {part} changed ({some_of(ids, 3)})" for part, ids in differences.items() if ids]:
        raise UserError(f"Cannot go on with {path}: {'; '.join(changes)}.")
    questions = [q if q.id in unreadable else loaded[q.id] for q in stored.questions]
    return replace(data, questions=questions, key=stored.key, strata=stored.strata, unreadable=unreadable)


def _same_images(stored: Sequence[Picture], loaded: Sequence[Picture]) -> bool:
    """Formats 1 and 2 kept only a sketch of each, and none is kept of one that was broken from the start."""
    return len(stored) == len(loaded) and all(
        old.sketch in ("", new.sketch) and old.known_digest in ("", new.known_digest)
        for old, new in zip(stored, loaded, strict=True)
    )


@dataclass(frozen=True)
class Records:
    path: Path
    state: State
    stored: QuestionSet  # as the run read them
    phases: Mapping[str, PoolsById]  # by phase, then by question. Lost questions are left out of these and the next
    predictions: Mapping[str, Row]
    answers: Mapping[str, Row]  # what a person has said of some questions since

    @cached_property
    def data(self) -> QuestionSet:
        """The user's answers are the key if they cover every question. None counts that an adapter was trained on."""
        given = {name: Gold((row["answer"],)) for name, row in self.answers.items() if row["answer"]}
        key = given if self.is_answered else self.stored.key
        key = {name: gold for name, gold in key.items() if name not in self.learnt}
        return with_metric(replace(self.stored, key=key), self.settings.get("metric"))

    @cached_property
    def contents(self) -> dict[str, Hashable]:
        """What each question is known by in another run. Two files may both number their rows from 1."""
        return {q.id: (q.id, q.text, q.choices, tuple(image.sketch for image in q.images)) for q in self.data.questions}

    @cached_property
    def learnt(self) -> set[str]:
        return set(self.progress.learnt)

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

    @property
    def is_answered(self) -> bool:
        """The user's answers cover every question."""
        return bool(self.answers) and all(self.answers.get(name, {}).get("answer") for name in self.predictions)

    def thumbnails(self) -> dict[str, list[str]]:
        return {row["id"]: row["images"] for row in read_lines(self.path / THUMBNAILS)}


def read_records(path: Path) -> Records:
    state = read_state(path)
    if not state.notes.sampled:
        raise UserError(f"The run in {path} is not finished. Finish it with --output {path} --resume.")
    data, lost = replace(read_questions(path), benchmark=state.notes.benchmark), state.notes.lost
    if fingerprints(data)["data's questions"] != state.identity.inputs["data's questions"]:
        raise UserError(f"{path / QUESTIONS} is missing or damaged: it does not hold the run's questions.")
    phases: dict[str, dict[str, list[Rollout]]] = defaultdict(lambda: defaultdict(list))
    try:
        entries = (Rollout(**row) for row in read_lines(path / ROLLOUTS))
        for (phase, name), pool in groupby(entries, lambda entry: (entry.phase, entry.question_id)):
            if name not in lost:  # format 2 wrote blank rows for a lost question, which a later try replaces
                phases[phase][name] = [*phases[phase][name] * (phase == "train"), *pool]
    except TypeError as error:
        raise UserError(f"{path / ROLLOUTS} is damaged: {error}") from None
    stored = {row["question_id"]: row for row in read_lines(path / PREDICTIONS) if row["question_id"] not in lost}
    pools = phases["after" if state.identity.command == "train" else "eval"]
    predictions = {}
    for name in (question.id for question in data.questions if question.id in stored or question.id in pools):
        row = (
            stored[name]
            if "answer" in stored.get(name, ())
            else stored.get(name, {}) | {"answer": pools[name][0].answer}
        )
        predictions[name] = row if "shares" in row else row | decision(row["answer"], support(pools.get(name, [])))
    answers = {row["id"]: row for row in read_lines(path / ANSWERS)}
    if answers and fingerprints(data)["data's answers"] != state.identity.inputs["data's answers"]:
        data = replace(data, key={})  # format 2 copied a whole set of answers into the questions
    return Records(path, state, data, phases, predictions, answers)


def drawn_order(names: Iterable[str]) -> list[str]:
    """A random order that no answer, seed or setting has a part in. A person checks the photos in it."""
    return sorted(names, key=lambda name: derive_seed("check", name))


def thumbnail_rows(questions: Sequence[Question]) -> list[Row]:
    side = _LARGE if len(questions) <= 500 else 192 if len(questions) <= 1500 else 128
    by_id = {question.id: question for question in questions}
    drawn = list(enumerate(drawn_order(by_id)[:MAX_THUMBNAILS]))
    jobs = [(by_id[name], _LARGE if at < _LIKELY_CHECKED else side) for at, name in drawn]
    with ThreadPoolExecutor() as threads:
        return spread(lambda share: list(threads.map(lambda job: _thumbnail_row(*job), share)), jobs)


def _thumbnail_row(question: Question, side: int) -> Row:
    images = []
    with contextlib.suppress(UnreadableImage):
        images = [_thumbnail(image, side) for image in question.images]
    return {"id": question.id, "images": images}


def _thumbnail(picture: Picture, side: int) -> str:
    buffer = io.BytesIO()
    picture.load(side * side).save(buffer, "JPEG", quality=65)
    return base64.b64encode(buffer.getvalue()).decode()
