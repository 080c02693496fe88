"""The figures of a training run: what changed, and how surely."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from ttrl.answers import same_answer
from ttrl.eval import metrics
from ttrl.eval.metrics import Answers
from ttrl.eval.statistics import paired
from ttrl.runs.folder import FORMAT
from ttrl.runs.records import Records

CONTROLS = ("random", "format", "gold")


def _same(first: str | None, second: str | None) -> bool:
    return first == second or (first is not None and second is not None and same_answer(first, second))


def _side(records: Records, phase: str, names: Sequence[str], votes: Answers) -> dict[str, float]:
    pools = {name: records.phases[phase][name] for name in names}
    answers = metrics.winners(pools)
    figures = metrics.benchmark_scores(records.data, answers) | metrics.reply_rates(pools.values())
    if correct := metrics.marks(records.data, answers):
        figures = {"greedy": fmean(correct.values())} | figures
    if votes:
        figures["agreement"] = fmean(votes[name] is not None and _same(answers[name], votes[name]) for name in names)
    return figures


def _change(records: Records, names: Sequence[str]) -> dict[str, Any]:
    old, new = ({name: records.phases[phase][name][0].answer for name in names} for phase in ("before", "after"))
    change: dict[str, Any] = {"answers_changed": sum(not _same(old[name], new[name]) for name in names)}
    before, after = metrics.marks(records.data, old), metrics.marks(records.data, new)
    if before:
        change |= asdict(paired(list(before.values()), list(after.values())))
        # A gain that comes from learning the format says nothing about seeing or reasoning better.
        by_format = sum(after[name] - before[name] for name in before if None in (old[name], new[name])) / len(before)
        change |= {"from_readability": by_format, "from_changed_answers": change["difference"] - by_format}
    return change


def summarise_training(records: Records) -> dict[str, Any]:
    notes, data = records.notes, records.data
    trained_on = set(notes["adapt"])
    held_out = [name for name in records.phases["after"] if name not in trained_on]
    names = held_out or notes["adapt"]
    votes = metrics.winners({name: records.phases["vote"][name] for name in names if name in records.phases["vote"]})
    before, after = _side(records, "before", names, votes), _side(records, "after", names, votes)
    scored = {
        phase: metrics.marks(data, metrics.winners({name: records.phases[phase][name] for name in names}))
        for phase in ("before", "after")
    }
    if majority := metrics.marks(data, votes):
        before["majority"], scored["majority"] = fmean(majority.values()), majority
    summary = {
        "format": FORMAT,
        "command": "train",
        "reward": records.settings["reward"],
        "control": records.settings["reward"] in CONTROLS,
        "scored_on": "held-out" if held_out else "training",
        "questions": len(names),
        "labelled": len(scored["after"]),
        "before": before,
        "after": after,
        "intervals": {name: metrics.accuracy(marked.values())["interval"] for name, marked in scored.items() if marked},
        "change": _change(records, names),
        "left_out": len(data.questions) - len(trained_on) - len(held_out),
        "strata": metrics.strata(data, scored["after"]),
        "training": notes["training"],
    }
    if held_out:
        summary["adapted"] = {phase: _side(records, phase, notes["adapt"], {}) for phase in ("before", "after")}
    return summary
