"""Two CPU processes against one."""

import json
from collections import Counter
from pathlib import Path

import plain
import torch
from conftest import read_lines
from safetensors.torch import load_file

import ttrl


def test_two_processes_train_as_one_with_twice_the_batch(quick):
    settings = quick | {"adapt": 7, "limit": 9, "epochs": 1, "rollouts": "arch", "lora_dropout": 0.0, "check_every": 2}
    ttrl.train(**settings, grpo={"per_device_train_batch_size": 12}, output="one")
    plain.run_command("train", *plain.flags(settings | {"wandb": "offline"}), processes=2)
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
    plain.run_command(launcher, *plain.flags(settings), "--reader", "ranks.py:read", "--output", "two", processes=2)
    assert {path.name for path in Path().glob("rank-*")} == {"rank-0", "rank-1"}
    one, two = ([(r["question_id"], r["text"]) for r in read_lines(f"{run}/rollouts.jsonl")] for run in ("one", "two"))
    assert one == two and len(read_lines("two/predictions.jsonl")) == 7
