"""Runs that differ only in their seed, taken together."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from statistics import fmean
from typing import Any

from ttrl.report import metrics
from ttrl.rollouts.checked import UNITS
from ttrl.runs.records import Records, fingerprints
from ttrl.statistics import over_seeds, paired

_NOT_AN_ARM = ("seed", "split_seed", "wandb", "batch_size", "threads", "cache_gb", "vllm_url", "prm_url")
_TRAINING_PHASES = ("screen", "vote", "preflight", "train")


def answers_of(run: Records, phase: str = "after") -> metrics.Answers:
    if run.command != "train":
        return {name: row["answer"] for name, row in run.predictions.items()}
    return {name: run.phases[phase][name][0].answer for name in run.held_out or run.phases[phase]}


def contents(run: Records) -> dict[str, Hashable]:
    """An id alone is not enough: two files may both number their rows from 1."""
    return {q.id: (q.id, q.text, q.choices, tuple(image.sketch for image in q.images)) for q in run.data.questions}


def _settings(run: Records) -> dict[str, str]:
    flat = run.settings | {f"grpo.{name}": value for name, value in run.settings.get("grpo", {}).items()}
    made_from = fingerprints(run.data) | {n: v for n, v in run.state.identity.inputs.items() if "weights" in n}
    return (
        {"command": run.command}
        | {n: digest[:6] for n, digest in made_from.items()}
        | {n: str(v) for n, v in flat.items() if n not in (*_NOT_AN_ARM, "grpo")}
    )


def arms(runs: Sequence[Records]) -> list[dict[str, Any]]:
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
    scored = [
        {one for run in members for one in map(contents(run).get, answers_of(run))} for members in groups.values()
    ]
    shared = [own.intersection(*(other for other in scored if own & other)) or own for own in scored]
    return [
        _arm(", ".join(f"{name}={one[name]}" for name in names if name in one) or "all runs", members, questions)
        for one, members, questions in zip(settings, groups.values(), shared, strict=True)
    ]


def _marks(run: Records, phase: str, questions: Collection[Hashable]) -> dict[str, bool]:
    content = contents(run)
    return metrics.marks(run.data, {n: a for n, a in answers_of(run, phase).items() if content[n] in questions})


def _arm(label: str, runs: Sequence[Records], questions: Collection[Hashable]) -> dict[str, Any]:
    seeds = {(run.settings["seed"], run.settings.get("split_seed")): run for run in runs}  # a repeat is no new seed
    runs = list(seeds.values())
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
