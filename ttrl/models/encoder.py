"""The frozen image encoder, behind bounded caches in memory and on disk."""

import contextlib
import functools
import os
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
import safetensors
import safetensors.torch
import torch
import transformers
import xxhash
from cachetools import LRUCache
from torch import Tensor

from ttrl.data.images import Picture
from ttrl.models import digests
from ttrl.models.kernels import steady_attention
from ttrl.models.prompts import Prompter

CACHE_BYTES = 1 << 30
_CACHE_IMAGES = 80  # however large they are: a batch of 64 is asked several times over
_LAYOUT = 2  # raise it when a picture is decoded, or an entry laid out, in another way
_OURS = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}(?:\.[0-9a-f]{8})?")
_CHECK_BYTES = 8
_AFTER_EVICTION = 0.8  # of the limit, so that the folder is not listed at every write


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
    def __init__(self, model: Any, prompter: Prompter, store: "DiskCache | None" = None) -> None:
        self._model, self._prompter, self._store = model, prompter, store
        self.timing: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self.forget()

    def forget(self) -> None:
        """Call when the weights have changed: an adapter may reach into the vision tower."""
        self.cache: LRUCache[str, Encoding] = LRUCache(
            CACHE_BYTES, lambda one: min(one.nbytes, CACHE_BYTES / _CACHE_IMAGES)
        )
        self.__dict__.pop("_identity", None)

    def __call__(self, picture: Picture) -> Encoding:
        if picture.digest not in self.cache:
            self.cache[picture.digest] = self._fetch(picture)
        return self.cache[picture.digest]

    def _fetch(self, picture: Picture) -> Encoding:
        with self.timing():
            key = f"{self._identity}-{picture.digest}" if self._store else ""
            if not (tensors := self._store.read(key) if self._store else None):
                tensors = self._encode(picture)
                if self._store:
                    self._store.write(key, tensors)
        self._prompter.expansions[picture.digest] = bytes(tensors["expansion"].numpy()).decode()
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
    def _encode(self, picture: Picture) -> dict[str, Tensor]:
        # One image a call: its features then never depend on what shared its batch, so a resumed run sees the same.
        expansion, pixels = self._prompter.processed(picture)
        inputs = {name: value.to(self._model.device) for name, value in pixels.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._model.dtype)
        with steady_attention():
            output = self._model.model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return {
            "levels": torch.stack([_rows(level) for level in levels]),
            "look": output.last_hidden_state.float().flatten(0, -2).mean(0).cpu(),
            "expansion": torch.frombuffer(bytearray(expansion.encode()), dtype=torch.uint8),
        } | ({"grid": pixels["image_grid_thw"]} if "image_grid_thw" in pixels else {})


def _rows(features: Any) -> Tensor:
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in features])


def cache_folder() -> Path:
    return Path(os.environ.get("TTRL_CACHE") or platformdirs.user_cache_dir("ttrl")) / "encodings"


def _checksum(key: str, content: bytes) -> bytes:
    return xxhash.xxh3_64_digest(content, xxhash.xxh3_64_intdigest(key.encode()))


class DiskCache:
    """Shared by runs and processes; a lost entry only costs time. A key is the encoder's digest and the picture's."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._room = 0  # bytes that may be written before the folder is measured again

    def read(self, key: str) -> dict[str, Tensor] | None:
        try:
            stored = (self._folder / key).read_bytes()
        except OSError:
            return None
        if stored[:_CHECK_BYTES] != _checksum(key, content := stored[_CHECK_BYTES:]):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._folder / key)
        return safetensors.torch.load(content)

    def write(self, key: str, tensors: dict[str, Tensor]) -> None:
        content = safetensors.torch.save({name: tensor.contiguous().cpu() for name, tensor in tensors.items()})
        with contextlib.suppress(OSError):  # a full or read-only cache must not stop a run
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            partial = self._folder / f"{key}.{secrets.token_hex(4)}"
            partial.write_bytes(_checksum(key, content) + content)
            partial.replace(self._folder / key)
            self._room -= len(content)
            if self._room < 0:
                self._evict()

    def _evict(self) -> None:
        files = []
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another process may be evicting too
                if _OURS.fullmatch(path.name) and path.is_file():
                    status = path.stat()
                    files.append((status.st_mtime_ns, status.st_size, path))
        total = sum(size for _, size, _ in files)
        for _, size, path in sorted(files) if total > self._limit else ():
            if total > _AFTER_EVICTION * self._limit:
                path.unlink(missing_ok=True)
                total -= size
        self._room = min(self._limit - total, self._limit // 10)  # other processes write as well
