"""Rows in the formats of trainers: chat messages, and placeholders for images."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ttrl.data.formats.cells import ASSISTANT, CHATS, USUAL, TableRow, as_list, as_text, column_name, is_blank, role_of
from ttrl.errors import UserError

PLACEHOLDER = "<image>"
CHAT_IMAGES = "chat's images"
_SPEAKERS = {"user": "user", "human": "user", "system": "system", "developer": "system"}
_SPEAKERS |= dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt"), "assistant")
_AT_THE_ENDS = re.compile(r"\A(?:\s*<image>)+|(?<!\s)(?<!<image>)(?:\s*<image>)+\s*\Z")
_APART = re.compile(r"(?:^|(?<=[.?!:]))[ ]?<image>\n?|[ ]?<image>$", re.MULTILINE)

logger = logging.getLogger(__name__)


@dataclass
class _Exchange:
    texts: list[str] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)
    reply: str | None = None


def as_turns(cell: Any) -> list[dict[str, Any]] | None:
    if isinstance(cell, str) and not re.match(r"\s*\[\s*\{", cell):
        return None
    turns = as_list(cell)
    return turns if turns and all(isinstance(turn, dict) and {"role", "from"} & turn.keys() for turn in turns) else None


def content_of(turn: Mapping[str, Any]) -> tuple[str, list[Any]]:
    """A turn's text, and the images that it carries itself."""
    content = turn.get("content") or turn.get("value")
    texts, images = [], []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            texts.append(as_text(part))
        elif part.get("type", "text") == "text":
            texts.append(as_text(part.get("text", part.get("value"))))
        elif "image" in part["type"]:
            images += [part[name] for name in ("image", "image_url", "url", "path", "value") if part.get(name)][:1]
            texts.append("" if images else PLACEHOLDER)
        else:
            raise UserError(f"it holds {part['type']}, and only text and images can be read")
    return "\n".join(filter(None, texts)), images


def flatten_chats(rows: Iterable[TableRow], mapping: Mapping[str, str]) -> Iterator[TableRow]:
    """A row for each turn of the user's, as plain text. The assistant's reply goes to a column of its own."""
    names = [column_name(mapping["question"])] if "question" in mapping else [*USUAL["question"], *CHATS]
    noted: set[str] = set()
    for number, row in enumerate(rows, start=1):
        row.number = row.number or number
        column = next((name for name in names if not is_blank(row.cells.get(name))), "")
        if not (turns := as_turns(row.cells.get(column))):
            yield row
            continue
        try:
            exchanges = _exchanges(turns)
        except UserError as error:
            raise UserError(f"{row.where}: {error}.") from None
        notes = {
            "System prompts are left out": any(_speaker(turn) == "system" for turn in turns),
            "Each turn of the user's is asked alone, without the turns before it": len(exchanges) > 1,
        }
        for note in [note for note, holds in notes.items() if holds and note not in noted]:
            noted.add(note)
            logger.warning("%s (first: %s).", note, row.where)
        yield from _rows(row, column, exchanges, mapping)


def _speaker(turn: Mapping[str, Any]) -> str:
    name = as_text(turn.get("role") or turn.get("from")).lower()
    if name not in _SPEAKERS:
        raise UserError(f"a turn is from {name!r}, who is not the user, the assistant or the system")
    return _SPEAKERS[name]


def _exchanges(turns: Iterable[Mapping[str, Any]]) -> list[_Exchange]:
    exchanges: list[_Exchange] = []
    for turn in turns:
        text, images = content_of(turn)
        if _speaker(turn) == "user":
            if not exchanges or exchanges[-1].reply is not None:
                exchanges.append(_Exchange())
            exchanges[-1].texts.append(text)
            exchanges[-1].images += images
        elif _speaker(turn) == "assistant" and exchanges:
            exchanges[-1].reply = text
    if not exchanges:
        raise UserError("its chat has no turn of the user's")
    return exchanges


def _rows(row: TableRow, column: str, exchanges: list[_Exchange], mapping: Mapping[str, str]) -> Iterator[TableRow]:
    roles = {name: role_of(name) for name in row.cells} | {column_name(name): role for role, name in mapping.items()}
    placeholders = [sum(text.count(PLACEHOLDER) for text in exchange.texts) for exchange in exchanges]
    carried: list[Any] = []
    for at, exchange in enumerate(exchanges, start=1):
        carried = [*carried, *exchange.images]
        cells = dict(row.cells)
        if at < len(exchanges):  # the row's own answer and options are the last turn's, and so are later images
            cells = {name: cell for name, cell in cells.items() if roles[name] not in ("answer", "choices")}
            for name, cell in cells.items():
                if roles[name] == "image" and len(as_list(cell) or ()) == sum(placeholders):
                    cells[name] = (as_list(cell) or [])[: sum(placeholders[:at])]
        cells[column] = "\n".join(exchange.texts)
        cells |= {name: cell for name, cell in ((ASSISTANT, exchange.reply), (CHAT_IMAGES, carried)) if cell}
        turn = at if len(exchanges) > 1 else 0
        yield TableRow(row.where + (f", turn {turn}" if turn else ""), cells, row.number, turn)


def has_placeholder_at_an_end(text: str) -> bool:
    return text.startswith(PLACEHOLDER) or text.endswith(PLACEHOLDER)


def without_placeholders(text: str, images: int) -> str:
    """The model sees its images first. A placeholder that the text leans on becomes `[image 1]`."""
    inner = _AT_THE_ENDS.sub("", text).strip()
    if PLACEHOLDER not in inner:
        return inner
    if images < 2:
        return _APART.sub("", inner).replace(PLACEHOLDER, "[image 1]").strip()
    first, *rest = text.split(PLACEHOLDER)
    skipped = max(0, images - len(rest))  # those of earlier turns
    return first + "".join(f"[image {number}]{part}" for number, part in enumerate(rest, start=skipped + 1))
