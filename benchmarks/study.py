"""Does training help? Runs every arm on every seed, and prints the table of docs/results.md.

    python benchmarks/study.py --flowers FLOWERS/questions.jsonl --output runs/study

It can be stopped and started again: finished runs are kept.
"""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ttrl.commands.engines import Policies
from ttrl.commands.train import run_training
from ttrl.config import TrainConfig
from ttrl.data.load import load_questions
from ttrl.data.settings import DataConfig
from ttrl.lru import Lru
from ttrl.models.encoder import CACHE_BYTES, Encoding
from ttrl.models.load import LoadedModel
from ttrl.rollouts.types import Reply, Request
from ttrl.runs.folder import SUMMARY, json_lines

FLOWERS, SHAPES = 324, 170  # 20 to train on, the rest held out
OPEN_QUESTION = "Is this flower a daisy, a dandelion, a rose, a sunflower or a tulip?"

ARMS: dict[str, dict[str, Any]] = {
    "flowers/temperature": {},
    "flowers/arch": {"rollouts": "arch"},
    "flowers/gold-control": {"reward": "gold"},
    "flowers/paper-recipe": {"rollouts": "arch", "paths": "paper", "rotate": False},
    "flowers/random-control": {"reward": "random", "guard": False},
    "flowers/temperature-unrotated": {"rotate": False},
    "flowers/arch-unrotated": {"rollouts": "arch", "rotate": False},
    "flowers/temperature-rate-4e-5": {"grpo": {"learning_rate": 4e-5}},
    "shapes/temperature": {},
    "shapes/arch": {"rollouts": "arch"},
    "flowers/temperature-unrotated-balanced": {"rotate": False, "balance": True},
    "open-flowers/temperature": {},
    "open-flowers/temperature-unbalanced": {"balance": False},
}


class CommonWork:
    """What no training changes, done once for all runs: image encodings, and the base model's greedy replies."""

    def __init__(self, file: Path) -> None:
        self._file, self._replies = file, {}
        self._encodings: Lru[Encoding] = Lru(CACHE_BYTES, lambda encoding: encoding.nbytes)
        with torch.serialization.safe_globals([Encoding]):
            for digest, encoding in (torch.load(file) if file.exists() else {}).items():
                self._encodings.put(digest, encoding)
        self._saved = len(self._encodings.values)

    def attach(self, model: LoadedModel, policies: Policies) -> Policies:
        model.decoder.encoder.cache = self._encodings
        self._base, self.prompter = policies.initial, model.prompter
        return replace(policies, initial=self)

    def generate(self, requests: Sequence[Request]) -> list[Reply]:
        keys = [
            (self.prompter.prompt(r.chat).key, r.path, r.max_new_tokens, r.sampling.temperature and r.seed)
            for r in requests
        ]
        new = {key: request for key, request in zip(keys, requests, strict=True) if key not in self._replies}
        self._replies.update(zip(new, self._base.generate(list(new.values())), strict=True))
        return [self._replies[key] for key in keys]

    def save(self) -> None:
        if len(self._encodings.values) > self._saved:
            torch.save(dict(self._encodings.values), self._file)
            self._saved = len(self._encodings.values)


def write_open_flowers(flowers: str, path: Path) -> None:
    """The same photos with no options, so that nothing can rotate."""
    data = load_questions(DataConfig(flowers, FLOWERS))
    names = {q.id: q.choices[q.letters.index(data.key[q.id].accepted[0])] for q in data.questions}
    rows = (
        {"id": q.id, "image": q.images[0].name, "question": OPEN_QUESTION, "answer": names[q.id]}
        for q in data.questions
    )
    path.write_text(json_lines(rows))


def run_arms(options: argparse.Namespace) -> None:
    options.output.mkdir(parents=True, exist_ok=True)
    write_open_flowers(options.flowers, options.output / "open-flowers.jsonl")
    tasks: dict[str, dict[str, Any]] = {
        "flowers": {"data": options.flowers, "limit": FLOWERS},
        "open-flowers": {"data": str(options.output / "open-flowers.jsonl")},
        "shapes": {"data": "demo", "limit": SHAPES},
    }
    common = CommonWork(options.output / "encodings.pt")
    shared: dict[str, Any] = {"wandb": "off", "base_vote": False, "resume": True, "threads": options.threads}
    for arm in options.arms:
        for seed in options.seeds:
            folder = options.output / f"{arm}-{seed}"
            if not (folder / SUMMARY).exists():
                config = TrainConfig(**shared, **tasks[arm.split("/")[0]], **ARMS[arm], seed=seed, output=str(folder))
                with contextlib.redirect_stdout(sys.stderr):
                    run_training(config, common.attach)
                common.save()


def print_table(options: argparse.Namespace) -> None:
    seeds = " | ".join(f"Seed {seed}" for seed in options.seeds)
    print(f"| Run | Held out | Before | {seeds} | Mean gain |\n|---|{'--:|' * (len(options.seeds) + 3)}")
    for arm in options.arms:
        runs = [json.loads((options.output / f"{arm}-{seed}" / SUMMARY).read_bytes()) for seed in options.seeds]
        gains = [100 * run["change"]["difference"] for run in runs]
        cells = [
            f"{gain:+.1f}" + (" (stopped)" if run["training"]["stopped"] else "")
            for gain, run in zip(gains, runs, strict=True)
        ]
        held_out, before = min(run["questions"] for run in runs), fmean(run["before"]["greedy"] for run in runs)
        print(f"| {arm} | {held_out} | {100 * before:.1f} | {' | '.join(cells)} | **{fmean(gains):+.1f}** |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--flowers", required=True, help="four-option questions on flower photos; see docs/results.md")
    parser.add_argument("--output", type=Path, default=Path("runs/study"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS), metavar="ARM")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    run_arms(options)
    print_table(options)


if __name__ == "__main__":
    main()
