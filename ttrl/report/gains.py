"""The figures of a training run: what changed, and how surely."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from ttrl.report import metrics
from ttrl.report.answers import same
from ttrl.report.metrics import Answers
from ttrl.runs.records import Records
from ttrl.statistics import paired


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
    return change


def _untrained_votes(records: Records, names: Sequence[str]) -> Answers:
    pools = records.phases["vote"]
    own = metrics.winners({name: pools[name] for name in names if name in pools})
    return own | {name: next(iter(wide)) for name in own if (wide := records.predictions[name].get("untrained"))}


def summarise_training(records: Records) -> dict[str, Any]:
    progress, data, held_out = records.progress, records.data, records.held_out
    adapt = [name for name in progress.adapt or () if name not in progress.lost]
    names = held_out or adapt
    votes = _untrained_votes(records, names)
    before, after = _side(records, "before", names, votes), _side(records, "after", names, votes)
    scored = {
        phase: metrics.marks(data, metrics.winners({name: records.phases[phase][name] for name in names}))
        for phase in ("before", "after")
    }
    if majority := metrics.marks(data, votes):
        before["majority"], scored["majority"] = fmean(majority.values()), majority
    if scored["after"] and records.settings["consult"] != "none":  # the labels of the sheet
        after["majority"] = fmean(metrics.marks(data, {n: records.predictions[n]["answer"] for n in names}).values())
    summary = {
        "command": "train",
        "reward": records.settings["reward"],
        "gradient": records.settings["gradient"],
        "control": bool(progress.control),
        **({"control_because": progress.control} if progress.control else {}),
        "scored_on": "held-out" if held_out else "training",
        "questions": len(names),
        "labelled": len(scored["after"]),
        "before": before,
        "after": after,
        "intervals": {name: metrics.accuracy(marked.values())["interval"] for name, marked in scored.items() if marked},
        "change": _change(records, names),
        "left_out": len(data.questions) - len(adapt) - len(held_out) - len(progress.lost),
        "strata": metrics.strata(data, scored["after"]),
        "training": vars(progress.training),
    }
    if held_out and adapt:
        summary["adapted"] = {phase: _side(records, phase, adapt, {}) for phase in ("before", "after")}
    return summary
