"""Data that a Python caller holds reads as the same data in files does."""

from pathlib import Path

import datasets
import numpy
import pytest
from conftest import COLOURS, read_lines, save_noise
from PIL import Image

from ttrl.data.load import load_questions
from ttrl.data.types import IN_MEMORY, DataConfig
from ttrl.errors import UserError


def content(data):
    return [(q.text, q.choices, [image.load(10**6).tobytes() for image in q.images]) for q in data.questions]


def test_every_form_gives_the_files_questions(questions):
    expected = load_questions(DataConfig(questions))
    rows = [row | {"image": Path("data", row["image"])} for row in read_lines(questions)]
    opened = [row | {"image": Image.open(row["image"]), "choices": numpy.array(COLOURS)} for row in rows]
    dataset = datasets.Dataset.from_list([row | {"image": str(row["image"])} for row in rows])
    dataset = dataset.cast_column("image", datasets.Image())
    turned = dataset.select(range(11, -1, -1)).select(range(11, -1, -1))
    for held in (rows, opened, dataset, turned, datasets.DatasetDict(train=dataset.select([0]), test=dataset)):
        data = load_questions(DataConfig(IN_MEMORY), held)
        assert (content(data), data.key) == (content(expected), expected.key)
    asking = DataConfig(IN_MEMORY, question="What colour?", choices=COLOURS)
    paths = [row["image"] for row in rows]
    for held in (paths, map(str, paths), [Image.open(path).convert("RGB") for path in paths]):
        assert content(load_questions(asking, held)) == content(expected)


def test_a_callers_image_is_turned_upright_and_left_as_it_was():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(save_noise(Path("a.png"))).save("a.jpg", exif=exif)
    lazy, loaded = Image.open("a.jpg"), Image.open("a.jpg")
    loaded.load()
    first, second = load_questions(DataConfig(IN_MEMORY, question="?"), [lazy, loaded]).questions
    assert first.images[0].load(10**6).size == (32, 40) and first.images[0].digest == second.images[0].digest
    assert lazy.size == loaded.size == (40, 32) and lazy.tile


@pytest.mark.parametrize(("held", "message"), [({"a": 1}, "cannot be a dict"), ([3], r"data\[0\]"), ([], "no quest")])
def test_other_things_are_refused(held, message):
    with pytest.raises(UserError, match=message):
        load_questions(DataConfig(IN_MEMORY, question="?"), held)
