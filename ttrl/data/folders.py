"""A bare folder of images."""

import logging
from collections import Counter
from pathlib import Path

from ttrl.data.images import Picture
from ttrl.data.settings import DataConfig
from ttrl.data.tables import Row
from ttrl.errors import UserError
from ttrl.seeds import derive_seed

# HEIC is listed so that such a photo is refused by name rather than passed over.
_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic", ".heif"}

logger = logging.getLogger(__name__)


def _class_name(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def read_folder(folder: Path, config: DataConfig) -> list[Row]:
    files = [path.relative_to(folder) for path in sorted(folder.glob("*")) for path in [path, *path.rglob("*")]]
    files = [
        path
        for path in files
        if path.suffix.lower() in _SUFFIXES and not any(part.startswith((".", "__MACOSX")) for part in path.parts)
    ]
    if not files:
        raise UserError(f"{folder} holds no images and no data set.")
    if not config.question:
        raise UserError(f'{folder} is a folder of images: say what to ask, as in --question "What animal is this?".')
    answers = _class_answers(folder, files, config)
    names = Counter(path.name for path in files)
    rows = [
        Row(
            str(folder / path),
            {
                # Without the class folder where possible: an id seeds the sampling, and must not carry the answer.
                "id": path.name if names[path.name] == 1 else path.as_posix(),
                "image": Picture(str(folder / path)),
                "answer": answers.get(path.parent.name),
            },
        )
        for path in files
    ]
    return sorted(rows, key=lambda row: derive_seed(row.cells["id"]))  # so that --limit takes every class


def _class_answers(folder: Path, files: list[Path], config: DataConfig) -> dict[str, str]:
    classes = sorted({path.parent.name for path in files} - {""})
    if not config.choices:
        return {name: _class_name(name) for name in classes} if len(classes) > 1 else {}
    options = {_class_name(choice): choice for choice in config.choices}
    answers = {name: options[_class_name(name)] for name in classes if _class_name(name) in options}
    strays = [name for name in classes if name not in answers]
    if answers and strays:
        raise UserError(f"{folder}: the class folder {strays[0]!r} is none of the options {config.choices}.")
    if strays:
        logger.info("No sub-folder of %s is named after an option, so there is no answer key.", folder)
    return answers
