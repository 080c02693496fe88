"""Plans a command's run and carries it out. The command line and sweeps both come through here."""

from pathlib import Path
from typing import Any

from ttrl.commands.evaluate import run_evaluation
from ttrl.commands.parsing import Settings
from ttrl.commands.plan import Plan, plan_evaluation, plan_training
from ttrl.commands.run import identity_of, is_sampled
from ttrl.commands.sources import InMemory
from ttrl.errors import UserError
from ttrl.models.adapter_folder import read_object
from ttrl.processes import from_main
from ttrl.report.verdict import failure
from ttrl.runs.files import SUMMARY
from ttrl.runs.state import read_state, refuse_changes


def run_or_fail(command: Any, given: Settings, sweep: str | None = None) -> None:
    """A `sweep` leaves a finished run alone, if it was made from what the sweep has now."""
    if command == "train":
        from ttrl.commands.train import run_training  # TRL takes seconds to import

        training, recipe = plan_training(given, InMemory())
        summary = sweep and _finished(training) or run_training(training, recipe, sweep)
    else:
        plan = plan_evaluation(command, given, InMemory())
        summary = sweep and _finished(plan) or run_evaluation(plan, group=sweep)[1]
    if reason := failure(summary):
        raise UserError(reason)


def _finished(plan: Plan[Any]) -> dict[str, Any] | None:
    folder = Path(plan.config.output)
    if not from_main((folder / SUMMARY).exists):
        return None
    refuse_changes(folder, (state := read_state(folder)).identity, identity_of(plan))
    return read_object(folder / SUMMARY) if is_sampled(plan, state.notes) else None
