"""A question's options: in a cell, or as a lettered list inside its text."""

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from ttrl.answers import LETTERS
from ttrl.answers.choices import label_index
from ttrl.data.formats.cells import as_list, as_text, mostly, unpacked
from ttrl.errors import UserError

# `A. one`, `(A) one`, `A:one`. Where no space follows, "a.png" and "A.M." are no labels.
_LABEL = r"(?:[(（\[](\w)[)）\]]|(\w)(?:[)．：、）]|[.:](?!\S)|(?<=[A-ZА-Е])[.:](?![^\W\d]\.)))"
_LINE = re.compile(rf"\s*{_LABEL}(.*)")
_INLINE = re.compile(rf"(?<![^\s:?,;：？，；。]){_LABEL}")
_MMSTAR = re.compile(r"\bOptions: A: ")
_HEADING = re.compile(r"(?:\s|^)(?:(?:options|choices)\s?:|select from the following choices\W?)\s*$", re.IGNORECASE)
_FORMAT_INSTRUCTION = re.compile(r"\b(?:answer|respond|reply|select|choose)\b.*\b(?:letter|options?|choices?)\b", re.I)
_CHOOSES = re.compile(r"\b(?:which|choose|select|pick|options?|choices?)\b|选", re.IGNORECASE)
_PREMISES = re.compile(r"\b(?:conditions|steps|rules|properties|clues|facts|parts|such that|satisf\w+)\b", re.I)
_TASK = re.compile(
    r"\?|？|(?:^|[.,] )(?:find|compute|calculate|determine|evaluate|solve|prove|show that)\b", re.I | re.M
)
Options = tuple[str, ...]
_SEPARATORS = "\n|;"
_INITIAL = re.compile(r"[A-Z]\. ?([^\W\d_]{3,})")
_LATIN = re.compile(r"[a-z]{2,}(?:a|ae|i|is|us|um|[ae]ns|(?:ide|p|gen)e?s|color)")


class Likelihood(IntEnum):
    """That a list holds options, and not the steps, conditions or parts of an open problem."""

    UNLIKELY = 0
    LIKELY = 1
    SURE = 2


class Listing(NamedTuple):
    stem: str  # the text without the list
    choices: tuple[str, ...]
    likelihood: Likelihood
    stray: str = ""  # the letter of an option that follows without its mark


def labelled(line: str) -> tuple[int | None, str]:
    """The position that a line's label stands for, if it has one, and the rest of the line."""
    match = _LINE.fullmatch(line)
    return (label_index(match[1] or match[2]), match[3].strip()) if match else (None, line)


def split_options(text: str) -> tuple[str, tuple[str, ...]]:
    """Take lettered options out of a question's text, so that they can be rotated."""
    listing = find_listing(text)
    return (listing.stem, listing.choices) if listing and listing.likelihood else (text, ())


def find_listing(text: str) -> Listing | None:
    if start := _MMSTAR.search(text):
        choices = _mmstar_options(text[start.end() :])
        if len(choices) > 1:
            return Listing(text[: start.start()].strip(), choices, Likelihood.SURE)
    listing = _listing(text, _line_by_line(text))
    if listing and listing.likelihood:
        return listing
    inline = _listing(text, _run_together(text))  # options on one line may follow lettered steps
    return inline if not listing or (inline and listing.choices[0] in inline.stem) else listing


def _listing(text: str, found: tuple[str, tuple[str, ...], str] | None) -> Listing | None:
    if not found or not all(found[1]):
        return None
    before, choices, after = found
    rest = [line for line in after.split("\n") if line.strip() and not _FORMAT_INSTRUCTION.search(line[:300])]
    stem = "\n".join([_HEADING.sub("", before.rstrip()), *rest]).strip()
    likelihood = _likelihood(before, text[len(before) :].lstrip(" \t(（[")[:3], choices, "\n".join(rest))
    following = LETTERS[len(choices) : len(choices) + 1].replace("I", "")
    is_inline = "\n" not in text[len(before) : len(text) - len(after)].strip()
    has_stray = following and re.match(rf"(?:.* |.*\n\s*){following} +[^\s=]", f"{choices[-1] * is_inline}\n{after}")
    return Listing(stem, choices, likelihood, following if has_stray else "")


