"""Generated pictures of coloured shapes, with questions about them."""

import io
import random
from collections.abc import Sequence
from functools import partial

from PIL import Image, ImageDraw

from ttrl.data.images import Picture
from ttrl.data.tables import Row

DEFAULT_SIZE = 60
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

Shape = tuple[str, str, int, int, int]  # form, colour, x, y, radius


def demo_rows(count: int) -> list[Row]:
    return [_row(number) for number in range(count)]


def _row(number: int) -> Row:
    rng = random.Random(number)
    task = ("count", "colour", "shape")[number % 3]
    if task == "count":
        total, form = rng.randint(2, 7), rng.choice(_SHAPES[:3])
        things = [(form, rng.choice(list(_COLOURS))) for _ in range(total)]
        lowest = max(1, total - rng.randrange(4))
        question, answer = f"How many {form}s are in the picture?", str(total)
        choices = [str(value) for value in range(lowest, lowest + 4)]
    else:
        things = list(zip(rng.sample(_SHAPES, 4), rng.sample(list(_COLOURS), 4), strict=True))
        form, colour = things[0]
        question, answer = (
            (f"What colour is the {form}?", colour) if task == "colour" else (f"Which shape is {colour}?", form)
        )
        choices = [thing[task == "colour"] for thing in things]
    rng.shuffle(choices)
    shapes = [
        (*thing, cell % 3 * _CELL + rng.randint(40, 56), cell // 3 * _CELL + rng.randint(40, 56), rng.randint(24, 34))
        for thing, cell in zip(things, rng.sample(range(9), len(things)), strict=True)
    ]
    name = f"demo-{number:04d}"
    cells = {"id": name, "image": Picture(name, partial(_draw, shapes)), "question": question, "choices": choices}
    return Row(name, cells | {"answer": "ABCD"[choices.index(answer)], "task": task})


def _draw(shapes: Sequence[Shape]) -> bytes:
    image = Image.new("RGB", (3 * _CELL, 3 * _CELL), "white")
    draw = ImageDraw.Draw(image)
    for form, colour, x, y, radius in shapes:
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
