"""Runs side by side, on the questions that all of them scored."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import combinations
from statistics import fmean
from typing import Any

from ttrl.errors import UserError
from ttrl.report import metrics
from ttrl.report.answers import same
from ttrl.report.arms import answers_of, arms, contents
from ttrl.report.verdict import MANY_CUT_OFF
from ttrl.rollouts.checked import UNITS
from ttrl.runs.records import Records
from ttrl.statistics import paired

_CONDITIONS = {
    "caps on a reply": ("max_new_tokens",),
    "prompts": ("ask", "reasoning", "thinking"),
    "image budgets": ("max_pixels",),
}
_MOST_PAIRED = 12  # runs; their pairs grow with the square


def _cost(run: Records, names: Sequence[str]) -> dict[str, float]:
    if run.command != "train":
        return {unit: fmean(run.predictions[name][unit] for name in names) for unit in UNITS}
    tokens = fmean(run.phases["after"][name][0].tokens for name in names)
    return {"calls": 1, "tokens": tokens, "layer_applications": run.progress.layers}


def _caveats(runs: Sequence[Records]) -> list[str]:
    sentences = []
    for what, names in _CONDITIONS.items():
        for name in names:
            values = dict.fromkeys("the default" if (v := run.settings[name]) is None else str(v) for run in runs)
            if len(values) > 1:
                sentences.append(f"These runs had different {what}: --{name} was {' and '.join(values)}.")
    for run in runs:
        pools = run.phases["after" if run.command == "train" else "eval"].values()
        if (share := metrics.reply_rates(pools)["truncated"]) >= MANY_CUT_OFF:
            sentences.append(f"In {run.path}, {share:.0%} of the replies were cut off.")
    return sentences


def compare(runs: Sequence[Records], failures: dict[str, str], must_share: bool) -> dict[str, Any]:
    """A sweep's runs need not share questions: its arms may be different data sets."""
    result: dict[str, Any] = {"arms": arms(runs), "failures": failures, "caveats": _caveats(runs)}
    side_by_side = _side_by_side(runs) if must_share or 1 < len(runs) <= _MOST_PAIRED else {}
    if must_share and not side_by_side and all(arm["seeds"] == 1 for arm in result["arms"]):
        raise UserError("These runs share no question.")
    return side_by_side | result


def _side_by_side(runs: Sequence[Records]) -> dict[str, Any]:
    answers = [answers_of(run) for run in runs]
    scored = [set(map(contents(run).get, given)) for run, given in zip(runs, answers, strict=True)]
    shared = [name for name, content in contents(runs[0]).items() if all(content in some for some in scored)]
    if not shared:
        return {}
    labelled = [name for name in shared if all(name in run.data.key for run in runs)]
    for name in labelled:
        if len({run.data.key[name] for run in runs}) > 1:
            raise UserError(f"These runs have different gold answers for question {name}.")
    correct = [
        list(metrics.marks(run.data, {name: given[name] for name in labelled}).values())
        for run, given in zip(runs, answers, strict=True)
    ]
    pairs = list(combinations(range(len(runs)), 2))
    comparisons = []
    for first, second in pairs:
        differ = sum(not same(answers[first][name], answers[second][name]) for name in shared)
        row: dict[str, Any] = {"from": str(runs[first].path), "to": str(runs[second].path), "answers_changed": differ}
        if labelled:
            test = paired(correct[first], correct[second])
            row |= asdict(test) | {"p_bonferroni": min(1.0, test.p_value * len(pairs))}
        comparisons.append(row)
    return {
        "questions": len(shared),
        "labelled": len(labelled),
        "runs": [
            {"run": str(run.path), **metrics.accuracy(marked), **_cost(run, shared)}
            for run, marked in zip(runs, correct, strict=True)
        ],
        "pairs": comparisons,
    }
