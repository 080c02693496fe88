"""Fills in the defaults that depend on other settings, and refuses settings that cannot work together."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ttrl.config import EvalConfig, RunConfig, TrainConfig
from ttrl.errors import UserError
from ttrl.rollouts.paths import parse_paths

Config = TypeVar("Config")
Run = TypeVar("Run", bound=RunConfig)

_AT_LEAST_ONE = (
    "limit subset n max_pixels max_prompt_tokens max_new_tokens batch_size threads adapt epochs votes check_every "
    "lora_rank lora_alpha k descriptions description_tokens chains beam_width beam_branches beam_depth step_tokens"
)
_RANGES = dict.fromkeys(_AT_LEAST_ONE.split(), (1, float("inf"))) | {
    "seed": (0, 2**31),
    "top_k": (0, float("inf")),
    "top_p": (1e-6, 1),
    "temperature": (0, 100),
    "min_agreement": (0, 1),
    "lora_dropout": (0, 0.99),
}
_LOCAL_PATHS = ("source", "image_root", "model", "adapter", "prm", "prm_system_prompt", "data")

# Fields of GRPOConfig that mean the same as one of ours.
_GRPO_ALIASES = {
    "num_generations": "n",
    "num_train_epochs": "epochs",
    "max_completion_length": "max_new_tokens",
    "output_dir": "output",
    "save_steps": "check_every",
    **{name: name for name in ("temperature", "top_k", "top_p", "seed")},
}
# Fields that would be ignored or would break a promise, by prefix.
_GRPO_REFUSED = {
    ("use_vllm", "vllm_"): "use --engine vllm",
    ("min_p", "repetition_", "generation_kwargs", "cache_impl", "use_transformers_"): "ttrl samples by itself",
    ("chat_template_kwargs",): "use --thinking",
    ("model_init_", "trust_remote_", "cast_lm_head", "use_liger", "torch_compile"): "ttrl loads and runs the model",
    ("fsdp", "deepspeed", "parallelism_"): "only DDP is supported",
    ("shuffle_dataset", "data_seed", "ignore_data_skip"): "the order of the questions follows --seed",
    ("save_", "resume_from", "load_best", "enable_jit"): "use --check_every and --resume",
    ("eval_", "do_eval"): "held-out questions are scored at the end, and must not steer the run",
    ("push_to_hub", "hub_"): "upload adapter/ yourself",
    ("use_cpu",): "hide the GPUs with CUDA_VISIBLE_DEVICES",
}
_GRPO_HARMLESS = {"use_cpu": True, "use_vllm": False}


def check_ranges(config: Config) -> Config:
    for name, (lowest, highest) in _RANGES.items():
        value = getattr(config, name, None)
        if value is not None and not lowest <= value <= highest:
            bounds = f"at least {lowest}" if highest == float("inf") else f"from {lowest} to {highest}"
            raise UserError(f"--{name} must be {bounds}, not {value}.")
    return config


def _resolve_shared(config: Run) -> Run:
    check_ranges(config)
    if config.resume and not config.output:
        raise UserError("--resume true needs --output, the folder of the run.")
    if config.rollouts == "temperature" and (config.paths, config.reuse, config.tokens) != ("auto", "prompt", "all"):
        raise UserError("--paths, --reuse and --tokens are about layer reuse: add --rollouts arch.")
    if config.rollouts == "arch" and config.engine == "vllm":
        raise UserError(
            "vLLM cannot reuse layers: it keeps one KV cache for each attention module, so a second pass would "
            "overwrite the first. Use --engine transformers, or --rollouts temperature."
        )
    if config.engine != "vllm" and (config.vllm_url or config.vllm_args):
        raise UserError("--vllm_url and --vllm_args need --engine vllm.")
    if config.engine == "vllm" and config.quantize and isinstance(config, EvalConfig):
        raise UserError("--quantize does not reach a vLLM server. Serve a quantised checkpoint instead.")
    if config.paths not in ("auto", "paper"):
        size, paths = getattr(config, "votes", None) or config.n or 0, parse_paths(config.paths)
        if len(paths) > size:
            raise UserError(
                f"With the standard path, --paths names {len(paths)}, and the pool holds {size}. Raise --n."
            )
    changes: dict[str, Any] = {}
    for name in _LOCAL_PATHS:  # so that config.yaml works from any directory
        if (value := getattr(config, name, None)) and Path(value).expanduser().exists():
            changes[name] = str(
                Path(value).expanduser().resolve() if name != "data" else Path(value).expanduser().absolute()
            )
    modes = {"online": "online", "disabled": "off"}
    return replace(config, wandb=config.wandb or modes.get(os.environ.get("WANDB_MODE", ""), "offline"), **changes)  # type: ignore[arg-type]


def resolve_training(config: TrainConfig) -> TrainConfig:
    grpo = dict(config.grpo)
    ours = {_GRPO_ALIASES[name]: grpo.pop(name) for name in list(grpo) if name in _GRPO_ALIASES}
    for name in ("epochs", "check_every"):
        if name in ours:
            if ours[name] != int(ours[name]):
                raise UserError(f"--{name} takes a whole number, not {ours[name]}.")
            ours[name] = int(ours[name])
    for prefixes, reason in _GRPO_REFUSED.items():
        for name, value in grpo.items():
            if name.startswith(prefixes) and _GRPO_HARMLESS.get(name, ...) != value:
                raise UserError(f"--grpo.{name} does not apply here: {reason}.")
    config = replace(config, grpo=grpo, **ours)
    size = 6 if config.n is None else config.n
    rotate = config.rotate is not False
    balance = rotate if config.balance is None else config.balance
    config = replace(
        config, n=size, votes=size if config.votes is None else config.votes, rotate=rotate, balance=balance
    )
    if size < 2 or (config.votes or 0) < size:
        raise UserError("GRPO compares the rollouts of a group: --n must be at least 2, and --votes at least --n.")
    if config.reward == "certainty" and config.engine == "vllm":
        raise UserError("--reward certainty needs every token's probability, which vLLM does not return.")
    return _resolve_shared(config)


def resolve_evaluation(config: EvalConfig) -> EvalConfig:
    method = config.method
    descriptions = config.descriptions
    if descriptions is None:
        descriptions = {"describe": 4, "prm-bas": 2}.get(method)
    fixed = {"zero-shot": 1, "cot": 1, "describe": (descriptions or 0) * config.chains, "prm-bas": descriptions}.get(
        method
    )
    reasons = {"zero-shot": False, "cot": True, "describe": True, "prm-bas": True}.get(method, config.reasoning)
    size = fixed or (9 if config.n is None else config.n)  # for the other methods, --n is not theirs to follow
    config = replace(config, n=size, descriptions=descriptions, reasoning=reasons, rotate=bool(config.rotate))
    if method in ("zero-shot", "cot", "beam") and (config.rollouts == "arch" or config.rotate):
        raise UserError(f"--method {method} has no pool to vary. Use --method sc with --rollouts arch or --rotate.")
    if config.early_stop and method != "sc":
        raise UserError("--early_stop needs --method sc.")
    if config.k and config.k > size and method != "prm-bas":
        raise UserError(f"--k {config.k} is more than the {size} rollouts of a pool.")
    if config.imageclef and config.repair == "none":
        raise UserError("--imageclef needs a letter for every question, so --repair cannot be none.")
    if config.prm_system_prompt and not Path(config.prm_system_prompt).expanduser().is_file():
        raise UserError(f"--prm_system_prompt {config.prm_system_prompt[:80]} is not a file.")
    return _resolve_shared(config)
