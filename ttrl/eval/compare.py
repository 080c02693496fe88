"""Runs side by side, on the questions that all of them scored."""

from collections.abc import Hashable, Sequence
from dataclasses import asdict
from itertools import combinations
from statistics import fmean
from typing import Any

from ttrl.answers import same_answer
from ttrl.errors import UserError
from ttrl.eval import metrics
from ttrl.eval.cost import UNITS
from ttrl.eval.statistics import paired
from ttrl.runs.records import Records


def _answers(run: Records) -> metrics.Answers:
    if run.command == "eval":
        return {name: row["answer"] for name, row in run.predictions.items()}
    pools = run.phases["after"]
    return metrics.winners({name: pools[name] for name in pools if name not in run.notes["adapt"]} or pools)


def _contents(run: Records) -> dict[str, Hashable]:
    return {q.id: (q.text, q.choices, tuple(image.sketch for image in q.images)) for q in run.data.questions}


def _cost(run: Records, names: Sequence[str]) -> dict[str, float]:
    if run.command == "eval":
        return {unit: fmean(run.predictions[name][unit] for name in names) for unit in UNITS}
    tokens = fmean(run.phases["after"][name][0].tokens for name in names)
    return {"calls": 1, "tokens": tokens, "layer_applications": run.notes["layers"]}


def compare(runs: Sequence[Records]) -> dict[str, Any]:
    answers, contents = [_answers(run) for run in runs], [_contents(run) for run in runs]
    # An id alone is not enough: two files may both number their rows from 1.
    shared = [
        name
        for name in answers[0]
        if all(
            name in given and content[name] == contents[0][name]
            for given, content in zip(answers, contents, strict=True)
        )
    ]
    if not shared:
        raise UserError("These runs share no question.")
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
        differ = sum(not same_answer(answers[first][name] or "", answers[second][name] or "") for name in shared)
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
