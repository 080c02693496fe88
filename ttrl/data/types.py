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
# "Both A and B" and "C only" cite other options. "Grade A" and "vitamin C tablet" are names.
_JOINS = r"(?i:[\s,;&/()]|\b(?:both|and|n?or|n?either|only|but|not|all|of|same|as|is|are|correct|true|options?)\b)"
_CITES_LABEL = re.compile(rf"{_JOINS}*([A-Z])(?:{_JOINS}*\W?$|{_JOINS}+[A-Z]\b)")
_QUESTION_CITES_LABEL = re.compile(r"\b(?:[Oo]ption|[Cc]hoice)s? \(?[A-Z]\b")

MAX_OPTIONS = 1000
MAX_NAME_CHARACTERS = 500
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
    labels: tuple[str, ...] = ()  # what the user calls the choices, if that is not what the model is asked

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
