"""Test-time reinforcement learning for vision-language models."""

from ttrl.answers import extract_answer
from ttrl.commands.api import evaluate, train
from ttrl.config import EvalConfig, TrainConfig
from ttrl.errors import UserError

__all__ = ["EvalConfig", "TrainConfig", "UserError", "evaluate", "extract_answer", "train"]
