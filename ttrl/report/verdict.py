"""What a run showed, in a few plain sentences."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ttrl.data.formats.cells import some_of
from ttrl.rewards.panel import TEACHER

Summary = Mapping[str, Any]

MANY_CUT_OFF = 0.2
_WORTH_SAYING = 0.02
_NAMED_LOST, _MANY_LOST = 3, 0.05
_LEFT_OUT = "left out for an image that could not be read"


class Findings(NamedTuple):
    """The sentences that answer each of a reader's questions."""

    labels: list[str]  # can I use them?
    training: list[str]  # did it help?
    advice: list[str]  # what should I check next?
    errors: list[str]  # where does it go wrong?


def findings(summary: Summary) -> Findings:
    labels = ["This is the demo, on generated shapes."] * summary["demo"] + _labels(summary)
    labels += _checks(summary["checks"]) if "checks" in summary and not summary["labelled"] else []
    labels += _outside_help(summary)
    if "metric" in summary:
        labels.append(f"Open answers are scored by the {summary['metric']} metric.")
    if summary.get("key_from_answers"):
        labels.append("The answer key is the answers that you gave.")
    sides = [summary["before"], summary["after"]] if summary["command"] == "train" else [summary["metrics"]]
    if (cut_off := max(side.get("truncated", 0) for side in sides)) >= MANY_CUT_OFF:
        labels.append(f"{cut_off:.0%} of the replies were cut off, so this also measures --max_new_tokens.")
    if failures := summary.get("latex_failures"):
        labels.append(f"{sum(failures.values())} LaTeX comparisons failed or timed out, and counted as not equal.")
    if lost := summary.get("lost"):
        labels.append(f"{len(lost)} {_LEFT_OUT}: {some_of(list(lost), _NAMED_LOST)}.")
    return Findings(
        labels, _training(summary) if summary["command"] == "train" else [], _advice(summary), _errors(summary)
    )


def verdict(summary: Summary) -> str:
    """A run's outcome comes first, and the names of files last."""
    found = findings(summary)
    return " ".join(found.training + found.labels)


def _advice(summary: Summary) -> list[str]:
    sentences = []
    if not summary["labelled"] and "accuracy" not in summary.get("checks", {}):
        sentences.append("Answer about 40 questions in the report's Check view, to learn how good the labels are.")
    if summary.get("training", {}).get("stopped"):
        sentences.append("Train again with a lower --learning_rate, or with a --teacher.")
    before, after = summary.get("before", {}), summary.get("after", {})
    if before.get("majority", 0) > after.get("majority", after.get("greedy", 1)) + _WORTH_SAYING:
        sentences.append("For labels, run ttrl predict without the adapter: the vote before training did better.")
    return [*sentences, "Look at the least sure labels first."]


def _errors(summary: Summary) -> list[str]:
    missed = [row for row in summary.get("classes", ()) if row.get("mistaken_for")]
    if worst := max(missed, key=lambda row: row["true"] * (1 - row["accuracy"]), default=None):
        other, count = next(iter(worst["mistaken_for"].items()))
        return [
            f"The class missed most often is {worst['class']}: {count} of its {worst['true']} were labelled {other}."
        ]
    if summary["labelled"]:
        return ["The filter “wrong”, below, lists every label that differs from the answer key."]
    return ["Without an answer key, errors cannot be counted. They are likeliest where the voters disagree."]


def _outside_help(summary: Summary) -> list[str]:
    helpers, sentences = summary.get("taught_by", []), []
    taught = helpers if summary["command"] == "train" else summary.get("inherited", [])
    if taught:
        sentences.append(f"The adapter was taught by {' and '.join(taught)}, so this is not label-free.")
    if heard := [helper for helper in helpers if helper not in taught]:
        sentences.append(f"The vote had help from {' and '.join(heard)}.")
    for voter in summary.get("voters", ()):
        if voter["voter"].startswith(TEACHER) and voter["missing"]:
            sentences.append(f"{voter['missing']} questions had no vote from {voter['voter'].partition(': ')[2]}.")
    if summary.get("answers_learnt"):
        sentences.append("Your answers corrected the other labels. Each answered photo is scored without its own.")
    if strangers := summary.get("strangers"):
        sentences.append(f"{strangers} photos seem to be of no listed class.")
    return sentences


def failure(summary: Summary) -> str | None:
    """Why a run that came to its end is still no success."""
    if summary.get("training", {}).get("failed"):
        return f"Training failed: {summary['training']['stopped']}."
    lost = len(summary.get("lost", ()))
    if lost > 1 and lost > _MANY_LOST * (lost + summary["questions"]):
        return f"{lost} questions have no answer, as their images could not be read. --resume tries them again."
    return None


def without_file_names(verdict: str) -> str:
    """Fit to be published."""
    return re.sub(f"({_LEFT_OUT}): .*", r"\1.", verdict, flags=re.DOTALL)


def _points(difference: float, interval: Sequence[float]) -> str:
    return f"{100 * difference:+.1f} points (95% interval {100 * interval[0]:+.1f} to {100 * interval[1]:+.1f})"


def _outcome(interval: Sequence[float], is_significant: bool = True) -> str:
    if is_significant and (interval[0] > 0 or interval[1] < 0):
        return "Training helped" if interval[0] > 0 else "Training made the model worse"
    return "No clear change"


