"""The end of every run: the summary, the sheet, the report, W&B and the screen, all from the run folder."""

import json
from collections.abc import Sequence
from itertools import islice
from typing import Any

from ttrl.answers.latex import checker
from ttrl.data.types import Question
from ttrl.errors import UserError
from ttrl.journal import ROLLOUTS
from ttrl.models.adapter_folder import ASKING
from ttrl.models.prompts import Prompter
from ttrl.processes import from_main
from ttrl.report import card, sheet
from ttrl.report.imageclef import submission
from ttrl.report.page import render_page
from ttrl.report.summary import summarise
from ttrl.report.terminal import print_summary
from ttrl.runs import files, tracking
from ttrl.runs.folder import RunFolder
from ttrl.runs.records import read_records
from ttrl.runs.thumbnails import thumbnail_rows


def mark_sampled(run: Any, questions: Sequence[Question]) -> None:
    if len(run.progress.lost) == len(questions):
        raise UserError(f"None of the images can be read any more. {next(iter(run.progress.lost.values()))}")
    run.write(files.THUMBNAILS, files.json_lines(thumbnail_rows(questions)))
    run.commit(sampled=True)


def finish(run: Any, prompter: Prompter | None = None) -> dict[str, Any]:
    """With the `prompter` of a training run, its adapter is made ready to ship."""
    return from_main(lambda: _write_results(run, prompter))


def _write_results(run: RunFolder, prompter: Prompter | None) -> dict[str, Any]:
    records = read_records(run.path)
    summary = summarise(records, checker.failures)
    checker.failures.clear()
    if prompter or (run.path / files.ADAPTER / ASKING).exists():
        card.ship(records, summary, prompter)
    labels = files.write_unless_edited(run.path, files.SHEET, sheet.as_csv(records))
    run.write(files.REPORT, render_page(records, summary))
    if records.settings.get("imageclef"):
        run.write("submission.zip", submission(records))
    run.write(files.SUMMARY, json.dumps(summary, indent=2) + "\n")
    rows = list(islice(run.read(ROLLOUTS), tracking.MAX_TABLE_ROWS))
    tracking.log_results(records.settings["wandb"], summary, rows)
    print_summary(summary, labels)
    return summary | {"output": str(run.path)}
