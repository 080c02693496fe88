"""From rows of any origin to questions and an answer key."""

import base64
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from ttrl.answers import LETTERS, Kind
from ttrl.data.images import Picture
from ttrl.data.options import as_list, as_text, parse_choices, resolve_answers, split_options
from ttrl.data.settings import DataConfig
from ttrl.data.tables import Row, column_name
from ttrl.data.types import LABELS, MAX_OPTIONS, Gold, Question
from ttrl.errors import UserError

MAX_QUESTION_CHARACTERS = 100_000
MAX_IMAGES = 32
_MAX_STRATUM_CHARACTERS = 80
_NAMES = {
    "id": ("id", "index", "idx", "question_id", "sample_id", "unique_id"),
    "question": ("question", "prompt", "problem"),
    "image": ("image", "images", "image_path", "image_file", "file_name", "filename"),
    "choices": ("choices", "options"),
    "answer": ("answer", "answer_key"),
}
_BASE64 = re.compile(r"(?:data:image/\w+;base64,)?(?=/9j/|iVBOR|R0lG|UklG|Qk|SUkq)(?=[A-Za-z0-9+/]{65})")
_ASKS_FOR_A_NUMBER = re.compile(r"\bhow (?:many|much)\b|\bnumber of\b|^[^\d]{0,30}\d+ ?[-+*/×÷x] ?\d[^a-z]*$", re.I)


@dataclass(slots=True)
class Item:
    where: str
    question: Question
    gold: Gold | None
    strata: dict[str, str]


