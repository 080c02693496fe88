"""A file's rows are read as they were meant, or refused with the flag that mends them."""

import base64
import json
from pathlib import Path

import datasets
import pytest
from conftest import read_lines, save_noise, write_lines
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ttrl.commands.parsing import from_arguments
from ttrl.data.formats.classes import read_classes
from ttrl.data.formats.key import accepted_answers
from ttrl.data.formats.kinds import asks_for_a_number
from ttrl.data.formats.options import find_listing, parse_cells, split_options
from ttrl.data.load import load_questions
from ttrl.data.types import IN_MEMORY, DataConfig
from ttrl.errors import UserError

CASES = read_lines(Path(__file__).with_name("data_cases.jsonl"))
ASKED = {"question": "Which?"}
PETS = ["cat", "dog", "emu"]


@pytest.fixture(autouse=True)
def photos(in_scratch_folder):
    save_noise(Path("a.png"), 1), save_noise(Path("b.png"), 2)


def load(*rows, **settings):
    return load_questions(DataConfig(write_lines("q.jsonl", rows), **settings))


def seen(data):
    return [
        {"id": q.id, "question": q.text, "choices": list(q.choices), "kind": q.kind, "images": len(q.images)}
        | {"answer": list(data.key[q.id].accepted) if q.id in data.key else None}
        for q in data.questions
    ]


def read(*rows, **settings):
    return seen(load(*rows, **settings))


def column(name, *rows, **settings):
    return [row[name] for row in read(*rows, **settings)]


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


@pytest.mark.parametrize("case", CASES, ids=[case["family"] for case in CASES])
def test_files_that_are_easily_misread(case):
    name, content = case["file"], case["content"]
    if name.endswith(".parquet"):
        datasets.Dataset.from_list(content).to_parquet(name)
    elif name.endswith(".jsonl"):
        write_lines(name, content)
    else:
        Path(name).write_text(content)
    (found,) = seen(load_questions(DataConfig(name, **case["flags"])))
    assert {field: found[field] for field in case["expected"]} == case["expected"]


@pytest.mark.parametrize("name", ["photo", "img", "path", "file", "image_url", "Scan File"])
def test_an_image_column_is_known_by_what_it_holds(name):
    data = load(ASKED | {name: "a.png"})
    assert Path(data.questions[0].images[0].name).name == "a.png"
    assert f"1 image (from {name.lower().replace(' ', '_')})" in data.description
    for value, message in (("gone.jpg", "is missing"), ("https://example.org/a.jpg?s=2", "URL.*--columns.image")):
        with pytest.raises(UserError, match=f"row 1: .*{message}"):
            load(ASKED | {name: value})


def test_several_image_columns(caplog):
    assert column("images", ASKED | {"image": "a.png", "image2": "b.png"}) == [2]
    assert column("images", ASKED | {"image": "a.png", "image_1": "a.png", "image_2": "b.png"}) == [2]
    assert column("images", ASKED | {"image": "a.png", "copy": "./a.png", "taken_from": "far/away.jpg"}) == [1]
    assert column("images", ASKED | {"image": "a.png", "mask": "b.png"}) == [1] and "'mask'" in caplog.text
    pair = ASKED | {"left": "a.png", "right": "b.png"}
    with pytest.raises(UserError, match="row 1: .*'right'.*--columns.image left,right"):
        load(pair)
    assert [column("images", pair, columns={"image": names}) for names in ("left,right", "right", "none")] == [
        [2],
        [1],
        [0],
    ]


def test_a_picture_in_the_table_beats_a_path_that_leads_nowhere():
    row = ASKED | {"image": "images/1.jpg", "decoded_image": Image.open("a.png")}
    assert "1 image (from decoded_image)" in load_questions(DataConfig(IN_MEMORY), [row]).description


@pytest.mark.parametrize(
    "names",
    ["option1 option2 option3", "Option_1 Option_2 Option_3", "choice0 choice1 choice2", "opa opb opc", "(A) (B) (C)"],
)
def test_options_in_columns_of_their_own(names):
    row = ASKED | dict(zip([name.replace("_", " ") for name in names.split()], PETS, strict=True)) | {"answer": "B"}
    assert [(found["choices"], found["answer"]) for found in read(row)] == [(PETS, ["B"])]


