"""Test-time reinforcement learning for vision-language models."""

from ttrl.answers import extract_answer
from ttrl.commands.api import evaluate, predict, reuse, train
from ttrl.config import EvalConfig, TrainConfig
from ttrl.errors import UserError
from ttrl.predictions import Prediction

__all__ = [
    "EvalConfig",
    "Prediction",
    "TrainConfig",
    "UserError",
    "evaluate",
    "extract_answer",
    "predict",
    "reuse",
    "train",
]
