"""A summary as tables of text, for the screen and the page alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ttrl.eval.metrics import SMALL_CELL

Summary = Mapping[str, Any]

_LABELS = {
    "greedy": "Greedy accuracy",
    "majority": "Majority vote",
    "selected": "Selector",
    "benchmark": "The benchmark's own score",
    "within_5%": "Within 5%",
    "within_10%": "Within 10%",
    "unreadable": "Unreadable replies",
    "truncated": "Cut-off replies",
    "agreement": "Agreement with the vote",
    "diversity": "1 - Self-BLEU",
    "samples_saved": "Samples saved by stopping early",
}


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


def percent(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"


def _span(interval: Sequence[float] | None, sign: str = "") -> str:
    return f"[{100 * interval[0]:{sign}.1f}, {100 * interval[1]:{sign}.1f}]" if interval else ""


def _points(difference: float, interval: Sequence[float] | None = None) -> str:
    return f"{100 * difference:+.1f} {_span(interval, '+')}".strip()


def headline(summary: Summary) -> Table:
    return _before_and_after(summary) if summary["command"] == "train" else _evaluation(summary)


def _before_and_after(summary: Summary) -> Table:
    before, after, change = summary["before"], summary["after"], summary["change"]
    rows = []
    if summary["labelled"]:
        gain = _points(change["difference"], change["interval"])
        rows.append([_LABELS["greedy"], percent(before["greedy"]), percent(after["greedy"]), gain])
        rows.append(["  from replies that became readable", "", "", _points(change["from_readability"])])
        rows.append(["  from answers that changed", "", "", _points(change["from_changed_answers"])])
    if "majority" in before:
        rows.append(["Base model's majority vote", percent(before["majority"]), "", ""])
    labels = _LABELS | {"agreement": "Agreement with the base vote"}
    rows += [[labels[name], percent(before[name]), percent(after[name]), ""] for name in after if name != "greedy"]
    rows.append(["Answers changed", "", "", str(change["answers_changed"])])
    if summary["labelled"]:
        rows.append(["  fixed / broken", "", "", f"{change['fixed']} / {change['broken']}"])
    note = (
        f"{summary['left_out']} more were left out: they repeat a training image or question."
        if summary["left_out"]
        else ""
    )
    return Table(
        f"{summary['questions']} {summary['scored_on']} questions", ["", "Before", "After", "Change"], rows, note
    )


def _evaluation(summary: Summary) -> Table:
    metrics, unrepaired = summary["metrics"], summary.get("without_repair", {})
    last = summary["coverage"][-1] if summary["coverage"] else {}
    rows = []
    for name, value in metrics.items():
        if name in _LABELS or name in ("pass@1", f"pass@{last.get('k')}"):
            rows.append(
                [
                    _LABELS.get(name, name),
                    percent(value),
                    _span(summary["intervals"].get(name)),
                    percent(unrepaired.get(name)),
                ]
            )
        if name == f"pass@{last.get('k')}" and last["guessing"]:
            rows.append([f"{name} of blind guessing", percent(last["guessing"]), "", ""])
    cost = summary["cost"]
    note = (
        f"Per question: {cost['calls']:.1f} calls, {cost['tokens']:.1f} tokens, "
        f"{cost['layer_applications']:.0f} layer applications ({cost['passes']:.1f} passes)."
    )
    header = ["", "Value", "95% interval", "Without repair"][: 4 if unrepaired else 3]
    return Table(
        f"{summary['questions']} questions, {summary['method']}", header, [row[: len(header)] for row in rows], note
    )


def _shares(rows: Sequence[Summary], label: str, columns: Sequence[str]) -> list[list[str]]:
    return [[str(row[label]), *(percent(row.get(name)) for name in columns)] for row in rows]


def _cell(name: str, cell: Summary) -> list[str]:
    return [name, str(cell["questions"]), percent(cell.get("accuracy")), _span(cell.get("interval"))]


def details(summary: Summary) -> list[Table]:
    counted = ["Questions", "Accuracy", "95% interval"]
    checks = [check["vitals"] | {"step": check["step"]} for check in summary.get("training", {}).get("checks", [])]
    for check in checks:
        if not check["rotated"]:
            check.update(top_letter=None, consistency=None)
    adapted = summary.get("adapted", {})
    trials = summary.get("screen", {}).get("trials", [])
    tables = [
        Table(
            "The training questions",
            ["", "Before", "After"],
            [
                [_LABELS[name], percent(value), percent(adapted["after"][name])]
                for name, value in adapted.get("before", {}).items()
            ],
            "Kept apart from the held-out figures.",
        ),
        Table(
            "The guard's checks",
            ["Step", "Unreadable", "Commonest answer", "Commonest letter", "Consistency"],
            _shares(checks, "step", ["unreadable", "top_answer", "top_letter", "consistency"]),
        ),
        Table(
            "Coverage",
            ["k", "pass@k", "In pool order", "Vote of k", "Guessing"],
            _shares(summary.get("coverage", []), "k", ["unbiased", "in_order", "majority", "guessing"]),
        ),
        Table("Agreement tiers", ["Tier", *counted], [_cell(tier["tier"], tier) for tier in summary.get("tiers", [])]),
        Table(
            "Layer paths",
            ["Path", "Accuracy", "Agrees with the vote", "Unreadable"],
            _shares(summary.get("paths", []), "path", ["accuracy", "agreement", "unreadable"]),
            "As written, before any repair.",
        ),
        Table(
            "The path screen",
            ["Path", "Questions", "Readable", "Agrees", "Verdict"],
            [
                [t["path"], str(t["questions"]), percent(t["readable"]), percent(t["agreement"]), t["verdict"]]
                for t in trials
            ],
            "Agreement is with the standard path.",
        ),
    ]
    for column, cells in summary["strata"].items():
        rows = [_cell(value + " *" * cell["small"], cell) for value, cell in cells.items()]
        note = f"* Fewer than {SMALL_CELL} questions." if any(cell["small"] for cell in cells.values()) else ""
        tables.append(Table(f"Accuracy by {column}", [column, *counted], rows, note))
    tables.append(
        Table(
            "Time",
            ["Phase", "Seconds"],
            [[name.replace("guard", "guard, within train"), f"{s:.1f}"] for name, s in summary["seconds"].items() if s],
        )
    )
    return [table for table in tables if table.rows]


def comparison(result: Summary) -> list[Table]:
    number = {run["run"]: str(at) for at, run in enumerate(result["runs"], start=1)}
    runs = [
        [f"{number[run['run']]}. {run['run']}", percent(run.get("accuracy")), _span(run.get("interval"))]
        + [f"{run['calls']:.1f}", f"{run['tokens']:.1f}", f"{run['layer_applications']:.0f}"]
        for run in result["runs"]
    ]
    pairs = [
        [f"{number[pair['from']]} to {number[pair['to']]}", str(pair["answers_changed"])]
        + (
            [
                str(pair["fixed"]),
                str(pair["broken"]),
                _points(pair["difference"], pair["interval"]),
                f"{pair['p_bonferroni']:.3g}",
            ]
            if result["labelled"]
            else [""] * 4
        )
        for pair in result["pairs"]
    ]
    return [
        Table(
            f"{result['questions']} shared questions",
            ["Run", "Accuracy", "95% interval", "Calls", "Tokens", "Layers"],
            runs,
            "Costs are per question.",
        ),
        Table(
            "Paired",
            ["Runs", "Changed", "Corrections", "Regressions", "Difference", "p"],
            pairs,
            f"McNemar's exact test, with Bonferroni's correction for {len(pairs)} comparison(s).",
        ),
    ]
