"""Questions and a method in; predictions out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ttrl.batches import Batches, Rows
from ttrl.data.types import Question
from ttrl.errors import UserError
from ttrl.eval.methods import Context, Method
from ttrl.eval.selectors import Selector
from ttrl.journal import EVIDENCE, PREDICTIONS, ROLLOUTS, Journal, Row
from ttrl.predictions import Prediction, decision, prediction_of
from ttrl.processes import from_main
from ttrl.rewards.consult import conclude
from ttrl.rewards.evidence import Consultation, Evidence, Witness
from ttrl.rewards.vote import support
from ttrl.rollouts.checked import Ledger
from ttrl.rollouts.repair import Repair, repair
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
            rows[ROLLOUTS] += [rollout.entry().to_row() for rollout in (*head, *pool[len(head) :])]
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
    consultation: Consultation | None,
    batches: Batches,
) -> list[Prediction]:
    """With a `consultation` the wide vote decides each choice question, once all of them have been seen."""
    policy, journal = context.sampler, batches.journal
    witness = Witness(policy, consultation) if consultation else None

    def work(share: Sequence[Question]) -> Rows:
        pools = list(method(context, share))
        if len(pools) != len(share) or not all(isinstance(pool, list | tuple) for pool in pools):
            raise UserError(f"The method must give a list of rollouts for each of {len(share)} questions.")
        pools = repair(policy, share, pools, repairing)
        if not witness:
            return selection.rows(share, pools)
        found = witness.add_to(share, [pool[: selection.k] for pool in pools])
        rows = selection.rows(share, pools)
        rows[EVIDENCE] = [
            {"question_id": row["question_id"], "prediction": row} | one.to_row()
            for row, one in zip(rows.pop(PREDICTIONS), found, strict=True)
        ]
        return rows

    with journal.timing("rollouts"):
        batches.run("Scoring", "scored", questions, work)
        if witness:
            from_main(lambda: journal.rewrite(PREDICTIONS, _widen(journal, questions)))
    rows = from_main(lambda: {row["question_id"]: row for row in journal.read(PREDICTIONS)})
    return [
        prediction_of(question, rows.get(question.id), journal.progress.lost.get(question.id, ""))
        for question in questions
    ]


def _widen(journal: Journal, questions: Sequence[Question]) -> list[Row]:
    stored = {row["prediction"]["question_id"]: row for row in journal.read(EVIDENCE)}
    rows, found = [row["prediction"] for row in stored.values()], {n: Evidence.from_row(r) for n, r in stored.items()}
    stages = {
        "alone": conclude(questions, {name: Evidence(one.own) for name, one in found.items()}),
        "without_neighbours": conclude(questions, {name: replace(one, look=None) for name, one in found.items()}),
    }
    votes = conclude(questions, found)
    for row in rows:
        if shares := votes.get(name := row["question_id"]):
            row |= decision(next(iter(shares)), shares) | {s: next(iter(of[name])) for s, of in stages.items()}
    return rows
