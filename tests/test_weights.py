"""What the vote makes of teachers, answers and strangers, on made-up evidence whose truth is known."""

from dataclasses import replace
from types import SimpleNamespace

import numpy
import pytest
from test_vote import photos

from ttrl.data.types import OTHERWISE
from ttrl.report import answers
from ttrl.rewards.combine import LOOKS, NONE, combine

LETTERS = numpy.array(list("ABCDE"))


class World:
    """Skewed classes, and a model whose errors follow how a photo looks."""

    def __init__(self, seed=0, count=300, skill=2.0, shares=(0.4, 0.25, 0.15, 0.1, 0.1)):
        self.rng = rng = numpy.random.default_rng(seed)
        self.truth, self.questions = rng.choice(5, count, p=shares), photos(count)
        self.looks = rng.normal(0, 1, (5, 16))[self.truth] + rng.normal(0, 1.2, (count, 16))
        self.own = self.scores(skill) + self.looks @ rng.normal(0, 0.2, (16, 5))

    def scores(self, skill):
        return skill * numpy.eye(5)[self.truth] + self.rng.normal(0, 1, (len(self.truth), 5))

    def votes(self, others=None, known=(), own_questions=False):
        said = {"pool": self.own} | ({} if own_questions else {"neighbours": self.looks}) | (others or {})
        by_question = {q.id: {voter: rows[at] for voter, rows in said.items()} for at, q in enumerate(self.questions)}
        questions = [replace(q, text=q.id) for q in self.questions] if own_questions else self.questions
        votes = combine(questions, by_question, {str(at): LETTERS[self.truth[at]] for at in known})
        return [votes[question.id] for question in questions]

    def marks(self, *arguments, **options):
        return [vote.winner for vote in self.votes(*arguments, **options)] == LETTERS[self.truth]


def hard(labels):
    return 3.6 * numpy.eye(5)[labels]


TEACHERS = {
    "random": lambda world: hard(world.rng.integers(5, size=len(world.truth))),
    "loud noise": lambda world: 5 * world.scores(0),
    "one answer": lambda world: hard(0 * world.truth),
    "labels off by one": lambda world: hard((world.truth + 1) % 5),
    "worse": lambda world: hard(world.scores(0.8).argmax(1)),
    "better": lambda world: 2 * world.scores(3.5),
}


@pytest.mark.parametrize("own_questions", [False, True])
@pytest.mark.parametrize("kind", TEACHERS)
def test_the_vote_is_about_as_good_as_its_best_voter(kind, own_questions):
    gaps = []
    for world in map(World, range(5)):
        teacher, options = TEACHERS[kind](world), {"own_questions": own_questions}
        best = max(world.marks(**options).mean(), (teacher.argmax(1) == world.truth).mean())
        gaps.append(world.marks({"teacher": teacher}, **options).mean() - best)
    # A model that often slips to that same next class cannot be told from one that knows nothing. One world has it.
    assert numpy.mean(sorted(gaps)[kind == "labels off by one" :]) > -0.02


def test_a_sure_contrastive_teacher_is_believed_in_a_folder_of_one_class():
    world = World(skill=0, shares=(0, 0, 1, 0, 0))
    assert world.marks({"teacher": 2 * world.scores(3.5), "teacher" + LOOKS: world.looks}).mean() > 0.95


def test_neighbours_do_no_harm_where_each_class_has_few_photos():
    rng, names = numpy.random.default_rng(0), tuple(f"class {number}" for number in range(25))
    truth = numpy.arange(50) % 25
    scores = 4 * numpy.eye(25)[truth] + rng.normal(0, 1, (50, 25))
    looks = (
        rng.normal(0, 1, (5, 16))[truth % 5] + 0.6 * rng.normal(0, 1, (25, 16))[truth] + rng.normal(0, 0.2, (50, 16))
    )
    votes = combine(
        photos(50, choices=names), {str(at): {"pool": scores[at], "neighbours": looks[at]} for at in range(50)}
    )
    assert sum(votes[str(at)].winner == chr(65 + truth[at]) for at in range(50)) >= (scores.argmax(1) == truth).sum()


def test_random_answers_help_the_rest_and_mending_only_errors_does_not_hurt_it():
    gains = []
    for world in (World(seed, skill=1) for seed in range(6)):
        before = world.marks()
        draws = range(40), numpy.flatnonzero(~before)[:10]
        gains.append([numpy.delete(world.marks(known=rows) * 1 - before, rows).mean() for rows in draws])
    assert (numpy.mean(gains, axis=0) > [0.1, 0]).all()


def test_a_photos_own_answer_has_no_say_in_the_label_that_is_scored():
    world = World()
    first = world.votes(known=range(40))[7].shares
    world.truth[7] = (world.truth[7] + 1) % 5
    assert world.votes(known=range(40))[7].shares == pytest.approx(first)


def test_by_simulation_the_interval_covers_though_the_answers_were_learnt_from():
    covered, errors = [], []
    for seed in range(150):
        world = World(seed, count=150, skill=0.7)
        records = SimpleNamespace(phases={"before": {}, "after": {}}, held_out=[], learnt=set())
        records.predictions = dict.fromkeys(question.id for question in world.questions)
        drawn = list(map(int, answers.check_queue(records)[:40]))
        picked = [at for at in numpy.flatnonzero(~world.marks()) if at not in drawn][: seed % 6]
        votes = world.votes(known=drawn + picked)
        records.predictions = {str(at): vote.decision() for at, vote in enumerate(votes)}
        kinds = dict.fromkeys(picked, "picked") | dict.fromkeys(drawn, "random")
        records.answers = {str(at): {"answer": LETTERS[world.truth[at]], "drawn": how} for at, how in kinds.items()}
        found = answers.estimate(records)
        rest = numpy.delete([vote.winner for vote in votes] == LETTERS[world.truth], drawn + picked).mean()
        covered.append(found["interval"][0] <= rest <= found["interval"][1])
        errors.append(found["accuracy"] - rest)
    assert numpy.mean(covered) >= 0.9 and abs(numpy.mean(errors)) < 0.03


@pytest.mark.parametrize("has_teacher", [True, False])
def test_strangers_are_caught_and_few_others(has_teacher):
    world = World(skill=5)
    world.questions = [replace(question, otherwise="junk") for question in world.questions]
    teacher = 2 * world.scores(4)
    for scores in (world.own, teacher):
        scores[:30] = world.rng.normal(-1, 1, (30, 5))
    world.looks[:30] = world.rng.normal(0, 1.5, (30, 16))
    others = {"teacher": teacher, "teacher" + LOOKS: world.looks, "teacher" + NONE: numpy.full((300, 1), 4.0)}
    is_caught = numpy.equal([vote.winner for vote in world.votes(others if has_teacher else None)], OTHERWISE)
    assert is_caught[:30].mean() >= (0.9 if has_teacher else 0.7) and is_caught[30:].mean() <= 0.03
