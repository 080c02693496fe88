"""`ttrl sweep`: a grid of runs, and then their comparison."""

import gc
import logging
import math
import os
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

from ttrl.commands.compare import run_comparison
from ttrl.commands.evaluate import run_evaluation
from ttrl.commands.parsing import Given, Settings, find_config, from_arguments, from_mapping, merged, read_yaml
from ttrl.commands.train import run_training
from ttrl.config import EvalConfig, TrainConfig
from ttrl.errors import UserError
from ttrl.processes import from_main
from ttrl.report.verdict import failure
from ttrl.runs import trust
from ttrl.runs.files import STATE
from ttrl.runs.state import read_state
from ttrl.seeds import derive_seed

MAX_RUNS = 10_000
_KINDS = {"train": TrainConfig, "eval": EvalConfig, "predict": EvalConfig}

logger = logging.getLogger(__name__)


def read_sweep(path: Path, flags: Sequence[str] = ()) -> tuple[Any, dict[str, Given[Any]]]:
    """The command, and each run's settings by the name of its folder. A flag replaces the axis of its name."""
    sweep = read_yaml(path)
    command, base, grid = sweep.get("command"), sweep.get("base") or {}, sweep.get("grid") or {}
    if sweep.keys() - {"command", "base", "grid"} or command not in _KINDS or not grid:
        raise UserError(f"{path} must hold `command` ({', '.join(_KINDS)}), `grid`, and at most `base` besides.")
    if not isinstance(base, dict) or not isinstance(grid, dict):
        raise UserError(f"{path}: `base` and `grid` must hold `name: value` lines.")
    common = from_arguments(_KINDS[command], flags).values
    axes = [_axis(path, name, values) for name, values in grid.items() if name not in common]
    if (count := math.prod(map(len, axes))) > MAX_RUNS:
        raise UserError(f"{path} has {count:,} runs, over the limit of {MAX_RUNS:,}.")
    runs: dict[str, Given[Any]] = {}
    for cell in product(*axes):
        settings = base
        for _, changes in cell:
            settings = merged(settings, changes)
        name = "_".join(label for label, _ in cell) or "run"
        if name in runs or {"output", "resume"} & settings.keys():
            raise UserError(f"{path} repeats the run {name}, or sets output or resume.")
        try:
            runs[name] = Given(_KINDS[command], merged(from_mapping(_KINDS[command], settings).values, common))
        except UserError as error:
            raise UserError(f"{path}, in the run {name}: {error}") from None
    return command, runs


def _axis(path: Path, name: str, values: Any) -> list[tuple[str, Settings]]:
    """A setting with a list of values; or any name, with arms that each set several."""
    if isinstance(values, dict) and values and all(isinstance(arm, dict | None) for arm in values.values()):
        return [(_label(str(arm)), settings or {}) for arm, settings in values.items()]
    if not isinstance(values, list) or not values:
        raise UserError(f"{path}: in the grid, {name} needs a list of values, or named arms.")
    group, _, field = name.partition(".")
    return [
        (_label(f"{name}-{trust.without_secrets({name: value})[name]}"), {group: {field: value} if field else value})
        for value in values
    ]


def _label(text: str) -> str:
    plain = re.sub(r"[^\w.+-]+", "-", text).strip("-.")
    return (
        plain if plain == text and len(plain) <= 48 else f"{plain[-40:].lstrip('-.')}-{derive_seed(text) % 16**4:04x}"
    )


def run_sweep(file: str, output: Path, flags: Sequence[str] = ()) -> dict[str, str]:
    """Returns the reason for each run that failed or was refused."""
    command, runs = read_sweep(find_config(file), flags)
    failures = {}
    with mock.patch.dict(os.environ, WANDB_RUN_GROUP=os.environ.get("WANDB_RUN_GROUP") or output.resolve().name):
        for number, (name, given) in enumerate(runs.items(), start=1):
            logger.info("\nRun %d of %d: %s", number, len(runs), name)
            try:
                _run(command, given, output / name)
            except Exception as error:  # the other runs are still worth having
                failures[name] = str(error).splitlines()[0] if isinstance(error, UserError) else repr(error)
                logger.warning("It did not finish: %s", failures[name])
            gc.collect()
    finished = [output / name for name in runs if name not in failures]
    from_main(lambda: run_comparison(finished, output, failures=failures))
    return failures


def _run(command: Any, given: Given[Any], folder: Path) -> None:
    is_begun = from_main((folder / STATE).exists)
    if is_begun:
        stored, wanted = read_state(folder).identity, trust.without_secrets(given.values)
        if dropped := set(stored.given) - wanted.keys():
            raise UserError(f"{folder} was made with {', '.join(sorted(dropped))}, which the sweep no longer sets.")
    given = Given(given.kind, given.values | {"output": str(folder), "resume": is_begun})
    summary = run_training(given) if command == "train" else run_evaluation(given, command)[1]
    if reason := failure(summary):
        raise UserError(reason)
