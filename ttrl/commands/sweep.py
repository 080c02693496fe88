"""`ttrl sweep`, a grid of runs; and `ttrl compare`, with which it ends."""

import gc
import json
import logging
import math
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from ttrl.commands.launch import run_or_fail
from ttrl.commands.parsing import Settings, find_config, from_arguments, from_mapping, merged, read_yaml
from ttrl.config import EvalConfig, TrainConfig
from ttrl.errors import UserError
from ttrl.models.adapter_folder import read_object
from ttrl.processes import from_main
from ttrl.report.compare import compare
from ttrl.report.publish import publish
from ttrl.report.terminal import print_comparison
from ttrl.runs import trust
from ttrl.runs.files import STATE, SUMMARY, write_atomically
from ttrl.runs.records import read_records
from ttrl.runs.state import read_state
from ttrl.seeds import derive_seed

MAX_RUNS = 10_000
_ARMS = "arms.json"
_KINDS = {"train": TrainConfig, "eval": EvalConfig, "predict": EvalConfig}
logger = logging.getLogger(__name__)


def read_sweep(path: Path, flags: Sequence[str] = ()) -> tuple[Any, dict[str, Settings], dict[str, str]]:
    """The command, and each run's settings and arm, by its folder's name. A flag replaces the axis of its name."""
    sweep = read_yaml(path)
    command, base, grid = sweep.get("command"), sweep.get("base") or {}, sweep.get("grid") or {}
    if sweep.keys() - {"command", "base", "grid"} or command not in _KINDS or not grid:
        raise UserError(f"{path} must hold `command` ({', '.join(_KINDS)}), `grid`, and at most `base` besides.")
    if not isinstance(base, dict) or not isinstance(grid, dict):
        raise UserError(f"{path}: `base` and `grid` must hold `name: value` lines.")
    common = from_arguments(_KINDS[command], flags)
    axes = [_axis(path, name, values) for name, values in grid.items() if name not in common]
    if (count := math.prod(map(len, axes))) > MAX_RUNS:
        raise UserError(f"{path} has {count:,} runs, over the limit of {MAX_RUNS:,}.")
    runs: dict[str, Settings] = {}
    arms: dict[str, str] = {}
    for cell in product(*axes):
        settings = base
        for _, _, changes in cell:
            settings = merged(settings, changes)
        name = "_".join(label for label, _, _ in cell) or "run"
        if name in runs or {"output", "resume"} & settings.keys():
            raise UserError(f"{path} repeats the run {name}, or sets output or resume.")
        arms[name] = ", ".join(title for _, title, _ in cell if title)
        try:
            runs[name] = merged(from_mapping(_KINDS[command], settings), common)
        except UserError as error:
            raise UserError(f"{path}, in the run {name}: {error}") from None
    return command, runs, arms


def _axis(path: Path, name: str, values: Any) -> list[tuple[str, str, Settings]]:
    """A setting with a list of values; or any name, with arms that each set several. Each gets a folder and a title."""
    if isinstance(values, dict) and values and all(isinstance(arm, dict | None) for arm in values.values()):
        return [(_label(str(arm)), str(arm), settings or {}) for arm, settings in values.items()]
    if not isinstance(values, list) or not values:
        raise UserError(f"{path}: in the grid, {name} needs a list of values, or named arms.")
    group, _, field = name.partition(".")
    shown = [(value, trust.without_secrets({name: value})[name]) for value in values]
    is_seed = name in ("seed", "split_seed")
    return [
        (_label(f"{name}-{text}"), "" if is_seed else f"{name}={text}", {group: {field: value} if field else value})
        for value, text in shown
    ]


def _label(text: str) -> str:
    plain = re.sub(r"[^\w.+-]+", "-", text).strip("-.")
    return (
        plain if plain == text and len(plain) <= 48 else f"{plain[-40:].lstrip('-.')}-{derive_seed(text) % 16**4:04x}"
    )


def run_sweep(file: str, output: Path, flags: Sequence[str] = ()) -> dict[str, str]:
    """Returns the reason for each run that failed or was refused."""
    command, runs, arms = read_sweep(find_config(file), flags)
    failures = {}
    for number, (name, given) in enumerate(runs.items(), start=1):
        logger.info("\nRun %d of %d: %s", number, len(runs), name)
        try:
            is_begun = from_main((output / name / STATE).exists)
            if is_begun and (dropped := set(read_state(output / name).identity.given) - given.keys()):
                raise UserError(
                    f"{output / name} was made with {', '.join(sorted(dropped))}, which the sweep no longer sets."
                )
            run_or_fail(command, given | {"output": str(output / name), "resume": is_begun}, output.resolve().name)
        except Exception as error:  # the other runs are still worth having
            failures[name] = str(error).splitlines()[0] if isinstance(error, UserError) else repr(error)
            logger.warning("It did not finish: %s", failures[name])
        gc.collect()
    finished = [output / name for name in runs if name not in failures]
    if finished:
        from_main(lambda: write_atomically(output / _ARMS, json.dumps(arms, indent=1)))
    from_main(lambda: run_comparison(finished, output, failures=failures))
    return failures


def run_comparison(
    paths: Sequence[Path], output: Path | None, as_json: bool = False, failures: dict[str, str] | None = None
) -> None:
    """`failures`, from a sweep, holds the reason for each run that did not finish."""
    found = [inner for path in paths for inner in _runs_in(path)]
    if len(found) < 2 and failures is None:
        raise UserError("Name at least two runs.")
    files = filter(Path.is_file, {path.parent / _ARMS for path in found})
    names = {file.parent / run: str(arm) for file in files for run, arm in read_object(file).items()}
    must_share = failures is None and found == list(paths)
    result = compare([read_records(path) for path in found], failures or {}, must_share, names)
    if output:
        publish(result, output)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print_comparison(result, output)


def _runs_in(path: Path) -> list[Path]:
    inner = [] if (path / STATE).exists() else sorted(file.parent for file in path.glob(f"*/{SUMMARY}"))
    return inner or [path]
