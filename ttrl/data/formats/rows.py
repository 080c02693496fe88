"""From rows of any origin to questions and an answer key."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ttrl.answers import LETTERS, Kind
from ttrl.answers.equality import loosely
from ttrl.data.formats.cells import (
    CLASS_ANSWERS,
    REPLY_ANSWERS,
    DataTable,
    TableRow,
    Unsettled,
    among,
    as_text,
    is_blank,
    mostly,
)
from ttrl.data.formats.chats import PLACEHOLDER, has_placeholder_at_an_end, without_placeholders
from ttrl.data.formats.columns import Columns
from ttrl.data.formats.key import KeyEntry, accepted_answers, as_letter, read_key, readings, refuse_problems
from ttrl.data.formats.kinds import asks_for_a_number
from ttrl.data.formats.options import Likelihood, Listing, Options, find_listing, parse_cells
from ttrl.data.formats.pictures import PictureFinder, image_values, looks_like_an_image
from ttrl.data.images import Picture
from ttrl.data.types import LABELS, MAX_NAME_CHARACTERS, MAX_OPTIONS, OTHERWISE, DataConfig, Gold, Question
from ttrl.errors import UserError

MAX_QUESTION_CHARACTERS = 100_000
MAX_IMAGES = 32
_MAX_CELL_CHARACTERS = 32_767  # in a spreadsheet
_IN_THE_TEXT = "the text"
_STRAYS = 0.01  # published files have a few rows that nobody could score: odd options, or an answer in prose
_BENCHMARK_STRAYS = 0.34  # its user cannot mend a row. More than these, and it is the declaration that is wrong
logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Item:
    where: str
    question: Question
    gold: Gold | None
    strata: dict[str, str]


@dataclass(slots=True)
class _Draft:
    row: TableRow
    text: str
    images: tuple[Picture, ...]
    choices: Options
    answers: tuple[str, ...]
    listing: Listing | None


class RowReader:
    """Reads the rows into `items`, and notes in `origins` where each part of a question came from."""

    def __init__(self, rows: Sequence[TableRow], table: DataTable, config: DataConfig, is_ours: bool) -> None:
        """`is_ours`: a benchmark's declaration or a folder's listing made the rows, so nothing is left to guess."""
        self._rows, self._config, self._is_ours = rows, config, is_ours
        self._is_declared = is_ours and table.classes is None
        self._classes: dict[str, str] = dict(config.choices or {})  # type: ignore[arg-type]
        self._names = tuple(self._classes.values())
        self._labels = () if (labels := tuple(self._classes)) == self._names else labels
        self.finder = PictureFinder(table.folder, config.image_root)
        self.columns = Columns(rows, config, self.finder, guess=not is_ours)
        if config.question and self.columns.roles["question"]:
            raise UserError(f"{rows[0].where}: the data has questions of its own, so --question has no place.")
        self._rows_by_index = {as_text(row.cells["index"]): row for row in rows if "index" in row.cells}
        asked = self.columns.roles["question"]
        # Elsewhere, an `<image>` in mid-sentence may be what the question is about.
        self._has_placeholders = not is_ours and (
            bool(set(asked) - {"question"})
            or any(has_placeholder_at_an_end(as_text(self.columns.cell(row, "question"))) for row in rows)
        )
        self.origins = {
            role: [name for name in self.columns.names(role) if any(not is_blank(row.cells.get(name)) for row in rows)]
            for role in ("question", "image", "choices", "answer")
        }
        self.answer_format, self._left_out = "", 0
        self.items = self._read()

    def _read(self) -> list[Item]:
        drafts = []
        for row, choices in zip(self._rows, self._given_options(), strict=True):
            with self._reading(row):
                drafts.append(self._draft(row, choices))
        self._take_listings(drafts)
        entries, seen = [], dict[str, TableRow]()
        for draft in drafts:
            with self._reading(draft.row):
                question = self._question(draft)
                if question.id in seen:
                    raise UserError(
                        f"the id {question.id!r} is a duplicate of {seen[question.id].where}. "
                        "--columns.id names another column, or `none` to number the rows"
                    )
                seen[question.id] = draft.row
                entries.append(self._entry(draft, question))
        are_listed = self.origins["choices"] == [_IN_THE_TEXT]
        self.answer_format = read_key(entries, self._config.answer_format, are_listed)
        may_stray = are_listed or all(entry.fault == "long" for entry in entries if entry.problem)
        refuse_problems(entries, _BENCHMARK_STRAYS if self._is_declared else _STRAYS * may_stray)
        used = self.columns.used()
        return [Item(one.where, one.question, one.gold, _strata(seen[one.question.id], used)) for one in entries]

    @contextmanager
    def _reading(self, row: TableRow) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self._left_out += 1
            if not self._is_declared or self._left_out > _BENCHMARK_STRAYS * len(self._rows):
                raise type(error)(f"{row.where}: {error}.") from None
            logger.warning("Left out: %s: %s.", row.where, error)

    def _given_options(self) -> list[Options]:
        if names := self.columns.each_option:
            lists = [[as_text(row.cells.get(name)) for name in names] for row in self._rows]
            for options in lists:
                while options and not options[-1]:
                    options.pop()
            own = [tuple(options) for options in lists]
        else:
            own = parse_cells([(row.where, self.columns.cell(row, "choices")) for row in self._rows])
        flag = self._names
        if flag and all(own) and flag not in own:
            raise Unsettled(f"{self._rows[0].where}: the data has options of its own, so --choices has no effect.")
        if flag and not all(own):
            self.origins["choices"].append("--choices")
        return [options or flag for options in own]

    def _draft(self, row: TableRow, choices: Options) -> _Draft:
        written = self.columns.cell(row, "question")
        if isinstance(written, list | dict):
            raise UserError("the question must be text, or a list of chat messages")
        text, images = as_text(written) or self._config.question or "", self._images(row)
        if len(text) + sum(map(len, choices)) > MAX_QUESTION_CHARACTERS:
            raise UserError(f"the question is over the limit of {MAX_QUESTION_CHARACTERS:,} characters")
        if self._has_placeholders and PLACEHOLDER in text:
            if images:
                text = without_placeholders(text, len(images))
            elif has_placeholder_at_an_end(text) and self.columns.mapped.get("image") != []:
                raise UserError(
                    f"its text has an {PLACEHOLDER}, and it has no image. Name the column in --columns.image"
                )
        if "instruction" in self.columns.roles["question"]:  # Alpaca's format has the question in two parts
            text = f"{text}\n{as_text(row.cells.get('input'))}".strip()
        if hint := as_text(row.cells.get("hint")):
            text = f"{hint}\n{text}"
        return _Draft(
            row, text, images, choices, accepted_answers(self.columns.cell(row, "answer")), find_listing(text)
        )

    def _take_listings(self, drafts: Sequence[_Draft]) -> None:
        """Make options of the lists in the texts. Where the wording leaves a doubt, the key shows how it was meant."""
        listed = [(draft, draft.listing) for draft in drafts if draft.listing]
        keyed = [(draft.answers[0], listing) for draft, listing in listed if draft.answers and listing.likelihood]
        answers_fit = not keyed or mostly(readings(answer, listing.choices) for answer, listing in keyed)
        for draft, listing in listed:
            found = readings(draft.answers[0], listing.choices) if draft.answers else {}
            if draft.choices:
                holds_options = listing.choices == draft.choices
            elif listing.likelihood == Likelihood.SURE or "letter" in found or self._config.answer_format in found:
                holds_options = True
            elif (
                listing.likelihood == Likelihood.UNLIKELY
                or self._stated_kind(draft.row) in ("text", "number")
                and not found
            ):
                holds_options = False
            else:
                holds_options = answers_fit or bool(found) or any(as_letter(text) is not None for text in draft.answers)
            if holds_options:
                if not draft.choices and _IN_THE_TEXT not in self.origins["choices"]:
                    self.origins["choices"].append(_IN_THE_TEXT)
                draft.text, draft.choices = listing.stem, listing.choices

    def _question(self, draft: _Draft) -> Question:
        row, text, choices = draft.row, draft.text, draft.choices
        if len(choices) == 1 or len(choices) > MAX_OPTIONS:
            raise UserError(f"a question takes 2 to {MAX_OPTIONS:,} options, and this has {len(choices)}")
        if draft.listing and draft.listing.stray and choices == draft.listing.choices:
            raise UserError(f"option {draft.listing.stray} is not marked like the others")
        if len(choices) > len(LETTERS) and max(map(len, choices)) > MAX_NAME_CHARACTERS:
            raise UserError(
                f"so many options are asked by name, and a name has at most {MAX_NAME_CHARACTERS} characters"
            )
        if not all(choices):
            raise UserError(f"option {LABELS[choices.index('')]} is empty")
        if not text and not draft.images:
            raise UserError("it has neither a question nor an image")
        name = as_text(self.columns.cell(row, "id")) or f"row-{row.number}"
        if re.search("[\ud800-\udfff]", name + text + "".join(choices)):
            raise UserError("its text holds half of a Unicode character")
        kind, otherwise = "choice" if choices else self._open_kind(row, text), self._config.otherwise or ""
        return Question(
            name + (f"-{row.turn}" if row.turn else ""),
            text,
            draft.images,
            choices,
            kind,
            self._labels * (choices is self._names),
            otherwise,
        )

    def _stated_kind(self, row: TableRow) -> str:
        return self._config.kind or as_text(row.cells.get("kind")).lower()

    def _open_kind(self, row: TableRow, text: str) -> Kind:
        stated = self._stated_kind(row)
        if stated == "choice":
            raise UserError("it has no options. If they are in the image, give their letters: --choices A,B,C,D")
        return "number" if stated == "number" or (stated != "text" and asks_for_a_number(text)) else "text"

    def _entry(self, draft: _Draft, question: Question) -> KeyEntry:
        row, answers = draft.row, draft.answers
        if question.otherwise and [loosely(answer) for answer in answers] == [loosely(question.otherwise)]:
            return KeyEntry(row.where, question, (), gold=Gold((OTHERWISE,)))
        column = [name for name in self.columns.roles["answer"] if not is_blank(row.cells.get(name))][:1]
        is_class = "answer" not in self.columns.mapped and bool(among(column, CLASS_ANSWERS))
        if question.choices is self._names:
            answers = tuple(self._classes.get(answer, answer) for answer in answers)
        elif is_class and not question.choices:
            answers = tuple(answer.replace("_", " ") for answer in answers)
        rule = as_text(row.cells.get("scoring")) or ("equal" if self._is_declared else None)
        is_trusted = self._is_ours or self._stated_kind(row) == "text"
        return KeyEntry(row.where, question, answers, rule, bool(among(column, REPLY_ANSWERS)), is_class, is_trusted)

    def _images(self, row: TableRow) -> tuple[Picture, ...]:
        cell = self.columns.cell(row, "image")
        if self._rows_by_index and isinstance(cell, str) and not looks_like_an_image(cell):
            if cell in self._rows_by_index:  # VLMEvalKit: reuse that row's image
                row = self._rows_by_index[cell]
                cell = self.columns.cell(row, "image")
            elif cell.isdigit() and not self.finder.is_there(cell):
                raise Unsettled(f"its image is that of the row with index {cell}, and there is none")
        values = image_values([row.cells.get(name) for name in self.columns.each_image]) or image_values(cell)
        if len(values) > MAX_IMAGES:
            raise UserError(f"it has {len(values)} images, over the limit of {MAX_IMAGES}")
        return tuple(self.finder.find(value, row.where) for value in values)


def _strata(row: TableRow, used: set[str]) -> dict[str, str]:
    plain = {name: value for name, value in row.cells.items() if isinstance(value, str | int | float)}
    texts = {name: as_text(value) for name, value in plain.items() if name not in used}
    return {name: text for name, text in texts.items() if 0 < len(text) <= _MAX_CELL_CHARACTERS}
