"""A summary as tables of text, for the screen and the page alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import rich.box
import rich.console
import rich.table

from ttrl.errors import printable
from ttrl.report.metrics import SMALL_CELL
from ttrl.report.verdict import Summary
from ttrl.runs import files

_LABELS = {
    "greedy": "Greedy accuracy",
    "majority": "Majority vote",
    "selected": "Selector",
    "without_neighbours": "  without neighbours",
    "alone": "  each question's own pool",
    "benchmark": "The benchmark's own score",
    "within_5%": "Within 5%",
    "within_10%": "Within 10%",
    "unreadable": "Unreadable replies",
    "truncated": "Cut-off replies",
    "agreement": "Agreement with the vote",
    "diversity": "Variety of wording",
    "samples_saved": "Samples saved by stopping early",
}
_METHODS = {"sc": "a vote of several replies", "cot": "one chain of thought", "zero-shot": "one direct reply"}
_METHODS["contrastive"] = "by a contrastive model"
GLOSSARY = {
    "Confidence": "The label's share of the vote. It orders the labels from doubtful to sure, and is no probability.",
    "Vote": "Each question's replies, and by --consult the options' names, a blank picture and look-alike photos.",
    "Greedy": "The model's likeliest reply, with no sampling and no vote.",
    "sc": "Self-consistency: a vote of several replies.",
    "pass@k": "How often at least one of k replies is right.",
    "KL": "How far the adapter has moved the model's probabilities. At 0 it is the starting model.",
    "Variety of wording": "1 - Self-BLEU: how little of each reply's wording recurs in the others.",
    "Fixed, broken": "Wrong before and right after, or the reverse. In an evaluation, before is the first reply.",
}
_PARTS_OF_PHASES = {"guard": "guard, within train", "images": "images, within screen, vote and train"}


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    last_is_text: bool = False

    def without_blanks(self) -> "Table":
        kept = [at for at in range(len(self.header)) if not at or any(row[at] for row in self.rows)]
        rows = [[row[at] for at in kept] for row in self.rows]
        return Table(
            self.title,
            [self.header[at] for at in kept],
            rows,
            self.note,
            self.last_is_text and kept[-1] == len(self.header) - 1,
        )


def percent(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"


def _span(interval: Sequence[float] | None, sign: str = "") -> str:
    return f"[{100 * interval[0]:{sign}.1f}, {100 * interval[1]:{sign}.1f}]" if interval else ""


def _points(difference: float, interval: Sequence[float] | None = None) -> str:
    return f"{100 * difference:+.1f} {_span(interval, '+')}".strip()


def headline(summary: Summary) -> Table:
    return (_before_and_after(summary) if summary["command"] == "train" else _evaluation(summary)).without_blanks()


def _before_and_after(summary: Summary) -> Table:
    before, after, change = summary["before"], summary["after"], summary["change"]
    rows, notes = [], []
    if summary["labelled"]:
        figures = (before["greedy"], before.get("majority"), after["greedy"])
        rows.append(["Accuracy", *map(percent, figures), _points(change["difference"], change["interval"])])
    if summary["labelled"] and (before["unreadable"] or after["unreadable"]):
        rows.append(["  from replies that became readable", "", "", "", _points(change["from_readability"])])
        rows.append(["  from answers that changed", "", "", "", _points(change["from_changed_answers"])])
    if change.get("from_rewording"):
        rows.append(["  from spelling or brevity alone", "", "", "", _points(change["from_rewording"])])
    labels = _LABELS | {"agreement": "Agrees with that vote"}
    shown = [name for name in after if name not in ("greedy", "majority") and (before[name] or after[name])]
    rows += [[labels[name], percent(before[name]), "", percent(after[name]), ""] for name in shown]
    rows.append(["Answers changed", "", "", "", str(change["answers_changed"])])
    if summary["labelled"]:
        rows.append(["  fixed / broken", "", "", "", f"{change['fixed']} / {change['broken']}"])
    if "majority" in after:
        notes.append(f"The labels are the adapter's own wide vote, which gets {percent(after['majority'])}.")
    if summary["left_out"]:
        notes.append(
            f"{summary['left_out']} more were neither trained on nor counted, such as twins of a training image."
        )
    header = ["", "Untrained", "Its vote", "Adapter", "Change"]
    return Table(f"{summary['questions']} {summary['scored_on']} questions", header, rows, " ".join(notes))


def _evaluation(summary: Summary) -> Table:
    metrics, unrepaired = summary["metrics"], summary.get("without_repair", {})
    last = summary["coverage"][-1] if summary["coverage"] else {}
    rows = []
    for name, value in metrics.items():
        if name in ("diversity", "agreement", "pass@1", f"pass@{last.get('k')}") and summary["command"] == "predict":
            continue
        if name in _LABELS or name in ("pass@1", f"pass@{last.get('k')}"):
            rows.append(
                [
                    "Accuracy" if (name, summary["method"]) == ("greedy", "contrastive") else _LABELS.get(name, name),
                    percent(value),
                    _span(summary["intervals"].get(name)),
                    percent(unrepaired.get(name)),
                ]
            )
        if name == f"pass@{last.get('k')}" and last["guessing"]:
            rows.append([f"{name} of blind guessing", percent(last["guessing"]), "", ""])
    cost = summary["cost"]
    note = bool(cost["calls"]) * (
        f"Per question: {cost['calls']:.1f} calls, {cost['tokens']:.1f} tokens, "
        f"{cost['layer_applications']:.0f} layer applications ({cost['passes']:.1f} passes)."
    )
    header = ["", "Value", "95% interval", "Without repair"][: 4 if unrepaired else 3]
    title = f"{summary['questions']} questions, {_METHODS.get(summary['method'], summary['method'])}"
    return Table(title, header, [row[: len(header)] for row in rows], note)


def by_class(summary: Summary) -> Table | None:
    rows = [
        [row["class"], str(row["predicted"]), str(row.get("true", "")), percent(row.get("accuracy"))]
        + [", ".join(f"{name} {count}" for name, count in row.get("mistaken_for", {}).items())]
        for row in summary.get("classes", [])
    ]
    header = ["Class", "Labelled so", "In the key", "Right", "Mistaken for"]
    return Table("Classes", header, rows, last_is_text=True).without_blanks() if rows else None


def by_voter(summary: Summary) -> Table | None:
    rows = [
        [row["voter"], f"{row['weight']:.2f}", percent(row.get("accuracy")), str(row["missing"] or "")]
        for row in summary.get("voters", [])
    ]
    note = "Weights are found without labels." + " On the training questions." * (summary["command"] == "train")
    is_a_vote = sum(row["weight"] > 0 for row in summary.get("voters", [])) > 1 or summary.get("taught_by")
    return (
        Table("Voters", ["Voter", "Weight", "Right", "No vote"], rows, note).without_blanks()
        if rows and is_a_vote
        else None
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
            last_is_text=True,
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
            [[_PARTS_OF_PHASES.get(name, name), f"{s:.1f}"] for name, s in summary["seconds"].items() if s],
        )
    )
    return [table.without_blanks() for table in tables if table.rows]


def by_arm(result: Summary) -> Table:
    def figure(arm: Summary, name: str, form: str) -> str:
        return format(arm[name], form) if name in arm else ""

    rows = [
        [
            arm["arm"],
            str(arm["seeds"]),
            figure(arm, "questions", "d"),
            percent(arm.get("before")),
            percent(arm.get("vote")),
        ]
        + [f"{percent(arm.get('after'))} {'' if 'gain' in arm else _span(arm.get('interval'))}".strip()]
        + [_points(arm["gain"], arm["gain_interval"]) if "gain" in arm else ""]
        + [figure(arm, name, ".0f") for name in ("training_seconds", "updates", "tokens", "layer_applications")]
        + [
            f"{arm['stopped']} stopped early"
            if arm.get("stopped")
            else "No clear change" * (arm.get("p_value", 0) >= 0.05)
        ]
        for arm in result["arms"]
    ]
    rows += [[name, *[""] * 10, f"Did not finish: {reason}"] for name, reason in result["failures"].items()]
    is_training = any("updates" in arm for arm in result["arms"])
    header = ["Arm", "Seeds", "Questions", "Before", "Vote", "After" if is_training else "Accuracy", "Gain"]
    header += ["Training, s", "Updates", "Tokens", "Layers", "Note"]
    note = (
        "Means over seeds, on the questions that the arms share. "
        "Each 95% interval covers the questions, and the seeds where there are several."
    )
    return Table("Arms", header, rows, note, last_is_text=True).without_blanks()


def between_arms(result: Summary) -> Table | None:
    rows = [
        [f"{pair['from']} to {pair['to']}", str(pair["seeds"]), _points(pair["difference"], pair["interval"])]
        for pair in result["arm_pairs"]
    ]
    note = "Paired by seed and by question. The intervals are not corrected for their number."
    return Table("Between arms", ["Arms", "Seeds", "Difference"], rows, note) if rows else None


def comparison(result: Summary) -> list[Table]:
    """Pairs of runs are tested only where no arm has several seeds."""
    if "pairs" not in result or any(arm["seeds"] > 1 for arm in result["arms"]):
        return [by_arm(result), *filter(None, [between_arms(result)])]
    is_plain = not result["failures"] and not any("updates" in arm for arm in result["arms"])
    return _side_by_side(result) if is_plain else [by_arm(result), _side_by_side(result)[1]]


def _side_by_side(result: Summary) -> list[Table]:
    runs = [
        [run["run"], percent(run.get("accuracy")), _span(run.get("interval"))]
        + [f"{run['calls']:.1f}", f"{run['tokens']:.1f}", f"{run['layer_applications']:.0f}"]
        for run in result["runs"]
    ]
    pairs = [
        [f"{Path(pair['from']).name} to {Path(pair['to']).name}", str(pair["answers_changed"])]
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


def _say(text: str) -> None:
    print(printable(text).encode(errors="backslashreplace").decode())


def _print_table(table: Table) -> None:
    console = rich.console.Console(markup=False, emoji=False, highlight=False)
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, name in enumerate(table.header):
        grid.add_column(
            name or (table.title if not number else ""), justify="right" if number else "left", overflow="fold"
        )
    for row in table.rows:
        grid.add_row(*map(printable, row))
    if (
        len(table.header) > 2
        and console.measure(grid, options=console.options.update_width(10**6)).maximum > console.width
    ):
        # Squeezed columns would break names and intervals apart.
        for name, *cells in table.rows:
            named = zip(table.header[1:], cells, strict=True)
            _say("\n".join([f"\n{name}", *(f"  {column}: {cell}" for column, cell in named if cell)]))
    else:
        _say(f"\n{table.title}" if table.header[0] else "")
        console.print(grid)
    if table.note:
        _say(table.note)


def print_summary(summary: Summary, labels: Path) -> None:
    folder = labels.parent
    for table in (by_voter(summary), headline(summary)):
        if table and table.rows:
            _print_table(table)
    _say(f"\n{summary['verdict']}\nLabels: {labels}\nReport: {folder / files.REPORT}")
    if summary["command"] == "train":
        _say(f"Adapter: {folder / files.ADAPTER}")


def print_comparison(result: Summary, output: Path | None) -> None:
    for table in comparison(result):
        _print_table(table)
    for caveat in result["caveats"]:
        _say(f"\n{caveat}")
    if output:
        _say(f"\nTables and figures: {output}")
