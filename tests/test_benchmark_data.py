"""Each benchmark's declaration, on small Parquet files with its published schema."""

from pathlib import Path

import datasets
import pytest
import yaml
from PIL import Image

from ttrl.data.benchmarks import BENCHMARKS, find_benchmark
from ttrl.data.load import load_questions
from ttrl.data.scoring import is_correct
from ttrl.data.types import DataConfig, Gold
from ttrl.report.metrics import benchmark_scores
from ttrl.rollouts.wording import Wording

IMAGE = Image.new("RGB", (8, 8), "red")
LEAK = "LEAKED"
ASKED = {"image": IMAGE, "question": "Which?"}
MATHVISTA = {"question": "Which?", "image": "images/1.jpg", "decoded_image": IMAGE, "query": LEAK, "unit": None}
MATHVISTA |= {"choices": None, "precision": None, "question_type": "free_form", "metadata": {"task": "figures"}}
MMMU = {"image_1": IMAGE, "image_2": None, "explanation": LEAK, "question": "What is <image 1>?"}

# For each: its rows, and for each question its options, gold answer and number of images.
CASES = {
    "cv-bench": (
        [ASKED | {"idx": 0, "choices": ["3", "2"], "answer": "(B)", "prompt": LEAK, "source": "COCO"}],
        [(("3", "2"), "B", 1)],
    ),
    "realworldqa": (
        [
            ASKED | {"question": "Which?\nA. Left\nB. Right\nAnswer directly with only the letter.", "answer": "B"},
            ASKED | {"answer": "Downhill"},
        ],
        [(("Left", "Right"), "B", 1), ((), "Downhill", 1)],
    ),
    "countbench": ([ASKED | {"text": LEAK, "number": 4}], [((), "4", 1)]),
    "countqa": (
        [{"image": IMAGE, "questions": ["Cups?", "Pens?"], "answers": ["12", "3"], "full_config": LEAK}],
        [((), "12", 1), ((), "3", 1)],
    ),
    "mathvista": (
        [
            MATHVISTA | {"pid": "1", "choices": ["2", "1", "A"], "answer": "1", "answer_type": "text"},
            MATHVISTA | {"pid": "2", "answer": "1.2", "answer_type": "float", "precision": 1.0, "unit": "cm"},
        ],
        [(("2", "1", "A"), "B", 1), ((), "1.2", 1)],
    ),
    "mmstar": (
        [
            ASKED | {"index": 0, "question": "Which?\nOptions: A: red, green, B: blue, C: nan, D: nan", "answer": "A"},
            ASKED | {"index": 1, "question": "Hint: Use a letter.\nQuestion: Is it?\n(A) Yes\n(B) No", "answer": "B"},
        ],
        [(("red, green", "blue"), "A", 1), (("Yes", "No"), "B", 1)],
    ),
    "ai2d": ([ASKED | {"options": ["2", "B", "0", "A"], "answer": "2"}], [(("2", "B", "0", "A"), "C", 1)]),
    "gqa": ([{"id": "7", "imageId": "n1", "question": "Is it?", "answer": "no", "fullAnswer": LEAK}], [((), "no", 1)]),
    "chartqa": ([{"image": IMAGE, "query": "How much?", "label": ["14"], "human_or_machine": 0}], [((), "14", 1)]),
    "docvqa": ([ASKED | {"questionId": "9", "answers": ["ITC Limited", "itc"], "docId": 3}], [((), "ITC Limited", 1)]),
    "textvqa": ([ASKED | {"question_id": 4, "answers": ["stop"] * 10, "ocr_tokens": [LEAK]}], [((), "stop", 1)]),
    "a-okvqa": (
        [ASKED | {"question_id": "x", "choices": ["cab", "bus"], "correct_choice_idx": 0, "rationales": [LEAK]}],
        [(("cab", "bus"), "A", 1)],
    ),
    "scienceqa": (
        [ASKED | {"choices": ["ice", "gas"], "answer": 1, "hint": "It is hot.", "lecture": LEAK, "solution": LEAK}],
        [(("ice", "gas"), "B", 1)],
    ),
    "mmmu": (
        [
            MMMU | {"id": "validation_Art_1", "options": "['<image 2>', 'oil']", "image_2": IMAGE, "answer": "B"},
            MMMU | {"id": "validation_Math_2", "options": "[]", "answer": "['24/7', '3.429']"},
        ],
        [(("[image 2]", "oil"), "B", 2), ((), "24/7", 1)],
    ),
    "blink": (
        [
            {"idx": "val_1", "question": "Which?", "image_1": IMAGE, "image_2": IMAGE, "explanation": LEAK}
            | {"choices": ["Point A", "Point B"], "answer": "(B)", "prompt": "Which?\n(A) Point A\n(B) Point B"}
        ],
        [(("Point A", "Point B"), "B", 2)],
    ),
    "exams-v": (
        [{"image": IMAGE, "sample_id": key, "answer_key": key, "language": "Bulgarian"} for key in "Вб2e"],
        [(tuple("ABCDE"), letter, 1) for letter in "CBBE"],
    ),
    "math-500": (
        [{"problem": "Solve.", "solution": LEAK, "answer": r"\frac{1}{2}", "unique_id": "test/1.json", "level": 2}],
        [((), r"\frac{1}{2}", 0)],
    ),
    "aime-2024": ([{"ID": "2024-I-1", "Problem": "Find n.", "Solution": LEAK, "Answer": 204}], [((), "204", 0)]),
    "gsm8k": ([{"question": "How far?", "answer": f"{LEAK}\n#### 1,072"}], [((), "1,072", 0)]),
}


