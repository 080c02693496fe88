"""report.html in a real browser."""

import json
import os
import re
import shutil
from pathlib import Path

import plain
import pytest
from conftest import read_lines, save_noise, write_lines
from playwright.sync_api import expect, sync_playwright

import ttrl

HOSTILE = '</script><script>window.ran = 1</script><img src=x onerror="window.ran = 1"> {{ 7 * 7 }} <b>bold</b>'
NAMES = [first + second for first in "ab" for second in "cdefghi"]
ENGINE = (
    "from ttrl.rollouts.types import Reply\n"
    "class Engine:\n"
    "    def __init__(self, config, prompter):\n        self.prompter = prompter\n"
    "    def generate(self, requests):\n"
    f"        return [Reply({HOSTILE!r} + ' Answer: ' + 'ABCD'[r.seed % 4]) for r in requests]\n"
)


@pytest.fixture
def open_report():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    problems = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program, args=offline).new_context().new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on(
            "request",
            lambda request: request.url.partition("#")[0].endswith("report.html") or problems.append(request.url),
        )

        def visit(run):
            page.goto(Path(run, "report.html").resolve().as_uri())
            return page

        yield visit
    assert not problems


def test_text_stays_text_and_the_filters_work(quick, tmp_path, open_report):
    Path("hostile.py").write_text(ENGINE)
    rows = [row | {"question": HOSTILE, HOSTILE: f"<i>{row['half']}"} for row in read_lines(quick["data"])]
    data = write_lines(tmp_path / "data/hostile.jsonl", rows)
    summary = ttrl.evaluate(**quick | {"data": data}, engine="hostile.py:Engine", output="run")
    page = open_report("run")
    expect(page.locator(".finding").first).to_have_text(summary["verdict"])
    page.click("button[value=questions]")
    expect(page.locator(".question").first).to_have_text(HOSTILE)
    page.locator(".card summary").first.click()
    expect(page.locator(".card pre").first).to_contain_text(HOSTILE)
    assert page.evaluate("window.ran") is None and page.locator("b, i").count() == 0
    assert page.locator(".card img").first.evaluate("image => image.naturalWidth") == 40
    assert page.locator("polyline").count() == 4

    gold = {row["id"]: row["answer"] for row in rows}
    first = {row["question_id"]: row["answer"] for row in reversed(read_lines("run/rollouts.jsonl"))}
    right = {
        row["question_id"]: row["answer"] == gold[row["question_id"]] for row in read_lines("run/predictions.jsonl")
    }
    expected = {
        "wrong": [name for name in gold if not right[name]],
        "fixed": [name for name in gold if right[name] and first[name] != gold[name]],
        "broken": [name for name in gold if not right[name] and first[name] == gold[name]],
    }
    for tag, names in expected.items():
        page.click(f"button[value={tag}]")
        assert [text.split()[0] for text in page.locator(".body > .note").all_inner_texts()] == names
        page.click(f"button[value={tag}]")


def test_a_training_report_has_each_questions_votes_over_time(quick, open_report):
    ttrl.train(**quick, adapt=3, limit=5, epochs=2, output="run")
    page = open_report("run")
    expect(page.locator("table").first).to_contain_text("Right by majority of replies")
    page.click("button[value=questions]")
    page.click("button[value='trained on']")
    expect(page.locator(".card")).to_have_count(3)
    expect(page.locator(".card").first.locator("summary", has_text="Epoch")).to_have_count(2)


@pytest.fixture
def labelled(small, tmp_path):
    for number in range(14):
        save_noise(tmp_path / f"photos/{number}.png", number)
    names = ["mésange", "=wren", "robin\nor not"]
    return ttrl.predict(**small | {"data": "photos"}, question="What bird?", choices=names, output="run"), names


def test_the_gallery_is_by_class_and_least_sure_first_and_keeps_its_view(labelled, open_report):
    predictions, _ = labelled
    page, by_id = open_report("run"), {one.id: one for one in predictions}
    for group in page.locator(".tiles").all():
        shown = [by_id[tile.get_attribute("value")] for tile in group.locator(".tile").all()]
        assert len({one.answer for one in shown}) == 1 and shown == sorted(shown, key=lambda one: one.confidence)
    count = sum(one.answer == "mésange" for one in predictions)
    page.fill("#search", " MESANGE")
    page.reload()
    assert 0 < count < 14 and page.locator(".tile").count() == count
    expect(page.locator("#position")).to_have_text(f"1–{count} of {count}")
    page.go_back()
    expect(page.locator(".tile")).to_have_count(14)
    assert "Right" not in page.locator("#figures .grid").first.inner_text(), "no column stays blank without a key"
    page.set_viewport_size({"width": 390, "height": 800})
    page.click("#details summary")
    assert page.evaluate(
        "[document.body, ...document.querySelectorAll('.panel')].every(e => e.scrollWidth <= e.clientWidth)"
    )


