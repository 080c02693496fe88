"""Options as they are given in a cell."""

import re
from collections.abc import Sequence
from typing import Any

from ttrl.data.cells import as_list, as_text, mostly, unpacked
from ttrl.data.listings import find_listing, labelled
from ttrl.errors import UserError

Options = tuple[str, ...]

_SEPARATORS = "\n|;"
_INITIAL = re.compile(r"[A-Z]\. ?([^\W\d_]{3,})")
_LATIN = re.compile(r"[a-z]{2,}(?:a|ae|i|is|us|um|[ae]ns|(?:ide|p|gen)e?s|color)")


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
