"""`--paths auto`: try layer paths on a few unlabelled questions, and keep those that still answer sensibly."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ttrl.answers import same_answer
from ttrl.data.types import Question
from ttrl.models.paths import STANDARD, LayerPath, Reuse, Tokens, paper_paths
from ttrl.processes import spread
from ttrl.rollouts.policy import Policy
from ttrl.rollouts.types import GREEDY, Rollout, Variant

_TRIAL_QUESTIONS = 16
_QUESTIONS_A_ROUND = 4
_PATHS_A_STAGE = 8
_DAMPED = 0.5
_TOKENS_FOR_A_LETTER = 4
MIN_READABLE = 0.9
MIN_AGREEMENT_OVER_CHANCE = 0.6  # of the way from chance to certainty
MIN_AGREEMENT_OVER_HABIT = 0.3  # the same, from what the two paths' favourite answers would give by themselves


@dataclass
class Trial:
    path: LayerPath
    asked: int = 0
    readable: int = 0
    agreed: int = 0
    verdict: str = ""
    answers: Counter[str | None] = field(default_factory=Counter)

    def to_row(self) -> dict[str, object]:
        shares = {"readable": self.readable / self.asked, "agreement": self.agreed / self.asked}
        return {"path": str(self.path), "questions": self.asked, **shares, "verdict": self.verdict}


def candidates(layer_count: int, reuse: Reuse, tokens: Tokens) -> list[LayerPath]:
    """The paper's paths, then windows of three layers over the rest of the decoder, each in full and damped."""
    starts = range(6, layer_count - 1, max(1, layer_count // 15))
    deeper = [LayerPath(a, a + 2, 2, strength, reuse, tokens) for a in starts for strength in (1.0, _DAMPED)]
    return [path for path in paper_paths(reuse, tokens)[1:] + deeper if path.last <= layer_count]


def screen(
    policy: Policy, questions: Sequence[Question], paths: Sequence[LayerPath], wanted: int
) -> tuple[list[LayerPath], list[Trial]]:
    """The standard path and up to `wanted` of `paths`, with the evidence."""
    questions = questions[:_TRIAL_QUESTIONS]
    if policy.wording.is_direct and all(question.choices for question in questions):
        # A path that babbles would otherwise cost a full-length reply to reject.
        policy = replace(policy, wording=replace(policy.wording, max_new_tokens=_TOKENS_FOR_A_LETTER))
    standard = [pool[0] for pool in _ask(policy, questions, [STANDARD])]
    usable = [(question, reply.answer) for question, reply in zip(questions, standard, strict=True) if reply.answer]
    if not usable:
        return [STANDARD], []
    # What always giving the standard path's commonest answer would score, if that beats guessing.
    commonest = Counter(answer for _, answer in usable).most_common(1)[0][1] / len(usable)
    chance = sum(1 / len(q.choices) if q.choices else min(commonest, 0.5) for q, _ in usable) / len(usable)
    bar = chance + MIN_AGREEMENT_OVER_CHANCE * (1 - chance)

    trials: list[Trial] = []
    for start in range(0, len(paths), _PATHS_A_STAGE):
        trials += _try(policy, usable, paths[start : start + _PATHS_A_STAGE], bar)
        if sum(not trial.verdict and trial.agreed < trial.asked for trial in trials) >= wanted:
            break
    return [STANDARD, *_choose(trials, wanted)], trials


def _try(
    policy: Policy, answered: Sequence[tuple[Question, str]], paths: Sequence[LayerPath], bar: float
) -> list[Trial]:
    trials = [Trial(path) for path in paths]
    for start in range(0, len(answered), _QUESTIONS_A_ROUND):
        alive = [trial for trial in trials if not trial.verdict]
        asked = answered[start : start + _QUESTIONS_A_ROUND]
        pools = _ask(policy, [question for question, _ in asked], [trial.path for trial in alive])
        for pool, (_, expected) in zip(pools, asked, strict=True):
            for trial, rollout in zip(alive, pool, strict=True):
                trial.asked += 1
                trial.answers[rollout.answer] += 1
                trial.readable += rollout.answer is not None
                trial.agreed += rollout.answer is not None and same_answer(rollout.answer, expected)
        for trial in alive:  # drop a path as soon as it can no longer pass
            if trial.asked - trial.readable > (1 - MIN_READABLE) * len(answered):
                trial.verdict = "dropped: unreadable"
            elif trial.asked - trial.agreed > (1 - bar) * len(answered) + 1e-9:
                trial.verdict = "dropped: disagrees"
    standard = Counter(answer for _, answer in answered)
    for trial in trials:
        # A path that always says "A" agrees with a standard path that mostly does, and knows nothing.
        habit = sum(count * trial.answers[answer] for answer, count in standard.items()) / len(answered) ** 2
        if not trial.verdict and trial.agreed / trial.asked - habit <= MIN_AGREEMENT_OVER_HABIT * (1 - habit):
            trial.verdict = "dropped: does not follow the question"
    return trials


def _ask(policy: Policy, questions: Sequence[Question], paths: Sequence[LayerPath]) -> list[list[Rollout]]:
    pool = [Variant(path, sampling=GREEDY) for path in paths]
    return spread(lambda share: policy.sample(share, [pool] * len(share)), questions)


def _choose(trials: Sequence[Trial], wanted: int) -> list[LayerPath]:
    passed = [trial for trial in trials if not trial.verdict]
    # A path that always agreed adds little, so it only fills a place that no other path takes.
    passed.sort(key=lambda trial: trial.agreed == trial.asked)
    for number, trial in enumerate(passed):
        if number >= wanted:
            trial.verdict = "dropped: always agrees" if trial.agreed == trial.asked else "passed, not needed"
        else:
            trial.verdict = "kept to fill the pool: always agrees" if trial.agreed == trial.asked else "kept"
    return [trial.path for trial in passed[:wanted]]
