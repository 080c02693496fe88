"""`ttrl predict` with a contrastive model alone, against a plain batched script. Both are timed as whole commands."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import torch

from ttrl.models.load import resolve_dtype

SCRIPT = """
import sys, pathlib, torch, transformers, PIL.Image
name, dtype, folder, *classes = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
model = transformers.AutoModel.from_pretrained(name, dtype=dtype).to(device)
processor, photos = transformers.AutoProcessor.from_pretrained(name), sorted(pathlib.Path(folder).iterdir())
with torch.inference_mode():
    texts = processor(text=[f"This is a photo of {c}." for c in classes], padding="max_length", return_tensors="pt")
    texts = torch.nn.functional.normalize(model.get_text_features(**texts.to(device)).pooler_output)
    for start in range(0, len(photos), size := 8 if device == "cpu" else 64):
        images = [PIL.Image.open(photo).convert("RGB") for photo in photos[start : start + size]]
        inputs = processor(images=images, return_tensors="pt").to(device, dtype=model.dtype)
        print((model.get_image_features(**inputs).pooler_output @ texts.T).argmax(1).tolist())
"""


def seconds(*command: object) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of class folders; photos repeat as needed")
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--photos", type=int, nargs="+", default=[100, 2000])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    photos = sorted(options.data.glob("*/*"), key=lambda photo: photo.name)
    classes = sorted({photo.parent.name for photo in photos})
    dtype = resolve_dtype("auto", torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    print("| Photos | Script, seconds | ttrl | Ratio |\n|--:|--:|--:|--:|")
    for count in options.photos:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, "photos")).mkdir()
            for number, photo in enumerate(islice(cycle(photos), count)):
                shutil.copy(photo, folder / f"{number}{photo.suffix}")
            flags = ["--model", options.model, "--data", folder, "--question", "What is it?", "--choices", *classes]
            rounds = [
                (
                    seconds("-c", SCRIPT, options.model, dtype, folder, *classes),
                    seconds("-m", "ttrl", "predict", *flags, "--output", Path(scratch, str(number))),
                )
                for number in range(options.rounds)
            ]
        theirs, ours = map(median, zip(*rounds, strict=True))
        print(f"| {count} | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
