"""Class lists, and the folders, rows and pictures that go with them, as people have them."""

import json
from pathlib import Path

import datasets
import numpy
import openpyxl
import plain
import pytest
from conftest import read_lines, save_noise, write_lines
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from plain import rows_of

import ttrl
from ttrl import UserError
from ttrl.answers import same_answer
from ttrl.commands.parsing import from_arguments
from ttrl.data.formats.classes import as_setting, read_classes
from ttrl.data.images import Picture
from ttrl.data.load import load_questions
from ttrl.data.types import IN_MEMORY, DataConfig, Question
from ttrl.rollouts.wording import spoken, suits_names

CASES = read_lines(Path(__file__).with_name("file_cases.jsonl"))
KITCHEN = ["kettle", "tea towel", "mug"]


def cases(kind):
    return pytest.mark.parametrize(
        ("given", "expected"), [(c["input"], c["expected"]) for c in CASES if c["kind"] == kind]
    )


def choices_of(given):
    if "file" in given:
        Path(given["file"]).write_text(given["text"])
    words = [given["file"]] if "file" in given else given.get("words")
    return words and from_arguments(DataConfig, ["--choices", *words])["choices"]


def classes_in(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return read_classes([name])


@cases("choices")
def test_a_class_list_is_asked_by_its_names(given, expected):
    if "__ignore__" in given.get("text", ""):
        with pytest.raises(UserError, match="__ignore__ is a labelling tool's placeholder"):
            read_classes(choices_of(given))
        return
    asked = [spoken(name).lower() for name in read_classes(choices_of(given)).values()]
    assert asked == [name if isinstance(name, str) else name[0] for name in expected["scored"]]


@cases("folder")
def test_a_folder_gives_its_photos_and_their_key(given, expected):
    for number, name in enumerate(given["photos"]):
        save_noise(Path(name), number)
    for link, target in given.get("links", {}).items():
        Path(link).symlink_to(Path(target).resolve())
        Path(target, "loop").symlink_to(Path("photos").resolve())
    config = DataConfig("photos", question="What?", choices=choices_of(given))
    if expected.get("exact"):
        with pytest.raises(UserError, match="'Jersey' and 'jersey' would be asked alike"):
            load_questions(config)
        return
    data = load_questions(config)
    gold = {q: data.key[q.id].accepted[0] for q in data.questions}
    assert expected["photos"] == {
        str(Path(q.images[0].name).relative_to(Path.cwd())): dict(zip(q.letters, q.choices, strict=True)).get(a, a)
        for q, a in gold.items()
    }


@cases("data")
def test_an_awkward_row(given, expected):
    for name in given.get("photos", ()):
        save_noise(Path(name))
    config = DataConfig(write_lines("rows.jsonl", given["rows"]))
    if expected.get("or_refused"):
        with pytest.raises(UserError, match="row 1: option C is not marked like the others"):
            load_questions(config)
        return
    data = load_questions(config)
    (q,) = data.questions
    found = {"question": q.text, "choices": list(q.choices), "kind": q.kind, "image_count": len(q.images)}
    assert expected.items() <= (found | {"answer": data.key and data.key[q.id].accepted[0]}).items()


@pytest.mark.parametrize("listing", ["A. 3\nB. 5\nC 8\nD. 4", "A. 3\nB. 5\nC 8", "(A) 3 (B) 5 C 8"])
def test_an_option_without_its_mark_is_refused_by_its_row(listing):
    with pytest.raises(UserError, match="row 1: option C is not marked"):
        load_questions(DataConfig(write_lines("rows.jsonl", [{"question": f"Which is largest?\n{listing}"}])))


@cases("reply")
def test_an_answer_keeps_its_variable_and_its_base(given, expected):
    read = ttrl.extract_answer(given["reply"], kind=given["kind"], question=given["question"])
    assert same_answer(read, expected["same_as"]) and not same_answer(read, expected["same_as"][:-1].rstrip("_"))


@pytest.mark.parametrize(
    ("name", "text", "labels"),
    [
        ("a.txt", "\ufeffkettle\r\n\r\n tea towel \r\nmug", KITCHEN),
        ("a.txt", "kettle, tea towel, mug\n", KITCHEN),
        ("a.txt", '"kettle",\n"tea towel",\n"mug"\n', KITCHEN),
        ("a.txt", '["kettle", "tea towel", "mug"]', KITCHEN),
        ("a.txt", "1. kettle\n2. tea towel\n3. mug", KITCHEN),
        ("a.txt", "- kettle\n- tea towel\n- mug", KITCHEN),
        ("a.txt", "0 kettle\n1 tea towel\n2 mug", "012"),
        ("a.txt", "kettle 2\ntea towel 0\nmug 1", "201"),
        ("a.txt", "K: kettle\nT: tea towel\nM: mug", "KTM"),
        ("a.txt", "{0: 'kettle',\n 1: 'tea towel',\n 2: 'mug'}", "012"),
        ("a.yaml", "path: ../set\nnames:\n  0: kettle\n  1: tea towel\n  2: mug\n", "012"),
        ("a.yml", "no: kettle\n007: tea towel\nmug:\n", ["no", "007", "mug"]),
        ("a.json", '{"kettle": 0, "tea towel": 1, "mug": 2}', "012"),
        ("a.json", '{"id2label": {"0": "kettle", "1": "tea towel", "2": "mug"}, "depth": 3}', "012"),
        ("a.csv", "kettle\ntea towel\nmug\n", KITCHEN),
        ("a.csv", "kettle,tea towel,mug\n", KITCHEN),
        ("a.csv", "sep=,\nkettle\ntea\u00a0towel\nmug\n", KITCHEN),
        ("a.csv", "Class\nkettle\ntea towel\nmug\n", KITCHEN),
        ("a.csv", "0,kettle\n1,tea towel\n2,mug\n", "012"),
        ("a.csv", "Kitchen things\n\nLabel;Name;Count\nK;kettle;3\nT;tea towel;9\nM;mug;1\n", "KTM"),
        ("a.tsv", "id\tlabel\n4\tkettle\n9\ttea towel\n6\tmug\n", "496"),
    ],
)
def test_every_form_of_a_class_file(name, text, labels):
    assert classes_in(name, text) == dict(zip(labels, KITCHEN, strict=True))


def test_a_workbook_of_classes():
    book = openpyxl.Workbook()
    for row in [("id", "name"), *enumerate(KITCHEN)]:
        book.active.append(row)
    book.save("a.xlsx")
    assert read_classes(["a.xlsx"]) == dict(zip("012", KITCHEN, strict=True))


@pytest.mark.parametrize(
    "names",
    [
        ["0 stars", "1 star", "2 stars"],
        ["2 doors", "4 doors"],
        ["grade 1", "grade 2", "grade 3"],
        ["1.5 litre", "2.5 litre"],
        ["1_star", "2_stars"],
        ["7 Up", "3 Musketeers", "cola"],
        ["iPhone", "McDonald", "Paris, France"],
    ],
)
def test_numbers_that_belong_to_the_names_stay(names):
    assert list(classes_in("a.txt", "\n".join(names)).items()) == list(zip(names, names, strict=True))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "1 person\n2 people", "may be an index.*A class file is"),
        ("a.txt", "Classes:\ncat\ndog", "'Classes:' is unclear"),
        ("a.txt", "tan\nred\ntan", "asked alike"),
        ("a.txt", "tea_towel\nTea towel", "asked alike"),
        ("a.txt", "cat\n" + "x" * 60_000, "1 to 500 characters"),
        ("a.txt", "".join(f"bird {number}\n" for number in range(1001)), "2 to 1,000"),
        ("a.txt", "\n", "2 to 1,000"),
        ("a.csv", "latin,english\nTurdus,thrush\nPica,magpie", "headed `name`"),
        ("a.yaml", "birds: [robin, wren, emu]\nfish: [cod]", "something other than labels"),
        ("a.json", '["cat", "dog"', "Expecting"),
        ("a.json", '{"0": "cat", "1": "dog", "version": "two"}', "'version' is no numbered name"),
        ("a.csv", "id,name\n", "no names"),
    ],
)
def test_what_is_unclear_is_refused(name, text, message):
    with pytest.raises(UserError, match=f"{name}: .*{message}"):
        classes_in(name, text)


