"""From the settings that were given to a plan with nothing left undecided. No weights are loaded here."""

import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, cast

from ttrl.answers.choices import LETTERS
from ttrl.commands.checks import check_evaluation, check_training
from ttrl.commands.engines import is_local, offers, prompter_of
from ttrl.commands.parsing import Settings
from ttrl.commands.sources import AnyConfig, InMemory, load_data, starting_config
from ttrl.commands.teachers import Teacher, find_teachers
from ttrl.config import EvalConfig, RunConfig, TrainConfig
from ttrl.data.formats.cells import some_of
from ttrl.data.load import read_digests
from ttrl.data.scoring import is_correct, with_metric
from ttrl.data.types import DataConfig, Question, QuestionSet
from ttrl.errors import CannotWork, UserError
from ttrl.eval.methods import METHODS
from ttrl.eval.methods import Traits as MethodTraits
from ttrl.eval.selectors import SELECTORS
from ttrl.journal import Row
from ttrl.models.adapter_folder import find_adapter
from ttrl.models.adapters import check_base
from ttrl.models.families import TILE, family_of, is_contrastive
from ttrl.models.load import base_of, load_config, resolve_dtype
from ttrl.models.paths import STANDARD, check_depth, parse_paths
from ttrl.plugins import find_part, traits_of
from ttrl.processes import from_main, world
from ttrl.report.answer_file import answers_for
from ttrl.report.answers import given_answers
from ttrl.report.sheet import check_for_imageclef
from ttrl.rewards.combine import WORDINGS
from ttrl.rewards.functions import REWARDS, Reward, bind
from ttrl.rewards.functions import Traits as RewardTraits
from ttrl.rewards.panel import Panel, Voter, VoterTraits
from ttrl.rewards.voters import VOTERS
from ttrl.rollouts.types import LABELLING_SIZE, Pool, Sampling
from ttrl.rollouts.wording import Wording, can_be_named, is_class_list, spoken
from ttrl.runs.folder import refuse_if_used
from ttrl.runs.records import as_resumed
from ttrl.runs.state import read_state
from ttrl.training.recipe import PAPER_RATE, SAMPLING_FIELDS, STEP_FIELDS, Recipe

Value = TypeVar("Value")
MEASURED_RATE, MEASURED_WIDTH = 1e-4, 1024  # the rate was measured on models up to this wide; see docs/results.md
EXACT_TEMPERATURE = 1.0  # at 0.6, a vote that the model finds unlikely gives almost no gradient
PAPER_EPOCHS, ENOUGH_VISITS, EXACT_STEP = 3, 400, 4
_QUESTIONS_BETWEEN_CHECKS = 20
PAPER_GROUP, PAPER_QUESTIONS, MOST_QUESTIONS = 6, 20, 256
_FOR_A_CONTRASTIVE_MODEL = {one.name for one in fields(DataConfig)} | {
    *("model", "dtype", "teacher", "teacher_url", "answers", "imageclef", "seed", "output", "resume", "wandb"),
    *("batch_size", "threads", "cache_gb", "max_pixels", "max_new_tokens", "shares"),
}
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan(Generic[AnyConfig]):
    command: Literal["train", "eval", "predict"]
    config: AnyConfig  # with the derived values: what the run stores
    stated: Collection[str]
    data: QuestionSet
    prompter: Any  # a `Prompter`; or None for a contrastive model, which is asked nothing
    memory: InMemory
    wording: Wording
    pool: Pool  # the screen adds its paths, if it is asked for
    panel: Panel | None  # holds the vote. Without one, each question has its pool's majority
    teachers: Mapping[str, Teacher]
    answers: Mapping[str, Row]  # the user's record

    @property
    def adapter(self) -> Path | None:
        return find_adapter(self.config.adapter) if self.config.adapter else None


