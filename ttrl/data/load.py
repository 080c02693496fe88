"""Whatever `--data` names, as a checked set of questions."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from ttrl.answers.equality import loosely
from ttrl.data.benchmarks import BENCHMARKS, Benchmark, find_benchmark
from ttrl.data.demo import DEMO_SIZE, demo_rows
from ttrl.data.formats.arrow import held_table
from ttrl.data.formats.cells import DataTable, TableRow, Unsettled, some_of
from ttrl.data.formats.chats import flatten_chats
from ttrl.data.formats.classes import read_classes
from ttrl.data.formats.rows import Item, RowReader
from ttrl.data.formats.sources import benchmark_table, read_source, rows_of_split
from ttrl.data.images import Picture, UnreadableImage
from ttrl.data.scoring import RULES
from ttrl.data.split import stratified_subset
from ttrl.data.types import IN_MEMORY, DataConfig, QuestionSet
from ttrl.errors import UserError
from ttrl.seeds import derive_seed

_SETTLING_ROWS = 1000  # under --limit, at least these settle the file's format
_MAX_NAMED_IMAGES = 100
logger = logging.getLogger(__name__)


def load_questions(config: DataConfig, held: Any = None, tolerant: bool = False) -> QuestionSet:
    """`held` is data in memory. With `tolerant`, a bad image is noted in `unreadable` and not refused."""
    name = None if Path(config.data).expanduser().exists() else find_benchmark(config.data)
    benchmark = BENCHMARKS[name] if name else None
    if config.choices:
        config = replace(config, choices=read_classes(config.choices))
    table = _table(config, benchmark, held)
    if table.names and not config.choices:
        config = replace(config, choices=read_classes(table.names))
    is_ours = bool(benchmark) or table.classes is not None or (config.data == "demo" and held is None)
    rows, reader = _read(table, config, benchmark, is_ours)
    items = _select(reader.items, config, benchmark)
    for item in items:
        if item.gold and item.gold.rule not in RULES:
            raise UserError(f"{item.where}: the scoring rule {item.gold.rule!r} is none of {', '.join(RULES)}.")
    unreadable = _check_images(items, tolerant)
    if not benchmark and (wordless := [item for item in items if not item.question.text]):
        logger.warning(
            "%d rows have no question, so the model is asked to answer the one in the image (first: %s). "
            "If the text is in another column, name it with --columns.question.",
            len(wordless),
            wordless[0].where,
        )
    origins = reader.origins | ({"question": ["--question"]} if config.question else {})
    if table.classes is not None:
        origins |= {"image": [], "answer": [table.classes]}
    elif is_ours:
        origins = {"question": [name or "the demo"]}
    is_ttrl_file = {"prompt", "source", "id"} <= rows[0].cells.keys() <= {"prompt", "source", "id", "answer"}
    return QuestionSet(
        [item.question for item in items],
        {item.question.id: item.gold for item in items if item.gold},
        {item.question.id: item.strata for item in items if item.strata},
        name,
        benchmark.needs_reasoning if benchmark else is_ttrl_file,
        unreadable,
        _describe(items, origins, "" if is_ours else reader.answer_format, table.split or config.split),
    )


def _table(config: DataConfig, benchmark: Benchmark | None, held: Any) -> DataTable:
    if config.source and not benchmark:
        raise UserError("--source says where a benchmark lies, so --data must name one.")
    if config.data_config and (held is not None or config.data == "demo"):
        raise UserError("--data_config has no effect: the data is no data set with configs.")
    if held is not None:
        return held_table(held, config.split)
    if config.data == IN_MEMORY:
        raise UserError("This run's data was given in memory. Hand it over again from Python, or name it with --data.")
    if benchmark:
        return benchmark_table(benchmark, config)
    if config.data == "demo":
        return DataTable(demo_rows(config.limit or DEMO_SIZE))
    return read_source(config.data, config)


def _read(
    table: DataTable, config: DataConfig, benchmark: Benchmark | None, is_ours: bool
) -> tuple[list[TableRow], RowReader]:
    """Under --limit, a long file is read to its end only if its first rows leave something open."""
    settings = config
    if benchmark or table.classes is not None:
        settings = replace(config, columns={}, answer_format=benchmark.answer_format if benchmark else "text")
        if config.answer_format not in ("auto", settings.answer_format):
            raise UserError(f"--answer_format has no effect: the answers of {config.data} are read in one way.")
    stream = flatten_chats(rows_of_split(table, config), settings.columns)
    is_partial = config.limit and not config.subset and not benchmark
    rows = list(islice(stream, max(config.limit or 0, _SETTLING_ROWS) if is_partial else None))
    if not rows:
        raise UserError(f"{config.data} holds no questions.")
    while True:
        try:
            reader = RowReader(rows, table, settings, is_ours)
            _refuse_idle_flags(reader, config)
            return rows, reader
        except Unsettled:
            if not (rest := list(stream)):
                raise
            rows += rest


def _refuse_idle_flags(reader: RowReader, config: DataConfig) -> None:
    """A flag that changed nothing shows that the data is not what its user takes it for."""
    items = reader.items
    if config.image_root and not reader.finder.has_located:
        raise Unsettled(f"--image_root has no effect: {config.data} gives no image paths. See --columns.image.")
    if config.kind in ("number", "text") and all(item.question.choices for item in items):
        raise Unsettled(f"--kind {config.kind} has no effect: every question of {config.data} has options.")
    if config.answer_format not in ("auto", "text") and not any(item.gold and item.question.choices for item in items):
        raise Unsettled(
            f"--answer_format has no effect: no question of {config.data} has both options and an answer. "
            "Name their columns with --columns.choices and --columns.answer."
        )
    if config.otherwise:
        lists = {frozenset((*item.question.choices, *item.question.labels)) for item in items}
        is_shared = len(lists) == len({item.question.text for item in items}) == 1
        if not is_shared or not all(item.question.choices and item.question.images for item in items):
            raise UserError("--otherwise is for photos that share one question and one list of classes.")
        if loosely(config.otherwise) in map(loosely, lists.pop()):
            raise UserError(f"--otherwise {config.otherwise} is one of the classes. Take it out of the list.")
    if config.subset_seed != DataConfig.subset_seed and not config.subset:
        raise UserError("--subset_seed has no effect without --subset.")


def _select(items: list[Item], config: DataConfig, benchmark: Benchmark | None) -> list[Item]:
    if config.subset:
        names, minimum = (benchmark.subset_strata, benchmark.subset_minimum) if benchmark else ((), 0)
        cells = {item.question.id: tuple(item.strata.get(name, "") for name in names) for item in items}
        chosen = stratified_subset(cells, config.subset, config.subset_seed, minimum)
        items = [item for item in items if item.question.id in chosen]
    if benchmark and config.limit:  # benchmarks come sorted by task, so their first rows are no sample of them
        items = sorted(items, key=lambda item: derive_seed(item.question.id))
    return items[: config.limit]


def read_digests(data: QuestionSet) -> None:
    """Reads every image whole, so that a run knows them by their content."""

    def read(image: Picture) -> str:
        with contextlib.suppress(UnreadableImage):  # it costs its question when it is needed
            return image.digest
        return ""

    with ThreadPoolExecutor() as threads:
        list(threads.map(read, {image for question in data.questions for image in question.images if image.sketch}))


def _check_images(items: Sequence[Item], tolerant: bool) -> dict[str, str]:
    """Why each question with a bad image cannot be asked. Unless `tolerant`, all are refused at once."""
    problems: dict[Picture, str] = {}
    unreadable, lines = {}, []
    for item in items:
        for image in item.question.images:
            if not image.sketch and image not in problems:
                try:
                    image.check()
                except UserError as error:
                    problems[image] = str(error).encode(errors="backslashreplace").decode()
                    lines.append(f"{item.where}: {problems[image]}.")
            if image in problems:
                unreadable[item.question.id] = problems[image]
    if lines and not tolerant:
        # Where none can be read, the cause is one, such as a wrong folder.
        shown = lines[: 10 if len(unreadable) == len(items) else _MAX_NAMED_IMAGES]
        total = [f"In all, {len(lines):,} images cannot be used."] if lines[1:] else []
        raise UserError("\n".join(shown + total))
    return unreadable


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}" if number else f"no {noun}s"


def _describe(
    items: Sequence[Item], origins: Mapping[str, Sequence[str]], answer_format: str, split: str | None
) -> str:
    """Such as `60 questions (from question), 60 images (from photo), 4 options each (from a, b, c, d), no answers`."""

    def part(text: str, role: str, remark: str = "") -> str:
        origin = f"from {some_of(origins[role])}" if origins.get(role) and not text.startswith("no ") else ""
        remarks = ", ".join(filter(None, (origin, remark)))
        return f"{text} ({remarks})" if remarks else text

    sizes = [len(item.question.choices) for item in items if item.question.choices]
    options = "no options"
    if sizes:
        size = f"{min(sizes):,}" + (f" to {max(sizes):,}" if min(sizes) < max(sizes) else "")
        options = f"{size} options " + ("each" if len(sizes) == len(items) else f"for {len(sizes):,} of them")
    images = {image.name for item in items for image in item.question.images}
    answers = sum(item.gold is not None for item in items)
    parts = [
        part(_counted(len(items), "question") + (f" of the {split} split" if split else ""), "question"),
        part(_counted(len(images), "image"), "image"),
        part(options, "choices"),
        part(_counted(answers, "answer"), "answer", f"as {answer_format}" if answers and answer_format else ""),
    ]
    return ", ".join(parts)
