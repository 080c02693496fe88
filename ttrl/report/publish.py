"""A comparison as files for a paper."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ttrl.report.comparison_tables import between_arms, by_arm
from ttrl.report.sheet import write_csv
from ttrl.report.tables import Table
from ttrl.report.verdict import Summary
from ttrl.runs.files import write_unless_edited

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"} | {c: f"\\{c}" for c in "&%$#_{}"}


def publish(result: Summary, folder: Path) -> None:
    table = by_arm(result)
    folder.mkdir(parents=True, exist_ok=True)
    notes = [table.note, *result["caveats"]]
    write_unless_edited(folder, "comparison.json", json.dumps(result, indent=2) + "\n")
    text = _markdown(table) + "".join(f"\n{_in_markdown(note)}\n" for note in notes)
    if pairs := between_arms(result):
        text += f"\n{_markdown(pairs)}\n{pairs.note}\n"
    write_unless_edited(folder, "comparison.md", text)
    write_unless_edited(folder, "comparison.tex", _latex(table))
    write_unless_edited(folder, "comparison.csv", write_csv(_numbers(result)))
    for name, draw, arms in (
        ("gain", _draw_gains, [arm for arm in result["arms"] if "gain" in arm]),
        ("coverage", _draw_coverage, [arm for arm in result["arms"] if arm.get("coverage")]),
    ):
        if arms:
            figure = draw(arms)
            for suffix in ("png", "pdf"):
                figure.savefig(folder / f"{name}.{suffix}", dpi=200, bbox_inches="tight")


def _in_markdown(text: str) -> str:
    return re.sub(r"([\\`*_<>|$&]|\](?=[(\[]))", r"\\\1", " ".join(text.split()))


def _markdown(table: Table) -> str:
    header, *rows = (f"| {' | '.join(map(_in_markdown, row))} |\n" for row in (table.header, *table.rows))
    return f"{header}|---|{'--:|' * (len(table.header) - 1)}\n{''.join(rows)}"


def _latex(table: Table) -> str:
    def line(row: Sequence[str]) -> str:  # the braces keep a leading [ or * from joining the line break before it
        return "{}" + " & ".join("".join(_LATEX.get(c, c) for c in " ".join(cell.split())) for cell in row) + " \\\\\n"

    return (
        f"% Needs booktabs.\n\\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}\n\\toprule\n{line(table.header)}"
        f"\\midrule\n{''.join(map(line, table.rows))}\\bottomrule\n\\end{{tabular}}\n"
    )


def _numbers(result: Summary) -> list[list[str]]:
    rows = []
    for arm in result["arms"]:
        row = {name: value for name, value in arm.items() if isinstance(value, str | int | float)}
        for name, column in (("interval", "after"), ("gain_interval", "gain")):
            row |= dict(zip((f"{column}_low", f"{column}_high"), arm.get(name, ()), strict=False))
        rows.append(row)
    rows += [{"arm": name, "failed": reason} for name, reason in result["failures"].items()]
    header = list(dict.fromkeys(name for row in rows for name in row))
    return [
        header,
        *([f"{v:.4f}" if isinstance(v := row.get(n, ""), float) else str(v) for n in header] for row in rows),
    ]


def _axes(width: float, height: float, columns: int = 1) -> tuple[Any, Any]:
    from matplotlib.figure import Figure  # no pyplot: it would open a window, or change the caller's backend

    figure = Figure((width, height))
    return figure, figure.subplots(1, columns, sharey=True)


def _plain(label: str) -> str:
    return label.replace("$", r"\$")


def _draw_gains(arms: Sequence[Summary]) -> Any:
    figure, axes = _axes(5.5, 0.9 + 0.4 * len(arms))
    for at, arm in enumerate(arms):
        axes.plot([100 * end for end in arm["gain_interval"]], [at, at], color="C0")
        axes.plot([100 * gain for gain in arm["gain_by_seed"]], [at] * arm["seeds"], "|", color="0.4", markersize=9)
        axes.plot(100 * arm["gain"], at, "o", color="C0")
    axes.axvline(0, color="0.6", linestyle=":")
    axes.set_yticks(range(len(arms)), [_plain(arm["arm"]) for arm in arms])
    axes.set(xlabel="Held-out gain in points: mean, 95% interval and seeds", ylim=(len(arms) - 0.5, -0.5))
    return figure


def _draw_coverage(arms: Sequence[Summary]) -> Any:
    figure, panels = _axes(9, 3.4, 2)
    for axes, name, title in zip(panels, ("majority", "unbiased"), ("Majority of k replies", "pass@k"), strict=True):
        for number, arm in enumerate(arms):
            curve, colour = arm["coverage"], f"C{number}"
            costs = [point["passes"] for point in curve]
            axes.plot(costs, [100 * point[name] for point in curve], ".-", color=colour, label=_plain(arm["arm"]))
            guesses = [100 * (point if name == "unbiased" else curve[0])["guessing"] for point in curve]
            axes.plot(costs, guesses, ":", color=colour)
        axes.set(title=title, xlabel="Decoder passes for each question", ylim=(0, 100))
    panels[0].set_ylabel("Right, in % (dotted: blind guessing)")
    panels[1].legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
    return figure
