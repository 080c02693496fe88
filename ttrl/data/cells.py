"""Rows of named cells, and the plain values in them."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ttrl.errors import UserError


class Unsettled(UserError):
    """The rows at hand leave something open that the file's later rows may settle."""


@dataclass(slots=True)
class Row:
    where: str  # file and row, for messages
    cells: dict[str, Any]
    number: int = 0  # its place in the file, which it keeps when other rows are left out
    turn: int = 0  # its place in a chat of several questions


class Table(NamedTuple):
    rows: Iterable[Row]  # read as they are wanted
    folder: Path = Path()  # where their image paths start from
    split: str | None = None  # the split that they are, if one was taken
    classes: str | None = None  # for a folder of photos: where its answers are from, in words
    names: list[str] | None = None  # the classes that a data set declares


@lru_cache(maxsize=1024)
def column_name(name: str) -> str:
    return "_".join(name.casefold().split())


def make_row(where: str, names: Iterable[str], values: Iterable[Any]) -> Row:
    cells: dict[str, Any] = {}
    for name, value in zip(names, values, strict=False):
        if (name := column_name(name)) in cells:
            raise UserError(f"{where}: two columns are called {name!r}.")
        if name:
            cells[name] = value
    return Row(where, cells)


def is_blank(value: Any) -> bool:
    return not (value if isinstance(value, list | tuple | dict) else as_text(value))


def as_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():  # an integer column with gaps arrives as floats
        value = int(value)
    return str(value).replace("\r\n", "\n").strip()


def loosely(name: str) -> str:
    """One spelling for `Blue_Jay`, `blue-jay` and `blue jay.`, which keeps `-5` apart from `5`."""
    spaced = re.sub(r"_|(?<=[^\W\d])[-‐–](?=[^\W\d])", " ", unicodedata.normalize("NFC", name).casefold())
    return " ".join(spaced.replace("’", "'").split()).removesuffix(".")


def as_list(value: Any) -> list[Any] | None:
    """A list, or a JSON or Python list written in a cell. None for anything else."""
    if isinstance(value, list | tuple):
        return list(value)
    if not (isinstance(value, str) and value.strip().startswith("[") and value.strip().endswith("]")):
        return None
    try:
        return json.loads(value, parse_float=str, parse_int=str)
    except (ValueError, RecursionError):
        pass
    if re.search(r"""(?<![\[,\s])['"]\s+['"](?![,\]])""", value):  # NumPy prints no commas, and Python would join them
        value = re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", value)
    try:
        items = ast.literal_eval(value.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
    return items if isinstance(items, list) else None


def unpacked(value: Any) -> Any:
    """The object that a cell spells out, as a CSV export of nested data does. Any other value as it is."""
    if isinstance(value, str) and re.match(r"""\s*\{\s*['"]""", value) and (items := as_list(f"[{value}]")):
        return items[0]
    return value


def mostly(votes: Iterable[Any]) -> bool:
    """True if more than half of the values are."""
    return sum(1 if vote else -1 for vote in votes) > 0


def some_of(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
