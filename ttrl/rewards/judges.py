"""Models that score reasoning: a process reward model, and a generative critic."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

from ttrl.data.types import Question
from ttrl.errors import UserError
from ttrl.models.prompts import Chat
from ttrl.rollouts.types import Engine, Request
from ttrl.rollouts.wording import question_text


@dataclass(frozen=True)
class Chain:
    question: Question  # with its options in the order that the chain saw
    steps: tuple[str, ...]


Scorer = Callable[[Sequence[Chain]], Sequence[float]]  # for each chain, how sound it is up to its last step

PRM_SYSTEM_PROMPT = (
    "You check a solution to a visual problem, one step at a time. The first message has the problem and the first "
    "step; each later message adds a step. After each, decide whether everything so far reads the image correctly and "
    "follows logically. One mistake makes every later step wrong. Reply with + if all is sound, else with -."
)
_AXES = (
    "Purpose: every step works on the question and leads to one answer, with no detours, loops or dithering.",
    "Faithfulness to the image: what the solution says it sees is really there, and is read correctly.",
    "Logic: the answer follows from the steps, with no gaps, false claims or slips in arithmetic.",
)


def scored(scorer: Scorer, chains: Sequence[Chain]) -> list[float]:
    scores = [float(score) for score in scorer(chains)] if chains else []
    if len(scores) != len(chains) or not all(map(math.isfinite, scores)):
        raise UserError(f"The scorer must give a finite number for each of {len(chains)} chains, not {scores}.")
    return scores


def split_steps(text: str) -> tuple[str, ...]:
    return tuple(step.strip() for step in re.split(r"\n[^\S\n]*\n", text) if step.strip()) or ("",)


@dataclass(frozen=True)
class Prm:
    """P(+) against P(-), at the point where the model would give its verdict on the last step."""

    engine: Engine
    system_prompt: str = PRM_SYSTEM_PROMPT
    multi_turn: bool = True

    def chat(self, chain: Chain) -> Chat:
        first, *later = chain.steps if self.multi_turn else ("\n\n".join(chain.steps),)
        opening = f"### Question:\n{question_text(chain.question)}\n\n### Solution Process:\n{first}"
        images = chain.question.images if self.engine.prompter.family.sees_images else ()
        return Chat((opening, *(turn for step in later for turn in ("+", step))), images, self.system_prompt)

    def __call__(self, chains: Sequence[Chain]) -> list[float]:
        requests = [Request(chain.question.id, self.chat(chain), 1, allowed=("+", "-")) for chain in chains]
        return [reply.odds[0] for reply in self.engine.generate(requests)]


@dataclass(frozen=True)
class Critic:
    """The mean of three ratings from 1 to 5, mapped to [0, 1]."""

    engine: Engine

    def __call__(self, chains: Sequence[Chain]) -> list[float]:
        requests = [self._request(chain, axis) for chain in chains for axis in _AXES]
        ratings = iter(self.engine.generate(requests))
        return [fmean((int(reply.text) - 1) / 4 for reply in islice(ratings, len(_AXES))) for _ in chains]

    def _request(self, chain: Chain, axis: str) -> Request:
        # The axis comes last, so that the three calls share everything before it.
        solution = "\n\n".join(chain.steps)
        text = (
            f"{question_text(chain.question)}\n\nA proposed solution:\n{solution}\n\n"
            f"Rate that solution from 1 (very poor) to 5 (excellent) on this point alone. {axis}"
        )
        chat = Chat((text,), chain.question.images, prefill="Rating (1 to 5):\n")
        return Request(chain.question.id, chat, 1, allowed=tuple("12345"))


def mean_over_steps(scorer: Scorer) -> Scorer:
    def score(chains: Sequence[Chain]) -> list[float]:
        prefixes = [
            Chain(chain.question, chain.steps[: end + 1]) for chain in chains for end in range(len(chain.steps))
        ]
        scores = iter(scored(scorer, prefixes))
        return [fmean(islice(scores, len(chain.steps))) for chain in chains]

    return score


def as_one_step(scorer: Scorer) -> Scorer:
    return lambda chains: scorer([Chain(chain.question, ("\n\n".join(chain.steps),)) for chain in chains])
