"""Generated pictures of coloured shapes, with questions about them."""

import io
import random
from collections.abc import Sequence
from functools import partial

from PIL import Image, ImageDraw

from ttrl.data.formats.cells import TableRow
from ttrl.data.images import Picture

DEMO_SIZE = 128
_COLOURS = {
    "red": "#d62728",
    "green": "#2ca02c",
    "blue": "#1f4fd6",
    "yellow": "#f2d21b",
    "purple": "#8e3fb5",
    "black": "#111111",
}
_SHAPES = ("circle", "square", "triangle", "cross")
_CELL = 96
_QUESTIONS = {
    "count": "How many shapes are in the picture?",
    "colour": "What colour is the drawing?",
    "shape": "Which shape is in the picture?",
}

Spot = tuple[int, int, int]  # x, y, radius


def demo_rows(count: int) -> list[TableRow]:
    return [_row(number) for number in range(count)]


def _row(number: int) -> TableRow:
    rng = random.Random(number)
    task = ("count", "shape", "count", "colour")[number % 4]  # counting is what the default model finds hard
    options = {"count": [str(count) for count in range(1, 7)], "colour": list(_COLOURS), "shape": list(_SHAPES)}
    truth = {name: rng.choice(values) for name, values in options.items()}
    answer = truth[task]
    choices = [answer, *rng.sample([value for value in options[task] if value != answer], 3)]
    rng.shuffle(choices)
    spots = [
        (cell % 3 * _CELL + rng.randint(40, 56), cell // 3 * _CELL + rng.randint(40, 56), rng.randint(24, 34))
        for cell in rng.sample(range(9), int(truth["count"]))
    ]
    name = f"demo-{number:04d}"
    image = Picture(name, partial(_draw, truth["shape"], truth["colour"], spots))
    cells = {"id": name, "image": image, "question": _QUESTIONS[task], "choices": choices}
    return TableRow(name, cells | {"answer": "ABCD"[choices.index(answer)], "task": task})


def _draw(form: str, colour: str, spots: Sequence[Spot]) -> bytes:
    image = Image.new("RGB", (3 * _CELL, 3 * _CELL), "white")
    draw = ImageDraw.Draw(image)
    for x, y, radius in spots:
        fill, arm = _COLOURS[colour], radius // 3
        if form == "circle":
            draw.circle((x, y), radius, fill)
        elif form == "cross":
            draw.rectangle((x - radius, y - arm, x + radius, y + arm), fill)
            draw.rectangle((x - arm, y - radius, x + arm, y + radius), fill)
        else:
            draw.regular_polygon((x, y, radius * 1.2), 3 if form == "triangle" else 4, fill=fill)
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
