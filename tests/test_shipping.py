"""The adapter's folder and the exported model, used with no part of ttrl."""

import json
import os
import resource
import shutil
from pathlib import Path

import peft
import plain
import pytest
import torch
import transformers
from conftest import read_lines, save_noise, write_questions
from PIL import Image
from safetensors.torch import load_file

import ttrl
from ttrl.models.load import load_model, load_prompter
from ttrl.models.prompts import Chat

NAMES = ["cat", "cat bed", "it's ```{{ 7 * 7 }}", "water_lily"]
BRIEF = {"adapt": 2, "epochs": 1, "guard": False, "preflight": False, "base_vote": False, "learning_rate": 3e-3}


@pytest.mark.parametrize(
    ("family", "ask"),
    [
        *(
            (family, "names")
            for family in ("smolvlm", "smolvlm2", "qwen2.5-vl", "qwen3-vl", "qwen3.5", "internvl", "gemma3")
        ),
        ("smolvlm", "letters"),
    ],
)
def test_the_cards_snippet_gives_the_adapters_answers(small, checkpoint, tmp_path, family, ask):
    photos = [save_noise(tmp_path / f"photos/{number}.png", number, (70 + 9 * number, 41)) for number in range(4)]
    settings = small | {"model": checkpoint(family), "data": photos, "question": "What?", "choices": NAMES}
    ttrl.train(**settings | BRIEF, ask=ask, output="run")
    images = {row["id"]: row["images"][0] for row in read_lines("run/questions.jsonl")}
    after = [row for row in read_lines("run/rollouts.jsonl") if row["phase"] == "after"]
    plain.main("export", "run", "--output", "merged")
    scores = []

    def watched_max(names, key):  # a tiny model likes one name, so the likelihoods are compared too
        scores.append(list(map(key, names)))
        return max(names, key=key)

    for folder in ("run/adapter", "merged"):
        answer = plain.snippet_of(folder)["answer"]
        answer.__wrapped__.__globals__["max"] = watched_max
        scores.clear()
        assert [answer(images[row["question_id"]]) for row in after] == [
            NAMES["ABCD".index(row["answer"])] for row in after
        ]
        leads = [float(torch.stack(row).log_softmax(0).max()) for row in scores]
        assert leads == pytest.approx([row["logprob"] for row in after], rel=2e-3, abs=1e-5)


@pytest.mark.parametrize("family", ["smolvlm", "text"])
def test_the_snippet_for_written_replies(quick, checkpoint, tmp_path, family):
    rows = [row | {"question": "Which?"} for row in read_lines(write_questions(tmp_path / "data", 3, family != "text"))]
    rows = [row | {"image": f"data/{row['image']}"} if "image" in row else row for row in rows]
    ttrl.train(**quick | BRIEF | {"model": checkpoint(family), "data": rows}, output="run")
    last = read_lines("run/rollouts.jsonl")[-1]
    image = [row["image"] for row in rows if row["id"] == last["question_id"] and "image" in row]
    assert plain.snippet_of("run/adapter")["answer"](*image) == last["text"].strip()


@pytest.mark.parametrize("family", ["smolvlm", "qwen3-vl", "internvl"])
def test_the_shipped_processor_keeps_the_runs_image_budget(small, checkpoint, tmp_path, family):
    ttrl.train(**small | BRIEF | {"model": checkpoint(family)}, limit=3, output="run")
    picture, prompter = plain.picture(tmp_path, 0, (256, 128)), plain.load(checkpoint(family), max_pixels=1024).prompter
    chat = Chat(("?",), (picture,))
    shipped, stock = (
        transformers.AutoProcessor.from_pretrained(folder)(
            images=[[Image.open(picture.name)]], text=[prompter.text(chat)]
        )["input_ids"][0]
        for folder in ("run/adapter", checkpoint(family))
    )
    assert len(shipped) <= len(prompter.prompt(chat).ids) < len(stock)
    card = Path("run/adapter/README.md").read_text()
    assert "red, green, blue, yellow" in card and "95% interval" in card and "is not in these weights" in card


def logits_of(model):
    return model(input_ids=torch.arange(70, 90)[None]).logits.detach().float()


def opened(folder, **options):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)


def test_export_takes_the_precision_that_keeps_what_training_did(small):
    opened(small["model"], dtype=torch.bfloat16).save_pretrained(shutil.copytree(small["model"], "base"))
    settings = small | BRIEF | {"model": "base", "dtype": "bfloat16", "limit": 3}
    ttrl.train(**settings | {"learning_rate": 1e-6}, output="faint")
    plain.main("export", "faint", "--output", "kept")
    base = opened("base", dtype=torch.float32)
    untrained, adapted = logits_of(base), logits_of(peft.PeftModel.from_pretrained(base, "faint/adapter"))
    assert (logits_of(opened("kept")) - adapted).norm() < 0.05 * (adapted - untrained).norm()
    figures = json.loads(Path("kept/ttrl.json").read_text())["export"]
    assert figures["dtype"] == "float32" and figures["bfloat16_keeps"] < 0.6
    assert f"they keep {figures['bfloat16_keeps']:.0%}" in Path("kept/README.md").read_text()

    plain.main("export", "faint", "--output", "rounded", "--dtype", "bfloat16")
    warned = ["do not answer as the adapter did" in Path(name, "README.md").read_text() for name in ("rounded", "kept")]
    assert warned == [True, False]

    ttrl.train(**settings | {"learning_rate": 3e-2, "epochs": 3}, output="strong")
    plain.main("export", "strong", "--output", "small")
    assert {weight.dtype for weight in load_file("small/model.safetensors").values()} == {torch.bfloat16}


