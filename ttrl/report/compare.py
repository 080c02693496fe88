"""Runs side by side on the questions that they share. Those that differ only in their seed form an arm."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ttrl.config import RunConfig
from ttrl.errors import UserError
from ttrl.report import metrics
from ttrl.report.answers import same
from ttrl.report.summary import taught_by, untrained_votes
from ttrl.report.verdict import MANY_CUT_OFF
from ttrl.rollouts.checked import UNITS
from ttrl.runs.records import Records, fingerprints
from ttrl.statistics import over_seeds, paired

_CONDITIONS = {
    "caps on a reply": ("max_new_tokens",),
    "prompts": ("ask", "reasoning", "thinking", "instruction", "system", "wording"),
    "metrics": ("metric",),
    "learning rates": ("learning_rate",),
    "sizes of a step": ("questions_per_step",),
    "image budgets": ("max_pixels",),
}
_MOST_PAIRED = 12  # runs; their pairs grow with the square
_NOT_AN_ARM = ("seed", "split_seed", "wandb", "batch_size", "threads", "cache_gb", "vllm_url", "prm_url", "teacher_url")
_TRAINING_PHASES = ("screen", "vote", "preflight", "train")


def _cost(run: Records, names: Sequence[str]) -> dict[str, float]:
    if run.command != "train":
        return {unit: fmean(run.predictions[name][unit] for name in names) for unit in UNITS}
    tokens = fmean(run.phases["after"][name][0].tokens for name in names)
    return {"calls": 1, "tokens": tokens, "layer_applications": run.progress.layers}


def _caveats(runs: Sequence[Records]) -> list[str]:
    sentences = []
    for what, names in _CONDITIONS.items():
        for name in names:
            concerned = [run for run in runs if name in run.settings or name in vars(RunConfig())]
            values = dict.fromkeys("the default" if (v := r.settings.get(name)) is None else str(v) for r in concerned)
            if len(values) > 1:
                sentences.append(f"These runs had different {what}: --{name} was {' and '.join(values)}.")
    helped = [(" and ".join(taught_by(run)), run.path.name) for run in runs]
    for helpers in dict.fromkeys(helpers for helpers, _ in helped if helpers):
        folders = ", ".join(name for theirs, name in helped if theirs == helpers)
        sentences.append(f"With help from {helpers}, and so not label-free: {folders}.")
    for run in runs:
        pools = run.phases["after" if run.command == "train" else "eval"].values()
        if (share := metrics.reply_rates(pools)["truncated"]) >= MANY_CUT_OFF:
            sentences.append(f"In {run.path}, {share:.0%} of the replies were cut off.")
    return sentences


def compare(
    runs: Sequence[Records], failures: dict[str, str], must_share: bool, names: Mapping[Path, str]
) -> dict[str, Any]:
    """A sweep's runs need not share questions: its arms may be different data sets. It `names` their arms."""
    found = _arms(runs, names)
    result: dict[str, Any] = {"arms": [_arm(*arm) for arm in found], "failures": failures, "caveats": _caveats(runs)}
    result["arm_pairs"] = [pair for two in combinations(found[:_MOST_PAIRED], 2) if (pair := _between(*two))]
    updates = {arm["arm"]: arm["updates"] for arm in result["arms"] if "updates" in arm}
    if updates and min(updates.values()) < 0.9 * max(updates.values()):
        counts = ", ".join(f"{arm} {count:.0f}" for arm, count in updates.items())
        result["caveats"].append(f"These arms had different numbers of updates: {counts}.")
    side_by_side = _side_by_side(runs) if must_share or 1 < len(runs) <= _MOST_PAIRED else {}
    if must_share and not side_by_side and all(arm["seeds"] == 1 for arm in result["arms"]):
        raise UserError("These runs share no question.")
    return side_by_side | result


def _side_by_side(runs: Sequence[Records]) -> dict[str, Any]:
    answers = [answers_of(run) for run in runs]
    scored = [set(map(run.contents.get, given)) for run, given in zip(runs, answers, strict=True)]
    shared = [name for name, content in runs[0].contents.items() if all(content in some for some in scored)]
    if not shared:
        return {}
    labelled = [name for name in shared if all(name in run.data.key for run in runs)]
    for name in labelled:
        if len({run.data.key[name] for run in runs}) > 1:
            raise UserError(f"These runs have different gold answers, or metrics, for question {name}.")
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


def answers_of(run: Records, phase: str = "after") -> metrics.Answers:
    if run.command != "train":
        return {name: row["answer"] for name, row in run.predictions.items()}
    return {name: run.phases[phase][name][0].answer for name in run.held_out or run.phases[phase]}


def _settings(run: Records) -> dict[str, str]:
    flat = run.settings | {f"grpo.{name}": value for name, value in run.settings.get("grpo", {}).items()}
    made_from = fingerprints(run.data) | {n: v for n, v in run.state.identity.inputs.items() if "weights" in n}
    return (
        {"command": run.command}
        | {n: digest[:6] for n, digest in made_from.items()}
        | {n: str(v) for n, v in flat.items() if n not in (*_NOT_AN_ARM, "grpo")}
    )


class _Arm(NamedTuple):
    label: str
    runs: dict[Hashable, Records]  # by seed: a repeat is no new one
    questions: set[Hashable | None]


