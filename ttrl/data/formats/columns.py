"""Which column holds what. It is settled for the whole file, by the columns' names and by what they are full of."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import count, islice, takewhile
from typing import Any

from ttrl.answers import LETTERS
from ttrl.answers.equality import loosely
from ttrl.data.formats.cells import (
    ASSISTANT,
    CHATS,
    OTHER,
    USUAL,
    TableRow,
    among,
    as_list,
    as_text,
    bare,
    column_name,
    is_blank,
    mostly,
    role_of,
)
from ttrl.data.formats.chats import CHAT_IMAGES
from ttrl.data.formats.options import labelled
from ttrl.data.formats.pictures import PictureFinder, image_values, looks_like_an_image
from ttrl.data.types import DataConfig
from ttrl.errors import UserError

_SAMPLE_CELLS = 20
_NO_COLUMN = "none"
_OPTION_COLUMN = re.compile(r"(|answer|ans)([a-z])|(options?|opt|op|choices?|alternative|ending)([a-z]|\d{1,3})")
_NUMBERED_IMAGE = re.compile(r"image_?\d+")
_DERIVED_IMAGE = re.compile("mask|thumb|source|orig|depth|segment")
_NO_OPTIONS = re.compile("answer|alias|accept|synonym|tag|object|keyword|label|categor")
logger = logging.getLogger(__name__)


class Columns:
    """For each role, the columns of which a row takes the first that it fills. Options and images may take several."""

    def __init__(self, rows: Sequence[TableRow], config: DataConfig, finder: PictureFinder, guess: bool) -> None:
        """Without `guess`, the rows are ours, and only the usual names count."""
        self._rows, self._finder = rows, finder
        self.present = list(dict.fromkeys(name for row in rows for name in row.cells))
        self.mapped = self._read_mapping(config)
        taken = {name for names in self.mapped.values() for name in names}
        usual = {role: [name for name in USUAL[role] if name in self.present and name not in taken] for role in USUAL}
        self.roles = usual | self.mapped
        self.each_option = self.roles["choices"] if len(self.mapped.get("choices", ())) > 1 else []
        self.each_image = self.roles["image"] if len(self.mapped.get("image", ())) > 1 else []
        if guess:
            if not config.question or self._unused(CHATS):
                self._find_question()
            self._find_answer()
            self._find_options(has_flag=bool(config.choices))
            self._find_images()
        if not (self.roles["question"] or self.names("image") or config.question):
            raise UserError(
                f"{rows[0].where}: no question or image column among {self.present}. The file needs a header; "
                "name your own columns with, for instance, --columns.question text."
            )

    def cell(self, row: TableRow, role: str) -> Any:
        return next((row.cells[name] for name in self.roles[role] if not is_blank(row.cells.get(name))), None)

    def names(self, role: str) -> list[str]:
        more = {"choices": self.each_option, "image": self.each_image}.get(role, [])
        return list(dict.fromkeys([*self.roles[role], *more]))

    def used(self) -> set[str]:
        return {"hint", "kind", "scoring", *(name for role in self.roles for name in self.names(role))}

    def _read_mapping(self, config: DataConfig) -> dict[str, list[str]]:
        mapped = {}
        for given, written in config.columns.items():
            role = "image" if given == "images" else given
            if role not in USUAL:
                raise UserError(f"--columns.{role} is unknown. The roles are {', '.join(USUAL)}.")
            several = role in ("image", "choices") and column_name(written) not in self.present
            names = [column_name(name) for name in (written.split(",") if several else [written])]
            if names == [_NO_COLUMN] and _NO_COLUMN not in self.present:
                names = []
            if not set(names) <= set(self.present):
                where = self._rows[0].where
                raise UserError(f"{where}: --columns.{role} names {written!r}, and the columns are {self.present}.")
            mapped[role] = names
        return mapped

    def _unused(self, names: Sequence[str] | None = None) -> list[str]:
        used = self.used()
        free = [name for name in self.present if name not in used]
        return [name for name in (free if names is None else among(free, names)) if self._sample(name)]

    def _sample(self, name: str) -> list[TableRow]:
        return list(islice((row for row in self._rows if not is_blank(row.cells.get(name))), _SAMPLE_CELLS))

    def _find_question(self) -> None:
        if "question" in self.mapped:
            return
        self.roles["question"] += self._unused(CHATS) if not self.roles["question"] else []
        if not self.roles["question"]:
            asking = [
                name
                for name in self._unused()
                if mostly(as_text(row.cells[name]).endswith(("?", "？")) for row in self._sample(name))
            ]
            self.roles["question"] = (self._unused(OTHER["question"]) or asking)[:1]

    def _find_answer(self) -> None:
        if "answer" not in self.mapped:
            # Beside anything but Alpaca's `instruction`, an `output` is as likely to be some model's.
            names = [name for name in OTHER["answer"] if name != "output" or "instruction" in self.present]
            self.roles["answer"] = self.roles["answer"] or self._unused(names)[:1]
            self.roles["answer"] += self._unused([ASSISTANT])

    def _find_options(self, has_flag: bool) -> None:
        if "choices" in self.mapped or self.roles["choices"]:
            return
        series: dict[str, dict[str, str]] = defaultdict(dict)
        for name in self.present:
            if (match := _OPTION_COLUMN.fullmatch(bare(name))) and name not in self.used():
                series[match[1] or match[3] or ""][match[2] or match[4]] = name
        for members in series.values():
            for labels in (iter(LETTERS.lower()), map(str, count(0)), map(str, count(1))):
                if len(run := list(takewhile(members.__contains__, labels))) > 1:
                    self.each_option = [members[label] for label in run]
                    return
        if has_flag:
            return
        self.roles["choices"] = self._unused(OTHER["choices"])[:1]
        for name in self._unused() if not self.roles["choices"] else []:
            if all(self._holds_options(name, row) for row in self._sample(name)):
                raise UserError(
                    f"{self._sample(name)[0].where}: the column {name!r} seems to hold options. "
                    f"Say so with --columns.choices {name}, or leave it out with --columns.choices {_NO_COLUMN}."
                )

    def _holds_options(self, name: str, row: TableRow) -> bool:
        cell = row.cells[name]
        items = [as_text(item) for item in as_list(cell) or re.split(r"[|;\n]", as_text(cell)[:2000])]
        if len(items) < 2 or role_of(name) or any(map(looks_like_an_image, items)):
            return False
        if re.search("option|choice", name) or [labelled(item)[0] for item in items] == list(range(len(items))):
            return True
        return not _NO_OPTIONS.search(name) and loosely(as_text(self.cell(row, "answer"))) in filter(
            None, map(loosely, items)
        )

    def _find_images(self) -> None:
        if "image" in self.mapped:
            return
        self.roles["image"][:0] = self._unused([CHAT_IMAGES])
        numbered = sorted(filter(_NUMBERED_IMAGE.fullmatch, self._unused()), key=lambda name: (len(name), name))
        if numbered:  # `image, image2` are two images, unless the first only repeats another or names it
            plain = [name for name in self.roles["image"] if self._are_there(name)][:1]
            self.each_image = [name for name in plain if not self._repeats(name, numbered)] + numbered
        others = [name for name in self._unused() if mostly(map(looks_like_an_image, self._values(name)))]
        there = [name for name in others if self._are_there(name)]
        own = [name for name in self.names("image") if self._sample(name)]
        if not own or (there and not any(map(self._are_there, own))):
            self.roles["image"] = (there or others or self._unused(OTHER["image"]))[:1]
            own, self.each_image = self.roles["image"], []
        for name in there:
            if name in own or self._repeats(name, own):
                continue
            advice = f"Name those that the model should see, as in --columns.image {','.join([*own, name])}"
            if _DERIVED_IMAGE.search(name):
                logger.warning("The column %r holds images that are left out. %s.", name, advice)
            else:
                where = self._sample(name)[0].where
                raise UserError(f"{where}: the column {name!r} holds images too. {advice} or --columns.image {own[0]}.")

    def _values(self, name: str) -> list[Any]:
        return [value for row in self._sample(name) for value in image_values(row.cells[name])]

    def _are_there(self, name: str) -> bool:
        return any(map(self._finder.is_there, self._values(name)))

    def _repeats(self, name: str, others: Sequence[str]) -> bool:
        def contents(row: TableRow, names: Sequence[str]) -> set[str]:
            values = filter(self._finder.is_there, image_values([row.cells.get(name) for name in names]))
            return {self._finder.digest(value) for value in values}

        return all(contents(row, [name]) <= contents(row, others) for row in self._sample(name))
