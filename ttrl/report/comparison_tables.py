"""A comparison of runs as tables of text."""

from pathlib import Path

from ttrl.report.tables import Table, percent, points, span
from ttrl.report.verdict import Summary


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
        + [f"{percent(arm.get('after'))} {'' if 'gain' in arm else span(arm.get('interval'))}".strip()]
        + [points(arm["gain"], arm["gain_interval"]) if "gain" in arm else ""]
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
    header = ["Arm", "Seeds", "Questions", "Model alone", "Vote", "Trained" if is_training else "Accuracy", "Gain"]
    header += ["Training, s", "Updates", "Tokens", "Layers", "Note"]
    note = (
        "Means over seeds, on the questions that the arms share. "
        + "The vote is before training. " * is_training
        + "Each 95% interval covers the questions, and the seeds where there are several."
    )
    return Table("Arms", header, rows, note, last_is_text=True).without_blanks()


def between_arms(result: Summary) -> Table | None:
    rows = [
        [f"{pair['from']} to {pair['to']}", str(pair["seeds"]), points(pair["difference"], pair["interval"])]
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
        [run["run"], percent(run.get("accuracy")), span(run.get("interval"))]
        + [f"{run['calls']:.1f}", f"{run['tokens']:.1f}", f"{run['layer_applications']:.0f}"]
        for run in result["runs"]
    ]
    pairs = [
        [f"{Path(pair['from']).name} to {Path(pair['to']).name}", str(pair["answers_changed"])]
        + (
            [
                str(pair["fixed"]),
                str(pair["broken"]),
                points(pair["difference"], pair["interval"]),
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
