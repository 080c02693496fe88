"""Two CPU processes against one."""

import json
from collections import Counter
from pathlib import Path

import plain
import pytest
import torch
from conftest import read_lines
from safetensors.torch import load_file

import ttrl


@pytest.mark.parametrize(
    "way", [{"rollouts": "arch"}, {"ask": "names", "consult": "auto", "epochs": 2, "revote": True}]
)
def test_two_processes_train_as_one_with_the_same_steps(quick, way):
    settings = quick | {"adapt": 7, "limit": 9, "epochs": 1, "lora_dropout": 0.0, "check_every": 2} | way
    settings["questions_per_step"] = 3 if "revote" in way else 2  # the exact gradient needs no even share
    ttrl.train(**settings, n=4, output="one")
    plain.run_command("train", *plain.flags(settings | {"wandb": "offline"}), "-n", "4", processes=2)
    (run,) = Path("runs").iterdir()
    summary = json.loads((run / "summary.json").read_text())
    assert summary["training"]["processes"] == 2 and len(list(run.glob("wandb/offline-run-*"))) == 1

    one, two = (
        [
            (r["question_id"], r["phase"], r.get("step"), r["text"], r.get("reward"))
            for r in read_lines(f"{folder}/rollouts.jsonl")
        ]
        for folder in ("one", run)
    )
    assert sorted(one, key=str) == sorted(two, key=str), "every vote covers its whole group"
    assert len({name for name, phase, *_ in two if phase == "train"}) == 7
    assert set(Counter(name for name, phase, *_ in two if phase == "after").values()) == {1}
    weights = [load_file(f"{folder}/adapter/adapter_model.safetensors") for folder in ("one", run)]
    ours, theirs = (torch.cat([w.flatten() for name, w in sorted(ws.items()) if "lora_B" in name]) for ws in weights)
    assert (ours - theirs).norm() < 0.01 * ours.norm()


def test_two_processes_score_each_question_once_and_alike(quick):
    settings = quick | {"limit": 7, "rollouts": "arch", "rotate": True, "batch_size": 3}
    ttrl.evaluate(**settings, output="one")
    Path("ranks.py").write_text(
        "import os, pathlib\nfrom ttrl import extract_answer\n"
        "def read(*reply):\n    pathlib.Path('rank-' + os.environ['RANK']).touch()\n    return extract_answer(*reply)\n"
    )
    launcher = Path(__file__).parents[1] / "launch/eval.py"
    words = launcher, *plain.flags(settings), "--n", "9", "--reader", "ranks.py:read", "--output", "two"
    plain.run_command(Path("--"), *words, processes=2)  # after this mark, torchrun leaves --n alone
    assert {path.name for path in Path().glob("rank-*")} == {"rank-0", "rank-1"}
    one, two = ([(r["question_id"], r["text"]) for r in read_lines(f"{run}/rollouts.jsonl")] for run in ("one", "two"))
    assert one == two and len(read_lines("two/predictions.jsonl")) == 7


def test_more_processes_take_as_many_steps_under_the_guard_and_wait_for_a_slow_one(quick):
    Path("slow.py").write_text(
        "import sys, time, torch.distributed as distributed\n"
        "from ttrl.commands import cli, run\n"
        "write = run.summarise\n"
        "def slowly(*given):\n"
        "    backend = distributed.group.WORLD._get_backend(__import__('torch').device('cpu'))\n"
        "    open('patience', 'w').write(str(backend.options._timeout.total_seconds()))\n"
        "    time.sleep(2)\n"
        "    return write(*given)\n"
        "run.summarise = slowly\n"
        "cli.main(['train', *sys.argv[1:]])\n"
    )
    settings = quick | {"adapt": 3, "limit": 4, "output": "run", "base_vote": False}
    done = plain.run_command(Path("slow.py"), *plain.flags(settings), processes=2)
    training = json.loads(Path("run/summary.json").read_text())["training"]
    assert training["stopped"] or (training["steps"], len(training["checks"])) == (9, 2)
    assert "6 epochs make the paper's steps" in done.stderr and float(Path("patience").read_text()) >= 3600


def test_two_processes_share_out_predict(small, checkpoint):
    small |= {"teacher": checkpoint("clip")}
    ttrl.predict(**small, limit=5, output="one")
    plain.run_command(
        "predict", *plain.flags(small), "--limit", "5", "--batch_size", "2", "--output", "two", processes=2
    )
    one, two = (read_lines(f"{run}/predictions.jsonl") for run in ("one", "two"))
    assert [row["confidence"] for row in two] == pytest.approx([row["confidence"] for row in one], abs=1e-4)