def test_options_under_other_names_are_refused_until_named():
    row = ASKED | {"first": "cat", "second": "dog", "answer": "B"}
    with pytest.raises(UserError, match="row 1: .*'B' is a letter.*--columns.choices"):
        load(row)
    assert column("choices", row, columns={"choices": "first,second"}) == [PETS[:2]]
    with pytest.raises(UserError, match="row 1: .*--columns.choices pool"):
        load(ASKED | {"pool": PETS, "answer": "dog"})
    assert column("choices", ASKED | {"tags": PETS, "answer": "dog"}) == [[]]


@pytest.mark.parametrize("name", ["label", "Correct Answer", "ground_truth", "GT", "target", "solution"])
def test_a_key_under_another_name(name):
    assert column("answer", ASKED | {"choices": PETS, name: "dog"}) == [["B"]]
    assert column("answer", ASKED | {name: "dog"}) == [["dog"]]
    assert column("answer", ASKED | {name: "dog"}, columns={"answer": "none"}) == [None]


def test_a_label_that_is_no_key_is_not_taken_for_one(caplog):
    assert column("answer", ASKED | {"choices": PETS, "label": "hard", "answer": "emu"}) == [["C"]]
    assert column("answer", ASKED | {"choices": PETS, "label": "hard"}) == [None] and "Not scored" in caplog.text
    assert column("answer", ASKED | {"label": 0}) == [None] and "a class's number" in caplog.text
    assert column("answer", ASKED | {"label": 0}, choices=PETS) == [["A"]]
    assert column("answer", *[ASKED | {"choices": PETS, "answer": "hidden"}] * 2) == [None, None]


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (["A. thaliana", "B. subtilis"], ["A. thaliana", "B. subtilis"]),
        (["A. red", "B. green"], ["red", "green"]),
        (["A.red", "B.green"], ["red", "green"]),
        ("P(A|B); P(B|A)", ["P(A|B)", "P(B|A)"]),
        (["a.png", "b.png"], ["a.png", "b.png"]),
        (["A:B", "B:C"], ["A:B", "B:C"]),
        (["A. tiger", "B. beaver"], ["tiger", "beaver"]),
        ("f(|x|); f(x)", ["f(|x|)", "f(x)"]),
        ("|x|; |y|", ["|x|", "|y|"]),
        ("(0; 1)|(1; 2)|", ["(0; 1)", "(1; 2)"]),
        ("red; round|blue; flat", ["red; round", "blue; flat"]),
        ("(A) red (B) dark blue", ["red", "dark blue"]),
        ("{'A': 'red', 'B': 'blue'}", ["red", "blue"]),
        ([{"label": "A", "text": "red"}, {"label": "B", "text": "blue"}], ["red", "blue"]),
    ],
)
def test_options_in_a_cell(cell, options):
    assert column("choices", ASKED | {"choices": cell}) == [options]


def test_the_other_rows_settle_a_doubtful_cell():
    def first(*cells):
        return list(parse_cells([("here", cell) for cell in cells])[0])

    assert first(["A. Lincoln", "B. Obama"], ["J. Adams", "G. Ford"]) == ["A. Lincoln", "B. Obama"]
    assert first(["A. pizza", "B. pasta"], ["A. hot soup", "B. ice"]) == ["pizza", "pasta"]
    assert first("x|y; y|x", "one; two") == ["x|y", "y|x"]
    with pytest.raises(UserError, match="here: cannot tell the options apart"):
        first("P(A|B)")


WORDS = st.text("abcxyz019 °", min_size=2, max_size=12).map(str.strip).filter(bool)
LAYOUTS = st.sampled_from(["{}. {}", "{}.{}", "{}:{}", "({}) {}", "({}){}", "{}) {}", "（{}）{}", "{}、{}"])


@given(st.lists(WORDS, min_size=2, max_size=9), LAYOUTS, st.sampled_from(["\n", " ", ", "]), st.booleans())
def test_options_in_the_text_read_back_in_any_layout(options, layout, between, headed):
    listing = between.join(layout.format(chr(65 + at), option) for at, option in enumerate(options))
    assert split_options(f"Which?{' Choices:' * headed}{between[-1]}{listing}") == ("Which?", tuple(options))