def _training(summary: Summary) -> list[str]:
    change, training, sentences = summary["change"], summary["training"], []
    if summary["control"]:
        sentences.append(f"Control run: {summary['control_because']}.")
    if training["stopped"]:
        kept = f"is from step {training['kept_step']}" if training["kept_step"] else "leaves the model as it began"
        opening = "Training failed after" if training["failed"] else "The guard stopped training at"
        sentences.append(f"{opening} step {training['steps']}: {training['stopped']}. The adapter {kept}.")
    elif not training["updates"]:
        sentences.append("No group carried any signal, so the adapter leaves the model as it began.")
    where = "held-out questions" if summary["scored_on"] == "held-out" else "training questions (none were held out)"
    if not summary["labelled"]:
        sentences.append(
            f"Training changed the model's answer on {change['answers_changed']} of {summary['questions']} {where}."
        )
        if not (gain := summary.get("checks", {}).get("gain")):
            return [*sentences, "Without an answer key, no gain can be claimed."]
        opening = _outcome(gain["interval"]) if summary["checks"]["drawn_by_ttrl"] else "Training's gain"
        evidence = f"from your answers to {gain['checked']} of those {gain['changed']}"
        return [*sentences, f"{opening}: {_points(gain['difference'], gain['interval'])}, {evidence}."]
    if training["failed"] and not training["kept_step"]:
        return sentences
    before, after = summary["before"], summary["after"]
    sentences.append(
        f"{_outcome(change['interval'], change['p_value'] < 0.05)}: on {summary['labelled']} {where}, the model alone "
        f"gets {before['greedy']:.1%} right and the trained model {after['greedy']:.1%}, "
        f"{_points(change['difference'], change['interval'])}."
    )
    if reworded := change.get("from_rewording"):
        sentences.append(f"Of that, {100 * reworded:+.1f} came from spelling or brevity alone.")
    return sentences


def _checks(checks: Summary) -> list[str]:
    sentences = [f"You gave {checks['answers']} answers, and {checks['corrected']} of them changed a label."]
    if "accuracy" in checks:
        low, high = checks["interval"]
        how = "drawn at random" if checks["drawn_by_ttrl"] else "of them"
        sentences.append(
            f"On {checks['sampled']} {how}, the labels were {checks['accuracy']:.1%} right "
            f"(95% interval {low:.1%} to {high:.1%})."
        )
    if "accuracy_uncorrected" in checks:
        sentences.append(f"Before your answers, they were {checks['accuracy_uncorrected']:.1%} right.")
    gain = checks.get("gain")
    if "accuracy" not in checks and not gain and checks["trained_on"]:
        sentences.append("The adapter was trained on them, so they give no accuracy. Check some more in the report.")
    elif "accuracy" not in checks and not gain:
        sentences.append("None was drawn at random, so they give no accuracy. Use the report's Check view for that.")
    elif not checks["drawn_by_ttrl"]:
        sentences.append("That holds for the rest only if you chose these at random; the report's Check view does.")
    if checks["could_not_tell"]:
        sentences.append(
            f"{checks['could_not_tell']} more were drawn and have no answer, so the accuracy leaves them out."
        )
    if checks["after_a_gap"]:
        sentences.append(f"{checks['after_a_gap']} do not count yet: Check has a photo to ask before them.")
    return sentences


def _labels(summary: Summary) -> list[str]:
    """What made them, and how often they are right."""
    if summary["command"] == "train":
        before, after, where = summary["before"], summary["after"], f"{summary['scored_on']} questions"
        name = "majority" if summary["labels_voted"] else "greedy"
        maker = "the vote of the trained model" if summary["labels_voted"] else "the trained model"
        figure = f": {after[name]:.1%} right on {summary['labelled']} {where}" if name in after else ""
        vote = [f"Before training, the vote got {before['majority']:.1%} on the same."] if "majority" in before else []
        return [f"The labels are from {maker}{figure}.", *vote]
    metrics, maker = summary["metrics"], labelled_by(summary)
    if not summary["labelled"]:
        unknown = "" if "checks" in summary else " With no answer key, their accuracy is unknown."
        return [f"The {summary['questions']} labels are from {maker}.{unknown}"]
    name = next(name for name in ("selected", "majority", "greedy") if name in metrics)
    low, high = summary["intervals"][name]
    sentences = [
        f"The labels are from {maker}: {metrics[name]:.1%} right on {summary['labelled']} questions "
        f"(95% interval {low:.1%} to {high:.1%})."
    ]
    if "alone" in metrics:
        orders = ", over several orders of the options," * summary.get("rotated", False)
        sentences.append(f"The model alone{orders} gets {metrics['alone']:.1%} on the same.")
    if len(summary["coverage"]) > 1 and summary["command"] == "eval":
        last = summary["coverage"][-1]
        guessing = f", where blind guessing reaches {last['guessing']:.1%}" if last["guessing"] else ""
        sentences.append(f"pass@{last['k']} is {last['unbiased']:.1%}{guessing}.")
    return sentences


def labelled_by(summary: Summary) -> str:
    """For a run that did not train."""
    if summary["consult"] != "none" or any(row["voter"].startswith(TEACHER) for row in summary.get("voters", ())):
        return "the vote"
    if summary["selector"] != "majority":
        return f"the {summary['selector']} selector"
    return "the majority of the model's replies" if "agreement" in summary["metrics"] else "the model alone"
