"""The plain, slow ways that the fast paths are tested against, and a scripted engine."""

import contextlib
import copy
import csv
import json
import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import COLOURS, save_noise
from safetensors.torch import load_file

from ttrl.commands import cli
from ttrl.data.images import Picture
from ttrl.data.types import Question
from ttrl.models.load import load_model, load_prompter
from ttrl.models.logprobs import reply_logprobs
from ttrl.models.paths import STANDARD
from ttrl.rewards.functions import majority
from ttrl.rollouts.checked import CheckedEngine
from ttrl.rollouts.policy import Policy
from ttrl.rollouts.types import Reply, Rollout
from ttrl.runs.folder import RunFolder
from ttrl.training.loop import Loop
from ttrl.training.recipe import Recipe


def load(folder, device="cpu", dtype="float32", **settings):
    return load_model(folder, load_prompter(folder, **{"max_pixels": 2048} | settings), torch.device(device), dtype)


def move_adapter(module):
    """A new adapter is zero, which would hide the KL term and half of the gradients."""
    torch.manual_seed(1)
    for name, weight in module.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(weight, std=0.1)


def policy(engine, *settings):
    return Policy(CheckedEngine(engine), *settings)


def picture(folder, seed, size=(40, 32)):
    return Picture(str(save_noise(folder / f"picture-{seed}.png", seed, size)))


def mixed_questions(model, folder):
    """No image, one, another under the same text, and two of different shapes."""
    first, second, tall = picture(folder, 1), picture(folder, 2), picture(folder, 3, (24, 56))
    images = [(), (first,), (second,), (tall, first)] if model.prompter.family.sees_images else [()] * 4
    texts = ["No image, and a much longer question than the others?", "What colour?", "What colour?", "Which?"]
    return [Question(f"q{at}", texts[at], images[at], tuple(COLOURS), "choice") for at in range(4)]


def stock_inputs(model, chat, more_ids=()):
    """Straight from the processor and its template."""
    prompter = model.prompter
    text = prompter.processor.apply_chat_template(
        prompter.messages(chat), add_generation_prompt=True, tokenize=False, enable_thinking=False
    )
    if chat.prefill:
        text += ("" if text[-1].isspace() else " ") + chat.prefill
    images = {"images": [[image.load(prompter.max_pixels) for image in chat.images]]} if chat.images else {}
    settings = prompter.image_settings if images else {}
    inputs = dict(prompter.processor(text=[text], **images, return_tensors="pt", add_special_tokens=False, **settings))
    more = torch.tensor([list(more_ids)], dtype=torch.long)
    for name, fill in (("input_ids", more), ("attention_mask", more * 0 + 1)):
        inputs[name] = torch.cat([inputs[name], fill], dim=1)
    for name in {"mm_token_type_ids", "token_type_ids"} & set(inputs):
        inputs[name] = torch.cat([inputs[name], more * 0], dim=1)
    return inputs


def with_copied_layers(model, path):
    """A deeper stock model, with the window written out `repeats` times."""
    module = copy.deepcopy(model.decoder.model)
    text, config = module.get_decoder(), module.config.get_text_config()
    order = [*range(path.last), *list(path.window) * (path.repeats - 1), *range(path.last, len(text.layers))]
    text.layers = torch.nn.ModuleList(copy.deepcopy(text.layers[index]) for index in order)
    config.num_hidden_layers = len(order)
    if getattr(config, "layer_types", None):
        config.layer_types = [config.layer_types[index] for index in order]
    return module


@torch.no_grad()
def uncached_logits(model, chat, path, completion):
    """The logits that predict each token of `completion`: the stock forward, with the extra passes in a hook."""
    module, layers = model.decoder.model, model.decoder.layers
    inputs = stock_inputs(model, chat, completion)
    start = inputs["input_ids"].shape[1] - len(completion)
    is_image = (inputs["input_ids"] == (model.decoder.image_token or -1))[..., None]
    changes = {"all": is_image | ~is_image, "language": ~is_image}.get(path.tokens, is_image).clone()
    if path.reuse == "prompt":
        changes[:, start:] = False
    seen = {}

    def remember(layer, _, options):
        seen[layer] = options

    def repeat(_, arguments):
        passes = [arguments[0]]
        for _ in range(path.repeats - 1):
            state = passes[-1]
            for index in path.window:
                state = layers[index].forward(state, **seen[layers[index]])
            passes.append(torch.where(changes, passes[-1] + path.strength * (state - passes[-1]), passes[0]))
        return (torch.stack(passes).mean(0) if path.tokens == "vision-mean" else passes[-1], *arguments[1:])

    hooks = [layer.register_forward_pre_hook(remember, with_kwargs=True) for layer in layers]
    after = layers[path.last] if path.last < len(layers) else module.get_decoder().norm
    hooks.append(after.register_forward_pre_hook(repeat))
    try:
        return module(**inputs, use_cache=False).logits[0, start - 1 : -1]
    finally:
        for hook in hooks:
            hook.remove()