class RowReader:
    def __init__(self, rows: Sequence[Row], folder: Path, config: DataConfig) -> None:
        self._rows, self._folder, self._config = rows, folder, config
        present = list(dict.fromkeys(name for row in rows for name in row.cells))
        self._columns = _choose_columns(present, config.columns, rows[0].where)
        numbered = [name for name in present if re.fullmatch(r"image_?\d+", name)]
        self._columns["image"] += sorted(numbered, key=lambda name: (len(name), name))
        self._option_columns = next(
            (
                [prefix + letter for letter in LETTERS.lower() if prefix + letter in present]
                for prefix in ("", "option_", "choice_")
                if {prefix + "a", prefix + "b"} <= set(present) and not self._columns["choices"]
            ),
            [],
        )
        if not (self._columns["question"] or self._columns["image"] or config.question):
            raise UserError(
                f"{rows[0].where}: no question or image column among {present}. The header must be the first row; "
                "name your own columns with, for instance, --columns.question text."
            )
        if config.question and self._columns["question"]:
            raise UserError(f"{rows[0].where}: the data has questions of its own, so --question has no place.")
        self._used = {*self._option_columns, "hint", "kind", "scoring"}
        self._used |= {name for names in self._columns.values() for name in names}
        self._is_ttrv = {"prompt", "image_path"} <= set(present)
        self._images_by_index = {as_text(row.cells["index"]): row for row in rows if "index" in row.cells}
        self._pictures: dict[str, Picture] = {}

    def items(self) -> list[Item]:
        items = []
        seen: dict[str, str] = {}
        for number, row in enumerate(self._rows):
            try:
                question = self._question(row, number)
            except UserError as error:
                raise UserError(f"{row.where}: {error}.") from None
            if question.id in seen:
                raise UserError(f"{row.where}: the id {question.id!r} is a duplicate of {seen[question.id]}.")
            seen[question.id] = row.where
            items.append(Item(row.where, question, None, self._strata(row)))
        self._add_gold(items)
        return items

    def _cell(self, row: Row, role: str) -> Any:
        values = (row.cells.get(name) for name in self._columns[role])
        return next((value for value in values if value is not None and value not in ("", [])), None)

    def _question(self, row: Row, number: int) -> Question:
        written = self._cell(row, "question")
        if isinstance(written, list | dict):
            raise UserError("the question must be text")
        text = as_text(written) or self._config.question or ""
        if self._is_ttrv:
            text = text.removeprefix("<image>").strip()
        if hint := as_text(row.cells.get("hint")):
            text = f"{hint}\n{text}"
        choices = self._choices(row)
        if len(text) + sum(map(len, choices)) > MAX_QUESTION_CHARACTERS:
            raise UserError(f"the question is over the limit of {MAX_QUESTION_CHARACTERS:,} characters")
        stem, listed = split_options(text)
        if listed and (not choices or listed == choices):
            text, choices = stem, listed
        if len(choices) == 1 or len(choices) > MAX_OPTIONS:
            raise UserError(f"a question takes 2 to {MAX_OPTIONS:,} options, and this has {len(choices)}")
        if not all(choices):
            raise UserError(f"option {LABELS[choices.index('')]} is empty")
        images = self._images(row)
        if not text and not images:
            raise UserError("it has neither a question nor an image")
        if re.search("[\ud800-\udfff]", text + "".join(choices)):
            raise UserError("its text holds half of a Unicode character")
        name = as_text(self._cell(row, "id")) or f"row-{number + 1}"
        return Question(name, text, images, choices, "choice" if choices else self._open_kind(row, text))

    def _choices(self, row: Row) -> tuple[str, ...]:
        lettered = [as_text(row.cells.get(name)) for name in self._option_columns]
        while lettered and not lettered[-1]:
            lettered.pop()
        return tuple(lettered) or parse_choices(self._cell(row, "choices")) or tuple(self._config.choices or ())

    def _open_kind(self, row: Row, text: str) -> Kind:
        # Never from the gold answer: the kind shapes the prompt and the vote.
        stated = self._config.kind or as_text(row.cells.get("kind")).lower()
        if stated == "choice":
            raise UserError("it has no options. If they are in the image, give their letters: --choices A,B,C,D")
        return "number" if stated == "number" or (stated != "text" and _ASKS_FOR_A_NUMBER.search(text)) else "text"

    def _images(self, row: Row) -> tuple[Picture, ...]:
        cell = self._cell(row, "image")
        if isinstance(cell, str) and cell in self._images_by_index:  # VLMEvalKit: reuse that row's image
            row = self._images_by_index[cell]
            cell = self._cell(row, "image")
        numbered = [row.cells.get(name) for name in self._columns["image"] if name[-1].isdigit()]
        cells = numbered if any(numbered) else [cell]
        values = [value for cell in cells for value in (as_list(cell) if as_list(cell) is not None else [cell])]  # type: ignore[union-attr]
        if len(values) > MAX_IMAGES:
            raise UserError(f"it has {len(values)} images, over the limit of {MAX_IMAGES}")
        return tuple(self._picture(value, row) for value in values if isinstance(value, Picture) or as_text(value))

    def _picture(self, value: Any, row: Row) -> Picture:
        if isinstance(value, Picture):
            return value
        text = as_text(value.get("path") or value.get("image") if isinstance(value, dict) else value)
        if text not in self._pictures:
            if start := _BASE64.match(text):
                self._pictures[text] = Picture(f"{row.where} (base64)", partial(_decode, text, start.end()))
            elif re.match("https?://", text):
                raise UserError(f"the image {text} is a URL. Download it, and give its path")
            else:
                self._pictures[text] = Picture(str(self._locate(text)))
        return self._pictures[text]

    def _locate(self, text: str) -> Path:
        text = text.replace("\\", "/")
        if not self._config.image_root:
            return self._folder / Path(text).expanduser()
        # The longest tail of the written path that exists under the root, so another machine's paths still work.
        root, parts = Path(self._config.image_root).expanduser(), PurePosixPath(text.lstrip("/")).parts
        tails = [root.joinpath(*parts[at:]) for at in range(len(parts))]
        return next((path for path in tails if path.is_file()), root / text.lstrip("/"))

    def _strata(self, row: Row) -> dict[str, str]:
        plain = {name: value for name, value in row.cells.items() if isinstance(value, str | int | float)}
        texts = {name: as_text(value) for name, value in plain.items() if name not in self._used}
        return {name: text for name, text in texts.items() if 0 < len(text) <= _MAX_STRATUM_CHARACTERS}

    def _add_gold(self, items: Sequence[Item]) -> None:
        lettered = []
        for item, row in zip(items, self._rows, strict=True):
            answer = self._cell(row, "answer")
            accepted = tuple(filter(None, map(as_text, answer if isinstance(answer, list) else [answer])))
            if accepted and item.question.choices:
                if len(accepted) > 1:
                    raise UserError(f"{row.where}: a choice question takes one answer, and this has {len(accepted)}.")
                lettered.append((item, accepted[0]))
            elif accepted:
                item.gold = Gold(accepted, row.cells.get("scoring") or "equal")
        asked = [(item.where, answer, item.question.choices) for item, answer in lettered]
        for (item, _), letter in zip(lettered, resolve_answers(asked, self._config.answer_format), strict=True):
            item.gold = Gold((letter,))


def _decode(text: str, start: int) -> bytes:
    return base64.b64decode(text[start:])


def _choose_columns(present: Sequence[str], mapping: Mapping[str, str], where: str) -> dict[str, list[str]]:
    columns = {role: [name for name in names if name in present] for role, names in _NAMES.items()}
    for role, name in mapping.items():
        role = "image" if role == "images" else role
        if role not in _NAMES:
            raise UserError(f"--columns.{role} is unknown. The roles are {', '.join(_NAMES)}.")
        if column_name(name) not in present:
            raise UserError(f"{where}: --columns.{role} names {name!r}, and the columns are {list(present)}.")
        columns = {other: [n for n in names if n != column_name(name)] for other, names in columns.items()}
        columns[role] = [column_name(name)]
    return columns
