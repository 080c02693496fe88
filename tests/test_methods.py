"""The evaluator's methods, selectors and judges, on scripted engines."""

from dataclasses import replace

import plain
import pytest
from conftest import COLOURS
from plain import ScriptedEngine, pool_of

from ttrl.data.images import Picture
from ttrl.data.types import Question
from ttrl.errors import UserError
from ttrl.eval import methods, selectors
from ttrl.eval.search import MethodSettings, Tree, search
from ttrl.models.prompts import Chat
from ttrl.rewards import judges
from ttrl.rewards.judges import Chain
from ttrl.rollouts.checked import CheckedEngine
from ttrl.rollouts.local import TransformersEngine
from ttrl.rollouts.policy import repair
from ttrl.rollouts.types import Pool, Reply, Request, Variant

QUESTION = Question("q", "What colour?", (Picture("photo"),), tuple(COLOURS), "choice")


def run(method, engine, size, scorer=None, questions=(QUESTION,), **settings):
    return method(methods.Context(MethodSettings(**settings), plain.policy(engine), Pool(size), scorer), questions)


def numbering_engine(last_depth):
    """Names each step after its place in the tree: 2, 2.0, 2.0.1."""
    children = {}

    def script(request):
        steps = request.chat.prefill.split()
        children[request.chat.prefill] = number = children.get(request.chat.prefill, -1) + 1
        name = ".".join([*steps[-1:], str(number)])
        if len(steps) == last_depth:
            return Reply(f"{name} Answer: {'C' if name == '2.1.0' else 'A'}", (1,))
        return Reply(name, (1,), stopped=True)

    return ScriptedEngine(script)


def grow(engine, scores, **settings):
    tree = Tree(QUESTION, Request("q", Chat(("?",)), 1), width=4)
    search(engine, lambda chains: [scores(c.steps[-1].split()[0]) for c in chains], [tree], MethodSettings(**settings))
    return [beam.steps[-1] for beam in tree.finished]


def test_a_scorer_steers_the_search_to_a_known_leaf_and_the_width_halves():
    engine = numbering_engine(2)
    leaves = grow(engine, lambda name: 0.9 if "2.1.0".startswith(name) else 0.1)
    assert leaves == ["2.1.0 Answer: C", "2.1.1 Answer: A"], "finished beams are not copied to fill the width"
    assert [len(request.chat.prefill.split()) for request in engine.requests] == [0] * 4 + [1] * 4 + [2] * 2


def test_the_width_holds_while_scores_lie_within_tau():
    assert len(grow(numbering_engine(2), lambda name: 0.54 if name.endswith("0") else 0.5)) == 8


def test_the_last_round_runs_on_and_its_survivors_count():
    engine = numbering_engine(99)
    assert len(grow(engine, lambda name: 0.5, beam_depth=3, step_tokens=10)) == 4
    assert {(r.max_new_tokens, r.stop) for r in engine.requests[-8:]} == {(40, "")}
    assert grow(ScriptedEngine(lambda request: " "), lambda name: 0.5) == []


def test_chains_see_the_description_and_only_the_describer_and_the_prm_see_the_image():
    engine = ScriptedEngine(lambda request: f"seen {request.seed}" if request.chat.images else "Answer: B")
    (pool,) = run(methods.describe_then_reason, engine, 6, descriptions=2, chains=3)
    assert [bool(request.chat.images) for request in engine.requests] == [True] * 2 + [False] * 6
    assert len({rollout.description for rollout in pool}) == 2 and len({r.seed for r in engine.requests}) == 8
    assert all(rollout.description in rollout.request.chat.turns[0] for rollout in pool)

    judged = []
    (pool,) = run(methods.prm_beam_annealing, engine, 2, lambda c: judged.extend(c) or [0.5] * len(c), descriptions=2)
    assert len(pool) == 8 and all(chain.question.images for chain in judged)


def test_early_stopping_draws_more_only_where_the_vote_is_open():
    def script(request):
        return "A" if request.question_id == "sure" else "ABCD"[request.seed % 4]

    questions = [replace(QUESTION, id=name) for name in ("sure", "torn")]
    early = run(methods.self_consistency, ScriptedEngine(script), 9, questions=questions, early_stop=True)
    whole = run(methods.self_consistency, ScriptedEngine(script), 9, questions=questions)
    assert early == [whole[0][:4], whole[1]]


