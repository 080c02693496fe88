"""The values that follow from other settings, from the data and from the model."""

import logging
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from ttrl.answers import LETTERS
from ttrl.commands.checks import check_evaluation, check_training
from ttrl.commands.engines import offers
from ttrl.commands.ranges import check_ranges
from ttrl.config import EvalConfig, RunConfig, TrainConfig
from ttrl.data.types import Question, QuestionSet
from ttrl.errors import UserError
from ttrl.eval import methods, selectors
from ttrl.plugins import find_part
from ttrl.processes import world
from ttrl.rewards import functions
from ttrl.rewards.evidence import PARTS, Consultation
from ttrl.rollouts.pools import LABELLING_SIZE
from ttrl.rollouts.types import Sampling
from ttrl.rollouts.wording import Wording, can_be_named, suits_names
from ttrl.training.recipe import PAPER_RATE, SAMPLING_FIELDS

Run = TypeVar("Run", bound=RunConfig)
Value = TypeVar("Value")

MEASURED_RATE, MEASURED_WIDTH = 1e-4, 1024  # the rate was measured on models up to this wide; see docs/results.md
EXACT_TEMPERATURE = 1.0  # at 0.6, a vote that the model finds unlikely gives almost no gradient
PAPER_EPOCHS, ENOUGH_STEPS = 3, 200
PAPER_QUESTIONS, MOST_QUESTIONS = 20, 256

logger = logging.getLogger(__name__)


def _unless_given(value: Value | None, derived: Value) -> Value:
    return derived if value is None else value


def size_training(config: TrainConfig) -> TrainConfig:
    size, rotate = _unless_given(check_ranges(config).n, 6), _unless_given(config.rotate, True)
    config = replace(
        config, n=size, rotate=rotate, votes=config.votes or size, balance=_unless_given(config.balance, rotate)
    )
    check_training(config, _reward_traits(config).needs_certainty)
    return config


