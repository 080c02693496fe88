"""An open question's candidates: the distinct answers that the voters propose."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ttrl.answers.equality import group_answers
from ttrl.data.types import MAX_NAME_CHARACTERS, Question
from ttrl.journal import EVIDENCE, Journal, Row
from ttrl.models.prompts import Chat
from ttrl.processes import from_main
from ttrl.rollouts.policy import Policy
from ttrl.rollouts.types import GREEDY, Rollout, Variant
from ttrl.rollouts.wording import spoken

PROPOSED, CANDIDATES = "proposed", "candidates"  # in a row of evidence: a teacher's answer; and each candidate's text
_TOKENS = 24  # a longer reply is no short answer


class Proposals:
    def __init__(self) -> None:
        self.candidates: dict[str, dict[str, str]] = {}  # by question. They are gathered once a run
        self.by_teachers: dict[str, dict[str, str]] = defaultdict(dict)

    @classmethod
    def of(cls, journal: Journal) -> "Proposals":
        def read() -> Proposals:
            proposals = cls()
            for row in journal.read(EVIDENCE):
                proposals.note(row)
            return proposals

        return from_main(read)

    def note(self, row: Row) -> None:
        if CANDIDATES in row:
            self.candidates[row["question_id"]] = row[CANDIDATES]
        if row.get(PROPOSED):
            self.by_teachers[row["question_id"]][row["phase"]] = row[PROPOSED]

    def closed(self, question: Question) -> Question:
        """With its candidates as its choices, if it has some."""
        return question.with_candidates(found) if (found := self.candidates.get(question.id)) else question

    def gather(
        self,
        policy: Policy,
        questions: Sequence[Question],
        reworded: Callable[[Question], Sequence[Chat]],
        draw: Callable[[], Sequence[Sequence[Rollout]]],
    ) -> list[Question]:
        """From the pool that `draw` gives, the teachers, and a greedy reply in each wording."""
        later = {}
        for question in (q for q in questions if q.is_open and q.id not in self.candidates):
            own = policy.request(question, Variant(sampling=GREEDY))
            chats = [own.chat] * policy.wording.is_direct + list(reworded(question))
            requests = [replace(own, chat=chat, max_new_tokens=min(_TOKENS, own.max_new_tokens)) for chat in chats]
            later[question.id] = [(request, policy.engine.generate_later(request)) for request in requests]
        for question, pool in zip(questions, draw(), strict=True) if later else ():
            if question.id in later:
                greedy = [policy.rollout(question, request, reply()) for request, reply in later[question.id]]
                replies = [(r.answer, r.text) for r in (*greedy, *pool) if r.answer and not r.repaired]
                taught = [(text, text) for text in self.by_teachers[question.id].values()]
                self.candidates[question.id] = merged([*replies, *taught])
        return list(map(self.closed, questions))


def merged(replies: Iterable[tuple[str, str]]) -> dict[str, str]:
    """From each reply's answer and text: the distinct answers, each as it was first written."""
    replies = [(answer, text) for answer, text in replies if len(answer) <= MAX_NAME_CHARACTERS]
    if any(answer.casefold() in ("yes", "no") for answer, _ in replies):  # the other must be able to win
        replies += [("yes", "yes"), ("no", "no")]
    spelling, written = group_answers(answer for answer, _ in replies), dict[str, str]()
    for answer, text in replies:
        found = re.search(re.escape(answer), text, re.IGNORECASE)
        written.setdefault(spelling[answer], spoken(found[0] if found else answer))
    # In an order that says nothing of who proposed them, and with no text twice.
    return {answer: text for text, answer in sorted({text: answer for answer, text in written.items()}.items())}
