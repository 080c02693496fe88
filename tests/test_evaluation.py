"""`ttrl eval`, `rescore` and `compare` from end to end, on tiny models."""

import json
import zipfile
from collections import Counter
from pathlib import Path
from statistics import fmean

import plain
import pytest
from conftest import read_lines, write_lines
from plain import summary_of

import ttrl
from ttrl.commands import engines


def test_the_figures_follow_from_the_stored_rollouts(quick):
    summary = ttrl.evaluate(**quick, rollouts="arch", paths="paper", temperature=1.5, output="run")
    gold = {row["id"]: row["answer"] for row in read_lines(quick["data"])}
    rows = read_lines("run/rollouts.jsonl")
    pools = {name: [row["answer"] for row in rows if row["question_id"] == name] for name in gold}
    metrics, coverage = summary["metrics"], summary["coverage"]
    assert (summary["questions"], len(rows)) == (12, 108)
    assert metrics["pass@1"] == pytest.approx(fmean(row["answer"] == gold[row["question_id"]] for row in rows))
    assert metrics["pass@9"] == fmean(gold[name] in pool for name, pool in pools.items())
    assert coverage[2]["in_order"] == fmean(gold[name] in pool[:3] for name, pool in pools.items())
    assert coverage[8]["guessing"] == pytest.approx(1 - 0.75**9)
    assert metrics["unreadable"] == fmean(row["repaired"] for row in rows) > 0
    assert summary["without_repair"]["pass@1"] < metrics["pass@1"]

    chosen = {row["question_id"]: row["answer"] for row in read_lines("run/predictions.jsonl")}
    written = {name: [r["answer"] for r in rows if r["question_id"] == name and not r["repaired"]] for name in gold}
    assert all(pool.count(chosen[name]) == max(Counter(pool).values()) for name, pool in written.items() if pool)
    assert metrics["majority"] >= summary["without_repair"]["majority"]
    assert metrics["majority"] == fmean(chosen[name] == gold[name] for name in gold)
    assert summary["strata"]["half"]["odd"]["questions"] == 6 and summary["strata"]["half"]["odd"]["small"]
    assert len(summary["paths"]) == 9 and sum(tier["questions"] for tier in summary["tiers"]) == 12
    assert summary["cost"]["calls"] == pytest.approx(9 + 9 * metrics["unreadable"])


def test_the_batch_size_changes_no_reply(quick):
    for size in (1, 5):
        ttrl.evaluate(**quick, rollouts="arch", rotate=True, batch_size=size, output=str(size))
    one, five = ([(row["text"], row["answer"]) for row in read_lines(f"{size}/rollouts.jsonl")] for size in (1, 5))
    assert one == five


def test_unlabelled_data_gives_predictions_and_a_submission(quick, tmp_path):
    rows = [{"id": row["id"], "image": row["image"], "language": "Bulgarian"} for row in read_lines(quick["data"])]
    data = write_lines(tmp_path / "data/test.jsonl", rows)
    summary = ttrl.evaluate(**quick | {"data": data}, choices=list("ABCDE"), n=2, imageclef=True, output="run")
    assert "majority" not in summary["metrics"] and "accuracy is unknown" in summary["verdict"]
    entries = json.loads(zipfile.ZipFile("run/submission.zip").read("predictions.json"))
    assert [entry["question_id"] for entry in entries] == [row["id"] for row in rows]
    assert all(entry["answer_key"] in "ABCDE" and entry["language"] == "Bulgarian" for entry in entries)


def test_rescore_loads_no_model_keeps_the_original_and_equals_a_fresh_run(quick, monkeypatch):
    ttrl.evaluate(**quick, output="run")
    fresh = ttrl.evaluate(**quick, selector="confidence", k=3, output="fresh")
    stored = {path: path.read_bytes() for path in Path("run").iterdir()}
    monkeypatch.setattr(engines, "load_model", lambda *_: pytest.fail("a model was loaded"))
    Path("data").rename("gone")
    plain.main("rescore", "run", "--selector", "confidence", "--k", 3)
    assert summary_of("run-rescored")["metrics"] == fresh["metrics"] and "pass@4" not in fresh["metrics"]
    assert read_lines("run-rescored/predictions.jsonl") == read_lines("fresh/predictions.jsonl")

    Path("reader.py").write_text("def always_b(text, choices, kind):\n    return 'B'\n")
    plain.main("rescore", "run", "--reader", "reader.py:always_b", "--output", "read-again")
    assert summary_of("read-again")["metrics"]["pass@9"] == 0.25
    with pytest.raises(SystemExit):
        plain.main("rescore", "run", "--k", 10)
    assert stored == {path: path.read_bytes() for path in Path("run").iterdir()}