def size_evaluation(config: EvalConfig, stated: Collection[str], for_labels: bool) -> EvalConfig:
    """A method that fixes the pool or the wording refuses a setting which says otherwise."""
    check_ranges(config)
    name, traits = f"--method {config.method}", methods.traits_of(find_part(config.method, "--method", methods.METHODS))
    size, descriptions, chains = config.n, config.descriptions, config.chains
    if traits.descriptions:
        chains = chains if traits.chains else 1
        if size and not descriptions:
            descriptions = max(1, size // chains) if chains else math.gcd(size, traits.descriptions)
        descriptions = descriptions or traits.descriptions
        chains = chains or (max(1, size // descriptions) if size else traits.chains)
    fixed = 1 if traits.greedy else descriptions * chains if traits.descriptions else None  # type: ignore[operator]
    if fixed and size not in (None, fixed):
        how = "gives one reply" if traits.greedy else f"makes {descriptions} descriptions x {chains} chains"
        raise UserError(f"{name} {how}, so --n cannot be {size}.")
    if traits.reasoning is not None and "reasoning" in stated and config.reasoning not in (None, traits.reasoning):
        raise UserError(f"{name} {'always' if traits.reasoning else 'never'} reasons, so leave --reasoning out.")
    config = replace(
        config,
        n=fixed or size or LABELLING_SIZE,
        temperature=_unless_given(config.temperature, Sampling.temperature),
        descriptions=descriptions,
        chains=chains if traits.chains else config.chains or 4,
        reasoning=_unless_given(traits.reasoning, config.reasoning),
        rotate=_unless_given(config.rotate, for_labels and traits.varies),
    )
    find_part(config.selector, "--selector", selectors.SELECTORS)
    check_evaluation(config)
    return config


def fit_evaluation(config: EvalConfig, stated: Collection[str], data: QuestionSet, for_labels: bool) -> EvalConfig:
    traits = methods.traits_of(find_part(config.method, "--method", methods.METHODS))
    config = _fit_asking(config, stated, data, "auto" if for_labels else "letters", traits.ranks)
    is_majority = find_part(config.selector, "--selector", selectors.SELECTORS) is selectors.majority
    if not is_majority and config.consult not in (None, "auto", "none"):
        raise UserError("--consult widens the majority vote, so it cannot go with another --selector.")
    is_wide = for_labels or (config.ask == "names" and not traits.greedy) or config.consult == "auto"
    return _fit_consulting(config, data.questions, is_wide and is_majority)


def fit_training(config: TrainConfig, stated: Collection[str], data: QuestionSet, width: int) -> TrainConfig:
    traits, questions = _reward_traits(config), data.questions
    if traits.frozen and not config.resume:  # a wide vote is cast by the untrained model whatever the reward
        if config.gradient == "exact" or config.consult not in (None, "none"):
            raise UserError("A wide vote is frozen already, so --reward frozen would be majority. Leave it out.")
        config = replace(config, gradient="sampled", consult="none")
    # A reward that may look at more than the answer gets written replies, unless names are asked for.
    config = _fit_asking(config, stated, data, "auto" if traits.answer_only else "letters", not traits.needs_certainty)
    is_papers = config.ask == "letters" and config.consult == "none"
    config = _fit_consulting(config, questions, traits.answer_only or traits == functions.Traits())
    obstacles = {
        "every question to have options": not all(question.choices for question in questions),
        "direct answers, without --reasoning, --thinking or --reader": not _can_rank(config),
        "a reward that declares answer_only": not traits.answer_only,
        **{f"--grpo.{name} to be left out": True for name in config.grpo if name.startswith(SAMPLING_FIELDS)},
    }
    obstacle = next((need for need, is_unmet in obstacles.items() if is_unmet), None)
    if config.gradient == "exact" and obstacle:
        raise UserError(f"--gradient exact needs {obstacle}.")
    exact = config.gradient == "exact" or (config.gradient == "auto" and not obstacle and not is_papers)

    if config.revote and not config.resume and not (traits.votes and (exact or config.consult != "none")):
        raise UserError("--revote has no effect: this run holds no wide vote. A pool votes anew at every visit.")
    available = len(questions) if config.score_on else len(questions) // 2
    adapt = config.adapt or (min(MOST_QUESTIONS, max(PAPER_QUESTIONS, available)) if exact else PAPER_QUESTIONS)
    processes = world().num_processes  # a step takes a question on each, so as many steps need more epochs
    passes = min(PAPER_EPOCHS, math.ceil(ENOUGH_STEPS / adapt)) if exact else PAPER_EPOCHS
    epochs = config.epochs or passes * processes
    steps = math.ceil(min(adapt, len(questions)) * epochs / processes)
    if processes > 1:
        logger.warning(
            "With %d processes a step covers %d questions: %d epochs make %d steps.", *[processes] * 2, epochs, steps
        )
    return replace(
        config,
        gradient="exact" if exact else "sampled",
        adapt=adapt,
        epochs=epochs,
        check_every=config.check_every or max(math.ceil(steps / 3), 20 if processes == 1 else 1),
        learning_rate=_unless_given(
            config.learning_rate, MEASURED_RATE if exact and width <= MEASURED_WIDTH else PAPER_RATE
        ),
        temperature=_unless_given(config.temperature, EXACT_TEMPERATURE if exact else Sampling.temperature),
        lora_dropout=_unless_given(config.lora_dropout, 0.0 if exact else 0.05),
    )


def _reward_traits(config: TrainConfig) -> functions.Traits:
    return functions.traits_of(find_part(config.reward, "--reward", functions.REWARDS))


def _can_rank(config: RunConfig) -> bool:
    return offers(config).ranks and not (config.reasoning or config.thinking or config.reader)


def _fit_asking(config: Run, stated: Collection[str], data: QuestionSet, default: str, can_do_with_ranks: bool) -> Run:
    wants_names = config.ask == "names" and "ask" in stated
    config = replace(config, reasoning=_unless_given(config.reasoning, data.needs_reasoning and not wants_names))
    closed = [question for question in data.questions if question.choices]
    longest = max((len(question.choices) for question in closed), default=0)
    obstacle = None
    if not offers(config).ranks:
        obstacle = f"the engine {config.engine} cannot rank replies"
    elif not (can_do_with_ranks and _can_rank(config)):
        obstacle = (
            "names are ranked, and this run needs written replies (--reasoning, --thinking, --reader or its method)"
        )
    elif not any(map(can_be_named, closed)):
        obstacle = "no question has options that make sense outside a list"
    if longest > len(LETTERS) and (obstacle or (config.ask == "letters" and "ask" in stated)):
        reason = obstacle or "--ask letters was given"
        raise UserError(f"A list has at most {len(LETTERS)} options, so {longest} must be asked by name; but {reason}.")
    if wants_names and obstacle:
        raise UserError(f"--ask names cannot work: {obstacle}.")
    ask = config.ask or default
    if ask == "auto":
        lists = {frozenset(choices) for choices in {question.choices for question in closed}}
        is_class_list = len(lists) == 1 and (len(closed) > 1 or config.choices)
        ask = "names" if is_class_list and all(map(suits_names, closed)) else "letters"
    return replace(config, ask="names" if not obstacle and (ask == "names" or longest > len(LETTERS)) else "letters")


def _fit_consulting(config: Run, questions: Sequence[Question], wanted: bool) -> Run:
    can = {part: offers(config).embeds if part == "neighbours" else offers(config).ranks for part in PARTS}
    if config.consult in (None, "auto"):
        parts = [part for part in PARTS if wanted and can[part] and not config.reader]
    else:
        parts = consulted(config)
    for part in parts:
        if part not in PARTS:
            raise UserError(f"--consult takes auto, none, or some of {', '.join(PARTS)}; {part!r} is none of these.")
        if not can[part]:
            raise UserError(f"--consult {part} needs what the engine {config.engine} does not give. Use transformers.")
    used = Consultation(parts, wording_of(config), questions).used(questions)
    return replace(config, consult=",".join(used) or "none")


def consulted(config: RunConfig) -> list[str]:
    words = config.consult if isinstance(config.consult, list) else re.findall(r"[^\s,]+", config.consult or "")
    return [word for word in words if word != "none"]


def wording_of(config: RunConfig, closed: bool = False) -> Wording:
    return Wording(
        bool(config.reasoning),
        config.max_new_tokens,
        prefill=not config.thinking,
        names=config.ask == "names",
        closed=closed and _can_rank(config),
    )
