"""`ttrl compare`."""

import json
from collections.abc import Sequence
from pathlib import Path

from ttrl.errors import UserError
from ttrl.report.compare import compare
from ttrl.report.publish import publish
from ttrl.report.terminal import print_comparison
from ttrl.runs.files import STATE, SUMMARY
from ttrl.runs.records import read_records


def run_comparison(
    paths: Sequence[Path], output: Path | None, as_json: bool = False, failures: dict[str, str] | None = None
) -> None:
    """`failures`, from a sweep, holds the reason for each run that did not finish."""
    found = [inner for path in paths for inner in _runs_in(path)]
    if len(found) < 2 and failures is None:
        raise UserError("Name at least two runs.")
    result = compare(
        [read_records(path) for path in found], failures or {}, must_share=failures is None and found == list(paths)
    )
    if output:
        publish(result, output)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print_comparison(result, output)


def _runs_in(path: Path) -> list[Path]:
    inner = [] if (path / STATE).exists() else sorted(file.parent for file in path.glob(f"*/{SUMMARY}"))
    return inner or [path]
