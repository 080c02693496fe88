"""Time and peak memory at ten times the questions, the pool and the reply's length.

python benchmarks/scale.py --data FLOWERS/questions.jsonl
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from measure import alone, timed

import ttrl
from ttrl.answers import group_answers
from ttrl.data.load import load_questions
from ttrl.data.split import hold_out
from ttrl.data.types import DataConfig
from ttrl.models.prompts import Prompter
from ttrl.rollouts.types import Reply, Request
from ttrl.runs.files import json_lines


def evaluate(data: str, count: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        summary = ttrl.evaluate(data=data, limit=count, output=folder, wandb="off", cache_gb=0)
    return {"seconds": summary["seconds"]["rollouts"]}


def unreadable(*_: object) -> None:
    """A reader that sends every reply to repair."""


def long_pool(data: str, tokens: int) -> dict[str, Any]:
    import peers  # here, so that TRL adds to no other row's memory

    peers.write_every_token()
    with tempfile.TemporaryDirectory() as folder:
        pool = {"n": 16, "reasoning": True, "max_new_tokens": tokens, "reader": "scale:unreadable"}
        summary = ttrl.evaluate(data=data, limit=1, output=folder, wandb="off", cache_gb=0, **pool)
    return {"seconds": summary["seconds"]["rollouts"]}


def latex_vote(_: str, count: int) -> dict[str, Any]:
    group_answers([r"\sqrt{4}", "2"])  # starts the checker
    return {"seconds": timed(lambda: group_answers(rf"\frac{{\sqrt{{{n}}}}}{{7}}" for n in range(count)))[1]}


class Guesser:
    """An engine that takes no time."""

    def __init__(self, config: ttrl.EvalConfig, prompter: Prompter) -> None:
        self.prompter = prompter

    def generate(self, requests: Sequence[Request]) -> list[Reply]:
        return [Reply("ABCD"[request.seed % 4], (1,)) for request in requests]


def without_a_model(_: str, count: int) -> dict[str, Any]:
    """A whole evaluation, with its records, summary and report."""
    rows = [{"question": f"Which is {number}?", "choices": list("wxyz"), "answer": "A"} for number in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"engine": "scale:Guesser", "output": folder, "wandb": "off", "batch_size": 256}
        return {"seconds": timed(lambda: ttrl.evaluate(data=rows, **settings))[1]}


def start_up(data: str, count: int) -> dict[str, Any]:
    """Reading, checking and splitting `count` rows that each have an image file of their own."""
    image = load_questions(DataConfig(data, 1)).questions[0].images[0].load(64 * 64)
    with tempfile.TemporaryDirectory() as folder:
        image.save(Path(folder, "photo.jpg"))
        photo = Path(folder, "photo.jpg").read_bytes()
        for number in range(count):
            Path(folder, f"{number}.jpg").write_bytes(photo + str(number).encode())
        rows = ({"image": f"{number}.jpg", "question": "Which?", "choices": ["one", "two"]} for number in range(count))
        Path(folder, "questions.jsonl").write_text(json_lines(rows))
        return {"seconds": timed(lambda: hold_out(load_questions(DataConfig(folder)).questions, 20, 0))[1]}


def read_reply(_: str, characters: int) -> dict[str, Any]:
    sentence = "The answer may be (A), or \\boxed{ 1,2 **so "
    reply = sentence * (characters // len(sentence))
    return {"seconds": timed(lambda: ttrl.extract_answer(reply, ["one", "two"]))[1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="demo")
    data = parser.parse_args().data
    print("| Work | Size | Seconds | Peak GB | At ten times: seconds | Peak GB |\n|---|--:|--:|--:|--:|--:|")
    for name, work, size in (
        ("Evaluation, questions", evaluate, 8),
        ("A pool of 16 with repair, tokens in each", long_pool, 205),
        ("A vote on distinct LaTeX, answers", latex_vote, 16),
        ("All but the model, questions", without_a_model, 2000),
        ("Start-up, questions", start_up, 5000),
        ("Reading a reply, characters", read_reply, 100_000),
    ):
        cells = (
            f"{run['seconds']:.3g} | {run['peak_gb']:.2f}" for run in (alone(work, data, size * k) for k in (1, 10))
        )
        print(f"| {name} | {size:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
