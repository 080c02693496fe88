"""The wide vote on the training questions. It is given no other question, so it cannot see a held-out photo."""

from collections.abc import Iterable, Sequence
from functools import partial

from ttrl.batches import Batches, Rows
from ttrl.data.types import Question
from ttrl.journal import EVIDENCE, Row, Shares
from ttrl.processes import from_main, spread, world
from ttrl.rewards.consult import conclude
from ttrl.rewards.evidence import Consultation, Evidence, Witness
from ttrl.rewards.favourite import Favourites
from ttrl.rollouts.paths import STANDARD
from ttrl.rollouts.policy import Odds, Policy
from ttrl.rollouts.pools import Pool

SURVEY = "survey"


def evidence_rows(phase: str, questions: Sequence[Question], found: Sequence[Evidence]) -> list[Row]:
    pairs = zip(questions, found, strict=True)
    return [{"question_id": q.id, "phase": phase} | one.to_row() for q, one in pairs if one.own is not None]


def _starts(rows: Iterable[Row]) -> dict[tuple[str, int], Odds]:
    return {(row["question_id"], shift): tuple(odds) for row in rows for shift, odds in row.get("orders", ())}


class Survey:
    def __init__(
        self,
        questions: Sequence[Question],
        pool: Pool,
        consultation: Consultation,
        favourites: Favourites | None,
        batches: Batches,
    ) -> None:
        self._questions = [question for question in questions if question.choices]
        self.pool, self._consultation, self._favourites, self._batches = pool, consultation, favourites, batches
        progress = batches.journal.progress
        self.epoch, self.votes = progress.vote_epoch, dict(progress.votes or {})
        self.start: dict[tuple[str, int], Odds] = {}  # the starting model's, by question and order, for the KL

    def first(self, policy: Policy) -> None:
        """Saved as it goes: it pays for every image."""
        journal = self._batches.journal
        if journal.progress.votes is None:
            work = partial(self._gather, Witness(policy, self._consultation), 0)
            self._batches.run("Voting", "surveyed", self._questions, work)
            self._settle(from_main(lambda: self._conclude(journal.read(EVIDENCE))))
            journal.commit(votes=dict(self.votes), favourites=self._favourites.state if self._favourites else None)
        self.start = from_main(lambda: _starts(journal.read(EVIDENCE)))

    def again(self, policy: Policy, epoch: int) -> None:
        if epoch > self.epoch:
            witness, size = Witness(policy, self._consultation), self._batches.size * world().num_processes
            rows: list[Row] = []
            for start in range(0, len(self._questions), size):
                batch = self._questions[start : start + size]
                rows += spread(lambda share: self._gather(witness, epoch, share)[EVIDENCE], batch)
            self.epoch = epoch
            self._settle(from_main(lambda: self._conclude(rows)))

    def _gather(self, witness: Witness, epoch: int, questions: Sequence[Question]) -> Rows:
        pools, found = witness.poll(questions, [self.pool.variants(question, epoch) for question in questions])
        orders = {
            question.id: list({r.shift: r.odds for r in pool if r.odds and r.path == str(STANDARD)}.items())
            for question, pool in zip(questions, pools, strict=True)
        }
        rows = evidence_rows(SURVEY, questions, found)
        return {EVIDENCE: [row | {"orders": orders[row["question_id"]]} for row in rows]}

    def _conclude(self, rows: Iterable[Row]) -> dict[str, Shares]:
        return conclude(self._questions, {row["question_id"]: Evidence.from_row(row) for row in rows})

    def _settle(self, votes: dict[str, Shares]) -> None:
        if favourites := self._favourites:
            voted = [question for question in self._questions if question.id in votes]
            for question in voted:
                favourites.observe(question, votes[question.id])
            for question in voted:
                shares = votes[question.id]
                weights = zip(shares, favourites.weights(question, shares), strict=True)
                votes[question.id] = {letter: shares[letter] * weight for letter, weight in weights}
        self.votes.clear()  # in place: the trainer holds it
        self.votes.update(votes)
