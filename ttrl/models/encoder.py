"""The frozen image encoder, behind a bounded cache."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ttrl.data.images import Picture
from ttrl.lru import Lru
from ttrl.models.prompts import Prompter

CACHE_BYTES = 1 << 30


@dataclass(frozen=True)
class Encoding:
    features: Tensor  # [tokens, hidden]
    deepstack: tuple[Tensor, ...]  # Qwen3-VL adds these after its first layers
    grid: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.features.nbytes * (1 + len(self.deepstack))


class ImageEncoder:
    def __init__(self, model: Any, prompter: Prompter) -> None:
        self._model = model
        self._prompter = prompter
        self.cache: Lru[Encoding] = Lru(CACHE_BYTES, lambda encoding: encoding.nbytes)

    def __call__(self, picture: Picture) -> Encoding:
        return self.cache.get(picture.digest, lambda: self._encode(picture))

    @torch.no_grad()
    def _encode(self, picture: Picture) -> Encoding:
        # One image a call: its features then never depend on what shared its batch, so a resumed run sees the same.
        pixels = self._prompter.pixels(picture)
        inputs = {name: value.to(self._model.device) for name, value in pixels.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._model.dtype)
        output = self._model.model.get_image_features(**inputs, return_dict=True)
        deepstack = tuple(_rows(level) for level in getattr(output, "deepstack_features", None) or ())
        return Encoding(_rows(output.pooler_output), deepstack, pixels.get("image_grid_thw"))


def _rows(features: Any) -> Tensor:
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in features])