def plan_training(given: Settings, memory: InMemory) -> tuple[Plan[TrainConfig], Recipe]:
    config, stated = starting_config(TrainConfig, "train", given, memory)
    reward = find_part(config.reward, "--reward", REWARDS)
    traits, size, rotate = traits_of(reward, RewardTraits), config.n or PAPER_GROUP, _unless_given(config.rotate, True)
    balance = _unless_given(config.balance, rotate)
    config = replace(config, n=size, rotate=rotate, votes=config.votes or size, balance=balance)
    check_training(config, traits)
    if traits.frozen and not config.resume:
        config = replace(config, gradient="sampled", consult="none")
    config, data, prompter = _inputs(config, memory, tolerant=config.resume, with_digests=True)

    # A reward that may look at more than the answer gets written replies, unless names are asked for.
    config = _asking(config, stated, data, "auto" if traits.answer_only else "letters", not traits.needs_certainty)
    is_papers = config.ask == "letters" and config.consult == "none"
    config, panel = _voters(config, data.questions, traits.answer_only or traits == RewardTraits())
    obstacle = _obstacle_to_exact(config, traits)
    if config.gradient == "exact" and obstacle:
        raise UserError(f"--gradient exact needs {obstacle}.")
    exact = config.gradient == "exact" or (config.gradient == "auto" and not obstacle and not is_papers)
    teachers, answers = _outside_help(config, data)
    is_wide = exact or bool(panel.voters or teachers or config.otherwise)
    if config.revote and not config.resume and not (traits.votes and is_wide):
        raise UserError(
            "--revote has no effect: this run has no voters but its replies, and draws those anew at every visit."
        )

    available = len(data.questions) if config.score_on else len(data.questions) // 2
    adapt = config.adapt or (min(MOST_QUESTIONS, max(PAPER_QUESTIONS, available)) if exact else PAPER_QUESTIONS)
    # Open answers are mostly learnt by heart, and a longer run only moves the other answers at random.
    effort = 1.0 if all(question.choices for question in data.questions) else 0.5
    per_step, epochs = _steps(config, stated, exact, effort * ENOUGH_VISITS / adapt)
    steps = math.ceil(min(adapt, len(data.questions)) * epochs / per_step)
    is_measured = exact and prompter.config.get_text_config().hidden_size <= MEASURED_WIDTH
    rate = (effort * MEASURED_RATE if is_measured else PAPER_RATE) * (per_step**0.5 if exact else 1)
    rate = _unless_given(config.learning_rate, rate)
    recipe = Recipe(
        _bound(reward, config, with_metric(data, config.metric)),
        size,
        epochs,
        per_step,
        exact,
        config.loss == "sft",
        panel if is_wide else None,
        revote=config.revote and traits.votes and not traits.frozen,
        balance=balance,
        preflight=config.preflight,
        guard=config.guard,
        check_every=config.check_every or max(math.ceil(steps / 3), math.ceil(_QUESTIONS_BETWEEN_CHECKS / per_step)),
        temperature=_unless_given(config.temperature, EXACT_TEMPERATURE if exact else Sampling.temperature),
        seed=config.seed,
        answers=given_answers(answers),
        gold={name: gold.accepted[0] for name, gold in data.key.items() if "is_gold" in traits.takes},
        wandb=config.wandb != "off",
        grpo=config.grpo | {"learning_rate": rate},
    )
    config = replace(
        config,
        gradient="exact" if exact else "sampled",
        adapt=adapt,
        epochs=epochs,
        questions_per_step=per_step,
        check_every=recipe.check_every,
        learning_rate=rate,
        temperature=recipe.temperature,
        lora_dropout=_unless_given(config.lora_dropout, 0.0 if exact else 0.05),
    )
    panel.wording = wording = wording_of(
        config, is_wide and traits.answer_only, exact or _has_a_say(panel, teachers, data)
    )
    pool = _pool(config, config.votes or size)
    plan = Plan("train", config, stated, data, prompter, memory, wording, pool, recipe.panel, teachers, answers)
    return _checked(plan), recipe


