"""What is asked of an engine, what it gives back, and the pool of variants that a question gets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

from ttrl.answers import LETTERS
from ttrl.data.types import Question
from ttrl.models.paths import STANDARD, LayerPath
from ttrl.models.prompts import Chat, Prompter
from ttrl.seeds import derive_seed

LABELLING_SIZE = 9


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.6  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0


GREEDY = Sampling(temperature=0.0)


@dataclass(frozen=True)
class Variant:
    """How one rollout is made. A pool is a list of these."""

    path: LayerPath = STANDARD
    shift: int = 0  # which option is shown first
    sampling: Sampling = Sampling()


@dataclass(frozen=True)
class Request:
    question_id: str
    chat: Chat
    max_new_tokens: int
    sampling: Sampling = GREEDY
    path: LayerPath = STANDARD
    seed: int = 0
    allowed: tuple[str, ...] = ()  # the reply is one of these one-token words. An engine that ranks never sees this
    stop: str = ""  # ends the reply once some other text has come


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: tuple[int, ...] = ()
    logprob: float = 0.0  # mean over the tokens, before temperature
    truncated: bool = False
    stopped: bool = False  # by `Request.stop`, not by the model's end of turn
    certainty: float | None = None  # mean KL from the uniform distribution to the model's
    odds: tuple[float, ...] = ()  # the probability of each allowed word, among those alone


@dataclass(frozen=True)
class Ranking:
    """Asks an engine for the log-likelihood of each of `replies`, which are token ids."""

    question_id: str
    chat: Chat
    replies: tuple[tuple[int, ...], ...]
    path: LayerPath = STANDARD


@dataclass(frozen=True)
class Offers:
    """What an engine can do besides `generate`. Its class or factory declares this as `offers`."""

    reuses_layers: bool = True
    measures_certainty: bool = True
    ranks: bool = False  # it has rank(rankings), which returns a number for each reply of each
    embeds: bool = False  # it has embed(picture), which returns a vector


class Engine(Protocol):
    prompter: Prompter

    def generate(self, requests: Sequence[Request]) -> list[Reply]: ...


def offers_of(engine: Any) -> Offers:
    return getattr(engine, "offers", Offers())


@dataclass(frozen=True)
class Rollout:
    """One reply, and what it was read as: a row of rollouts.jsonl."""

    question_id: str
    text: str
    answer: str | None  # a choice is named by its letter in the question's own order
    path: str = "standard"
    shift: int = 0
    logprob: float = 0.0
    tokens: int = 0
    truncated: bool = False
    repaired: bool = False  # unreadable as written; `answer` was then forced
    certainty: float | None = None
    score: float | None = None  # from a PRM or the critic
    description: str | None = None  # what a chain saw in place of the image
    phase: str = "eval"
    weight: float = 1.0  # what it counts for in its question's vote
    step: int | None = None
    epoch: int | None = None
    reward: float | None = None  # None for a rollout that is not trained on
    # The rest is not stored.
    request: Request | None = field(default=None, repr=False, compare=False)
    token_ids: tuple[int, ...] = field(default=(), repr=False, compare=False)
    option_logprobs: tuple[float, ...] = field(default=(), repr=False, compare=False)  # if options were ranked
    vote: Any = field(default=None, repr=False, compare=False)  # for a reward: the question's `Vote`

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"request": None, "vote": None}  # its images stay in the process that sampled it

    def to_row(self) -> dict[str, Any]:
        row = {f.name: getattr(self, f.name) for f in fields(self) if f.compare}
        return {name: value for name, value in row.items() if value is not None or name == "answer"}


@dataclass(frozen=True)
class Pool:
    size: int
    paths: Sequence[LayerPath] = (STANDARD,)  # taken in turn
    sampling: Sampling = Sampling()
    rotate: bool = False

    def variants(self, question: Question, epoch: int = 0) -> list[Variant]:
        orders = (
            len(question.choices)
            if self.rotate and len(question.choices) <= len(LETTERS) and question.can_rotate
            else 1
        )
        start = derive_seed(question.id)
        variants = []
        for number in range(self.size):
            turn = epoch * self.size + number
            # Orders are dealt in turn across the epochs. Skipping one after each full cycle unties paths from orders.
            shift = (start + turn + turn // math.lcm(self.size, orders)) % orders
            variants.append(Variant(self.paths[number % len(self.paths)], shift, self.sampling))
        return variants
