"""state.json: what a run is, and how far it has come."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pydantic
import yaml

from ttrl.errors import UserError
from ttrl.journal import Progress
from ttrl.runs.files import STATE, refuse_links
from ttrl.runs.migrate import current_state

FORMAT = 3
# Where and how fast, not what. The data and the adapter are known by their content.
_FREE_ON_RESUME = (
    *("batch_size", "threads", "cache_gb", "vllm_url", "vllm_args", "prm_url", "teacher_url", "wandb", "preflight"),
    *("data", "score_on", "source", "image_root", "adapter", "answers", "shares"),
)


@dataclass(frozen=True)
class Identity:
    command: Literal["train", "eval", "predict"]
    settings: dict[str, Any]  # as the run used them, without secrets
    given: list[str]  # the names of those that the user stated. The rest were defaults, or were derived
    inputs: dict[str, str]  # digests

    def as_config(self) -> str:
        """Only what was stated is a setting there, so that a flag beside it has all the rest derived anew."""
        given, derived = (
            {name: value for name, value in self.settings.items() if (name in self.given) == wanted}
            for wanted in (True, False)
        )
        comments = "".join(f"# {name}: {json.dumps(value)}\n" for name, value in derived.items())
        stated = yaml.safe_dump(given, sort_keys=False, allow_unicode=True) if given else ""
        return f"# ttrl {self.command}\n{stated}\n# Defaults, and what followed from the above:\n{comments}"


@dataclass(frozen=True)
class State:
    id: str
    identity: Identity
    notes: Progress = Progress()
    sizes: dict[str, int] = field(default_factory=dict)
    weights: dict[str, int] = field(default_factory=dict)  # the same, for the checkpoint or adapter that a resume needs
    seconds: dict[str, float] = field(default_factory=dict)
    format: int = FORMAT

    def to_json(self) -> dict[str, Any]:
        return _CODEC.dump_python(self, mode="json", warnings=False)


_CODEC = pydantic.TypeAdapter(State)


def read_state(path: Path) -> State:
    """Refuses, by the file's name, a folder that is damaged or was copied only in part."""
    if not (path / STATE).is_file():
        raise UserError(f"{path} is not a run folder: it has no {STATE}.")
    refuse_links(path)
    try:
        stored = json.loads((path / STATE).read_bytes())
        if stored["format"] > FORMAT:
            raise UserError(f"{path} has format {stored['format']}, which is newer than this ttrl. Upgrade it.")
        state = _CODEC.validate_python(current_state(stored))
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path / STATE} is damaged: {' '.join(str(error).split())[:200]}") from None
    for name in (state.id, state.notes.checkpoint or "none", *state.sizes):  # each becomes part of a path
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise UserError(f"{path / STATE} is damaged: {name!r} is no plain name.")
    refuse_short(path, state.sizes)
    return state


def refuse_short(path: Path, sizes: Mapping[str, int]) -> None:
    for name, size in sizes.items():
        if size > ((path / name).stat().st_size if (path / name).exists() else 0):
            raise UserError(f"{path / name} is missing, or shorter than the run left it. Copy the folder again.")


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def refuse_changes(path: Path, stored: Identity, now: Identity) -> None:
    before, after = _flat(stored.settings), _flat(now.settings)
    changes = [
        f"{name} was {before.get(name)!r} and is now {after.get(name)!r}"
        for name in before | after
        if before.get(name) != after.get(name) and name not in _FREE_ON_RESUME
    ]
    # The images are compared one by one, since one that could not be read may be replaced.
    parts = [part for part in stored.inputs if part != "data's images"]
    changes += [f"the {part} changed" for part in parts if stored.inputs[part] != now.inputs.get(part)]
    if changes:
        raise UserError(f"Cannot resume {path}: {'; '.join(changes)}.")
