"""The files of a run folder, and how they are read and written."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ttrl.errors import UserError

STATE, CONFIG, SUMMARY, REPORT, SHEET = "state.json", "config.yaml", "summary.json", "report.html", "predictions.csv"
QUESTIONS, THUMBNAILS, ANSWERS = "questions.jsonl", "thumbnails.jsonl", "answers.jsonl"
ADAPTER, STOPPED = "adapter", "stopped.txt"


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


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
