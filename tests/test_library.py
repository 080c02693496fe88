"""Models, pictures and results in memory, and layer reuse in a caller's own model."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import datasets
import pandas
import peft
import plain
import pytest
import tiny
import torch
import transformers
from conftest import COLOURS, read_lines, save_noise
from PIL import Image

import ttrl
from ttrl.models.paths import parse_paths
from ttrl.rollouts.local import TransformersEngine
from ttrl.rollouts.types import Request
from ttrl.rollouts.wording import Wording

ASK = {"question": "What colour?", "choices": COLOURS, "max_pixels": 1024, "wandb": "off", "dtype": "float32"}
BRIEF = {"epochs": 1, "preflight": False, "guard": False, "learning_rate": 1e-2}


@pytest.fixture
def photos(tmp_path):
    return [save_noise(tmp_path / f"photos/{number}.png", number) for number in range(4)]


@pytest.fixture
def held(checkpoint, monkeypatch):
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint())
    monkeypatch.setattr("ttrl.commands.engines.load_model", lambda *_: pytest.fail("a second copy was loaded"))
    return {
        "model": model.to("cuda" if torch.cuda.is_available() else "cpu"),
        "processor": transformers.AutoProcessor.from_pretrained(checkpoint()),
    }


def portrait(model):
    """All that a caller could notice."""
    parts = [
        (name, type(part), part.training, sorted(vars(part)), len(part._forward_hooks))
        for name, part in model.named_modules()
    ]
    weights = [(name, weight.requires_grad, weight.sum().item()) for name, weight in model.named_parameters()]
    return parts, weights, model.config.to_dict(), model.config._attn_implementation, model.generation_config.to_dict()


def logits(model):
    return model(input_ids=torch.tensor([[70, 71, 72]], device=model.device)).logits.detach()


def confidences(predictions):
    return pytest.approx([one.confidence for one in predictions], abs=1e-4)


def test_every_form_of_data_gives_the_same_predictions_and_no_folder(checkpoint, photos):
    forms = [
        photos,
        [str(path) for path in photos],
        [Image.open(path) for path in photos],
        [{"image": Image.open(path).copy()} for path in photos],
        datasets.Dataset.from_dict({"image": [str(path) for path in photos]}).cast_column("image", datasets.Image()),
        pandas.DataFrame({"image": photos, "answer": pandas.array(["red", None, "blue", None], "string")}),
    ]
    first, *others = (ttrl.predict(data=data, model=checkpoint(), **ASK) for data in forms)
    assert len({one.confidence for one in first}) == 4 and {one.answer for one in first} <= set(COLOURS)
    assert all([one.confidence for one in other] == confidences(first) for other in others)
    assert [path.name for path in Path().iterdir()] == ["photos"]


def test_predict_and_evaluate_leave_the_callers_model_as_it_was(held, photos, checkpoint, monkeypatch):
    ttrl.train(data=photos, **copy.deepcopy(held) | ASK | BRIEF, output="run")
    model = held["model"].train()
    model.set_attn_implementation("eager")
    model.lm_head.requires_grad_(False)
    before, processor = portrait(model), held["processor"].to_json_string()
    base, adapted = (ttrl.predict(data=photos, **held | ASK, adapter=adapter) for adapter in (None, "run"))
    assert ttrl.evaluate(data=photos, **held | ASK, n=2, max_new_tokens=2)["questions"] == 4
    with pytest.raises(ZeroDivisionError):
        Path("bad.py").write_text("def pick(question, rollouts):\n    return 1 / 0\n")
        ttrl.predict(data=photos, **held | ASK, adapter="run", selector="bad.py:pick")
    assert portrait(model) == before and held["processor"].to_json_string() == processor
    monkeypatch.undo()
    assert [one.confidence for one in adapted] != confidences(base)
    assert [one.confidence for one in ttrl.predict(data=photos, model=checkpoint(), **ASK)] == confidences(base)


def test_after_train_the_callers_model_is_adapted_and_a_second_run_starts_afresh(held, photos, checkpoint):
    model, untrained = held["model"], logits(held["model"])
    runs = [ttrl.train(data=photos, **held | ASK | BRIEF)["output"] for _ in range(2)]
    assert runs[0] != runs[1] and plain.adapter_bytes(runs[0]) == plain.adapter_bytes(runs[1])
    base = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint()).to(model.device)
    torch.testing.assert_close(logits(model), logits(peft.PeftModel.from_pretrained(base, f"{runs[1]}/adapter")))
    assert not torch.allclose(logits(model), untrained, atol=1e-3)
    sheet = [row["confidence"] for row in read_lines(f"{runs[1]}/predictions.jsonl")]
    assert sorted(sheet) == confidences(sorted(ttrl.predict(data=photos, **held | ASK), key=lambda one: one.confidence))
    assert model.generate(torch.tensor([[70]], device=model.device), max_new_tokens=2).shape[1] > 1
    model.save_pretrained("saved")
    assert Path("saved/adapter_config.json").exists()
    model.disable_adapters()
    torch.testing.assert_close(logits(model), untrained)


def test_a_refused_call_leaves_the_adapter_of_an_earlier_one(held, photos):
    ttrl.train(data=photos, **held | ASK | BRIEF, output="run")
    before, adapted = portrait(held["model"]), logits(held["model"])
    for fault in ({"output": "run"}, {"reward": "gold"}, {"choices": ["tan", "Tan"]}):
        with pytest.raises(ttrl.UserError):
            ttrl.train(data=photos, **held | ASK | BRIEF | fault)
        assert portrait(held["model"]) == before and torch.equal(logits(held["model"]), adapted)


def test_a_call_says_what_it_understood_and_leaves_random_states_and_logging_alone(checkpoint, photos):
    script = f"""