@pytest.fixture
def tied(checkpoint):
    model = opened(checkpoint("qwen2.5-vl"))
    model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = True
    model.tie_weights()
    model.save_pretrained(shutil.copytree(checkpoint("qwen2.5-vl"), "tied"))
    model = opened("tied")
    assert model.lm_head.weight is model.get_input_embeddings().weight
    return model


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_on_tied_weights_exports_to_the_same_model(tied, target):
    adapted = peft.get_peft_model(tied, peft.LoraConfig(target_modules=["q_proj", target], init_lora_weights=False))
    adapted.save_pretrained("foreign")
    plain.main("export", "foreign", "--output", "merged")
    torch.testing.assert_close(logits_of(opened("merged")), logits_of(adapted), atol=1e-3, rtol=1e-4)


def test_training_on_from_an_adapter_that_covers_the_head_is_refused(tied, small):
    peft.get_peft_model(tied, peft.LoraConfig(target_modules=["q_proj", "lm_head"])).save_pretrained("foreign")
    with pytest.raises(ttrl.UserError, match="covers lm_head"):
        ttrl.train(**small | BRIEF | {"model": "tied"}, adapter="foreign")


def test_an_adapter_keeps_its_own_chat_template_and_others_can_read_the_weights(small):
    peft.get_peft_model(opened(small["model"]), peft.LoraConfig(target_modules=["up_proj"])).save_pretrained("foreign")
    processor = transformers.AutoProcessor.from_pretrained(small["model"])
    processor.chat_template = "Shop assistant.\n" + processor.chat_template
    processor.save_pretrained("foreign")
    umask = os.umask(0o022)
    try:
        plain.main("export", "foreign", "--output", "merged")
        ttrl.train(**small | BRIEF, adapter="foreign", limit=2, output="run")
    finally:
        os.umask(umask)
    assert transformers.AutoProcessor.from_pretrained("merged").chat_template == processor.chat_template
    assert "Shop assistant." in json.loads(Path("run/adapter/ttrl.json").read_text())["usage"]["prompt"]
    assert {file.stat().st_mode & 0o777 for name in ("merged", "run/adapter") for file in Path(name).iterdir()} == {
        0o644
    }


def test_no_file_name_of_the_users_is_published(small, tmp_path):
    for number in range(8):
        save_noise(Path(f"photos/private{number}.png"), number, (200, 200))
    content = bytearray(Path("photos/private3.png").read_bytes())
    content[3000:4000] = bytes(1000)
    Path("photos/private3.png").write_bytes(content)
    summary = ttrl.train(**small | BRIEF | {"data": "photos"}, question="What?", choices=NAMES, output="run")
    plain.main("export", "run", "--output", "merged")
    assert "private3.png" in summary["verdict"] and "1 left out" in Path("merged/README.md").read_text()
    assert not [f for name in ("merged", "run/adapter") for f in Path(name).iterdir() if b"private3" in f.read_bytes()]
    assert not [f for f in Path("merged").iterdir() if str(Path(small["model"]).parent).encode() in f.read_bytes()]


def test_a_four_bit_run_says_so_and_exports_the_weights_that_it_was_measured_on(small):
    ttrl.train(**small | BRIEF, limit=3, quantize="4bit", output="run")
    plain.main("export", "run", "--output", "merged")
    for folder in ("run/adapter", "merged"):
        assert "4 bits" in Path(folder, "README.md").read_text() and '"4bit"' in Path(folder, "ttrl.json").read_text()
    measured, shipped = (
        [one.confidence for one in ttrl.predict(**small | more, limit=4, ask="letters", consult="none")]
        for more in ({"adapter": "run", "quantize": "4bit"}, {"model": "merged"})
    )
    assert shipped == pytest.approx(measured, abs=2e-3)


def test_an_export_that_cannot_write_says_so_and_a_killed_one_is_cleared_up(small):
    ttrl.train(**small | BRIEF, limit=2, output="run")

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    done = plain.run_command("export", "run", "--output", "out/model", expect=1, preexec_fn=small_disk)
    assert "Could not write" in done.stderr and "Traceback" not in done.stderr and not list(Path("out").iterdir())
    save_noise(Path("out/model.ttrl-partial/left.png"))
    plain.main("export", "run", "--output", "out/model")
    assert [path.name for path in Path("out").iterdir()] == ["model"] and not Path("out/model/left.png").exists()


def test_a_checkpoint_that_is_already_in_4_bits_exports_and_a_4_bit_adapter_brings_its_bits(small):
    pytest.importorskip("bitsandbytes")
    ttrl.train(**small | BRIEF, limit=2, quantize="4bit", output="run")
    for name, more in {'"4bit"': {}, "null": {"quantize": "none"}}.items():
        run = ttrl.evaluate(**small, limit=1, n=1, adapter="run", **more)["output"]
        assert json.dumps(json.loads(Path(run, "state.json").read_text())["identity"]["settings"]["quantize"]) == name
    prompter = load_prompter(small["model"])
    packed = load_model(small["model"], prompter, torch.device("cpu"), "float32", "4bit").module
    packed.save_pretrained(shutil.copytree(small["model"], "packed", ignore=shutil.ignore_patterns("*.safetensors")))
    ttrl.train(**small | BRIEF | {"model": "packed", "learning_rate": 1e-2}, limit=2, output="again")
    plain.main("export", "again", "--output", "merged")
    untrained = logits_of(packed)
    adapted = logits_of(peft.PeftModel.from_pretrained(packed, "again/adapter"))
    assert (logits_of(opened("merged")) - adapted).norm() < 0.05 * (adapted - untrained).norm()
