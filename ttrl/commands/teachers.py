"""`--teacher`: what each name stands for, and asking it once, before the model itself is loaded."""

import contextlib
import gc
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ttrl.answers.choices import LETTERS
from ttrl.answers.open_ended import normalise_text
from ttrl.commands.engines import Engines
from ttrl.config import RunConfig
from ttrl.data.formats.cells import among, as_text, role_of
from ttrl.data.formats.tables import TABLE_SUFFIXES, read_file
from ttrl.data.types import Question
from ttrl.errors import UserError
from ttrl.journal import EVIDENCE, Batches, Row, Rows
from ttrl.models import digests
from ttrl.models.adapters import short_name
from ttrl.models.families import is_contrastive
from ttrl.models.load import load_config, load_contrastive, load_prompter
from ttrl.plugins import find_part
from ttrl.predictions import option_named
from ttrl.processes import from_main, world
from ttrl.report.answer_file import Finder
from ttrl.report.sheet import from_cell
from ttrl.rewards.combine import NEIGHBOURS, WORDINGS, own_scores
from ttrl.rewards.contrastive import Contrastive
from ttrl.rewards.panel import TEACHER, Candidates, Panel, Scores, Voter, as_said, evidence_row, one_for_each
from ttrl.rewards.proposals import PROPOSED, Proposals
from ttrl.rewards.served import ServedVoter
from ttrl.rewards.voters import VOTERS
from ttrl.rollouts.checked import CheckedEngine, Ledger
from ttrl.rollouts.policy import Policy
from ttrl.rollouts.types import GREEDY, LABELLING_SIZE, Pool, Variant
from ttrl.rollouts.vllm import client_for
from ttrl.rollouts.wording import Wording, is_class_list
from ttrl.seeds import derive_seed

_PREDICTED = ("prediction", "predicted", "predicted_label", "predicted_class", "pred")
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Teacher:
    description: str  # fit to publish, so without the user's file names
    digest: str
    open: Callable[[contextlib.ExitStack, Ledger], Voter]
    proposes: bool = True  # an answer to an open question
    scores: bool = True  # the candidates. Else it votes for the one that it proposed


def find_teachers(config: RunConfig, questions: Sequence[Question]) -> dict[str, Teacher]:
    """By their names in the run's records."""
    names = list(config.teacher or ())
    if config.teacher_url and not names:
        raise UserError("--teacher_url needs --teacher, the name of the model on that server.")
    if len(set(names)) < len(names):
        raise UserError("A teacher is named twice.")
    teachers = [_teacher(name, config, questions) for name in names[: len(names) - bool(config.teacher_url)]]
    if url := config.teacher_url:
        client_for(url, None).close()

        def served(stack: contextlib.ExitStack, ledger: Ledger) -> Voter:
            return stack.enter_context(contextlib.closing(ServedVoter(url, names[-1], ledger.lost)))

        teachers.append(Teacher(f"{_public(names[-1])} on a server", "", served, scores=False))
    return {f"{TEACHER} {number}": teacher for number, teacher in enumerate(teachers, start=1)}


def _public(name: str) -> str:
    return short_name(name) if Path(name).is_absolute() else name


def _teacher(name: str, config: RunConfig, questions: Sequence[Question]) -> Teacher:
    if Path(name).suffix.lower() in TABLE_SUFFIXES:
        labels = _read_labels(Path(name), questions)
        digest = str(derive_seed(sorted(labels.items())))
        return Teacher("a sheet of labels", digest, lambda *_: lambda asked, _: [labels.get(q.id) for q in asked])
    if ":" in name and not Path(name).exists():
        function = find_part(name, "--teacher")
        return Teacher("a function of the user's", "", lambda *_: function)
    model = load_config(name)
    digest = digests.of_checkpoint(name, model)
    if is_contrastive(model):
        if not any(question.images for question in questions):
            raise UserError(f"The teacher {name} matches names to images, and these questions have none.")
        weights = partial(load_contrastive, name, world().device, config.dtype)
        return Teacher(_public(name), digest, lambda _, ledger: Contrastive(*weights(), ledger.lost), proposes=False)

    prompter = load_prompter(name, max_pixels=config.max_pixels)
    wording = Wording(
        names=is_class_list(questions) or any(len(q.choices) > len(LETTERS) for q in questions), closed=True
    )
    prompter.check(
        (question.id, wording.chat(question))
        for question in questions
        if not question.images or question.images[0].sketch
    )
    voters = Panel(
        {part: voter for part, voter in VOTERS.items() if part not in (NEIGHBOURS, WORDINGS)}, wording, questions
    )

    def open_model(stack: contextlib.ExitStack, ledger: Ledger) -> Voter:
        settings = replace(config, model=name, engine="transformers", quantize=None)
        engine = Engines(stack, settings, prompter, Path()).for_inference(None)
        return partial(_as_a_voter, voters.on(Policy(CheckedEngine(engine, ledger), wording)))

    return Teacher(_public(name), digest, open_model)


