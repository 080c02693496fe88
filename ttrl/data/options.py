"""Options as they are given in a cell, on the command line or in a file of names."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ttrl.data.cells import as_list, as_text, mostly, unpacked
from ttrl.data.listings import find_listing, labelled
from ttrl.data.tables import open_text
from ttrl.data.types import MAX_OPTIONS
from ttrl.errors import UserError

Options = tuple[str, ...]

_SEPARATORS = "\n|;"
_INITIAL = re.compile(r"[A-Z]\. ?([^\W\d_]{3,})")
_LATIN = re.compile(r"[a-z]{2,}(?:a|ae|i|is|us|um|[ae]ns|(?:ide|p|gen)e?s|color)")
_LIST_MARK = re.compile(r"^(?:[-*•]|\d{1,4}[.):]?)\s+")


def read_choices(given: list[str]) -> list[str]:
    """The options that `--choices` stands for: names, perhaps as a shell cut them up, or a file of names."""
    names = list(given)
    if len(names) == 1:
        path = Path(names[0]).expanduser()
        if len(names[0]) < 4096 and len(path.name) < 256 and path.is_file():
            names = _names_in(path)
        elif path.suffix[1:].isalpha() or "/" in names[0]:
            raise UserError(f"--choices: there is no file {given[0]}. Give a file with a name to a line, or cat,dog.")
    elif any(name.endswith(",") for name in names[1:-1]) or any(re.search(r".,$|^,.", name) for name in names):
        names = [name.strip() for name in " ".join(names).split(",") if name.strip()]
    if not 2 <= len(names) <= MAX_OPTIONS:
        raise UserError(f"--choices takes 2 to {MAX_OPTIONS:,} options, and {given[0]!r} gives {len(names):,}.")
    return names


def _names_in(path: Path) -> list[str]:
    with open_text(path) as file:
        text = file.read()
    if (items := as_list(text)) is not None:
        return [as_text(item) for item in items]
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("# ")]
    if len(lines) == 1:
        lines = lines[0].split("|" if "|" in lines[0] else ",")
    marks = [mark[0].strip(" \t.):") for line in lines if (mark := _LIST_MARK.match(line))]
    if marks in ([str(at + first) for at in range(len(lines))] for first in (0, 1)) or (
        len(marks) == len(lines) and not any(map(str.isdigit, marks))
    ):
        lines = [_LIST_MARK.sub("", line) for line in lines]
    names = [re.sub(r'^"(.*)"$', r"\1", line.strip().rstrip(",;").strip()) for line in lines]  # a sheet's one column
    return [name for name in names if name]


def parse_cells(cells: Sequence[tuple[str, Any]]) -> list[Options]:
    """The options in each (where, cell) of a column. Its separator and its labels are settled by all of them."""
    texts = [text for _, cell in cells if isinstance(cell, str) and (text := cell.strip()) and text[0] not in "[{"]
    shared = [mark for mark in _SEPARATORS if all(_split(text, mark) for text in texts)]
    lists = [_parse(where, cell, [*shared, *_SEPARATORS]) for where, cell in cells]
    bare = [_without_labels(options) for options in lists]
    # `A. thaliana, B. subtilis` has initials where others have labels. The rows that are plain either way decide.
    doubtful = [all(map(_INITIAL.fullmatch, options)) for options in lists]
    plain = [one != other for one, other, doubt in zip(lists, bare, doubtful, strict=True) if one and not doubt]
    initialled = [options for options, doubt in zip(lists, doubtful, strict=True) if options and doubt]
    are_initials = any(_without_labels(options) == options for options in initialled) or (
        not any(plain)
        if plain
        else mostly(all(_LATIN.fullmatch(option[2:].strip()) for option in options) for options in initialled)
    )
    return [one if doubt and are_initials else other for one, other, doubt in zip(lists, bare, doubtful, strict=True)]


def _parse(where: str, cell: Any, separators: Sequence[str]) -> Options:
    cell = unpacked(cell)
    if isinstance(cell, dict):
        cell = cell["text"] if "text" in cell else [cell[label] for label in sorted(cell) if as_text(cell[label])]
    if (items := as_list(cell)) is not None:
        if any(isinstance(item, dict) and "text" not in item for item in items):
            raise UserError(f"{where}: each option must be a text, or an object with a `text`.")
        return tuple(as_text(item["text"] if isinstance(item, dict) else item) for item in items)
    if not (text := as_text(cell)):
        return ()
    if options := next(filter(None, (_split(text, mark) for mark in separators)), None):
        return options
    if (listing := find_listing(text)) and not listing.stem:
        return listing.choices
    raise UserError(f'{where}: cannot tell the options apart in {text[:60]!r}. Write ["one", "two"] or one|two.')


def _split(text: str, separator: str) -> Options:
    """The parts between separators that stand outside brackets, as in `P(A|B); P(B|A)`. None unless all are filled."""
    parts: list[str] = []
    heeds_brackets = separator != "\n" and not _is_left_open(text)
    for part in text.removesuffix(separator).split(separator):
        if parts and heeds_brackets and _is_left_open(parts[-1]):
            parts[-1] += separator + part
        else:
            parts.append(part)
    options = tuple(part.strip() for part in parts if separator != "\n" or part.strip())
    return options if len(options) > 1 and all(options) else ()


def _is_left_open(text: str) -> bool:
    return sum(map(text.count, "([{")) > sum(map(text.count, ")]}"))


def _without_labels(options: Options) -> Options:
    labels = [labelled(option) for option in options]
    in_order = all(index == at and rest for at, (index, rest) in enumerate(labels))
    are_ratios = all(re.fullmatch(r"[A-Z](?::[A-Z])+", option) for option in options)
    return tuple(rest for _, rest in labels) if in_order and not are_ratios else options
