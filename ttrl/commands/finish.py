"""The end of every run: the summary, the report, W&B and the table on the screen, all from the run folder."""

import json
from itertools import islice
from typing import Any

from ttrl.answers.latex import checker
from ttrl.eval.gains import summarise_training
from ttrl.eval.imageclef import submission
from ttrl.eval.metrics import summarise_evaluation
from ttrl.processes import from_main
from ttrl.report.page import render_page
from ttrl.report.terminal import print_summary
from ttrl.report.verdict import verdict
from ttrl.runs import folder, tracking
from ttrl.runs.folder import RunFolder
from ttrl.runs.records import read_lines, read_records

_PHASES = ("load", "screen", "rollouts", "train")


def finish(run: RunFolder) -> dict[str, Any]:
    return from_main(lambda: _write_results(run))


def _write_results(run: RunFolder) -> dict[str, Any]:
    records = read_records(run.path)
    summary = (summarise_training if records.command == "train" else summarise_evaluation)(records)
    summary |= {name: records.notes[name] for name in ("screen", "preflight", "rescored_from") if name in records.notes}
    summary["seconds"] = dict.fromkeys(_PHASES, 0.0) | run.state["seconds"]
    if checker.failures:
        summary["latex_failures"] = dict(checker.failures)
        checker.failures.clear()
    summary = json.loads(json.dumps({"format": summary["format"], "verdict": verdict(summary)} | summary))

    run.write(folder.REPORT, render_page(records, summary))
    run.write(folder.SUMMARY, json.dumps(summary, indent=2) + "\n")
    if records.settings.get("imageclef"):
        run.write("submission.zip", submission(records))
    rows = list(islice(read_lines(run.path / folder.ROLLOUTS), tracking.MAX_TABLE_ROWS))
    tracking.log_results(records.settings["wandb"], summary, rows)
    print_summary(summary, run.path)
    return summary | {"output": str(run.path)}
