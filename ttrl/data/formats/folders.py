"""A bare folder of images."""

import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ttrl.answers.equality import loosely
from ttrl.data.formats.cells import (
    DataTable,
    TableRow,
    are_splits,
    find_split,
    mostly,
    names_split,
    same_split,
    some_of,
)
from ttrl.data.formats.classes import names_of
from ttrl.data.images import IMAGE_SUFFIXES, Picture
from ttrl.data.types import DataConfig
from ttrl.errors import UserError
from ttrl.seeds import derive_seed

Trails = dict[Path, tuple[str, ...]]  # for each photo, the folders that it lies in

_NOTES = (".txt", ".md", ".json", ".jsonl", ".csv", ".tsv", ".xml", ".yaml", ".yml", ".xmp", ".aae", ".ini", ".db")
_HIDDEN = re.compile(  # what systems and file servers keep among the photos
    r"\..*|__MACOSX|@eaDir|@__thumb|[@#$]recycle(?:\.bin)?|(?:#|@Recently-)snapshot"
    r"|System Volume Information|lost\+found",
    re.IGNORECASE,
)
_DATE = re.compile(r"(?:19|20)\d\d(?:[-_. ]?\d\d){0,2}")

logger = logging.getLogger(__name__)


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """From `folder`. Links are followed, except back to a folder that they lie in."""
    if (real := folder.resolve()) not in above:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if not _HIDDEN.fullmatch(entry.name):
                inner = _files(Path(entry), (*above, real)) if entry.is_dir() else [Path()]
                yield from (entry.name / path for path in inner)


def has_photos(folder: Path) -> bool:
    return any(path.suffix.lower() in IMAGE_SUFFIXES for path in _files(folder))


def _printable(name: str) -> str:
    """A name that is not UTF-8, with its odd bytes spelled out."""
    return os.fsencode(name).decode(errors="backslashreplace")


def read_folder(folder: Path, config: DataConfig) -> DataTable:
    files = list(_files(folder))
    if skipped := [_printable(str(path)) for path in files if path.suffix.lower() not in (*IMAGE_SUFFIXES, *_NOTES)]:
        logger.warning(
            "Left out, as no image that can be read: %d in %s: %s.", len(skipped), folder, some_of(skipped, 20)
        )
    trails = {path: tuple(map(_printable, path.parts[:-1])) for path in files if path.suffix.lower() in IMAGE_SUFFIXES}
    if not trails:
        raise UserError(f"{folder} holds no images and no data set.")
    if not config.question:
        raise UserError(f'{folder} is a folder of images: say what to ask, as in --question "What animal is this?".')
    trails = _within_split(folder, trails, config)
    answers = _answers(folder, trails, config)
    names = Counter(path.name for path in trails)
    rows = [
        TableRow(
            _printable(str(folder / path)),
            {
                # Without the class folder where possible: an id seeds the sampling, and must not carry the answer.
                "id": _printable(path.name if names[path.name] == 1 else path.as_posix()),
                "image": Picture(str(folder / path)),
                "answer": answers.get(path),
            },
        )
        for path in trails
    ]
    rows.sort(key=lambda row: derive_seed(row.cells["id"]))  # so that --limit takes every class
    return DataTable(rows, folder, config.split, f"folders such as {next(iter(answers.values()))!r}" if answers else "")


def _levels(trails: Trails) -> list[set[str]]:
    distinct = set(trails.values())
    return [{trail[at] for trail in distinct if len(trail) > at} for at in range(max(map(len, distinct)))]