def _steps(config: TrainConfig, stated: Collection[str], exact: bool, passes: float) -> tuple[int, int]:
    """The questions in a step, and the epochs."""
    processes, by_trl = world().num_processes, [name for name in config.grpo if name in STEP_FIELDS]
    if by_trl and "questions_per_step" in stated:
        raise UserError(f"--questions_per_step and --grpo.{by_trl[0]} both size a step. Leave one out.")
    per_step = config.questions_per_step or (EXACT_STEP if exact and not by_trl else processes)
    if not exact and per_step % processes:
        raise UserError(
            f"Each process samples whole groups, so --questions_per_step must be a multiple of {processes}."
        )
    if per_step < processes:
        logger.warning("A step has %d questions for %d processes. Raise --questions_per_step.", per_step, processes)
    epochs = min(PAPER_EPOCHS, math.ceil(passes)) if exact else PAPER_EPOCHS
    if not (exact or config.epochs or config.questions_per_step) and processes > 1:
        logger.warning(
            "A step covers %d questions, so %d epochs make the paper's steps.", processes, processes * epochs
        )
        return per_step, processes * epochs
    return per_step, config.epochs or epochs


def plan_evaluation(
    command: Literal["eval", "predict"], given: Settings, memory: InMemory, has_folder: bool = True
) -> Plan[EvalConfig]:
    """The two commands differ in their defaults: a benchmark's, or the best labels."""
    config, stated = starting_config(EvalConfig, command, given, memory)
    traits, for_labels = traits_of(find_part(config.method, "--method", METHODS), MethodTraits), command == "predict"
    config = replace(
        _sized_by_method(config, traits), rotate=_unless_given(config.rotate, for_labels and traits.varies)
    )
    if traits.reasoning is not None:
        if "reasoning" in stated and config.reasoning not in (None, traits.reasoning):
            how = "always" if traits.reasoning else "never"
            raise UserError(f"--method {config.method} {how} reasons, so leave --reasoning out.")
        config = replace(config, reasoning=traits.reasoning)
    check_evaluation(config)
    config, data, prompter = _inputs(
        config, memory, config.resume or for_labels, has_folder, may_be_contrastive=for_labels
    )
    if config.imageclef:
        check_for_imageclef(data)
    teachers, answers = _outside_help(config, data)
    if not prompter:
        if idle := sorted(stated - _FOR_A_CONTRASTIVE_MODEL) if not config.resume else ():
            raise UserError(f"--{idle[0]} has no effect on a contrastive model.")
        if not all(question.choices and question.images for question in data.questions):
            raise UserError("A contrastive model needs an image and options in every question. Give --choices.")
        config, wording = replace(config, ask="names", consult="none", n=1), Wording(names=True)
        return _checked(Plan(command, config, stated, data, None, memory, wording, Pool(1), None, teachers, answers))

    config = _asking(config, stated, data, "auto" if for_labels else "letters", traits.ranks)
    is_majority = find_part(config.selector, "--selector", SELECTORS) is SELECTORS["majority"]
    has_help = bool(teachers or answers or config.otherwise)
    if not is_majority and (has_help or config.consult not in (None, "auto", "none")):
        raise UserError(
            "--consult, --teacher, --answers and --otherwise widen the majority vote. Leave --selector out."
        )
    by_default = for_labels or (config.ask == "names" and not traits.greedy) or config.consult == "auto"
    config, panel = _voters(config, data.questions, by_default and is_majority)
    is_wide = bool(panel.voters) or has_help or (for_labels and traits.ranks and is_majority)
    panel.wording = wording = wording_of(config, is_wide and traits.ranks, _has_a_say(panel, teachers, data))
    pool, seated = _pool(config, config.n or 1), panel if is_wide else None
    return _checked(Plan(command, config, stated, data, prompter, memory, wording, pool, seated, teachers, answers))


def _unless_given(value: Value | None, derived: Value) -> Value:
    return derived if value is None else value