def mean_logprob(logits, ids):
    return logits.log_softmax(-1)[range(len(ids)), list(ids)].mean().item()


class ScriptedEngine:
    """Answers each request with `script(request)`, a text or a Reply."""

    def __init__(self, script):
        self.script, self.requests = script, []
        self.prompter = SimpleNamespace(
            starts_thinking=lambda chat: False,
            layer_count=32,
            family=SimpleNamespace(sees_images=True),
            tokenizer=SimpleNamespace(decode=lambda ids: ""),
            text=lambda chat: chat.turns[0],
        )

    def generate(self, requests):
        self.requests += requests
        replies = [self.script(request) for request in requests]
        return [reply if isinstance(reply, Reply) else Reply(reply, (1,)) for reply in replies]


def shown_letter(request, option):
    return next(line[0] for line in request.chat.turns[0].splitlines() if line[3:] == option)


def pool_of(*answers, **fields):
    return [Rollout("q", str(answer), answer, **fields) for answer in answers]


def main(*words):
    """The `ttrl` command, in this process."""
    cli.main([str(word) for word in words])


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


def command(first, *words, processes=1):
    """`first` is a subcommand of ttrl, or the path of a launch script."""
    program = [str(first)] if isinstance(first, Path) else ["-m", "ttrl", first]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={processes}",
    ]
    return [sys.executable, *launcher * (processes > 1), *program, *words]


def run_command(*words, processes=1, expect=0, **options):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("WANDB_SERVICE", None)  # an earlier test's, which would outlive a child that is killed
    # A shell's background job ignores Ctrl-C, and so would the child.
    options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    done = subprocess.run(
        command(*words, processes=processes), capture_output=True, text=True, timeout=600, env=environment, **options
    )
    assert done.returncode == expect, done.stderr[-3000:]
    return done


def adapter_bytes(run):
    return Path(run, "adapter", "adapter_model.safetensors").read_bytes()


def lora_b(run):
    weights = load_file(Path(run, "adapter", "adapter_model.safetensors"))
    return torch.cat([weight.flatten() for name, weight in sorted(weights.items()) if "lora_B" in name])


@contextlib.contextmanager
def stopping_at(monkeypatch, raises=KeyboardInterrupt, **progress):
    """Interrupts a run just before it would record this progress."""
    commit = RunFolder.commit

    def interrupted(run, **changes):
        if all(changes.get(name) == value for name, value in progress.items()):
            raise KeyboardInterrupt
        commit(run, **changes)

    with monkeypatch.context() as patch, pytest.raises(raises):
        patch.setattr(RunFolder, "commit", interrupted)
        yield


def summary_of(run):
    return json.loads(Path(run, "summary.json").read_text())


def with_and_without_gold(rows):
    versions = {
        "kept": rows,
        "deleted": [{name: value for name, value in row.items() if name != "answer"} for row in rows],
        "scrambled": [row | {"answer": random.Random(row["id"]).choice("ABCD")} for row in rows],
    }
    assert versions["scrambled"] != rows
    return versions


def rows_of(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows, columns=None):
    with Path(path).open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, columns or list(rows[0]), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


def snippet_of(folder):
    """What the code on a model card defines."""
    (code,) = re.findall(r"^```python\n(.*?)^```", Path(folder, "README.md").read_text(), re.DOTALL | re.MULTILINE)
    assert "ttrl" not in re.sub(r"'.*'", "", code)
    names = {}
    with contextlib.chdir(folder):
        exec(code, names)
    return names


def refusal(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main(*words)
    assert stop.value.code == 1
    return capsys.readouterr().err


def loop_of(policy, pool, reward=majority, initial=None, **recipe):
    return Loop(policy, initial or policy, pool, Recipe(reward, pool.size, **recipe))


def option_logprobs(model, prompts):
    """[prompts, options], with a gradient."""
    wanted = [(model.prompter.prompt(prompt.chat), prompt.replies) for prompt in prompts]
    return (
        reply_logprobs(model.decoder, {STANDARD: wanted})[STANDARD].view(len(prompts), -1, prompts[0].ways).logsumexp(2)
    )