def _within_split(folder: Path, trails: Trails, config: DataConfig) -> Trails:
    """The photos of the split that is wanted, or else of all. A split's folder is no class."""
    options = _by_spelling(config.choices or {})
    for at, names in enumerate(_levels(trails)):
        if config.split:
            found = find_split(names, config.split)
            kept = {found} if found else {name for name in names if names_split(name, config.split)}
            if kept:
                trails = {path: trail for path, trail in trails.items() if kept & set(trail[at : at + 1])}
                return {path: trail[:at] + trail[at + 1 :] for path, trail in trails.items()}
        elif are_splits([name for name in names if _spelling(name) not in options], len(names)):
            if len(names) > 1:
                logger.warning("%s: reading all of %s. --split takes one.", folder, some_of(sorted(names)))
            return {path: trail[:at] + trail[at + 1 :] for path, trail in trails.items()}
    if config.split and not same_split(folder.name, config.split):
        raise UserError(f"--split {config.split} selects nothing: {folder} has no sub-folder of that name.")
    return trails


def _answers(folder: Path, trails: Trails, config: DataConfig) -> dict[Path, str]:
    if config.columns.keys() - {"answer"} or not re.fullmatch(
        r"none|folder_[1-9]", config.columns.get("answer", "none")
    ):
        raise UserError(
            f"{folder} is a folder of images. Of --columns it takes only --columns.answer folder_N or none."
        )
    given, levels = config.columns.get("answer"), _levels(trails)
    if given == "none":
        return {}
    if given:
        at = int(given[-1]) - 1
        if at >= len(levels):
            raise UserError(f"--columns.answer {given}: no photo in {folder} lies that deep.")
    elif config.choices:
        return _option_answers(folder, trails, config.choices, config.otherwise)
    elif (level := _class_level(folder, levels)) is None:
        return {}
    else:
        at = level
    names = dict(zip(sorted(levels[at]), map(_class_name, names_of(sorted(levels[at]))), strict=True))
    return {path: names[trail[at]] for path, trail in trails.items() if len(trail) > at}


def _class_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())


def _spelling(name: str) -> str:
    """Without the spaces, and the signs that a folder's name cannot hold."""
    return re.sub(r'[\s/\\:*?"<>|]', "", loosely(name))


def _by_spelling(classes: Any) -> dict[str, str]:
    labels = {spelling: label for label in classes for spelling in (_spelling(label), label)}
    return {_spelling(name): label for label, name in classes.items()} | labels


def _class_level(folder: Path, levels: Sequence[set[str]]) -> int | None:
    """Classes are the first folders that tell the photos apart by a word. Dates and batches have digits."""
    varied = [at for at, names in enumerate(levels) if len(names) > 1]
    worded = [at for at in varied if not mostly(re.search(r"\d", name) for name in levels[at])]
    if len(worded) > 1:
        logger.warning(
            "%s: taking %s as the classes. For %s, give --columns.answer folder_%d.",
            *(folder, some_of(sorted(levels[worded[0]]), 3), some_of(sorted(levels[worded[1]]), 3), worded[1] + 1),
        )
    numbered = [at for at in reversed(varied) if not (at and mostly(map(_DATE.fullmatch, levels[at])))]
    return next(iter(worded or numbered), None)


def _option_answers(folder: Path, trails: Trails, classes: Any, otherwise: str | None) -> dict[Path, str]:
    """A folder may go by a class's label or by its name, and may have an index before that."""
    options = _by_spelling(classes)

    def label_of(name: str) -> str | None:
        spellings = name, _spelling(name), _spelling(re.sub(r"^n?\d+[-_. ]+", "", name))
        return next(filter(None, map(options.get, spellings)), None)

    named = {trail: list(filter(None, map(label_of, trail))) for trail in sorted(set(trails.values()) - {()})}
    strays = ["/".join(trail) for trail, found in named.items() if not found]
    if otherwise and len(strays) < len(named):
        return {path: (named[trail] or [otherwise])[-1] for path, trail in trails.items() if trail}
    if strays and len(strays) < len(named):
        raise UserError(
            f"{folder}: the class folder {strays[0]!r} is none of the options [{some_of(list(classes), 26)}]. "
            "Add it to --choices, give --otherwise, or run without a key: --columns.answer none."
        )
    if strays:
        logger.info("No sub-folder of %s is named after an option, so there is no answer key.", folder)
    return {path: named[trail][-1] for path, trail in trails.items() if named.get(trail)}
