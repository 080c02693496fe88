"""ttrl against its peers, in one run, each result beside its floor.

    python benchmarks/speed.py --data FLOWERS/questions.jsonl
    python benchmarks/speed.py --device cuda --random-qwen 2b

The floor is the encoder and layer passes that cannot be avoided, at the speed that the stock modules show here.
"""

import argparse
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

import peers
import random_qwen
import torch
from measure import alone, timed

import ttrl
from ttrl.commands.engines import load_weights
from ttrl.commands.session import prompter_of
from ttrl.data.load import load_questions
from ttrl.models.encoder import ImageEncoder
from ttrl.rollouts import screen
from ttrl.rollouts.local import TransformersEngine
from ttrl.rollouts.paths import STANDARD, LayerPath, parse_paths
from ttrl.rollouts.sampler import Sampler
from ttrl.rollouts.types import GREEDY, Sampling, Variant
from ttrl.rollouts.wording import Wording
from ttrl.runs.records import read_records

POOL = 9
PASSES_IN_AN_UPDATE = 3  # the reference, the forward pass, and the backward pass through frozen weights


def train(config: ttrl.TrainConfig) -> dict[str, Any]:
    """All that a run spends between loading and the final scoring: screen, preflight, guard and checkpoints too."""
    with tempfile.TemporaryDirectory() as folder:
        summary = ttrl.train(config, output=folder, limit=config.adapt, base_vote=False, wandb="off")
        groups: dict[int | None, list[int]] = {}
        for rollout in (rollout for pool in read_records(Path(folder)).phases["train"].values() for rollout in pool):
            groups.setdefault(rollout.step, []).append(rollout.tokens)
    seconds = sum(summary["seconds"].get(phase, 0) for phase in ("screen", "preflight", "train"))
    return {
        "seconds": seconds / len(groups),
        "guard": summary["seconds"]["guard"] / len(groups),
        "prompts": len(groups),
        "updates": summary["training"]["updates"] / len(groups),
        "tokens": fmean(map(max, groups.values())),
        "paths": summary["screen"]["kept"] if "screen" in summary else config.paths,
    }


def pools(config: ttrl.TrainConfig, count: int) -> dict[str, Any]:
    model = load_weights(config, prompter_of(config))
    questions = load_questions(replace(config, limit=screen.QUESTIONS + count)).questions
    sampler = Sampler(TransformersEngine(model))
    if config.paths == "auto":
        candidates = screen.candidates(model.prompter.layer_count, "prompt", "all")
        paths = screen.screen(sampler, questions, candidates, POOL - 1)[0]
    else:
        paths = parse_paths(config.paths)
    peers.generate(model, questions[0])  # a first call pays for set-up
    sampler.sample(questions[:1], [[Variant()]])

    def one_generate_a_path(question: Any) -> list[str]:
        replies = []
        for path in paths:
            with peers.reusing(model, path):
                replies += peers.generate(model, question, do_sample=False)
        return replies

    hot = {"do_sample": True, "temperature": config.temperature, "top_k": 0, "num_return_sequences": POOL}
    contests = {
        "arch": ([Variant(path, sampling=GREEDY) for path in paths], one_generate_a_path),
        "temperature": ([Variant(sampling=Sampling())] * POOL, lambda question: peers.generate(model, question, **hot)),
    }
    results: dict[str, Any] = {"paths": list(map(str, paths)), "units": units(model, questions[0])}
    # On a CPU, take turns on each question, so that a busy spell of the machine slows both sides.
    fresh, turn = questions[-count:], count if torch.cuda.is_available() else 1
    for name, (pool, peer) in contests.items():
        model.decoder.encoder = ImageEncoder(model.module, model.prompter)  # with an empty cache
        ours, theirs, tokens, same = 0.0, 0.0, [], []
        for batch in (fresh[start : start + turn] for start in range(0, count, turn)):
            made, seconds = timed(lambda: sampler.sample(batch, [pool] * len(batch)))  # noqa: B023
            expected, peer_seconds = timed(lambda: list(map(peer, batch)))  # noqa: B023
            ours, theirs = ours + seconds / count, theirs + peer_seconds / count
            tokens += [max(rollout.tokens for rollout in rollouts) for rollouts in made]
            same += [r.text == text for pair in zip(made, expected, strict=True) for r, text in zip(*pair, strict=True)]
        results[name] = {"seconds": ours, "peer": theirs, "tokens": fmean(tokens), "same": fmean(same)}
    return results


