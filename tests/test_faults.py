"""No success is reported that was not one, and every run can be finished."""

import json
import os
import re
import shutil
from pathlib import Path

import peft
import plain
import pytest
import torch
import transformers
from conftest import read_lines, write_lines
from plain import refusal
from safetensors.torch import load_file, save_file

import ttrl
from ttrl import UserError
from ttrl.plugins import find_part
from ttrl.training.trainers import ExactTrainer, SampledTrainer

BRIEF = {"limit": 6, "adapt": 4, "epochs": 2, "check_every": 2, "guard": False, "preflight": False, "batch_size": 2}
BRIEF["questions_per_step"] = 1
WAYS = [{}, {"ask": "letters", "consult": "none"}]


@pytest.mark.parametrize("way", WAYS)
def test_a_loss_that_is_not_finite_fails_the_run_and_keeps_the_last_good_adapter(small, monkeypatch, capsys, way):
    settings = small | BRIEF | way | {"temperature": 2.0, "grpo": {"lr_scheduler_type": "constant"}}
    ttrl.train(**settings | {"grpo": settings["grpo"] | {"max_steps": 2}}, output="cut")
    trainer = SampledTrainer if way else ExactTrainer
    loss = trainer.compute_loss
    monkeypatch.setattr(
        trainer,
        "compute_loss",
        lambda self, *a, **k: loss(self, *a, **k) * (torch.nan if self.state.global_step == 3 else 1),
    )
    Path("settings.yaml").write_text(json.dumps(settings))
    refusal(capsys, "train", "--config", "settings.yaml", "--output", "run")
    summary = json.loads(Path("run/summary.json").read_text(), parse_constant=pytest.fail)
    assert "Training failed after step 3: the loss is not finite. The adapter is from step 2" in summary["verdict"]
    assert plain.adapter_bytes("run") == plain.adapter_bytes("cut")


def test_weights_that_blow_up_are_not_saved(small):
    summary = ttrl.train(**small | BRIEF, learning_rate=1e30, output="run")
    assert (
        summary["training"]["failed"] and summary["training"]["kept_step"] == 0 and "No clear" not in summary["verdict"]
    )
    assert all(weight.abs().max() < 10 for weight in load_file("run/adapter/adapter_model.safetensors").values())


@pytest.mark.parametrize("settings", [{"method": "zero-shot"}, {}, {"ask": "names"}])
def test_logits_that_are_not_finite_stop_an_evaluation(small, settings):
    model = transformers.AutoModelForImageTextToText.from_pretrained(small["model"])
    model.lm_head.register_forward_hook(
        lambda _, inputs, logits: logits * (torch.nan if len(logits) > 1 and logits.dim() == 2 else 1)
    )
    with pytest.raises(UserError, match="logits for question q0 are not finite"):
        ttrl.evaluate(**small | settings | {"model": model}, output="run")
    assert not Path("run/summary.json").exists() and "not finite" in Path("run/stopped.txt").read_text()


def test_an_adapter_loads_whole_or_is_refused(small, caplog):
    ttrl.train(**small | BRIEF | {"epochs": 1}, output="run")
    file = "run/adapter/adapter_model.safetensors"
    weights = load_file(file)
    for damaged, message in [
        ({name.replace("base_model.model.", "other."): value for name, value in weights.items()}, "lacks 112 of 112"),
        ({name: value for name, value in weights.items() if ".layers.0." not in name}, "lacks 14 of 112"),
        ({name: value * torch.nan for name, value in weights.items()}, "not finite"),
    ]:
        save_file(damaged, file)
        with pytest.raises(UserError, match=message):
            ttrl.evaluate(**small, adapter="run")

    base = transformers.AutoModelForImageTextToText.from_pretrained(small["model"])
    config = peft.LoraConfig(r=2, target_modules=r".*vision_model.*q_proj|.*up_proj", init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained("foreign")
    ttrl.train(**small | BRIEF | {"epochs": 1}, adapter="foreign", output="more")
    assert "lie in the vision tower" in caplog.text
    cached, fresh = (ttrl.predict(**small, adapter="foreign", limit=2, cache_gb=size) for size in (1, 0))
    assert cached == fresh, "the base model's encodings are not taken for the adapter's"


def test_cut_off_replies_and_unequal_conditions_are_said(quick, capsys):
    assert "replies were cut off" in ttrl.evaluate(**quick | {"max_new_tokens": 1}, limit=3, output="a")["verdict"]
    ttrl.evaluate(**quick | {"max_new_tokens": 8, "max_pixels": 4096}, limit=3, reasoning=True, output="b")
    capsys.readouterr()
    plain.main("compare", "a", "b")
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("--max_new_tokens was 1 and 8", "different prompts", "image budgets"))


