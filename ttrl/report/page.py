"""report.html: one file, with no requests to anywhere."""

import secrets
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import jinja2
import yaml

from ttrl.data.scoring import is_correct
from ttrl.data.types import Gold, Question
from ttrl.eval.metrics import without_repair
from ttrl.report import charts, tables
from ttrl.rewards.vote import vote
from ttrl.rollouts.types import Rollout
from ttrl.runs.records import MAX_THUMBNAILS, Records

_TEXT_BUDGET = 20_000_000  # characters of replies on one page; rollouts.jsonl has the rest


def render_page(records: Records, summary: Mapping[str, Any]) -> str:
    loader = jinja2.PackageLoader("ttrl.report", "assets")
    template = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined).get_template(
        "page.html"
    )
    scored = records.predictions or records.phases["after"]
    shown = [question for question in records.data.questions if question.id in scored]
    shown.sort(key=lambda question: question.id not in records.phases["train"])
    replies = sum(len(pools.get(q.id, ())) for q in shown[:MAX_THUMBNAILS] for pools in records.phases.values())
    thumbnails, longest = records.thumbnails(), max(200, _TEXT_BUDGET // max(1, replies))
    cards = [_card(records, q, longest) | {"images": thumbnails.get(q.id, [])} for q in shown[:MAX_THUMBNAILS]]
    return template.render(
        name=records.path.name,
        summary=summary,
        headline=tables.headline(summary),
        details=tables.details(summary),
        charts=charts.charts(summary),
        frame=charts,
        settings=yaml.safe_dump(records.settings, sort_keys=False, allow_unicode=True),
        model=records.settings["model"],
        cards=sorted(cards, key=lambda card: "trained on" in card["tags"]),
        hidden=len(shown) - len(cards),
        nonce=secrets.token_urlsafe(16),
    )


def _card(records: Records, question: Question, longest: int) -> dict[str, Any]:
    gold, phases = records.data.key.get(question.id), records.phases

    def pool(title: str, rollouts: Sequence[Rollout]) -> dict[str, Any]:
        return {"title": title, "vote": _tally(rollouts), "rollouts": [_reply(r, gold, longest) for r in rollouts]}

    if records.command == "eval":
        rollouts = phases["eval"].get(question.id, [])
        # What the pool and its selector did for the question, against taking the first reply as it was written.
        first = without_repair({"": rollouts[:1]})[""]
        answers = {
            "First reply": first[0].answer if first else None,
            "Selected": records.predictions[question.id]["answer"],
        }
        pools = [pool("Rollouts", rollouts)]
    else:
        answers = {phase.title(): phases[phase][question.id][0].answer for phase in ("before", "after")}
        titles = {"before": "Before", "after": "After", "vote": "Base model's pool"}
        pools = [
            pool(title, phases[name][question.id]) for name, title in titles.items() if question.id in phases[name]
        ]
    visits = groupby(phases["train"].get(question.id, []), lambda rollout: (rollout.epoch or 0, rollout.step))
    history = [pool(f"Epoch {epoch + 1}, step {step}", list(group)) for (epoch, step), group in visits]

    old, new = answers.values()
    tags = ["changed"] * (old != new) + ["unreadable"] * (new is None) + ["trained on"] * bool(history)
    if gold:
        was, now = is_correct(old, gold), is_correct(new, gold)
        tags += ["wrong"] * (not now) + ["fixed"] * (now and not was) + ["broken"] * (was and not now)
    return {
        "id": question.id,
        "text": _shorten(question.text, max(longest, 2000)),
        "choices": [] if question.options_in_image else question.choices,
        "answers": [[label, answer, is_correct(answer, gold) if gold else None] for label, answer in answers.items()],
        "gold": " or ".join(gold.accepted) if gold else None,
        "tags": tags,
        "pools": pools,
        "history": history,
    }


def _tally(rollouts: Sequence[Rollout]) -> list[tuple[str, float]]:
    result = vote(rollouts)
    ranked = sorted(result.shares, key=lambda answer: (answer != result.winner, -result.shares[answer]))
    return [(answer, round(result.shares[answer], 3)) for answer in ranked]


def _reply(rollout: Rollout, gold: Gold | None, longest: int) -> list[Any]:
    notes = [
        rollout.path,
        rollout.shift and f"options from {chr(ord('A') + rollout.shift)}",
        rollout.truncated and "cut off",
        rollout.repaired and "repaired",
        rollout.score is not None and f"score {rollout.score:.2f}",
        rollout.reward is not None and f"reward {rollout.reward:.2g}",
    ]
    text = f"[Description] {rollout.description}\n\n{rollout.text}" if rollout.description else rollout.text
    mark = is_correct(rollout.answer, gold) if gold else None
    return [rollout.answer, mark, _shorten(text.strip(), longest), ", ".join(str(note) for note in notes if note)]


def _shorten(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest // 2]} […] {text[-(longest // 2) :]}"
