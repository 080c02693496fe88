from dataclasses import dataclass, replace
from typing import Any

from ttrl.answers.equality import loosely, same_answer
from ttrl.data.types import NONE_OF_THESE, OTHERWISE, Question

SHOWN_SHARES = 5
CHECKED, CORRECTED, NOT_TOLD = "checked", "corrected", "drawn, not answered"


@dataclass(frozen=True)
class Prediction:
    id: str
    answer: str | None  # for a choice, the option's label
    confidence: float  # from 0 to 1. It orders the answers from doubtful to sure, and is not a probability
    runner_up: str | None = None
    image: str = ""
    note: str = ""  # why there is no answer, or that a person gave it


def name_of(question: Question, answer: str | None) -> str | None:
    """An answer as a person would give it: for a choice, the option's label."""
    if answer == OTHERWISE and question.choices:
        return question.otherwise or NONE_OF_THESE
    labels = question.labels or question.choices
    return labels[question.letters.index(answer)] if answer and answer in question.letters else answer


def decision(answer: str | None, shares: dict[str, float]) -> dict[str, Any]:
    """The fields of a row of predictions.jsonl that say what was chosen, and how narrowly."""
    leading = sorted(shares, key=lambda name: (name != answer, -shares[name]))[:SHOWN_SHARES]
    kept = {name: float(f"{shares[name]:.6g}") for name in leading}
    return {"answer": answer, "confidence": kept.get(answer or "", 0.0), "shares": kept}


def shown_label(row: dict[str, Any]) -> str | None:
    """A question's label before any of the user's answers had a say."""
    return row.get("uncorrected", row.get("answer"))


def prediction_of(question: Question, row: dict[str, Any] | None, problem: str = "") -> Prediction:
    image = " | ".join(image.name for image in question.images)
    if row is None or problem:
        return Prediction(question.id, None, 0.0, None, image, f"unreadable: {problem}")
    second = next((name for name in row.get("shares", ()) if name != row["answer"]), None)
    note = "" if row["answer"] else "no reply gave an answer"
    return Prediction(
        question.id,
        name_of(question, row["answer"]),
        row.get("confidence", 0.0),
        name_of(question, second),
        image,
        note,
    )


def with_answer(prediction: Prediction, question: Question, row: dict[str, Any], answer: str | None) -> Prediction:
    """With a person's answer, if there is one, in place of the vote's."""
    if not (label := name_of(question, answer)):
        return prediction
    other = prediction.runner_up if label == prediction.answer else prediction.answer
    note = CHECKED if answer == shown_label(row) else CORRECTED
    return replace(prediction, answer=label, confidence=1.0, runner_up=other, note=note)


def option_named(question: Question, text: str) -> str | None:
    """The letter of the option that a person, or another tool, means by `text`."""
    options = [
        *zip(question.letters, question.labels, strict=False),
        *zip(question.letters, question.choices, strict=True),
    ]
    options += [(OTHERWISE, label) for label in (question.otherwise, NONE_OF_THESE, OTHERWISE) if label]
    for matches in (
        lambda _, option: option == text,
        lambda _, option: loosely(option) == loosely(text),
        lambda letter, _: letter == text.upper() and len(letter) == 1,
        lambda _, option: same_answer(option, text),  # a spreadsheet respells numbers
    ):
        if letter := next((letter for letter, option in options if matches(letter, option)), None):
            return letter
    return None
