"""Methods: each makes a pool of rollouts for every question."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean

from ttrl.config import EvalConfig
from ttrl.data.types import Question
from ttrl.eval.search import Tree, search
from ttrl.eval.statistics import vote_is_settled
from ttrl.models.prompts import Chat
from ttrl.rewards.judges import Scorer
from ttrl.rewards.vote import vote
from ttrl.rollouts.pools import Pool
from ttrl.rollouts.sampler import Sampler, unrotate
from ttrl.rollouts.types import GREEDY, Request, Rollout, Variant

_DESCRIBE = (
    "Describe the image in detail, for someone who cannot see it. Copy out any text, options and numbers in it, "
    "and explain any diagram, table or chart. Do not solve anything."
)
_FIRST_ROUND = 4  # no smaller vote can be settled
_LATER_ROUNDS = 2


@dataclass(frozen=True)
class Context:
    config: EvalConfig
    sampler: Sampler
    pool: Pool
    scorer: Scorer | None = None


Method = Callable[[Context, Sequence[Question]], list[list[Rollout]]]


def zero_shot(context: Context, questions: Sequence[Question]) -> list[list[Rollout]]:
    """One letter, constrained to the options. An open question gets a short greedy reply."""
    sampler = context.sampler
    requests = [sampler.request(question, Variant(sampling=GREEDY)) for question in questions]
    requests = [
        replace(request, allowed=question.letters, max_new_tokens=1) if question.choices else request
        for question, request in zip(questions, requests, strict=True)
    ]
    pools = []
    for question, request, reply in zip(questions, requests, sampler.engine.generate(requests), strict=True):
        pools.append([sampler.rollout(question, request, reply)])
        if question.choices:
            pools[-1][0].answer = unrotate(question, reply.text, 0)
    return pools


def chain_of_thought(context: Context, questions: Sequence[Question]) -> list[list[Rollout]]:
    return context.sampler.sample(questions, [[Variant(sampling=GREEDY)]] * len(questions))


def self_consistency(context: Context, questions: Sequence[Question]) -> list[list[Rollout]]:
    variants = [context.pool.variants(question) for question in questions]
    if not context.config.early_stop:
        return context.sampler.sample(questions, variants)
    pools: list[list[Rollout]] = [[] for _ in questions]
    drawn = 0
    while drawn < context.pool.size and (unsettled := [at for at, pool in enumerate(pools) if not _is_settled(pool)]):
        end = drawn + (_LATER_ROUNDS if drawn else _FIRST_ROUND)
        asked = [questions[at] for at in unsettled]
        more = context.sampler.sample(asked, [variants[at][drawn:end] for at in unsettled], first=drawn)
        for at, rollouts in zip(unsettled, more, strict=True):
            pools[at] += rollouts
        drawn = end
    return pools


def _is_settled(pool: Sequence[Rollout]) -> bool:
    counts = sorted(Counter(filter(None, vote(pool).answers)).values(), reverse=True)
    return vote_is_settled(*[*counts, 0, 0][:2])


def beam_search(context: Context, questions: Sequence[Question]) -> list[list[Rollout]]:
    sampler, pools = context.sampler, []
    for question in questions:
        request = sampler.request(question, Variant(sampling=GREEDY))
        replies = sampler.engine.beam_search(request, context.pool.size)  # type: ignore[attr-defined]
        pools.append([sampler.rollout(question, request, reply) for reply in replies])
    return pools


@dataclass(frozen=True)
class _Start:
    """A chain about to be written from a description."""

    question: Question
    description: str
    request: Request
    shift: int


def _description_chat(question: Question) -> Chat:
    # Without the options: shown them, a small model gives a letter in place of a description.
    purpose = f"Later, someone will be asked: {question.text}\n\n" if question.text else ""
    return Chat((purpose + _DESCRIBE,), question.images)


def _starts(context: Context, questions: Sequence[Question], chains: int) -> list[_Start]:
    sampler, count = context.sampler, context.config.descriptions or 1
    variants = {question.id: context.pool.variants(question) for question in questions}
    requests = [
        replace(
            sampler.request(question, variant, "description", number),
            chat=_description_chat(question),
            max_new_tokens=context.config.description_tokens,
        )
        for question in questions
        for number, variant in enumerate(variants[question.id][:count])
    ]
    replies = iter(sampler.engine.generate(requests))
    starts = []
    for question in questions:
        for number, reply in enumerate(islice(replies, count)):
            description = reply.text.rpartition("</think>")[2].strip()
            text = f"Description of the image:\n{description}\n\n{question.text or 'Answer the question in it.'}"
            blind = replace(question, text=text, images=())
            for chain in range(chains):
                variant = variants[question.id][number * chains + chain]
                request = sampler.request(blind, variant, number, chain)
                starts.append(_Start(question, description, request, variant.shift))
    return starts


def describe_then_reason(context: Context, questions: Sequence[Question]) -> list[list[Rollout]]:
    starts = _starts(context, questions, context.config.chains)
    pools: dict[str, list[Rollout]] = {question.id: [] for question in questions}
    for start, reply in zip(starts, context.sampler.engine.generate([s.request for s in starts]), strict=True):
        rollout = context.sampler.rollout(start.question, start.request, reply, start.shift)
        pools[start.question.id].append(replace(rollout, description=start.description))
    return list(pools.values())


def prm_beam_annealing(context: Context, questions: Sequence[Question]) -> list[list[Rollout]]:
    assert context.scorer, "the command gives this method a scorer"
    starts = _starts(context, questions, chains=1)
    trees = [Tree(start.question.rotated(start.shift), start.request, context.config.beam_width) for start in starts]
    search(context.sampler.engine, context.scorer, trees, context.config)
    pools: dict[str, list[Rollout]] = {question.id: [] for question in questions}
    for start, tree in zip(starts, trees, strict=True):
        for beam in tree.finished:
            rollout = context.sampler.rollout(start.question, start.request, beam.as_reply(), start.shift)
            pools[start.question.id].append(replace(rollout, description=start.description, score=fmean(beam.scores)))
    return list(pools.values())


METHODS: dict[str, Method] = {
    "sc": self_consistency,
    "zero-shot": zero_shot,
    "cot": chain_of_thought,
    "describe": describe_then_reason,
    "prm-bas": prm_beam_annealing,
    "beam": beam_search,
}
