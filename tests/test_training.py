"""`ttrl.train` from end to end, on tiny models."""

import json
from collections import Counter
from pathlib import Path

import peft
import plain
import pytest
import tiny
import torch
import transformers
from conftest import read_lines, write_lines, write_questions
from plain import lora_b
from safetensors.torch import load_file

import ttrl
from ttrl.data.load import load_questions
from ttrl.data.types import DataConfig
from ttrl.rollouts.wording import Wording

SHORT = {"adapt": 4, "epochs": 1, "limit": 6}


def rollouts(run, phase):
    return [row for row in read_lines(Path(run, "rollouts.jsonl")) if row["phase"] == phase]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_gold_answers_never_reach_the_adapter(quick, checkpoint, tmp_path, family):
    rows = read_lines(write_questions(tmp_path / "data", 5, images=family != "text"))
    versions = plain.with_and_without_gold(rows)
    for name, version in versions.items():
        data = write_lines(tmp_path / "data" / f"{name}.jsonl", version)
        settings = {"model": checkpoint(family), "data": data, "rollouts": "arch", "paths": "2:4,3:5", "adapt": 3}
        ttrl.train(**quick | settings, epochs=1, base_vote=False, output=name)
    assert lora_b("kept").any()
    assert plain.adapter_bytes("kept") == plain.adapter_bytes("deleted") == plain.adapter_bytes("scrambled")


@pytest.mark.parametrize("family", ["smolvlm", "qwen3.5"])
def test_plain_peft_loads_the_adapter_and_gives_the_reported_replies(quick, checkpoint, family):
    ttrl.train(**quick | {"model": checkpoint(family)} | SHORT, guard=False, grpo={"learning_rate": 1e-3}, output="run")
    base = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint(family))
    stock = peft.PeftModel.from_pretrained(base, "run/adapter")
    model = plain.load(checkpoint(family), max_pixels=1024)
    questions = {question.id: question for question in load_questions(DataConfig(quick["data"])).questions}
    for row in rollouts("run", "after"):
        inputs = plain.stock_inputs(model, Wording().chat(questions[row["question_id"]]))
        banned = model.prompter.placeholder_ids
        reply = stock.generate(**inputs, do_sample=False, max_new_tokens=3, suppress_tokens=banned)
        assert model.prompter.tokenizer.decode(reply[0, inputs["input_ids"].shape[1] :], True) == row["text"]
    assert [r["logprob"] for r in rollouts("run", "after")] != [r["logprob"] for r in rollouts("run", "before")]

    weights = load_file("run/adapter/adapter_model.safetensors")
    assert all(("text_model.layers" in name or "language_model.layers" in name) for name in weights)
    assert {weight.dtype for weight in weights.values()} == {torch.float32}
    assert any("linear_attn" in name for name in weights) == (family == "qwen3.5")
    config = stock.peft_config["default"]
    assert (config.r, config.lora_alpha, config.lora_dropout) == (32, 64, 0.05)


def test_the_run_folder_and_the_summary(quick, capsys):
    summary = ttrl.train(**quick, adapt=4, epochs=2, rollouts="arch", output="run")
    assert {"config.yaml", "rollouts.jsonl", "summary.json", "report.html", "adapter"} <= {
        path.name for path in Path("run").iterdir()
    }
    assert summary == json.loads(Path("run/summary.json").read_text()) | {"output": "run"}
    assert (summary["format"], summary["questions"], summary["scored_on"]) == (1, 8, "held-out")
    assert {"greedy", "majority", "unreadable", "truncated"} <= summary["before"].keys()
    assert all(summary["seconds"][phase] > 0 for phase in ("load", "screen", "rollouts", "train"))

    gold = {row["id"]: row["answer"] for row in read_lines(quick["data"])}
    trained = {row["question_id"] for row in rollouts("run", "train")}
    for phase in ("before", "after"):
        marks = [
            r["answer"] == gold[r["question_id"]] for r in rollouts("run", phase) if r["question_id"] not in trained
        ]
        assert summary[phase]["greedy"] == pytest.approx(sum(marks) / 8)
    change = summary["change"]
    assert change["from_readability"] + change["from_changed_answers"] == pytest.approx(change["difference"])
    assert "Right by majority of replies" in capsys.readouterr().out

    plain.main("train", "--config", "run/config.yaml", "--output", "again")
    assert plain.adapter_bytes("again") == plain.adapter_bytes("run")


