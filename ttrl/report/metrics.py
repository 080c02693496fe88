"""The figures of an evaluation, from its records alone."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from ttrl.data.benchmarks import BENCHMARKS
from ttrl.data.scoring import is_correct, is_within, score
from ttrl.data.types import QuestionSet
from ttrl.rewards.vote import majority_vote
from ttrl.rollouts.checked import UNITS
from ttrl.rollouts.types import Rollout
from ttrl.runs.records import PoolsById, Records
from ttrl.statistics import diversity, guessing_at_k, pass_at_k, wilson

Answers = Mapping[str, str | None]

SMALL_CELL = 50
_MAX_STRATUM_VALUES, _MAX_STRATUM_CHARACTERS = 60, 100
_DIVERSITY_QUESTIONS = 200
_TIERS = (("unanimous", 1.0), ("strong", 0.75), ("moderate", 0.625), ("weak", 1e-6), ("all unreadable", 0.0))


def marks(data: QuestionSet, answers: Answers) -> dict[str, float]:
    """The score of each answered question that has a gold answer."""
    return {name: score(answer, data.key[name]) for name, answer in answers.items() if name in data.key}


def accuracy(correct: Iterable[float]) -> dict[str, Any]:
    values = list(correct)
    return {"accuracy": fmean(values), "interval": wilson(sum(values), len(values))} if values else {}


def reply_rates(pools: Iterable[Sequence[Rollout]]) -> dict[str, float]:
    rollouts = [rollout for pool in pools for rollout in pool]
    return {
        "unreadable": fmean([r.answer is None or r.repaired for r in rollouts] or [1.0]),
        "truncated": fmean([r.truncated for r in rollouts] or [0.0]),
    }


def benchmark_scores(data: QuestionSet, answers: Answers) -> dict[str, float]:
    """The benchmark's own headline figures, where they are not the plain mean."""
    correct = marks(data, answers)
    if not data.benchmark or not correct:
        return {}
    benchmark, scores = BENCHMARKS[data.benchmark], {}
    if benchmark.macro_column:
        cells = _cells(data, correct, benchmark.macro_column)
        weights = [benchmark.macro_weights.get(value, 1) for value in cells]
        scores["benchmark"] = fmean([fmean(cell) for cell in cells.values()], weights)
    for tolerance in benchmark.tolerances:
        close = (is_within(answers[name], data.key[name], tolerance) for name in correct)
        scores[f"within_{float(tolerance):.0%}"] = fmean(close)
    return scores


def _cells(data: QuestionSet, correct: Mapping[str, float], column: str) -> dict[str, list[float]]:
    cells = defaultdict(list)
    for name, mark in correct.items():
        cells[data.strata.get(name, {}).get(column, "(none)")].append(mark)
    return dict(sorted(cells.items()))


def strata(data: QuestionSet, correct: Mapping[str, float]) -> dict[str, Any]:
    tables = {}
    for column in dict.fromkeys(column for name in correct for column in data.strata.get(name, {})):
        cells = _cells(data, correct, column)
        if 1 < len(cells) <= _MAX_STRATUM_VALUES and max(map(len, cells)) <= _MAX_STRATUM_CHARACTERS:
            tables[column] = {
                value: {"questions": len(cell), **accuracy(cell), "small": len(cell) < SMALL_CELL}
                for value, cell in cells.items()
            }
    return tables


def without_repair(pools: PoolsById) -> PoolsById:
    return {name: [replace(r, answer=None) if r.repaired else r for r in pool] for name, pool in pools.items()}


def winners(pools: PoolsById, k: int | None = None) -> dict[str, str | None]:
    return {name: majority_vote(pool[:k]).winner for name, pool in pools.items()}


def coverage(data: QuestionSet, pools: PoolsById, largest: int) -> list[dict[str, float]]:
    """pass@k, never without the vote and the guessing line beside it."""
    options = {question.id: len(question.choices) for question in data.questions}
    labelled = {name: pool for name, pool in pools.items() if name in data.key}
    hits = [[is_correct(rollout.answer, data.key[name]) for rollout in pool] for name, pool in labelled.items()]
    return [
        {
            "k": k,
            "unbiased": fmean(pass_at_k(len(hit), sum(hit), k) for hit in hits),
            "in_order": fmean(any(hit[:k]) for hit in hits),
            "majority": fmean(marks(data, winners(labelled, k)).values()),
            "guessing": fmean(guessing_at_k(options[name], k) for name in labelled),
        }
        for k in range(1, largest + 1)
        if labelled and (k <= 16 or k % 8 == 0 or k == largest)
    ]


