"""Parquet files, `datasets` data sets, and data that a Python caller holds."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from ttrl.data.formats.cells import DataTable, TableRow, find_split, make_row, role_of
from ttrl.data.images import HeldPicture, Picture
from ttrl.data.types import IN_MEMORY
from ttrl.errors import UserError

_BATCH_ROWS = 1000


def read_parquet(path: Path) -> DataTable:
    import datasets

    try:
        return dataset_table(datasets.Dataset.from_parquet(str(path)), None, str(path))._replace(folder=path.parent)
    except (ValueError, OSError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from error


def parquet_roles(path: Path) -> set[str | None]:
    """What the columns of a Parquet file hold. Nothing, for a file that is no Parquet."""
    from pyarrow import parquet

    try:
        return {"image" if _holds_images(field.type) else role_of(field.name) for field in parquet.read_schema(path)}
    except (ValueError, OSError):
        return set()


def is_saved_dataset(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("dataset_dict.json", "dataset_info.json"))


def read_dataset(source: str, config: str | None, split: str | None) -> DataTable:
    """A Hub data set, a local copy of one, or a `save_to_disk` folder."""
    import datasets

    try:
        if is_saved_dataset(Path(source)):
            loaded = datasets.load_from_disk(source)
        elif Path(source).is_dir():
            # Naming the files keys the cache on them. By folder name alone, it would serve a folder's old rows.
            files = datasets.load_dataset_builder(source, config).config.data_files
            named = {str(name): list(paths) for name, paths in files.items()}
            split = split and (find_split(named, split) or split)
            loaded = datasets.load_dataset("parquet", data_files=named, split=split)
        else:
            loaded = datasets.load_dataset(source, config, split=split)
    except (ValueError, OSError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"The data set {source} cannot be loaded: {error}") from error
    table = dataset_table(loaded, split, "/".join(filter(None, (source, config))))
    return table if is_saved_dataset(Path(source)) else table._replace(split=table.split or split)


def dataset_table(loaded: Any, split: str | None, source: str) -> DataTable:
    """One split of a `DatasetDict`, or a `Dataset` as it is."""
    if isinstance(loaded, dict):
        found = find_split(loaded, split) or (None if split else next(iter(loaded), None))
        if found is None:
            raise UserError(f"{source} has no split {split!r}. It has: {', '.join(loaded)}.")
        return dataset_table(loaded[found], None, f"{source}/{found}")._replace(split=str(found))
    roles = [(role_of(name), getattr(feature, "names", None)) for name, feature in loaded.features.items()]
    declared = [names for role, names in roles if role == "answer" and names]
    is_class_list = declared and not {"question", "choices"} & {role for role, _ in roles}
    rows = arrow_rows(loaded, "/".join(filter(None, (source, split))))
    return DataTable(
        rows, split=split if str(loaded.split) == split else None, names=declared[0] if is_class_list else None
    )


def arrow_rows(dataset: Any, name: str) -> Iterator[TableRow]:
    """Image bytes stay in the memory-mapped table until they are wanted."""
    tables, features = dataset.with_format("arrow"), dataset.features
    for start in range(0, len(dataset), _BATCH_ROWS):
        table = tables[start : start + _BATCH_ROWS]
        columns = [_cells(table[column], features[column], f"{name}#{column}", start) for column in features]
        for number, values in enumerate(zip(*columns, strict=True), start=start + 1):
            yield make_row(f"{name}, row {number}", features, values)


def _cells(column: Any, feature: Any, name: str, start: int) -> list[Any]:
    if _holds_images(column.type) or "json" in str(column.type):
        return [_nested(cell, f"{name}[{number}]") for number, cell in enumerate(column, start)]
    if labels := getattr(feature, "names", None):
        return [None if cell is None or cell < 0 else labels[cell] for cell in column.to_pylist()]
    return column.to_pylist()


def _holds_images(arrow_type: Any) -> bool:
    return "binary" in str(arrow_type)


def _nested(cell: Any, name: str) -> Any:
    """As `as_py`, but an image becomes a list of one picture or path, and a list of images one flat list."""
    import pyarrow

    if not cell.is_valid:
        return None
    if isinstance(cell, pyarrow.ListScalar):
        items = [_nested(item, f"{name}[{number}]") for number, item in enumerate(cell) if item.is_valid]
        return [part for item in items for part in (item if isinstance(item, list) else [item])]
    if isinstance(cell, pyarrow.StructScalar):
        fields = {field: _nested(cell[field], name) for field in cell}
        if "bytes" not in fields:
            return fields
        return fields["bytes"] or [path for path in (fields.get("path"), fields.get("image")) if path][:1]
    if isinstance(cell.type, pyarrow.JsonType):  # how `datasets` keeps values of mixed types
        return json.loads(cell.as_py())
    return [Picture(name, partial(cell.as_py))] if _holds_images(cell.type) else cell.as_py()


def held_table(data: Any, split: str | None) -> DataTable:
    if hasattr(data, "with_format") and (isinstance(data, Mapping) or hasattr(data, "data")):
        return dataset_table(data, split, "data")
    if isinstance(data, Image.Image):
        data = [data]
    elif hasattr(data, "notna") and hasattr(data, "columns"):  # pandas
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    elif hasattr(data, "to_dicts"):  # Polars
        data = data.to_dicts()
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable) or hasattr(data, "columns"):
        raise UserError(
            f"data cannot be a {type(data).__name__}. Give a Dataset, a DataFrame, or a list of rows or images."
        )
    return DataTable([_row(f"data[{number}]", item) for number, item in enumerate(data)])


def _row(where: str, item: Any) -> TableRow:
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
