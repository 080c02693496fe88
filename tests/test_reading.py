"""Replies as models write them. The expected values in this file are model-labelled."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ttrl.answers import extract_answer, same_answer

CASES = [json.loads(line) for line in Path(__file__).with_name("reading_cases.jsonl").read_text("utf-8").splitlines()]
ANIMALS = ["heron", "otter", "badger", "lynx"]
BARS = "How many bars have values below 40?"
COUNTRY = "Which country has the largest number of visitors?"


@pytest.mark.parametrize("case", CASES, ids=[case["family"] for case in CASES])
def test_reference_cases(case):
    if case["kind"] == "extract":
        assert extract_answer(**case["input"]) == case["expected"]
    else:
        assert same_answer(*case["input"]) == same_answer(*reversed(case["input"])) == case["expected"]


@pytest.mark.parametrize(
    ("reply", "question", "expected"),
    [
        ("There are 3 bars with values below 40.", None, "3"),
        ("There are 3 bars with values below 40.", BARS, "3"),
        ("Three bars are below 40.", BARS, "3"),
        ("The number of bars whose value is 40 is 2.", "How many bars have the value 40?", "2"),
        ("There are 2 bars with values above 2.", "How many bars have values above 2?", "2"),
        ("Some bars have values below 40.", BARS, None),
        ("None of the bars is below 40.", BARS, "0"),
        ("No bars have values below 40.", BARS, "0"),
        ("There are no numbers on the chart, so I cannot tell.", BARS, None),
        ("There are 3 cats. There are 2 dogs.", "How many cats are there?", "3"),
        ("There are three cats. One is black.", "How many cats are there?", "3"),
        ("There are 3 cats, but one is hidden.", None, "3"),
        ("The top is 9. The bottom is 2. The gap is 7.", "What is the gap from the top to the bottom?", "7"),
        ("The highest is 9 and the lowest is 2.", "What is the difference?", None),
        ("The sum of 4 and 8 is 12.", None, "12"),
        ("The sum is 12 (4 + 8).", None, "12"),
        ("It is half of 4, which is 2.", None, "2"),
        ("It is 7, which is 2 more than 5.", None, "7"),
        ("If there are 10 and we take 3, we are left with 7.", None, "7"),
        ("In 2019, the rating was 2.5 out of 5.", None, "2.5"),
        ("The peak came in 2009.", "In which year was the peak?", "2009"),
        ("It is hard to tell, but the gap is about 5 years.", None, "5"),
        ("The gap is 5 to 10 years.", None, None),
        ("The gap is between 5 and 10 years.", None, None),
        ("The gap is 5-10 years.", None, None),
        ("It is more than 5.", None, None),
        ("It is more than 5.", BARS, None),
        ("It is not 5.", None, None),
        ("The angle is 45°.", None, "45"),
        ("The length is 13.5m.", None, "13.5"),
        ("The speed is 12 m/s.", None, "12"),
        ("The area is 12 cm^2.", None, "12"),
        ("The slope is -2.", None, "-2"),
        ("So the area is 9π.", None, "9π"),
        ("所以面积是12平方米。", None, "12"),
        ("The area is **12**.\nIts sides are 3 and 4.\nI hope this helps!", None, "12"),
        ("Here is how I got the answer:\n\n1. Add 9 and 10.\n\nSo the side is 19.", None, "19"),
        ("The answer is found by adding 3 and 4, which gives 7.", None, "7"),
        ("Answer: 40 of the 50 bars", BARS, "40"),
        ("Answer: 12 (3 rows of 4)", None, "12"),
        ("Answer: x = 5", None, "5"),
        ("Answer: 3 or 4", None, None),
        ("The answer is 42!", None, "42"),
        (r"\boxed{5!}", None, "5!"),
        (r"\boxed{2^{10}}", None, "2^{10}"),
        (r"\boxed{12 \text{ cm}^2}", None, "12"),
        ("Spain", COUNTRY, "spain"),
        ("Spain, with 83 million visitors.", COUNTRY, "spain"),
        ("Spain has the largest number of visitors.", COUNTRY, "spain"),
        ("The country with the largest number of visitors is Spain.", COUNTRY, "spain"),
        ("Spain", "Name the country with the largest number of visitors.", "spain"),
        ("Yes, 3 against 2.", "Is the number of cubes greater than the number of balls?", "yes"),
        ("Several", BARS, None),
        ("Quite short", "The nail is about (_) inches long.", None),
        ("There are 4 cubes and 3 spheres.", "How many cubes are there?", "4"),
        ("There are 4 cubes and 3 spheres.", "How many spheres are there?", "3"),
        ("There are 4 cubes and 3 spheres.", "How many objects are there?", None),
        ("There are 5 people, including 2 children.", "How many people are there?", "5"),
        ("There aren't any cubes.", "How many cubes are there?", "0"),
        ("The bars are 10, 20 and 50.", BARS, None),
        ("The length is 8 and the width is 3.", "What is the width?", "3"),
        ("The highest value was 340 in 2015.", "Which year had the highest value?", "2015"),
        ("Sales peaked in 2015 at 340 units.", "What was the peak of sales?", "340"),
        ("We know that AB = 5.", "AB = 5. Find CD.", None),
        ("BC = 5.", "AB = 5. Find BC.", "5"),
        ("The man is 40 years old. The boy is 10 years old.", "What is the age gap?", None),
        ("The function has a maximum of 5 at x = 2.", None, "5"),
        ("He earns $15 an hour for 8 hours, which comes to $120.", None, "120"),
        ("She spends $4 on tea and $6 on cake, totaling $10.", None, "10"),
        ("5 red and 7 blue make 12.", None, "12"),
        ("He is 5 feet 10 inches.", None, None),
        ("3\nWait, there is one more. So there are 4.", None, "4"),
        (r"Answer: 7 (\sqrt{5}+2)", None, r"7 (\sqrt{5}+2)"),
        ("Answer: 12 (3 x 4)", None, "12"),
        ("Answer: 3:4", None, "3:4"),
    ],
)
def test_a_number_among_others(reply, question, expected):
    assert extract_answer(reply, kind="number", question=question) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Answer: Paris\nThe answer is a large city.", "paris"),
        ("Answer: Paris\nWait, the answer is Lyon.", "lyon"),
        ("Answer: 15\nOne was counted twice. The answer is 14.", "14"),
        (r"\boxed{12}. The answer is 3 more than Ann's.", "12"),
        (r"\boxed{\frac{1}{3}}, so the answer is roughly 0.33.", r"\frac{1}{3}"),
        ("The answer is 8. This answer is consistent with the plot.", "8"),
        ("The answer is valid.", "valid"),
        ("Look closely.\nAnswer: it depends on which of the many people in the room you ask", None),
        (r"$x = \boxed{2}$ or $x = \boxed{-5}$", "2, -5"),
        (r"We had \boxed{3}, but it is \boxed{4}.", "4"),
        (r"The side is \boxed{3}, so the area is \boxed{9}.", "9"),
        (r"\boxed{3}, that is, \boxed{3}", "3"),
        ("Answer: 5 cm", "5 cm"),
        ("12 March", "12 march"),
        ("One way", "one way"),
        ("Answer: 5! / 3!", "5! / 3!"),
        ("**Answer:** [2, 7]", "[2, 7]"),
        (r"Answer: $2\sqrt{3}$ cm", r"2\sqrt{3} cm"),
        ("Answer: 2 * x + 3 * y", "2 * x + 3 * y"),
        ("Let me see. The sides are 3 and 4. Therefore, the area is 12.", "12"),
        ("Answer: 15\nCheck the answer: 15 - 5 = 10, as required.", "15"),
        ("Answer: 15\nIf the side were 4, the answer would be 16.", "15"),
        (r"\boxed{15}. However, this answer is only an estimate.", "15"),
        ("The answer is 15. This answer is in line with the 3 bars.", "15"),
        ("The total is 73. This answer is correct.", "73"),
        ("So the answer is positive. Therefore, x = **7**.", "7"),
        ("The answer is Spain. It has **83** million visitors.", "spain"),
        ("**Final Answer**\n\n\\[\n42\n\\]", "42"),
        (r"Not \boxed{3}, rather \boxed{4}.", "4"),
        (r"\boxed{\frac{1}{2}}, or \boxed{0.5}", "0.5"),
        ("Answer: 3xyz + 2xy - 4yz + x - 1", "3xyz + 2xy - 4yz + x - 1"),
        ("Answer: Refraction", "refraction"),
        ("Answer: St. Louis", "st. louis"),
        ("Answer: red or blue", None),
        ('The sign says "STOP".', "stop"),
        ("Northern Italy. The map shows it.", "northern italy"),
        ("Expand it. Then collect the terms.", None),
        ("Let me see. There is a lot going on in this picture.", None),
    ],
)
def test_commitments_and_remarks(reply, expected):
    assert extract_answer(reply) == expected


@pytest.mark.parametrize(
    ("reply", "choices", "expected"),
    [
        ("所以选B。", ANIMALS, "B"),
        ("综上，答案应该是D", ANIMALS, "D"),
        ("选项A是错误的，选项C正确。", ANIMALS, "C"),
        ("答案是选项B", ANIMALS, "B"),
        ("不选A，选B。", ANIMALS, "B"),
        ("【答案】Ｃ", ANIMALS, "C"),
        ("The answer is B. If it had stripes, the answer would be C.", ANIMALS, "B"),
        ("The answer is A. But the correct answer is the one with stripes, (C).", ANIMALS, "C"),
        ("**(b)** To find the speed we use the", ANIMALS, None),
        ("It is not in the list, so I pick the nearest, D.", ANIMALS, "D"),
        ("The correct option letter is C. It has stripes, as a lynx has not.", ANIMALS, "C"),
        ("Answer: B\nThis answer is often confused with the badger.", ANIMALS, "B"),
        ("Answer: B\nThe answer is a relative of the badger.", ANIMALS, "B"),
        (r"\boxed{A} or \boxed{B}", ANIMALS, None),
        ("(a) heron", ANIMALS, "A"),
        ("a) First we look at the legs, and then", ANIMALS, None),
        ("Answer: (a) It has long legs.", ANIMALS, "A"),
        ("The answer is not listed. However, the closest is B.", ANIMALS, "B"),
        ("The answer is none of these, but (D) comes close.", ANIMALS, "D"),
        ("The answer is not among the options.", ANIMALS, None),
        ("Therefore, the side is 10/3.", ["4", "10", "12"], None),
        (r"Therefore, the side is \frac{3}{10}.", ["4", "10", "12"], None),
        ("Therefore, the side is 4√3.", ["4", "3", "12"], None),
        ("Therefore, the side is 3/10.", ["0.3", "10", "3"], "A"),
        ("So 4 + 6 = 10.", ["4", "10", "6"], "B"),
        ("The angle is 50 degrees.", ["40°", "50°"], "B"),
        ("5 km", ["5 cm", "7 cm"], None),
        ("It is 5 km.", ["5 cm", "7 cm"], None),
        ("It is 5 km.", ["5 cm", "5 km"], "B"),
        ("Yes, there are no cars.", ["yes", "no"], "A"),
        ("There are no cars on the road.", ["yes", "no"], None),
    ],
)
def test_options(reply, choices, expected):
    assert extract_answer(reply, choices) == expected


@pytest.mark.parametrize(
    ("reply", "question", "choices", "expected"),
    [
        ("Fewer otters would help the heron.", "Who gains from fewer otters?", ANIMALS, "A"),
        ("Coral is not the roughest.", "Is Coral the roughest?", ["yes", "no"], "B"),
        ("Red is greater than Blue.", "Is Red greater than Blue?", ["yes", "no"], "A"),
        ("Blue is greater than Red.", "Is Red greater than Blue?", ["yes", "no"], None),
    ],
)
def test_the_question_helps_to_find_the_option(reply, question, choices, expected):
    assert extract_answer(reply, choices, question=question) == expected


REMARKS = ["This answer is unique.", "Our answer is checked in 2 ways.", "So the answer is even.", "That took 3 steps."]


@given(
    st.integers(-999, 10**6),
    st.sampled_from([r"\boxed{%d}.", "Answer: %d", "<answer>%d</answer>", "The final answer is %d."]),
    st.lists(st.sampled_from(REMARKS), max_size=4),
    st.sampled_from(["number", "text"]),
)
def test_remarks_never_displace_a_commitment(number, frame, remarks, kind):
    assert extract_answer("\n".join([frame % number, *remarks]), kind=kind) == str(number)


@given(
    st.integers(0, 99),
    st.integers(0, 99),
    st.sampled_from(["There are {0} bars below {1}.", "Below {1}, there are {0} bars.", "{0} bars lie below {1}."]),
)
def test_the_count_is_told_from_the_questions_own_number(count, limit, frame):
    question = f"How many bars are below {limit}?"
    assert extract_answer(frame.format(count, limit), kind="number", question=question) == str(count)


@given(st.lists(st.integers(2, 99), min_size=2, max_size=40))
def test_a_polynomial_of_any_length_is_kept_whole(coefficients):
    polynomial = " + ".join(f"{coefficient}x^{{{power}}}" for power, coefficient in enumerate(coefficients))
    assert extract_answer(f"Expand it.\nAnswer: {polynomial}") == polynomial


PIECES = ["Answer:", "the answer is", "So", "there are", "no", "which", "is", "but", "3", "1/0", "4.5", "two", "cm"]
PIECES += [
    r"\boxed{",
    "}",
    r"\sqrt",
    "√",
    "**",
    "$",
    "(",
    ")",
    "=",
    "!",
    ",",
    ".",
    "?",
    "\n",
    "A",
    "yes",
    "选",
    "٣",
    "²",
]
TEXTS = st.lists(st.sampled_from(PIECES)).flatmap(lambda pieces: st.sampled_from([" ".join(pieces), "".join(pieces)]))


@given(TEXTS, TEXTS)
def test_any_reply_to_any_question_is_read_or_unreadable(reply, question):
    assert extract_answer(reply, ["3", "4.5"], question=question) in (None, "A", "B")
    assert all(extract_answer(reply, kind=kind, question=question) != "" for kind in ("number", "text"))