@pytest.mark.parametrize("selector", ["critic", "prm"])
def test_rescoring_with_a_judge_equals_selecting_with_it_at_once(quick, checkpoint, selector):
    judge = {"selector": selector, "prm": checkpoint("qwen2.5-vl"), "skip_agreement": 2}
    ttrl.evaluate(**quick, limit=3, n=3, output="run")
    ttrl.evaluate(**quick | judge, limit=3, n=3, output="fresh")
    plain.main("rescore", "run", *plain.flags(judge), "--output", "judged")
    assert read_lines("judged/predictions.jsonl") == read_lines("fresh/predictions.jsonl")
    assert all("score" in row for row in read_lines("judged/rollouts.jsonl"))


def test_users_plug_in_a_scorer_a_selector_a_method_and_an_engine(quick):
    Path("plugins.py").write_text(
        "from ttrl.rollouts.types import Reply, Variant\n"
        "def likes_c(chains):\n    return [float('C' in chain.steps[-1]) for chain in chains]\n"
        "def last(question, rollouts):\n    return rollouts[-1].answer\n"
        "def twice(context, questions):\n"
        "    return context.sampler.sample(questions, [[Variant()] * 2] * len(questions))\n"
        "class Counting:\n"
        "    def __init__(self, config, prompter):\n        self.prompter = prompter\n"
        "    def generate(self, requests):\n        return [Reply('ABCD'[at % 4]) for at in range(len(requests))]\n"
    )
    settings = quick | {"engine": "plugins.py:Counting", "limit": 1, "n": 4}
    ttrl.evaluate(**settings, selector="prm", prm="plugins.py:likes_c", output="scored")
    ttrl.evaluate(**settings, selector="plugins.py:last", method="plugins.py:twice", output="own")
    assert [read_lines(f"{run}/predictions.jsonl")[0]["answer"] for run in ("scored", "own")] == ["C", "B"]


def test_a_text_only_prm_on_images_warns(quick, checkpoint, caplog):
    ttrl.evaluate(**quick, limit=1, n=2, selector="prm", prm=checkpoint("text"), skip_agreement=2)
    assert "reads only text" in caplog.text


def test_compare_pairs_the_shared_questions(quick, capsys):
    for name, settings in {"a": {}, "b": {"limit": 8, "rotate": True}, "c": {"method": "zero-shot"}}.items():
        ttrl.evaluate(**quick | settings, output=name)
    capsys.readouterr()
    plain.main("compare", "a", "b", "c", "--json")
    result = json.loads(capsys.readouterr().out)
    gold = [row["answer"] for row in read_lines(quick["data"])]
    a, b = (
        [r["answer"] == g for r, g in zip(read_lines(f"{run}/predictions.jsonl"), gold[:8], strict=False)]
        for run in "ab"
    )
    pair = result["pairs"][0]
    assert result["questions"] == 8 and result["runs"][2]["calls"] == 1
    assert pair["fixed"] == sum(new and not old for old, new in zip(a, b, strict=True))
    assert pair["difference"] == pytest.approx(fmean(b) - fmean(a))
    assert pair["p_bonferroni"] == min(1, 3 * pair["p_value"])
    plain.main("compare", "a", "b")
    assert "Corrections" in capsys.readouterr().out


def test_equal_ids_on_other_questions_are_not_compared(quick, tmp_path, capsys):
    other = write_lines(
        tmp_path / "data/other.jsonl", [row | {"question": "Why?"} for row in read_lines(quick["data"])]
    )
    for name, data in (("a", quick["data"]), ("b", other)):
        ttrl.evaluate(**quick | {"data": data}, method="zero-shot", output=name)
    with pytest.raises(SystemExit):
        plain.main("compare", "a", "b")
    assert "share no question" in capsys.readouterr().err
