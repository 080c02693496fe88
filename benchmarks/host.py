"""What a GPU would wait for: tensor operations, reads back to the host, and host seconds. It needs no GPU.

    python benchmarks/host.py

The models have real depth and tiny width, and attention's products are left out, so nearly all the time is the host's.
Both sides get the batch sizes that they would on a GPU. The earlier release comes from the git history.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

FAMILIES, EARLIER = ("qwen2.5-vl", "qwen3-vl", "qwen3.5"), "c8485cf"
TRAINED, COUNTED = 4, 8
_READS = ("item", "tolist", "numpy", "cpu", "nonzero", "unique", "__bool__", "__float__", "__int__")


class Operations(TorchDispatchMode):
    """Views are left out: they launch no kernel."""

    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        self.count += not function.is_view
        return function(*arguments, **options or {})


class Reads(TorchFunctionMode):
    """An upper bound: it also counts the reads of tensors that would be on the host already."""

    count = 0

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        self.count += getattr(function, "__name__", "") in _READS
        return function(*arguments, **options or {})


def as_on_a_gpu() -> None:
    torch.backends.mkl.is_available = lambda: False  # no packed weights
    torch.cpu.get_capabilities, torch.cpu._is_avx512_bf16_supported = dict, bool  # nor other kernels for this CPU
    attention = torch.nn.functional.scaled_dot_product_attention
    torch.nn.functional.scaled_dot_product_attention = lambda query, key, value, *more, **options: (
        query + (key + value)[:, :1, :1] if key.shape[2] > 256 else attention(query, key, value, *more, **options)
    )
    norm = torch.nn.functional.rms_norm  # CUDA has one kernel for it, as a CPU has for layer_norm
    torch.nn.functional.rms_norm = lambda rows, *more, **options: (
        torch.nn.functional.layer_norm if len(rows) > 256 else norm
    )(rows, *more, **options)
    try:
        from ttrl.models import limits

        limits.CPU = limits.GPU
        # A GPU's kernels leave the other cores to the readers. The earlier release has none, so it keeps its threads.
        torch.set_num_threads(1)
    except ImportError:
        from ttrl.rollouts.local import TransformersEngine

        plain = TransformersEngine.__init__

        def with_large_batches(engine: Any, *arguments: Any) -> None:
            plain(engine, *arguments)
            engine.check_every, engine.max_rows, engine.max_prefill_tokens = 8, 512, 16_384

        TransformersEngine.__init__ = with_large_batches


def side(model: str, photos: list[str], names: list[str]) -> dict[str, dict[str, float]]:
    """Runs in a process of its own, on whichever ttrl is on its path."""
    import ttrl

    as_on_a_gpu()
    common = {"model": model, "question": "What is this?", "dtype": "bfloat16", "wandb": "off", "batch_size": 64}

    def spent(work: Any, size: int, counting: bool) -> Counter[str]:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TTRL_CACHE"] = folder
            if counting:
                with Operations() as operations, Reads() as reads:
                    work(size, f"{folder}/run")
                return Counter(operations=operations.count, reads=reads.count)
            return Counter(seconds=work(size, f"{folder}/run"))

    def label(size: int, _: str) -> float:
        started = time.perf_counter()
        ttrl.predict(**common, data=photos[:size], choices=names)
        return time.perf_counter() - started

    def training(choices: list[str], ask: str) -> Any:
        plain = {"guard": False, "preflight": False, "base_vote": False, "consult": "blank", "check_every": 1000}
        plain |= {"data": photos[:TRAINED], "choices": choices, "ask": ask, "grpo": {"gradient_checkpointing": False}}
        return lambda epochs, output: ttrl.train(**common | plain, epochs=epochs, output=output)["seconds"]["train"]

    def for_each(work: Any, sizes: tuple[int, int], counting: bool, questions: int = 1) -> dict[str, float]:
        """The difference of two runs, which leaves loading out."""
        small, large = (spent(work, size, counting) for size in sizes)
        return {name: (large[name] - small[name]) / (sizes[1] - sizes[0]) / questions for name in large}

    label(1, "")
    rows = {"Labelling a photo, 40 classes": for_each(label, (1, 1 + COUNTED), True)}
    rows["Labelling a photo, 40 classes"] |= for_each(label, (1, len(photos)), False)
    for title, work in {"40 names": training(names, "names"), "4 letters": training(names[:4], "letters")}.items():
        rows[f"A trained question, {title}"] = for_each(work, (1, 2), True, TRAINED)
    return rows


def save_photos(folder: Path, count: int) -> list[str]:
    """12 megapixels, with as much grain as makes about 3 MB."""
    random = numpy.random.default_rng(0)
    scene = Image.fromarray(random.integers(20, 236, (60, 80, 3), "uint8")).resize(
        (4000, 3000), Image.Resampling.BICUBIC
    )
    pixels = (numpy.asarray(scene) + random.integers(-6, 7, (3000, 4000, 1), "int16")).clip(0, 255).astype("uint8")
    for number in range(count):
        Image.fromarray(numpy.roll(pixels, 16 * number, 0)).save(folder / f"{number}.jpg", quality=90)
    return [str(folder / f"{number}.jpg") for number in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--photos", type=int, default=41, help="that are labelled against the clock")
    parser.add_argument("--alone", action="store_true", help="without the earlier release")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        print(json.dumps(side(*json.loads(options.side))))
        return

    import random_qwen

    root, environment = Path(__file__).parents[1], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    print("| Model | For each | Release | Operations | Reads | Host ms |\n|---|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        photos, sources = save_photos(Path(folder), options.photos), {"today": root}
        if not options.alone:
            archive = subprocess.run(["git", "archive", EARLIER, "ttrl"], cwd=root, capture_output=True, check=True)
            subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
            sources = {EARLIER: Path(folder)} | sources
        for family in options.families:
            random_qwen.save_narrow(family, Path(folder, family))
            for release, source in sources.items():
                work = json.dumps([f"{folder}/{family}", photos, random_qwen.NAMES])
                done = subprocess.run(
                    [sys.executable, __file__, "--side", work],
                    env=environment | {"PYTHONPATH": str(source)},
                    capture_output=True,
                    text=True,
                )
                if done.returncode:
                    sys.exit(done.stderr[-3000:])
                for title, row in json.loads(done.stdout.splitlines()[-1]).items():
                    seconds = f"{1000 * row['seconds']:.0f}" if "seconds" in row else ""
                    figures = f"{row['operations']:,.0f} | {row['reads']:,.0f} | {seconds}"
                    print(f"| {family} | {title} | {release} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
