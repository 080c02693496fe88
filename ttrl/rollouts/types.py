from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Protocol

from ttrl.models.prompts import Chat
from ttrl.rollouts.paths import STANDARD, LayerPath

if TYPE_CHECKING:
    from ttrl.models.prompts import Prompter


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
    allowed: tuple[str, ...] = ()  # if given, the reply is one of these one-token words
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
    prompter: "Prompter"

    def generate(self, requests: Sequence[Request]) -> list[Reply]: ...


def offers_of(engine: Any) -> Offers:
    return getattr(engine, "offers", Offers())


@dataclass(frozen=True)
class Rollout:
    """One reply, and what it was read as."""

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
    request: Request | None = field(default=None, repr=False, compare=False)
    token_ids: tuple[int, ...] = field(default=(), repr=False, compare=False)
    odds: tuple[float, ...] = field(default=(), repr=False, compare=False)  # if ranked: each option's log-likelihood

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"request": None}  # its images stay in the process that sampled it

    def entry(self, **place: Any) -> "Entry":
        return Entry(**vars(self) | place)


@dataclass(frozen=True)
class Entry(Rollout):
    """A rollout in its place in a run: a row of rollouts.jsonl."""

    phase: str = "eval"
    weight: float = 1.0  # of its vote
    step: int | None = None
    epoch: int | None = None
    reward: float | None = None  # None for a rollout that votes and is not trained on

    def to_row(self) -> dict[str, Any]:
        row = {f.name: getattr(self, f.name) for f in fields(self) if f.compare}
        return {name: value for name, value in row.items() if value is not None or name == "answer"}
