"""`ttrl train`."""

import contextlib
import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from tqdm import tqdm

from ttrl.commands.engines import Policies, load_weights, open_policies
from ttrl.commands.finish import finish
from ttrl.commands.resolve import resolve_training
from ttrl.commands.session import Rows, Session, open_session
from ttrl.config import TrainConfig
from ttrl.data.benchmarks import BENCHMARKS
from ttrl.data.scoring import is_correct
from ttrl.data.split import hold_out
from ttrl.data.types import AnswerKey, Question, QuestionSet
from ttrl.errors import UserError
from ttrl.models.adapters import add_adapter, load_adapter, restore_adapter, save_adapter
from ttrl.models.load import LoadedModel
from ttrl.plugins import load_plugin
from ttrl.processes import world
from ttrl.rewards import functions
from ttrl.rewards.favourite import Favourites
from ttrl.rewards.functions import Reward
from ttrl.rollouts.pools import Pool
from ttrl.rollouts.types import GREEDY, Variant
from ttrl.runs.folder import ROLLOUTS, flush_to_disk
from ttrl.training import guard, recipe
from ttrl.training.groups import GroupSampler, Visit, schedule
from ttrl.training.preflight import WORRYING_UNREADABLE, preflight
from ttrl.training.supervisor import Supervisor
from ttrl.training.trainer import LabelFreeTrainer

ADAPTER, CHECKPOINTS = "adapter", "checkpoints"
_ANSWER_REWARDS = ("majority", "frequency", "gated", "frozen", "gold")

Share = Callable[[LoadedModel, Policies], Policies]

logger = logging.getLogger(__name__)


def choose_reward(config: TrainConfig, key: AnswerKey) -> Reward:
    rewards: dict[str, Reward] = {
        "majority": functions.majority,
        "frequency": functions.frequency,
        "gated": partial(functions.gated, min_agreement=config.min_agreement),
        "frozen": functions.majority,
        "certainty": functions.certainty,
        "random": functions.coin_flip,
        "format": functions.readable,
        # The one place where gold answers reach training. The run is marked as a control.
        "gold": lambda question, rollouts: [float(is_correct(r.answer, key[question.id])) for r in rollouts],
    }
    return rewards.get(config.reward) or load_plugin(config.reward, "--reward", rewards)


def _check_data(config: TrainConfig, data: QuestionSet) -> None:
    if data.benchmark and not BENCHMARKS[data.benchmark].may_train:
        logger.warning("The terms of %s forbid its use as a training set. Check that they allow this.", data.benchmark)
    if config.reward == "gold":
        for question in hold_out(data.questions, config.adapt, config.seed)[0]:
            if question.id not in data.key:
                raise UserError(f"--reward gold needs answers, and question {question.id} has none.")


def run_training(config: TrainConfig, share: Share = lambda _, policies: policies) -> dict[str, Any]:
    """`share` is called once the model is loaded, so that a series of runs can attach common caches."""
    config = resolve_training(config)
    choose_reward(config, {})
    with open_session(config, "train", partial(_check_data, config)) as session:
        if not session.run.notes.get("sampled"):
            with contextlib.ExitStack() as stack:
                _train_and_score(stack, session, share)
        if session.run.is_writer:
            shutil.rmtree(session.run.path / CHECKPOINTS, ignore_errors=True)
        return finish(session.run)


def _train_and_score(stack: contextlib.ExitStack, session: Session[TrainConfig], share: Share) -> None:
    config, run = session.config, session.run
    adapt, held_out = hold_out(session.data.questions, config.adapt, config.seed)
    logger.info("Training on %d questions; %d are held out.", len(adapt), len(held_out))
    size, scratch = config.n or 0, run.path / CHECKPOINTS
    arguments = recipe.build_arguments(
        config.grpo, scratch, size, config.temperature, config.seed, config.wandb != "off"
    )
    with run.timing("load"):
        model = load_weights(config, session.prompter)
        if session.adapter:
            load_adapter(model, session.adapter, trainable=True)
        else:
            add_adapter(model, config.lora_rank, config.lora_alpha, config.lora_dropout, config.seed)
        policies = share(model, open_policies(stack, config, model, session.adapter, scratch))
    pool = session.pool(policies.initial, config.votes or size, adapt)

    if "training" in run.notes:
        restore_adapter(model, run.path / ADAPTER)
        policies.publish()
    else:
        visits = schedule(adapt, recipe.visit_count(arguments, len(adapt), config.epochs), config.seed)
        unrotated = [question for question in adapt if not (config.rotate and question.can_rotate)]
        groups = GroupSampler(
            session.sampler(policies.current),
            pool,
            size,
            choose_reward(config, session.data.key),
            session.sampler(policies.initial) if config.reward == "frozen" else None,
            Favourites(unrotated, run.notes.get("favourites")) if config.balance else None,
            config.reward in (*_ANSWER_REWARDS, "random"),
        )
        if config.preflight and "preflight" not in run.notes:
            _preflight(session, groups, visits)
        with run.timing("train"):
            outcome = _train(session, model, policies, arguments, groups, visits, adapt)
        if run.is_writer:
            save_adapter(model, run.path / ADAPTER)
            flush_to_disk(run.path / ADAPTER)
        run.commit(training=outcome, adapt=[question.id for question in adapt])
    voting = {question.id for question in held_out or adapt} if config.base_vote else set()
    session.score_in_batches([*adapt, *held_out], partial(_before_and_after, session, policies, pool, voting))


