"""Methods: each makes a pool of rollouts for every question."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean

from ttrl.data.types import Question
from ttrl.eval.search import MethodSettings, Tree, search
from ttrl.models.prompts import Chat
from ttrl.plugins import declares
from ttrl.rewards.judges import Scorer
from ttrl.rewards.vote import majority_vote
from ttrl.rollouts.policy import Policy, unrotate
from ttrl.rollouts.types import GREEDY, Pool, Request, Rollout, Variant
from ttrl.rollouts.wording import ANSWER_CUE
from ttrl.statistics import vote_is_settled

_DESCRIBE = (
    "Describe the image in detail, for someone who cannot see it. Copy out any text, options and numbers in it, "
    "and explain any diagram, table or chart. Do not solve anything."
)
_FIRST_ROUND = 4  # no smaller vote can be settled
_LATER_ROUNDS = 2


@dataclass(frozen=True)
class Context:
    config: MethodSettings
    sampler: Policy
    pool: Pool
    scorer: Scorer | None = None


Method = Callable[[Context, Sequence[Question]], list[list[Rollout]]]


@dataclass(frozen=True)
class Traits:
    greedy: bool = False  # it gives one reply
    varies: bool = True  # it follows the pool's layer paths and orders
    ranks: bool = False  # it can do with ranked options, in place of written replies
    stops_early: bool = False
    reasoning: bool | None = None  # whether it asks for steps, if that is not the user's to say
    descriptions: int | None = None  # by default, if it starts from descriptions of the image
    chains: int | None = None  # by default, if it writes several from each
    needs_prm: bool = False
    open_ended: bool = False  # it decides by itself how many rollouts come out


method = declares(Traits)


@method(greedy=True, varies=False, ranks=True, reasoning=False)
def zero_shot(context: Context, questions: Sequence[Question]) -> list[list[Rollout]]:
    """One letter, constrained to the options. An open question gets a short greedy reply."""
    policy, greedy = context.sampler, Variant(sampling=GREEDY)
    lettered = [question for question in questions if question.choices and not policy.wording.ranks(question)]
    requests = [policy.request(question, greedy) for question in lettered]
    requests = [
        replace(request, chat=replace(request.chat, prefill=ANSWER_CUE), allowed=question.letters, max_new_tokens=1)
        for question, request in zip(lettered, requests, strict=True)
    ]
    pools = {
        question.id: [replace(policy.rollout(question, request, reply), answer=unrotate(question, reply.text, 0))]
        for question, request, reply in zip(lettered, requests, policy.engine.generate(requests), strict=True)
    }
    others = [question for question in questions if question.id not in pools]
    pools.update(zip((q.id for q in others), policy.sample(others, [[greedy]] * len(others)), strict=True))
    return [pools[question.id] for question in questions]


@method(greedy=True, varies=False, reasoning=True)
def chain_of_thought(context: Context, questions: Sequence[Question]) -> list[list[Rollout]]:
    return context.sampler.sample(questions, [[Variant(sampling=GREEDY)]] * len(questions))


@method(ranks=True, stops_early=True)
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
    counts = [round(share * len(pool)) for share in majority_vote(pool).values]
    return vote_is_settled(*[*counts, 0, 0][:2])


@method(varies=False)
def beam_search(context: Context, questions: Sequence[Question]) -> list[list[Rollout]]:
    sampler, pools = context.sampler, []
    for question in questions:
        request = sampler.request(question, Variant(sampling=GREEDY))
        replies = sampler.engine.beam_search(request, context.pool.size)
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
    sampler, count = context.sampler, context.config.descriptions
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


@method(reasoning=True, descriptions=4, chains=4)
def describe_then_reason(context: Context, questions: Sequence[Question]) -> list[list[Rollout]]:
    starts = _starts(context, questions, context.config.chains)
    pools: dict[str, list[Rollout]] = {question.id: [] for question in questions}
    for start, reply in zip(starts, context.sampler.engine.generate([s.request for s in starts]), strict=True):
        rollout = context.sampler.rollout(start.question, start.request, reply, start.shift)
        pools[start.question.id].append(replace(rollout, description=start.description))
    return list(pools.values())


@method(reasoning=True, descriptions=2, needs_prm=True, open_ended=True)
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
