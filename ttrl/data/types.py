import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice, product

from ttrl.answers import LETTERS, Kind
from ttrl.data.images import Picture

_CITES_POSITION = re.compile(
    r"\b(?:(?:all|none|any|both|neither|either|one|some|two)\b.{0,20}\b(?:above|below|preceding|foregoing)"
    r"|(?:above|previous|first|second|third|last) (?:\w+ )?(?:options?|choices?|answers?)"
    r"|(?:options?|choices?|answers?) (?:above|below|\d))\b|以上|上述",
    re.IGNORECASE,
)
# A leading "A" before an ordinary word is the article.
_CITES_LABEL = re.compile(r"(?<![\w'’.-])(?!^A (?!(?:and|or|is|only|but)\b)[a-z\d])([A-Z])(?![\w'’-])")
_QUESTION_CITES_LABEL = re.compile(r"\b(?:[Oo]ption|[Cc]hoice)s? \(?[A-Z]\b")

MAX_OPTIONS = 1000
# What stands for each option in answers and records: A to Z, then AA, AB... A prompt can list only the first 26.
LABELS = tuple(islice(("".join(label) for size in count(1) for label in product(LETTERS, repeat=size)), MAX_OPTIONS))


@dataclass(frozen=True, slots=True)
class Question:
    """All that a model or a reward may see. The gold answer is not here."""

    id: str
    text: str
    images: tuple[Picture, ...] = ()
    choices: tuple[str, ...] = ()
    kind: Kind = "text"

    @property
    def letters(self) -> tuple[str, ...]:
        return LABELS[: len(self.choices)]

    @property
    def options_in_image(self) -> bool:
        return bool(self.choices) and self.choices == self.letters

    @property
    def can_rotate(self) -> bool:
        """False where another order would change the meaning, or blur which letter a reply names."""
        if len(self.choices) < 2 or _QUESTION_CITES_LABEL.search(self.text):
            return False
        return not any(
            _CITES_POSITION.search(choice)
            or set(_CITES_LABEL.findall(choice)) & set(self.letters)
            or (len(choice) == 1 and choice.upper() in self.letters)
            for choice in self.choices
        )

    def rotated(self, shift: int) -> "Question":
        """The question with option number `shift` shown first."""
        return replace(self, choices=self.choices[shift:] + self.choices[:shift]) if shift else self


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
