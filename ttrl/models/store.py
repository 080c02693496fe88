"""Image encodings on disk, shared by runs and by processes. Losing one only costs the time to make it again."""

import contextlib
import os
import re
import secrets
from pathlib import Path

import platformdirs
import safetensors
import safetensors.torch
import xxhash
from torch import Tensor

_OURS = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}(?:\.[0-9a-f]{8})?")
_CHECK_BYTES = 8
_AFTER_EVICTION = 0.8  # of the limit, so that the folder is not listed at every write


def cache_folder() -> Path:
    return Path(os.environ.get("TTRL_CACHE") or platformdirs.user_cache_dir("ttrl")) / "encodings"


def _checksum(key: str, content: bytes) -> bytes:
    return xxhash.xxh3_64_digest(content, xxhash.xxh3_64_intdigest(key.encode()))


class Store:
    """A key is two digests: the encoder's and the picture's."""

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
