"""The frozen image encoder, behind bounded caches in memory and on disk."""

import contextlib
import functools
import os
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import platformdirs
import safetensors
import safetensors.torch
import threadpoolctl
import torch
import transformers
import xxhash
from cachetools import LRUCache
from torch import Tensor

from ttrl.data.images import Picture
from ttrl.models import digests
from ttrl.models.families import FAMILIES
from ttrl.models.kernels import Swaps, attend_in_windows, packed_for_inference, steady_attention, swapped
from ttrl.models.limits import limits_of
from ttrl.models.prompts import Prompter

CACHE_BYTES = 1 << 30
_CACHE_IMAGES = 80  # however large they are: a batch of 64 is asked several times over
_MOST_THREADS = 16
_LAYOUT = 3  # raise it when a picture is decoded, or an entry laid out, in another way
_OURS = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}(?:\.[0-9a-f]{8})?")
_CHECK_BYTES = 8
_AFTER_EVICTION = 0.8  # of the limit, so that the folder is not listed at every write
Tensors = dict[str, Tensor]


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
    """Threads read pictures ahead of the model, and write the disk cache behind it."""

    def __init__(self, model: Any, prompter: Prompter, store: "DiskCache | None" = None) -> None:
        self._model, self._prompter, self._store = model, prompter, store
        self.timing: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self._limits = limits_of(model.device)
        if prompter.family not in FAMILIES.values():  # the check at loading tries a single picture
            self._limits = replace(self._limits, images=1)
        self._threads = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1), initializer=_work_serially)
        self.forget()

    def forget(self) -> None:
        """Call when the weights have changed: an adapter may reach into the vision tower."""
        self.cache: LRUCache[str, Encoding] = LRUCache(
            CACHE_BYTES, lambda one: min(one.nbytes, CACHE_BYTES / _CACHE_IMAGES)
        )
        self.expect(())
        for name in ("_identity", "_faster"):
            self.__dict__.pop(name, None)

    def close(self) -> None:
        self._threads.shutdown()

    def expect(self, pictures: Iterable[Picture]) -> None:
        """The pictures that will be asked for, in about this order."""
        self._coming = iter(pictures)
        self._ahead: dict[Picture, Future[Tensors]] = {}
        self._read_ahead()

    def _read_ahead(self) -> None:
        new = (one for one in self._coming if one.known_digest not in self.cache and one not in self._ahead)
        for picture in islice(new, self._limits.questions + self._limits.images - len(self._ahead)):
            self._ahead[picture] = self._threads.submit(self._read, picture, self._identity)

    def __call__(self, picture: Picture) -> Encoding:
        waiting = self._ahead.pop(picture, None)
        if picture.digest not in self.cache:
            with self.timing():
                self._read_ahead()
                self._fetch(picture, waiting.result() if waiting else self._read(picture, self._identity))
        return self.cache[picture.digest]

    def _read(self, picture: Picture, identity: str) -> Tensors:
        """Its encoding if the disk has that, and else the vision tower's inputs."""
        if self._store and (stored := self._store.read(f"{identity}-{picture.digest}")):
            return stored
        expansion, pixels = self._prompter.process(picture.load(self._prompter.max_pixels))
        pixels["pixel_values"] = pixels["pixel_values"].to(self._model.dtype)
        return pixels | {"expansion": torch.frombuffer(bytearray(expansion.encode()), dtype=torch.uint8)}

    def _fetch(self, picture: Picture, first: Tensors) -> None:
        """With it go the next pictures that have the same shapes."""
        batch = {picture: first}
        if "levels" not in first:
            for other, read in islice(list(self._ahead.items()), self._limits.images - 1):
                if not read.exception() and _shapes(read.result()) == _shapes(first):
                    batch[other] = self._ahead.pop(other).result()
            batch = dict(zip(batch, self._encode(list(batch.values())), strict=True))
        for one, tensors in reversed(batch.items()):
            if self._store and "levels" not in first:
                self._threads.submit(self._store.write, f"{self._identity}-{one.digest}", tensors)
            self._prompter.expansions[one.digest] = bytes(tensors["expansion"].numpy()).decode()
            features, *deepstack = tensors["levels"].to(self._model.device)
            self.cache[one.digest] = Encoding(features, tuple(deepstack), tensors.get("grid"), tensors["look"])

    @functools.cached_property
    def _faster(self) -> Swaps:
        windowed = (part for part in self._tower() if type(part).__name__ == "Qwen2_5_VLVisionAttention")
        return packed_for_inference(self._tower()) | {part: partial(attend_in_windows, part) for part in windowed}

    def _tower(self) -> list[Any]:
        decoder = self._model.get_decoder()
        elsewhere = {id(part) for part in (*decoder.modules(), *self._model.get_output_embeddings().modules())}
        return [part for part in self._model.modules() if id(part) not in elsewhere]

    @functools.cached_property
    def _identity(self) -> str:
        """All that an encoding depends on, the picture apart."""
        if not self._store:
            return ""
        model, prompter = self._model, self._prompter
        processing = prompter.processor.to_json_string(), prompter.max_pixels, prompter.image_settings
        settings = _LAYOUT, transformers.__version__, model.device.type, model.config.vision_config, processing
        digest = xxhash.xxh3_128(repr(settings).encode())
        for part in self._tower():
            digest.update(repr([getattr(part, name, None) for name in ("scaling", "_active_adapter")]).encode())
            digest.update(bytes([bool(getattr(part, "_disable_adapters", False))]))
            digest.update(digests.of_tensors(part.parameters(recurse=False)).encode())
        return digest.hexdigest()

    @torch.no_grad()
    def _encode(self, pictures: Sequence[Tensors]) -> list[Tensors]:
        names, count = pictures[0].keys() - {"expansion"}, len(pictures)
        inputs = {name: torch.cat([one[name].to(self._model.device) for one in pictures]) for name in names}
        with steady_attention(), swapped(self._faster):
            output = self._model.model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = torch.stack([_rows(level) for level in levels]).chunk(count, 1)
        looks = _rows(output.last_hidden_state).float().unflatten(0, (count, -1)).mean(1).cpu()
        return [
            {"levels": own.clone(), "look": look, "expansion": one["expansion"]}
            | ({"grid": one["image_grid_thw"]} if "image_grid_thw" in one else {})
            for one, own, look in zip(pictures, features, looks, strict=True)
        ]