def _inputs(
    config: AnyConfig, memory: InMemory, tolerant: bool, with_digests: bool, may_be_contrastive: bool = False
) -> tuple[AnyConfig, QuestionSet, Any]:
    if output := config.output and Path(config.output).expanduser():
        from_main(lambda: refuse_if_used(output, config.resume))
    config, data = load_data(config, memory.data, tolerant)
    if with_digests:
        read_digests(data)
    if output and config.resume:
        data = as_resumed(data, output, read_state(output).notes.lost)
    if len(data.unreadable) == len(data.questions):
        raise UserError(f"None of the images can be read: {next(iter(data.unreadable.values()))}.")
    logger.info("%s%s", "This is the demo, on generated shapes. " * (config.data == "demo"), data.description)

    adapter, dtype = (
        find_adapter(config.adapter) if config.adapter else None,
        resolve_dtype(config.dtype, world().device),
    )
    if adapter:
        check_base(adapter, config.model)
    if model := memory.model:
        dtype = str(model.module.dtype).removeprefix("torch.")
        if config.dtype not in ("auto", dtype) or config.quantize or not is_local(config):
            raise UserError("A loaded model is used as it is, so dtype, quantize and engine cannot change it.")
        if adapter and model.has_adapter:
            raise UserError("The loaded model has an adapter already, so it cannot take adapter= too.")
    config = replace(config, dtype=cast(Any, dtype if dtype in ("float32", "bfloat16") else "auto"))
    model_config = base_of(model.module).config if model else load_config(config.model)
    if may_be_contrastive and is_contrastive(model_config):
        return config, data, None
    if not (config.max_pixels or config.resume or adapter) and _may_have_fine_print(data.questions):
        config = replace(config, max_pixels=family_of(model_config).fine_max_pixels)
    return config, data, prompter_of(config, model, memory.processor, adapter)


def _may_have_fine_print(questions: Sequence[Question]) -> bool:
    """Most pictures are larger than a tile, and are not just sorted into classes."""
    sizes = [image.pixels for question in questions for image in question.images]
    return 2 * sum(size > TILE for size in sizes) > len(sizes) and not is_class_list(questions)


def _outside_help(config: RunConfig, data: QuestionSet) -> tuple[dict[str, Teacher], dict[str, Row]]:
    return find_teachers(config, data.questions), answers_for(Path(config.answers), data) if config.answers else {}


