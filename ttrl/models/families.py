"""All that differs between model families."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ttrl.errors import UserError

TILE = 512 * 512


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
    sees_images: bool = True
    default_max_pixels: int = 1_003_520
    fine_max_pixels: int | None = None  # for pictures that may have fine print, if the default is too few
    # Processors that tile enlarge an image first, so shrinking it is not enough to keep them within the budget.
    image_settings: Callable[[Any, int], dict[str, Any]] = lambda _processor, _max_pixels: {}
    # What holds a processor of the other kind to the budget, where ttrl is not there to shrink the image.
    image_limit: Callable[[Any, int], dict[str, Any]] = lambda _processor, _max_pixels: {}
    grid_positions: bool = False  # M-RoPE: an image token has a row and a column
    images_attend_both_ways: bool = False


_SMOLVLM = Family("SmolVLM", default_max_pixels=TILE, fine_max_pixels=4 * TILE, image_settings=_smolvlm_budget)
_QWEN = Family("Qwen", image_limit=_qwen_limit, grid_positions=True)
TEXT = Family("text", sees_images=False)
FAMILIES = {
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
    "internvl": Family("InternVL3 (-hf)", default_max_pixels=12 * 448 * 448, image_settings=_internvl_budget),
    "gemma3": Family("Gemma 3", images_attend_both_ways=True),
}


def family_of(config: Any) -> Family:
    if is_contrastive(config):
        raise UserError("A contrastive model writes no replies. Give it to `predict`, or as a --teacher.")
    if config.model_type in FAMILIES:
        return FAMILIES[config.model_type]
    if getattr(config, "is_encoder_decoder", False):
        raise UserError(f"{config.model_type} has an encoder and a decoder. ttrl needs a model that continues a chat.")
    if not hasattr(config, "vision_config"):
        return TEXT
    # A guess, which the check at loading bears out or not.
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return Family(config.model_type, grid_positions="mrope_section" in rope)


def layers_of(model: Any) -> Any:
    """The decoder's layers: its longest list of modules."""
    return max((part for part in model.get_decoder().children() if hasattr(part, "append")), key=len)


def is_contrastive(config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES

    return config.model_type in MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES
