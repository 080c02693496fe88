"""Folders, spreadsheets and photos as people have them."""

import json
import os
import struct
import unicodedata
from pathlib import Path

import datasets
import numpy
import openpyxl
import pytest
from conftest import save_noise, write_lines
from PIL import Image, PngImagePlugin

from ttrl.data.images import Picture
from ttrl.data.load import load_questions
from ttrl.data.split import hold_out
from ttrl.data.types import DataConfig
from ttrl.errors import UserError

TABLE = [["Photo", "Question", "Answer"], ["a.png", "What is the code?", "007"], ["a.png", "How many, in all?", "12"]]
EXPECTED = [("What is the code?", 1, "007"), ("How many, in all?", 1, "12")]


def load(data, **settings):
    return load_questions(DataConfig(str(data), **settings))


def contents(data, **settings):
    read = load(data, **settings)
    return [(q.text, len(q.images), read.key[q.id].accepted[0]) for q in read.questions]


def photos(*names):
    for number, name in enumerate(names):
        save_noise(Path("set", name), number)


def classes(**settings):
    data = load("set", question="What is it?", **settings)
    return {q.id: data.key[q.id].accepted[0] if q.id in data.key else None for q in data.questions}


def test_class_folders_inside_splits(caplog):
    photos("train/cat/1.png", "train/dog/2.png", "test/cat/3.png", "test/dog/4.png")
    assert classes(split="test") == {"3.png": "cat", "4.png": "dog"}
    assert classes(split="test", choices=["dog", "cat"]) == {"3.png": "B", "4.png": "A"}
    assert set(classes().values()) == {"cat", "dog"} and "--split takes one" in caplog.text
    with pytest.raises(UserError, match="--split validation selects nothing"):
        classes(split="validation")


def test_a_split_is_no_class_and_a_class_is_no_split():
    photos("train/1.png", "test/2.png")
    assert classes() == {"1.png": None, "2.png": None}
    photos("bus/3.png", "car/4.png")
    assert classes()["1.png"] == "train"


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_hub_image_folder_with_splits(suffix):
    photos("train/1.png", "test/2.png")
    for split, name, label in (("train", "1.png", "cat"), ("test", "2.png", "dog")):
        table = datasets.Dataset.from_list([{"file_name": name, "label": label}])
        {"csv": table.to_csv, "jsonl": table.to_json, "parquet": table.to_parquet}[suffix](
            f"set/{split}/metadata.{suffix}"
        )
    assert list(classes(split="train").values()) == ["cat"] and list(classes().values()) == ["dog"]
    assert "of the test split" in load("set", question="What?").description
    with pytest.raises(UserError, match="--split dev selects nothing"):
        classes(split="dev")


def test_one_metadata_file_for_all_splits():
    photos("train/1.png", "test/2.png")
    Path("set/metadata.csv").write_text("file_name,label\ntrain/1.png,cat\ntest/2.png,dog\n")
    assert classes(split="test") == {"row-2": "dog"}


def test_a_parquet_file_of_paths_beside_its_photos():
    photos("1.png", "2.png", "3.png")
    datasets.Dataset.from_list([{"image": "2.png", "answer": "dog"}]).to_parquet("set/labels.parquet")
    assert classes() == {"row-1": "dog"}


def test_a_folder_with_a_file_for_each_split():
    Path("set").mkdir()
    for split in ("train", "test"):
        write_lines(f"set/{split}.jsonl", [{"question": f"In {split}?", "answer": "yes"}])
    assert contents("set") == contents("set/test.jsonl", split="test") == [("In test?", 0, "yes")]
    assert contents("set", split="train")[0][0] == "In train?"


@pytest.mark.parametrize("layout", ["{}/2023", "2023/{}", "images/{}", "{}/day_{}", "batch{1}/{0}", "{}/in{}door"])
def test_the_class_is_found_at_its_depth(layout):
    photos(*(f"{layout.format(name, at)}/{name}.png" for at, name in enumerate(("cat", "dog"))))
    assert classes() == {"cat.png": "cat", "dog.png": "dog"}
    assert classes(choices=["cat", "dog"]) == {"cat.png": "A", "dog.png": "B"}


def test_two_levels_of_words_are_pointed_out(caplog):
    photos("mammal/cat/1.png", "bird/emu/2.png")
    assert classes()["1.png"] == "mammal" and "--columns.answer folder_2" in caplog.text
    assert classes(columns={"answer": "folder_2"})["1.png"] == "cat"


def test_class_folders_match_options_however_they_are_spelled():
    photos("blue-jay/1.png", unicodedata.normalize("NFD", "Mésange/2.png"))
    assert classes(choices=["mésange", "blue jay"]) == {"1.png": "B", "2.png": "A"}
    assert classes()["2.png"] == "mésange"


def test_every_file_among_photos_is_read_or_named(caplog):
    photos("1.ppm", "2.jp2", "3.jpe", "4.heic", "5.HEIC")
    Path("set/6.dng").write_bytes(b"raw")
    datasets.Dataset.from_list([{"score": 1}]).to_parquet("set/stray.parquet")
    data = load("set", question="What?")
    assert [q.images[0].load(10**6).size for q in data.questions] == [(40, 32)] * 5
    assert "2 in" in caplog.text and "6.dng, stray.parquet" in caplog.text