def _line_by_line(text: str) -> tuple[str, tuple[str, ...], str] | None:
    lines = text.split("\n")
    labels = [labelled(line) for line in lines]
    run = _last_run([index for index, _ in labels])
    if not run:
        return None
    # Lines between two labels continue the earlier option.
    ends = [*run[1:], run[-1] + 1]
    choices = ["\n".join([labels[at][1], *lines[at + 1 : end]]).strip() for at, end in zip(run, ends, strict=True)]
    return "".join(line + "\n" for line in lines[: run[0]]), tuple(choices), "\n".join(lines[ends[-1] :])


def _run_together(text: str) -> tuple[str, tuple[str, ...], str] | None:
    every = list(_INLINE.finditer(text))
    # Labels are of one style, so the "A." that ends "...from point A." is none beside "(B)".
    styles = {(match[0][-1], bool(match[1]), match[0].isupper()): None for match in every}
    marks: list[re.Match[str]] = []
    for style in styles:
        alike = [match for match in every if (match[0][-1], bool(match[1]), match[0].isupper()) == style]
        run = [alike[at] for at in _last_run([label_index(match[1] or match[2]) for match in alike])]
        marks = max(run, marks, key=len)
    if not marks:
        return None
    last, _, after = text[marks[-1].end() :].partition("\n")
    choices = [text[mark.end() : following.start()] for mark, following in zip(marks, marks[1:], strict=False)]
    choices = [choice.strip().rstrip(",;，；").strip() for choice in [*choices, last]]
    return text[: marks[0].start()], tuple(choices), after


def _last_run(indices: Sequence[int | None]) -> list[int]:
    """Where the last sequence A, B... stands."""
    run: list[int] = []
    best: list[int] = []
    for at, index in enumerate(indices):
        if index == 0:
            run = []
        if index == len(run):
            run.append(at)
            best = run if len(run) > 1 else best
    return best


def _mmstar_options(text: str) -> tuple[str, ...]:
    choices = []
    for letter in LETTERS[1:]:
        choice, found, text = text.partition(f", {letter}: ")
        choices.append(choice.strip())
        if not found:
            break
    while len(choices) > 2 and choices[-1] == "nan":  # unused slots
        choices.pop()
    return tuple(choices)


def _likelihood(before: str, label: str, choices: Sequence[str], after: str) -> Likelihood:
    """Options come after the question that they answer. Steps and conditions come before it, and parts are tasks."""
    if _HEADING.search(before.rstrip()):
        return Likelihood.SURE
    on_a_new_line = not before or before.endswith("\n")
    capitals = label[0].isupper()
    asked = bool(_TASK.search(before) or _CHOOSES.search(before))
    if all(choice.endswith("?") for choice in choices):
        return Likelihood.UNLIKELY
    if not on_a_new_line:
        follows_the_question = (
            re.search(r"(?:[?？=_]|[(（](?:\s|\\q?quad|\\)*[)）])\W{0,3}$", before[-24:])
            or (capitals and len(choices) > 3)
            or (_CHOOSES.search(before) and before.rstrip().endswith((":", ".")))
        )
        is_prose = mostly(map(_TASK.search, choices)) or _TASK.search(choices[-1] + "\n" + after)
        return Likelihood.LIKELY if follows_the_question and not is_prose else Likelihood.UNLIKELY
    if not (capitals or "?" in before) and any(map(_TASK.search, choices)):
        return Likelihood.UNLIKELY
    if asked and capitals and not _TASK.search(after):
        return Likelihood.SURE
    if _CHOOSES.search(before + after) or "?" in before:
        return Likelihood.LIKELY
    are_statements = all(choice.endswith(".") or "=" in choice for choice in choices)
    if _TASK.search(after) and are_statements or _PREMISES.search(before) and (after or not capitals):
        return Likelihood.UNLIKELY
    return Likelihood.SURE if capitals and not after else Likelihood.LIKELY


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