@given(st.lists(st.text("aB01 _.:-,", min_size=1, max_size=7), min_size=2, max_size=4))
def test_a_list_is_refused_or_is_stored_so_that_it_reads_back(labels):
    try:
        classes = read_classes(labels)
    except UserError:
        return
    assert len(classes) == len(labels) and read_classes(json.loads(json.dumps(as_setting(classes)))) == classes


@pytest.mark.parametrize("flag", ["--question", "--choices"])
def test_a_repeated_question_or_list_is_refused(flag):
    with pytest.raises(UserError, match=f"{flag} is given twice"):
        from_arguments(DataConfig, [flag, "cat,dog", flag, "emu,owl"])


def test_the_model_is_asked_the_name_and_all_else_has_the_label(small, capsys, caplog):
    for number, folder in enumerate(["Erithacus rubecula", "wren"] * 2):
        save_noise(Path(f"photos/{folder}/{number}.png"), number)
    Path("birds.yaml").write_text("Erithacus rubecula: robin\nTroglodytes: wren\n")
    task = small | {"data": "photos", "question": "What?"}
    summary = ttrl.train(**task, choices="birds.yaml", adapt=2, epochs=1, preflight=False, output="run")
    assert "'Robin', 'Wren'" in capsys.readouterr().err + caplog.text and summary["labelled"] == 2
    labels = {"Erithacus rubecula": "robin", "Troglodytes": "wren"}
    assert {(row["answer"], row["name"]) for row in rows_of("run/predictions.csv")} <= labels.items()
    assert {row["class"] for row in summary["classes"]} == labels.keys()
    by_label = ttrl.predict(**small | {"data": "photos"}, adapter="run")
    by_name = ttrl.predict(**task | {"columns": {"answer": "none"}}, choices=["robin", "wren"], adapter="run")
    assert [(labels[one.answer], one.confidence) for one in by_label] == [(p.answer, p.confidence) for p in by_name]


