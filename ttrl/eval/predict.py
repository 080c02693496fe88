"""Questions and a method in; predictions out."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ttrl.data.types import Question
from ttrl.errors import UserError
from ttrl.eval.methods import Context, Method
from ttrl.eval.selectors import Selector
from ttrl.journal import EVIDENCE, PREDICTIONS, ROLLOUTS, Batches, Row, Rows, Work
from ttrl.predictions import Prediction, decision, prediction_of, with_answer
from ttrl.processes import from_main
from ttrl.rewards.combine import POOL
from ttrl.rewards.panel import EVALUATION, Panel, Voter, as_said, evidence_row, hold_vote
from ttrl.rewards.vote import Vote, support
from ttrl.rollouts.checked import UNITS, Ledger
from ttrl.rollouts.policy import Repair, repair
from ttrl.rollouts.types import Rollout


@dataclass(frozen=True)
class Selection:
    selector: Selector
    ledger: Ledger
    k: int | None = None

    def rows(self, questions: Sequence[Question], pools: Sequence[Sequence[Rollout]]) -> Rows:
        sampling = [self.ledger.settle(question.id) for question in questions]  # apart, as a rescore inherits only this
        answers, judged = self.selector(questions, [pool[: self.k] for pool in pools])
        rows: Rows = {ROLLOUTS: [], PREDICTIONS: []}
        for question, answer, head, pool, spent in zip(questions, answers, judged, pools, sampling, strict=True):
            rows[ROLLOUTS] += [rollout.to_row() for rollout in (*head, *pool[len(head) :])]
            total = {unit: spent[unit] + judging for unit, judging in self.ledger.settle(question.id).items()}
            chosen = decision(answer, support(head))
            rows[PREDICTIONS].append({"question_id": question.id, **chosen, "sampling": spent, **total})
        return rows


def predict(
    questions: Sequence[Question],
    method: Method,
    context: Context,
    selection: Selection,
    repairing: Repair,
    panel: Panel | None,
    batches: Batches,
    answers: Mapping[str, str],
) -> list[Prediction]:
    """With a `panel` its vote decides each question that it covers, once all of them have been seen."""
    policy = context.sampler

    def work(share: Sequence[Question]) -> Rows:
        @functools.cache
        def pools() -> list[list[Rollout]]:
            made = list(method(context, share))
            if len(made) != len(share) or not all(isinstance(pool, list | tuple) for pool in made):
                raise UserError(f"The method must give a list of rollouts for each of {len(share)} questions.")
            return repair(policy, share, made, repairing)

        if not panel:
            return selection.rows(share, pools())
        evidence = panel.poll(EVALUATION, share, lambda: [pool[: selection.k] for pool in pools()])
        rows = selection.rows(share, pools())
        pairs = zip(evidence, rows.pop(PREDICTIONS), strict=True)
        return rows | {EVIDENCE: [row | {"prediction": own} for row, own in pairs]}

    return _decided(questions, work, batches, answers)


def predict_by_contrast(
    questions: Sequence[Question], voter: Voter, batches: Batches, answers: Mapping[str, str]
) -> list[Prediction]:
    """A contrastive model's scores stand where a pool's would."""

    def work(share: Sequence[Question]) -> Rows:
        rows: Rows = {ROLLOUTS: [], EVIDENCE: []}
        for question, scores in zip(share, voter(share, [q.choices for q in share]), strict=True):
            said = as_said(POOL, question, scores)
            at, cost = int(said[POOL].argmax()) if said else 0, dict.fromkeys(UNITS, 0)
            rows[ROLLOUTS].append(Rollout(question.id, question.choices[at], question.letters[at]).to_row())
            own = {"question_id": question.id, "sampling": cost, **cost}
            rows[EVIDENCE].append(evidence_row(question, EVALUATION, said) | {"prediction": own})
        return rows

    return _decided(questions, work, batches, answers)


def _decided(
    questions: Sequence[Question], work: Work, batches: Batches, answers: Mapping[str, str]
) -> list[Prediction]:
    journal = batches.journal
    with journal.timing("rollouts"):
        (votes,) = hold_vote(questions, work, batches, "scored", answers, [EVALUATION])
        if own := {row["question_id"]: row["prediction"] for row in journal.read(EVIDENCE) if "prediction" in row}:
            journal.rewrite(PREDICTIONS, (row | _decided_by(votes.get(name)) for name, row in own.items()))
    rows = from_main(lambda: {row["question_id"]: row for row in journal.read(PREDICTIONS)})
    made = (prediction_of(q, rows.get(q.id), journal.progress.lost.get(q.id, "")) for q in questions)
    return [with_answer(one, q, rows.get(q.id, {}), answers.get(q.id)) for q, one in zip(questions, made, strict=True)]


def _decided_by(vote: Vote | None) -> Row:
    if not vote or vote.without_neighbours is None:
        return {}
    stages = {"alone": vote.best(vote.voters[POOL]), "without_neighbours": vote.best(vote.without_neighbours)}
    return vote.decision() | vote.parts() | stages
