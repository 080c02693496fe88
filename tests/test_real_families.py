"""What real checkpoints and cards do, as nearly as tiny models on a CPU can show it."""

import shutil
from collections import Counter
from pathlib import Path

import plain
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from conftest import COLOURS, save_noise, write_questions
from transformers.models.qwen3_5 import modeling_qwen3_5

import ttrl
from ttrl.data.types import Question
from ttrl.models import encoder
from ttrl.models.decode import FusedSteps
from ttrl.models.load import load_prompter
from ttrl.models.own_forward import OwnForward
from ttrl.models.prompts import Chat, Prompter
from ttrl.rewards.judges import Chain, Critic
from ttrl.rollouts import local
from ttrl.rollouts.policy import repair
from ttrl.rollouts.types import Reply, Request, Variant
from ttrl.rollouts.wording import Wording

QUESTION = Question("q", "What colour?", (), tuple(COLOURS), "choice")


def test_training_avoids_a_fused_kernel_that_has_no_backward(small, checkpoint, monkeypatch):
    recurrent, calls = modeling_qwen3_5.torch_recurrent_gated_delta_rule, []

    def fused(query, *args, **kwargs):
        calls.append(query.requires_grad)
        return recurrent(query, *args, **kwargs)

    monkeypatch.setattr(modeling_qwen3_5, "torch_recurrent_gated_delta_rule", fused)
    settings = small | {"model": checkpoint("qwen3.5"), "limit": 2, "epochs": 1, "guard": False, "preflight": False}
    for way in ({}, {"reasoning": True, "reward": "random", "max_new_tokens": 2, "temperature": 2.0}):
        assert ttrl.train(**settings | way)["training"]["updates"]
    assert calls and not any(calls)


@pytest.fixture
def always_thinking(checkpoint):
    shutil.copytree(checkpoint("qwen3-vl"), "thinker")
    template = Path("thinker/chat_template.jinja")
    template.write_text(template.read_text() + "{{- '<think>\\n' if add_generation_prompt }}")
    return load_prompter("thinker")


def test_a_cue_comes_after_the_thinking_block_that_a_template_always_opens(always_thinking):
    engine = plain.ScriptedEngine(
        lambda request: {"Answer:": " B", "": "Red, or"}.get(
            request.chat.prefill, "3" if "1" in request.allowed else "C"
        )
    )
    engine.prompter = always_thinking
    assert plain.policy(engine).sample([QUESTION], [[Variant()]])[0][0].answer == "B"
    Critic(engine)([Chain(QUESTION, ("x",))])
    thinker = plain.policy(engine, Wording(reasoning=True))
    pools = thinker.sample([QUESTION], [[Variant()]])
    assert pools[0][0].answer is None and repair(thinker, [QUESTION], pools, "every")[0][0].answer == "C"
    endings = [always_thinking.text(request.chat).partition("assistant\n")[2] for request in engine.requests]
    assert endings[0] == "<think>\n\n</think>\n\nAnswer:" and endings[1].startswith("<think>\n\n</think>\n\nRating")
    assert endings[-2:] == ["<think>\n", "<think>\nRed, or\n</think>\n\nAnswer:"]


def test_a_deep_bf16_model_passes_the_load_check_under_two_kernels(checkpoint, monkeypatch):
    shutil.copytree(checkpoint("gemma3"), "deep")
    config = transformers.AutoConfig.from_pretrained("deep")
    config.text_config.num_hidden_layers, config.text_config.layer_types = 34, config.text_config.layer_types[:2] * 17
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained("deep")
    attend = torch.nn.functional.scaled_dot_product_attention

    def by_mask(query, *args, attn_mask=None, **options):  # an additive mask gets a kernel that rounds another way
        noise = torch.randn_like(query) * (attn_mask is not None and attn_mask.is_floating_point()) / 128
        return attend(query, *args, attn_mask=attn_mask, **options) * (1 + noise)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", by_mask)
    assert len(plain.load("deep", dtype="bfloat16").decoder.layers) == 34


@pytest.mark.parametrize("fault", ["image", "step"])
def test_the_load_check_covers_an_image_and_a_decoding_step(checkpoint, monkeypatch, caplog, fault):
    if fault == "image":
        rows = encoder._rows
        monkeypatch.setattr(encoder, "_rows", lambda features: -30 * rows(features))
    else:
        begin = FusedSteps.begin
        monkeypatch.setattr(FusedSteps, "begin", lambda self, positions: begin(self, positions * 0))
    assert (
        isinstance(plain.load(checkpoint("qwen3-vl")).decoder, OwnForward) and "does not give its logits" in caplog.text
    )


def test_internvls_default_budget_gives_its_own_processors_tiles(checkpoint, tmp_path):
    processor = transformers.AutoProcessor.from_pretrained(checkpoint("internvl"))
    processor.image_processor = transformers.GotOcr2ImageProcessor(size={"height": 448, "width": 448}, max_patches=12)
    prompter = Prompter(transformers.AutoConfig.from_pretrained(checkpoint("internvl")), processor)
    picture = plain.picture(tmp_path, 0, (640, 480))
    own = processor(images=[picture.load(10**7)], text=[processor.image_token])["pixel_values"]
    assert len(prompter.process(picture.load(prompter.max_pixels))[1]["pixel_values"]) == len(own) == 13


