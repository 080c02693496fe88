"""Knows weights by their content."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import xxhash

_WEIGHTS = (".safetensors", ".bin")


def of_tensors(tensors: Iterable[torch.Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(tensor.detach().flatten().view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


def of_checkpoint(name: str, config: Any = None) -> str:
    """A folder's weights, or the revision that the Hub gave with `config`."""
    if not Path(name).is_dir():
        return getattr(config, "_commit_hash", None) or ""
    files = [(file, file.stat()) for file in sorted(Path(name).iterdir()) if file.suffix in _WEIGHTS]
    return "".join(_of_file(file, status.st_size, status.st_ctime_ns) for file, status in files)


@functools.lru_cache(1024)  # a sweep asks for every run
def _of_file(path: Path, *_: int) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
