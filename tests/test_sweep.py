"""Sweeps, and the comparison of their arms."""

import csv
import json
import random
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import plain
import pytest
import yaml
from conftest import read_lines, save_noise, write_lines
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.metrics import BLEU

import ttrl
from ttrl import journal
from ttrl.models.encoder import ImageEncoder
from ttrl.statistics import diversity, over_seeds


def write_sweep(command, base, grid):
    Path("sweep.yaml").write_text(yaml.safe_dump({"command": command, "base": base, "grid": grid}, sort_keys=False))
    return "sweep", "sweep.yaml", "--output", "sweep"


def test_a_sweep_survives_a_stop_and_a_refusal_and_ends_in_a_table(small, monkeypatch, capsys):
    base = small | {"limit": 6, "adapt": 2, "epochs": 1, "guard": False, "preflight": False, "learning_rate": 1e-2}
    arms = {"plain": None, "arch": {"rollouts": "arch", "paths": "2:4"}, "deep": {"rollouts": "arch", "paths": "20:22"}}
    words = write_sweep("train", base, {"pool": arms, "seed": [0, 1]})
    with plain.stopping_at(monkeypatch, scored=6, raises=SystemExit):
        plain.main(*words)
    with pytest.raises(SystemExit):
        plain.main(*words)
    finished = Path("sweep/plain_seed-0/summary.json").stat().st_mtime_ns
    with pytest.raises(SystemExit):
        plain.main(*words)
    assert Path("sweep/plain_seed-0/summary.json").stat().st_mtime_ns == finished

    result = json.loads(Path("sweep/comparison.json").read_text())
    assert [(arm["seeds"], arm["questions"]) for arm in result["arms"]] == [(2, 4)] * 2, (
        "a seed does not move the split"
    )
    gains = [
        json.loads(Path(f"sweep/arch_seed-{seed}/summary.json").read_text())["change"]["difference"] for seed in (0, 1)
    ]
    arch = result["arms"][1]
    assert arch["gain"] == pytest.approx(fmean(gains)) and arch["arm"] == "arch" and arch["training_seconds"] > 0
    (pair,) = result["arm_pairs"]
    assert (pair["from"], pair["to"], pair["seeds"]) == ("plain", "arch", 2)
    assert pair["difference"] == pytest.approx(arch["after"] - result["arms"][0]["after"])
    assert arch["vote"] == pytest.approx(fmean(plain.summary_of(run)["before"]["majority"] for run in arch["runs"]))
    assert "does not fit a model of 8 layers" in result["failures"]["deep_seed-1"]
    assert len(list(csv.DictReader(Path("sweep/comparison.csv").read_text(encoding="utf-8-sig").splitlines()))) == 4
    assert (
        r"deep\_seed-0" in Path("sweep/comparison.tex").read_text()
        and "| Gain |" in Path("sweep/comparison.md").read_text()
    )
    assert Path("sweep/gain.png").read_bytes()[1:4] == b"PNG" and Path("sweep/gain.pdf").read_bytes()[:4] == b"%PDF"
    capsys.readouterr()
    for width in (200, 60):
        monkeypatch.setenv("COLUMNS", str(width))
        plain.main("compare", "sweep")
        printed = capsys.readouterr().out
        assert arch["arm"] in printed and "McNemar" not in printed and ("\n  Gain: " in printed) == (width == 60)


def test_the_arm_that_fills_the_cache_is_not_charged_for_it(small, monkeypatch):
    now, encode = [0.0], ImageEncoder._encode

    def slowly(*given):
        now[0] += 1000
        return encode(*given)

    monkeypatch.setattr(ImageEncoder, "_encode", slowly)
    monkeypatch.setattr(journal, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setenv("TTRL_CACHE", str(Path("cache").resolve()))
    base = small | {"limit": 6, "adapt": 2, "epochs": 1, "preflight": False, "cache_gb": 1}
    plain.main(*write_sweep("train", base, {"lora_rank": [2, 4]}))
    assert [plain.summary_of(f"sweep/lora_rank-{rank}")["seconds"]["images"] > 0 for rank in (2, 4)] == [True, False]
    assert [arm["training_seconds"] for arm in json.loads(Path("sweep/comparison.json").read_text())["arms"]] == [0, 0]


def test_an_evaluation_sweep_shares_a_wandb_group_and_refuses_a_changed_run(quick):
    words = write_sweep("eval", quick | {"limit": 3, "n": 3, "wandb": "offline"}, {"temperature": [0.5, 1.0]})
    plain.main(*words)
    assert Path("sweep/coverage.pdf").exists()
    from wandb.proto.wandb_internal_pb2 import RunRecord

    group = RunRecord(run_group="sweep").SerializeToString()
    assert [group in log.read_bytes() for log in Path("sweep").glob("*/wandb/offline-*/*.wandb")] == [True, True]
    with pytest.raises(SystemExit):
        plain.main(*words, "--n", 4)
    assert "n was 3 and is now 4" in Path("sweep/comparison.md").read_text()


def test_a_separate_file_is_scored_on_without_its_twins(small):
    rows = read_lines(small["data"])
    fresh = [row | {"image": save_noise(Path(f"data/new{at}.png"), 50 + at).name} for at, row in enumerate(rows[:3])]
    other = write_lines("data/other.jsonl", [*fresh, rows[3]])
    summary = ttrl.train(**small, limit=4, score_on=other, epochs=1, guard=False, preflight=False)
    assert (summary["training"]["questions"], summary["questions"], summary["left_out"]) == (4, 3, 1)


@pytest.mark.parametrize("seed_effect", [0.0, 0.06])
def test_an_arms_interval_covers_seeds_and_questions(seed_effect):
    draw, covered = random.Random(0), 0
    for _ in range(300):
        ease = [draw.choice([0.2, 0.8]) for _ in range(80)]
        lucks = [draw.gauss(0, seed_effect) for _ in range(3)]
        low, high = over_seeds([{at: draw.random() < p + luck for at, p in enumerate(ease)} for luck in lucks])[1]
        covered += low <= 0.5 <= high
    assert 0.93 <= covered / 300 < 1


@given(st.lists(st.lists(st.sampled_from(["a", "b", "c", "4.5,"]), max_size=7).map(" ".join), min_size=2, max_size=5))
def test_self_bleu_equals_sacrebleus_own(texts):
    scores = [
        BLEU(effective_order=True).sentence_score(t, texts[:at] + texts[at + 1 :]).score for at, t in enumerate(texts)
    ]
    assert diversity(texts) == pytest.approx(max(0, 1 - fmean(scores) / 100), abs=1e-9)


def test_the_baselines_run_and_the_table_says_where_arms_are_not_alike(small, checkpoint):
    sweep = yaml.safe_load((Path(__file__).parents[1] / "configs/baselines.yaml").read_text())
    arms = sweep["grid"]["arm"]
    arms["teacher"]["teacher"], arms["layer-reuse"]["paths"] = checkpoint("gemma3"), "2:4"
    arms["longer and faster"] = {"epochs": 3, "learning_rate": 0.01}
    base = small | {"limit": 6, "adapt": 2, "epochs": 1, "guard": False, "preflight": False}
    plain.main(*write_sweep("train", base, {"arm": arms}))
    result = json.loads(Path("sweep/comparison.json").read_text())
    assert [arm["arm"] for arm in result["arms"]] == list(arms) and len(result["arm_pairs"]) == 28
    text = Path("sweep/comparison.md").read_text()
    assert all(
        words in text for words in ("0.0002 and 0.01", "longer and faster 2", "not label-free", "sft to teacher")
    )
