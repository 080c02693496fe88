"""Questions, the answer key that travels apart from them, and the settings that select them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice, product
from typing import Literal

from ttrl.answers import LETTERS, Kind
from ttrl.data.images import Picture

_CITES_POSITION = re.compile(
    r"\b(?:(?:all|none|any|both|neither|either|one|some|two)\b.{0,20}\b(?:above|below|preceding|foregoing)"
    r"|(?:above|previous|first|second|third|last) (?:\w+ )?(?:options?|choices?|answers?)"
    r"|(?:options?|choices?|answers?) (?:above|below|\d))\b|以上|上述",
    re.IGNORECASE,
)
# "Both A and B" and "C only" cite other options. "Grade A" and "vitamin C tablet" are names.
_JOINS = r"(?i:[\s,;&/()]|\b(?:both|and|n?or|n?either|only|but|not|all|of|same|as|is|are|correct|true|options?)\b)"
_CITES_LABEL = re.compile(rf"{_JOINS}*([A-Z])(?:{_JOINS}*\W?$|{_JOINS}+[A-Z]\b)")
_QUESTION_CITES_LABEL = re.compile(r"\b(?:[Oo]ption|[Cc]hoice)s? \(?[A-Z]\b")
MAX_OPTIONS = 1000
MAX_NAME_CHARACTERS = 500
OTHERWISE, NONE_OF_THESE = "-", "none of these"  # in place of a letter, for a photo of no listed class; and its label
# What stands for each option in answers and records: A to Z, then AA, AB... A prompt can list only the first 26.
LABELS = tuple(islice(("".join(label) for size in count(1) for label in product(LETTERS, repeat=size)), MAX_OPTIONS))
AnswerFormat = Literal["auto", "letter", "text", "index0", "index1"]
IN_MEMORY = "<in memory>"  # stands in the settings for what a Python caller handed over


@dataclass(frozen=True, slots=True)
class Question:
    """All that a model or a reward may see. The gold answer is not here."""

    id: str
    text: str
    images: tuple[Picture, ...] = ()
    choices: tuple[str, ...] = ()
    kind: Kind = "text"
    labels: tuple[str, ...] = ()  # what the user calls the choices, if that is not what the model is asked
    otherwise: str = ""  # the label for none of them, if the vote is to look out for that
    proposed: bool = False  # it is open. Its choices are what the voters replied, and its labels how that was read

    @property
    def is_open(self) -> bool:
        return self.proposed or not self.choices

    @property
    def letters(self) -> tuple[str, ...]:
        """What stands for each choice in answers and records."""
        return self.labels if self.proposed else LABELS[: len(self.choices)]

    def with_candidates(self, candidates: Mapping[str, str]) -> "Question":
        return replace(self, choices=tuple(candidates.values()), labels=tuple(candidates), proposed=True)

    @property
    def options_in_image(self) -> bool:
        return not self.is_open and self.choices == self.letters

    @property
    def can_rotate(self) -> bool:
        """False where another order would change the meaning, or blur which letter a reply names."""
        if self.proposed or len(self.choices) < 2 or _QUESTION_CITES_LABEL.search(self.text):
            return False
        return not any(
            _CITES_POSITION.search(choice)
            or ((cited := _CITES_LABEL.match(choice)) and cited[1] in self.letters)
            or (len(choice) == 1 and choice.upper() in self.letters)
            for choice in self.choices
        )

    def rotated(self, shift: int) -> "Question":
        """The question with option number `shift` shown first."""
        choices, labels = (options[shift:] + options[:shift] for options in (self.choices, self.labels))
        return replace(self, choices=choices, labels=labels) if shift else self


@dataclass(frozen=True, slots=True)
class Gold:
    accepted: tuple[str, ...]
    rule: str = "equal"  # a name from `ttrl.data.scoring`


AnswerKey = Mapping[str, Gold]


@dataclass(frozen=True)
class QuestionSet:
    """Questions, and beside them what only the metrics may use: other columns can give the answer away too."""

    questions: Sequence[Question]
    key: AnswerKey = field(default_factory=dict)
    strata: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    benchmark: str | None = None
    needs_reasoning: bool = False  # maths sets, where a direct answer would be a guess
    unreadable: Mapping[str, str] = field(default_factory=dict)  # why, for each question whose image cannot be used
    description: str = ""  # what was understood, in a line


@dataclass
class DataConfig:
    """Which questions to use.

    Args:
        data: A file, a folder, a benchmark's name, a Hub id, or `demo`.
        limit: How many questions to use in all.
        subset: Take this many at random, stratified where the benchmark has strata.
        subset_seed: The seed of that subset.
        source: For a benchmark: another Hub id, or a local copy.
        data_config: The Hub data set's config.
        split: A data set's split, a sub-folder or a sheet. Default for a data set: test, else validation, else train.
        columns: Your column for each of id, image, question, choices and answer; `none` for no column.
        image_root: The folder in which the images now lie.
        question: The question, for a folder of images or a table that has none.
        choices: The options that go with --question, such as cat,dog; or a class file.
        otherwise: The label for a photo of none of those classes.
        kind: Read open answers as a number or as text. Default: by the question's wording.
        answer_format: How the answer column names an option. index0 counts from 0, index1 from 1.
    """

    data: str = "demo"
    limit: int | None = None
    subset: int | None = None
    subset_seed: int = 42
    source: str | None = None
    data_config: str | None = None
    split: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    image_root: str | None = None
    question: str | None = None
    choices: list[str] | dict[str, str] | None = None
    kind: Kind | None = None
    answer_format: AnswerFormat = "auto"
    otherwise: str | None = None
