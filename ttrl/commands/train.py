"""`ttrl train`."""

import contextlib
import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from ttrl.commands.engines import Engines
from ttrl.commands.plan import Plan
from ttrl.commands.run import Run, finish, open_run
from ttrl.commands.sources import SCORED
from ttrl.config import TrainConfig
from ttrl.data.benchmarks import BENCHMARKS
from ttrl.data.split import apart_from, hold_out
from ttrl.data.types import Question
from ttrl.journal import Journal
from ttrl.models.adapter_folder import find_adapter
from ttrl.models.adapters import add_adapter, load_adapter, ready_adapter, restore_adapter, save_adapter
from ttrl.models.load import LoadedModel
from ttrl.processes import from_main, world
from ttrl.report.answers import given_answers
from ttrl.rewards.panel import Panel
from ttrl.runs.files import ADAPTER
from ttrl.training.learn import CHECKPOINTS, before_and_after, learn
from ttrl.training.loop import Loop
from ttrl.training.recipe import Recipe, build_arguments

logger = logging.getLogger(__name__)


def run_training(plan: Plan[TrainConfig], recipe: Recipe, group: str | None = None) -> dict[str, Any]:
    if plan.data.benchmark and not BENCHMARKS[plan.data.benchmark].may_train:
        logger.warning(
            "The terms of %s forbid its use as a training set. Check that they allow this.", plan.data.benchmark
        )
    with open_run(plan, group=group) as run:
        if not run.journal.progress.sampled:
            with contextlib.ExitStack() as stack:
                _train_and_score(run.engines(stack), run, plan, recipe)
        from_main(lambda: shutil.rmtree(run.journal.path / CHECKPOINTS, ignore_errors=True))
        return finish(run.journal, plan)


def _train_and_score(engines: Engines, run: Run, plan: Plan[TrainConfig], recipe: Recipe) -> None:
    config, journal = plan.config, run.journal
    adapt, held_out = _split(plan, journal)
    logger.info(
        "Training on %d questions, by the %s gradient; %d are held out.", len(adapt), config.gradient, len(held_out)
    )
    build_arguments(recipe, journal.path / CHECKPOINTS)  # a wrong field is refused before the model loads
    with journal.timing("load"):
        model = engines.weights()
        current, initial, publish = engines.for_training(model, _with_adapter(plan, model, journal.path))

    model.decoder.encoder.timing = lambda: journal.timing("images")
    loop = Loop(run.policy(current), run.policy(initial), run.pool(run.policy(initial), adapt), recipe)
    batches = replace(run.batches, expect=loop.policy.engine.expect)
    if journal.progress.training:
        restore_adapter(model, find_adapter(str(journal.path / ADAPTER)))
        publish()
    else:
        outcome = learn(model, loop, adapt, batches, publish)
        from_main(lambda: save_adapter(model, journal.path / ADAPTER))
        journal.secure(journal.path / ADAPTER)
        consulted = Panel(plan.panel.voters, plan.wording, adapt).used(adapt) if plan.panel else []
        journal.commit(training=outcome, consulted=consulted, control=recipe.traits.control, votes=None)
    model.decoder.encoder.timing = contextlib.nullcontext  # scoring is no part of training's cost

    in_order = list({question.id: question for question in (*adapt, *held_out, *plan.data.questions)}.values())
    before_and_after(loop, in_order, {q.id for q in held_out or adapt if config.base_vote}, config.final_vote, batches)
    run.mark_sampled()


def _split(plan: Plan[TrainConfig], journal: Journal) -> tuple[list[Question], list[Question]]:
    config, questions = plan.config, plan.data.questions
    if journal.progress.held_out is None:
        scored = [question for question in questions if config.score_on and question.id.startswith(SCORED)]
        adapt, held_out = hold_out(questions[: len(questions) - len(scored)], config.adapt or 0, config.split_seed)
        learnt = given_answers(plan.answers)  # an answer that is learnt from can test nothing
        adapt += [question for question in questions if question.id in learnt and question not in adapt]
        held_out = apart_from(adapt, scored or held_out) if scored or learnt else held_out
        journal.commit(adapt=[q.id for q in adapt], held_out=[q.id for q in held_out], learnt=list(learnt))
    by_id = {question.id: question for question in questions}
    return [by_id[name] for name in journal.progress.adapt or ()], [by_id[n] for n in journal.progress.held_out or ()]


def _with_adapter(plan: Plan[TrainConfig], model: LoadedModel, folder: Path) -> Path | None:
    """Gives the model a trainable adapter, and returns the folder of the one that it starts from."""
    config = plan.config
    if plan.memory.model and plan.memory.model.has_adapter:
        save_adapter(model, start := folder / CHECKPOINTS / f"start-{world().process_index}")
        ready_adapter(model, trainable=True)
        return start
    if plan.adapter:
        load_adapter(model, plan.adapter, trainable=True)
    else:
        add_adapter(model, config.lora_rank, config.lora_alpha, config.lora_dropout or 0.0, config.seed)
    return plan.adapter
