"""The paper's recipe as a `GRPOConfig`. Where the paper is silent, see docs/method.md."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ttrl.errors import UserError
from ttrl.plugins import traits_of
from ttrl.processes import PATIENCE, world
from ttrl.rewards.functions import Reward, Traits
from ttrl.rewards.panel import Panel

if TYPE_CHECKING:
    from trl import GRPOConfig

PAPER_RATE = 1e-5
# Fields of GRPOConfig, by prefix, that only a sampled gradient heeds.
SAMPLING_FIELDS = (
    *("loss_type", "scale_rewards", "num_iterations", "steps_per_generation", "generation_batch_size", "epsilon"),
    *("delta", "sapo_", "vespo_", "importance_sampling", "reward_weights", "multi_objective", "mask_truncated"),
    *("top_entropy", "entropy_", "use_adaptive_entropy", "off_policy", "use_bias_correction", "log_completions"),
)
CHECKPOINTING_FIELDS = ("activation_checkpointing", "gradient_checkpointing")
STEP_FIELDS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps"),
    *("generation_batch_size", "steps_per_generation", "num_iterations"),
)
# TRL checks these only at the first step.
_WORDS = {
    "loss_type": ("grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo", "vespo"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    "scale_rewards": ("group", "batch", "none", "True", "False"),
    "importance_sampling_level": ("token", "sequence"),
}

RECIPE = {
    "learning_rate": PAPER_RATE,
    "lr_scheduler_type": "constant_with_warmup",  # constant, unless warmup_steps is given
    "max_grad_norm": 1.0,
    "beta": 0.02,
    "loss_type": "grpo",
    "scale_rewards": "group",
    "bf16": False,  # the weights are already bf16 where the hardware has it, and LoRA must stay fp32
}


@dataclass(frozen=True)
class Recipe:
    reward: Reward
    size: int = 6  # of a group
    epochs: int = 3
    questions_per_step: int = 1  # across all processes
    exact: bool = False  # take GRPO's expected gradient, in place of sampling it
    sft: bool = False  # cross-entropy on the rewarded answers, in place of GRPO
    panel: Panel | None = None  # holds the vote before the steps. Without one, each pool votes at its visit
    answers: Mapping[str, str] = field(default_factory=dict)  # that the user gave
    gold: Mapping[str, str] = field(default_factory=dict)  # for the gold control alone
    revote: bool = False  # hold the vote anew in each epoch
    balance: bool = False
    preflight: bool = True
    guard: bool = True
    check_every: int = 20
    temperature: float = 0.6
    seed: int = 0
    wandb: bool = False
    grpo: Mapping[str, Any] = field(default_factory=dict)  # fields of GRPOConfig, over the paper's

    @property
    def traits(self) -> Traits:
        return traits_of(self.reward, Traits)

    @property
    def checkpointing(self) -> bool | None:
        return next((self.grpo[name] for name in CHECKPOINTING_FIELDS if name in self.grpo), None)


def build_arguments(recipe: Recipe, folder: Path) -> "GRPOConfig":
    from trl import GRPOConfig  # slow, and only training needs it

    overrides, group_size = recipe.grpo, recipe.size
    world()  # so that the process group is ours, with its long timeout
    settings = RECIPE | {
        "output_dir": str(folder),
        "num_generations": group_size,
        "per_device_train_batch_size": group_size * -(-recipe.questions_per_step // world().num_processes),
        "temperature": recipe.temperature or 1.0,  # greedy layer paths are scored as the model stands
        "seed": recipe.seed,
        "use_cpu": world().device.type == "cpu",
        "num_train_epochs": 1,  # the schedule holds every epoch
        "shuffle_dataset": False,
        "save_strategy": "no",  # checkpoints follow the guard's checks
        "activation_checkpointing": False,  # done in `run_layers`
        "router_aux_loss_coef": 0.0,  # the adapter leaves a mixture's router alone
        "pad_to_multiple_of": None,
        "dataloader_pin_memory": False,
        "ddp_broadcast_buffers": False,
        "ddp_find_unused_parameters": False,
        "ddp_timeout": int(PATIENCE.total_seconds()),
        "logging_steps": 1,
        "report_to": ["wandb"] if recipe.wandb else "none",
        "log_completions": recipe.wandb and not recipe.exact,
        "log_multimodal": False,
        "num_completions_to_print": 0,
    }
    if recipe.exact:
        settings["lr_scheduler_type"] = "linear"
    if recipe.sft:
        settings |= {"beta": 0.0, "temperature": 1.0}
    for name in STEP_FIELDS:
        if overrides.get(name) is not None and overrides[name] < 1:
            raise UserError(f"--grpo.{name} must be at least 1, not {overrides[name]}.")
    for name, known in _WORDS.items():
        if str(overrides.get(name, known[0])) not in known:
            raise UserError(f"--grpo.{name} is one of {', '.join(known)}, not {overrides[name]!r}.")
    try:
        arguments = GRPOConfig(**settings | {k: v for k, v in overrides.items() if k not in CHECKPOINTING_FIELDS})
    except ValueError as error:
        raise UserError(f"--grpo: {error}") from error
    rows = arguments.per_device_train_batch_size * arguments.steps_per_generation
    if rows % group_size:
        raise UserError(
            f"Each process must hold whole groups, and per_device_train_batch_size x gradient_accumulation_steps "
            f"is {rows}, which is no multiple of --n {group_size}."
        )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # a lone process that sees several GPUs would else use DataParallel
    return arguments


def batch_size(arguments: "GRPOConfig", recipe: Recipe) -> int:
    """The questions that are rolled out together, on all processes. TRL's own fields may size a step, too."""
    is_given = any(name in recipe.grpo for name in STEP_FIELDS)
    return arguments.generation_batch_size // arguments.num_generations if is_given else recipe.questions_per_step


def visit_count(arguments: "GRPOConfig", recipe: Recipe, questions: int) -> int:
    """Rounded up to whole batches: TRL would drop an incomplete one, so the next epoch fills it."""
    batch = batch_size(arguments, recipe)
    if arguments.max_steps > 0:
        uses = arguments.steps_per_generation * arguments.num_iterations
        return batch * -(-arguments.max_steps * arguments.gradient_accumulation_steps // uses)
    return batch * -(-questions * recipe.epochs // batch)
