"""Guided repair: make an unreadable reply to a choice question commit, with one constrained token."""

from collections.abc import Sequence
from dataclasses import replace

from ttrl.config import Repair
from ttrl.data.types import Question
from ttrl.rollouts.sampler import unrotate
from ttrl.rollouts.types import GREEDY, Engine, Request, Rollout
from ttrl.rollouts.wording import ANSWER_CUE


def needing_repair(question: Question, pool: Sequence[Rollout], mode: Repair) -> list[Rollout]:
    unreadable = [rollout for rollout in pool if rollout.answer is None]
    if not question.choices or mode == "none" or (mode == "all-unreadable" and len(unreadable) < len(pool)):
        return []
    return unreadable


def repair(engine: Engine, questions: Sequence[Question], pools: Sequence[Sequence[Rollout]], mode: Repair) -> None:
    jobs = [
        (question, rollout, _forcing_request(question, rollout, rollout.request))
        for question, pool in zip(questions, pools, strict=True)
        for rollout in needing_repair(question, pool, mode)
        if rollout.request
    ]
    for (question, rollout, _), reply in zip(jobs, engine.generate([job[2] for job in jobs]), strict=True):
        rollout.answer, rollout.repaired = unrotate(question, reply.text, rollout.shift), True


def _forcing_request(question: Question, rollout: Rollout, request: Request) -> Request:
    # On the rollout's own path: the standard one would lend its answer to a path that had none.
    written = request.chat.prefill + rollout.text.removeprefix("<think>\n").rstrip()
    if rollout.text.rfind("<think>") > rollout.text.rfind("</think>"):
        written += "\n</think>"
    chat = replace(request.chat, prefill=f"{written}\n\n{ANSWER_CUE}".lstrip())
    return replace(request, chat=chat, max_new_tokens=1, sampling=GREEDY, allowed=question.letters, stop="")
