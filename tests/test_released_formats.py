"""Run folders and adapters of formats 1 and 2, made here by the very code that was released, and its manual."""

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
from conftest import read_lines, save_noise, write_questions
from plain import summary_of

import ttrl
from ttrl.commands import cli
from ttrl.models import kernels, prefix_tree
from ttrl.training import loop

RELEASES = {1: "c407a32", 2: "c8485cf"}
TRAINING = {"adapt": 4, "limit": 8, "epochs": 2, "check_every": 2, "batch_size": 2, "seed": 3, "threads": 1}
RUNS = {
    "train": TRAINING | {"rollouts": "arch", "paths": "2:4,3:5", "grpo": {"learning_rate": 1e-4}},
    "balanced": TRAINING | {"rotate": False, "balance": True, "adapt": 7, "reward": "frozen", "epochs": 1},
    "eval": {"limit": 6, "batch_size": 2, "n": 4, "threads": 1},
    "cot": {"limit": 6, "method": "cot", "threads": 1},
}
STOPS = [
    ("train-stepping", "train", "checkpoint", "checkpoint-6"),
    ("train-scoring", "train", "scored", 6),
    ("eval-scoring", "eval", "scored", 4),
    ("open-stepping", "open", "checkpoint", "checkpoint-6"),
]
# The wide vote came with format 2. It has more photos than neighbours need, and a class in camel case.
WIDE = {"data": "photos", "question": "Which?", "choices": ["red", "SeaGreen", "blue", "tan"], "threads": 1}
STEPS = {"adapt": 42, "check_every": 2, "guard": False, "base_vote": True, "grpo": {"max_steps": 6}}
LATER_RUNS = {
    "names": WIDE | STEPS,
    "letters": WIDE | STEPS | {"ask": "letters", "rollouts": "arch", "paths": "2:4", "reward": "frequency"},
    "sampled": WIDE | STEPS | {"gradient": "sampled", "temperature": 30.0},
    "revote": TRAINING | {"revote": True, "grpo": {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2}},
    "labels": WIDE | {"rotate": True},
}
OPEN = {"open": TRAINING | {"data": "photos", "question": "What is it?", "reward": "certainty", "guard": False}}
LATER_STOPS = [
    ("names-voting", "names", "surveyed", 24),
    ("names-stepping", "names", "checkpoint", "checkpoint-4"),
    ("letters-scoring", "letters", "scored", 24),
    ("labels-scoring", "labels", "scored", 24),
]
SCRIPT = """
import json, sys, ttrl
from ttrl.runs.folder import RunFolder
assert ttrl.__file__.startswith(sys.argv[2])
common, runs, stops = json.loads(sys.argv[1])
def run(source, output):
    command = ttrl.train if "adapt" in runs[source] else ttrl.predict if source == "labels" else ttrl.evaluate
    command(**common | runs[source], output=output)
commit = RunFolder.commit
for name in runs:
    run(name, name)
for name, source, note, value in stops:
    def stopping(folder, **notes):
        if notes.get(note) == value:
            raise KeyboardInterrupt
        commit(folder, **notes)
    RunFolder.commit = stopping
    try:
        run(source, name)
    except KeyboardInterrupt:
        pass
"""


PAPERS = {"ask": "letters", "consult": "none", "split_seed": 3}


def released(number, checkpoint):
    """The folder that holds that release and its runs; and the settings that they share."""
    root = Path(checkpoint()).with_name(f"format-{number}")
    common = {"model": checkpoint(), "data": str(root / "data/questions.jsonl"), "max_new_tokens": 3}
    common |= {"max_pixels": 1024, "dtype": "float32", "wandb": "off"}
    with filelock.FileLock(f"{root}.lock"):
        if not root.exists():
            words = ["git", "archive", RELEASES[number], "ttrl", "docs", "README.md"]
            if (archive := subprocess.run(words, cwd=Path(__file__).parents[1], capture_output=True)).returncode:
                pytest.skip("needs the project's git history")
            write_questions(root / "data")
            for at in range(46):
                save_noise(root / f"photos/{at}.png", at, (40 + at % 3 * 8, 32))
            subprocess.run(["tar", "-x"], input=archive.stdout, cwd=root, check=True)
            runs = {name: run | PAPERS if "adapt" in run and number > 1 else run for name, run in RUNS.items()}
            work = (
                [common, runs | LATER_RUNS | OPEN, STOPS + LATER_STOPS] if number > 1 else [common, runs | OPEN, STOPS]
            )
            script = [sys.executable, "-c", SCRIPT, json.dumps(work), str(root)]
            subprocess.run(script, cwd=root, env=os.environ | {"PYTHONPATH": str(root)}, check=True)
    for state in root.glob("*/state.json"):
        shutil.copytree(state.parent, state.parent.name)
        assert json.loads(state.read_text())["format"] == number
    return root, common


@pytest.fixture(params=RELEASES)
def old(request, checkpoint, monkeypatch):
    if request.param == 1:  # it drew dropout's masks so. With the same draws, all but the rounding must agree
        monkeypatch.setattr(kernels, "_kept", lambda shape, chance: torch.empty(shape).bernoulli_(1 - chance).bool())
        monkeypatch.setattr(prefix_tree, "_WIDTH_STEP", 1)  # padding would use up some of those draws
    return released(request.param, checkpoint)[1]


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
    summary = ttrl.train(**old | RUNS[name], **PAPERS, output="new")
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


