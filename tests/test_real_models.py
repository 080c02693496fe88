"""Small real checkpoints, from the command line and from an installed wheel."""

import os
import subprocess
import sys
from pathlib import Path

import plain
import pytest
from conftest import read_lines, write_lines
from plain import summary_of

from ttrl.data.load import load_questions
from ttrl.data.types import DataConfig

pytestmark = pytest.mark.real_model
ROOT = Path(__file__).parents[1]


def test_the_wheel_trains_on_a_folder_of_unlabelled_photos():
    Path("photos").mkdir()
    for question in load_questions(DataConfig(limit=3)).questions:
        question.images[0].load(10**6).save(f"photos/{question.id}.JPG")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", "--no-deps", "--no-build-isolation", "--target", "site", ROOT], check=True)
    words = ["--data", "photos", "--question", "Which shape is largest?", "--choices", "circle,square,triangle"]
    environment = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    subprocess.run(
        ["site/bin/ttrl", "train", *words, "--adapt", "2", "--epochs", "1", "--output", "run"],
        check=True,
        env=environment,
    )
    summary = summary_of("run")
    assert summary["training"]["updates"] and summary["after"]["unreadable"] == 0 and not summary["labelled"]
    assert Path("site/ttrl/report/assets/page.html").exists() and Path("run/report.html").exists()


def test_a_text_model_trains_on_arithmetic_and_its_checkpoints_ask_the_hub_nothing(monkeypatch):
    monkeypatch.setattr("peft.utils.save_and_load.check_file_exists_on_hf_hub", lambda *asked: pytest.fail(str(asked)))
    rows = [{"question": f"What is {a} + {b}?", "answer": a + b} for a, b in ((7, 8), (12, 9), (23, 14), (6, 7))]
    settings = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "data": write_lines("sums.jsonl", rows), "adapt": 3}
    settings |= {"questions_per_step": 1, "check_every": 1}
    plain.main(
        "train", *plain.flags(settings), "--epochs", 1, "--max_new_tokens", 16, "--wandb", "off", "--output", "run"
    )
    assert summary_of("run")["training"]["updates"]
    assert any((row["answer"] or "").isdigit() for row in read_lines("run/rollouts.jsonl"))
