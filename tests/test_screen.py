"""Layer paths: their notation, and the label-free screen."""

import plain
import pytest
from conftest import COLOURS
from hypothesis import given
from hypothesis import strategies as st
from plain import ScriptedEngine

from ttrl.data.types import Question
from ttrl.errors import UserError
from ttrl.models.paths import STANDARD, LayerPath, paper_paths, parse_paths
from ttrl.rollouts import screen

QUESTIONS = [Question(str(number), "What colour?", (), tuple(COLOURS), "choice") for number in range(16)]


@given(st.integers(1, 40), st.integers(0, 5), st.integers(2, 16), st.sampled_from([1.0, 0.5, 0.25]))
def test_a_path_reads_back(first, width, repeats, strength):
    path = LayerPath(first, first + width, repeats, strength)
    assert parse_paths(str(path)) == [STANDARD, path]


@pytest.mark.parametrize("text", ["8:6", "0:2", "6-8", "6:8x0", "6:8@2", "deep"])
def test_a_bad_path_is_refused(text):
    with pytest.raises(UserError):
        parse_paths(text)


def test_the_papers_nine_paths_cost_ten_and_a_half_passes_at_32_layers():
    assert sum(path.layer_applications(32) for path in paper_paths()) / 32 == 10.5


def test_the_screen_keeps_paths_that_mostly_but_not_always_agree():
    def script(request):
        number, name = int(request.question_id), str(request.path)
        standard, other = "ABCD"[number % 4], "ABCD"[(number + 1) % 4]
        if name in ("standard", "4:6x2"):
            return standard
        if name in ("3:5x2", "8:10x2@0.5", "10:12x2"):
            return standard if number % 5 else other
        return "A" if request.path.repeats == 2 else "the the the"

    engine = ScriptedEngine(script)
    kept, trials = screen.screen(plain.policy(engine), QUESTIONS, screen.candidates(30, "prompt", "all"), wanted=3)
    assert list(map(str, kept)) == ["standard", "3:5x2", "8:10x2@0.5", "10:12x2"]
    rows = {row["path"]: row for row in (trial.to_row() for trial in trials)}
    assert [rows[name]["verdict"] for name in ("1:3x2", "1:3x4", "4:6x2")] == [
        "dropped: disagrees",
        "dropped: unreadable",
        "dropped: always agrees",
    ]
    assert rows["1:3x4"]["questions"] == 4 and "20:22x2" not in rows, "no work is spent once the outcome is known"


def test_where_no_path_passes_the_pool_is_the_standard_path():
    engine = ScriptedEngine(lambda request: "B" if request.path == STANDARD else "")
    assert screen.screen(plain.policy(engine), QUESTIONS, screen.candidates(12, "prompt", "all"), 5)[0] == [STANDARD]


def test_a_path_that_always_says_a_is_dropped_even_where_the_standard_path_mostly_does():
    def script(request):
        knows = "A" if int(request.question_id) < 13 else "BCD"[int(request.question_id) % 3]
        return knows if str(request.path) in ("standard", "2:4x2") else "A"

    kept, trials = screen.screen(plain.policy(ScriptedEngine(script)), QUESTIONS, paper_paths()[1:], wanted=5)
    assert list(map(str, kept)) == ["standard", "2:4x2"]
    assert trials[0].verdict == "dropped: does not follow the question"