import logging, random, huggingface_hub, numpy, torch, transformers, ttrl
def state():
    loggers = [(one.level, list(one.handlers)) for one in map(logging.getLogger, ("", "ttrl", "transformers"))]
    bars = transformers.logging.is_progress_bar_enabled(), huggingface_hub.utils.are_progress_bars_disabled()
    draws = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return loggers, bars, draws, torch.get_num_threads()
before, settings = state(), {ASK | {"data": "photos", "model": checkpoint(), "threads": 2}!r}
ttrl.predict(**settings), ttrl.train(**settings, **{BRIEF!r})
try:
    ttrl.train(**settings, reward="gold")
except ttrl.UserError:
    assert state() == before
    print("as it was")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.endswith("as it was\n") and "4 questions" in done.stderr and "'Red', 'Green'" in done.stderr


def test_a_quiet_call_says_nothing(checkpoint, photos, capfd):
    ttrl.train(data=photos, model=checkpoint(), **ASK | BRIEF, quiet=True)
    ttrl.predict(data=photos, model=checkpoint(), **ASK, quiet=True)
    assert capfd.readouterr() == ("", "")


def test_a_callers_own_peft_model_is_trained_on(held, photos):
    model = peft.get_peft_model(
        held["model"], peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
    )
    start = logits(model)
    runs = [ttrl.train(data=photos, **held | {"model": model} | ASK | BRIEF)["output"] for _ in range(2)]
    assert plain.adapter_bytes(runs[0]) == plain.adapter_bytes(runs[1]) and list(model.peft_config) == ["default"]
    assert not torch.allclose(logits(model), start, atol=1e-3) and not any(
        ".ref." in name for name in model.state_dict()
    )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_reuse_in_the_callers_generate_equals_the_engines(checkpoint, tmp_path, family):
    model = plain.load(checkpoint(family))
    chat = Wording().chat(plain.mixed_questions(model, tmp_path)[3])
    inputs, plain_logits = plain.stock_inputs(model, chat), logits(model.module)
    options = {"do_sample": False, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options |= {"suppress_tokens": model.prompter.placeholder_ids or None}
    for name, reuse, tokens, use_cache in [
        ("1:3x2", "prompt", "all", True),
        ("2:4x2", "prompt", "language", False),
        ("6:8x3@0.5", "every-step", "all", True),
        ("1:2x3", "prompt", "vision-mean", True),
    ]:
        path = parse_paths(name, reuse, tokens)[1]
        (reply,) = TransformersEngine(model).generate([Request("q", chat, 3, path=path)])
        with ttrl.reuse(model.module, name, reuse, tokens):
            made = model.module.generate(**inputs, **options, use_cache=use_cache)
            first = model.module(**inputs).logits[0, -1]
        assert plain.mean_logprob(torch.cat(made.logits), reply.token_ids) == pytest.approx(reply.logprob, abs=1e-4)
        torch.testing.assert_close(first, made.logits[0][0], atol=1e-4, rtol=0)
    with pytest.raises(KeyError), ttrl.reuse(model.module, "2:4x2"):
        assert not torch.allclose(logits(model.module), plain_logits, atol=1e-3)
        raise KeyError
    assert torch.equal(logits(model.module), plain_logits) and "generate" not in vars(model.module)


def test_reuse_at_every_step_follows_the_beams(checkpoint):
    model, (_, path) = plain.load(checkpoint("text")), parse_paths("3:5x2", "every-step")
    search = {"inputs": torch.tensor([[70, 71, 72]]), "num_beams": 4, "num_return_sequences": 4, "do_sample": False}
    search |= {"max_new_tokens": 6, "min_new_tokens": 6}
    with ttrl.reuse(model.module, "3:5x2", "every-step"):
        beams = model.module.generate(**search)
    assert torch.equal(beams, plain.with_copied_layers(model, path).generate(**search, use_cache=False))


def test_the_examples_of_the_manual_run(checkpoint, photos):
    page = (Path(__file__).parents[1] / "docs/python.md").read_text()
    page = page.replace("HuggingFaceTB/SmolVLM-256M-Instruct", checkpoint()).replace("*.jpg", "*.png")
    page = page.replace("task = {", 'task = {"max_pixels": 1024, ')
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert len(names["predictions"]) == 4 and Path(names["summary"]["output"], "adapter").is_dir()
