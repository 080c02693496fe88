"""`ttrl eval` and `ttrl predict`."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import transformers

from ttrl.commands.engines import Engines, is_served
from ttrl.commands.plan import Plan
from ttrl.commands.run import Run, finish, open_run
from ttrl.config import EvalConfig
from ttrl.data.types import QuestionSet
from ttrl.errors import UserError
from ttrl.eval import selectors
from ttrl.eval.methods import METHODS, Context, Traits
from ttrl.eval.predict import Selection, predict, predict_by_contrast
from ttrl.eval.search import MethodSettings
from ttrl.models.load import load_contrastive, load_prompter
from ttrl.models.prompts import Prompter
from ttrl.plugins import find_part, traits_of
from ttrl.predictions import Prediction
from ttrl.processes import world
from ttrl.report.answers import given_answers
from ttrl.report.sheet import predictions_of
from ttrl.rewards import judges
from ttrl.rewards.contrastive import Contrastive
from ttrl.rollouts.checked import CheckedEngine, Ledger
from ttrl.rollouts.types import Engine
from ttrl.runs.records import read_records

logger = logging.getLogger(__name__)


def run_evaluation(
    plan: Plan[EvalConfig], has_folder: bool = True, group: str | None = None
) -> tuple[list[Prediction], dict[str, Any]]:
    """The predictions, and the summary if there is a folder."""
    with open_run(plan, has_folder, group) as run:
        if run.journal.progress.sampled:
            return predictions_of(read_records(run.journal.path)), finish(run.journal)
        with contextlib.ExitStack() as stack:
            predictions = _predict(run.engines(stack), run, plan) if plan.prompter else _contrast(stack, run, plan)
        if not has_folder:
            return predictions, {}
        run.mark_sampled()
        return predictions, finish(run.journal)


def _contrast(stack: contextlib.ExitStack, run: Run, plan: Plan[EvalConfig]) -> list[Prediction]:
    with run.journal.timing("load"):
        if model := plan.memory.model:
            stack.enter_context(model.restored())
            parts = model.module, model.processor or transformers.AutoProcessor.from_pretrained(model.name)
        else:
            parts = load_contrastive(plan.config.model, world().device, plan.config.dtype)
    run.journal.commit(greedy=True, contrastive=True)
    voter = Contrastive(*parts, run.ledger.lost)
    return predict_by_contrast(plan.data.questions, voter, run.batches, given_answers(plan.answers))


def _predict(engines: Engines, run: Run, plan: Plan[EvalConfig]) -> list[Prediction]:
    config, questions = plan.config, plan.data.questions
    traits = traits_of(method := find_part(config.method, "--method", METHODS), Traits)
    with run.journal.timing("load"):
        needs_prm = traits.needs_prm or getattr(_selector(config), "needs_prm", False)
        is_own_judge = config.prm == config.model and not (config.adapter or config.prm_url)
        judge = prm_prompter(config) if needs_prm and not is_own_judge else None
        engine = engines.for_inference(plan.adapter, judge)
        prm = open_prm(engines, plan.data, run.ledger, judge, engine) if needs_prm else None

    policy = run.policy(engine)
    own = {one.name: value for one in fields(MethodSettings) if (value := getattr(config, one.name)) is not None}
    context = Context(MethodSettings(**own), policy, run.pool(policy, questions), prm)
    selection = build_selection(config, run.ledger, lambda: policy.engine, prm)
    run.journal.commit(greedy=traits.greedy)
    panel, answers = plan.panel and plan.panel.on(policy, run.journal), given_answers(plan.answers)
    batches = replace(run.batches, expect=policy.engine.expect)
    return predict(questions, method, context, selection, config.repair, panel, batches, answers)


def _selector(config: EvalConfig) -> Any:
    return find_part(config.selector, "--selector", selectors.SELECTORS)


def build_selection(
    config: EvalConfig, ledger: Ledger, engine: Callable[[], Engine], prm: judges.Scorer | None
) -> Selection:
    rule = _selector(config)
    if not isinstance(rule, selectors.Judge):
        return Selection(selectors.one_by_one(rule), ledger, config.k)
    scorer = rule.scorer(prm if rule.needs_prm else engine(), config.prm_mode == "per-step")
    return Selection(selectors.BestScored(scorer, config.skip_agreement), ledger, config.k)


def _is_plugin(prm: str) -> bool:
    return ":" in prm and not Path(prm).exists()


def prm_prompter(config: EvalConfig) -> Prompter | None:
    return None if _is_plugin(config.prm) else load_prompter(config.prm, max_pixels=config.max_pixels)


def open_prm(
    engines: Engines, data: QuestionSet, ledger: Ledger, prompter: Prompter | None, policy: Any = None
) -> judges.Scorer:
    """With no `prompter` of its own, the PRM is a user's function or the policy's engine."""
    config: Any = engines.config
    if _is_plugin(config.prm):
        return find_part(config.prm, "--prm")
    system_prompt = judges.PRM_SYSTEM_PROMPT
    if config.prm_system_prompt:
        try:
            system_prompt = Path(config.prm_system_prompt).read_text(encoding="utf-8-sig").strip()
        except UnicodeDecodeError:
            raise UserError(f"--prm_system_prompt {config.prm_system_prompt} is not UTF-8 text.") from None
    engine = policy
    if prompter:
        kind = "vllm" if config.prm_url or is_served(config) else "transformers"
        settings = replace(config, model=config.prm, engine=kind, vllm_url=config.prm_url)
        beside = policy.prompter if policy else None
        engine = replace(engines, config=settings, prompter=prompter, callers_model=None).for_inference(None, beside)
    if not engine.prompter.family.sees_images and any(question.images for question in data.questions):
        logger.warning("The PRM %s reads only text, so it will judge the steps without the images.", config.prm)
    return judges.Prm(CheckedEngine(engine, ledger), system_prompt, config.prm_layout == "multi-turn")
