"""CSV, TSV and Excel files: a grid of text, in which the header has to be found."""

import csv
import datetime
import logging
import re
import sys
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from ttrl.data.formats.cells import DataTable, TableRow, column_name, find_split, make_row, role_of
from ttrl.errors import UserError

_HEAD_ROWS = 40  # the header is among these
_DATA = re.compile(r"^[-\d.,]+$|\?$|\.[a-z]{3,4}$", re.IGNORECASE)
_TOTALS = re.compile(r"(?:grand |sub-?)?(?:totals?|sum):?(?: [-\d.,%]+)*", re.IGNORECASE)

logger = logging.getLogger(__name__)


class _Header(NamedTuple):
    """A row that may be the header. The greatest is."""

    known_names: int
    names_every_column: bool
    height: int  # minus its index


def _find_header(head: Sequence[Sequence[str]], expected: Collection[str]) -> _Header:
    filled = [{at for at, cell in enumerate(cells) if cell.strip()} for cells in head]
    candidates = []
    for number, cells in enumerate(head):
        names = [cell.strip()[:100] for cell in cells if cell.strip()]
        known = len({name if name in expected else role_of(name) for name in map(column_name, names)} - {None})
        if known == 1 and any(map(_DATA.search, names)):
            known = 0
        below = set().union(*filled[number + 1 :])
        fits = below - {0} <= filled[number] and len(set(names)) == len(names)  # pandas leaves its index unnamed
        if names:
            candidates.append(_Header(min(known, 2), fits, -number))
    return max(candidates, key=_preference, default=_Header(0, False, 0))


def _preference(header: _Header) -> tuple[int, bool, int]:
    # Two known names settle it: a stray cell further down is then that row's fault, and not the header's.
    return header.known_names, header.names_every_column or header.known_names > 1, header.height


def _rows(name: str, grid: Iterable[Sequence[str]], first_number: int, advice: str) -> Iterator[TableRow]:
    """`grid` starts at its header."""
    numbered = enumerate(grid, start=first_number)
    header = next(numbered, (0, []))[1]
    totals: list[TableRow] = []
    for number, cells in numbered:
        filled = [cell.strip() for cell in cells if cell.strip()]
        if not filled or cells == header or filled == ["```"]:  # a table copied from a chat ends in a fence
            continue
        where = f"{name}, row {number}"
        if any(cell.strip() for at, cell in enumerate(cells) if at >= len(header) or not header[at].strip() and at):
            raise UserError(f"{where}: a cell has no column name in the header (row {first_number}). {advice}")
        row = make_row(where, header, chain(cells, [""] * len(header)))
        if len(filled[0]) < 20 and _TOTALS.fullmatch(" ".join(filled)):
            totals.append(row)
        else:
            yield from totals  # not the last row after all
            totals.clear()
            yield row
    for row in totals:
        logger.info("%s holds totals, and is left out.", row.where)


def read_delimited(path: Path, lines: Iterator[str], expected: Collection[str]) -> Iterator[TableRow]:
    csv.field_size_limit(sys.maxsize)  # VLMEvalKit keeps whole images in cells
    head = list(islice(lines, _HEAD_ROWS))

    def trial(delimiter: str) -> tuple[tuple[int, int], int, str]:
        reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
        records = [(cells, reader.line_num) for cells in reader]
        header = _find_header([cells for cells, _ in records], expected)
        index = -header.height
        width = sum(map(bool, records[index][0])) if records else 0
        return (header.known_names, width), records[index - 1][1] if index else 0, delimiter

    delimiters = ",;\t" if path.suffix.lower() == ".csv" else "\t,;"
    _, skipped, delimiter = max(map(trial, delimiters), key=lambda result: result[0])

    def records() -> Iterator[list[str]]:
        number = skipped
        try:
            for cells in csv.reader(
                chain(head[skipped:], lines), delimiter=delimiter, skipinitialspace=True, strict=True
            ):
                number += 1
                yield cells
        except csv.Error as error:
            raise UserError(f"{path}, row {number + 1}: {error}. Check its quotes.") from None

    return _rows(str(path), records(), skipped + 1, f"Text with a {delimiter!r} in it needs quotes.")


def read_workbook(path: Path, expected: Collection[str], split: str | None) -> DataTable:
    """The sheet called `split`, or else the first that looks most like questions."""
    grids = _grids(path)
    headers = {name: _find_header(grid[:_HEAD_ROWS], expected) for name, grid in grids.items()}
    best = max(header.known_names for header in headers.values())
    alike = [name for name, header in headers.items() if header.known_names == best and any(map(any, grids[name]))]
    name = find_split(grids if split else alike, split) or next(iter(alike or grids))
    if len(alike) > 1 and not split:
        logger.warning("%s: reading the sheet %r of %s. --split names another.", path, name, alike)
    start = -headers[name].height
    where = f"{path}, sheet {name}" if len(grids) > 1 else str(path)
    rows = _rows(where, grids[name][start:], start + 1, "Name its column, or clear it.")
    return DataTable(rows, path.parent, name if find_split([name], split) else None)


def _grids(path: Path) -> dict[str, list[list[str]]]:
    book = _open_workbook(path, results=False)
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"] or book.worksheets
    formulas = [cell for sheet in sheets for cells in sheet.iter_rows() for cell in cells if cell.data_type == "f"]
    results = _open_workbook(path, results=True) if formulas else book
    for cell in formulas:
        result = results[cell.parent.title][cell.coordinate]
        if result.value is None and result.data_type == "n":  # an empty text is a result
            raise UserError(
                f"{path}, cell {cell.coordinate}: its formula has no stored result. Save the file from a spreadsheet."
            )
        cell.value = result.value
    grids = {}
    for sheet in sheets:
        if sheet._images:
            logger.warning("%s: pictures pasted into a sheet are not read. Give their paths in a column.", path)
        grid = grids[sheet.title] = [[_shown(cell) for cell in cells] for cells in sheet.iter_rows()]
        for merged in sheet.merged_cells.ranges:  # one photo or question that stands beside several rows
            if merged.min_col == merged.max_col:
                for cells in grid[merged.min_row : merged.max_row]:
                    cells[merged.min_col - 1] = grid[merged.min_row - 1][merged.min_col - 1]
    return grids


def _open_workbook(path: Path, results: bool) -> Any:
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles that it drops
            return openpyxl.load_workbook(file, data_only=results)
    except (zipfile.BadZipFile, OSError, KeyError, ValueError, SyntaxError) as error:
        raise UserError(f"{path} is not a readable Excel workbook ({error}).") from None


def _shown(cell: Any) -> str:
    """A cell's text, with the percent sign and the zeros that its format shows."""
    value = cell.value
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, datetime.time):
        return value.isoformat("auto" if value.second else "minutes")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    if cell.number_format.endswith("%"):
        return f"{value * 100:.12g}%"
    if zeros := re.fullmatch(r"0+(?:\.(0+))?", cell.number_format):
        padded = f"{value:0{len(zeros[0])}.{len(zeros[1] or '')}f}"
        if float(padded) == value:
            return padded
    return str(value) if isinstance(value, int) else f"{value:.15g}"
