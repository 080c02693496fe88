"""What a paper's table needs: the benchmarks' metrics, one's own wording, and SFT."""

import json
from pathlib import Path

import peft
import plain
import pytest
import torch
from conftest import read_lines, write_lines
from hypothesis import given
from hypothesis import strategies as st
from plain import summary_of
from scipy import stats

import ttrl
from ttrl.data.load import load_questions
from ttrl.data.scoring import is_reworded, score
from ttrl.data.types import DataConfig, Gold
from ttrl.models.prompts import Prompter
from ttrl.rollouts.wording import Wording
from ttrl.statistics import paired, wilson

SHORT = {"epochs": 1, "preflight": False, "guard": False}


@pytest.mark.parametrize(
    ("rule", "answer", "accepted", "worth"),
    [
        ("relaxed", "104.9", ["100"], 1),
        ("relaxed", "-94", ["-100"], 0),
        ("relaxed", "0.001", ["0"], 0),
        ("relaxed", "Africa.", ["africa"], 1),
        ("anls", "Coca  Cola", ["pepsi", "coca-cola"], 8 / 9),
        ("anls", "abxy", ["abcd"], 0),
        *(("vqa", "Two", ["2"] * n + ["3"] * (10 - n), worth) for n, worth in enumerate([0, 0.3, 0.6, 0.9, 1, 1])),
        ("vqa", "the dog", ["dog"], 1),
        ("equal", "104.9", ["100"], 0),
        ("anls", None, [""], 0),
    ],
)
def test_each_metric_is_the_published_one(rule, answer, accepted, worth):
    assert score(answer, Gold(tuple(accepted), rule)) == pytest.approx(worth)


@given(st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), min_size=1, max_size=30))
def test_intervals_hold_their_mean_with_parts_of_a_point_and_equal_scipys_without(pairs):
    before, after = zip(*pairs, strict=True)
    low, high = wilson(sum(after), len(after))
    assert low - 1e-9 <= sum(after) / len(after) <= high + 1e-9
    test = paired(before, after)
    assert test.interval[0] - 1e-9 <= test.difference <= test.interval[1] + 1e-9
    whole = round(sum(after))
    assert wilson(whole, len(after)) == pytest.approx(stats.binomtest(whole, len(after)).proportion_ci(method="wilson"))


def test_a_change_of_wording_is_told_from_one_of_content():
    assert all(is_reworded(*pair) for pair in [("A red sofa.", "sofa"), ("grey coat", "gray coat"), ("12 cats", "12")])
    assert not any(is_reworded(*pair) for pair in [("sofa", "bed"), ("10001", "10002"), ("1.5", "15"), ("yes", "no")])


def test_a_run_is_scored_by_its_metric_and_rescored_by_another(quick):
    Path("mine.py").write_text("def read(text, choices, kind):\n    return 'A' if choices else '102'\n")
    rows = [{"question": "How much?", "answer": ["102"] * 2 + ["7"] * 8}, {"question": "And now?", "answer": "100"}]
    rows.append({"question": "Which?", "choices": ["x", "y"], "answer": "A"})
    settings = quick | {"data": write_lines("open.jsonl", rows), "reader": "mine.py:read", "n": 1}
    assert ttrl.evaluate(**settings, metric="vqa", output="run")["metrics"]["majority"] == pytest.approx(1.6 / 3)
    plain.main("rescore", "run", "--metric", "relaxed", "--output", "relaxed")
    assert summary_of("relaxed")["metrics"]["majority"] == 1 and "relaxed metric" in summary_of("relaxed")["verdict"]


def test_an_instruction_and_a_system_prompt_reach_every_prompt_and_come_with_the_adapter(small, monkeypatch):
    chats, prompt = [], Prompter.prompt
    monkeypatch.setattr(Prompter, "prompt", lambda self, chat, *more: chats.append(chat) or prompt(self, chat, *more))

    def asked():
        found = {(c.system, c.turns[0].partition("\n")[2]) for c in chats if c.turns[0].startswith("What colour?")}
        chats.clear()
        return found

    words = ["--instruction", "yes: {brief}", "--system", "1.0", "--output", "run"]
    plain.main("train", *plain.flags(small | SHORT | {"adapt": 10}), *words)
    assert asked() == {("1.0", "yes: {brief}"), ("1.0", "")}, "a caption has no instruction"
    ttrl.predict(**small, adapter="run")
    assert asked() == {("1.0", "yes: {brief}"), ("1.0", "")}
    assert "yes: {brief}" in json.loads(Path("run/adapter/ttrl.json").read_text())["usage"]["prompt"]
    ttrl.predict(**small, adapter="run", instruction="", system="")
    assert asked() == {("", "")}


@pytest.mark.parametrize("gradient", ["exact", "sampled"])
def test_an_sft_step_is_a_step_on_the_plain_cross_entropy_of_the_vote(quick, gradient):
    settings = quick | SHORT | {"limit": 1, "rotate": False, "lora_dropout": 0.0, "learning_rate": 1.0}
    ttrl.train(**settings, loss="sft", gradient=gradient, grpo={"optim": "sgd", "max_grad_norm": 1e9}, output="run")
    (winner,) = {row["answer"] for row in read_lines("run/rollouts.jsonl") if row.get("reward") == 1}
    loaded = plain.load(quick["model"], max_pixels=quick["max_pixels"])
    model = peft.PeftModel.from_pretrained(loaded.module, "run/adapter", is_trainable=True)
    ups = [weight for name, weight in model.named_parameters() if "lora_B" in name]
    stepped = [weight.detach().clone() for weight in ups]
    for weight in ups:
        weight.data.zero_()
    chat = Wording().chat(load_questions(DataConfig(data=quick["data"], limit=1)).questions[0])
    logprobs = model(**loaded.prompter.stock_inputs(chat)).logits[0, -1].log_softmax(0)
    logprobs[loaded.prompter.first_token(chat, winner)].backward()
    ours, theirs = (torch.cat([one.flatten() for one in side]) for side in (stepped, [weight.grad for weight in ups]))
    assert (ours - theirs).norm() < 0.01 * theirs.norm()
    assert "trained with SFT" in Path("run/adapter/README.md").read_text()


def test_wandb_gets_the_guards_curves_and_each_rollouts_step_and_reward(quick):
    ttrl.train(**quick | {"wandb": "offline"}, limit=3, adapt=2, epochs=1, preflight=False, output="run")
    (log,) = Path("run").glob("wandb/offline-*/*.wandb")
    (path,) = Path("run").glob("wandb/offline-*/files/media/table/rollouts*.json")
    table = json.loads(path.read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert {row["step"] for row in rows if row["reward"] == 1} == {1, 2}
    assert b"guard/vitals/top_letter" in log.read_bytes()
