"""report.html: one file, with no requests to anywhere."""

import math
import secrets
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
import yaml

from ttrl.data.scoring import is_correct
from ttrl.data.types import OTHERWISE, Question
from ttrl.predictions import SHOWN_SHARES, name_of
from ttrl.report import charts, tables
from ttrl.report.answers import check_queue, same
from ttrl.report.verdict import findings
from ttrl.rewards.vote import Shares, majority_vote
from ttrl.rollouts.types import Rollout
from ttrl.runs.records import Records

_TEXT_BUDGET = 20_000_000  # characters of replies on one page; rollouts.jsonl has the rest


def render_page(records: Records, summary: Mapping[str, Any]) -> str:
    loader = jinja2.PackageLoader("ttrl.report", "assets")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    queue = check_queue(records)
    queued, thumbnails = set(queue), records.thumbnails()
    shown = [question for question in records.data.questions if question.id in queued]
    replies = sum(len(pools.get(question.id, ())) for question in shown for pools in records.phases.values())
    distinct = dict.fromkeys(question.labels or question.choices for question in shown)
    lists = {choices: number for number, choices in enumerate(distinct)}
    held_out = set(records.held_out if records.command == "train" else ())
    cards = [
        _Card(records, question, max(200, _TEXT_BUDGET // max(1, replies))).build(question.id in held_out)
        | {"images": thumbnails.get(question.id, []), "list": lists[question.labels or question.choices]}
        for question in shown
    ]
    return environment.get_template("page.html").render(
        name=records.path.name,
        summary=summary,
        headline=tables.headline(summary),
        classes=tables.by_class(summary),
        voters=tables.by_voter(summary),
        details=tables.details(summary),
        findings=findings(summary),
        columns=tables.by_column(summary),
        charts=charts.charts(summary),
        frame=charts,
        settings=records.settings,
        settings_text=yaml.safe_dump(records.settings, sort_keys=False, allow_unicode=True),
        hidden=len(records.predictions) - len(cards),
        data={
            "cards": sorted(cards, key=lambda card: "trained on" in card["tags"]),
            "lists": list(lists),
            "queue": queue,
            "none": "classes" in summary and shown[0].choices and name_of(shown[0], OTHERWISE) or None,
            "gallery": "classes" in summary,
            "names": [pair for q in shown[:1] for pair in zip(q.labels, q.choices, strict=False)],
            "storage": records.state.id,  # a rescored run starts from its own record
            "given": {
                q.id: {"answer": name_of(q, row["answer"]), "drawn": row["drawn"]}
                for q in records.data.questions
                if (row := records.answers.get(q.id))
            },
        },
        nonce=secrets.token_urlsafe(16),
    )


class _Card:
    """One question, with every answer by name."""

    def __init__(self, records: Records, question: Question, longest: int) -> None:
        self._records, self._question, self._longest = records, question, longest
        self._gold = records.data.key.get(question.id)

    def _answer(self, answer: str | None) -> list[Any]:
        return [name_of(self._question, answer), is_correct(answer, self._gold) if self._gold else None]

    def _tally(self, shares: Shares, leader: str | None = None) -> list[tuple[str | None, float]]:
        ranked = sorted(shares, key=lambda answer: (answer != leader, -shares[answer]))
        shown = [(name_of(self._question, answer), round(shares[answer], 3)) for answer in ranked[:SHOWN_SHARES]]
        rest = round(1 - sum(share for _, share in shown), 3)
        return shown + [("all else", rest)] * bool(shown and rest >= 0.005)

    def _pool(self, title: str, entries: Sequence[Rollout]) -> dict[str, Any]:
        result = majority_vote(entries)
        replies = [
            self._reply(entry) for entry in entries if entry.tokens or not entry.answer or entry.phase != "train"
        ]
        return {"title": title, "vote": self._tally(result.shares, result.winner), "replies": replies}

    def _reply(self, entry: Rollout) -> list[Any]:
        notes = [
            entry.path != "standard" and f"layers {entry.path}",
            entry.shift and f"list began with {self._question.choices[entry.shift]}",
            entry.truncated and "cut off",
            entry.repaired and "answer forced",
            entry.score is not None and f"score {entry.score:.2f}",
            entry.reward is not None and f"reward {entry.reward:.2g}",
        ]
        text = f"[Description] {entry.description}\n\n{entry.text}" if entry.description else entry.text
        shown = _shorten(text.strip(), self._longest)
        return [*self._answer(entry.answer), shown, ", ".join(str(note) for note in notes if note)]

    def build(self, is_held_out: bool) -> dict[str, Any]:
        records, question, gold = self._records, self._question, self._gold
        row = records.predictions[question.id]
        pools = {phase: found[question.id] for phase, found in records.phases.items() if question.id in found}
        voters = {tables.voter_name(voter): answer for voter, (answer, _) in row.get("voters", {}).items()}
        is_voted = len(voters) > 1
        if records.command == "train":
            answers = {"The model alone": pools["before"][0].answer, "The trained model": pools["after"][0].answer}
            titles = {"before": "The model alone", "after": "The trained model", "vote": "Replies before training"}
            votes = {"The first vote": self._tally(row.get("untrained") or {})}
            if question.choices and records.settings["final_vote"] and row.get("untrained"):
                votes["The trained model's vote"] = self._tally(row["shares"], row["answer"])
        else:
            first = next(iter(pools.get("eval", ())), None)
            answers = {"First reply": None if not first or first.repaired else first.answer}
            answers = {"The model alone": row["alone"]} if "alone" in row else answers
            titles, votes = (
                {"eval": "Replies"},
                {"The vote" if is_voted else "Shares": self._tally(row["shares"], row["answer"])},
            )
        visits = groupby(pools.get("train", []), lambda entry: (entry.epoch or 0, entry.step))
        history = [self._pool(f"Epoch {epoch + 1}, step {step}", list(group)) for (epoch, step), group in visits]
        # Options that were ranked have no replies to show, and a vote that was held once has no history.
        titles = {} if question.choices and (row.get("untrained") or "alone" in row) else titles
        has_history = any(one["replies"] or one["vote"] != history[0]["vote"] for one in history)

        old, new, *_ = *answers.values(), row["answer"]
        leading = list(row["shares"].values())[:2]
        tags = {
            "held out": is_held_out,
            "trained on": bool(history),
            "changed by training" if records.command == "train" else "overruled": not same(old, new),
            "voters disagree": len(set(voters.values())) > 1,
            "unreadable": new is None,
            "tie": len(leading) == 2 and math.isclose(*leading, rel_tol=1e-6),
        }
        if gold:
            was, now = is_correct(old, gold), is_correct(new, gold)
            tags |= {"wrong": not is_correct(row["answer"], gold), "fixed": now and not was, "broken": was and not now}
        return {
            "id": question.id,
            "text": _shorten(question.text, max(self._longest, 2000)),
            "files": [Path(image.name).name for image in question.images],
            "label": self._answer(row["answer"]),
            "confidence": row["confidence"],
            "answers": [
                [title, *self._answer(answer)] for title, answer in (answers | {"Label": row["answer"]}).items()
            ],
            "gold": " or ".join(name_of(question, answer) or "" for answer in gold.accepted) if gold else None,
            "tags": [tag for tag, applies in tags.items() if applies],
            "votes": [[title, tally] for title, tally in votes.items() if tally],
            "pools": [self._pool(title, pools[phase]) for phase, title in titles.items() if phase in pools],
            "history": history * has_history,
            "voters": [[voter, *self._answer(answer)] for voter, answer in voters.items() if is_voted],
        }


def _shorten(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest // 2]} […] {text[-(longest // 2) :]}"
