"""Users' own files, folders and data sets."""

import base64
import csv
import json
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
from conftest import COLOURS, read_lines, save_noise, write_lines
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

import ttrl
from ttrl.data.formats.options import split_options
from ttrl.data.images import Picture
from ttrl.data.load import load_questions
from ttrl.data.split import hold_out, stratified_subset
from ttrl.data.types import DataConfig, Question
from ttrl.errors import UserError

CLEAN = [
    ("q1", "Which, if any?", ("NA", "007", "1.50"), "B", 1),
    ("q2", "Какой цвет?", ("red", "None", "null"), "A", 1),
]


def load(data, **settings):
    return load_questions(DataConfig(str(data), **settings))


def contents(data, **settings):
    read = load(data, **settings)
    answers = {name: gold.accepted[0] for name, gold in read.key.items()}
    return [(q.id, q.text, q.choices, answers.get(q.id), len(q.images)) for q in read.questions]


@pytest.fixture
def rows():
    save_noise(Path("a.png"))
    return [{"id": i, "image": "a.png", "question": q, "choices": list(c), "answer": a} for i, q, c, a, _ in CLEAN]


def write_table(name, lines, delimiter=",", encoding="utf-8"):
    with Path(name).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows(lines)
    return name


def test_every_format_reads_alike(rows):
    write_lines("q.jsonl", rows)
    Path("q.json").write_text(json.dumps(rows, indent=2))
    cells = [[row["id"], "a.png", row["question"], json.dumps(row["choices"]), row["answer"]] for row in rows]
    write_table("q.csv", [rows[0], *cells])
    write_table("q.tsv", [rows[0], *cells], "\t")
    table = datasets.Dataset.from_list([row | {"image": Image.open("a.png")} for row in rows])
    table.to_parquet("q.parquet")
    table.save_to_disk("saved")
    datasets.DatasetDict(train=table.select([0]), test=table).save_to_disk("splits")
    for name in ("q.jsonl", "q.json", "q.csv", "q.tsv", "q.parquet", "saved", "splits"):
        assert contents(name) == CLEAN, name
        assert load(name).questions[0].images[0].load(10_000).tobytes() == Image.open("a.png").tobytes()
    assert contents("splits", split="train") == CLEAN[:1]


def test_a_hub_id_is_loaded_with_its_config_split_and_columns(rows, monkeypatch):
    Path("mirror/en").mkdir(parents=True)
    renamed = {"question": "Query", "answer": "label"}
    datasets.Dataset.from_list(rows).rename_columns(renamed).to_parquet("mirror/en/dev.parquet")
    card = "---\nconfigs:\n- config_name: en\n  data_files:\n  - {split: dev, path: en/dev.parquet}\n---"
    Path("mirror/README.md").write_text(card)
    real = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *a, **k: real({"lab/set": "mirror"}[name], *a, **k))
    assert contents("lab/set", data_config="en", split="dev", columns=renamed) == CLEAN


@pytest.mark.parametrize("name", ["copy", "copy/data/test.parquet"])
def test_changed_parquet_is_read_afresh(rows, name):
    for count in (2, 1):
        datasets.Dataset.from_list(rows[:count]).remove_columns("image").to_parquet("copy/data/test.parquet")
        assert len(contents(name)) == count


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_a_spreadsheet_export_reads_as_the_clean_file(rows, delimiter):
    cells = [[row["id"], "a.png", row["question"], *row["choices"], "", row["answer"], ""] for row in rows]
    header = ["ID", "Image ", " Question", "A", "B", "C", "D", "ANSWER", ""]
    assert contents(write_table("Q.CSV", [header, cells[0], [""] * 9, [], cells[1]], delimiter, "utf-8-sig")) == CLEAN


@pytest.mark.parametrize("listing", ["A. red\nB. green", "Choices:\n(A) red\n(B) green", "Options: A: red, B: green"])
def test_options_inside_the_question_are_taken_out_and_can_rotate(listing):
    (question,) = load(write_lines("q.jsonl", [{"question": f"What colour?\n{listing}"}])).questions
    assert (question.text, question.choices, question.can_rotate) == ("What colour?", ("red", "green"), True)


WORDS = st.text("abcxyz019 ,", min_size=2, max_size=12).map(str.strip).filter(bool)