@pytest.mark.parametrize(("mode", "repaired"), [("every", [1, 2]), ("all-unreadable", [0, 2]), ("none", [0, 0])])
def test_repair(mode, repaired):
    replies = iter(["A", "Hmm", "Hmm", "Hmm"])
    engine = ScriptedEngine(lambda request: "B" if request.allowed else next(replies))
    policy = plain.policy(engine)
    pools = repair(policy, [QUESTION] * 2, policy.sample([QUESTION] * 2, [[Variant(shift=1)] * 2] * 2), mode)
    assert [sum(rollout.repaired for rollout in pool) for pool in pools] == repaired
    assert all(rollout.answer == "C" for pool in pools for rollout in pool if rollout.repaired)
    assert all(request.chat.prefill.endswith("Hmm\n\nAnswer:") for request in engine.requests[4:])


def test_an_open_reply_that_rules_cannot_read_is_finished_by_the_model():
    question = Question("q", "How many bars are below 40?", kind="number")
    policy = plain.policy(ScriptedEngine(lambda request: " 3" if "\n\n" in request.chat.prefill else "Hard to say"))
    ((rollout,),) = repair(policy, [question], policy.sample([question], [[Variant()]]), "every")
    assert (rollout.answer, rollout.repaired, rollout.text) == ("3", True, "Hard to say")
    policy = plain.policy(ScriptedEngine(lambda request: "There are 3 bars with values below 40."))
    assert policy.sample([question], [[Variant()]])[0][0].answer == "3", "the reader is given the question"


def test_a_selector_may_name_an_option_by_its_text():
    assert selectors.one_by_one(lambda *_: "blue")([QUESTION], [[]])[0] == ["C"]
    with pytest.raises(UserError, match="no option's letter or text"):
        selectors.one_by_one(lambda *_: "mauve")([QUESTION], [[]])


def test_confidence_can_overturn_a_majority():
    pool = pool_of("A", "A", logprob=-2) + pool_of("B", logprob=-0.1)
    assert (selectors.majority(QUESTION, pool), selectors.confidence(QUESTION, pool)) == ("A", "B")


def test_a_judge_picks_the_best_readable_chain_unless_the_majority_is_confident():
    seen = []

    def scorer(chains):
        seen.extend(chains)
        return [{"A": 0.1, "B": 0.9, "C": 0.9}[chain.steps[0]] for chain in chains]

    pools = [pool_of(*"AAAAABBC"), pool_of(*"AAAACBB", None), pool_of(None)]
    assert selectors.BestScored(scorer, 0.625)([QUESTION] * 3, pools)[0] == ["A", "C", None]
    assert len(seen) == 7


def test_the_prm_is_asked_in_its_training_format():
    prm = judges.Prm(ScriptedEngine(lambda r: Reply("+", odds=(1 / len(r.chat.turns), 0))), "Be strict.")
    chain = Chain(replace(QUESTION, choices=()), ("one", "two"))
    opening = "### Question:\nWhat colour?\n\n### Solution Process:\none"
    assert prm.chat(chain) == Chat((opening, "+", "two"), QUESTION.images, "Be strict.")
    assert replace(prm, multi_turn=False).chat(chain).turns == (f"{opening}\n\ntwo",)
    assert judges.mean_over_steps(prm)([chain]) == pytest.approx([(1 + 1 / 3) / 2])
    assert judges.as_one_step(prm)([chain]) == [1]


def test_the_critic_averages_three_axes():
    ratings = iter("531111")
    assert judges.Critic(ScriptedEngine(lambda _: next(ratings)))([Chain(QUESTION, ("x",))] * 2) == [0.5, 0]


def test_prm_scores_are_the_same_batched_or_alone(checkpoint, tmp_path):
    model = plain.load(checkpoint("qwen2.5-vl"))
    prm = judges.Prm(CheckedEngine(TransformersEngine(model)), "Judge.")
    chains = [Chain(q, ("one", "two")[:count]) for q in plain.mixed_questions(model, tmp_path) for count in (1, 2)]
    scores = prm(chains)
    assert scores == pytest.approx([prm([chain])[0] for chain in chains], abs=1e-5) and len(set(scores)) == 8
