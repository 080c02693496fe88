import json
import os
import tempfile
from pathlib import Path

import filelock
import numpy
import pytest
from hypothesis import settings
from PIL import Image

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ.pop("WANDB_MODE", None)
_CACHES = tempfile.TemporaryDirectory()  # so that the tests leave nothing in the user's own
os.environ |= {name: f"{_CACHES.name}/{name}" for name in ("HF_DATASETS_CACHE", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")}
os.environ |= {name: f"{_CACHES.name}/{name}" for name in ("TTRL_CACHE", "MPLCONFIGDIR")}

settings.register_profile("quick", max_examples=100, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

SHARED = Path(__file__).parents[2] / "shared"
COLOURS = ["red", "green", "blue", "yellow"]


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a family's tiny model, built once for all workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def folder(family="smolvlm"):
        import tiny

        path = root / f"tiny-{family}"
        with filelock.FileLock(root / f"{family}.lock"):
            if not path.exists():
                tiny.build(family, path)
        return str(path)

    return folder


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("the reference data is absent")
    return SHARED


def save_noise(path, seed=0, size=(40, 32)):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = numpy.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype="uint8")
    Image.fromarray(pixels).save(path)
    return path


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_questions(folder, count=12, images=True):
    rows = [
        {"id": f"q{number}", "question": "What colour?" if images else f"Colour {number}?", "choices": COLOURS}
        | {"answer": "ABCD"[number % 4], "half": "odd" if number % 2 else "even"}
        | ({"image": save_noise(folder / f"{number}.png", number).name} if images else {})
        for number in range(count)
    ]
    return write_lines(folder / "questions.jsonl", rows)


@pytest.fixture
def questions(tmp_path):
    return write_questions(tmp_path / "data")


@pytest.fixture
def small(checkpoint, questions):
    """Settings for a run of a second or two."""
    limits = {"max_new_tokens": 3, "max_pixels": 1024, "dtype": "float32", "wandb": "off"}
    return {"model": checkpoint(), "data": questions, **limits}


@pytest.fixture
def quick(small):
    """The same, with the papers' lettered lists and vote."""
    return small | {"ask": "letters", "consult": "none"}
