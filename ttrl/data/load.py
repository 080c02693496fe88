"""Whatever `--data` names, as a checked set of questions."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ttrl.data import demo
from ttrl.data.benchmarks import BENCHMARKS, Benchmark, find_benchmark
from ttrl.data.folders import read_folder
from ttrl.data.memory import held_rows
from ttrl.data.rows import Item, RowReader
from ttrl.data.scoring import RULES
from ttrl.data.settings import IN_MEMORY, DataConfig
from ttrl.data.split import stratified_subset
from ttrl.data.tables import SUFFIXES, Row, column_name, read_dataset, read_file
from ttrl.data.types import QuestionSet
from ttrl.errors import UserError
from ttrl.seeds import derive_seed

_TABLES_IN_A_FOLDER = ("questions.jsonl", "questions.csv", "metadata.jsonl", "metadata.csv")

logger = logging.getLogger(__name__)


def load_questions(config: DataConfig, held: Any = None, tolerant: bool = False) -> QuestionSet:
    """`held` is data in memory. With `tolerant`, a bad image is noted in `unreadable` and not refused."""
    path = Path(config.data).expanduser().absolute()
    name = None if path.exists() else find_benchmark(config.data)
    benchmark = BENCHMARKS[name] if name else None
    if config.source and not benchmark:
        raise UserError("--source says where a benchmark lies, so --data must name one.")
    if held is not None:
        rows, folder = held_rows(held, config.split), Path.cwd()
    elif config.data == IN_MEMORY:
        raise UserError("This run's data was given in memory. Hand it over again from Python, or name it with --data.")
    elif benchmark:
        rows, folder = _benchmark_rows(benchmark, config), Path(config.source or ".").absolute().parent
        config = replace(config, columns={}, answer_format=benchmark.answer_format)
    elif config.data == "demo":
        rows, folder = demo.demo_rows(config.limit or demo.DEFAULT_SIZE), path
    else:
        rows, folder = _read(config.data, config)
    if not rows:
        raise UserError(f"{config.data} holds no questions.")
    if path.is_dir() and not _is_dataset(path) and not _table_in(path, config):
        config = replace(config, answer_format="text")  # the names of class folders

    items = _select(RowReader(rows, folder, config).items(), config, benchmark)
    unreadable = {item.question.id: problem for item in items if (problem := _image_problem(item))}
    for item in items:
        if item.gold and item.gold.rule not in RULES:
            raise UserError(f"{item.where}: the scoring rule {item.gold.rule!r} is none of {', '.join(RULES)}.")
        if item.question.id in unreadable and not tolerant:
            raise UserError(f"{item.where}: {unreadable[item.question.id]}.")
    if not benchmark and (wordless := [item for item in items if not item.question.text]):
        logger.warning(
            "%d rows have no question, so the model is asked to answer the one in the image (first: %s). "
            "If the text is in another column, name it with --columns.question.",
            len(wordless),
            wordless[0].where,
        )
    is_ttrl_file = {"prompt", "source", "id"} <= rows[0].cells.keys() <= {"prompt", "source", "id", "answer"}
    return QuestionSet(
        [item.question for item in items],
        {item.question.id: item.gold for item in items if item.gold},
        {item.question.id: item.strata for item in items if item.strata},
        name,
        benchmark.needs_reasoning if benchmark else is_ttrl_file,
        unreadable,
    )


def _is_dataset(folder: Path) -> bool:
    saved = any((folder / name).exists() for name in ("dataset_dict.json", "dataset_info.json"))
    return saved or any(folder.glob("*.parquet")) or any(folder.glob("*/*.parquet"))


def _table_in(folder: Path, config: DataConfig) -> Path | None:
    names = _TABLES_IN_A_FOLDER[2:] if config.question else _TABLES_IN_A_FOLDER
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _read(source: str, config: DataConfig) -> tuple[list[Row], Path]:
    """The rows, and the folder that their image paths start from."""
    path = Path(source).expanduser().absolute()
    if path.is_file():
        return read_file(path), path.parent
    if path.is_dir():
        if _is_dataset(path):
            return read_dataset(str(path), config.data_config, config.split), path
        table = _table_in(path, config)
        return read_file(table) if table else read_folder(path, config), path
    if path.suffix.lower() in SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) or path.parent.is_dir():
        raise UserError(f"{source} is not a file, a folder, a Hub id or a benchmark ({', '.join(BENCHMARKS)}).")
    return read_dataset(source, config.data_config, config.split), Path.cwd()


def _benchmark_rows(benchmark: Benchmark, config: DataConfig) -> list[Row]:
    source = config.source or (config.data if "/" in config.data else benchmark.hub_id)
    split = config.split or benchmark.split
    names = [config.data_config] if config.data_config or Path(source).is_file() else benchmark.configs
    rows = [row for name in names for row in _read(source, replace(config, data_config=name, split=split))[0]]
    images = {}
    if benchmark.image_config:
        name = config.data_config.replace("instructions", "images") if config.data_config else benchmark.image_config
        images = {row.cells["id"]: row.cells["image"] for row in read_dataset(source, name, split)}
    converted = []
    for row in rows:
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
        converted += [Row(row.where, strata | part) for part in (made if isinstance(made, list) else [made])]
    return converted


def _select(items: list[Item], config: DataConfig, benchmark: Benchmark | None) -> list[Item]:
    if config.subset:
        names, minimum = (benchmark.subset_strata, benchmark.subset_minimum) if benchmark else ((), 0)
        cells = {item.question.id: tuple(item.strata.get(name, "") for name in names) for item in items}
        chosen = stratified_subset(cells, config.subset, config.subset_seed, minimum)
        items = [item for item in items if item.question.id in chosen]
    if benchmark and config.limit:  # benchmarks come sorted by task, so their first rows are no sample of them
        items = sorted(items, key=lambda item: derive_seed(item.question.id))
    return items[: config.limit]


def _image_problem(item: Item) -> str | None:
    try:
        for image in item.question.images:
            if not image.sketch:
                image.check()
    except UserError as error:
        return str(error)
    return None
