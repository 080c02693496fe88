"""A class list. A label is what the user's file, folders and sheet call a class; a name is what the model is asked."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from ttrl.answers.equality import loosely
from ttrl.data.formats.cells import as_text, mostly
from ttrl.data.formats.tables import open_text, read_file
from ttrl.data.types import MAX_NAME_CHARACTERS, MAX_OPTIONS
from ttrl.errors import UserError

Classes = dict[str, str]  # names, by label
Pairs = list[tuple[str, str]]
_FORMS = "A class file is a name to a line, a list, a map of `label: name`, a table with a `name` column, or YOLO's."
_NAME_COLUMNS = ("name", "names", "class_name", "label_name", "class", "classes", "category", "label", "labels")
_LABEL_COLUMNS = ("label", "id", "class_id", "index", "class")
_WORDNET = re.compile(r"(?P<id>n\d{8})[-_\s]+(?P<rest>[^,]+).*")  # its synonyms follow the commas
_MARKED = re.compile(r"(?P<id>\d+)\s*(?:[.)](?!\d)|[:,;_\t]|- )\s*(?P<rest>\S.*)")
_SPACED = re.compile(r"(?P<id>\d+) +(?P<rest>.+)"), re.compile(r"(?:/\w/)?(?P<rest>.+?)[\s,]+(?P<id>\d+)")
_REMARK = re.compile(r"# |```|sep=")
_FEW = 5  # so few numbered lines may all be counts: 1 person, 2 people


def read_classes(given: Sequence[str] | Mapping[str, str]) -> Classes:
    """What `--choices` stands for: labels, a map from labels to names, or one file."""
    source = "--choices"
    try:
        if isinstance(given, Mapping) or len(given) != 1:
            return _checked(_pairs(given))
        if not (len(given[0]) < 4096 and max(map(len, given[0].split("/"))) < 256 and _path(given).is_file()):
            raise UserError(f"there is no file {given[0][:80]}. Give a file, or 2 to {MAX_OPTIONS:,} names: cat,dog")
        source = given[0]
        return _checked(_from_file(_path(given)))
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{source}: {' '.join(str(error).split())[:300]}. {_FORMS}") from None
    except UserError as error:
        raise UserError(f"{source}: {str(error).removesuffix('.')}.") from None


def _path(given: Sequence[str]) -> Path:
    return Path(given[0]).expanduser() if given[0].startswith("~/") else Path(given[0])


def as_setting(classes: Classes) -> list[str] | Classes:
    """The shortest form that reads back as `classes`."""
    return list(classes) if names_of(list(classes)) == list(classes.values()) else classes


def names_of(labels: Sequence[str]) -> list[str]:
    """`001.Sand_Martin` and `SandMartin` are asked by their words."""
    numbered = _indexed(labels, _WORDNET) or _indexed(labels, _MARKED)
    return [_words(name) for _, name in numbered] if numbered else list(map(_words, labels))


def _words(name: str) -> str:
    return name if " " in name else re.sub(r"(?<=[a-z]{2})[A-Z](?=[a-z])", lambda start: f" {start[0].lower()}", name)


def _from_file(path: Path) -> Pairs:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet"):
        rows = [row.cells for row in read_file(path, _NAME_COLUMNS + _LABEL_COLUMNS).rows]
        header = [name for row in rows[:1] for name in row]
        is_headed = set(header) & set(_NAME_COLUMNS) or (header[1:] and not any(map(str.isdigit, header)))
        if is_headed or suffix not in (".csv", ".tsv"):
            return _from_table(rows)
    with open_text(path) as file:
        text = file.read()
    if suffix == ".json":
        return _pairs(json.loads(text, parse_int=str, parse_float=str))
    if suffix in (".yaml", ".yml") or re.search(r"\A\s*[\[{][\s\"'\d]|^names:", text, re.MULTILINE):
        return _pairs(yaml.load(text, yaml.BaseLoader))  # which leaves `no` and `007` as they are typed
    lines = [line for line in map(str.strip, text.splitlines()) if line.strip(",;") and not _REMARK.match(line)]
    if len(lines) == 1:
        lines = lines[0].split(next(mark for mark in "|\t;," if mark in lines[0] or mark == ","))
    lines = [re.sub(r'^"(.*)"$', r"\1", line.strip(" ,;")) for line in lines if line.strip()]
    if lines and lines[0].casefold() == "id":
        raise ValueError("it has a header, and no names")
    return _from_lines(lines)


def _pairs(content: Any) -> Pairs:
    if isinstance(content, Mapping):
        for key in ("names", "id2label", "categories", "classes", "labels"):
            if isinstance(content.get(key), list | dict):
                return _pairs(content[key])
        if all(isinstance(value, list) and len(value) == 2 for value in content.values()):  # ImageNet's index
            return [(label, name) for label, name in content.values() if _are_texts([label, name])]
        if _are_texts(content.values()) and all(value.isdigit() for value in content.values()):  # names to numbers
            return list(zip(content.values(), names_of(list(content)), strict=True))
        if mostly(map(str.isdigit, content)) and (odd := [k for k, v in content.items() if not (k.isdigit() and v)]):
            raise ValueError(f"its entry {odd[0]!r} is no numbered name, as the others are")
        return [(label, name or _words(label)) for label, name in content.items()]
    if isinstance(content, list | tuple) and content and all(isinstance(item, dict) for item in content):
        return _from_table(content)
    _are_texts(content if isinstance(content, list | tuple) else [None])
    return list(zip(content, names_of(content), strict=True))


def _are_texts(values: Any) -> bool:
    if not all(isinstance(value, str) for value in values):
        raise ValueError("it holds something other than labels and names")
    return True


def _from_table(rows: Sequence[Mapping[str, Any]]) -> Pairs:
    columns = {name: [as_text(row.get(name)) for row in rows] for name in (rows[0] if rows else ())}
    named = next((n for n in _NAME_COLUMNS if not all(map(str.isdigit, columns.get(n, ())))), None)
    if not named:
        raise ValueError(f"none of its columns ({', '.join(columns)}) is headed `name`")
    labelled = next((name for name in _LABEL_COLUMNS if name in columns and name != named), named)
    names = columns[named] if labelled != named else names_of(columns[named])
    return list(zip(columns[labelled], names, strict=True))


def _from_lines(lines: list[str]) -> Pairs:
    """Nothing is taken off a line unless every line shows that it is no part of the name."""
    if all(re.match(r"[-*•]\s", line) for line in lines) or _indexed(
        lines, re.compile(r"(?P<id>\d+)[.)] (?P<rest>.+)")
    ):
        lines = [line.split(maxsplit=1)[1] for line in lines]
    for pattern in (_WORDNET, *[_MARKED] * (not re.match(r"\d+[._]", "".join(lines))), *_SPACED):
        if pairs := _indexed(lines, pattern):
            names = names_of([name.replace("/", " ") if lines[0][0] == "/" else name for _, name in pairs])
            if pattern in _SPACED and len({name.split()[-1][:2].lower() for name in names}) < len(names) <= _FEW:
                raise ValueError(f"the number in {lines[0]!r} may be an index, or a part of the name")
            return [(label, name) for (label, _), name in zip(pairs, names, strict=True)]
    mapped = [parts for line in lines if len(parts := re.split(r":\s+|\s*\t\s*", line)) == 2]
    if len({label for label, _ in mapped}) == len(lines):
        return [(label, name) for label, name in mapped]
    if odd := [line for line in lines if re.search(r':\s|:$|\t|^[/{"]', line)]:
        raise ValueError(f"the line {odd[0][:80]!r} is unclear")
    return _pairs(lines)


def _indexed(lines: Sequence[str], pattern: re.Pattern[str]) -> Pairs:
    """Each line's id and the rest of it, if the ids count the lines and the rest still tells them apart."""
    found = [match for line in lines if (match := pattern.fullmatch(line[: 2 * MAX_NAME_CHARACTERS]))]
    ids = [match["id"] for match in found]
    numbers = sorted(int(text) for text in ids if text.isdigit())
    is_padded = any(re.match(r"0\d", text) for text in ids)
    are_ids = is_padded or not numbers or numbers[0] < 2 and numbers == list(range(numbers[0], numbers[0] + len(ids)))
    are_apart = pattern is _WORDNET or len({match["rest"].lower().rstrip("s") for match in found}) > len(lines) * 0.9
    is_whole = len(set(ids)) == len(lines)
    return [(match["id"], match["rest"]) for match in found] if is_whole and are_ids and are_apart else []


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"[^\S\n]+", " ", text)).strip()


def _checked(pairs: Pairs) -> Classes:
    if not 2 <= len(pairs) <= MAX_OPTIONS:
        raise ValueError(f"a list takes 2 to {MAX_OPTIONS:,} classes, and this gives {len(pairs):,}")
    classes: Classes = {}
    asked: Classes = {}
    for label, name in (map(_tidy, pair) for pair in pairs):
        if not name or not label or max(len(label), len(name)) > MAX_NAME_CHARACTERS:
            raise UserError(f"class {len(classes) + 1} needs a name of 1 to {MAX_NAME_CHARACTERS} characters")
        if re.fullmatch(r"_\w+_", name):
            raise UserError(f"{name} is a labelling tool's placeholder, not a class. Take it out")
        if twin := label if label in classes else asked.get(loosely(name)):
            raise UserError(
                f"the classes {twin!r} and {label!r} would be asked alike, and split their votes. "
                "Take one out, or give each a name of its own in a file of `label: name` lines"
            )
        classes[label], asked[loosely(name)] = name, label
    return classes
