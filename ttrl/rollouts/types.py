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


class Engine(Protocol):
    prompter: "Prompter"

    def generate(self, requests: Sequence[Request]) -> list[Reply]: ...


@dataclass
class Rollout:
    """A row of rollouts.jsonl."""

    question_id: str
    text: str
    answer: str | None  # a choice is named by its letter in the question's own order
    phase: str = "eval"
    path: str = "standard"
    shift: int = 0
    logprob: float = 0.0
    tokens: int = 0
    truncated: bool = False
    repaired: bool = False  # unreadable as written; `answer` was then forced
    weight: float = 1.0  # of its vote
    certainty: float | None = None
    score: float | None = None  # from a PRM or the critic
    description: str | None = None  # what a chain saw in place of the image
    step: int | None = None
    epoch: int | None = None
    reward: float | None = None  # None for a rollout that votes and is not trained on
    request: Request | None = field(default=None, repr=False, compare=False)
    token_ids: tuple[int, ...] = field(default=(), repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"request": None}  # its images stay in the process that sampled it

    def to_row(self) -> dict[str, Any]:
        row = {f.name: getattr(self, f.name) for f in fields(self) if f.compare}
        return {name: value for name, value in row.items() if value is not None or name == "answer"}
