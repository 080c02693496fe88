"""Layer paths: which decoder layers run again, and how."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ttrl.errors import UserError

Reuse = Literal["prompt", "every-step"]
Tokens = Literal["all", "language", "vision", "vision-mean"]

MAX_REPEATS = 16
_NOTATION = re.compile(r"(\d+):(\d+)(?:x(\d+))?(?:@(\d*\.?\d+))?")


@dataclass(frozen=True, order=True)
class LayerPath:
    """Layers `first` to `last` (one-based, inclusive), applied `repeats` times."""

    first: int = 0
    last: int = 0
    repeats: int = 1
    strength: float = 1.0  # how far an extra pass moves the state towards its output
    reuse: Reuse = "prompt"
    tokens: Tokens = "all"

    def __str__(self) -> str:
        if self == STANDARD:
            return "standard"
        return f"{self.first}:{self.last}x{self.repeats}" + (f"@{self.strength:g}" if self.strength != 1 else "")

    @property
    def window(self) -> range:
        return range(self.first - 1, self.last)

    @property
    def repeats_while_decoding(self) -> bool:
        # Generated tokens are language, so the vision modes would discard whatever the extra passes gave them.
        return self.repeats > 1 and self.reuse == "every-step" and self.tokens in ("all", "language")

    def layer_applications(self, layer_count: int) -> int:
        return layer_count + (self.repeats - 1) * len(self.window)


STANDARD = LayerPath()


def paper_paths(reuse: Reuse = "prompt", tokens: Tokens = "all") -> list[LayerPath]:
    """The architectural-sampling paper's grid: the standard path, then four early windows at r=2 and at r=4."""
    return [STANDARD, *(LayerPath(a, a + 2, r, reuse=reuse, tokens=tokens) for r in (2, 4) for a in (1, 2, 3, 4))]


def parse_paths(spec: str | Sequence[str], reuse: Reuse = "prompt", tokens: Tokens = "all") -> list[LayerPath]:
    """Read `6:8x2,9:11x4@0.5`. The standard path comes first, whether or not it is named."""
    if spec == "paper":
        return paper_paths(reuse, tokens)
    paths = [STANDARD]
    for name in re.sub(r"[\[\]]", "", spec if isinstance(spec, str) else ",".join(spec)).replace(",", " ").split():
        if name == "standard":
            continue
        match = _NOTATION.fullmatch(name)
        if not match:
            raise UserError(f"--paths takes auto, paper or a list such as 6:8x2,9:11x4@0.5; {name!r} is none of these.")
        path = LayerPath(int(match[1]), int(match[2]), int(match[3] or 2), float(match[4] or 1), reuse, tokens)
        if not (1 <= path.first <= path.last and 1 <= path.repeats <= MAX_REPEATS and 0 < path.strength <= 1):
            raise UserError(f"The path {name} needs 1 <= first <= last, 1 to {MAX_REPEATS} repeats and 0 < @ <= 1.")
        paths.append(path)
    return paths


def check_depth(paths: Sequence[LayerPath], layer_count: int) -> None:
    for path in paths:
        if path.last > layer_count:
            raise UserError(f"The path {path} does not fit a model of {layer_count} layers.")