@given(st.text("ABab().:?, \n|;[]'{}<>#\\", max_size=40))
def test_no_text_breaks_a_parser(text):
    listing = find_listing(text)
    assert listing is None or len(listing.choices) > 1
    try:
        assert all(accepted_answers(text)) and len(parse_cells([("here", text)])) == 1
    except UserError as error:
        assert "--columns.answer" in str(error) or "here: " in str(error)


@pytest.mark.parametrize(
    "text",
    [
        "A game has two moves:\n(a) Add 3.\n(b) Halve it.\nWhat is left after 4 moves?",
        "Find n such that\n(a) n is prime\n(b) n is even",
        "A box has side 2.\n(a) Find its area.\n(b) What is its volume?",
        "A:B = 2:3\nB:C = 4:5\nFind A if C is 15.",
        "Given points A: (1, 2) and B: (1, 4), how far apart are they?",
        "A line runs from point A. It ends at B. How long is it?",
        "Work out (a) the area and (b) the perimeter, and add them.",
    ],
)
def test_steps_and_parts_are_no_options_with_or_without_a_key(text):
    for row in ({"question": text}, {"question": text, "answer": "2"}):
        assert [(found["question"], found["choices"]) for found in read(row)] == [(text, [])]


@pytest.mark.parametrize("text", ["A. cat\nB. dog\nWhat is this?", "This is a\na) cat\nb) dog", "Pet?\nA. cat B. dog"])
def test_options_in_unusual_places_are_options_with_or_without_a_key(text):
    for row in ({"question": text}, {"question": text, "answer": "B"}, {"question": text, "answer": "dog"}):
        assert column("choices", row) == [PETS[:2]]


def test_options_may_follow_lettered_steps():
    steps = "It takes two steps:\n(a) Add 1.\n(b) Halve it.\nWhat is left?"
    assert split_options(f"{steps} (A) 1 (B) 2") == (steps, ("1", "2"))


def test_a_count_in_words_becomes_its_number():
    rows = [{"question": "How many?", "answer": answer} for answer in ("There are 3 cats.", "none", "three")]
    assert column("answer", *rows) == [["3"], ["0"], ["three"]]


def test_a_published_files_strays_do_not_stop_it(caplog):
    def row(answer, listing="A:True\nB:Maybe\nC:False"):
        return {"prompt": f"<image> \nQuestion: Which?\nChoices:\n{listing}", "image_path": "a.png", "answer": answer}

    strays = [row("(B)"), row("False"), row("A\nC"), row("F"), row("B", "A:B\nB:A")]
    assert column("answer", *strays, *[row("A")] * 200)[:5] == [["B"], ["C"], None, None, ["B"]]
    assert "Not scored: row 3, row 4" in caplog.text
    with pytest.raises(UserError, match="row 2: .*none of the options"):
        load(row("C"), row("F"))


@pytest.mark.parametrize(
    ("gold", "expected"),
    [
        ("She has 9 eggs, and 9 * 2 = <<9*2=18>>18.\n#### 18", ["18"]),
        ("<think>Is it <answer>?</think>\n<answer> 4 </answer>", ["4"]),
        ("So the side is $\\boxed{\\frac{1}{2}}$.", ["\\frac{1}{2}"]),
        ("Add them up. The answer is 7.", ["7"]),
        ('["stop", "stop sign"]', ["stop", "stop sign"]),
        ([{"answer": "red"}, {"answer": "pink"}], ["red", "pink"]),
        ("{'style': 'rule', 'ground_truth': '6'}", ["6"]),
        ("[2014, 2016]", ["[2014, 2016]"]),
        ("answer sheet", ["answer sheet"]),
    ],
)
def test_a_gold_answer_loses_its_markup(gold, expected):
    assert column("answer", {"question": "What is it?", "answer": gold}) == [expected]


