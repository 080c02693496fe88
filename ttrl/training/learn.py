"""Questions and a recipe in; an adapter and an outcome out."""

import copy
import functools
import logging
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from ttrl.data.types import OTHERWISE, Question
from ttrl.journal import EVIDENCE, PREDICTIONS, ROLLOUTS, Batches, Journal, Outcome, Row, Rows
from ttrl.models.load import LoadedModel
from ttrl.predictions import decision
from ttrl.processes import own_share, world
from ttrl.rewards.combine import NAMES
from ttrl.rewards.favourite import Favourites
from ttrl.rewards.panel import AFTER, SURVEY, TEACHER, Panel, hold_vote
from ttrl.rewards.vote import Vote
from ttrl.rollouts.types import GREEDY, LABELLING_SIZE, Variant
from ttrl.training.callback import GuardCallback
from ttrl.training.guard import PROBE_QUESTIONS, Vitals, known_as, probe, with_the_vote
from ttrl.training.loop import Loop, schedule
from ttrl.training.preflight import preflight
from ttrl.training.recipe import batch_size, build_arguments, visit_count
from ttrl.training.trainers import ExactTrainer, SampledTrainer

CHECKPOINTS = "checkpoints"
_CURVE = ("step", "reward", "agreement", "unreadable", "kl")
logger = logging.getLogger(__name__)


def learn(
    model: LoadedModel, loop: Loop, questions: Sequence[Question], batches: Batches, publish: Callable[[], None]
) -> Outcome:
    """Trains the adapter that `model` has, from wherever the journal stands. `publish` is called as it changes."""
    recipe, journal, wording = loop.recipe, batches.journal, loop.policy.wording
    arguments = build_arguments(recipe, journal.path / CHECKPOINTS)
    visits = schedule(questions, visit_count(arguments, recipe, len(questions)), recipe.seed)
    if recipe.balance:
        in_one_order = [q for q in questions if not (wording.by_name(q) or (loop.pool.rotate and q.can_rotate))]
        loop.favourites = Favourites(in_one_order, copy.deepcopy(journal.progress.favourites))

    def progress() -> dict[str, Any]:
        favourites = copy.deepcopy(loop.favourites.state) if loop.favourites else None
        votes = {name: vote.shares for name, vote in loop.votes.items()} if recipe.panel else None
        return {
            "favourites": favourites,
            "votes": votes,
            "vote_epoch": loop.vote_epoch,
            "lost": batches.lost_anywhere(),
        }

    panel = recipe.panel and Panel(recipe.panel.voters, wording, questions)
    if panel:
        with journal.timing("vote"):
            if journal.progress.votes is None:
                loop.hold_vote(questions, panel.on(loop.initial, journal), 0, batches)
                journal.commit(**progress())
            loop.recall(journal)
    if recipe.preflight and not journal.progress.preflight:
        with journal.timing("preflight"):
            found = preflight(loop, visits, wording.names or bool(panel and NAMES in panel.voters))
        journal.commit(preflight=asdict(found), **progress())

    def on_visit(epoch: int) -> None:
        if panel and recipe.revote and epoch > loop.vote_epoch:
            scratch = Journal(journal.path)
            scratch.append(EVIDENCE, (row for row in journal.read(EVIDENCE) if row["phase"].startswith(TEACHER)))
            loop.hold_vote(questions, panel.on(loop.policy, journal), epoch, replace(batches, journal=scratch))
            loop.votes = {name: Vote.of(vote.shares) for name, vote in loop.votes.items()}

    record = partial(journal.append, ROLLOUTS)
    trainer = (ExactTrainer if recipe.exact else SampledTrainer)(model, arguments, loop, visits, record, on_visit)
    guard = GuardCallback(
        trainer,
        journal,
        recipe.check_every,
        partial(_probe, loop, questions),
        publish,
        progress,
        is_patient=recipe.exact and not recipe.revote,
    )
    with journal.timing("train"):
        size = batch_size(arguments, recipe)
        batches.expect([v.question for at in range(0, len(visits), size) for v in own_share(visits[at : at + size])])
        failed = guard.train()
    model.module.eval()
    history = [entry for entry in trainer.state.log_history if "agreement" in entry]
    curve = [{name: _finite(entry.get(name)) for name in _CURVE} for entry in history]
    counts = len(questions), world().num_processes, trainer.state.global_step, guard.updates, guard.kept_step
    return Outcome(*counts, guard.stop_reason, guard.checks, curve, failed)


