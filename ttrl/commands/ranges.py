"""The range of each numeric setting."""

from typing import TypeVar

from ttrl.errors import UserError

Config = TypeVar("Config")

_AT_LEAST_ONE = (
    "limit subset n max_pixels max_prompt_tokens max_new_tokens batch_size threads adapt epochs votes check_every "
    "lora_rank lora_alpha k descriptions description_tokens chains beam_width beam_branches beam_depth step_tokens"
)
_RANGES = dict.fromkeys(_AT_LEAST_ONE.split(), (1, float("inf"))) | {
    **dict.fromkeys(("top_k", "cache_gb", "learning_rate"), (0, float("inf"))),
    "seed": (0, 2**31),
    "top_p": (1e-6, 1),
    "temperature": (0, 100),
    "min_agreement": (0, 1),
    "lora_dropout": (0, 0.99),
}


def check_ranges(config: Config) -> Config:
    for name, (lowest, highest) in _RANGES.items():
        value = getattr(config, name, None)
        if value is not None and not lowest <= value <= highest:
            bounds = f"at least {lowest}" if highest == float("inf") else f"from {lowest} to {highest}"
            raise UserError(f"--{name} must be {bounds}, not {value}.")
    return config