def _favourites(groups: GroupSampler) -> dict[str, Any]:
    return {"favourites": groups.favourites.state} if groups.favourites else {}


def _preflight(session: Session[TrainConfig], groups: GroupSampler, visits: Sequence[Visit]) -> None:
    with session.run.timing("preflight"):
        found = preflight(groups, visits)
    logger.info(
        "Preflight, on %d pools. The first prompt:\n    %s\n"
        "  unreadable %.0f%%, cut off %.0f%%, agreement %.0f%%, groups with signal %.0f%%; expect about %s of training",
        found.groups,
        found.prompt[:2000].replace("\n", "\n    "),
        *(100 * share for share in (found.unreadable, found.truncated, found.agreement, found.signal)),
        tqdm.format_interval(found.expected_seconds),
    )
    reads_answers = session.config.reward in _ANSWER_REWARDS
    if obstacle := found.obstacle(reads_answers):
        raise UserError(f"Training cannot work: {obstacle} (--preflight false trains anyway.)")
    if reads_answers and found.unreadable > WORRYING_UNREADABLE:
        logger.warning("Many replies are unreadable, such as %r.", found.example)
    session.run.commit(preflight=asdict(found), **_favourites(groups))


def _train(
    session: Session[TrainConfig],
    model: LoadedModel,
    policies: Policies,
    arguments: Any,
    groups: GroupSampler,
    visits: Sequence[Visit],
    adapt: Sequence[Question],
) -> dict[str, Any]:
    config, run = session.config, session.run
    checkpointing = next((config.grpo[name] for name in recipe.CHECKPOINTING_FIELDS if name in config.grpo), None)
    trainer = LabelFreeTrainer(
        model, arguments, groups, visits, lambda new: run.append(ROLLOUTS, (r.to_row() for r in new)), checkpointing
    )

    def probe(step: int) -> guard.Vitals:
        return guard.probe(session.sampler(policies.current if step else policies.initial), adapt)

    supervisor = Supervisor(
        trainer,
        run,
        config.check_every,
        probe if config.guard else None,
        policies.publish,
        partial(_favourites, groups),
    )
    trainer.add_callback(supervisor)
    checkpoint = run.notes.get("checkpoint")
    trainer.train(resume_from_checkpoint=str(run.path / CHECKPOINTS / checkpoint) if checkpoint else None)
    model.module.eval()
    if supervisor.stop_reason:
        logger.warning("The guard stopped training: %s.", supervisor.stop_reason)
    history = [entry for entry in trainer.state.log_history if "agreement" in entry]
    return {
        "questions": len(adapt),
        "processes": world().num_processes,
        "steps": trainer.state.global_step,
        "updates": supervisor.updates,
        "kept_step": supervisor.kept_step,
        "stopped": supervisor.stop_reason,
        "checks": supervisor.checks,
        "curve": [
            {name: entry.get(name) for name in ("step", "reward", "agreement", "unreadable", "kl")} for entry in history
        ],
    }


def _before_and_after(
    session: Session[TrainConfig], policies: Policies, pool: Pool, voting: set[str], questions: Sequence[Question]
) -> Rows:
    # Both sides in one pass, so that each image is encoded once however small the cache.
    greedy = [Variant(sampling=GREEDY)]
    pools = [greedy + (pool.variants(question) if question.id in voting else []) for question in questions]
    before = session.sampler(policies.initial).sample(questions, pools)
    after = session.sampler(policies.current).sample(questions, [greedy] * len(questions))
    rows = []
    for (old, *voters), (new,) in zip(before, after, strict=True):
        phases = [("before", old), *(("vote", voter) for voter in voters), ("after", new)]
        rows += [rollout.to_row() | {"phase": phase} for phase, rollout in phases]
    return {ROLLOUTS: rows}
