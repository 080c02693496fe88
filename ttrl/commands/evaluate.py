"""`ttrl eval` and `ttrl predict`. They differ in their defaults: a benchmark's, or the best labels."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Literal

from ttrl.commands.derive import consulted, fit_evaluation, size_evaluation
from ttrl.commands.engines import Engines, is_served
from ttrl.commands.finish import finish, mark_sampled
from ttrl.commands.parsing import Given
from ttrl.commands.session import InMemory, Session, open_session
from ttrl.commands.sources import start_from
from ttrl.config import EvalConfig
from ttrl.data.types import QuestionSet
from ttrl.errors import UserError
from ttrl.eval import selectors
from ttrl.eval.methods import METHODS, Context, traits_of
from ttrl.eval.predict import Selection, predict
from ttrl.eval.search import Options
from ttrl.models.load import load_prompter
from ttrl.models.prompts import Prompter
from ttrl.plugins import find_part
from ttrl.predictions import Prediction
from ttrl.report import imageclef
from ttrl.report.sheet import predictions_of
from ttrl.rewards import judges
from ttrl.rewards.evidence import Consultation
from ttrl.rollouts.checked import CheckedEngine, Ledger
from ttrl.rollouts.types import Engine
from ttrl.runs.records import read_records

logger = logging.getLogger(__name__)


def run_evaluation(
    given: Given[EvalConfig],
    command: Literal["eval", "predict"] = "eval",
    memory: InMemory | None = None,
    needs_folder: bool = True,
) -> tuple[list[Prediction], dict[str, Any]]:
    """The predictions of `predict`, and the summary if there is a folder."""
    start, for_labels = start_from(given, command), command == "predict"
    start = replace(start, config=size_evaluation(start.config, start.stated, for_labels))

    def fit(config: EvalConfig, data: QuestionSet, _: Prompter) -> EvalConfig:
        if config.imageclef:
            imageclef.check_questions(data)
        return fit_evaluation(config, start.stated, data, for_labels)

    with open_session(start, command, memory or InMemory(), fit, needs_folder=needs_folder) as session:
        if session.journal.progress.sampled:
            return predictions_of(read_records(session.journal.path)) if for_labels else [], finish(session.journal)
        with contextlib.ExitStack() as stack:
            predictions = _predict(session.engines(stack), session, for_labels)
        if not needs_folder:
            return predictions, {}
        mark_sampled(session.journal, session.data.questions)
        return predictions, finish(session.journal)


def _predict(engines: Engines, session: Session[EvalConfig], for_labels: bool) -> list[Prediction]:
    config, questions = session.config, session.data.questions
    method, selector = find_part(config.method, "--method", METHODS), _selector(config)
    traits, consult = traits_of(method), consulted(config)
    is_wide = bool(consult) or (for_labels and traits.ranks and selector is selectors.majority)
    with session.journal.timing("load"):
        needs_prm = traits.needs_prm or getattr(selector, "needs_prm", False)
        is_own_judge = config.prm == config.model and not (config.adapter or config.prm_url)
        judge = prm_prompter(config) if needs_prm and not is_own_judge else None
        engine = engines.for_inference(session.adapter, judge)
        prm = open_prm(engines, session.data, session.ledger, judge, engine) if needs_prm else None
    policy = session.policy(engine, closed=is_wide and traits.ranks)
    options = Options(
        **{one.name: value for one in fields(Options) if (value := getattr(config, one.name)) is not None}
    )
    context = Context(options, policy, session.pool(policy, config.n or 1, questions), prm)
    selection = build_selection(config, session.ledger, lambda: policy.engine, prm)
    consultation = Consultation(consult, policy.wording, questions) if is_wide else None
    session.journal.commit(greedy=traits.greedy)
    return predict(questions, method, context, selection, config.repair, consultation, session.batches)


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
        engine = replace(engines, config=settings, prompter=prompter, held=None).for_inference(None, beside)
    if not engine.prompter.family.sees_images and any(question.images for question in data.questions):
        logger.warning("The PRM %s reads only text, so it will judge the steps without the images.", config.prm)
    return judges.Prm(CheckedEngine(engine, ledger), system_prompt, config.prm_layout == "multi-turn")