def test_checks_are_blind_survive_a_reload_and_reach_rescore(labelled, open_report):
    predictions, names = labelled
    page = open_report("run")
    page.click("button[value=check]")
    asked = set()
    for key in "1?23":
        asked.add(re.sub(r'src="[^"]*"', "", page.inner_html("#asked")))
        page.keyboard.press(key)
    assert len(asked) == 1, "only the picture differs, so nothing hints at the model's answer"
    page.keyboard.press("Backspace")
    page.click("#asked button >> nth=1")
    page.reload()
    expect(page.locator("#checked")).to_contain_text("4 checked")
    page.click("button[value=gallery]")
    page.locator(".tile:not(:has(.mine))").last.click()
    page.select_option("#opened select", "mésange")
    page.keyboard.press("Escape")
    expect(page.locator(".mine")).to_have_count(5)
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as("answers.csv")
    plain.main("rescore", "run", "--answers", "answers.csv")
    given = [(row["answer"], row["drawn"]) for row in read_lines("run-rescored/answers.jsonl")]
    assert sorted(given, key=str) == sorted(
        [("A", "random"), (None, "random"), *[("B", "random")] * 2, ("A", "picked")], key=str
    )
    checks = json.loads(Path("run-rescored/summary.json").read_text())["checks"]
    assert (checks["answers"], checks["sampled"], checks["could_not_tell"]) == (4, 3, 1)


def save_and_rescore(page, run, output):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as("answers.csv")
    plain.main("rescore", run, "--answers", "answers.csv", "--output", output)
    return plain.summary_of(output).get("checks"), {
        row["id"]: row for row in plain.rows_of(f"{output}/predictions.csv")
    }


def correct(page, name, answer):
    page.click("button[value=gallery]")
    page.click(f".tile[value='{name}']")
    page.select_option("#opened select", answer)
    page.keyboard.press("Escape")
    expect(page.locator("#dialog")).to_be_hidden()


def check(page, keys):
    page.click("button[value=check]")
    for key in keys:
        page.keyboard.press(key)


def test_check_edit_and_rescore_again(labelled, open_report):
    page = open_report("run")
    queue = page.evaluate("data.queue")
    check(page, "1" * 8)
    correct(page, queue[3], "=wren")
    correct(page, queue[12], "=wren")
    check(page, "")
    expect(page.locator("#checked")).to_contain_text("8 checked")
    checks, sheet = save_and_rescore(page, "run", "first")
    assert (checks["sampled"], checks["answers"], sheet[queue[3]]["answer"]) == (8, 9, "'=wren")

    page = open_report("first")
    wrens = sum(row["answer"] == "'=wren" for row in sheet.values())
    expect(page.locator("#cards h3", has_text="=wren")).to_have_text(f"=wren ({wrens})")
    page.fill("#search", "=wren")
    expect(page.locator(".tile")).to_have_count(wrens)
    page.fill("#search", "")
    correct(page, queue[12], "")
    correct(page, queue[2], "")
    check(page, ["Backspace"])
    expect(page.locator("#checked")).to_contain_text("6 checked")
    checks, sheet = save_and_rescore(page, "first", "second")
    assert (checks["sampled"], checks["answers"], checks["after_a_gap"]) == (6, 6, 0)
    labels = {one.id: one.answer for one in labelled[0]}
    assert all(sheet[queue[at]]["answer"].lstrip("'") == labels[queue[at]] for at in (2, 7, 12))
    assert open_report("second").locator(".mine", has_text=re.compile("mésange|wren")).count() == 6


def test_skipping_and_undoing_keep_corrections_and_take_back_the_last_check(labelled, open_report):
    page = open_report("run")
    queue = page.evaluate("data.queue")

    def answers():
        page.click("button[value=gallery]")
        return ["".join(page.locator(f".tile[value='{name}'] .mine").all_inner_texts()) for name in queue[:3]]

    correct(page, queue[0], "=wren")
    for keys in ("?", ["Backspace"], ["1", "Backspace"]):
        check(page, keys)
        assert answers() == ["You: =wren", "", ""]
    check(page, "211")
    correct(page, queue[1], "")
    check(page, ["2", "Backspace"])  # the second is asked again, after the third
    assert answers() == ["You: =wren", "", "You: mésange"]


def test_no_photo_is_labelled_unseen_and_two_tabs_share_one_record(labelled, open_report):
    page = open_report("run")
    other = page.context.new_page()
    other.goto(page.url)
    check(page, "")
    page.dblclick("#asked button >> nth=0")
    expect(page.locator("#checked")).to_contain_text("1 checked")

    page.click("button[value=gallery]")
    page.locator(".tile").first.click()
    page.go_back()
    expect(page.locator("#dialog")).to_be_hidden()
    page.keyboard.press("2")
    expect(other.locator("#save")).to_contain_text("(2)")
    assert save_and_rescore(other, "run", "both")[0]["sampled"] == 2


