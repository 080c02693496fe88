"""Does training help? Runs every arm on every seed, and prints the study's tables in docs/results.md.

    python benchmarks/study.py --flowers FLOWERS/questions.jsonl --output runs/study

It can be stopped and started again: finished runs are kept.
"""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ttrl.commands.engines import Policies
from ttrl.commands.train import run_training
from ttrl.config import TrainConfig
from ttrl.data.scoring import is_correct
from ttrl.lru import Lru
from ttrl.models.encoder import CACHE_BYTES, Encoding
from ttrl.models.load import LoadedModel
from ttrl.rewards.favourite import Favourites
from ttrl.rewards.vote import vote
from ttrl.rollouts.types import Reply, Request
from ttrl.runs.folder import SUMMARY
from ttrl.runs.records import Records, read_records

FLOWERS, SHAPES = 324, 170  # 20 to train on, the rest held out

ARMS: dict[str, dict[str, Any]] = {
    "flowers/temperature": {},
    "flowers/arch": {"rollouts": "arch"},
    "flowers/gold-control": {"reward": "gold"},
    "flowers/paper-recipe": {"rollouts": "arch", "paths": "paper", "rotate": False},
    "flowers/random-control": {"reward": "random", "guard": False},
    "flowers/temperature-unrotated": {"rotate": False},
    "flowers/arch-unrotated": {"rollouts": "arch", "rotate": False},
    "flowers/temperature-unrotated-balanced": {"rotate": False, "balance": True},
    "shapes/temperature": {},
    "shapes/arch": {"rollouts": "arch"},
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


def run_arms(options: argparse.Namespace) -> None:
    options.output.mkdir(parents=True, exist_ok=True)
    tasks: dict[str, dict[str, Any]] = {
        "flowers": {"data": options.flowers, "limit": FLOWERS},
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


def print_favourites(options: argparse.Namespace) -> None:
    """Replays the training pools of the unrotated arms, and scores their votes with each kind of discount."""
    print("\n| Right votes in the pools of | Plain | Letters held equal | Held to the first pools |\n|---|--:|--:|--:|")
    for arm in (arm for arm in options.arms if ARMS[arm].get("rotate") is False and "balance" not in ARMS[arm]):
        runs = [read_records(options.output / f"{arm}-{seed}") for seed in options.seeds]
        shares = (fmean(right for run in runs for right in replay(run, kind)) for kind in ("plain", "letters", "open"))
        print(f"| {arm} | {' | '.join(f'{100 * share:.1f}' for share in shares)} |")


def replay(run: Records, kind: str) -> Iterator[bool]:
    pools = run.phases["train"]
    questions = {q.id: replace(q, choices=()) if kind == "open" else q for q in run.data.questions if q.id in pools}
    favourites = Favourites([] if kind == "plain" else list(questions.values()))
    rollouts = sorted((replace(r) for pool in pools.values() for r in pool), key=lambda rollout: rollout.step)
    for (_, name), members in groupby(rollouts, lambda rollout: (rollout.step, rollout.question_id)):
        group = list(members)
        favourites.weigh(questions[name], group)
        favourites.observe(questions[name], group)
        yield is_correct(vote(group).winner, run.data.key[name])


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
    print_favourites(options)


if __name__ == "__main__":
    main()
