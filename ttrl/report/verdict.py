"""What a run showed, in a few plain sentences."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ttrl.data.formats.cells import some_of
from ttrl.rewards.voters import TEACHER

Summary = Mapping[str, Any]

MANY_CUT_OFF = 0.2
_NAMED_LOST, _MANY_LOST = 3, 0.05
_LEFT_OUT = "left out for an image that could not be read"


def verdict(summary: Summary) -> str:
    is_training = summary["command"] == "train"
    sentences = ["This is the demo, on generated shapes."] * summary["demo"]
    sentences += _training(summary) if is_training else _evaluation(summary)
    sentences += _outside_help(summary)
    if "metric" in summary:
        sentences.append(f"Open answers are scored by the {summary['metric']} metric.")
    if summary.get("key_from_answers"):
        sentences.append("The answer key is the answers that you gave.")
    sides = [summary["before"], summary["after"]] if is_training else [summary["metrics"]]
    if (cut_off := max(side.get("truncated", 0) for side in sides)) >= MANY_CUT_OFF:
        sentences.append(f"{cut_off:.0%} of the replies were cut off, so this also measures --max_new_tokens.")
    if failures := summary.get("latex_failures"):
        sentences.append(f"{sum(failures.values())} LaTeX comparisons failed or timed out, and counted as not equal.")
    if lost := summary.get("lost"):
        sentences.append(f"{len(lost)} {_LEFT_OUT}: {some_of(list(lost), _NAMED_LOST)}.")
    return " ".join(sentences)


def _outside_help(summary: Summary) -> list[str]:
    helpers, sentences = summary.get("taught_by", []), []
    taught = helpers if summary["command"] == "train" else summary.get("inherited", [])
    if taught:
        sentences.append(f"The adapter was taught by {' and '.join(taught)}, so this is not label-free.")
    if heard := [helper for helper in helpers if helper not in taught]:
        sentences.append(f"The vote heard {' and '.join(heard)}.")
    for voter in summary.get("voters", ()):
        if voter["voter"].startswith(TEACHER) and voter["missing"]:
            sentences.append(f"{voter['missing']} questions had no vote from {voter['voter'].partition(': ')[2]}.")
    if summary.get("answers_learnt"):
        sentences.append(
            "Your answers corrected the other labels. Where they count in an accuracy, it is cross-validated."
        )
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
        sentences.append(f"Answers changed on {change['answers_changed']} of {summary['questions']} {where}.")
        advice = "Without an answer key, no gain can be claimed: check about 40 answers in the report."
        return [*sentences, *(_checks(summary["checks"]) if "checks" in summary else [advice])]
    if training["failed"] and not training["kept_step"]:
        return sentences
    before, after = summary["before"], summary["after"]
    sentences.append(
        f"{_outcome(change['interval'], change['p_value'] < 0.05)}: {before['greedy']:.1%} to {after['greedy']:.1%} on "
        f"{summary['labelled']} {where}, {_points(change['difference'], change['interval'])}."
    )
    if reworded := change.get("from_rewording"):
        sentences.append(f"Of that, {100 * reworded:+.1f} came from spelling or brevity alone.")
    if "majority" in before:
        sentences.append(f"Without training, the vote gets {before['majority']:.1%}.")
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
    if gain := checks.get("gain"):
        opening = _outcome(gain["interval"]) if checks["drawn_by_ttrl"] else "Training's gain"
        evidence = f"from {gain['checked']} of the {gain['changed']} changed answers"
        sentences.append(f"{opening}: {_points(gain['difference'], gain['interval'])}, {evidence}.")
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


def _evaluation(summary: Summary) -> list[str]:
    metrics = summary["metrics"]
    if not summary["labelled"]:
        advice = "With no answer key, there is no accuracy: check about 40 answers in the report."
        found = _checks(summary["checks"]) if "checks" in summary else [advice]
        return [f"{summary['questions']} answers are in predictions.csv.", *found]
    name = next(name for name in ("selected", "majority", "greedy") if name in metrics)
    label = {
        "selected": f"The {summary['selector']} selector",
        "majority": "The majority vote",
        "greedy": "The model" if summary["method"] == "contrastive" else "Greedy decoding",
    }[name]
    label = "The wide vote" if "alone" in metrics else label
    low, high = summary["intervals"][name]
    sentences = [
        f"{label} gets {metrics[name]:.1%} of {summary['labelled']} questions right "
        f"(95% interval {low:.1%} to {high:.1%})."
    ]
    if "alone" in metrics:
        shared = (
            f", and {metrics['without_neighbours']:.1%} without neighbours" if "without_neighbours" in metrics else ""
        )
        sentences.append(f"It gets {metrics['alone']:.1%} from each question's own pool{shared}.")
    if len(summary["coverage"]) > 1 and summary["command"] == "eval":
        last = summary["coverage"][-1]
        guessing = f", where blind guessing reaches {last['guessing']:.1%}" if last["guessing"] else ""
        sentences.append(f"pass@{last['k']} is {last['unbiased']:.1%}{guessing}.")
    return sentences
