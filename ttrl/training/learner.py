"""Questions and a recipe in; an adapter and an outcome out."""

import copy
import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ttrl.batches import Batches
from ttrl.data.types import Question
from ttrl.errors import NotFinite
from ttrl.journal import ROLLOUTS, Outcome, Shares
from ttrl.models.adapter_folder import read_adapter_config
from ttrl.models.load import LoadedModel
from ttrl.processes import world
from ttrl.rewards.evidence import Consultation
from ttrl.rewards.favourite import Favourites
from ttrl.rewards.functions import traits_of
from ttrl.rollouts.policy import Policy
from ttrl.rollouts.pools import Pool
from ttrl.rollouts.types import Entry
from ttrl.training import guard
from ttrl.training.exact import ExactTrainer
from ttrl.training.groups import GroupSampler, schedule
from ttrl.training.preflight import preflight
from ttrl.training.recipe import Recipe, build_arguments, visit_count
from ttrl.training.sampled import SampledTrainer
from ttrl.training.supervisor import Supervisor
from ttrl.training.survey import Survey
from ttrl.training.trainer import LabelFreeTrainer

CHECKPOINTS = "checkpoints"
_CURVE = ("step", "reward", "agreement", "unreadable", "kl")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Policies:
    current: Policy
    initial: Policy  # the model as the run found it
    publish: Callable[[], None] = lambda: None  # call when the adapter has changed


def learn(
    model: LoadedModel,
    policies: Policies,
    questions: Sequence[Question],
    pool: Pool,
    recipe: Recipe,
    batches: Batches,
) -> Outcome:
    """Trains the adapter that `model` has. It goes on from whatever the journal of `batches` holds."""
    journal, traits, wording = batches.journal, traits_of(recipe.reward), policies.current.wording
    arguments = build_arguments(recipe, journal.path / CHECKPOINTS)
    visits = schedule(questions, visit_count(arguments, len(questions), recipe.epochs), recipe.seed)
    in_one_order = [q for q in questions if not (wording.by_name(q) or (pool.rotate and q.can_rotate))]
    favourites = Favourites(in_one_order, copy.deepcopy(journal.progress.favourites)) if recipe.balance else None
    consultation = Consultation(recipe.consult, wording, questions)
    survey = Survey(questions, pool, consultation, favourites, batches)
    if recipe.is_wide:
        with journal.timing("vote"):
            survey.first(policies.initial)

    def progress() -> dict[str, Any]:
        changes = {
            "favourites": copy.deepcopy(favourites.state) if favourites else None,
            "lost": batches.lost_anywhere(),
        }
        return changes | ({"votes": dict(survey.votes), "vote_epoch": survey.epoch} if recipe.is_wide else {})

    frozen = policies.initial if traits.frozen else None
    groups = GroupSampler(policies.current, pool, recipe.size, recipe.reward, frozen, favourites, survey.votes)
    if recipe.preflight and not journal.progress.preflight:
        with journal.timing("preflight"):
            found = preflight(groups, visits, recipe.exact, wording.names or "names" in recipe.consult)
        journal.commit(preflight=asdict(found), **progress())

    def record(entries: Sequence[Entry]) -> None:
        journal.append(ROLLOUTS, (entry.to_row() for entry in entries))

    common = model, arguments, visits, record, recipe.checkpointing
    trainer: LabelFreeTrainer = (
        ExactTrainer(policies.current, survey, recipe.reward, *common)
        if recipe.exact
        else SampledTrainer(groups, *common)
    )
    if recipe.is_wide and recipe.revote and traits.votes and not traits.frozen:
        trainer.on_visit = lambda epoch: survey.again(policies.current, epoch)
    commonest = _commonest_share(questions, survey.votes)

    def probe(step: int) -> guard.Vitals | None:
        if not recipe.guard:  # one token still shows whether the logits are finite
            brief = replace(policies.current, wording=replace(wording, max_new_tokens=1))
            guard.probe(brief, questions[: min(step, 1)])
            return None
        vitals = guard.probe(policies.current if step else policies.initial, questions)
        # Where the first vote finds one class commonest, learning that is no collapse.
        return vitals if step else replace(vitals, top_answer=max(vitals.top_answer, commonest))

    supervisor = Supervisor(trainer, journal, recipe.check_every, probe, policies.publish, progress)
    with journal.timing("train"):
        failed = _train(trainer, supervisor, journal.progress.checkpoint)
    model.module.eval()
    history = [entry for entry in trainer.state.log_history if "agreement" in entry]
    return Outcome(
        len(questions),
        world().num_processes,
        trainer.state.global_step,
        supervisor.updates,
        supervisor.kept_step,
        supervisor.stop_reason,
        supervisor.checks,
        [{name: _finite(entry.get(name)) for name in _CURVE} for entry in history],
        failed,
    )


def _train(trainer: LabelFreeTrainer, supervisor: Supervisor, checkpoint: str | None) -> bool:
    """Whether it failed."""
    trainer.add_callback(supervisor)
    for config in Path(trainer.args.output_dir, checkpoint).rglob("adapter_config.json") if checkpoint else ():
        read_adapter_config(config.parent)  # the trainer loads each that it finds
    try:
        trainer.train(resume_from_checkpoint=f"{trainer.args.output_dir}/{checkpoint}" if checkpoint else None)
    except NotFinite as error:
        supervisor.stop_reason = str(error)[0].lower() + str(error)[1:].rstrip(".")
        supervisor.fall_back()
        return True
    finally:
        supervisor.close()
        if supervisor.stop_reason:
            logger.warning("Training stopped: %s.", supervisor.stop_reason)
    return False


def _commonest_share(questions: Sequence[Question], votes: dict[str, Shares]) -> float:
    probed = [question for question in questions[: guard.PROBE_QUESTIONS] if votes.get(question.id)]
    winners = Counter(q.choices[q.letters.index(max(votes[q.id], key=votes[q.id].__getitem__))] for q in probed)
    return max(winners.values(), default=0) / max(1, len(probed))


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
