import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ttrl import extract_answer
from ttrl.answers import group_answers, latex, same_answer

FLOWERS = ["daisy", "sunflower", "tulip", "rose"]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("B", "B"),
        (" b.", "B"),
        ("(C)", "C"),
        ("**D**", "D"),
        ("Answer: C", "C"),
        ("C. tulip", "C"),
        ("tulip", "C"),
        ("Tulips.", "C"),
        ("A rose.", "D"),
        ("A sunflower is shown in the image.", "B"),
        ("A flower with white petals.", None),
        ("A is correct.", "A"),
        ("The answer is a tulip.", "C"),
        ("The answer is B. Option A is wrong.", "B"),
        ("B, because (A) has white petals.", "B"),
        ("It is not a daisy but a rose.", "D"),
        ("Answer: A\nWait, the petals overlap.\nFinal answer: D", "D"),
        ("I would choose (B).", "B"),
        (r"So we get $\boxed{\text{C}}$.", "C"),
        (r"\boxed{rose}", "D"),
        ("<answer>B</answer>", "B"),
        ('{"answer": "D"}', "D"),
        ("<think>The answer is A.</think>B", "B"),
        ("The answer is A.</think>\n\nAnswer: C", "C"),
        ("<think>The answer is A", None),
        ("Ответ: В", "C"),
        ("Отговор: б)", "B"),
        ("答案：D", "D"),
        ("Answer: A or B", None),
        ("A, B", None),
        ("It is a daisy or a rose.", None),
        ("A. daisy\nB. sunflower\nC. tulip\nD. rose", None),
        ("Answer: E", None),
        ("I cannot tell from this image.", None),
        ("None of the options.", None),
        ("", None),
        (".", None),
        ("B<|im_end|>", "B"),
    ],
)
def test_choices(reply, expected):
    assert extract_answer(reply, FLOWERS) == expected


@pytest.mark.parametrize(
    ("reply", "choices", "expected"),
    [
        ("I think it is the third.", list("qrstuvwxyz"), None),
        ("I", [f"option {number}" for number in range(10)], "I"),
        ("B", ["B", "A", "D", "C"], "B"),
        ("There are 3.", ["2", "3", "13", "4"], "B"),
        ("three", ["2", "3", "13", "4"], "B"),
        ("dark red", ["red", "dark red"], "B"),
        ("Vitamin A", ["Vitamin C", "Vitamin A"], "B"),
    ],
)
def test_options_that_could_be_mistaken(reply, choices, expected):
    assert extract_answer(reply, choices) == expected


def test_a_cut_off_reply_counts_only_if_it_had_committed():
    assert extract_answer("Let us look. A daisy has white petals, whereas", FLOWERS, truncated=True) is None
    assert extract_answer("Answer: C. A tulip has cupped petals, whereas", FLOWERS, truncated=True) == "C"
    assert extract_answer("We add 12 and 30, so the answer is 4", kind="number", truncated=True) is None


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("42", "42"),
        ("There are twenty-three apples.", "23"),
        ("one hundred and five", "105"),
        ("The total is $1,234.50.", "1234.5"),
        ("Answer: 12 cm", "12"),
        ("-7", "-7"),
        ("025", "25"),
        ("142.0", "142"),
        ("1/2", "0.5"),
        (r"\boxed{\frac{1}{3}}", "1/3"),
        ("3 + 4 = 7", "7"),
        ("First 70 + 3, so he has **73** marbles after 2 days.", "73"),
        ("She sold 48 and then 24.\n#### 72", "72"),
        ("3 or 4", None),
        ("I cannot determine the number.", None),
        ("many", None),
    ],
)
def test_numbers(reply, expected):
    assert extract_answer(reply, kind="number") == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Downhill.", "downhill"),
        ("A cat", "cat"),
        ("A", "a"),
        ("Yes, there is a dog.", "yes"),
        ("The answer is **Paris**.", "paris"),
        (r"Hence $\boxed{\frac{\sqrt{2}}{2}}$", r"\frac{\sqrt{2}}{2}"),
        ("I don't know.", None),
    ],
)
def test_text(reply, expected):
    assert extract_answer(reply) == expected


