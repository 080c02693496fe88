"""Run folders and adapters as the release of format 1 wrote them, made here by that very code."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import plain
import pytest
import torch
from conftest import read_lines, write_questions
from plain import summary_of

import ttrl
from ttrl.commands import cli
from ttrl.models import lora

RELEASE = "c407a32"
TRAINING = {"adapt": 4, "limit": 8, "epochs": 2, "check_every": 2, "batch_size": 2, "seed": 3, "threads": 1}
RUNS = {
    "train": TRAINING | {"rollouts": "arch", "paths": "2:4,3:5", "grpo": {"learning_rate": 1e-4}},
    "balanced": TRAINING | {"rotate": False, "balance": True, "adapt": 7, "reward": "frozen", "epochs": 1},
    "eval": {"limit": 6, "batch_size": 2, "n": 4, "threads": 1},
    "cot": {"limit": 6, "method": "cot", "threads": 1},
}
SCRIPT = """
import json, sys, ttrl
from ttrl.runs.folder import RunFolder
assert not hasattr(ttrl, "predict")
common, runs = json.loads(sys.argv[1])
commit = RunFolder.commit
for name, settings in runs.items():
    (ttrl.train if "adapt" in settings else ttrl.evaluate)(**common | settings, output=name)
for name, source, note, value in [
    ("train-stepping", "train", "checkpoint", "checkpoint-6"),
    ("train-scoring", "train", "scored", 6),
    ("eval-scoring", "eval", "scored", 4),
]:
    def stopping(run, **notes):
        if notes.get(note) == value:
            raise KeyboardInterrupt
        commit(run, **notes)
    RunFolder.commit = stopping
    try:
        (ttrl.train if source == "train" else ttrl.evaluate)(**common | runs[source], output=name)
    except KeyboardInterrupt:
        pass
