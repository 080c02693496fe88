"""Guided repair: make an unreadable reply commit, by having the model finish "Answer:"."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from ttrl.data.types import Question
from ttrl.rollouts.policy import Policy, read_reply, unrotate
from ttrl.rollouts.types import GREEDY, Reply, Request, Rollout
from ttrl.rollouts.wording import ANSWER_CUE

Repair = Literal["every", "all-unreadable", "none"]

_TOKENS_FOR_AN_ANSWER = 32


def needing_repair(pool: Sequence[Rollout], mode: Repair) -> list[int]:
    unreadable = [at for at, rollout in enumerate(pool) if rollout.answer is None]
    return [] if mode == "none" or (mode == "all-unreadable" and len(unreadable) < len(pool)) else unreadable


def repair(
    policy: Policy, questions: Sequence[Question], pools: Sequence[Sequence[Rollout]], mode: Repair
) -> list[list[Rollout]]:
    repaired = [list(pool) for pool in pools]
    jobs = [
        (question, pool, at, _forcing_request(question, pool[at], request))
        for question, pool in zip(questions, repaired, strict=True)
        for at in needing_repair(pool, mode)
        if (request := pool[at].request) and question.id not in policy.engine.lost
    ]
    for (question, pool, at, _), reply in zip(jobs, policy.engine.generate([job[3] for job in jobs]), strict=True):
        if answer := _forced_answer(policy, question, reply, pool[at].shift):
            pool[at] = replace(pool[at], answer=answer, repaired=True)
    return repaired


def _forced_answer(policy: Policy, question: Question, reply: Reply, shift: int) -> str | None:
    if question.choices:
        return unrotate(question, reply.text, shift)
    return read_reply(question, f"{ANSWER_CUE} {reply.text.strip()}", 0, reply.truncated, policy.reader)


def _forcing_request(question: Question, rollout: Rollout, request: Request) -> Request:
    # On the rollout's own path: the standard one would lend its answer to a path that had none.
    written = request.chat.prefill + rollout.text.removeprefix("<think>\n").rstrip()
    if rollout.text.rfind("<think>") > rollout.text.rfind("</think>"):
        written += "\n</think>"
    chat = replace(request.chat, prefill=f"{written}\n\n{ANSWER_CUE}".lstrip(), thought=not request.chat.prefill)
    if question.choices:
        return replace(request, chat=chat, max_new_tokens=1, sampling=GREEDY, allowed=question.letters, stop="")
    return replace(request, chat=chat, max_new_tokens=_TOKENS_FOR_AN_ANSWER, sampling=GREEDY, stop="\n")