@pytest.mark.parametrize(
    ("first", "second", "equal"),
    [
        ("0.5", "1/2", True),
        (r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt{2}}", True),
        (r"90^\circ", "90", True),
        ("1,000", "1000", True),
        (r"\text{Evelyn}", "evelyn", True),
        ("12:00", "1:00", False),
        ("x+y=0", "2x-y=0", False),
        ("(1,2)", "(2,1)", False),
        ("A", "B", False),
        ("12", "2", False),
    ],
)
def test_equality_holds_both_ways_and_off_the_main_thread(first, second, equal):
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(same_answer, (first, second), (second, first))) == [equal, equal]


def test_a_tower_of_exponents_times_out_once_and_is_counted(monkeypatch):
    monkeypatch.setattr(latex, "SECONDS_PER_CHECK", 1.0)
    checker = latex.LatexChecker()
    assert not any(checker.equal("9^{9^{9^{9}}}", other) for other in ("2", "3", r"\sqrt{2}"))
    assert sum(checker.failures.values()) == 1
    monkeypatch.setattr(latex, "SECONDS_PER_CHECK", 30.0)
    assert checker.equal(r"\frac{2}{4}", "0.5")
    checker.close()


@given(st.permutations(["0.5", "1/2", r"\frac{1}{2}", "2", "two", "cat", "the cat"]))
def test_groups_do_not_depend_on_order(answers):
    assert set(group_answers(answers).items()) == set(group_answers(sorted(answers)).items())
    assert len(set(group_answers(answers).values())) == 3


@given(st.integers(-(10**12), 10**12), st.integers(0, 4), st.sampled_from(["{}", "Answer: {}", "It is {} kg."]))
def test_a_written_number_reads_back(digits, places, frame):
    whole, part = divmod(abs(digits), 10**places)
    written = "-" * (digits < 0) + f"{whole:,}" + (f".{part:0{places}d}" if places else "")
    assert Fraction(extract_answer(frame.format(written), kind="number")) == Fraction(digits, 10**places)


PIECES = ["Answer:", "answer is", "A", "(B)", "В", r"\boxed{", "}", "**", "<think>", "</think>", "1", "/", "0", "rose"]
PIECES += ["\n", " ", ".", ",", "=", "or", "not", "hundred", "$", r"\frac{1}{0}", "e", "9", "-", "ß", "٣"]


@given(st.lists(st.sampled_from(PIECES)).map("".join) | st.text())
def test_any_text_gives_an_option_or_nothing(reply):
    assert extract_answer(reply, FLOWERS) in (None, *"ABCD")
    assert all(extract_answer(reply, kind=kind) != "" for kind in ("number", "text"))
    assert extract_answer(f"<think>{reply}</think>Answer: C", FLOWERS) == "C"


@pytest.mark.parametrize("unit", ["a ", "A", "1", "1,", " ", "\n", "*", r"\boxed{", "{", "Answer: ", "(A) ", "<think>"])
def test_a_megabyte_is_read_without_backtracking(unit):
    reply = unit * (1_000_000 // len(unit))  # quadratic work on this would never end
    assert extract_answer(f"{reply}</think>\nFinal answer: B", FLOWERS) == "B"
    assert extract_answer(f"x {reply} x", FLOWERS, question=reply) in (None, "A")
    assert extract_answer(f"x {reply} x", kind="number", question=reply) in (None, "1")
    assert extract_answer(f"x {reply} x", kind="text", question=reply) in (None, "x")


@pytest.mark.parametrize(
    ("name", "least_right", "most_misread"), [("responses", 0.99, 0.005), ("responses-prose", 0.96, 0.01)]
)
def test_real_replies(shared, name, least_right, most_misread):
    rows = [json.loads(line) for line in (shared / f"data/{name}.jsonl").read_text("utf-8").splitlines()]
    outcomes = [outcome(row) for row in rows]
    print(f"\n{name}: even rows {Counter(outcomes[::2])}, odd rows {Counter(outcomes[1::2])}")
    assert outcomes.count("right") >= least_right * len(rows)
    assert outcomes.count("misread") <= most_misread * len(rows)


def outcome(row):
    answer = extract_answer(row["response"], row.get("choices"), row["kind"], question=row.get("question"))
    if answer is None:
        return "right" if row["expected"] is None else "unreadable"
    return "right" if row["expected"] is not None and same_answer(answer, row["expected"]) else "misread"