@given(st.lists(WORDS, min_size=2, max_size=9), st.sampled_from(["{}. {}", "({}) {}", "{}) {}"]))
def test_listed_options_read_back(options, layout):
    lines = [layout.format(chr(65 + at), option) for at, option in enumerate(options)]
    assert split_options("\n".join(["Which?", *lines])) == ("Which?", tuple(options))


@pytest.mark.parametrize("last", ["None of the above", "Both A and B", "A and C", "C"])
def test_options_that_cite_others_stay_in_order(last):
    assert not Question("q", "Which?", (), ("one", "two", "three", last)).can_rotate
    assert Question("q", "Which?", (), ("one", "two", "three", "A big dog")).can_rotate


def test_a_question_column_of_another_name_is_pointed_out(rows, caplog):
    assert load(write_lines("q.jsonl", [{"image": "a.png", "text": "Name it."}])).questions[0].text == ""
    assert "--columns.question" in caplog.text


def test_ttrv_and_ttrl_files():
    save_noise(Path("photos/ai2d/7.png"))
    prompt = "<image> \nChoose the correct option's letter.\nWhich?\nA. moon\nB. sun"
    row = {"prompt": prompt, "image_path": "/home/them/data/ai2d/7.png", "answer": "B", "source": "gpqa", "id": 7}
    Path("ttrv.json").write_text(json.dumps([row]))
    with pytest.raises(UserError, match=r"ttrv.json, row 1: .*missing.*--image_root"):
        load("ttrv.json")
    ((name, text, *rest),) = contents("ttrv.json", image_root="photos")
    assert (name, "<image>" in text, rest) == ("7", False, [("moon", "sun"), "B", 1])
    Path("ttrl.json").write_text(json.dumps([{"prompt": "Find x.", "answer": "025", "source": "aime", "id": "0"}]))
    assert contents("ttrl.json") == [("0", "Find x.", (), "025", 0)] and load("ttrl.json").needs_reasoning


def test_a_vlmevalkit_table():
    large = base64.b64encode(save_noise(Path("a.png"), size=(300, 300)).read_bytes()).decode()
    header = ["index", "image", "hint", "question", "A", "B", "C", "answer", "category"]
    lines = [[1, large, "Look.", "Two\nlines?", "NA", "x", "", "A", "ocr"], [2, 1, "", "Same?", "y", "n", "?", "C", ""]]
    lines += [[3, str([large, large]), "", "Both?", "", "", "", "yes", "pairs"]]
    write_table("bench.tsv", [header, *lines], "\t")
    assert contents("bench.tsv") == [
        ("1", "Look.\nTwo\nlines?", ("NA", "x"), "A", 1),
        ("2", "Same?", ("y", "n", "?"), "C", 1),
        ("3", "Both?", (), "yes", 2),
    ]
    assert load("bench.tsv").strata["1"] == {"category": "ocr"}


def test_a_folder_of_photos():
    for number, name in enumerate(["Cat/1.JPG", "Cat/2.png", "big_dog/3.jpeg", "big_dog/.hidden.png"]):
        save_noise(Path("pets", name), number)
    Path("pets/notes.txt").write_text("not a photo")
    found = contents("pets", question="Which?", choices=["big dog", "cat"])
    assert sorted((name, answer) for name, _, _, answer, _ in found) == [
        ("1.JPG", "B"),
        ("2.png", "B"),
        ("3.jpeg", "A"),
    ]
    assert not load("pets/Cat", question="Which?", choices=["big dog", "cat"]).key
    with pytest.raises(UserError, match="--question"):
        load("pets")
    with pytest.raises(UserError, match="'big_dog' is none of the options"):
        load("pets", question="Which?", choices=["dog", "cat"])