def test_a_tables_answers_may_be_labels():
    save_noise(Path("a.png"))
    rows = write_lines("q.jsonl", [{"image": "a.png", "answer": answer} for answer in ("1", "foxglove", "7")])
    data = load_questions(DataConfig(rows, question="What?", choices={"7": "foxglove", "1": "yarrow"}))
    assert [gold.accepted[0] for gold in data.key.values()] == ["B", "A", "A"]


def test_a_data_sets_class_labels_are_the_options():
    rows = datasets.Dataset.from_dict({"image": [str(save_noise(Path("a.png")))], "label": [2]})
    rows = rows.cast_column("image", datasets.Image()).cast_column("label", datasets.ClassLabel(names=KITCHEN))
    data = load_questions(DataConfig(IN_MEMORY, question="What?"), rows)
    assert data.questions[0].choices == tuple(KITCHEN) and data.key["row-1"].accepted == ("C",)


@pytest.mark.parametrize("names", [("Grade A", "Grade B", "Grade C"), ("vitamin C tablet", "plaster", "A syringe")])
def test_a_letter_inside_a_name_cites_no_option(names):
    question = Question("q", "What is it?", choices=names)
    assert question.can_rotate and suits_names(question)


def test_options_that_would_be_spoken_alike_keep_their_letters():
    assert not suits_names(Question("q", "What is it?", choices=("Jersey", "jersey", "hat")))


def grey16(low, high):
    return numpy.linspace(low, high, 64 * 64).reshape(64, 64).astype("uint16")


def faint_pictures():
    hot, icon = grey16(20, 600), Image.new("RGBA", (64, 64), (0, 0, 0, 0))
    hot[5, 5] = 65535
    icon.paste((255, 255, 255, 255), (16, 16, 48, 48))
    return [*map(Image.fromarray, (grey16(50800, 51700), hot, grey16(3000, 65535))), icon]


@pytest.mark.parametrize("number", range(4))
def test_a_faint_picture_reaches_the_model_with_its_contrast(number):
    faint_pictures()[number].save("a.png")
    assert numpy.ptp(numpy.percentile(Picture("a.png").load(10**6), (10, 90))) > 190


def test_the_cards_snippet_shows_a_picture_as_ttrl_does(small):
    ttrl.train(**small, limit=2, epochs=1, preflight=False, guard=False, output="run")
    shown = plain.snippet_of("run/adapter")["as_shown"]
    for image in faint_pictures():
        image.save("a.png")
        assert shown(Image.open("a.png"), 1024).tobytes() == Picture("a.png").load(1024).tobytes()


def test_a_strip_stays_within_the_limit_once_shrunk(checkpoint):
    photos = [Image.new("RGB", size) for size in ((32, 32), (100, 19950))]
    made = ttrl.predict(data=photos, model=checkpoint("qwen2.5-vl"), question="What?", choices=KITCHEN, max_pixels=3000)
    assert all(one.answer for one in made)


def test_two_opened_files_of_one_name_stay_two_pictures(monkeypatch, tmp_path):
    opened = []
    for number in range(2):
        monkeypatch.chdir(save_noise(tmp_path / f"{number}/1.png", number).parent)
        opened.append(Image.open("1.png"))
    data = load_questions(DataConfig(IN_MEMORY, question="?"), opened)
    assert [q.images[0].load(10**6).tobytes() for q in data.questions] == [image.tobytes() for image in opened]
