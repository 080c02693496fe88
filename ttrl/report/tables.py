"""A summary as tables of text, for the screen and the page alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from ttrl.report.metrics import SMALL_CELL
from ttrl.report.verdict import Summary, labelled_by

_LABELS = {
    "greedy": "The model alone",
    "majority": "The majority of its replies",
    "selected": "The selector",
    "without_neighbours": "The vote without look-alikes",
    "alone": "The model alone",
    "benchmark": "The benchmark's own score",
    "within_5%": "Within 5%",
    "within_10%": "Within 10%",
    "unreadable": "Unreadable replies",
    "truncated": "Cut-off replies",
    "agreement": "Replies that agree with their majority",
    "diversity": "Variety of wording",
    "samples_saved": "Samples saved by stopping early",
}
_MEANINGS = {
    "greedy": "The model alone is its likeliest reply.",
    "alone": "The model alone is its likeliest answer. The vote adds the other voters.",
    "pass@1": "pass@k is how often at least one of k replies is right.",
    "unreadable": "An unreadable reply commits to no answer.",
    "truncated": "A cut-off reply reached --max_new_tokens.",
    "diversity": "Variety is 1 - Self-BLEU: how little of a reply recurs in the others.",
}
VOTERS = {  # as a reader knows each, and what it does
    "pool": ("the model", "The model votes as it was asked, in each order of any list."),
    "names": ("names", "Names score each option as the reply, with no list shown."),
    "caption": ("captions", "Captions score it as the end of “A photo of”."),
    "wordings": ("wordings", "Wordings put the question in three other ways."),
    "neighbours": ("look-alikes", "Look-alikes are the photos most like it."),
}
_MOST_CONFUSIONS = 3
_COUNTED = ("Questions", "Right", "95% interval")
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


def span(interval: Sequence[float] | None, sign: str = "") -> str:
    return f"[{100 * interval[0]:{sign}.1f}, {100 * interval[1]:{sign}.1f}]" if interval else ""


def points(difference: float, interval: Sequence[float] | None = None) -> str:
    return f"{100 * difference:+.1f} {span(interval, '+')}".strip()


def headline(summary: Summary) -> Table:
    return (_before_and_after(summary) if summary["command"] == "train" else _evaluation(summary)).without_blanks()


def _before_and_after(summary: Summary) -> Table:
    before, after, change = summary["before"], summary["after"], summary["change"]
    rows, notes = [], ["Before is the model alone, and after is the trained model."]

    def row(title: str, name: str, difference: str = "") -> None:
        if before.get(name) or after.get(name) or difference:
            rows.append([title, percent(before.get(name)), percent(after.get(name)), difference])

    if summary["labelled"]:
        row("Right by itself", "greedy", points(change["difference"], change["interval"]))
        notes.append("The change is in points, with its 95% interval.")
    if summary["labelled"] and (before["unreadable"] or after["unreadable"]):
        row("  from replies that became readable", "", points(change["from_readability"]))
        row("  from answers that changed", "", points(change["from_changed_answers"]))
    if change.get("from_rewording"):
        row("  from spelling or brevity alone", "", points(change["from_rewording"]))
    has_voters = summary["consult"] != "none" or "taught_by" in summary
    row("Right with the vote" if has_voters else "Right by majority of replies", "majority")
    row("Answers as the first vote did", "agreement")
    for name in (name for name in after if name not in ("greedy", "majority", "agreement")):
        row(_LABELS[name], name)
    row("Answers changed", "", str(change["answers_changed"]))
    if summary["labelled"]:
        row("  fixed / broken", "", f"{change['fixed']} / {change['broken']}")
    notes += ["The first vote, held before training, is what it learnt from."] * ("agreement" in before)
    notes += [_MEANINGS[name] for name in ("unreadable", "truncated") if before[name] or after[name]]
    if left_out := summary["left_out"]:
        notes.append(f"{left_out} more were neither trained on nor counted, such as twins of a training image.")
    title = f"{summary['questions']} {summary['scored_on']} questions"
    return Table(title, ["", "Before", "After", "Change"], rows, " ".join(notes))


def _evaluation(summary: Summary) -> Table:
    metrics, is_research, is_voted = (
        summary["metrics"],
        summary["command"] == "eval",
        labelled_by(summary) == "the vote",
    )
    unrepaired = {} if is_voted else summary.get("without_repair", {})  # it is of the replies, not of the vote
    last = summary["coverage"][-1] if summary["coverage"] else {}
    labels = _LABELS | ({"majority": "The vote"} if is_voted else {})
    labels |= (
        {"without_neighbours": "The vote without look-alikes or your answers"} if summary.get("answers_learnt") else {}
    )
    labels |= {"alone": "The model alone, in several orders"} if summary.get("rotated") else {}
    labels |= {name: name for name in ("pass@1", f"pass@{last.get('k')}")}
    wanted = [name for name in metrics if name in labels and (metrics[name] or name not in ("unreadable", "truncated"))]
    shown = [name for name in wanted if is_research or not name.startswith(("diversity", "agreement", "pass@"))]
    # Under the heading "Right", these two would read as accuracies.
    rates = [name for name in shown if name in ("unreadable", "truncated") and summary["labelled"] and not is_research]
    rows = []
    for name in (name for name in shown if name not in rates):
        rows.append(
            [labels[name], percent(metrics[name]), span(summary["intervals"].get(name)), percent(unrepaired.get(name))]
        )
        if name == f"pass@{last.get('k')}" and last["guessing"]:
            rows.append([f"{name} of blind guessing", percent(last["guessing"]), "", ""])
    notes = [_MEANINGS[name] for name in shown if name in _MEANINGS]
    notes += [f"{labels[name]}: {percent(metrics[name])}." for name in rates]
    notes += ["Repair makes an unreadable reply commit."] * bool(unrepaired)
    if is_research:
        cost = summary["cost"]
        notes.append(
            f"A question cost {cost['calls']:.1f} calls, {cost['tokens']:.1f} tokens and "
            f"{cost['layer_applications']:.0f} layer applications ({cost['passes']:.1f} passes)."
        )
    header = ["", "Share" if is_research or not summary["labelled"] else "Right", "95% interval", "Without repair"]
    return Table(f"{summary['questions']} questions", header, rows, " ".join(notes))


def by_class(summary: Summary) -> Table | None:
    def confusions(row: Summary) -> str:
        mistaken = list(row.get("mistaken_for", {}).items())
        named = [f"{name} {count}" for name, count in mistaken[:_MOST_CONFUSIONS]]
        rest = sum(count for _, count in mistaken[_MOST_CONFUSIONS:])
        return ", ".join(named + [f"others {rest}"] * bool(rest))

    classes = sorted(summary.get("classes", []), key=lambda row: row.get("accuracy", 2))
    rows = [
        [row["class"], str(row["predicted"]), str(row.get("true", "")), percent(row.get("accuracy")), confusions(row)]
        for row in classes
    ]
    title = f"Labels by class, on all {sum(row['predicted'] for row in classes)} photos"
    note = "Found is the share of a class's photos in the answer key that got its label. The worst is first."
    header = ["Class", "Labelled so", "In the key", "Found", "Mistaken for"]
    return Table(title, header, rows, note * bool(summary["labelled"]), True).without_blanks() if rows else None


def voter_name(voter: str) -> str:
    return VOTERS[voter][0] if voter in VOTERS else voter


def by_voter(summary: Summary) -> Table | None:
    voters = summary.get("voters", [])
    if sum(row["weight"] > 0 for row in voters) < 2 and not summary.get("taught_by"):
        return None
    rows = [
        [voter_name(row["voter"]), f"{row['weight']:.2f}", percent(row.get("accuracy")), str(row["missing"] or "")]
        for row in voters
    ]
    count = max((row["votes"] + row["missing"] for row in voters), default=0)
    title = f"The first vote, on {count} training" if summary["command"] == "train" else f"The vote, on {count}"
    note = "".join(f"{VOTERS[row['voter']][1]} " for row in voters if row["voter"] in VOTERS)
    note += "A weight is how much a voter counts, and is found without answers."
    note += " Right is for its own choice." * any("accuracy" in row for row in voters)
    header = ["Voter", "Weight", "Right", "Gave no vote"]
    return Table(f"{title} questions", header, rows, note).without_blanks() if rows else None


def _shares(rows: Sequence[Summary], label: str, columns: Sequence[str]) -> list[list[str]]:
    return [[str(row[label]), *(percent(row.get(name)) for name in columns)] for row in rows]


def _cell(name: str, cell: Summary) -> list[str]:
    return [name, str(cell["questions"]), percent(cell.get("accuracy")), span(cell.get("interval"))]


def by_column(summary: Summary) -> list[Table]:
    tables, whose = [], "The trained model" if summary["command"] == "train" else "The labels"
    for column, cells in summary["strata"].items():
        rows = [_cell(value + " *" * cell["small"], cell) for value, cell in cells.items()]
        note = f"* Fewer than {SMALL_CELL} questions." if any(cell["small"] for cell in cells.values()) else ""
        where = f", on the {summary['scored_on']} questions" if "scored_on" in summary else ""
        tables.append(Table(f"{whose} by {column}{where}", [column, *_COUNTED], rows, note))
    return tables


def details(summary: Summary) -> list[Table]:
    """What bears on this run."""
    checks = [check["vitals"] | {"step": check["step"]} for check in summary.get("training", {}).get("checks", [])]
    for check in checks:
        if not check["rotated"]:
            check.update(top_letter=None, consistency=None)
    adapted, trials = summary.get("adapted", {}), summary.get("screen", {}).get("trials", [])
    research, paths = summary if summary["command"] == "eval" else {}, summary.get("paths", [])
    tables = [
        Table(
            "The training questions",
            ["", "Before", "After"],
            [
                [(_LABELS | {"greedy": "Right by itself"})[name], percent(value), percent(adapted["after"][name])]
                for name, value in adapted.get("before", {}).items()
                if value or adapted["after"][name]
            ],
            "The model alone and the trained model. These are kept apart from the held-out figures.",
        ),
        Table(
            "The guard's checks, on up to 32 training questions",
            ["Step", "Unreadable", "Commonest answer", "Commonest letter", "Consistency"],
            _shares(checks, "step", ["unreadable", "top_answer", "top_letter", "consistency"]),
            "Signs of a collapse: the share of replies that commit to no answer, and of those that give the commonest."
            + " Consistency is how often other orders of the options give one answer."
            * any(c["rotated"] for c in checks),
        ),
        Table(
            "Coverage",
            ["k", "pass@k", "Of the first k", "Majority of k", "Guessing"],
            _shares(research.get("coverage", []), "k", ["unbiased", "in_order", "majority", "guessing"]),
            "How often one of k replies is right: of any k, and of the first k. Guessing is that for blind guesses.",
        ),
        Table(
            "How far the replies agree",
            ["Agreement", *_COUNTED],
            [_cell(tier["tier"], tier) for tier in research.get("tiers", [])],
            "Strong is three replies in four, and moderate five in eight. Right is for their majority.",
        ),
        Table(
            "Layer paths",
            ["Path", "Right", "Agrees with the majority", "Unreadable"],
            _shares(paths if paths[1:] else [], "path", ["accuracy", "agreement", "unreadable"]),
            "6:8x2 runs layers 6 to 8 twice. Replies are counted as written, before any repair.",
        ),
        Table(
            "The path screen",
            ["Path", "Questions", "Readable", "Agrees", "Verdict"],
            [
                [t["path"], str(t["questions"]), percent(t["readable"]), percent(t["agreement"]), t["verdict"]]
                for t in trials
            ],
            "Each path was tried on a few questions. Agrees is with the standard path.",
            last_is_text=True,
        ),
    ]
    tables.append(
        Table(
            "Time",
            ["Phase", "Seconds"],
            [[_PARTS_OF_PHASES.get(name, name), f"{s:.1f}"] for name, s in summary["seconds"].items() if s],
        )
    )
    return [table.without_blanks() for table in tables if table.rows]
