"""What people call their columns and their splits."""

import re
from collections import Counter
from collections.abc import Iterable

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
