import importlib
import os
import re
from pathlib import Path

from conftest import save_noise

import ttrl
from ttrl.models.prompts import Prompter


def test_the_speed_benchmark_runs_on_a_random_qwen_and_its_peer_gives_our_replies(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    speed = importlib.import_module("speed")
    monkeypatch.setattr(speed, "alone", lambda work, *arguments: work(*arguments) | {"peak_gb": 0})
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(Prompter, "__init__", Prompter.__init__)  # the benchmark replaces it, in processes of its own
    sizes = "--questions 1 --long-questions 1 --peer-questions 1 --pool-questions 1 --photos 2 --tokens 4"
    monkeypatch.setattr("sys.argv", f"speed.py --random-qwen tiny --dtype float32 {sizes}".split())
    speed.main()
    printed = capsys.readouterr().out
    assert len(re.findall(r"(?: \d+\.\d\d \|){3} \d+\.\dx \|", printed)) == 7
    assert "replies equal the peer's: 100%" in printed


def test_a_trained_question_takes_few_operations(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    host, random_qwen = map(importlib.import_module, ("host", "random_qwen"))
    random_qwen.save_narrow("qwen3.5", tmp_path)
    photos = [save_noise(tmp_path / f"{at}.png", at) for at in range(4)]
    task = {"model": tmp_path, "data": photos, "question": "What?", "choices": random_qwen.NAMES, "wandb": "off"}
    counts = []
    for epochs in (1, 2):
        with host.Operations() as operations:
            ttrl.train(
                **task, epochs=epochs, consult="none", guard=False, preflight=False, base_vote=False, final_vote=False
            )
        counts.append(operations.count)
    assert 500 < (counts[1] - counts[0]) / 4 < 8000
