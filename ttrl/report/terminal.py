"""Tables and the verdict, printed."""

from pathlib import Path

import rich.box
import rich.console
import rich.table

from ttrl.errors import printable
from ttrl.report.comparison_tables import comparison
from ttrl.report.tables import Table, by_voter, headline
from ttrl.report.verdict import Summary, findings
from ttrl.runs import files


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
    _say(f"\n{summary['verdict']}\nNext: {' '.join(findings(summary).advice)}")
    _say(f"Labels: {labels}\nReport: {folder / files.REPORT}")
    if summary["command"] == "train":
        _say(f"Adapter: {folder / files.ADAPTER}")


def print_comparison(result: Summary, output: Path | None) -> None:
    for table in comparison(result):
        _print_table(table)
    for caveat in result["caveats"]:
        _say(f"\n{caveat}")
    if output:
        _say(f"\nTables and figures: {output}")
