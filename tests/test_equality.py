from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ttrl.answers import group_answers, same_answer
from ttrl.answers.latex import LatexChecker, checker
from ttrl.data.types import LABELS

EQUAL = [
    ("5", "5 cm"),
    ("5", "5 apples"),
    ("5cm", r"5\text{ centimetres}"),
    ("5 cm²", "5 square centimeters"),
    ("12 km/h", "12 kilometers per hour"),
    ("two men", "2 men"),
    ("$5", "5 dollars"),
    ("30°", "30 degrees"),
    (r"50\%", "50 percent"),
    (r"2\sqrt{3}\text{ cm}", "√12"),
    (r"\frac{1}{2^{70}}", "2^{-70}"),
    ("0.333333", "1/3"),
    ("1.414214", r"\sqrt{2}"),
    ("5!", "120"),
    ("2π", r"2\pi"),
    ("∛8", "2"),
    ("2½", "2.5"),
    ("x ≠ 3", r"x \neq 3"),
    (r"\emptyset", r"\varnothing"),
    ("3:4", "6:8"),
    ("2pi", r"2\pi"),
    ("sqrt(8)", "2√(2)"),
    (r"3(\frac{1}{2})", "1.5"),
    ("x² - 1", "(x-1)(x+1)"),
    (r"\sin^2 x + \cos^2 x", "1"),
    (r"(\sqrt{2}+1)(\sqrt{2}-1)-1", "0"),
    ("x=3", "3"),
    ("y=2x+1", "2x-y+1=0"),
    ("2x-y+5=0", "4x-2y+10=0"),
    ("f(x)=x^2", "x^2"),
    ("x ≥ 3", r"3 \le x"),
    ("1<x<2", "(1,2)"),
    ("x>3", r"(3,\infty)"),
    ("2, 5, 9", r"\{9,5,2\}"),
    ("2 and 5", "5, 2"),
    (r"1\pm\sqrt{2}", r"1+\sqrt{2}, 1-\sqrt{2}"),
    (r"\begin{pmatrix}1\\0.5\end{pmatrix}", r"\begin{pmatrix}1\\\frac12\end{pmatrix}"),
    (r"\infty", r"+\infty"),
    ("COVID-19", "covid-19"),
    ("red, blue", "red,blue"),
]
DIFFERENT = [
    ("5 cm", "5 cm^2"),
    ("5 m", "5 m/s"),
    ("5 mW", "5 MW"),
    ("$5", "€5"),
    ("20°C", "20°F"),
    ("3m", "3s"),
    ("5米", "5厘米"),
    ("12 March", "12 May"),
    ("March 12", "April 12"),
    (r"2\sqrt{3}\text{ cm}", r"2\sqrt{3}\text{ km}"),
    (r"2\pi cm", r"2\pi km"),
    ("5kb", "5mb"),
    ("x=2, y=3", "x=3, y=2"),
    ("5 am", "5 pm"),
    ("10^{-30}", "0"),
    ("0.0000001", "2^{-70}"),
    ("2^{-60}", "2^{-60}+2^{-99}"),
    ("10^{-30}x", "10^{-31}x"),
    ("(2^{-60}, 1)", "(2^{-61}, 1)"),
    ("0.33", "1/3"),
    ("1000001", "1000002"),
    ("5!", "5"),
    ("2x", "2"),
    ("x+y=5", "5"),
    ("x=3", "y=3"),
    ("x>3", "x<3"),
    ("[2,7]", "(2,7)"),
    ("10-20", "20-30"),
    ("2023-01-05", "2023-05-01"),
    ("dog, cat", "god, act"),
]


@pytest.mark.parametrize(("first", "second"), EQUAL + DIFFERENT)
def test_pairs_and_votes_agree(first, second):
    equal = (first, second) in EQUAL
    assert same_answer(first, second) == same_answer(second, first) == equal
    assert len(set(group_answers([first, second]).values())) == (1 if equal else 2)


@pytest.mark.parametrize(
    ("answers", "names"),
    [
        (["5", "5 cm"], ["5", "5"]),
        (["5 cm", "5", "5 km", "5 centimetres"], ["5 cm", "5", "5 km", "5 cm"]),
        (["x=3", "3", "y=3"], ["x=3", "3", "y=3"]),
        (["12 march", "12 march", "12"], ["12 march"] * 3),
    ],
)
def test_a_bare_value_takes_no_side_in_a_dispute(answers, names):
    spelling = group_answers(answers)
    assert [spelling[answer] for answer in answers] == names


POOL = ["5", "five", "5 cm", "5cm", "5 km", r"\sqrt{25}", r"\sqrt{25}\text{ km}", "x=5", "y=5", "6", "A", "AA", "cat"]


@given(st.lists(st.sampled_from(POOL)), st.randoms())
def test_all_in_a_group_are_equal_whatever_the_order(answers, random):
    spelling = group_answers(answers)
    assert group_answers(random.sample(answers, len(answers))) == spelling
    assert all(same_answer(one, other) for one, other in combinations(spelling, 2) if spelling[one] == spelling[other])


def test_labels_differ_without_math_verify(monkeypatch):
    monkeypatch.setattr(checker, "equal", lambda *pair: pytest.fail(f"math-verify was asked about {pair}"))
    assert group_answers(LABELS) == {label: label for label in LABELS}
    assert not any(same_answer(one, other) for one, other in combinations([*LABELS[:60], *LABELS[60::9]], 2))


def test_a_vote_on_distinct_expressions_asks_once_for_each(monkeypatch):
    requests, ask = [], LatexChecker._ask_worker
    monkeypatch.setattr(LatexChecker, "_ask_worker", lambda self, texts: requests.append(texts) or ask(self, texts))
    answers = [form % number for number in range(101, 109) for form in (r"\sqrt{%d}+x", "2x+y=%d", "[1,%d]")]
    assert len(set(group_answers(answers).values())) == len(requests) == len(answers)