def load(name, rows, **settings):
    """From a folder laid out as the Hub's repository is."""
    benchmark, config = BENCHMARKS[name], BENCHMARKS[name].configs[0] or "default"
    tables = {config: rows} | ({benchmark.image_config: [{"id": "n1", "image": IMAGE}]} if name == "gqa" else {})
    for table, content in tables.items():
        features = datasets.Dataset.from_list(content[:1]).features
        images = {column: datasets.Image() for column in features if any(row[column] is IMAGE for row in content)}
        made = datasets.Dataset.from_dict({column: [row[column] for row in content] for column in features})
        made.cast(datasets.Features(made.features | images)).to_parquet(f"mirror/{table}/{benchmark.split}.parquet")
    files = {table: [{"split": benchmark.split, "path": f"{table}/*.parquet"}] for table in tables}
    card = {"configs": [{"config_name": table, "data_files": entry} for table, entry in files.items()]}
    Path("mirror/README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")
    return load_questions(
        DataConfig(name, source="mirror", data_config=config if name == "blink" else None, **settings)
    )


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_reads_its_schema_and_leaks_nothing(name):
    rows, expected = CASES[name]
    data = load(name, rows)
    assert [(q.choices, data.key[q.id].accepted[0], len(q.images)) for q in data.questions] == expected
    for question in data.questions:
        prompt = Wording().chat(question).turns[0]
        assert LEAK not in prompt and prompt.count("Which?") <= 1 and "(A)" not in prompt
        assert all(image.load(64).getpixel((0, 0)) == (255, 0, 0) for image in question.images)
    assert ("It is hot.\nWhich?" in prompt) == (name == "scienceqa")


def test_a_benchmarks_odd_rows_do_not_stop_it():
    rows = [ASKED | {"question": "Which?\nA. Blue\nB. White\nC.Red", "answer": "C"}]
    data = load("realworldqa", [*rows, ASKED | {"question": "How much is left?", "answer": "Half"}])
    assert data.questions[0].choices == ("Blue", "White", "Red")
    assert [gold.accepted for gold in data.key.values()] == [("C",), ("Half",)]


def test_an_image_that_is_an_option_and_a_row_that_cannot_be_read_do_not_stop_a_benchmark(caplog):
    texts = ["Which?\nOptions: A: <image 1>, B: none", "Which?\nOptions: A: , B: none", "Which?\nOptions: A: x, B: y"]
    data = load("mmstar", [ASKED | {"index": at, "question": text, "answer": "A"} for at, text in enumerate(texts)])
    assert [q.choices for q in data.questions] == [("[image 1]", "none"), ("x", "y")] and "row 2" in caplog.text


def test_names_are_found_in_any_spelling():
    names = ["CVBench", "A-OKVQA", "AIME 2024", "lmms-lab/ai2d", "lmms-lab-encoder/ai2d", "flowers"]
    assert list(map(find_benchmark, names)) == ["cv-bench", "a-okvqa", "aime-2024", "ai2d", "ai2d", None]


def test_cv_bench_weighs_its_sources():
    sources = ["ADE20K", "COCO", "COCO", "COCO", "Omni3D"]
    data = load("cv-bench", [CASES["cv-bench"][0][0] | {"idx": at, "source": name} for at, name in enumerate(sources)])
    score = benchmark_scores(data, dict(zip("01234", "BBAAB", strict=True)))["benchmark"]
    assert score == pytest.approx(((1 + 1 / 3) / 2 + 1) / 2)


def test_countqa_has_its_tolerances():
    data = load("countqa", CASES["countqa"][0])
    assert benchmark_scores(data, {"row-1": "13", "row-2": "3"}) == {"within_5%": 0.5, "within_10%": 1.0}


@pytest.mark.parametrize(
    ("rule", "gold", "right", "wrong"),
    [
        ("equal", "2", "two", "12"),
        ("equal", "1,072", "1072", "1.072"),
        ("truncated", "3", "3.7", "4"),
        ("rounded-1", "1.2", "1.24", "1.26"),
        ("words", "t-shirt", "T-shirt.", "shirt"),
        ("mmmu-open", "3.429", "24/7", "3.4"),
        ("mmmu-open", "Tampa", "tampa, florida", "miami"),
        ("mmmu-open", "A", "a", "banana"),
    ],
)
def test_scoring_rules(rule, gold, right, wrong):
    assert [is_correct(answer, Gold((gold,), rule)) for answer in (right, wrong, None)] == [True, False, False]