def _probe(loop: Loop, questions: Sequence[Question], step: int) -> Vitals | None:
    if not loop.recipe.guard:  # one token still shows whether the logits are finite
        probe(replace(loop.policy, wording=replace(loop.policy.wording, max_new_tokens=1)), questions[: min(step, 1)])
        return None
    vitals = probe(loop.policy if step else loop.initial, questions)
    votes = [(q, loop.votes[q.id].winner) for q in questions[:PROBE_QUESTIONS] if q.id in loop.votes and not step]
    winners = [known_as(question, winner) for question, winner in votes if winner and winner != OTHERWISE]
    return with_the_vote(vitals, winners) if winners else vitals


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def before_and_after(
    loop: Loop, questions: Sequence[Question], voting: Collection[str], votes_after: bool, batches: Batches
) -> None:
    """Each question's answer from the untrained model and from the adapter. The former also votes on `voting`."""
    panel, greedy, journal = loop.recipe.panel, [Variant(sampling=GREEDY)], batches.journal
    old, new = panel and panel.on(loop.initial, journal), panel and panel.on(loop.policy)
    labelling = replace(loop.pool, size=max(LABELLING_SIZE, loop.pool.size), rotate=True)  # as `predict` has it
    # An adapter that was undone is the model alone. Asked in another batch, bf16 would flip some of its close calls.
    undone = (outcome := journal.progress.training) and outcome.stopped and not outcome.kept_step

    def work(share: Sequence[Question]) -> Rows:
        """Both sides in one pass, so that each image is encoded once however small the cache."""
        untrained = [loop.pool.variants(q) if q.id in voting else [] for q in share]
        trained = [
            labelling.variants(q) if votes_after and panel and loop.policy.wording.ranks(q) else [] for q in share
        ]
        before = functools.cache(lambda: loop.initial.sample(share, [greedy + more for more in untrained]))
        after = functools.cache(lambda: loop.policy.sample(share, [greedy + more for more in trained]))
        rows: Rows = {ROLLOUTS: []}
        if old and new:
            voted = [at for at, question in enumerate(share) if question.id in voting]
            rows[EVIDENCE] = old.poll("vote", [share[at] for at in voted], lambda: [before()[at] for at in voted])
        if new and votes_after:
            rows[EVIDENCE] += new.poll(AFTER, share, lambda: [pool[1:] or pool for pool in after()])
        for (first, *votes), (last, *_) in zip(before(), after(), strict=True):
            phases = [
                ("before", first),
                *(("vote", rollout) for rollout in votes),
                ("after", first if undone else last),
            ]
            rows[ROLLOUTS] += [replace(rollout, phase=phase).to_row() for phase, rollout in phases]
        return rows

    def row(name: str) -> Row:
        before = decision(None, untrained[name].shares)["shares"] if name in untrained else None
        parts = vote.parts() if (vote := taught.get(name) or untrained.get(name)) else {}
        return (
            {"question_id": name, "untrained": before} | (trained[name].decision() if name in trained else {}) | parts
        )

    with journal.timing("rollouts"):
        phases = [SURVEY], [SURVEY, "vote"] * bool(voting), [AFTER]
        taught, untrained, trained = hold_vote(questions, work, batches, "scored", loop.recipe.answers, *phases)
    if panel:
        journal.rewrite(PREDICTIONS, map(row, taught | untrained | trained))
