"""`ttrl train`."""

import contextlib
import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ttrl.commands.derive import consulted, fit_training, size_training
from ttrl.commands.finish import finish, mark_sampled
from ttrl.commands.parsing import Given
from ttrl.commands.session import InMemory, Session, open_session
from ttrl.commands.sources import start_from
from ttrl.config import TrainConfig
from ttrl.data.benchmarks import BENCHMARKS
from ttrl.data.load import load_questions
from ttrl.data.scoring import is_correct
from ttrl.data.split import apart_from, hold_out
from ttrl.data.types import Question, QuestionSet
from ttrl.errors import UserError
from ttrl.models import adapters
from ttrl.models.adapter_folder import find_adapter
from ttrl.models.load import LoadedModel
from ttrl.models.prompts import Prompter
from ttrl.plugins import find_part
from ttrl.processes import from_main, world
from ttrl.rewards import functions
from ttrl.rewards.evidence import Consultation
from ttrl.runs.files import ADAPTER
from ttrl.training.learner import CHECKPOINTS, Policies, learn
from ttrl.training.measure import before_and_after
from ttrl.training.recipe import Recipe, build_arguments

_SCORED = "score_on:"  # before the ids of a second file, which may well repeat the first's

logger = logging.getLogger(__name__)


def run_training(given: Given[TrainConfig], memory: InMemory | None = None) -> dict[str, Any]:
    start, memory = start_from(given, "train"), memory or InMemory()
    start = replace(start, config=size_training(start.config))

    def fit(config: TrainConfig, data: QuestionSet, prompter: Prompter) -> TrainConfig:
        if data.benchmark and not BENCHMARKS[data.benchmark].may_train:
            logger.warning(
                "The terms of %s forbid its use as a training set. Check that they allow this.", data.benchmark
            )
        return fit_training(config, start.stated, data, prompter.config.get_text_config().hidden_size)

    with contextlib.ExitStack() as outer:
        if memory.model:
            outer.enter_context(memory.model.restored())
            memory.model.rewind()
            memory.model.check_trainable(world().device)
        session = outer.enter_context(open_session(start, "train", memory, fit, _with_scored_set))
        if not session.journal.progress.sampled:
            with contextlib.ExitStack() as stack:
                _train_and_score(stack, session)
        from_main(lambda: shutil.rmtree(session.journal.path / CHECKPOINTS, ignore_errors=True))
        summary = finish(session.journal, session.prompter)
    if memory.model:
        memory.model.adopt(session.journal.path / ADAPTER)
    return summary


def _with_scored_set(config: TrainConfig, data: QuestionSet) -> QuestionSet:
    if not config.score_on:
        return data
    more = load_questions(replace(config, data=config.score_on, limit=None, subset=None), tolerant=config.resume)
    by_id: dict[str, Any] = {
        name: {**getattr(data, name), **{_SCORED + key: value for key, value in getattr(more, name).items()}}
        for name in ("key", "strata", "unreadable")
    }
    questions = [*data.questions, *(replace(question, id=_SCORED + question.id) for question in more.questions)]
    return replace(
        data, questions=questions, description=f"{data.description} To score on: {more.description}", **by_id
    )


def _split(session: Session[TrainConfig]) -> tuple[list[Question], list[Question]]:
    config, journal, questions = session.config, session.journal, session.data.questions
    if journal.progress.held_out is None:
        scored = [question for question in questions if config.score_on and question.id.startswith(_SCORED)]
        adapt, held_out = hold_out(questions[: len(questions) - len(scored)], config.adapt or 0, config.split_seed)
        held_out = apart_from(adapt, scored) if scored else held_out
        journal.commit(adapt=[q.id for q in adapt], held_out=[q.id for q in held_out])
    by_id = {question.id: question for question in questions}
    return [by_id[name] for name in journal.progress.adapt or ()], [by_id[n] for n in journal.progress.held_out or ()]