@pytest.mark.parametrize(
    "name", ["rollouts.jsonl", "predictions.jsonl", "questions.jsonl", "thumbnails.jsonl", "state.json"]
)
def test_a_damaged_folder_is_refused_by_the_files_name(quick, capsys, name):
    ttrl.evaluate(**quick, limit=4, n=2, output="run")
    lines = Path("run", name).read_bytes().splitlines(keepends=True)
    for content in (b"".join(lines[: len(lines) // 2]), b"".join(lines)[:-9], b"\0" * len(b"".join(lines)), None):
        Path("run", name).unlink() if content is None else Path("run", name).write_bytes(content)
        assert name in refusal(capsys, "rescore", "run", "--k", 1)
    assert not Path("run-rescored/state.json").exists()


def test_a_damaged_checkpoint_is_refused_by_the_files_name(small, monkeypatch):
    with plain.stopping_at(monkeypatch, checkpoint="checkpoint-4"):
        ttrl.train(**small | BRIEF, output="run")
    Path("run/checkpoints/checkpoint-2/optimizer.pt").unlink()
    with pytest.raises(UserError, match="checkpoint-2/optimizer.pt is missing"):
        ttrl.train(output="run", resume=True)


def test_masking_cut_off_replies_masks_those_alone(quick):
    def trained(tokens, masks):
        settings = (
            quick | BRIEF | {"max_new_tokens": tokens, "epochs": 1, "grpo": {"mask_truncated_completions": masks}}
        )
        run = ttrl.train(**settings, base_vote=False)["output"]
        return plain.lora_b(run), [row["truncated"] for row in read_lines(f"{run}/rollouts.jsonl") if "reward" in row]

    (masked, cut_off), (unmasked, _) = trained(200, True), trained(200, False)
    assert not any(cut_off) and masked.any() and torch.equal(masked, unmasked)
    assert not torch.equal(trained(2, True)[0], trained(2, False)[0])


def test_a_plugin_file_is_the_very_file_that_was_named():
    for path, value in (("v1/mine.py", 1), ("v2/mine.py", 2), ("selectors.py", 3), ("v1/mine.py", 4)):
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(f"def pick():\n    return {value}\n")
        assert find_part(f"{path}:pick", "--selector")() == value


@pytest.mark.parametrize("way", WAYS)
def test_photos_that_break_or_vanish_cost_their_questions_and_not_the_run(small, monkeypatch, way):
    Path("data/questions.jsonl").unlink()
    settings = small | BRIEF | way | {"data": "data", "question": "Which?", "choices": ["red", "blue"], "limit": None}
    with plain.stopping_at(monkeypatch, checkpoint="checkpoint-4"):
        ttrl.train(**settings, cache_gb=0, output="run")
    progress = json.loads(Path("run/state.json").read_text())["notes"]
    (gone, *_), (holed, also_gone, *_) = progress["adapt"], progress["held_out"]
    content = bytearray(Path("data", holed).read_bytes())
    content[1500:2000] = bytes(500)  # its two ends stay sound, so only decoding finds it
    Path("data", holed).write_bytes(content)
    for name in (gone, also_gone):
        Path("data", name).unlink()
    summary = ttrl.train(output="run", resume=True)
    assert (
        summary["lost"].keys() == {gone, holed, also_gone} and summary["questions"] == 6 and gone in summary["verdict"]
    )
    assert Path("run/predictions.csv").read_text(encoding="utf-8-sig").count("unreadable:") == 3


def test_data_that_has_moved_resumes(quick, monkeypatch):
    ttrl.evaluate(**quick, n=2, batch_size=4, output="whole")
    with plain.stopping_at(monkeypatch, scored=8):
        ttrl.evaluate(**quick, n=2, batch_size=4, output="run")
    shutil.move("data", "moved")
    plain.main("eval", "--output", "run", "--resume", "--data", "moved/questions.jsonl")
    assert read_lines("run/rollouts.jsonl") == read_lines("whole/rollouts.jsonl")


def test_a_stopped_rescore_leaves_nothing_and_a_stopped_preflight_its_reason(quick, monkeypatch, caplog):
    ttrl.evaluate(**quick, limit=2, output="run")
    with plain.stopping_at(monkeypatch, sampled=True, raises=SystemExit):
        plain.main("rescore", "run", "--output", "again")
    assert "--resume" not in caplog.text
    plain.main("rescore", "run", "--output", "again")
    with pytest.raises(UserError):
        ttrl.train(**quick, limit=3, temperature=0.0, rotate=False, output="hopeless")
    assert "rewards are equal" in Path("hopeless/stopped.txt").read_text()
    ttrl.train(**quick, limit=3, epochs=1, output="hopeless")
    assert not Path("hopeless/stopped.txt").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --grpo.loss_type grop", "is one of grpo"),
        ("train --grpo.per_device_train_batch_size 0", "at least 1"),
        ("eval --output data/0.png/run", "Could not write"),
        ("eval --method odd.py:nothing", "a list of rollouts for each"),
        ("eval --engine odd.py:Mute", "gave 0 replies"),
        ("eval --selector prm --prm odd.py:nothing --skip_agreement 2", "a finite number for each"),
        ("train --reward odd.py:none", "must give 6 finite numbers"),
    ],
)
def test_foreseeable_failures_end_in_one_clear_line(quick, capsys, words, message):
    Path("odd.py").write_text(
        "def nothing(*_):\n    return []\ndef none(*_):\n    pass\n"
        "class Mute:\n    generate = nothing\n"
        "    def __init__(self, config, prompter):\n        self.prompter = prompter\n"
    )
    command, *rest = words.split()
    assert message in refusal(capsys, command, *plain.flags(quick), "--limit", 2, *rest).splitlines()[-1]


def test_escapes_do_not_reach_the_terminal_and_latin_1_names_are_listed(quick, capsys):
    rows = [row | {"question": "\x1b[2J\x9b1m?"} for row in read_lines(quick["data"])]
    plain.main(
        "train", *plain.flags(quick | {"data": write_lines("data/escaped.jsonl", rows), "limit": 2, "epochs": 1})
    )
    printed = "".join(capsys.readouterr())
    assert r"\x1b[2J" in printed and "\x1b[2J" not in printed and "\x9b" not in printed
    assert "2 questions" in printed, "a run opens with what it understood"
    Path("latin").mkdir()
    shutil.copy("data/0.png", os.fsdecode(b"latin/m\xe9sange.png"))
    listing = plain.run_command("data", "--data", "latin", "--question", "What?", "--choices", "robin,", "wren").stdout
    assert json.loads(listing)["choices"] == ["robin", "wren"]
    ttrl.predict(**quick | {"data": "latin"}, question="What?", choices=["robin", "wren"], output="named")
    assert "sange.png" in Path("named/predictions.csv").read_text(encoding="utf-8-sig")


def test_a_run_says_where_it_runs_and_what_to_do_when_memory_runs_out(quick, capsys, monkeypatch):
    def too_big(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(transformers.Trainer, "training_step", too_big)
    printed = plain.refusal(capsys, "train", *plain.flags(quick), "--limit", 2, "--preflight", "false")
    assert re.search(r"runs on (cpu|cuda\S*), in float32", printed) and "Out of memory. Start anew" in printed


def test_a_model_with_code_of_its_own_is_pointed_to_its_twin(quick):
    Path("custom").mkdir()
    Path("custom/config.json").write_text('{"model_type": "internvl_chat", "auto_map": {"AutoConfig": "a.Config"}}')
    with pytest.raises(ttrl.UserError, match="custom-hf"):
        ttrl.predict(**quick | {"model": "custom"})