"""


@pytest.fixture(scope="module")
def written(checkpoint):
    root = Path(checkpoint()).with_name("format-1")
    common = {"model": checkpoint(), "data": str(root / "data/questions.jsonl"), "max_new_tokens": 3}
    common |= {"max_pixels": 1024, "dtype": "float32", "wandb": "off"}
    with filelock.FileLock(f"{root}.lock"):
        if not root.exists():
            archive = subprocess.run(
                ["git", "archive", RELEASE, "ttrl", "docs", "README.md"],
                cwd=Path(__file__).parents[1],
                capture_output=True,
            )
            if archive.returncode:
                pytest.skip("needs the project's git history")
            write_questions(root / "data")
            subprocess.run(["tar", "-x"], input=archive.stdout, cwd=root, check=True)
            environment = os.environ | {"PYTHONPATH": str(root)}
            subprocess.run(
                [sys.executable, "-c", SCRIPT, json.dumps([common, RUNS])], cwd=root, env=environment, check=True
            )
    return root, common


@pytest.fixture
def old(written, monkeypatch):
    # That release drew dropout's masks so. With the same draws, all but the rounding must agree.
    monkeypatch.setattr(lora, "_kept", lambda shape, chance: torch.empty(shape).bernoulli_(1 - chance).bool())
    for state in written[0].glob("*/state.json"):
        shutil.copytree(state.parent, state.parent.name)
        assert json.loads(state.read_text())["format"] == 1
    return written[1]


def adapter_gap(run, other):
    """As a share of what training changed."""
    return float((plain.lora_b(run) - plain.lora_b(other)).norm() / plain.lora_b(other).norm())


def replies(run):
    return [
        (r["question_id"], r["phase"], r["text"], r.get("reward"), r["weight"])
        for r in read_lines(f"{run}/rollouts.jsonl")
    ]


@pytest.mark.parametrize("name", ["train", "balanced"])
def test_the_same_settings_give_the_same_adapter(old, name):
    summary = ttrl.train(**old | RUNS[name], ask="letters", consult="none", split_seed=3, output="new")
    assert adapter_gap("new", name) < 1e-3 and replies("new") == replies(name)
    assert summary.keys() >= summary_of(name).keys() and summary["change"] == summary_of(name)["change"]


def test_an_old_config_gives_the_run_again_and_yields_to_flags(old):
    plain.main("train", "--config", "train/config.yaml", "--output", "again")
    assert adapter_gap("again", "train") < 1e-3
    plain.main("train", "--config", "train/config.yaml", "--n", 8, "--epochs", 1, "--output", "more")
    plain.main("eval", "--config", "cot/config.yaml", "--method", "sc", "--output", "sc")
    assert len(read_lines("sc/rollouts.jsonl")) == 6 * 9


@pytest.mark.parametrize("name", ["train-stepping", "train-scoring", "eval-scoring"])
def test_a_half_finished_run_ends_as_it_would_have(old, name):
    command = name.partition("-")[0]
    assert not Path(name, "summary.json").exists()
    plain.main(command, "--output", name, "--resume")
    assert replies(name) == replies(command)
    assert command == "eval" or adapter_gap(name, command) < 1e-3


def test_finished_runs_open_rescore_compare_and_ship(old, capsys):
    for name, figures in {"train": "change", "eval": "coverage", "cot": "metrics"}.items():
        stored = summary_of(name)
        plain.main("rescore", name)
        now = summary_of(f"{name}-rescored")[figures]
        assert now == stored[figures] or [p["unbiased"] for p in now] == [p["unbiased"] for p in stored[figures]]
    plain.main("rescore", "eval", "--selector", "confidence", "--k", 2, "--output", "two")
    assert "selected" in summary_of("two")["metrics"]
    capsys.readouterr()
    plain.main("compare", "eval", "cot", "two", "train", "--json")
    assert json.loads(capsys.readouterr().out)["questions"] > 0

    ttrl.evaluate(
        adapter="train",
        data=old["data"],
        limit=8,
        n=1,
        temperature=0,
        max_new_tokens=3,
        wandb="off",
        dtype="float32",
        output="used",
    )
    after = {row["question_id"]: row["text"] for row in read_lines("train/rollouts.jsonl") if row["phase"] == "after"}
    assert {row["question_id"]: row["text"] for row in read_lines("used/rollouts.jsonl")} == after
    plain.main("export", "train", "--output", "merged")
    plain.main("train", "--output", "train", "--resume")
    assert Path("merged/model.safetensors").exists() and Path("train/predictions.csv").exists()


def test_the_commands_of_that_releases_manual_still_run(written):
    """On a tiny model and a few questions, in place of the models and benchmarks that they name."""
    root, common = written
    shutil.copytree(root / "data", ".", dirs_exist_ok=True)
    Path("photos").mkdir()
    for photo in Path().glob("*.png"):
        shutil.copy(photo, "photos")
    Path("questions.csv").write_text("question,answer\nWhat is 1 + 1?,2\n")
    pages = [
        root / "README.md",
        *(root / f"docs/{name}.md" for name in ("data", "training", "evaluation", "extending", "scaling")),
    ]
    manual = "\n".join(page.read_text() for page in pages)
    Path("mine.py").write_text(re.search(r"# mine.py\n(.*?)```", manual, re.DOTALL)[1])
    small = {name: common[name] for name in ("model", "max_new_tokens", "max_pixels", "wandb")} | {"limit": 3}
    lines = [line for line in re.findall(r"^ttrl (.*)", manual, re.MULTILINE) if line.split()[0] in cli.COMMANDS]
    for words in (shlex.split(line, comments=True) for line in lines if "vllm" not in line):
        if words[0] == "train" and "--output" in words and "--resume" not in words:
            shutil.rmtree(words[words.index("--output") + 1], ignore_errors=True)
        more = small | ({"data": "questions.jsonl"} if "--config" in words else {})
        plain.main(*words, *plain.flags(more) * (words[0] in ("train", "eval")))
    assert len(lines) == 16 and Path("runs/arch-rescored/summary.json").exists()
    summary = ttrl.train(**small, data="questions.jsonl", rollouts="arch", grpo={"learning_rate": 2e-5})
    assert summary["training"]["updates"]