def _recipe(config: TrainConfig, data: QuestionSet, adapt: Sequence[Question]) -> Recipe:
    reward = find_part(config.reward, "--reward", functions.REWARDS)
    traits = functions.traits_of(reward)
    if "is_gold" in traits.takes and not traits.control:
        raise UserError("A reward that takes is_gold must declare that it is a control.")
    if "is_gold" in traits.takes and (unkeyed := [q.id for q in adapt if q.id not in data.key]):
        raise UserError(f"--reward {config.reward} needs answers, and question {unkeyed[0]} has none.")
    # The one place where gold answers can reach training. The run is then marked as a control.
    reward = functions.bind(
        reward, min_agreement=config.min_agreement, is_gold=lambda q, answer: is_correct(answer, data.key[q.id])
    )
    same = {
        name: getattr(config, name) for name in ("epochs", "revote", "balance", "preflight", "guard", "check_every")
    }
    return Recipe(
        reward,
        config.n or 0,
        exact=config.gradient == "exact",
        consult=consulted(config),
        temperature=config.temperature or 0.0,
        seed=config.seed,
        wandb=config.wandb != "off",
        grpo=config.grpo | {"learning_rate": config.learning_rate},
        **same,
    )


def _with_adapter(session: Session[TrainConfig], model: LoadedModel) -> Path | None:
    """Gives the model a trainable adapter, and returns the folder of the one that it starts from."""
    config = session.config
    if session.held and session.held.has_adapter:
        start = session.journal.path / CHECKPOINTS / f"start-{world().process_index}"
        adapters.save_adapter(model, start)
        adapters.ready_adapter(model, trainable=True)
        return start
    if session.adapter:
        adapters.load_adapter(model, session.adapter, trainable=True)
    else:
        adapters.add_adapter(model, config.lora_rank, config.lora_alpha, config.lora_dropout or 0.0, config.seed)
    return session.adapter


def _train_and_score(stack: contextlib.ExitStack, session: Session[TrainConfig]) -> None:
    config, journal, questions = session.config, session.journal, session.data.questions
    adapt, held_out = _split(session)
    logger.info(
        "Training on %d questions, by the %s gradient; %d are held out.", len(adapt), config.gradient, len(held_out)
    )
    recipe = _recipe(config, session.data, adapt)
    build_arguments(recipe, journal.path / CHECKPOINTS)  # a wrong field is refused before the model loads
    with journal.timing("load"):
        engines = session.engines(stack)
        model = engines.weights()
        current, initial, publish = engines.for_training(model, _with_adapter(session, model))
    ranked = recipe.is_wide and functions.traits_of(recipe.reward).answer_only
    policies = Policies(session.policy(current, ranked), session.policy(initial, ranked), publish)
    model.decoder.encoder.timing = lambda: journal.timing("images")
    pool = session.pool(policies.initial, config.votes or recipe.size, adapt)

    if journal.progress.training:
        adapters.restore_adapter(model, find_adapter(str(journal.path / ADAPTER)))
        publish()
    else:
        outcome = learn(model, policies, adapt, pool, recipe, session.batches)
        from_main(lambda: adapters.save_adapter(model, journal.path / ADAPTER))
        journal.secure(journal.path / ADAPTER)
        used = Consultation(recipe.consult, policies.current.wording, adapt).used(adapt)
        journal.commit(
            consulted=used,
            training=outcome,
            ranked=policies.current.wording.closed,
            control=functions.traits_of(recipe.reward).control,
        )
    model.decoder.encoder.timing = contextlib.nullcontext  # scoring is no part of training's cost
    in_order = list({question.id: question for question in (*adapt, *held_out, *questions)}.values())
    voting = {question.id for question in held_out or adapt} if config.base_vote else set()
    consultation = Consultation(recipe.consult, policies.current.wording, questions) if recipe.is_wide else None
    before_and_after(policies.initial, policies.current, in_order, voting, pool, consultation, session.batches)
    mark_sampled(journal, questions)
