from pathlib import Path

import rich.box
import rich.console
import rich.table

from ttrl.report import tables
from ttrl.report.tables import Summary, Table


def _console() -> rich.console.Console:
    return rich.console.Console(markup=False, emoji=False, highlight=False)


def _print_table(table: Table) -> None:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, name in enumerate(table.header):
        grid.add_column(
            name or (table.title if not number else ""), justify="right" if number else "left", overflow="fold"
        )
    for row in table.rows:
        grid.add_row(*row)
    print(f"\n{table.title}" if table.header[0] else "")
    _console().print(grid)
    if table.note:
        print(table.note)


def print_summary(summary: Summary, folder: Path) -> None:
    _print_table(tables.headline(summary))
    print(f"\n{summary['verdict']}\nReport: {folder / 'report.html'}")
    if summary["command"] == "train":
        print(f"Adapter: {folder / 'adapter'}")


def print_comparison(result: Summary) -> None:
    for table in tables.comparison(result):
        _print_table(table)
