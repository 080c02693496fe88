from dataclasses import dataclass
from typing import Any

from ttrl.data.types import Question

SHOWN_SHARES = 5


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
    labels = question.labels or question.choices
    return labels[question.letters.index(answer)] if answer and answer in question.letters else answer


def decision(answer: str | None, shares: dict[str, float]) -> dict[str, Any]:
    """The fields of a row of predictions.jsonl that say what was chosen, and how narrowly."""
    leading = sorted(shares, key=lambda name: (name != answer, -shares[name]))[:SHOWN_SHARES]
    kept = {name: float(f"{shares[name]:.6g}") for name in leading}
    return {"answer": answer, "confidence": kept.get(answer or "", 0.0), "shares": kept}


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
