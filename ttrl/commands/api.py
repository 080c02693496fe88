"""The commands as Python calls. They import torch only when called."""

from dataclasses import asdict
from typing import Any

from ttrl.config import EvalConfig, TrainConfig


def train(config: TrainConfig | None = None, **settings: Any) -> dict[str, Any]:
    """`ttrl train`. Keyword arguments override `config`. Returns summary.json, with the run folder under "output"."""
    from ttrl.commands.parsing import from_mapping
    from ttrl.commands.train import run_training

    return run_training(from_mapping(TrainConfig, (asdict(config) if config else {}) | settings))


def evaluate(config: EvalConfig | None = None, **settings: Any) -> dict[str, Any]:
    """`ttrl eval`. Keyword arguments override `config`. Returns summary.json, with the run folder under "output"."""
    from ttrl.commands.evaluate import run_evaluation
    from ttrl.commands.parsing import from_mapping

    return run_evaluation(from_mapping(EvalConfig, (asdict(config) if config else {}) | settings))
