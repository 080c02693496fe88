"""Rows of named cells, the plain values in them, and what people call their columns and splits."""

import ast
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ttrl.errors import UserError

# Each row takes the first of these that it fills.
USUAL = {
    "id": ("id", "index", "idx", "question_id", "sample_id", "unique_id"),
    "question": ("question", "prompt", "problem"),
    "image": ("image", "images", "image_path", "image_file", "file_name", "filename"),
    "choices": ("choices", "options"),
    "answer": ("answer", "answer_key"),
}
CHATS = ("prompt", "messages", "conversations", "conversation")
ASSISTANT = "assistant's turn"  # no column of a file has a space in its name
STATED_ANSWERS = (
    *("answer_key", "correct_answer", "right_answer", "final_answer", "true_answer", "expected_answer", "gold_answer"),
    *("gt_answer", "reference_answer", "multiple_choice_answer", "ground_truth", "reward_model", "gold", "gt", "truth"),
    *("correct_option", "correct_choice", "correct_letter", "answer_letter", "answer_text", "answers", "ans"),
)
INDEX_ANSWERS = ("correct_choice_idx", "correct_index", "correct_idx", "answer_index", "answer_idx", "cop")
CLASS_ANSWERS = (
    "label",
    "labels",
    "true_label",
    "gold_label",
    "label_name",
    "class",
    "class_name",
    "target",
    "correct",
)
# Written as a reply is, so they may hold no short answer at all.
REPLY_ANSWERS = ("solution", ASSISTANT, "completion", "output")
# The first of these serves where none of the usual names is there. Punctuation makes no difference to them.
OTHER = {
    "id": (),
    "question": ("question_text", "query", "instruction", "problem_text"),
    "image": ("image_paths", "image_name", "image_url", "img", "img_path", "photo", "picture"),
    "choices": ("answer_choices", "answer_options", "choice_list", "option_list", "candidates", "alternatives"),
    "answer": (*STATED_ANSWERS, *INDEX_ANSWERS, *REPLY_ANSWERS[:2], *CLASS_ANSWERS, *REPLY_ANSWERS[2:]),
}
# In the order in which one is taken by default.
_SPLITS = {
    "test": ("test", "testing"),
    "validation": ("validation", "val", "valid", "dev", "eval"),
    "train": ("train", "training"),
}


class Unsettled(UserError):
    """The rows at hand leave something open that the file's later rows may settle."""


@dataclass(slots=True)
class TableRow:
    where: str  # file and row, for messages
    cells: dict[str, Any]
    number: int = 0  # its place in the file, which it keeps when other rows are left out
    turn: int = 0  # its place in a chat of several questions


class DataTable(NamedTuple):
    rows: Iterable[TableRow]  # read as they are wanted
    folder: Path = Path()  # where their image paths start from
    split: str | None = None  # the split that they are, if one was taken
    classes: str | None = None  # for a folder of photos: where its answers are from, in words
    names: list[str] | None = None  # the classes that a data set declares


@lru_cache(maxsize=1024)
def column_name(name: str) -> str:
    return "_".join(name.casefold().split())


def make_row(where: str, names: Iterable[str], values: Iterable[Any]) -> TableRow:
    cells: dict[str, Any] = {}
    for name, value in zip(names, values, strict=False):
        if (name := column_name(name)) in cells:
            raise UserError(f"{where}: two columns are called {name!r}.")
        if name:
            cells[name] = value
    return TableRow(where, cells)


def is_blank(value: Any) -> bool:
    return not (value if isinstance(value, list | tuple | dict) else as_text(value))


def as_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():  # an integer column with gaps arrives as floats
        value = int(value)
    return str(value).replace("\r\n", "\n").strip()


def as_list(value: Any) -> list[Any] | None:
    """A list, or a JSON or Python list written in a cell. None for anything else."""
    if isinstance(value, list | tuple):
        return list(value)
    if not (isinstance(value, str) and value.strip().startswith("[") and value.strip().endswith("]")):
        return None
    try:
        return json.loads(value, parse_float=str, parse_int=str)
    except (ValueError, RecursionError):
        pass
    if re.search(r"""(?<![\[,\s])['"]\s+['"](?![,\]])""", value):  # NumPy prints no commas, and Python would join them
        value = re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", value)
    try:
        items = ast.literal_eval(value.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
    return items if isinstance(items, list) else None


def unpacked(value: Any) -> Any:
    """The object that a cell spells out, as a CSV export of nested data does. Any other value as it is."""
    if isinstance(value, str) and re.match(r"""\s*\{\s*['"]""", value) and (items := as_list(f"[{value}]")):
        return items[0]
    return value


def mostly(votes: Iterable[Any]) -> bool:
    """True if more than half of the values are."""
    return sum(1 if vote else -1 for vote in votes) > 0


def some_of(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def among(present: Iterable[str], names: Iterable[str]) -> list[str]:
    """The columns that go by one of `names`, in the order of `names`."""
    spelled = {bare(name): name for name in present}
    return [spelled[bare(name)] for name in names if bare(name) in spelled]


_ROLES = {bare(name): role for names in (OTHER, USUAL) for role in names for name in names[role]}
_ROLES |= dict.fromkeys(CHATS, "question")


def role_of(name: str) -> str | None:
    return _ROLES.get(bare(name[:100]))


def usual_split(name: str) -> str | None:
    """`validation` for `val`, and so on. None for a name that is no split's."""
    return next((usual for usual, spellings in _SPLITS.items() if name.casefold() in spellings), None)


def names_split(name: str, wanted: str) -> bool:
    """True for `test`, `seg_test` or `test-00001.parquet`."""
    return any(same_split(word, wanted) for word in [name, *re.split(r"[\W_\d]+", name)])


def are_splits(names: Iterable[str], total: int) -> bool:
    """Most of `total` names differ only in a split's word: `seg_train, seg_test`, not `steam_train, goods_train`."""
    parted = [re.findall(r"[^\W_\d]+", name.casefold()) for name in names]
    rests = Counter(tuple(w for w in words if not usual_split(w)) for words in parted if any(map(usual_split, words)))
    return 2 * max(rests.values(), default=0) > total


def same_split(one: str, other: str) -> bool:
    return (usual_split(one) or one.casefold()) == (usual_split(other) or other.casefold())


def find_split(names: Iterable[str], wanted: str | None) -> str | None:
    """The one of `names` that is `wanted`; by default test, else validation, else train."""
    names = sorted(names, key=lambda name: (name != wanted, name.casefold() not in _SPLITS))
    splits = [wanted] if wanted else _SPLITS
    return next((name for split in splits for name in names if same_split(name, split)), None)
