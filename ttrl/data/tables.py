"""Files and Hub data sets, as rows of plain values."""

import csv
import json
import logging
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from ttrl.data.images import Picture
from ttrl.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_SPLITS = ("test", "validation", "val", "train")

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Row:
    where: str  # file and row, for messages
    cells: dict[str, Any]


def column_name(name: str) -> str:
    return "_".join(name.casefold().split())


def read_file(path: Path) -> list[Row]:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"{path}: cannot read a {suffix or 'bare'} file. Save it as {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        return _read_parquet(path)
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            if suffix in (".csv", ".tsv"):
                return list(_read_delimited(path, file))
            return list(_read_json(path, file.read()))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from None


def make_row(where: str, names: Iterable[str], values: Iterable[Any]) -> Row:
    cells: dict[str, Any] = {}
    for name, value in zip(names, values, strict=False):
        if (name := column_name(name)) in cells:
            raise UserError(f"{where}: two columns are called {name!r}.")
        if name:
            cells[name] = value
    return Row(where, cells)


def _read_json(path: Path, text: str) -> Iterator[Row]:
    """An array of objects, or objects one after another: JSON lines are a case of that."""
    # Numbers stay as written, so that an option such as 1.50 or an id such as 1e3 is not respelled.
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda _: None, object_pairs_hook=_unique)
    at, line = 0, 1
    while (start := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {line}: {error}.") from None
        if isinstance(value, dict) and len(value) == 1 and isinstance(inner := next(iter(value.values())), list):
            value = inner if inner and isinstance(inner[0], dict) else value  # {"data": [...]}
        for number, item in enumerate(value if isinstance(value, list) else [value], start=1):
            where = f"{path}, row {number if isinstance(value, list) else line}"
            if not isinstance(item, dict):
                raise UserError(f"{where}: expected an object with a question or an image.")
            yield make_row(where, item, item.values())
        line += text.count("\n", start, at)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(cells := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice in one object")
    return cells


def _read_delimited(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    csv.field_size_limit(sys.maxsize)  # VLMEvalKit keeps whole images in cells
    skipped = 0
    for header_line in lines:
        if header_line.strip(" ,;\t\r\n") and not header_line.lower().startswith("sep="):
            break
        skipped += 1
    else:
        return
    delimiter = max(",;\t" if path.suffix.lower() == ".csv" else "\t,;", key=header_line.count)
    reader = csv.reader(chain([header_line], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skipped
    try:
        header = next(reader)
        number += 1
        for cells in reader:
            number += 1
            if any(cell.strip() for at, cell in enumerate(cells) if at >= len(header) or not header[at].strip() and at):
                raise UserError(
                    f"{path}, row {number}: a cell has no column name. The header must be the first row, "
                    f"and text with a {delimiter!r} in it needs quotes."
                )
            if any(cell.strip() for cell in cells) and cells != header:
                yield make_row(f"{path}, row {number}", header, chain(cells, [""] * len(header)))
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1}: {error}. Check its quotes.") from None


def _read_parquet(path: Path) -> list[Row]:
    import datasets

    try:
        return arrow_rows(datasets.Dataset.from_parquet(str(path)), str(path))
    except (ValueError, OSError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from error


def read_dataset(source: str, config: str | None, split: str | None) -> list[Row]:
    """A Hub data set, a local copy of one, or a `save_to_disk` folder."""
    import datasets

    folder = Path(source)
    try:
        if (folder / "dataset_dict.json").exists() or (folder / "dataset_info.json").exists():
            loaded = datasets.load_from_disk(source)
        elif folder.is_dir():
            # Naming the files keys the cache on them. By folder name alone, it would serve a folder's old rows.
            files = datasets.load_dataset_builder(source, config).config.data_files
            named = {str(name): list(paths) for name, paths in files.items()}
            loaded = datasets.load_dataset("parquet", data_files=named, split=split)
        else:
            loaded = datasets.load_dataset(source, config, split=split)
    except (ValueError, OSError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"The data set {source} cannot be loaded: {error}") from error
    return arrow_rows(*choose_split(loaded, split, "/".join(filter(None, (source, config)))))


def choose_split(loaded: Any, split: str | None, source: str) -> tuple[Any, str]:
    """One split of a `DatasetDict`, or a `Dataset` as it is; and its name for messages."""
    if isinstance(loaded, dict):
        split = split or next((name for name in _SPLITS if name in loaded), next(iter(loaded)))
        if split not in loaded:
            raise UserError(f"{source} has no split {split!r}. It has: {', '.join(loaded)}.")
        logger.info("Reading the %s split of %s.", split, source)
        loaded = loaded[split]
    return loaded, "/".join(filter(None, (source, split)))


def arrow_rows(dataset: Any, name: str) -> list[Row]:
    """Image bytes stay in the memory-mapped table until they are wanted."""
    table = dataset.with_format("arrow")[:]
    columns: list[list[Any]] = []
    cells: list[Any]
    for column, feature in dataset.features.items():
        if _holds_images(table[column].type):
            cells = [_pictures(cell, f"{name}#{column}[{number}]") for number, cell in enumerate(table[column])]
        else:
            cells = table[column].to_pylist()
            if labels := getattr(feature, "names", None):
                cells = [None if cell is None or cell < 0 else labels[cell] for cell in cells]
        columns.append(cells)
    return [
        make_row(f"{name}, row {number}", dataset.features, values)
        for number, values in enumerate(zip(*columns, strict=True), start=1)
    ]


def _holds_images(arrow_type: Any) -> bool:
    return "binary" in str(arrow_type)


def _pictures(cell: Any, name: str) -> list[Picture | str]:
    import pyarrow

    if not cell.is_valid:
        return []
    if isinstance(cell, pyarrow.ListScalar):
        return [picture for number, item in enumerate(cell) for picture in _pictures(item, f"{name}[{number}]")]
    if isinstance(cell, pyarrow.StructScalar):
        if "bytes" in cell and cell["bytes"].is_valid:
            return _pictures(cell["bytes"], name)
        return [cell["path"].as_py()] if "path" in cell and cell["path"].is_valid else []
    return [Picture(name, partial(cell.as_py))]
