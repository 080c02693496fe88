"""ttrl against its peers at their fastest ordinary setting, in one run, each result beside its floor.

    python benchmarks/speed.py --data FLOWERS/questions.jsonl
    python benchmarks/speed.py --device cuda --random-qwen 2b

The floor is the image encoder plus the decoder's multiplications that cannot be avoided, at the best rate that a bare
matrix product shows here, plain or packed. Caches start cold, except in the row that says otherwise.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import peers
import random_qwen
import torch
from measure import alone, timed

import ttrl
from ttrl.data.load import load_questions
from ttrl.models.encoder import ImageEncoder
from ttrl.rollouts import screen
from ttrl.rollouts.checked import CheckedEngine
from ttrl.rollouts.local import TransformersEngine
from ttrl.rollouts.policy import Policy
from ttrl.rollouts.types import GREEDY, Sampling, Variant
from ttrl.rollouts.wording import Wording

REPLIES, LONG, PATHS, CLASSES = 8, 192, 9, len(random_qwen.NAMES)
PASSES_IN_AN_UPDATE = 2  # forward, and backward through frozen weights
Result = dict[str, Any]


@torch.no_grad()
def units(config: ttrl.TrainConfig) -> Result:
    """Seconds for an image; and for the decoder's products, by the token in a long batch and in a decoding step."""
    model, question = peers.load_weights(config), load_questions(replace(config, limit=1)).questions[0]
    layers = [part for part in model.decoder.layers.modules() if isinstance(part, torch.nn.Linear)]
    head = model.module.get_output_embeddings()

    def products(rows: int, parts: list[Any]) -> float:
        inputs = {width: head.weight.new_ones(rows, width) for width in {part.in_features for part in parts}}

        def best(calls: list[Any]) -> float:
            pairs = [(call, inputs[part.in_features]) for call, part in zip(calls, parts, strict=True)]
            return min(timed(lambda: [call(given).shape for call, given in pairs])[1] for _ in range(3))

        return min(best(parts), best([model.decoder.fused(part) for part in parts]))

    image = min(timed(lambda: ImageEncoder(model.module, model.prompter)(question.images[0]))[1] for _ in range(3))
    length = len(model.prompter.prompt(Wording().chat(question)).ids)
    token = products(512, layers) / 512
    return {"image": image, "token": token, "prompt": token * length, "step": products(1, [*layers, head])}


def train(config: ttrl.TrainConfig) -> Result:
    """All that a run spends between loading and the final scoring: vote, preflight, guard and checkpoints too."""
    if config.reasoning:
        peers.write_every_token()
    with tempfile.TemporaryDirectory() as folder:
        plain = {"base_vote": False, "final_vote": False, "wandb": "off", "cache_gb": 0}
        summary = ttrl.train(config, output=folder, limit=config.adapt, **plain)
    steps, seconds = summary["training"]["steps"], summary["seconds"]
    spent = sum(seconds.get(phase, 0) for phase in ("vote", "preflight", "train"))
    return {
        "seconds": spent / config.adapt / config.epochs,
        "note": f"{summary['training']['updates']} updates in {steps} steps",
    }


def pools(config: ttrl.TrainConfig, count: int, is_long: bool) -> Result:
    if is_long:
        peers.write_every_token()
    model, questions = peers.load_weights(config), load_questions(replace(config, limit=count + 1)).questions
    wording = Wording(reasoning=True, max_new_tokens=config.max_new_tokens) if is_long else Wording()
    policy = Policy(CheckedEngine(TransformersEngine(model)), wording)
    paths = [Variant().path, *screen.candidates(model.prompter.layer_count, "prompt", "all")[8:]][:PATHS]
    peers.generate(model, questions[0], Wording(max_new_tokens=2))  # a first call pays for set-up
    replace(policy, wording=Wording(max_new_tokens=2)).sample(questions[:1], [[Variant()]])

    def peer(question: Any) -> list[str]:
        if is_long:
            hot = {"do_sample": True, "temperature": Sampling.temperature, "top_k": 0, "num_return_sequences": REPLIES}
            return peers.generate(model, question, wording, **hot)
        replies = []
        for path in paths:
            with ttrl.reuse(model.module, str(path)):
                replies += peers.generate(model, question, wording, do_sample=False)
        return replies

    pool = [Variant(sampling=Sampling())] * REPLIES if is_long else [Variant(path, sampling=GREEDY) for path in paths]
    ours, theirs, same = 0.0, 0.0, []
    for question in questions[1:]:  # in turns, so that a busy spell of the machine slows both sides
        (made,), seconds = timed(lambda: policy.sample([question], [pool]))  # noqa: B023
        expected, peer_seconds = timed(lambda: peer(question))  # noqa: B023
        ours, theirs = ours + seconds / count, theirs + peer_seconds / count
        same += [rollout.text == text for rollout, text in zip(made, expected, strict=True)]
    return {"seconds": ours, "peer": theirs, "note": "" if is_long else f"replies equal the peer's: {fmean(same):.0%}"}