def test_without_answers_it_reports_agreement_and_claims_no_gain(quick, tmp_path):
    rows = [
        {"image": row["image"], "question": "What?", "choices": row["choices"]} for row in read_lines(quick["data"])
    ]
    summary = ttrl.train(**quick | {"data": write_lines(tmp_path / "data/mine.jsonl", rows[:3])}, epochs=1)
    assert summary["scored_on"] == "training" and "greedy" not in summary["after"]
    assert "agreement" in summary["after"] and "answers_changed" in summary["change"]
    assert "no gain can be claimed" in summary["verdict"]


@pytest.mark.parametrize("count", [1, 7])
def test_no_question_is_dropped_for_not_filling_a_batch(quick, count):
    batches = {"per_device_train_batch_size": 12, "gradient_accumulation_steps": 2}
    summary = ttrl.train(**quick, limit=count, epochs=1, preflight=False, grpo=batches, output="run")
    assert {row["question_id"] for row in rollouts("run", "train")} == {f"q{number}" for number in range(count)}
    assert summary["training"]["steps"] == -(-count // 4)


def test_a_group_split_over_accumulation_steps_gives_the_same_adapter(quick):
    for name, (rows, steps) in {"whole": (6, 1), "split": (2, 3)}.items():
        batches = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": steps}
        ttrl.train(**quick | SHORT, lora_dropout=0.0, guard=False, base_vote=False, grpo=batches, output=name)
    assert (lora_b("whole") - lora_b("split")).norm() < 0.01 * lora_b("whole").norm()


def test_each_option_is_shown_first_equally_often_over_the_epochs(quick):
    ttrl.train(**quick, limit=1, epochs=2, preflight=False, output="run")
    assert Counter(row["shift"] for row in rollouts("run", "train")) == dict.fromkeys(range(4), 3)


def test_groups_with_no_readable_reply_move_nothing(quick):
    Path("blind.py").write_text("def read(text, choices, kind):\n    return None\n")
    with pytest.raises(ttrl.UserError, match="Training cannot work: 100% of the replies commit to no answer"):
        ttrl.train(**quick | SHORT, reader="blind.py:read", output="run")
    summary = ttrl.train(**quick | SHORT, reader="blind.py:read", preflight=False, output="run")
    assert summary["training"]["updates"] == 0 and not lora_b("run").any()
    assert "No group carried any signal" in summary["verdict"]


def test_the_preflight_stops_a_run_whose_groups_all_agree(quick):
    with pytest.raises(ttrl.UserError, match="rewards are equal within each"):
        ttrl.train(**quick | SHORT, temperature=0.0, rotate=False)


def test_training_raises_the_majoritys_share(quick):
    settings = {"limit": 3, "epochs": 10, "temperature": 1.0, "rotate": False, "guard": False, "base_vote": False}
    summary = ttrl.train(**quick | settings | {"max_new_tokens": 1}, grpo={"learning_rate": 1e-3})
    agreement = [point["agreement"] for point in summary["training"]["curve"]]
    assert sum(agreement[-9:]) / 9 > sum(agreement[:9]) / 9 + 0.1


@pytest.mark.parametrize("checkpointing", [False, True])
def test_at_learning_rate_zero_no_reply_changes(quick, checkpointing):
    ttrl.train(**quick | SHORT, grpo={"learning_rate": 0.0, "activation_checkpointing": checkpointing}, output="run")
    before, after = ([(r["text"], r["logprob"]) for r in rollouts("run", phase)] for phase in ("before", "after"))
    assert [text for text, _ in before] == [text for text, _ in after]
    assert [logprob for _, logprob in before] == pytest.approx([logprob for _, logprob in after], abs=1e-5)


@pytest.mark.parametrize("reward", ["frequency", "gated", "frozen", "certainty", "random", "format", "gold"])
def test_every_reward_trains_and_controls_are_marked(quick, reward):
    settings = {
        "temperature": 1.5 if reward == "format" else 0.6,
        "min_agreement": 0.2,
        "base_vote": False,
        "guard": False,
    }
    summary = ttrl.train(**quick | SHORT | settings, reward=reward, output="run")
    assert lora_b("run").any()
    is_control = reward in ("random", "format", "gold")
    assert summary["control"] == is_control == ("Control run" in Path("run/report.html").read_text())


def test_a_users_reward_is_called_and_checked(quick):
    Path("mine.py").write_text(
        "def short(question, rollouts):\n    return [-len(rollout.text) for rollout in rollouts]\n"
        "def broken(question, rollouts):\n    return [1.0]\n"
    )
    ttrl.train(**quick | SHORT, reward="mine.py:short", output="run")
    assert all(row["reward"] == -len(row["text"]) for row in rollouts("run", "train"))
    with pytest.raises(ttrl.UserError, match="must give 6 finite numbers"):
        ttrl.train(**quick | SHORT, reward="mine.py:broken")


def test_more_rollouts_vote_than_are_trained_on(quick):
    ttrl.train(**quick | SHORT, n=4, votes=10, output="run")
    rows = rollouts("run", "train")
    assert (len(rows), sum("reward" in row for row in rows)) == (40, 16)


def test_the_guard_stops_a_collapse_and_keeps_the_last_healthy_adapter(quick):
    Path("ruin.py").write_text("def mute(question, rollouts):\n    return [r.answer is None for r in rollouts]\n")
    settings = quick | {"reward": "ruin.py:mute", "temperature": 1.0, "check_every": 2, "base_vote": False, "limit": 6}
    settings |= {"max_new_tokens": 1, "epochs": 10}
    summary = ttrl.train(**settings, grpo={"learning_rate": 1e-4}, output="run")
    training = summary["training"]
    assert training["stopped"] and 0 < training["kept_step"] < training["steps"] < 60
    assert "The guard stopped training" in summary["verdict"]
    ttrl.train(**settings, guard=False, grpo={"learning_rate": 1e-4, "max_steps": training["kept_step"]}, output="cut")
    assert plain.adapter_bytes("run") == plain.adapter_bytes("cut")


def test_training_can_start_from_an_adapter_but_not_from_another_models(quick, checkpoint):
    ttrl.train(**quick | SHORT, guard=False, grpo={"learning_rate": 1e-3}, output="first")
    ttrl.train(**quick | SHORT, adapter="first", output="second")
    started, ended = rollouts("second", "before"), rollouts("first", "after")
    assert [row["logprob"] for row in started] == pytest.approx([row["logprob"] for row in ended], abs=1e-5)
    assert not torch.equal(lora_b("first"), lora_b("second"))
    for run in (ttrl.train, ttrl.evaluate):
        with pytest.raises(ttrl.UserError, match="was trained on"):
            run(**quick | {"model": checkpoint("smolvlm2")}, adapter="first")


@pytest.mark.parametrize(
    "precision", [{"dtype": "bfloat16"}, {"quantize": "4bit"}, {"quantize": "4bit", "dtype": "auto"}]
)
def test_low_precision_weights_train_an_fp32_adapter_with_layer_reuse(quick, precision):
    ttrl.train(**quick | SHORT | precision, rollouts="arch", paths="2:4,3:5x3", output="run")
    weights = lora_b("run")
    assert weights.dtype == torch.float32 and weights.isfinite().all() and (weights != 0).float().mean() > 0.9
    assert ttrl.evaluate(**quick | precision, adapter="run", limit=2)["questions"] == 2


def test_four_bit_quantises_the_decoder_alone(checkpoint):
    from bitsandbytes.nn import Linear4bit

    from ttrl.models.load import load_model, load_prompter

    model = load_model(checkpoint(), load_prompter(checkpoint()), torch.device("cpu"), "float32", "4bit")
    quantised = [name for name, part in model.module.named_modules() if isinstance(part, Linear4bit)]
    assert len(quantised) == 7 * tiny.LAYERS and all("text_model.layers" in name for name in quantised)
