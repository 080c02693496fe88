"""From what `--data` names to its rows: a file, a folder, a Hub id or a benchmark."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ttrl.data.benchmarks import BENCHMARKS, Benchmark
from ttrl.data.formats.arrow import is_saved_dataset, parquet_roles, read_dataset
from ttrl.data.formats.cells import (
    USUAL,
    DataTable,
    TableRow,
    as_text,
    column_name,
    find_split,
    same_split,
    some_of,
    usual_split,
)
from ttrl.data.formats.folders import has_photos, read_folder
from ttrl.data.formats.pictures import image_values
from ttrl.data.formats.tables import TABLE_SUFFIXES, read_file
from ttrl.data.types import DataConfig
from ttrl.errors import UserError

_QUESTION_FILES = ("questions.jsonl", "questions.csv", "questions.xlsx")
_METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


def read_source(source: str, config: DataConfig) -> DataTable:
    path = Path(source).expanduser().absolute()
    if not path.exists():
        if (
            path.suffix.lower() in TABLE_SUFFIXES
            or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)
            or path.parent.is_dir()
        ):
            raise UserError(f"{source} is not a file, a folder, a Hub id or a benchmark ({', '.join(BENCHMARKS)}).")
        return read_dataset(source, config.data_config, config.split)
    file = path if path.is_file() else None if is_saved_dataset(path) else _table_in(path, config)
    if not file and (is_saved_dataset(path) or (_parquet_files(path) and not _has_loose_photos(path, config))):
        return read_dataset(str(path), config.data_config, config.split)._replace(folder=path)
    if config.data_config and not config.source:
        raise UserError(f"--data_config has no effect: {source} is no data set with configs.")
    if not file:
        return read_folder(path, config)
    expected = [column_name(name) for names in config.columns.values() for name in (names, *names.split(","))]
    table = read_file(file, expected, config.split)
    if table.split or not (config.split or file != path):
        return table
    # `test.jsonl` and `test/metadata.csv` are the test split, where `train_test.csv` has yet to be divided.
    words = set(filter(usual_split, re.split(r"[\W_\d]+", file.stem)))
    names = [file.stem, *(words if len(words) == 1 else ()), file.parent.name]
    return table._replace(split=find_split(names, config.split))


def _parquet_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.parquet"), *folder.glob("*/*.parquet")])


def _question_parquets(folder: Path, config: DataConfig) -> list[Path]:
    def fits(roles: set[str | None]) -> bool:
        return "image" in roles and "question" not in roles if config.question else bool(roles & {"image", "question"})

    return [file for file in _parquet_files(folder) if config.columns or fits(parquet_roles(file))]


def _has_loose_photos(folder: Path, config: DataConfig) -> bool:
    """True where the Parquet files are strays among photos."""
    return has_photos(folder) and not _question_parquets(folder, config)


def _table_in(folder: Path, config: DataConfig) -> Path | None:
    """The one file that holds a folder's questions, or those of the split that is wanted."""
    names = _METADATA_FILES if config.question else _QUESTION_FILES + _METADATA_FILES
    if not config.question and any(
        file.name not in names and "question" in parquet_roles(file) for file in folder.glob("*/*.parquet")
    ):
        return None  # a copy of a Hub data set, whatever else it holds
    if own := [folder / name for name in names if (folder / name).is_file()]:
        return own[0]
    nested = [file for name in names for pattern in ("*/", "*/*/") for file in sorted(folder.glob(pattern + name))]
    splits = {file.parent.name: file for file in reversed(nested)}
    if not config.question and not _parquet_files(folder):
        splits = {
            file.stem: file for file in sorted(folder.glob("*")) if file.suffix.lower() in TABLE_SUFFIXES
        } | splits
    if found := find_split(splits, config.split):
        return splits[found]
    if config.split and (usual := sorted(filter(usual_split, splits))) and not (folder / config.split).is_dir():
        raise UserError(f"--split {config.split} selects nothing: {folder} has {some_of(usual)}.")
    if len(_parquet_files(folder)) == 1 and not (folder / "README.md").exists() and has_photos(folder):
        return next(iter(_question_parquets(folder, config)), None)  # `datasets` would see only the photos
    return None


def rows_of_split(table: DataTable, config: DataConfig) -> Iterator[TableRow]:
    """The rows that `--split` selects: by a `split` column, by the table itself, or by the folders of their images."""
    seen, has_found = set(), False
    for number, row in enumerate(table.rows, start=1):
        if config.split and not table.split:
            names = _splits_of(row)
            if not any(same_split(name, config.split) for name in names):
                seen.update(names)
                continue
        row.number, has_found = number, True
        yield row
    if config.split and not has_found:
        known = f"It has {some_of(sorted(seen))}." if seen else "It has no splits."
        raise UserError(f"--split {config.split} selects nothing in {config.data}. {known}")


def _splits_of(row: TableRow) -> list[str]:
    extra = row.cells.get("extra_info")  # verl's
    if name := as_text(row.cells.get("split") or (extra.get("split") if isinstance(extra, dict) else None)):
        return [name]
    paths = [
        value for value in image_values([row.cells.get(name) for name in USUAL["image"]]) if isinstance(value, str)
    ]
    return [part for path in paths[:1] for part in re.split(r"[/\\]", path[:1000])[:-1] if usual_split(part)]


def benchmark_table(benchmark: Benchmark, config: DataConfig) -> DataTable:
    source = config.source or (config.data if "/" in config.data else benchmark.hub_id)
    split = config.split or benchmark.split
    names = [config.data_config] if config.data_config or Path(source).is_file() else benchmark.configs
    tables = [read_source(source, replace(config, data_config=name, split=split)) for name in names]
    images = {}
    if benchmark.image_config:
        name = config.data_config.replace("instructions", "images") if config.data_config else benchmark.image_config
        images = {row.cells["id"]: row.cells["image"] for row in read_dataset(source, name, split).rows}
    converted = []
    for row in (row for table in tables for row in table.rows):
        try:
            cells = row.cells | {
                column_name(ours): row.cells[column_name(theirs)] for ours, theirs in config.columns.items()
            }
            if images:
                cells["image"] = images[cells["imageid"]]
            made = benchmark.convert(cells)
        except KeyError as error:
            raise UserError(f"{row.where}: {error} is missing. Map a column with --columns.EXPECTED YOURS.") from None
        strata = {name: cells.get(name) for name in benchmark.strata}
        converted += [TableRow(row.where, strata | part) for part in (made if isinstance(made, list) else [made])]
    return DataTable(converted, Path(config.source or ".").absolute().parent, split)