def _sized_by_method(config: EvalConfig, traits: MethodTraits) -> EvalConfig:
    size, descriptions, chains = config.n, config.descriptions, config.chains
    fixed = 1 if traits.greedy else None
    if traits.descriptions:
        chains = chains if traits.chains else 1
        if size and not descriptions:
            descriptions = max(1, size // chains) if chains else math.gcd(size, traits.descriptions)
        descriptions = descriptions or traits.descriptions
        chains = chains or (max(1, size // descriptions) if size else traits.chains or 1)
        fixed = fixed or descriptions * chains
    if fixed and size not in (None, fixed):
        how = "gives one reply" if traits.greedy else f"makes {descriptions} descriptions x {chains} chains"
        raise UserError(f"--method {config.method} {how}, so --n cannot be {size}.")
    temperature, chains = (
        _unless_given(config.temperature, Sampling.temperature),
        chains if traits.chains else config.chains or 4,
    )
    return replace(
        config, n=fixed or size or LABELLING_SIZE, temperature=temperature, descriptions=descriptions, chains=chains
    )


def _can_rank(config: RunConfig) -> bool:
    return offers(config).ranks and not (config.reasoning or config.thinking or config.reader)


def _asking(
    config: AnyConfig, stated: Collection[str], data: QuestionSet, default: str, can_do_with_ranks: bool
) -> AnyConfig:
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
        ask = "names" if is_class_list(closed) and (len(closed) > 1 or config.choices) else "letters"
    return replace(config, ask="names" if not obstacle and (ask == "names" or longest > len(LETTERS)) else "letters")


def _voters(config: AnyConfig, questions: Sequence[Question], by_default: bool) -> tuple[AnyConfig, Panel]:
    """Those that apply to some question. `auto` stands for the built-in ones, if the run has them `by_default`."""

    def is_offered(voter: Voter) -> bool:
        return getattr(offers(config), traits_of(voter, VoterTraits).needs or "", True)

    listed = ",".join(config.consult) if isinstance(config.consult, list) else config.consult or "auto"
    names = [name for name in map(str.strip, listed.split(",")) if name not in ("", "none")]
    has_defaults = "auto" in names and (by_default or names[1:]) and not config.reader
    defaults = [name for name, voter in VOTERS.items() if has_defaults and is_offered(voter)]
    # Other wordings would undo the user's own instruction, and a direct answer is a guess where steps are needed.
    if config.instruction is not None or not _can_rank(config) or all(question.choices for question in questions):
        defaults = [name for name in defaults if name != WORDINGS]
    voters = {name: voter for name, voter in VOTERS.items() if name in names + defaults}
    voters |= {name: find_part(name, "--consult", VOTERS) for name in names if name != "auto"}
    for name, voter in voters.items():
        if not is_offered(voter):
            raise UserError(f"--consult {name} needs what the engine {config.engine} does not give. Use transformers.")
    panel = Panel(voters, wording_of(config), questions)
    panel.voters = {name: voters[name] for name in panel.used(questions)}
    return replace(config, consult=",".join(panel.voters) or "none"), panel


def _has_a_say(panel: Panel, teachers: Mapping[str, Teacher], data: QuestionSet) -> bool:
    """Whether open questions have another voter than the pool."""
    return bool(teachers or panel.used([question for question in data.questions if question.is_open]))


def _obstacle_to_exact(config: TrainConfig, traits: RewardTraits) -> str | None:
    needs = {
        "direct answers, without --reasoning, --thinking or --reader": _can_rank(config),
        "a reward that declares answer_only": traits.answer_only,
        **{f"--grpo.{name} to be left out": False for name in config.grpo if name.startswith(SAMPLING_FIELDS)},
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


def _bound(reward: Callable[..., Any], config: TrainConfig, data: QuestionSet) -> Reward:
    """Gold answers reach training only for a reward that takes `is_gold`. The run is then marked as a control."""

    def is_gold(question: Question, answer: str | None) -> bool:
        if question.id not in data.key:
            raise CannotWork(f"--reward {config.reward} needs answers, and question {question.id} has none.")
        return is_correct(answer, data.key[question.id])

    if "is_gold" in traits_of(reward, RewardTraits).takes and not data.key:
        is_gold(data.questions[0], None)
    return bind(reward, min_agreement=config.min_agreement, is_gold=is_gold)


def wording_of(config: RunConfig, closed: bool = False, opens: bool = False) -> Wording:
    return Wording(
        reasoning=bool(config.reasoning),
        max_new_tokens=config.max_new_tokens,
        prefill=not config.thinking,
        names=config.ask == "names",
        closed=closed and _can_rank(config),
        instruction=config.instruction,
        system=config.system or "",
        opens=opens and offers(config).ranks and not config.reader,
        classic=config.wording == "classic",
    )


def _pool(config: RunConfig, size: int) -> Pool:
    paths = [STANDARD] if config.paths == "auto" else parse_paths(config.paths, config.reuse, config.tokens)
    return Pool(size, paths, Sampling(config.temperature or 0.0, config.top_k, config.top_p), bool(config.rotate))


def _checked(plan: Plan[AnyConfig]) -> Plan[AnyConfig]:
    data, wording = plan.data, plan.wording
    if plan.prompter:
        check_depth(plan.pool.paths, plan.prompter.layer_count)
        plan.prompter.check((q.id, wording.chat(q)) for q in data.questions if q.id not in data.unreadable)
    if is_local(plan.config):
        device = plan.memory.model.module.device if plan.memory.model else world().device
        logger.info("The model runs on %s, in %s.", device, plan.config.dtype)
    if first := next((question for question in data.questions if question.choices), None):
        names = list(map(spoken, first.choices)) if wording.by_name(first) else first.choices
        logger.info("Options are asked by %s: %s.", plan.config.ask, some_of([repr(name[:80]) for name in names], 8))
    return plan