def test_photos_as_they_come():
    def loaded(image, name, **options):
        image.save(name, **options)
        return Picture(name).load(10_000)

    exif = Image.Exif()
    exif[0x0112] = 6
    assert loaded(Image.new("RGB", (40, 20)), "turned.jpg", exif=exif).size == (20, 40)
    assert loaded(Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "clear.png").getpixel((0, 0)) == (255, 255, 255)
    assert loaded(Image.new("L", (8, 8), 90), "grey.png").getpixel((0, 0)) == (90, 90, 90)
    assert loaded(Image.new("I;16", (8, 8), 90 * 257), "deep.png").getpixel((0, 0)) == (90, 90, 90)
    assert loaded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "print.jpg").getpixel((0, 0)) == (255, 0, 0)
    assert loaded(Image.new("RGB", (400, 100)), "wide.png").size == (200, 50)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": "gone.png"}, "is missing"),
        ({"image": "half.jpg"}, "is broken"),
        ({"image": "text.png"}, "is broken"),
        ({"image": "huge.png"}, "over the limit"),
        ({"id": "q1"}, "duplicate of .*row 1"),
        ({"answer": "purple"}, "none of the options"),
        ({"answer": "F"}, "none of the options"),
        ({"question": "x" * 100_001}, "over the limit"),
        ({"question": "", "image": ""}, "neither a question nor an image"),
        ({"choices": ["only"]}, "2 to 1,000 options"),
    ],
)
def test_a_bad_row_is_named_before_any_model_loads(rows, change, message):
    whole = save_noise(Path("whole.jpg"), size=(200, 200)).read_bytes()
    Path("half.jpg").write_bytes(whole[: len(whole) // 2])
    Path("text.png").write_text("hello")
    if change.get("image") == "huge.png":
        Image.new("1", (12_000, 11_000)).save("huge.png")
    write_lines("q.jsonl", [rows[0], rows[1] | change])
    with pytest.raises(UserError, match=f"q.jsonl, row 2: .*{message}"):
        ttrl.train(data="q.jsonl", model="no/such-model", wandb="off")
    assert not Path("runs").exists()


def test_a_number_that_may_be_an_index_or_a_text_is_ambiguous():
    write_lines("q.jsonl", [{"question": "How many?", "choices": ["2", "4", "6"], "answer": 2}])
    with pytest.raises(UserError, match="row 1: the answer '2' is ambiguous.*--answer_format"):
        load("q.jsonl")
    formats = ("text", "index1", "index0")
    assert [contents("q.jsonl", answer_format=form)[0][3] for form in formats] == ["A", "B", "C"]


def test_a_prompt_past_the_limit_is_refused_by_id(quick):
    with pytest.raises(UserError, match="Question q0 takes .* over the limit of 20"):
        ttrl.evaluate(**quick, max_prompt_tokens=20)


def test_no_image_is_decoded_before_the_model_loads(quick, monkeypatch):
    load = ImageFile.ImageFile.load
    monkeypatch.setattr(
        ImageFile.ImageFile, "load", lambda one: pytest.fail("decoded") if one.size == (40, 32) else load(one)
    )
    monkeypatch.setattr("ttrl.commands.engines.load_model", lambda *_: sys.exit("reached the model"))
    with pytest.raises(SystemExit, match="reached the model"):
        ttrl.train(**quick, adapt=4)


def test_ttrl_data_prints_a_file_that_reads_back_and_loads_no_model(questions):
    script = "import sys; from ttrl.commands.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    printed = subprocess.run(
        [sys.executable, "-c", script, "data", "--data", questions], capture_output=True, check=True
    )
    Path("again.jsonl").write_bytes(printed.stdout)
    assert contents("again.jsonl") == contents(questions) and read_lines("again.jsonl")[1]["half"] == "odd"


@pytest.mark.parametrize("seed", range(5))
def test_no_image_is_on_both_sides_of_the_split(seed):
    names = [str(save_noise(Path(f"{number}.png"), number % 6)) for number in range(12)]  # each under two names
    rows = [{"image": name, "question": text, "choices": COLOURS} for name in names for text in ("One?", "Two?")]
    trained, held_out = hold_out(load(write_lines("q.jsonl", rows)).questions, 5, seed)
    assert len(trained) == 5 and held_out
    assert not {q.images[0].digest for q in trained} & {q.images[0].digest for q in held_out}


def test_a_stratified_subset_is_seeded_proportional_and_keeps_small_strata():
    sizes = {"English": 900, "Chinese": 600, "Polish": 20}
    cells = {f"{name}{at}": (name, f"subject {at % 3}") for name, size in sizes.items() for at in range(size)}
    chosen = stratified_subset(cells, 200, seed=42, minimum=10)
    counts = [sum(name.startswith(language) for name in chosen) for language in sizes]
    assert counts == pytest.approx([114, 76, 10], abs=2) and sum(counts) == 200 and counts[2] == 10
    assert (
        chosen == stratified_subset(dict(reversed(cells.items())), 200, 42, 10) != stratified_subset(cells, 200, 1, 10)
    )