@pytest.mark.parametrize(
    ("row", "flag", "mend"),
    [
        (
            {"question": "What is it?", "answer": "It has long ears and fur, " * 4},
            "--columns.answer",
            {"answer": "none"},
        ),
        ({"question": "How much is left?", "answer": "hardly any"}, "--kind text", {"kind": "text"}),
        ({"question": "Is it red?", "answer": "(B)"}, "--choices A,B,C,D", {"choices": list("ABCD")}),
        ({"question": "What is painted on it?", "answer": "B"}, "--kind text", {"kind": "text"}),
    ],
)
def test_a_gold_that_no_reply_could_match_is_refused_with_its_mend(row, flag, mend):
    with pytest.raises(UserError, match=f"q.jsonl, row 1: .*{flag}"):
        load(row)
    assert len(read(row, **({"columns": mend} if "answer" in mend else mend))) == 1


def test_a_letter_can_be_an_open_answer():
    assert column("answer", {"question": "Which point is highest?", "answer": "B"}) == [["B"]]
    assert column("answer", *[ASKED | {"answer": answer} for answer in ("C", "12", "red")])[0] == ["C"]


@pytest.mark.parametrize(
    ("text", "is_number"),
    [
        ("Which country has the largest number of visitors?", False),
        ("The chart shows the number of visitors. In which month is it highest?", False),
        ("Who scored the greatest number of goals?", False),
        ("What is the colour of the bar with the least number of votes?", False),
        ("What fruit has the largest number of sales?", False),
        ("Is the number of cubes greater than the number of balls?", False),
        ("Which bar shows how many people left?", False),
        ("According to the chart, which shop sold the smallest number of hats?", False),
        ("In which year was the number of visitors highest?", True),
        ("What is the number of cubes?", True),
        ("Identify the number of cats.", True),
        ("For which n is the number of divisors 3?", True),
        ("How many are there? Is it hard?", True),
        ("What is the number of primes below 9, which are odd?", True),
        ("Find the number of pairs, where both are even.", True),
        ("Of the cubes which are red, how many are large?", True),
        ("Do you know how many there are?", True),
        ("Ann, who is six, has 3 hats. How many are left if she loses one?", True),
        ("When 3 leave, what is the number of cats?", True),
    ],
)
def test_a_number_is_demanded_only_where_one_is_asked_for(text, is_number):
    assert asks_for_a_number(text) == is_number


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user([{"type": "image"}, {"type": "text", "text": "How many?"}])], "images": ["a.png"], "gt": "4"},
        {"prompt": [user("How many?")], "image": "a.png", "completion": [assistant("4")]},
        {"prompt": [user("<image>How many?"), assistant("Let me see.")], "images": [{"image": "file://a.png"}]}
        | {"reward_model": {"ground_truth": "4"}},
        {"conversations": [{"from": "human", "value": "How many?\n<image>"}, {"from": "gpt", "value": "4"}]}
        | {"image": "a.png"},
        {"messages": [{"role": "system", "content": "Be brief."}, user("<image>How many?"), assistant("There are 4.")]}
        | {"images": ["a.png"]},
        {
            "messages": [
                user([{"type": "image", "image": "a.png"}, {"type": "text", "text": "How many?"}]),
                assistant("4"),
            ]
        },
        {"messages": json.dumps([user("How many?"), assistant("<answer>4</answer>")]), "photo": "a.png"},
        {"problem": "<image>\nHow many?", "images": ["a.png"], "answer": 4},
    ],
)
def test_the_formats_of_trainers_read_alike(row):
    expected = [{"id": "row-1", "question": "How many?", "choices": [], "kind": "number", "images": 1, "answer": ["4"]}]
    assert read(row) == seen(load_questions(DataConfig(IN_MEMORY), [row])) == expected
    datasets.Dataset.from_list([row], on_mixed_types="use_json").to_parquet("q.parquet")
    assert seen(load_questions(DataConfig("q.parquet"))) == expected


