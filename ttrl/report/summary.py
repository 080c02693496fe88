"""summary.json, from a run's records alone."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from ttrl.predictions import name_of
from ttrl.report import metrics
from ttrl.report.answers import estimate
from ttrl.report.gains import summarise_training
from ttrl.report.verdict import verdict
from ttrl.runs.records import Records

FORMAT = 1
_PHASES = ("load", "screen", "rollouts", "train")
_MOST_CLASSES = 1000


def summarise(records: Records, latex_failures: Mapping[str, int]) -> dict[str, Any]:
    progress, settings = records.progress, records.settings
    summary = (summarise_training if records.command == "train" else metrics.summarise_evaluation)(records)
    summary |= {"ask": settings["ask"], "consult": settings["consult"], "demo": settings["data"] == "demo"}
    if progress.consulted is not None:  # fewer photos were trained on than were labelled
        summary |= {"consult": ",".join(progress.consulted) or "none", "labels_consult": settings["consult"]}
    more = {name: getattr(progress, name) for name in ("screen", "preflight", "rescored_from", "lost")}
    more |= {
        "classes": classes(records),
        "latex_failures": dict(latex_failures),
        "key_from_answers": records.is_answered,
    }
    if records.answers and not all(name in records.data.key for name in records.predictions):
        more["checks"] = estimate(records)
    summary |= {name: value for name, value in more.items() if value}
    summary["seconds"] = dict.fromkeys(_PHASES, 0.0) | records.state.seconds
    return json.loads(json.dumps({"format": FORMAT, "verdict": verdict(summary)} | summary))


def classes(records: Records) -> list[dict[str, Any]]:
    """Where the questions are one question about many pictures: each answer's count, and with a key its accuracy."""
    data = records.data
    questions = [question for question in data.questions if question.id in records.predictions]
    if len({question.text for question in questions}) > 1 or not all(question.images for question in questions):
        return []
    correct = metrics.marks(data, {question.id: records.predictions[question.id]["answer"] for question in questions})
    predicted = Counter(
        dict.fromkeys((choice for listed in {q.labels or q.choices for q in questions} for choice in listed), 0)
    )
    right: Counter[str] = Counter()
    mistaken: dict[str, Counter[str]] = defaultdict(Counter)
    for question in questions:
        answer = name_of(question, records.predictions[question.id]["answer"]) or "(no answer)"
        predicted[name_of(question, records.answers.get(question.id, {}).get("answer")) or answer] += 1
        if question.id in correct:
            truth = name_of(question, data.key[question.id].accepted[0]) or ""
            predicted[truth] += 0
            right[truth] += correct[question.id]
            mistaken[truth].update([] if correct[question.id] else [answer])
    rows = []
    for name in sorted(predicted, key=lambda name: (-predicted[name], name))[:_MOST_CLASSES]:
        rows.append({"class": name, "predicted": predicted[name]})
        if total := right[name] + mistaken[name].total():
            rows[-1] |= {
                "true": total,
                "accuracy": right[name] / total,
                "mistaken_for": dict(mistaken[name].most_common(3)),
            }
    return rows