@torch.no_grad()
def units(model: Any, question: Any) -> dict[str, float]:
    """Seconds for one image, one pass over the prompt and one more token."""
    decoder = model.module.get_submodule(model.prompter.family.decoder)
    ids = torch.ones(1, len(model.prompter.prompt(Wording().chat(question)).ids), dtype=torch.long)
    ids = ids.to(model.module.device)
    works = {
        "image": lambda: ImageEncoder(model.module, model.prompter)(question.images[0]),
        "prompt": lambda: decoder(input_ids=ids, use_cache=False),
        "token": lambda: model.decoder.logits(decoder(input_ids=ids[:, :1], use_cache=False).last_hidden_state),
    }
    return {name: median(timed(work)[1] for _ in range(7)) for name, work in works.items()}


def passes(paths: Sequence[LayerPath], layers: int) -> float:
    """Prompt passes of a pool whose paths share all up to their window's end."""
    return 1 + sum(p.layer_applications(layers) - p.last for p in set(paths) - {STANDARD}) / layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="demo", help="choice questions with one image each")
    parser.add_argument("--random-qwen", choices=random_qwen.SIZES, help="a random Qwen3-VL in place of SmolVLM-256M")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    parser.add_argument("--questions", type=int, default=20, help="that ttrl trains on")
    parser.add_argument("--peer-questions", type=int, default=2, help="that the peer trains on; it caches nothing")
    parser.add_argument("--pool-questions", type=int, default=6)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.device_count():
        parser.error("there is no CUDA device")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ |= {"CUDA_VISIBLE_DEVICES": visible * (options.device == "cuda"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as folder:
        config = ttrl.TrainConfig(data=options.data, dtype=options.dtype, adapt=options.questions)
        if options.random_qwen:
            alone(_save_random, options.random_qwen, Path(folder))
            # Its replies are noise of full length: no vote would give a signal, and no path would pass the screen.
            config = replace(config, model=folder, reward="random")
        report(config, options)


def _save_random(size: str, folder: Path) -> dict[str, Any]:
    random_qwen.save(size, folder)
    return {}


def report(config: ttrl.TrainConfig, options: argparse.Namespace) -> None:
    layers = prompter_of(config).layer_count
    deeper = [str(path) for path in screen.candidates(layers, "prompt", "all")[8:]]

    def arch(size: int) -> ttrl.TrainConfig:
        return replace(config, rollouts="arch", paths=deeper[: size - 1] if options.random_qwen else "auto")

    plain = alone(train, replace(config, rotate=False))
    stock = alone(peers.train, replace(config, limit=options.peer_questions))
    reuse = alone(train, arch(peers.GROUP))
    sampled = alone(pools, arch(POOL), options.pool_questions)
    unit = sampled["units"]

    def row(work: str, result: dict[str, Any], peer: float, paths: Any, visits: int = 1) -> None:
        prompts = passes(parse_paths(paths), layers) + PASSES_IN_AN_UPDATE * result.get("updates", 0)
        floor = unit["image"] / visits + prompts * unit["prompt"] + (result["tokens"] - 1) * unit["token"]
        print(f"| {work} | {peer:.2f} | {result['seconds']:.2f} | {floor:.2f} | {peer / result['seconds']:.1f}x |")

    print("| Seconds per prompt | Peer | ttrl | Floor | Speed-up |\n|---|--:|--:|--:|--:|")
    row("Training, temperature, no rotation", plain, stock["seconds"], [], config.epochs)
    row("Training, arch with rotation", reuse, stock["seconds"], reuse["paths"], config.epochs)
    row(f"{len(sampled['paths'])}-path pool", sampled["arch"], sampled["arch"]["peer"], sampled["paths"])
    row(f"{POOL} temperature samples", sampled["temperature"], sampled["temperature"]["peer"], [])
    print(
        f"\nPeak memory in training: peer {stock['peak_gb']:.1f} GB, temperature {plain['peak_gb']:.1f} GB, "
        f"arch {reuse['peak_gb']:.1f} GB.\nPrompts trained on: peer {stock['prompts']}, ttrl {plain['prompts']}; "
        f"groups with an update: temperature {plain['updates']:.0%}, arch {reuse['updates']:.0%}.\n"
        f"The guard, which the peer lacks, takes {plain['guard']:.2f} s and {reuse['guard']:.2f} s a prompt of those.\n"
        f"One image {unit['image']:.3f} s, one prompt pass {unit['prompt']:.3f} s, one token {unit['token']:.3f} s.\n"
        f"Paths: {', '.join(sampled['paths'])}. Their greedy replies equal the peer's: {sampled['arch']['same']:.0%}."
    )


if __name__ == "__main__":
    main()
