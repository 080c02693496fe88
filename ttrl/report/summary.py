"""summary.json, from a run's records alone."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from ttrl.data.scoring import is_reworded
from ttrl.data.types import OTHERWISE
from ttrl.journal import Row
from ttrl.predictions import name_of
from ttrl.report import metrics
from ttrl.report.answers import estimate, same
from ttrl.report.metrics import Answers
from ttrl.report.verdict import verdict
from ttrl.runs.records import Records
from ttrl.statistics import paired

SUMMARY_FORMAT = 1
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
    more |= {"voters": voters(records), "taught_by": taught_by(records), "inherited": records.progress.inherited}
    more["metric"] = settings.get("metric")
    more["answers_learnt"] = any("uncorrected" in row for row in records.predictions.values())
    more["strangers"] = sum(
        row["answer"] == OTHERWISE for row in records.predictions.values() if settings.get("otherwise")
    )
    if records.answers and not all(name in records.data.key for name in records.predictions):
        more["checks"] = estimate(records)
    summary |= {name: value for name, value in more.items() if value}
    summary["seconds"] = dict.fromkeys(_PHASES, 0.0) | records.state.seconds
    return json.loads(json.dumps({"format": SUMMARY_FORMAT, "verdict": verdict(summary)} | summary))


def taught_by(records: Records) -> list[str]:
    count = len(records.learnt) if records.command == "train" else 0
    helpers = [*records.progress.inherited, *records.progress.teachers.values()]
    return list(dict.fromkeys(helpers + [f"{count} of the user's answers"] * bool(count)))


def voters(records: Records) -> list[dict[str, Any]]:
    """Each voter's mean weight and, with a key, its accuracy where it voted. In training, on the training questions."""
    rows = ((name, records.predictions.get(name, {})) for name in records.progress.adapt or records.predictions)
    said = {name: row["voters"] for name, row in rows if "voters" in row}
    table = []
    for voter in dict.fromkeys([*(voter for row in said.values() for voter in row), *records.progress.teachers]):
        votes = {name: row[voter] for name, row in said.items() if voter in row}
        right = metrics.marks(records.data, {name: answer for name, (answer, _) in votes.items()})
        weight = fmean([weight for _, weight in votes.values()] or [0])
        name = f"{voter}: {records.progress.teachers[voter]}" if voter in records.progress.teachers else voter
        table.append({"voter": name, "weight": weight, "votes": len(votes), "missing": len(said) - len(votes)})
        table[-1] |= metrics.accuracy(right.values())
    return table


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
    right: dict[str, float] = defaultdict(int)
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
                "mistaken_for": dict(mistaken[name].most_common()),
            }
    return rows


def _side(records: Records, phase: str, names: Sequence[str], votes: Answers) -> dict[str, float]:
    pools = {name: records.phases[phase][name] for name in names}
    answers = metrics.winners(pools)
    figures = metrics.benchmark_scores(records.data, answers) | metrics.reply_rates(pools.values())
    if correct := metrics.marks(records.data, answers):
        figures = {"greedy": fmean(correct.values())} | figures
    if votes:
        figures["agreement"] = fmean(votes[name] is not None and same(answers[name], votes[name]) for name in names)
    return figures


def _change(records: Records, names: Sequence[str]) -> dict[str, Any]:
    old, new = ({name: records.phases[phase][name][0].answer for name in names} for phase in ("before", "after"))
    change: dict[str, Any] = {"answers_changed": sum(not same(old[name], new[name]) for name in names)}
    before, after = metrics.marks(records.data, old), metrics.marks(records.data, new)
    if before:
        change |= asdict(paired(list(before.values()), list(after.values())))
        # A gain that comes from learning the format says nothing about seeing or reasoning better.
        by_format = sum(after[name] - before[name] for name in before if None in (old[name], new[name])) / len(before)
        change |= {"from_readability": by_format, "from_changed_answers": change["difference"] - by_format}
        is_open = {question.id for question in records.data.questions if not question.choices}
        reworded = (n for n in before if n in is_open and (a := old[n]) and (b := new[n]) and is_reworded(a, b))
        if by_wording := sum(after[name] - before[name] for name in reworded):
            change["from_rewording"] = by_wording / len(before)
    return change


def untrained_votes(records: Records, names: Sequence[str]) -> Answers:
    pools = records.phases["vote"]
    own = metrics.winners({name: pools[name] for name in names if name in pools})
    return own | {name: next(iter(wide)) for name in own if (wide := records.predictions[name].get("untrained"))}


def _signs(check: Row) -> Row:
    """The guard's figures, without its count of each answer."""
    return check | {"vitals": {name: value for name, value in check["vitals"].items() if not isinstance(value, dict)}}


def summarise_training(records: Records) -> dict[str, Any]:
    progress, data, held_out = records.progress, records.data, records.held_out
    assert progress.training
    adapt = [name for name in progress.adapt or () if name not in progress.lost]
    names = held_out or adapt
    votes = untrained_votes(records, names)
    before, after = _side(records, "before", names, votes), _side(records, "after", names, votes)
    scored = {
        phase: metrics.marks(data, metrics.winners({name: records.phases[phase][name] for name in names}))
        for phase in ("before", "after")
    }
    if majority := metrics.marks(data, votes):
        before["majority"], scored["majority"] = fmean(majority.values()), majority
    has_voters = records.settings["consult"] != "none" or bool(progress.teachers)
    labels_voted = has_voters and records.settings["final_vote"] and any(q.choices for q in data.questions)
    if scored["after"] and labels_voted:
        after["majority"] = fmean(metrics.marks(data, {n: records.predictions[n]["answer"] for n in names}).values())
    summary = {
        "command": "train",
        "reward": records.settings["reward"],
        "gradient": records.settings["gradient"],
        "control": bool(progress.control),
        **({"control_because": progress.control} if progress.control else {}),
        "scored_on": "held-out" if held_out else "training",
        "labels_voted": labels_voted,
        "questions": len(names),
        "labelled": len(scored["after"]),
        "before": before,
        "after": after,
        "intervals": {name: metrics.accuracy(marked.values())["interval"] for name, marked in scored.items() if marked},
        "change": _change(records, names),
        "left_out": len(data.questions) - len(adapt) - len(held_out) - len(progress.lost),
        "strata": metrics.strata(data, scored["after"]),
        "training": vars(progress.training) | {"checks": list(map(_signs, progress.training.checks))},
    }
    if held_out and adapt:
        summary["adapted"] = {phase: _side(records, phase, adapt, {}) for phase in ("before", "after")}
    return summary
