"""What a run showed, in a few plain sentences."""

from collections.abc import Mapping
from typing import Any

_CONTROLS = {
    "random": "rewards were random",
    "format": "only readability was rewarded",
    "gold": "gold answers set the rewards",
}


def verdict(summary: Mapping[str, Any]) -> str:
    sentences = _training(summary) if summary["command"] == "train" else _evaluation(summary)
    if failures := summary.get("latex_failures"):
        sentences.append(f"{sum(failures.values())} LaTeX comparisons failed or timed out, and counted as not equal.")
    return " ".join(sentences)


def _training(summary: Mapping[str, Any]) -> list[str]:
    change, training, sentences = summary["change"], summary["training"], []
    if summary["control"]:
        sentences.append(f"Control run: {_CONTROLS[summary['reward']]}.")
    if training["stopped"]:
        kept = f"is from step {training['kept_step']}" if training["kept_step"] else "leaves the model as it began"
        sentences.append(
            f"The guard stopped training at step {training['steps']}: {training['stopped']}. The adapter {kept}."
        )
    elif not training["updates"]:
        sentences.append("No group carried any signal, so the adapter leaves the model as it began.")
    where = "held-out questions" if summary["scored_on"] == "held-out" else "training questions (none were held out)"
    if not summary["labelled"]:
        changed = f"{change['answers_changed']} of {summary['questions']}"
        return [*sentences, f"Answers changed on {changed} {where}. Without an answer key, no gain can be claimed."]
    low, high = change["interval"]
    if change["p_value"] < 0.05 and (low > 0 or high < 0):
        outcome = "Training helped" if low > 0 else "Training made the model worse"
    else:
        outcome = "No clear change"
    sentences.append(
        f"{outcome}: {summary['before']['greedy']:.1%} to {summary['after']['greedy']:.1%} on {summary['labelled']} "
        f"{where}, {100 * change['difference']:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f})."
    )
    return sentences


def _evaluation(summary: Mapping[str, Any]) -> list[str]:
    metrics = summary["metrics"]
    if not summary["labelled"]:
        return [f"{summary['questions']} answers are in predictions.jsonl. With no answer key, there is no accuracy."]
    name = next(name for name in ("selected", "majority", "greedy") if name in metrics)
    label = {
        "selected": f"The {summary['selector']} selector",
        "majority": "The majority vote",
        "greedy": "Greedy decoding",
    }
    low, high = summary["intervals"][name]
    sentences = [
        f"{label[name]} gets {metrics[name]:.1%} of {summary['labelled']} questions right "
        f"(95% interval {low:.1%} to {high:.1%})."
    ]
    if len(summary["coverage"]) > 1:
        last = summary["coverage"][-1]
        guessing = f", where blind guessing reaches {last['guessing']:.1%}" if last["guessing"] else ""
        sentences.append(f"pass@{last['k']} is {last['unbiased']:.1%}{guessing}.")
    return sentences