def _arms(runs: Sequence[Records], given: Mapping[Path, str]) -> list[_Arm]:
    groups: dict[tuple[tuple[str, str], ...], list[Records]] = defaultdict(list)
    for run in runs:
        groups[tuple(sorted(_settings(run).items()))].append(run)
    settings = [dict(key) for key in groups]
    differing = [n for n in dict.fromkeys(n for one in settings for n in one) if len({s.get(n) for s in settings}) > 1]
    # What was stated names an arm, unless that would give two of them one name.
    stated = {"command", *(name for run in runs for name in run.state.identity.given)}
    names = [name for name in differing if name.partition(".")[0] in stated]
    if len({tuple(one.get(name) for name in names) for one in settings}) < len(settings):
        names = differing
    # An arm is scored on what it shares with every arm that has some of its questions.
    scored = [{one for run in members for one in map(run.contents.get, answers_of(run))} for members in groups.values()]
    shared = [own.intersection(*(other for other in scored if own & other)) or own for own in scored]
    labels = [given.get(members[0].path) for members in groups.values()]
    return [
        _Arm(
            labels.count(label) == 1 and label or ", ".join(f"{n}={one[n]}" for n in names if n in one) or "all runs",
            {(run.settings["seed"], run.settings.get("split_seed")): run for run in members},
            questions,
        )
        for label, one, members, questions in zip(labels, settings, groups.values(), shared, strict=True)
    ]


def _between(first: _Arm, second: _Arm) -> dict[str, Any] | None:
    """The difference in accuracy, seed by seed and question by question."""
    differences = []
    for seed in (seed for seed in first.runs if seed in second.runs):
        old, new = (_marks(arm.runs[seed], "after", first.questions & second.questions) for arm in (first, second))
        if both := {name: new[name] - old[name] for name in new if name in old}:
            differences.append(both)
    if not differences:
        return None
    mean, interval = over_seeds(differences)
    return {
        "from": first.label,
        "to": second.label,
        "seeds": len(differences),
        "difference": mean,
        "interval": interval,
    }


def _marks(run: Records, phase: str, questions: Collection[Hashable]) -> dict[str, float]:
    return metrics.marks(run.data, {n: a for n, a in answers_of(run, phase).items() if run.contents[n] in questions})


def _arm(label: str, by_seed: Mapping[Hashable, Records], questions: Collection[Hashable]) -> dict[str, Any]:
    runs = list(by_seed.values())
    arm: dict[str, Any] = {"arm": label, "runs": [str(run.path) for run in runs], "seeds": len(runs)}
    after = [_marks(run, "after", questions) for run in runs]
    if all(after):
        arm["questions"] = len({name for marks in after for name in marks})
        arm["after"], interval = over_seeds(after)
        arm["interval"] = max(0.0, interval[0]), min(1.0, interval[1])
        if len(runs) == 1:  # as the run itself gives them
            arm["interval"] = metrics.accuracy(after[0].values())["interval"]
    if runs[0].command != "train":
        rows = [row for run in runs for row in run.predictions.values()]
        return arm | {unit: fmean(row[unit] for row in rows) for unit in UNITS} | {"coverage": _coverage(runs)}
    if all(after):
        before = [_marks(run, "before", questions) for run in runs]
        gains = [{name: new[name] - old[name] for name in new} for old, new in zip(before, after, strict=True)]
        arm["before"], arm["gain_by_seed"] = over_seeds(before)[0], [fmean(gain.values()) for gain in gains]
        arm["gain"], arm["gain_interval"] = over_seeds(gains)
        votes = [
            metrics.marks(run.data, untrained_votes(run, list(marks))) for run, marks in zip(runs, after, strict=True)
        ]
        arm |= {"vote": over_seeds(votes)[0]} if all(votes) else {}
        if len(runs) == 1:
            test = paired(list(before[0].values()), list(after[0].values()))
            arm["gain_interval"], arm["p_value"] = test.interval, test.p_value
    arm["training_seconds"] = fmean(_training_seconds(run.state.seconds) for run in runs)
    outcomes = [run.progress.training for run in runs if run.progress.training]
    return arm | {"updates": fmean(one.updates for one in outcomes), "stopped": sum(bool(o.stopped) for o in outcomes)}


def _training_seconds(seconds: dict[str, float]) -> float:
    """Without the images: the first arm would pay for them, and the others find them in the cache."""
    return sum(seconds.get(phase, 0.0) for phase in _TRAINING_PHASES) - seconds.get("images", 0.0)


def _coverage(runs: Sequence[Records]) -> list[dict[str, float]]:
    """The mean curve, with what k rollouts cost in passes through the decoder."""
    curves = [metrics.coverage(run.data, run.phases["eval"], metrics.largest_k(run)) for run in runs]
    passes = fmean(
        row["sampling"]["layer_applications"] / run.progress.layers / max(1, len(run.phases["eval"].get(name, ())))
        for run in runs
        for name, row in run.predictions.items()
    )
    means = [
        {name: fmean(point[name] for point in points) for name in points[0]} for points in zip(*curves, strict=False)
    ]
    return [point | {"passes": point["k"] * passes} for point in means]
