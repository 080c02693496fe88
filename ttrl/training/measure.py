"""After training: each question's answer from the untrained model, from its vote, and from the adapter."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ttrl.batches import Batches, Rows
from ttrl.data.types import Question
from ttrl.journal import EVIDENCE, PREDICTIONS, ROLLOUTS, Journal, Row
from ttrl.predictions import decision
from ttrl.processes import from_main
from ttrl.rewards.consult import conclude
from ttrl.rewards.evidence import Consultation, Evidence, Witness
from ttrl.rollouts.policy import Policy
from ttrl.rollouts.pools import LABELLING_SIZE, Pool
from ttrl.rollouts.types import GREEDY, Variant
from ttrl.training.survey import SURVEY, evidence_rows


def before_and_after(
    initial: Policy,
    adapted: Policy,
    questions: Sequence[Question],
    voting: Collection[str],
    pool: Pool,
    consultation: Consultation | None,
    batches: Batches,
) -> None:
    """The untrained model also votes on the questions in `voting`: widely, if there is a `consultation`."""
    greedy, labels = [Variant(sampling=GREEDY)], replace(pool, size=max(LABELLING_SIZE, pool.size), rotate=True)
    old, new = (Witness(p, consultation or Consultation((), p.wording, ())) for p in (initial, adapted))

    def work(share: Sequence[Question]) -> Rows:
        # Both sides in one pass, so that each image is encoded once however small the cache.
        voters = [question for question in share if question.id in voting]
        others = [question for question in share if question.id not in voting]
        pools, untrained = old.poll(voters, [greedy + pool.variants(question) for question in voters])
        before = {p[0].question_id: p for p in (*pools, *initial.sample(others, [greedy] * len(others)))}
        labelling = [labels.variants(q) if consultation and adapted.wording.ranks(q) else [] for q in share]
        after, trained = new.poll(share, [greedy + more for more in labelling], voters_from=1)
        rows: list[Row] = []
        for last, *_ in after:
            first, *votes = before[last.question_id]
            phases = [("before", first), *(("vote", rollout) for rollout in votes), ("after", last)]
            rows += [rollout.entry(phase=phase).to_row() for phase, rollout in phases]
        evidence = evidence_rows("vote", voters, untrained) + evidence_rows("after", share, trained)
        return {ROLLOUTS: rows} | ({EVIDENCE: evidence} if consultation else {})

    with batches.journal.timing("rollouts"):
        batches.run("Scoring", "scored", questions, work)
        if consultation:
            from_main(lambda: _record_votes(batches.journal, questions, voting))


def _record_votes(journal: Journal, questions: Sequence[Question], voting: Collection[str]) -> None:
    found: dict[str, dict[str, Evidence]] = {SURVEY: {}, "vote": {}, "after": {}}
    for row in journal.read(EVIDENCE):
        found[row["phase"]][row["question_id"]] = Evidence.from_row(row)
    untrained = conclude(questions, found[SURVEY] | found["vote"]) if voting else {}
    rows = (
        {"question_id": name}
        | decision(next(iter(shares)), shares)
        | {"untrained": decision(None, untrained.get(name, {}))["shares"]}
        for name, shares in conclude(questions, found["after"]).items()
    )
    journal.rewrite(PREDICTIONS, rows)
