"""`ttrl eval`."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ttrl.commands.engines import open_engine
from ttrl.commands.finish import finish
from ttrl.commands.resolve import resolve_evaluation
from ttrl.commands.session import Rows, Session, open_session
from ttrl.config import EvalConfig
from ttrl.data.types import Question, QuestionSet
from ttrl.errors import UserError
from ttrl.eval import imageclef, selectors
from ttrl.eval.cost import Ledger, MeteredEngine
from ttrl.eval.methods import METHODS, Context, Method
from ttrl.eval.selectors import Selector
from ttrl.models.load import load_prompter
from ttrl.plugins import load_plugin
from ttrl.rewards import judges
from ttrl.rewards.judges import Scorer
from ttrl.rollouts.repair import repair
from ttrl.rollouts.types import Engine, Rollout
from ttrl.runs.folder import PREDICTIONS, ROLLOUTS

MODEL_SELECTORS = ("critic", "prm")
_GPU_SHARE_OF_TWO = 0.42

logger = logging.getLogger(__name__)


def run_evaluation(config: EvalConfig) -> dict[str, Any]:
    config = resolve_evaluation(config)
    method = METHODS.get(config.method) or load_plugin(config.method, "--method", METHODS)
    if config.selector not in MODEL_SELECTORS:
        plain_selector(config)

    def check(data: QuestionSet) -> None:
        if config.imageclef:
            imageclef.check_questions(data)

    with open_session(config, "eval", check) as session:
        if not session.run.notes.get("sampled"):
            with contextlib.ExitStack() as stack:
                _evaluate(stack, session, method)
        return finish(session.run)


def _evaluate(stack: contextlib.ExitStack, session: Session[EvalConfig], method: Method) -> None:
    config, run, ledger = session.config, session.run, Ledger()
    needs_prm = config.method == "prm-bas" or config.selector == "prm"
    with run.timing("load"):
        share = _GPU_SHARE_OF_TWO if needs_prm else 0.85
        engine = open_engine(stack, config, session.prompter, session.adapter, run.path, share)
        same_model = engine if config.prm == config.model and not config.adapter and not config.prm_url else None
        prm = open_prm(stack, config, session.data, ledger, run.path, same_model) if needs_prm else None
    metered = MeteredEngine(engine, ledger)
    pool = session.pool(engine, config.n or 1, session.data.questions)
    context = Context(config, session.sampler(metered), pool, prm)
    selector = build_selector(config, lambda: metered, prm)
    session.score_in_batches(session.data.questions, partial(_answer, context, method, selector, ledger))


def _answer(
    context: Context, method: Method, selector: Selector, ledger: Ledger, questions: Sequence[Question]
) -> Rows:
    pools = method(context, questions)
    repair(context.sampler.engine, questions, pools, context.config.repair)
    return select(selector, context.config.k, ledger, questions, pools)


def select(
    selector: Selector, k: int | None, ledger: Ledger, questions: Sequence[Question], pools: Sequence[Sequence[Rollout]]
) -> Rows:
    sampling = [ledger.settle(question.id) for question in questions]  # apart, as a rescore inherits only this
    answers = selector(questions, [pool[:k] for pool in pools])
    return {
        ROLLOUTS: [rollout.to_row() for pool in pools for rollout in pool],
        PREDICTIONS: [
            {"question_id": question.id, "answer": answer, "sampling": spent}
            | {unit: spent[unit] + judging for unit, judging in ledger.settle(question.id).items()}
            for question, answer, spent in zip(questions, answers, sampling, strict=True)
        ],
    }


def plain_selector(config: EvalConfig) -> Selector:
    known = [*selectors.RULES, *MODEL_SELECTORS]
    return selectors.one_by_one(
        selectors.RULES.get(config.selector) or load_plugin(config.selector, "--selector", known)
    )


def build_selector(config: EvalConfig, policy: Callable[[], Engine], prm: Scorer | None) -> Selector:
    if config.selector == "critic":
        return selectors.BestScored(judges.Critic(policy()), config.skip_agreement)
    if config.selector == "prm" and prm:
        whole = judges.mean_over_steps if config.prm_mode == "per-step" else judges.as_one_step
        return selectors.BestScored(whole(prm), config.skip_agreement)
    return plain_selector(config)


def open_prm(
    stack: contextlib.ExitStack,
    config: EvalConfig,
    data: QuestionSet,
    ledger: Ledger,
    folder: Path,
    engine: Engine | None = None,
) -> Scorer:
    if ":" in config.prm and not Path(config.prm).exists():
        return load_plugin(config.prm, "--prm")
    system_prompt = judges.PRM_SYSTEM_PROMPT
    if config.prm_system_prompt:
        try:
            system_prompt = Path(config.prm_system_prompt).read_text(encoding="utf-8-sig").strip()
        except UnicodeDecodeError:
            raise UserError(f"--prm_system_prompt {config.prm_system_prompt} is not UTF-8 text.") from None
    if not engine:
        prompter = load_prompter(config.prm, max_pixels=config.max_pixels)
        kind = "vllm" if config.prm_url or config.engine == "vllm" else "transformers"
        settings = replace(config, model=config.prm, engine=kind, vllm_url=config.prm_url)
        engine = open_engine(stack, settings, prompter, None, folder, _GPU_SHARE_OF_TWO)
    if not engine.prompter.family.sees_images and any(question.images for question in data.questions):
        logger.warning("The PRM %s reads only text, so it will judge the steps without the images.", config.prm)
    return judges.Prm(MeteredEngine(engine, ledger), system_prompt, config.prm_layout == "multi-turn")
