"""What may honestly be concluded from a person's answers, and the order in which the report asks for them."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from statistics import fmean
from typing import Any

from ttrl.answers import same_answer
from ttrl.journal import Row
from ttrl.predictions import shown_label
from ttrl.runs.records import MAX_THUMBNAILS, Records, drawn_order
from ttrl.statistics import clopper_pearson, sampled_gain

# How a question came to be checked: the report drew it, the person picked it, or the file does not say.
RANDOM, PICKED, UNKNOWN = "random", "picked", "unknown"
_CHANGED_FOR_EACH_RANDOM = 2


def same(first: str | None, second: str | None) -> bool:
    return first == second or (first is not None and second is not None and same_answer(first, second))


def given_answers(record: Mapping[str, Row]) -> dict[str, str]:
    return {name: row["answer"] for name, row in record.items() if row["answer"]}


def _changed(records: Records) -> list[str]:
    before, after = records.phases["before"], records.phases["after"]
    return drawn_order(name for name in _scored(records) if not same(before[name][0].answer, after[name][0].answer))


def _scored(records: Records) -> list[str]:
    return records.held_out or list(records.phases["after"])


def check_queue(records: Records) -> list[str]:
    """The order in which the report asks. The two draws are mixed, so that no photo shows which it came from."""
    everything = drawn_order(records.predictions)[:MAX_THUMBNAILS]
    shown = set(everything)
    changed, step = [name for name in _changed(records) if name in shown], _CHANGED_FOR_EACH_RANDOM
    turns = ([*changed[step * at : step * (at + 1)], name] for at, name in enumerate(everything))
    return list(dict.fromkeys(name for turn in turns for name in turn))


def estimate(records: Records) -> dict[str, Any]:
    """Only an unbroken start of a random order is a random sample. A photo that was picked is never in one."""
    learnt = records.learnt
    answers = records.answers
    is_planned = any(row["drawn"] == RANDOM for row in answers.values())

    def sample(order: Sequence[str]) -> list[str]:
        order = [name for name in order if name not in learnt]
        if is_planned:
            return list(takewhile(lambda name: answers.get(name, {}).get("drawn") == RANDOM, order))
        return [name for name in order if answers.get(name, {}).get("drawn") == UNKNOWN]

    def is_right(name: str, answer: str | None) -> bool:
        return same(answer, answers[name]["answer"])

    drawn = sample(drawn_order(records.predictions))
    marks = [is_right(name, records.predictions[name]["answer"]) for name in drawn if answers[name]["answer"]]
    given = [name for name in records.predictions if answers.get(name, {}).get("answer")]
    figures: dict[str, Any] = {
        "answers": len(given),
        "corrected": sum(not is_right(name, shown_label(records.predictions[name])) for name in given),
        "drawn_by_ttrl": is_planned,
        "sampled": len(marks),
        "trained_on": len(learnt),
        "could_not_tell": sum(not row["answer"] for row in answers.values()),
    }
    if marks:
        figures |= {"accuracy": sum(marks) / len(marks), "interval": clopper_pearson(sum(marks), len(marks))}
        if any("uncorrected" in records.predictions[name] for name in drawn):
            told = [name for name in drawn if answers[name]["answer"]]
            figures["accuracy_uncorrected"] = fmean(is_right(n, shown_label(records.predictions[n])) for n in told)
    changed = _changed(records)
    counted = {*drawn, *sample(changed), *learnt}
    figures["after_a_gap"] = sum(answers[name]["drawn"] == RANDOM and name not in counted for name in given)
    if checked := sample(changed):  # one that could not be told counts as neither fixed nor broken
        told = [name for name in checked if answers[name]["answer"]]
        fixed, broken = (
            sum(is_right(n, records.phases[phase][n][0].answer) for n in told) for phase in ("after", "before")
        )
        difference, interval = sampled_gain(fixed, broken, len(checked), len(changed), len(_scored(records)))
        figures["gain"] = {"difference": difference, "interval": interval, "changed": len(changed)}
        figures["gain"] |= {"checked": len(checked), "fixed": fixed, "broken": broken}
    return figures
