"""The frozen image encoder, behind bounded caches in memory and on disk."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
import xxhash
from torch import Tensor

from ttrl.data.images import Picture
from ttrl.lru import Lru
from ttrl.models import digests
from ttrl.models.attention import steady_attention
from ttrl.models.prompts import Prompter
from ttrl.models.store import Store

CACHE_BYTES = 1 << 30
_CACHE_IMAGES = 80  # however large they are: a batch of 64 is asked several times over
_LAYOUT = 2  # raise it when a picture is decoded, or an entry laid out, in another way


@dataclass(frozen=True)
class Encoding:
    features: Tensor  # [tokens, hidden]
    deepstack: tuple[Tensor, ...]  # Qwen3-VL adds these after its first layers
    grid: Tensor | None
    look: Tensor  # the vision tower's mean output, which is close for photos that look alike

    @property
    def nbytes(self) -> int:
        return self.features.nbytes * (1 + len(self.deepstack))


class ImageEncoder:
    def __init__(self, model: Any, prompter: Prompter, store: Store | None = None) -> None:
        self._model, self._prompter, self._store = model, prompter, store
        self.timing: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self.forget()

    def forget(self) -> None:
        """Call when the weights have changed: an adapter may reach into the vision tower."""
        self.cache: Lru[Encoding] = Lru(CACHE_BYTES, lambda encoding: encoding.nbytes, _CACHE_IMAGES)
        self.__dict__.pop("_identity", None)

    def __call__(self, picture: Picture) -> Encoding:
        return self.cache.get(picture.digest, lambda: self._fetch(picture))

    def _fetch(self, picture: Picture) -> Encoding:
        with self.timing():
            key = f"{self._identity}-{picture.digest}" if self._store else ""
            if not (tensors := self._store.read(key) if self._store else None):
                tensors = self._encode(picture)
                if self._store:
                    self._store.write(key, tensors)
        self._prompter.expansions.put(picture.digest, bytes(tensors["expansion"].numpy()).decode())
        features, *deepstack = tensors["levels"].to(self._model.device)
        return Encoding(features, tuple(deepstack), tensors.get("grid"), tensors["look"])

    @functools.cached_property
    def _identity(self) -> str:
        """All that an encoding depends on, the picture apart."""
        model, prompter = self._model, self._prompter
        processing = prompter.processor.to_json_string(), prompter.max_pixels, prompter.image_settings
        settings = _LAYOUT, transformers.__version__, model.device.type, model.config.vision_config, processing
        digest = xxhash.xxh3_128(repr(settings).encode())
        decoder = model.get_submodule(prompter.family.decoder)
        elsewhere = {id(part) for part in (*decoder.modules(), *model.get_output_embeddings().modules())}
        for part in (part for part in model.modules() if id(part) not in elsewhere):
            digest.update(repr([getattr(part, name, None) for name in ("scaling", "_active_adapter")]).encode())
            digest.update(bytes([bool(getattr(part, "_disable_adapters", False))]))
            digest.update(digests.of_tensors(part.parameters(recurse=False)).encode())
        return digest.hexdigest()

    @torch.no_grad()
    @steady_attention()
    def _encode(self, picture: Picture) -> dict[str, Tensor]:
        # One image a call: its features then never depend on what shared its batch, so a resumed run sees the same.
        expansion, pixels = self._prompter.processed(picture)
        inputs = {name: value.to(self._model.device) for name, value in pixels.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._model.dtype)
        output = self._model.model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return {
            "levels": torch.stack([_rows(level) for level in levels]),
            "look": output.last_hidden_state.float().flatten(0, -2).mean(0).cpu(),
            "expansion": torch.frombuffer(bytearray(expansion.encode()), dtype=torch.uint8),
        } | ({"grid": pixels["image_grid_thw"]} if "image_grid_thw" in pixels else {})


def _rows(features: Any) -> Tensor:
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in features])
