"""Time and peak memory at ten times the questions, and at ten times the reply's length.

python benchmarks/scale.py --data FLOWERS/questions.jsonl
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from measure import alone, timed

import ttrl
from ttrl.data.load import load_questions
from ttrl.data.settings import DataConfig
from ttrl.data.split import hold_out
from ttrl.runs.files import json_lines


def evaluate(data: str, count: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return {
            "seconds": ttrl.evaluate(data=data, limit=count, output=folder, wandb="off", cache_gb=0)["seconds"][
                "rollouts"
            ]
        }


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
        ("Evaluation, questions", evaluate, 16),
        ("Start-up, questions", start_up, 5000),
        ("Reading a reply, characters", read_reply, 100_000),
    ):
        cells = (
            f"{run['seconds']:.3g} | {run['peak_gb']:.2f}" for run in (alone(work, data, size * k) for k in (1, 10))
        )
        print(f"| {name} | {size:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