def test_a_name_that_is_not_utf8_gives_an_id_that_is():
    photos(os.fsdecode(b"m\xe9sange.png"))
    (question,) = load("set", question="What?").questions
    assert json.dumps(question.id, ensure_ascii=False).encode() == rb'"m\\xe9sange.png"'
    assert question.images[0].load(10**6).size == (40, 32)


def test_all_broken_photos_are_named_at_once_or_tolerated():
    broken = ["3.jpg", "7.png", "9.heic"]
    for name in [*broken, *(f"whole{number}.jpg" for number in range(9))]:
        content = save_noise(Path("set", name), size=(120, 120)).read_bytes()
        Path("set", name).write_bytes(content[: len(content) // 2] if name in broken else content)
    with pytest.raises(UserError) as refusal:
        load("set", question="What?")
    assert all(name in str(refusal.value) for name in broken) and "whole" not in str(refusal.value)
    data = load_questions(DataConfig("set", question="What?"), tolerant=True)
    assert sorted(data.unreadable) == broken and len(data.questions) == 12


RAMP = numpy.arange(256).reshape(16, 16)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("float.tif", (RAMP / 255).astype("float32")),
        ("signed.tif", (RAMP * 8 - 1000).astype("float32")),
        ("int32.tif", (RAMP * 100_000).astype("int32")),
        ("twelve.png", (RAMP * 4095 // 255).astype("uint16")),
        ("sixteen.png", (RAMP * 257).astype("uint16")),
        ("big-endian.tif", (RAMP * 257).astype(">u2")),
    ],
)
def test_deep_greys_keep_their_picture(name, values):
    Image.fromarray(values).save(name)
    assert abs(numpy.asarray(Picture(name).load(10**6))[..., 0] - RAMP).max() <= 1


@pytest.mark.parametrize(("tag", "text"), [(0x11A, b"72\0\0"), (0x128, b"in\0\0")])
def test_a_mistyped_exif_tag_does_no_harm(tag, text):
    entries = struct.pack("<HHIHH", 0x112, 3, 1, 6, 0) + struct.pack("<HHI4s", tag, 2, 3, text)
    Image.new("RGB", (12, 8)).save("a.jpg", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4))
    assert load(".", question="What?").questions[0].images[0].load(10**6).size == (8, 12)


def test_a_png_with_megabytes_of_metadata_loads():
    history = PngImagePlugin.PngInfo()
    history.add_text("history", "x" * 1_500_000, zip=True)
    Image.new("RGB", (12, 8)).save("text.png", pnginfo=history)
    Image.new("RGB", (12, 8)).save("profile.png", icc_profile=bytes(1_500_000))
    assert [q.images[0].load(10**6).size for q in load(".", question="What?").questions] == [(12, 8)] * 2


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_twins_that_differ_in_metadata_stay_on_one_side(suffix):
    Path("set").mkdir()
    for number in range(8):
        for twin in ("a", "b"):
            exif = Image.Exif()
            exif[0x010E] = twin * (10 if twin == "a" else 3000)
            Image.open(save_noise(Path("noise.bmp"), number)).save(f"set/{number}{twin}.{suffix}", exif=exif)
    trained, held_out = hold_out(load("set", question="What?").questions, 4, seed=0)
    assert {q.id[0] for q in held_out} == set("01234567") - {q.id[0] for q in trained}


@pytest.mark.parametrize("above", ["", "Bird survey\n", "Survey, by Ann;;\n\nExported 2024-05-01\n", "sep=;\n"])
def test_title_rows_above_the_header(above):
    save_noise(Path("a.png"))
    Path("q.csv").write_text(above + "".join(";".join(cells) + "\n" for cells in TABLE))
    assert contents("q.csv") == EXPECTED


def test_a_csv_that_is_not_utf8_is_refused():
    Path("q.csv").write_bytes("question\nUne mésange?\n".encode("cp1252"))
    with pytest.raises(UserError, match=r"q.csv is not UTF-8 text. Save it as UTF-8 \(in Excel: CSV UTF-8\)"):
        load("q.csv")


def test_a_workbook_reads_as_it_is_shown():
    save_noise(Path("a.png"))
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Survey")
    for cells in (["Bird survey"], [], TABLE[0], [*TABLE[1][:2], 7], [None, TABLE[2][1], 12.0]):
        sheet.append(cells)
    sheet["C4"].number_format = "000"
    sheet.merge_cells("A4:A5")
    book.save("q.xlsx")
    assert contents("q.xlsx") == contents("q.xlsx", split="survey") == EXPECTED
    sheet["C5"] = "=3*4"
    book.save("q.xlsx")
    with pytest.raises(UserError, match="C5: its formula has no stored result"):
        load("q.xlsx")
    Path("q.xlsx").write_text("no workbook")
    with pytest.raises(UserError, match="not a readable Excel workbook"):
        load("q.xlsx")
