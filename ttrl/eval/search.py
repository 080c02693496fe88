"""PRM-guided beam annealing, in the EXAMS-V paper's variant: the width halves when the scores spread."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from ttrl.data.types import Question
from ttrl.rewards.judges import Chain, Scorer, scored
from ttrl.rollouts.types import Engine, Reply, Request
from ttrl.seeds import derive_seed

STEP_BREAK = "\n\n"


@dataclass(frozen=True)
class MethodSettings:
    """The settings that methods have for themselves."""

    early_stop: bool = False
    descriptions: int = 1
    description_tokens: int = 1024
    chains: int = 4
    beam_width: int = 4
    beam_branches: int = 2
    beam_spread: float = 0.05
    beam_depth: int = 6
    step_tokens: int = 256


@dataclass(frozen=True)
class Beam:
    replies: tuple[Reply, ...] = ()
    scores: tuple[float, ...] = ()

    @property
    def steps(self) -> tuple[str, ...]:
        return tuple(reply.text.strip() for reply in self.replies)

    @property
    def is_finished(self) -> bool:
        last = self.replies[-1]
        return "answer:" in last.text.lower() or not (last.stopped or last.truncated)

    def as_reply(self) -> Reply:
        ids = tuple(token for reply in self.replies for token in reply.token_ids)
        logprob = fmean(reply.logprob for reply in self.replies)
        return Reply(STEP_BREAK.join(self.steps), ids, logprob, self.replies[-1].truncated)


@dataclass
class Tree:
    question: Question  # as the scorer sees it, image and all
    request: Request  # as the policy sees it
    width: int
    live: list[Beam] = field(default_factory=lambda: [Beam()])
    finished: list[Beam] = field(default_factory=list)


def search(engine: Engine, scorer: Scorer, trees: Sequence[Tree], config: MethodSettings) -> None:
    """Grow every tree, a round at a time in one batch. Each ends with its finished beams, best first."""
    for depth in range(config.beam_depth):
        is_last = depth == config.beam_depth - 1
        jobs = [
            (tree, beam, _continuation(tree.request, beam, config.step_tokens, is_last, (depth, rank, branch)))
            for tree in trees
            for rank, beam in enumerate(tree.live)
            for branch in range(config.beam_branches if depth else tree.width)
        ]
        if not jobs:
            break
        replies = engine.generate([request for _, _, request in jobs])
        grown = [
            (tree, Beam((*beam.replies, reply), beam.scores))
            for (tree, beam, _), reply in zip(jobs, replies, strict=True)
            if reply.text.strip()
        ]
        scores = scored(scorer, [Chain(tree.question, beam.steps) for tree, beam in grown])
        rated = [(tree, replace(beam, scores=(*beam.scores, s))) for (tree, beam), s in zip(grown, scores, strict=True)]
        for tree in trees:
            _prune(tree, [beam for owner, beam in rated if owner is tree], config.beam_spread)
    for tree in trees:
        tree.finished = sorted(tree.finished + tree.live, key=lambda beam: -fmean(beam.scores))


def _continuation(request: Request, beam: Beam, step_tokens: int, is_last: bool, place: tuple[int, ...]) -> Request:
    return replace(
        request,
        chat=replace(request.chat, prefill="".join(step + STEP_BREAK for step in beam.steps), thought=True),
        max_new_tokens=step_tokens * (4 if is_last else 1),
        stop="" if is_last else STEP_BREAK,
        seed=derive_seed(request.seed, place),
    )


def _prune(tree: Tree, beams: Sequence[Beam], spread: float) -> None:
    if not beams:  # nothing had more to say, so what was live is all there is
        tree.finished += [beam for beam in tree.live if beam.replies]
    tree.finished += [beam for beam in beams if beam.is_finished]
    best = sorted((beam for beam in beams if not beam.is_finished), key=lambda beam: -beam.scores[-1])[: tree.width]
    if len(best) > 1 and best[0].scores[-1] - best[-1].scores[-1] > spread:
        tree.width = max(tree.width // 2, 1)
    tree.live = best[: tree.width]
