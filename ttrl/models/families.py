"""All that differs between model families."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ttrl.errors import UserError


def _smolvlm_budget(image_processor: Any, max_pixels: int) -> dict[str, Any]:
    tile = image_processor.max_image_size["longest_edge"]
    tiles_per_side = max(1, math.isqrt(max_pixels) // tile)
    return {"do_image_splitting": tiles_per_side > 1, "size": {"longest_edge": tile * tiles_per_side}}


def _internvl_budget(image_processor: Any, max_pixels: int) -> dict[str, Any]:
    tiles = max(1, max_pixels // (image_processor.size["height"] * image_processor.size["width"]))
    return {"crop_to_patches": tiles > 1, "max_patches": min(tiles, image_processor.max_patches)}


def _qwen_limit(image_processor: Any, max_pixels: int) -> dict[str, Any]:
    size = image_processor.size
    return {"size": {"shortest_edge": min(size["shortest_edge"], max_pixels), "longest_edge": max_pixels}}


@dataclass(frozen=True)
class Family:
    name: str
    decoder: str = "model.language_model"
    sees_images: bool = True
    default_max_pixels: int = 1_003_520
    # Processors that tile enlarge an image first, so shrinking it is not enough to keep them within the budget.
    image_settings: Callable[[Any, int], dict[str, Any]] = lambda _processor, _max_pixels: {}
    # What holds a processor of the other kind to the budget, where ttrl is not there to shrink the image.
    image_limit: Callable[[Any, int], dict[str, Any]] = lambda _processor, _max_pixels: {}
    grid_positions: bool = False  # M-RoPE: an image token has a row and a column
    images_attend_both_ways: bool = False


_SMOLVLM = Family("SmolVLM", "model.text_model", default_max_pixels=512 * 512, image_settings=_smolvlm_budget)
TEXT = Family("text", "model", sees_images=False)
FAMILIES = {
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
    "qwen2_5_vl": Family("Qwen2.5-VL", image_limit=_qwen_limit, grid_positions=True),
    "qwen3_vl": Family("Qwen3-VL", image_limit=_qwen_limit, grid_positions=True),
    "qwen3_5": Family("Qwen3.5", image_limit=_qwen_limit, grid_positions=True),
    "internvl": Family("InternVL3 (-hf)", default_max_pixels=12 * 448 * 448, image_settings=_internvl_budget),
    "gemma3": Family("Gemma 3", images_attend_both_ways=True),
}


def unknown_layout(config: Any, reason: str) -> UserError:
    names = ", ".join(dict.fromkeys(family.name for family in FAMILIES.values()))
    return UserError(
        f"Unknown model layout {config.model_type!r}: {reason}. Supported: {names}, and Llama-like text models."
    )


def family_of(config: Any) -> Family:
    if is_contrastive(config):
        raise UserError("A contrastive model writes no replies. Give it to `predict`, or as a --teacher.")
    if config.model_type in FAMILIES:
        return FAMILIES[config.model_type]
    if hasattr(config, "vision_config") or getattr(config, "is_encoder_decoder", False):
        raise unknown_layout(config, "it is not one of the known families")
    return TEXT


def is_contrastive(config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES

    return config.model_type in MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES
