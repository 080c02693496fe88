"""A question file, as rows of plain values. Rows are read as they are wanted."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ttrl.data.formats.arrow import read_parquet
from ttrl.data.formats.cells import DataTable, TableRow, make_row, role_of
from ttrl.data.formats.sheets import read_delimited, read_workbook
from ttrl.errors import UserError

TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet")
_VALUE = re.compile(r"[^ \t\r\n]")


def read_file(path: Path, expected: Collection[str] = (), split: str | None = None) -> DataTable:
    """`expected` names columns that help to find a header. `split` may name a workbook's sheet."""
    suffix = path.suffix.lower()
    if suffix not in TABLE_SUFFIXES:
        raise UserError(f"{path}: cannot read a {suffix or 'bare'} file. Save it as {', '.join(TABLE_SUFFIXES)}.")
    if suffix == ".xlsx":
        return read_workbook(path, expected, split)
    return read_parquet(path) if suffix == ".parquet" else DataTable(_read_text(path, expected), path.parent)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror or error}).") from None


def _read_text(path: Path, expected: Collection[str]) -> Iterator[TableRow]:
    with open_text(path) as file:
        if path.suffix.lower() in (".csv", ".tsv"):
            yield from read_delimited(path, file, expected)
        else:
            yield from _read_json(path, file.read())


def _read_json(path: Path, text: str) -> Iterator[TableRow]:
    for number, item in _json_items(path, text):
        if not isinstance(item, dict):
            raise UserError(f"{path}, row {number}: expected an object with a question or an image.")
        yield make_row(f"{path}, row {number}", item, item.values())


def _json_items(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """The items of an array with their numbers, or values one after another with their lines."""
    # Numbers stay as written, so that an option such as 1.50 or an id such as 1e3 is not respelled.
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda _: None, object_pairs_hook=_unique)
    start, end, line = 0, 0, 1
    while found := _VALUE.search(text, end):
        start, line = found.start(), line + text.count("\n", start, found.start())
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            rest = text[error.pos : error.pos + 20].partition("\n")[0]
            raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}: {rest!r}).") from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {line}: {error}.") from None
        rows = value if isinstance(value, list) else _wrapped_rows(value)
        yield from [(line, value)] if rows is None else enumerate(rows, start=1)


def _wrapped_rows(value: Any) -> list[Any] | None:
    """The rows of `{"version": 2, "data": [...]}`. None for an object that is a row itself."""
    if not isinstance(value, dict):
        return None
    lists = [inner for inner in value.values() if isinstance(inner, list) and inner and isinstance(inner[0], dict)]
    if len(lists) != 1 or {"role", "from"} & lists[0][0].keys():
        return None
    holds_rows = not any(map(role_of, value)) and any(map(role_of, lists[0][0]))
    return lists[0] if len(value) == 1 or holds_rows else None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(cells := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice in one object")
    return cells