def test_five_thousand_questions_are_shown_a_page_at_a_time(quick, checkpoint, open_report):
    Path("many.py").write_text(ENGINE.replace(repr(HOSTILE), "''"))
    rows = [{"question": f"Number {number}?", "choices": list("wxyz"), "answer": "A"} for number in range(5000)]
    settings = {"data": write_lines("many.jsonl", rows), "model": checkpoint("text"), "batch_size": 1000}
    ttrl.evaluate(**quick | settings, engine="many.py:Engine", n=2, output="run")
    page = open_report("run")
    expect(page.locator("#position")).to_have_text("1–20 of 5000")
    assert page.locator("*").count() < 2000
    page.click("#next")
    expect(page.locator(".question").first).to_have_text("Number 20?")
    expect(page.locator(".card").first).to_be_in_viewport()
    page.fill("#search", "number 4999")
    expect(page.locator(".card")).to_have_count(1)
    assert json.loads(Path("run/summary.json").read_text())["questions"] == 5000


def test_check_can_say_none_of_these(labelled, open_report):
    page = open_report("run")
    check(page, "n1")
    checks, rows = save_and_rescore(page, "run", "checked")
    assert checks["sampled"] == 2 and checks["accuracy"] <= 0.5
    assert [row["note"] for row in rows.values() if row["answer"] == "none of these"] == ["corrected"]


@pytest.fixture
def trained(small, tmp_path):
    rows = [{"id": f"n{at}", "image": str(save_noise(tmp_path / f"photos/IMG_{at}.png", at))} for at in range(30)]
    rows = [row | {"answer": NAMES[at % 14], "site": f"={at}", "note": "mine"} for at, row in enumerate(rows)]
    task = {"data": write_lines("birds.jsonl", rows), "question": "What bird?", "choices": NAMES, "adapt": 12}
    return ttrl.train(**small | task, learning_rate=1e-2, guard=False, preflight=False, shares=True, output="run")


def test_the_page_answers_four_questions_and_its_filters_give_the_tables_counts(trained, open_report):
    page, change = open_report("run"), trained["change"]
    assert [text.split()[-1] for text in page.locator("h2").all_inner_texts()] == [
        "labels?",
        "help?",
        "next?",
        "wrong?",
    ]
    assert not re.search(r"pool|wide vote|layer applications|tokens", page.inner_text("#figures"))
    page.click("button[value='held out']")
    page.click("button[value='changed by training']")
    assert page.locator(".tile").count() == change["answers_changed"] > 0
    page.locator(".tile").first.click()
    expect(page.locator("#opened .voters")).to_contain_text(re.compile("the model: .*captions: "))
    expect(page.locator("#opened .vote").first).to_contain_text("all else")
    assert page.locator("#opened summary").count() == 0 and page.locator("#opened img").bounding_box()["width"] >= 400
    page.keyboard.press("Escape")

    page.click("#doubtful")
    shown = [float(tile.get_attribute("aria-label").split()[-1]) for tile in page.locator(".tile").all()]
    assert len(shown) == 30 and shown == sorted(shown)
    page.select_option("#label", f"key:{NAMES[0]}")
    expect(page.locator(".tile")).to_have_count(3)
    page.fill("#search", "img_14.png")
    assert [tile.get_attribute("value") for tile in page.locator(".tile").all()] == ["n14"]
    page.click("button[value='answered by you']")
    expect(page.locator("#cards")).to_contain_text("Nothing matches")


@pytest.mark.parametrize("width", [390, 820, 1000, 1100, 1400])
def test_nothing_is_cut_off_at_any_width(trained, open_report, width):
    page = open_report("run")
    page.set_viewport_size({"width": width, "height": 700})
    page.click("#details summary")
    page.click("text=Show all 14 rows")
    assert page.evaluate(
        "[document.body, ...document.querySelectorAll('.panel')]"
        ".every(e => e.scrollWidth <= e.clientWidth && (e === document.body || e.scrollHeight <= e.clientHeight))"
    )
    page.click("#draw")
    expect(page.locator("#undo")).to_be_in_viewport()
    assert page.locator("kbd:visible").count() == 0, "with many classes, keys go to the field"


def test_the_sheet_has_the_users_columns_and_every_share_and_can_come_back_edited(trained):
    rows = plain.rows_of("run/predictions.csv")
    assert [(row["site"], row["your_note"]) for row in rows] == [(f"'={at}", "mine") for at in range(30)]
    for row in rows:
        assert sum(float(row[f"share: {name}"]) for name in NAMES) == pytest.approx(1, abs=2e-3)
        assert row[f"share: {row['answer']}"] == row["confidence"]
    rows[20]["answer"] = next(name for name in NAMES if name != rows[20]["answer"])
    plain.main("rescore", "run", "--answers", plain.write_rows("predictions.csv", rows), "--shares", "false")
    assert [row["id"] for row in read_lines("run-rescored/answers.jsonl")] == ["n20"]
    assert not any(name.startswith("share") for name in plain.rows_of("run-rescored/predictions.csv")[0])
