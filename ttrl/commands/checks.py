"""Refuses settings that cannot work together, before any data is read."""

from pathlib import Path

from ttrl.commands.engines import is_served, offers
from ttrl.config import EvalConfig, RunConfig, TrainConfig
from ttrl.errors import UserError
from ttrl.eval.methods import METHODS, Traits
from ttrl.eval.selectors import SELECTORS
from ttrl.models.paths import parse_paths
from ttrl.plugins import find_part, traits_of
from ttrl.rewards.functions import Traits as RewardTraits
from ttrl.runs.trust import secrets_in
from ttrl.training.recipe import SAMPLING_FIELDS

# Fields of GRPOConfig that would be ignored or would break a promise, by prefix.
_GRPO_REFUSED = {
    ("use_vllm", "vllm_"): "use --engine vllm",
    ("min_p", "repetition_", "generation_kwargs", "cache_impl", "use_transformers_"): "ttrl samples by itself",
    ("chat_template_kwargs",): "use --thinking",
    ("model_init_", "trust_remote_", "cast_lm_head", "use_liger", "torch_compile"): "ttrl loads and runs the model",
    ("fsdp", "deepspeed", "parallelism_"): "only DDP is supported",
    ("shuffle_dataset", "data_seed", "ignore_data_skip"): "the order of the questions follows --seed",
    ("save_", "resume_from", "load_best", "enable_jit"): "use --check_every and --resume",
    ("eval_", "do_eval"): "held-out questions are scored at the end, and must not steer the run",
    ("push_to_hub", "hub_", "log_completions_hub"): "upload adapter/ yourself",
    ("use_cpu",): "hide the GPUs with CUDA_VISIBLE_DEVICES",
}
_GRPO_HARMLESS = {"use_cpu": True, "use_vllm": False}


def _check_run(config: RunConfig, voters: int) -> None:
    if config.rollouts == "temperature" and (config.paths, config.reuse, config.tokens) != ("auto", "prompt", "all"):
        raise UserError("--paths, --reuse and --tokens are about layer reuse: add --rollouts arch.")
    if config.rollouts == "arch" and not offers(config).reuses_layers:
        raise UserError(
            f"The engine {config.engine} cannot reuse layers: with one KV cache for each attention module, a second "
            "pass would overwrite the first. Use --engine transformers, or --rollouts temperature."
        )
    if not is_served(config) and (config.vllm_url or config.vllm_args):
        raise UserError("--vllm_url and --vllm_args need --engine vllm.")
    secrets_in(config.vllm_args)
    if config.reader:
        find_part(config.reader, "--reader")
    if config.paths not in ("auto", "paper") and (count := len(parse_paths(config.paths))) > voters:
        raise UserError(f"With the standard path, --paths names {count}, and the pool holds {voters}. Raise --n.")


def check_training(config: TrainConfig, traits: RewardTraits) -> None:
    for prefixes, reason in _GRPO_REFUSED.items():
        for name, value in config.grpo.items():
            if name.startswith(prefixes) and _GRPO_HARMLESS.get(name, ...) != value:
                raise UserError(f"--grpo.{name} does not apply here: {reason}.")
    if (config.n or 0) < 2 or (config.votes or 0) < (config.n or 0):
        raise UserError("GRPO compares the rollouts of a group: --n must be at least 2, and --votes at least --n.")
    is_wide = config.gradient == "exact" or config.consult not in (None, "none") or config.teacher or config.otherwise
    if traits.frozen and is_wide and not config.resume:
        raise UserError("The vote is frozen already, so --reward frozen would be majority. Leave it out.")
    if config.loss == "sft" and (idle := [n for n in config.grpo if n.startswith(("beta", *SAMPLING_FIELDS))]):
        raise UserError(f"--grpo.{idle[0]} does not apply to --loss sft.")
    if "is_gold" in traits.takes and not traits.control:
        raise UserError("A reward that takes is_gold must declare that it is a control.")
    if traits.needs_certainty and not offers(config).measures_certainty:
        raise UserError(f"This reward needs every token's probability, which {config.engine} does not return.")
    _check_run(config, config.votes or 0)


def check_evaluation(config: EvalConfig) -> None:
    traits = traits_of(find_part(config.method, "--method", METHODS), Traits)
    find_part(config.selector, "--selector", SELECTORS)
    if not traits.varies and (config.rollouts == "arch" or config.rotate):
        raise UserError(
            f"--method {config.method} has no pool to vary. Use --method sc with --rollouts arch or --rotate."
        )
    if config.early_stop and not traits.stops_early:
        raise UserError("--early_stop needs --method sc.")
    if config.k and config.k > (config.n or 0) and not traits.open_ended:
        raise UserError(f"--k {config.k} is more than the {config.n} rollouts of a pool.")
    if config.imageclef and (config.repair == "none" or config.otherwise):
        raise UserError("--imageclef needs a letter for every question, so leave out --repair none and --otherwise.")
    if config.prm_system_prompt and not Path(config.prm_system_prompt).expanduser().is_file():
        raise UserError(f"--prm_system_prompt {config.prm_system_prompt[:80]} is not a file.")
    if is_served(config) and config.quantize:
        raise UserError("--quantize does not reach a vLLM server. Serve a quantised checkpoint instead.")
    _check_run(config, config.n or 0)
