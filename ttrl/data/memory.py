"""Data that a Python caller already holds: a `Dataset`, or a list of dicts, of paths or of PIL images."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from PIL import Image

from ttrl.data.arrow import dataset_table
from ttrl.data.cells import Row, Table, make_row
from ttrl.data.images import HeldPicture
from ttrl.data.settings import IN_MEMORY
from ttrl.errors import UserError


def held_table(data: Any, split: str | None) -> Table:
    if hasattr(data, "with_format") and (isinstance(data, Mapping) or hasattr(data, "data")):
        return dataset_table(data, split, "data")
    if isinstance(data, Image.Image):
        data = [data]
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable) or hasattr(data, "columns"):
        raise UserError(
            f"data cannot be a {type(data).__name__}. Give a Dataset, or a list of dicts, of paths or of PIL images."
        )
    return Table([_row(f"data[{number}]", item) for number, item in enumerate(data)])


def _row(where: str, item: Any) -> Row:
    if isinstance(item, str | os.PathLike | Image.Image):
        item = {"image": item}
    if not isinstance(item, Mapping):
        raise UserError(f"{where} is a {type(item).__name__}, not a dict, a path or a PIL image.")
    return make_row(where, map(str, item), (_cell(where, value) for value in item.values()))


def _cell(where: str, value: Any) -> Any:
    if isinstance(value, Image.Image):
        return HeldPicture(str(getattr(value, "filename", "") or f"{IN_MEMORY} {where}"), value)
    if isinstance(value, list | tuple):
        return [_cell(f"{where}[{number}]", part) for number, part in enumerate(value)]
    if isinstance(value, dict):  # a chat's turn can hold an image
        return {name: _cell(where, part) for name, part in value.items()}
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return _cell(where, value.tolist())
    return os.fspath(value) if isinstance(value, os.PathLike) else value