def test_a_chat_with_its_image_inline():
    url = "data:image/png;base64," + base64.b64encode(Path("a.png").read_bytes()).decode()
    turn = user([{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": url}}])
    assert load({"messages": [turn]}).questions[0].images[0].load(10**6).size == (40, 32)


def test_an_assistants_turn_never_reaches_the_model(caplog):
    essay = "The picture shows rather a lot of things, all of which would take some time to list in full."
    turns = [user("<image>Which?\nA. cat\nB. dog"), assistant("It is B, the SECRET."), user("<image>Describe this.")]
    first, second = read({"id": "c", "images": ["a.png", "b.png"], "messages": [*turns, assistant(essay)]})
    assert (first["id"], first["question"], first["images"]) == ("c-1", "Which?", 1)
    assert (second["id"], second["question"], second["images"], second["answer"]) == ("c-2", "Describe this.", 2, None)
    assert "asked alone" in caplog.text and "Not scored" in caplog.text
    assert column("answer", {"messages": [turns[0], assistant("The answer is (B).")], "image": "a.png"}) == [["B"]]


def test_placeholders():
    def text(written, name="problem", images=("a.png",)):
        return column("question", {name: written, "images": images})[0]

    assert text("Look.\n<image>\nFind x.") == "Look.\nFind x."
    assert text("Is <image> larger than <image>?", images=["a.png", "b.png"]) == "Is [image 1] larger than [image 2]?"
    assert text("<image><image>Same?", images=["a.png", "b.png"]) == "Same?"
    assert text("What does <image> mean in SVG?", "question") == "What does <image> mean in SVG?"
    with pytest.raises(UserError, match="row 1: .*no image.*--columns.image"):
        text("<image>Find x.", images=[])


@pytest.mark.parametrize(
    "flag",
    [
        {"split": "test"},
        {"data_config": "en"},
        {"image_root": "."},
        {"choices": ["x", "y"]},
        {"kind": "number"},
        {"answer_format": "index0"},
        {"subset_seed": 1},
        {"question": "What?"},
    ],
)
def test_a_flag_without_effect_is_refused(flag):
    with pytest.raises(UserError, match=f"--{next(iter(flag))}"):
        load(ASKED | {"choices": PETS}, **flag)


def test_a_split_column_is_selected_from_and_rows_keep_their_numbers():
    rows = [ASKED | {"split": name} for name in ("train", "val", "train")]
    assert column("id", *rows, split="validation") == ["row-2"] and len(read(*rows)) == 3
    with pytest.raises(UserError, match="--split test selects nothing.*train, val"):
        load(*rows, split="test")


def test_a_limit_reads_on_only_while_the_format_is_open():
    def long_file(answer, last):
        write_lines("q.jsonl", [ASKED | {"choices": PETS, "answer": answer}] * 1500)
        Path("q.jsonl").write_text(Path("q.jsonl").read_text() + last)
        return load_questions(DataConfig("q.jsonl", limit=2))

    assert len(long_file("A", "never parsed").questions) == 2
    assert seen(long_file(1, json.dumps(ASKED | {"choices": PETS, "answer": 0})))[0]["answer"] == ["B"]


def test_the_description_says_what_was_understood():
    rows = [{"query": "Which?", "photo": "a.png", "opa": "x", "opb": "y", "cop": 0}, {"query": "Why?"}]
    assert load(*rows).description == (
        "2 questions (from query), 1 image (from photo), 2 options for 1 of them (from opa, opb), "
        "1 answer (from cop, as indices from 0)"
    )
    assert load(ASKED).description == "1 question (from question), no images, no options, no answers"


@pytest.mark.parametrize(
    "words",
    [["robin,", "blue", "jay,", "wren"], ["robin,blue", "jay,", "wren,"], ["robin", ",", "blue jay", ",", "wren"]],
)
def test_choices_that_a_shell_cut_at_the_spaces(words):
    for typed, meant in ((words, ["robin", "blue jay", "wren"]), [["Paris, France", "Rome, Italy"]] * 2):
        assert from_arguments(DataConfig, ["--choices", *typed])["choices"] == meant


def test_a_file_of_choices_has_its_limits():
    with pytest.raises(UserError, match="no file birds.txt"):
        read_classes(["birds.txt"])
    Path("birds.txt").write_text("".join(f"bird {number}\n" for number in range(1000)))
    assert column("answer", {"image": "a.png", "label": "bird_26"}, question="?", choices=["birds.txt"]) == [["AA"]]
    for content, message in ((b"a\n" * 1001, "2 to 1,000"), (b"\n", "2 to 1,000"), (b"m\xe9sange\nb", "not UTF-8")):
        Path("birds.txt").write_bytes(content)
        with pytest.raises(UserError, match=message):
            read_classes(["birds.txt"])