def _as_a_voter(panel: Panel, questions: Sequence[Question], candidates: Candidates) -> Scores:
    """Another VLM says what its own voters do, on each photo alone."""
    panel.policy.engine.expect(questions)
    pool, greedy = Pool(LABELLING_SIZE, rotate=True), [Variant(sampling=GREEDY)]
    variants = [greedy if question.is_open else pool.variants(question) for question in questions]
    said = panel.hear(questions, lambda: panel.policy.sample(questions, variants))
    return [
        own_scores(said[q.id], with_baseline=False)[0] if q.choices else panel.pools[q.id][0].answer for q in questions
    ]


def _read_labels(path: Path, questions: Sequence[Question]) -> dict[str, str]:
    """Rows of other photos are passed over, and a label that is no option costs its vote."""
    finder, labels, unusable = Finder(questions), dict[str, str](), []
    for row in read_file(path, ("id", "answer", *_PREDICTED)).rows:
        cells = {name: from_cell(as_text(value)) for name, value in row.cells.items()}
        columns = among(cells, _PREDICTED) or among(cells, ["answer"]) or [n for n in cells if role_of(n) == "answer"]
        if not columns:
            raise UserError(f"{row.where}: a teacher's sheet needs the columns id (or image) and label.")
        try:
            question = finder.question(cells)
        except UserError:
            continue
        if labels.setdefault(question.id, cells[columns[0]]) != cells[columns[0]]:
            raise UserError(f"{row.where}: {question.id!r} has another label in an earlier row.")
        if question.choices and not option_named(question, labels[question.id]):
            unusable.append(labels[question.id])
    if not labels:
        raise UserError(f"The teacher {path} names none of these questions by `id` or `image`.")
    if 2 * len(unusable) >= len(labels):
        raise UserError(f"Most labels of the teacher {path}, such as {unusable[0]!r}, are no options.")
    return labels


def teach(teachers: Mapping[str, Teacher], questions: Sequence[Question], batches: Batches) -> None:
    """Each votes on the questions that it has not been asked yet, and then gives its memory back.

    An open question is asked twice: for an answer, and when the model has proposed its own, about all of them.
    """
    journal = batches.journal
    if not teachers:
        return
    asked = from_main(lambda: {(row["phase"], row["question_id"], PROPOSED in row) for row in journal.read(EVIDENCE)})
    proposals = Proposals.of(journal)
    questions = [proposals.closed(question) for question in questions if question.id not in batches.lost]
    for name, teacher in teachers.items():
        if left := [
            q for q in questions if (q.choices or teacher.proposes) and (name, q.id, not q.choices) not in asked
        ]:
            with journal.timing("teachers"):
                _ask(name, teacher, left, proposals, batches)
            gc.collect()
            torch.cuda.empty_cache()


def _ask(name: str, teacher: Teacher, questions: Sequence[Question], proposals: Proposals, batches: Batches) -> None:
    logger.info("Asking the teacher: %s.", teacher.description)
    with contextlib.ExitStack() as stack:
        voter = teacher.open(stack, Ledger(batches.lost))

        def row(question: Question, said: Any) -> Row:
            if question.choices:
                return evidence_row(question, name, as_said(name, question, said))
            answer = normalise_text(said) if isinstance(said, str) else None
            return evidence_row(question, name, {}) | {PROPOSED: answer}

        def work(share: Sequence[Question]) -> Rows:
            said = {q.id: proposals.by_teachers[q.id].get(name) for q in share if q.proposed and not teacher.scores}
            if new := [question for question in share if question.id not in said]:
                given = one_for_each(name, new, voter(new, [question.choices for question in new]))
                said |= zip((question.id for question in new), given, strict=True)
            return {EVIDENCE: [row(question, said[question.id]) for question in share]}

        batches.run(None, questions, work)
