from pathlib import Path

import rich.box
import rich.console
import rich.table

from ttrl.errors import printable
from ttrl.report import tables
from ttrl.report.tables import Summary, Table
from ttrl.runs import files


def _say(text: str) -> None:
    print(printable(text).encode(errors="backslashreplace").decode())


def _print_table(table: Table) -> None:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, name in enumerate(table.header):
        grid.add_column(
            name or (table.title if not number else ""), justify="right" if number else "left", overflow="fold"
        )
    for row in table.rows:
        grid.add_row(*map(printable, row))
    _say(f"\n{table.title}" if table.header[0] else "")
    rich.console.Console(markup=False, emoji=False, highlight=False).print(grid)
    if table.note:
        _say(table.note)


def print_summary(summary: Summary, folder: Path) -> None:
    _print_table(tables.headline(summary))
    _say(f"\n{summary['verdict']}\nLabels: {folder / files.SHEET}\nReport: {folder / files.REPORT}")
    if summary["command"] == "train":
        _say(f"Adapter: {folder / files.ADAPTER}")


def print_comparison(result: Summary, output: Path | None) -> None:
    for table in tables.comparison(result):
        _print_table(table)
    for caveat in result["caveats"]:
        _say(f"\n{caveat}")
    if output:
        _say(f"\nTables and figures: {output}")