def _work_serially() -> None:
    """Else each reader keeps an OpenMP team; and with more threads than cores, OpenMP sleeps between operations."""
    torch.get_num_threads()  # torch sets a thread's count at its first call
    threadpoolctl.threadpool_limits(1, "openmp")  # for this thread alone, unlike `torch.set_num_threads`


def _shapes(tensors: Tensors) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _rows(features: Any) -> Tensor:
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])


def cache_folder() -> Path:
    return Path(os.environ.get("TTRL_CACHE") or platformdirs.user_cache_dir("ttrl")) / "encodings"


def _checksum(key: str, content: bytes) -> bytes:
    return xxhash.xxh3_64_digest(content, xxhash.xxh3_64_intdigest(key.encode()))


class DiskCache:
    """Shared by runs and processes; a lost entry only costs time. A key is the encoder's digest and the picture's."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._room = 0  # bytes that may be written before the folder is measured again
        self._used, self._used_bytes = set[str](), 0  # the entries of this run

    def _note(self, key: str, size: int) -> None:
        self._used_bytes += size * (key not in self._used)
        self._used.add(key)

    def read(self, key: str) -> Tensors | None:
        try:
            stored = (self._folder / key).read_bytes()
        except OSError:
            return None
        if stored[:_CHECK_BYTES] != _checksum(key, content := stored[_CHECK_BYTES:]):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._folder / key)
        self._note(key, len(stored))
        return safetensors.torch.load(content)

    def write(self, key: str, tensors: Tensors) -> None:
        # Any more would evict this run's first entries, and a second pass over its photos would then find none.
        self._note(key, sum(tensor.nbytes for tensor in tensors.values()))
        if self._used_bytes > _AFTER_EVICTION * self._limit:
            return
        content = safetensors.torch.save({name: tensor.contiguous().cpu() for name, tensor in tensors.items()})
        with contextlib.suppress(OSError):  # a full or read-only cache must not stop a run
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            draft = self._folder / f"{key}.{secrets.token_hex(4)}"
            draft.write_bytes(_checksum(key, content) + content)
            draft.replace(self._folder / key)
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