def test_a_run_and_an_adapter_on_open_questions_keep_their_wording(old):
    plain.main("train", "--output", "open-stepping", "--resume")
    assert adapter_gap("open-stepping", "open") < 1e-3
    save_noise(Path("large/0.png"), size=(800, 600))
    ttrl.evaluate(adapter="open", data="large", question="What?", n=1, max_new_tokens=2, wandb="off", output="used")
    assert '# wording: "classic"' in Path("used/config.yaml").read_text()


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


@pytest.fixture
def earlier_loss(monkeypatch):
    """Format 2's exact loss had one order a visit, and nothing for other replies. With that, all else must agree."""
    monkeypatch.setattr(loop, "LIKELIHOOD", 0)
    monkeypatch.setattr(
        loop.Loop,
        "_orders",
        lambda self, v, _: [self.pool.variants(v.question, v.epoch)[0].shift * (not self.policy.wording.names)],
    )


def same_labels(run, other):
    ours, theirs = (plain.rows_of(f"{name}/predictions.csv") for name in (run, other))
    assert [(row["id"], row["answer"]) for row in ours] == [(row["id"], row["answer"]) for row in theirs]
    assert [float(r["confidence"]) for r in ours] == pytest.approx([float(r["confidence"]) for r in theirs], abs=1e-3)


@pytest.mark.parametrize("name", LATER_RUNS)
def test_the_same_settings_give_the_same_vote_and_adapter(checkpoint, earlier_loss, name):
    root, common = released(2, checkpoint)
    shutil.copytree(root / "photos", "photos")
    settings = common | LATER_RUNS[name]
    settings |= {"choices": dict(zip(WIDE["choices"], WIDE["choices"], strict=True))} if "choices" in settings else {}
    if name == "labels":
        ttrl.predict(**settings, output="new")
        assert summary_of("new")["consult"] == "caption,blank,neighbours"
        same_labels("new", name)
        return
    ttrl.train(**settings, **{} if name == "revote" else {"questions_per_step": 1}, output="new")
    ours, theirs = (
        {r["question_id"]: r["untrained"] for r in read_lines(f"{n}/predictions.jsonl")} for n in ("new", name)
    )
    assert all(ours[n] == (shares and pytest.approx(shares, abs=1e-4)) for n, shares in theirs.items())
    assert adapter_gap("new", name) < 1e-3


@pytest.mark.parametrize(("name", "whole"), [stop[:2] for stop in LATER_STOPS])
def test_a_half_finished_vote_ends_as_it_would_have(checkpoint, earlier_loss, name, whole):
    released(2, checkpoint)
    plain.main("predict" if whole == "labels" else "train", "--output", name, "--resume")
    plain.main("rescore", whole)
    assert whole == "labels" or adapter_gap(name, whole) < 1e-3
    same_labels(name if whole != "letters" else f"{whole}-rescored", whole)  # that sheet now hears more orders


def test_an_adapter_of_format_2_is_asked_as_it_was_trained(checkpoint):
    root, _ = released(2, checkpoint)
    ttrl.predict(adapter="names", data=str(root / "photos"), dtype="float32", wandb="off", output="used")
    same_labels("used", "names")
    plain.main("export", "names", "--output", "merged")
    assert "SeaGreen" in plain.snippet_of("merged")["OPTIONS"]


@pytest.mark.parametrize("number", RELEASES)
def test_the_commands_and_plugins_of_that_releases_manual_still_run(checkpoint, number):
    """On a tiny model and a few questions, in place of the models and benchmarks that they name."""
    root, common = released(number, checkpoint)
    shutil.copytree(root / "data", ".", dirs_exist_ok=True)
    shutil.copytree(root / "data", "photos", ignore=shutil.ignore_patterns("*.jsonl"))
    Path("questions.csv").write_text("question,answer\nWhat is 1 + 1?,2\n")
    Path("birds.txt").write_text("robin\nwren\n")
    pages = [
        "README.md",
        *(f"docs/{n}.md" for n in ("data", "labels", "training", "evaluation", "extending", "scaling")),
    ]
    manual = "\n".join((root / page).read_text() for page in pages if (root / page).exists())
    plugins = [code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "\ndef " in code]
    Path("mine.py").write_text("\n".join(plugins))
    small = {name: common[name] for name in ("model", "max_new_tokens", "max_pixels", "wandb")} | {"limit": 3}
    lines = [line for line in re.findall(r"^ttrl (.*)", manual, re.MULTILINE) if line.split()[0] in cli.COMMANDS]
    lines += ["train --reward mine.py:doubled --data questions.jsonl"] * (number > 1)
    for words in (shlex.split(line, comments=True) for line in lines if "vllm" not in line):
        if "--output" in words and "--resume" not in words:
            shutil.rmtree(words[words.index("--output") + 1], ignore_errors=True)
        if "--answers" in words:
            Path("answers.csv").write_text(f"id,answer\n{plain.rows_of(f'{words[1]}/predictions.csv')[0]['id']},wren\n")
        if "--adapter" in words and not Path("runs/mine").exists():
            ttrl.train(
                **small, data="questions.jsonl", rollouts="arch", grpo={"learning_rate": 2e-5}, output="runs/mine"
            )
        more = small | ({"data": "questions.jsonl"} if "--config" in words else {})
        more |= {"seed": 0, "epochs": 1} if words[0] == "sweep" else {}
        plain.main(*words, *plain.flags(more) * (words[0] in ("train", "eval", "predict", "sweep")))
    assert len(lines) >= 16 and Path("runs/arch-rescored/summary.json").exists()