def tiers(pools: PoolsById, correct: Mapping[str, float]) -> list[dict[str, Any]]:
    members = defaultdict(list)
    for name, pool in pools.items():
        agreement = majority_vote(pool).agreement
        members[next(tier for tier, floor in _TIERS if agreement >= floor - 1e-9)].append(name)
    return [
        {"tier": tier, "questions": len(names), **accuracy(correct[name] for name in names if name in correct)}
        for tier, _ in _TIERS
        if (names := members[tier])
    ]


def paths(data: QuestionSet, pools: PoolsById) -> list[dict[str, Any]]:
    """For each layer path: its accuracy, and how often it sides with the pool's vote."""
    replies = defaultdict(list)
    for pool in pools.values():
        result = majority_vote(pool)
        for rollout in pool:
            replies[rollout.path].append(
                (rollout, bool(rollout.answer) and result.candidate(rollout.answer) == result.winner)
            )
    table = []
    for path, rows in replies.items():
        right = [is_correct(r.answer, data.key[r.question_id]) for r, _ in rows if r.question_id in data.key]
        table.append(
            {"path": path, "agreement": fmean(agrees for _, agrees in rows), **reply_rates([[r for r, _ in rows]])}
            | ({"accuracy": fmean(right)} if right else {})
        )
    return table


def largest_k(records: Records) -> int:
    # A pool that stopped because it agreed is no fair sample, so it has no pass@k.
    if records.progress.greedy or records.settings["early_stop"]:
        return 0
    smallest = min(len(records.phases["eval"].get(name, ())) for name in records.predictions)
    return min(smallest, records.settings["k"] or smallest)


def summarise_evaluation(records: Records) -> dict[str, Any]:
    data, settings = records.data, records.settings
    pools = {name: records.phases["eval"].get(name, []) for name in records.predictions}
    selected = {name: row["answer"] for name, row in records.predictions.items()}
    correct = marks(data, selected)
    single = records.progress.greedy
    plain = "greedy" if single else "majority"

    def headline(pools: PoolsById) -> tuple[dict[str, dict[str, float]], list[dict[str, float]]]:
        return {plain: marks(data, winners(pools, settings["k"]))}, coverage(data, pools, largest_k(records))

    def figures(scored: Mapping[str, Mapping[str, float]], curve: Sequence[Mapping[str, float]]) -> dict[str, float]:
        means = {name: fmean(marked.values()) for name, marked in scored.items() if marked}
        return means | {f"pass@{point['k']}": point["unbiased"] for point in curve}

    scored, curve = headline(pools)
    rows = records.predictions
    if any("alone" in row for row in rows.values()):  # the vote, and what each of its steps gives
        has_others = settings["consult"] != "none" or records.progress.teachers
        stages = ["alone", *["without_neighbours"] * ("neighbours" in settings["consult"])]
        by_stage = {s: marks(data, {name: row.get(s, row["answer"]) for name, row in rows.items()}) for s in stages}
        scored = {plain: correct} | (by_stage if has_others else {})
    elif settings["selector"] != "majority":
        scored["selected"] = correct
    is_contrastive = records.progress.contrastive
    rates = {} if is_contrastive else reply_rates(pools.values())
    summary: dict[str, Any] = {
        "command": records.command,
        "method": "contrastive" if is_contrastive else settings["method"],
        "selector": settings["selector"],
        "questions": len(pools),
        "rotated": any(rollout.shift for pool in pools.values() for rollout in pool),
        "labelled": len(correct),
        "metrics": figures(scored, curve) | benchmark_scores(data, selected) | rates,
        "intervals": {name: accuracy(marked.values())["interval"] for name, marked in scored.items() if marked},
        "coverage": curve,
        "strata": strata(data, correct),
        "cost": {unit: fmean(row[unit] for row in records.predictions.values()) for unit in UNITS},
    }
    summary["cost"]["passes"] = summary["cost"]["layer_applications"] / records.progress.layers
    if correct and any(rollout.repaired for pool in pools.values() for rollout in pool):
        summary["without_repair"] = figures(*headline(without_repair(pools)))
    if not single:
        texts = [[r.text for r in pool] for pool in list(pools.values())[:_DIVERSITY_QUESTIONS] if len(pool) > 1]
        summary["metrics"]["agreement"] = fmean(majority_vote(pool).agreement for pool in pools.values())
        summary["metrics"] |= {"diversity": fmean(map(diversity, texts))} if texts else {}
        summary |= {"tiers": tiers(pools, marks(data, winners(pools))), "paths": paths(data, without_repair(pools))}
    if settings["early_stop"]:
        summary["metrics"]["samples_saved"] = 1 - fmean(map(len, pools.values())) / settings["n"]
    return summary
