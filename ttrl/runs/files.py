"""The files of a run folder, and how they are read and written."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, count
from pathlib import Path
from typing import Any

from ttrl.errors import UserError

STATE, CONFIG, SUMMARY, REPORT, SHEET = "state.json", "config.yaml", "summary.json", "report.html", "predictions.csv"
QUESTIONS, THUMBNAILS, ANSWERS = "questions.jsonl", "thumbnails.jsonl", "answers.jsonl"
ADAPTER, STOPPED, WRITTEN = "adapter", "stopped.txt", ".written"
logger = logging.getLogger(__name__)


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_unless_edited(folder: Path, name: str, content: str | bytes) -> Path:
    """For a file that people edit. If it is not as ttrl last wrote it, the new one goes beside it, with a number."""
    content = content.encode(errors="replace") if isinstance(content, str) else content
    written = {row.get("digest") for row in read_lines(folder / WRITTEN)}
    wanted, digest = folder / name, hashlib.sha256(content).hexdigest()
    paths = chain([wanted], (wanted.with_stem(f"{wanted.stem}-{number}") for number in count(2)))
    path = next(p for p in paths if not p.exists() or hashlib.sha256(p.read_bytes()).hexdigest() in {digest, *written})
    write_atomically(folder / WRITTEN, json_lines({"digest": one} for one in sorted({digest, *map(str, written)})))
    write_atomically(path, content)
    if path != wanted:
        logger.warning("%s may have been edited, so it is kept. The new one is %s.", wanted, path.name)
    return path


def json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    if path.exists():
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                try:
                    yield json.loads(line)
                except ValueError:
                    raise UserError(f"{path} is damaged at line {number}.") from None


def refuse_links(folder: Path) -> None:
    """Through a link, a folder from someone else could have ttrl overwrite a file elsewhere, or copy one in."""
    for path in folder.rglob("*"):
        # W&B links its logs, and never writes through an old link.
        is_wandb_log = path.relative_to(folder).parts[0] == "wandb" and path.suffix == ".log"
        if path.is_symlink() and not is_wandb_log and not path.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{path} is a link to something outside the run folder. Replace it with a copy.")