def predict(config: ttrl.TrainConfig, count: int) -> Result:
    """Twice on the same photos, with a cache that starts empty."""
    photos = [q.images[0].load(10**7) for q in load_questions(replace(config, limit=count)).questions]
    settings = {"model": config.model, "dtype": config.dtype, "question": "What is this?", "choices": random_qwen.NAMES}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TTRL_CACHE"] = folder
        first, second = (
            ttrl.evaluate(data=photos, **settings, ask="names", output=f"{folder}/{name}", wandb="off")["seconds"]
            for name in ("first", "second")
        )
    return {"seconds": first["rollouts"] / count, "again": second["rollouts"] / count}


def report(config: ttrl.TrainConfig, options: argparse.Namespace) -> None:
    unit = alone(units, config)
    long = replace(config, reasoning=True, max_new_tokens=options.tokens)

    def decoding(rows: int) -> float:
        return unit["prompt"] + max(unit["step"], rows * unit["token"]) * (options.tokens - 1)

    def row(work: str, ours: Result, peer: float, floor: float, *others: Result) -> None:
        memory = ", ".join(f"{run['peak_gb']:.1f}" for run in (ours, *others))
        figures = f"{peer:.2f} | {ours['seconds']:.2f} | {floor:.2f} | {peer / ours['seconds']:.1f}x"
        print(f"| {work} | {figures} | {memory} | {ours.get('note', '')} |", flush=True)

    def training(work: str, ours: ttrl.TrainConfig, sizes: list[int], floor: float) -> None:
        peer = alone(peers.train, replace(ours, limit=options.peer_questions + 1, epochs=options.peer_epochs))
        for size in sizes:
            result = alone(train, replace(ours, adapt=size))
            row(f"{work}, {size} questions", result, peer["seconds"], unit["image"] / ours.epochs + floor, peer)

    def sampling(work: str, is_long: bool, floor: float) -> None:
        result = alone(pools, long, options.pool_questions, is_long)
        row(work, result, result["peer"], unit["image"] + floor)

    def labelling() -> None:
        result = alone(predict, config, options.photos)
        row(
            f"predict, {CLASSES} classes, against the encoder alone",
            result,
            unit["image"],
            unit["image"] + unit["prompt"],
        )
        row("A second run, against the first", result | {"seconds": result["again"]}, result["seconds"], unit["prompt"])

    sampled = replace(long, epochs=1, reward="random", consult="none")
    sampled = replace(sampled, guard=False, preflight=False)  # on so few questions, these would be all that is timed
    # As the peer does it: one order, no guard, and a reward that makes nearly every step an update.
    papers = replace(config, ask="letters", consult="none", rotate=False, reward="random", lora_dropout=0.05)
    papers = replace(papers, guard=False, preflight=False)
    update = PASSES_IN_AN_UPDATE * unit["prompt"]
    replies = peers.GROUP * (options.tokens - 1) * unit["token"]
    long_step = decoding(peers.GROUP) + (1 + PASSES_IN_AN_UPDATE) * (unit["prompt"] + replies)  # one is the KL's
    works: dict[str, Callable[[], None]] = {
        "choices": lambda: training("Training on choices, 3 epochs", config, options.questions, update),
        "recipe": lambda: training("The papers' recipe, 3 epochs", papers, [options.questions[0]], update),
        "paths": lambda: sampling(f"A pool of {PATHS} layer paths", False, unit["prompt"]),
        "replies": lambda: sampling(f"{REPLIES} replies of {options.tokens} tokens", True, decoding(REPLIES)),
        "long": lambda: training(
            f"Training on replies of {options.tokens} tokens", sampled, [options.long_questions], long_step
        ),
        "predict": labelling,
    }
    print(
        "| Seconds per question | Peer | ttrl | Floor | Speed-up | Peak GB: ttrl, peer | |\n"
        "|---|--:|--:|--:|--:|--:|---|"
    )
    for name in options.only or works:
        works[name]()


def _save_random(size: str, folder: Path) -> Result:
    random_qwen.save(size, folder)
    return {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="demo", help="choice questions with one image each")
    parser.add_argument("--random-qwen", choices=random_qwen.SIZES, help="a random Qwen3-VL in place of SmolVLM-256M")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    parser.add_argument("--only", nargs="+", choices=["choices", "recipe", "paths", "replies", "long", "predict"])
    parser.add_argument("--tokens", type=int, default=LONG, help="in a long reply")
    parser.add_argument("--questions", type=int, nargs="+", default=[20, 100], help="that ttrl trains on")
    parser.add_argument("--long-questions", type=int, default=8, help="that it trains on with long replies")
    parser.add_argument("--peer-questions", type=int, default=3, help="that the peer is timed on; it caches nothing")
    parser.add_argument("--peer-epochs", type=int, default=1)
    parser.add_argument("--pool-questions", type=int, default=3)
    parser.add_argument("--photos", type=int, default=64, help="that predict labels")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.device_count():
        parser.error("there is no CUDA device")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ |= {"CUDA_VISIBLE_DEVICES": visible * (options.device == "cuda"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as folder:
        config = ttrl.TrainConfig(data=options.data, dtype=options.dtype, epochs=3)
        if options.random_qwen:
            alone(_save_random, options.random_qwen, Path(folder))
            config = replace(config, model=folder, reward="random")  # its vote is noise
        report(config, options)


if __name__ == "__main__":
    main()