def count_work(monkeypatch):
    calls, process, fetch = Counter(), Prompter.process, encoder.ImageEncoder._fetch
    monkeypatch.setattr(
        Prompter,
        "process",
        lambda self, image: calls.update({"prepared": image.size == (35, 28)}) or process(self, image),
    )

    def counted(self, picture, read):
        calls["encoded"] += picture.name[0] != "<" and "levels" not in read
        fetch(self, picture, read)

    monkeypatch.setattr(encoder.ImageEncoder, "_fetch", counted)
    return calls


def test_in_a_batch_of_64_large_images_each_is_prepared_and_encoded_once(quick, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "CACHE_BYTES", 1)
    calls = count_work(monkeypatch)
    settings = {"data": write_questions(tmp_path / "many", 64), "adapt": 2, "epochs": 1, "max_new_tokens": 1}
    ttrl.train(**quick | settings, batch_size=64, cache_gb=0, guard=False, base_vote=False, preflight=False)
    assert calls == {"prepared": 64, "encoded": 64}


def test_a_second_run_takes_its_encodings_from_the_disk(small, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("TTRL_CACHE", str(tmp_path / "cache"))
    calls, settings = count_work(monkeypatch), small | {"model": checkpoint("qwen3-vl"), "limit": 3}

    def encoded(**changes):
        calls.clear()
        return ttrl.predict(**settings | changes), calls["encoded"], calls["prepared"]

    first = encoded(cache_gb=0)
    assert not Path("cache").exists() and first[1:] == (3, 3) and encoded() == first and encoded() == (first[0], 0, 0)
    foreign = safetensors.torch.save({"other": torch.ones(2)})
    for damage in (lambda old: old[:100], lambda old: old[:-200] + bytes(200), lambda old: foreign):
        for entry in encoder.cache_folder().iterdir():
            entry.write_bytes(damage(entry.read_bytes()))
        assert encoded() == first, "a damaged entry is made anew"
    model = transformers.AutoModelForImageTextToText.from_pretrained(settings["model"])
    next(model.model.visual.parameters()).data += 0.01
    assert encoded(max_pixels=512)[1] == encoded(model=model)[1] == encoded(dtype="bfloat16")[1] == 3


def test_the_disk_cache_keeps_to_its_bound_and_drops_the_least_used(tmp_path):
    keys = [f"{number:032x}-{0:032x}" for number in range(60)]
    theirs = [save_noise(tmp_path / "cache" / name) for name in ("holiday.png", "old/1.png")]
    for number, key in enumerate(keys):
        cache = encoder.DiskCache(tmp_path / "cache", 50_000)  # each is another run
        cache.write(key, {"values": torch.full((1000,), float(number))})
        assert cache.read(keys[0]) and sum(file.stat().st_size for file in (tmp_path / "cache").glob("*-*")) <= 50_000
    assert cache.read(keys[1]) is None and cache.read(keys[59])["values"][0] == 59 and all(map(Path.exists, theirs))


def test_running_out_of_memory_once_does_not_shrink_later_batches(checkpoint):
    model, widths, failures = plain.load(checkpoint("text")), [], [torch.OutOfMemoryError()]

    def watch(_, inputs):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        if failures:
            raise failures.pop()
        widths.append(len(inputs[0]))

    model.decoder.layers[0].register_forward_pre_hook(watch)
    engine = local.TransformersEngine(model)
    for _ in range(2):
        engine.generate([Request(str(number), Chat(("?",)), 1) for number in range(8)])
    assert widths == [4, 4, 8]


def test_repairing_long_replies_needs_no_mask_over_all_of_them(checkpoint, monkeypatch):
    monkeypatch.setattr(local, "_TREE_TOKENS", 200)
    model, widths = plain.load(checkpoint("text")), []
    texts = (f"{number} " + "hm " * 40 for number in range(16))
    pools = plain.policy(plain.ScriptedEngine(lambda _: Reply(next(texts), truncated=True))).sample(
        [QUESTION], [[Variant()] * 16]
    )
    model.decoder.layers[0].register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    (pool,) = repair(plain.policy(local.TransformersEngine(model)), [QUESTION], pools, "every")
    assert all(rollout.repaired for rollout in pool) and max(widths) < 700 < 16 * 120


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(
    "way",
    [
        {"ask": "names", "reuse": "prompt", "dtype": "bfloat16"},
        {"ask": "letters", "consult": "none", "reuse": "every-step", "dtype": "float32", "temperature": 1.5},
        {"ask": "names", "reuse": "every-step", "quantize": "4bit", "dtype": "auto"},
    ],
    ids=["names", "sampled", "4 bits"],
)
def test_on_a_gpu_every_family_trains_and_resumes(small, checkpoint, tmp_path, monkeypatch, family, way):
    settings = (
        small | way | {"model": checkpoint(family), "data": write_questions(tmp_path / "data", 6, family != "text")}
    )
    settings |= {
        "rollouts": "arch",
        "paths": "2:4,3:5x3",
        "adapt": 4,
        "epochs": 2,
        "check_every": 2,
        "preflight": False,
    }
    settings |= {"guard": False, "learning_rate": 1e-4, "questions_per_step": 1}
    whole = ttrl.train(**settings, output="whole")
    with plain.stopping_at(monkeypatch, checkpoint="checkpoint-6"):
        ttrl.train(**settings, output="run")
    resumed = ttrl.train(output="run", resume=True)
    assert torch.cuda.max_memory_allocated() and not whole["training"]["failed"]
    assert resumed["training"]["updates"] == whole["training"]["updates"] > 0
    assert (plain.lora_b("run") - plain.lora_b("whole")).norm() < 0.25 * plain.lora_b("whole").norm()
    assert len(ttrl.predict(**small | {name: settings[name] for name in ("model", "data")}, adapter="run")) == 6
