"""The paper's recipe as a `GRPOConfig`. Where the paper is silent, see docs/method.md."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trl import GRPOConfig

from ttrl.errors import UserError
from ttrl.processes import world

CHECKPOINTING_FIELDS = ("activation_checkpointing", "gradient_checkpointing")

RECIPE = {
    "learning_rate": 1e-5,
    "lr_scheduler_type": "constant_with_warmup",  # constant, unless warmup_steps is given
    "max_grad_norm": 1.0,
    "beta": 0.02,
    "loss_type": "grpo",
    "scale_rewards": "group",
    "bf16": False,  # the weights are already bf16 where the hardware has it, and LoRA must stay fp32
}


def build_arguments(
    overrides: Mapping[str, Any], folder: Path, group_size: int, temperature: float, seed: int, wandb: bool
) -> GRPOConfig:
    settings = RECIPE | {
        "output_dir": str(folder),
        "num_generations": group_size,
        "per_device_train_batch_size": group_size,  # a step for each question
        "temperature": temperature or 1.0,  # greedy layer paths are scored as the model stands
        "seed": seed,
        "use_cpu": world().device.type == "cpu",
        "num_train_epochs": 1,  # the schedule holds every epoch
        "shuffle_dataset": False,
        "save_strategy": "no",  # checkpoints follow the guard's checks
        "activation_checkpointing": False,  # done in `scoring`
        "pad_to_multiple_of": None,
        "dataloader_pin_memory": False,
        "ddp_broadcast_buffers": False,
        "ddp_find_unused_parameters": False,
        "logging_steps": 1,
        "report_to": ["wandb"] if wandb else "none",
        "log_completions": wandb,
        "log_multimodal": False,
        "num_completions_to_print": 0,
    }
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


def visit_count(arguments: GRPOConfig, questions: int, epochs: int) -> int:
    """Rounded up to whole batches: TRL would drop an incomplete one, so the next epoch fills it."""
    batch = arguments.generation_batch_size // arguments.num_generations
    if arguments.max_steps > 0:
        uses = arguments.steps_per_generation * arguments.num_iterations
        return batch * -(-arguments.max_steps * arguments.gradient_accumulation_steps // uses)
    return batch * -(-questions * epochs // batch)
