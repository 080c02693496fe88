"""The sheet of labels, and what a few checked answers can show."""

import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import plain
import pytest
from conftest import COLOURS, read_lines, save_noise
from hypothesis import given
from hypothesis import strategies as st
from plain import rows_of, summary_of

import ttrl
from ttrl.report import answers, sheet
from ttrl.runs.records import read_records

NAMES = ["mésange", "=cmd()", '+1, "wren"', "-5"]


def write_answers(rows, header=("id", "answer", "drawn")):
    Path("answers.csv").write_bytes(sheet.write_csv([header, *rows]))
    return "answers.csv"


@pytest.fixture
def unkeyed(small, tmp_path):
    for number in range(10):
        save_noise(tmp_path / f"photos/{'@é' * (number == 3)}{number}.png", number)
    return small | {"data": "photos", "question": "What bird?", "choices": NAMES}


def test_the_sheet_has_a_row_for_every_photo_and_no_formula(unkeyed):
    Path("birds.txt").write_text("\r\n".join(NAMES), encoding="utf-8-sig")
    Path("photos/5.png").write_bytes(Path("photos/5.png").read_bytes()[:200])
    settings = {name: value for name, value in unkeyed.items() if name != "choices"}
    plain.main("predict", *plain.flags(settings), "--choices", "birds.txt", "--output", "run")
    assert (
        Path("run/predictions.csv")
        .read_bytes()
        .startswith(b"\xef\xbb\xbfid,image,answer,confidence,runner_up,note\r\n")
    )
    rows = {sheet.from_cell(row["id"]): row for row in rows_of("run/predictions.csv")}
    broken = rows.pop("5.png")
    assert (broken["answer"], broken["confidence"]) == ("", "0.0000") and broken["note"].startswith("unreadable")
    assert len(rows) == 9 and rows["@é3.png"]["id"] == "'@é3.png" and "5.png" in summary_of("run")["verdict"]
    for row in rows.values():
        assert {sheet.from_cell(row["answer"]), sheet.from_cell(row["runner_up"])} < set(NAMES)
        assert 0.25 <= float(row["confidence"]) <= 1 and Path(row["image"]).is_file()
        assert not any(cell.startswith(("=", "+", "@")) for cell in row.values())


@given(st.text("'=+-@\t a1.", max_size=5))
def test_a_guarded_cell_reads_back(text):
    guarded = sheet.as_cell(text)
    assert sheet.from_cell(guarded) == text and (
        not guarded.lstrip(" ").startswith(tuple("=+@\t")) or text.strip("\t ") == ""
    )


def test_open_questions_are_labelled_too(unkeyed):
    predictions = ttrl.predict(**unkeyed | {"choices": None}, limit=2, output="run")
    assert [row["answer"] for row in rows_of("run/predictions.csv")] == [one.answer or "" for one in predictions]
    assert any(one.answer for one in predictions) and len(read_lines("run/rollouts.jsonl")) == 18


def test_a_stopped_predict_ends_with_the_same_sheet(unkeyed, monkeypatch):
    ttrl.predict(**unkeyed, batch_size=3, output="whole")
    with plain.stopping_at(monkeypatch, scored=9):
        ttrl.predict(**unkeyed, batch_size=3, output="run")
    plain.main("predict", "--output", "run", "--resume")
    assert Path("run/predictions.csv").read_bytes() == Path("whole/predictions.csv").read_bytes()


def test_checked_answers_give_an_accuracy_and_a_gain_and_correct_the_sheet(unkeyed):
    ttrl.train(
        **unkeyed,
        ask="letters",
        adapt=3,
        epochs=2,
        learning_rate=1e-2,
        final_vote=False,
        guard=False,
        preflight=False,
        output="run",
    )
    records, labels = read_records(Path("run")), {sheet.from_cell(r["id"]): r for r in rows_of("run/predictions.csv")}
    assert len(labels) == 10 and summary_of("run")["change"]["answers_changed"]
    queue = answers.check_queue(records)
    adapters = {name: NAMES["ABCD".index(pool[0].answer)] for name, pool in records.phases["after"].items()}
    plain.main("rescore", "run", "--answers", write_answers([(name, adapters[name], "random") for name in queue[:-1]]))
    checks = summary_of("run-rescored")["checks"]
    assert checks["gain"]["difference"] == pytest.approx(summary_of("run")["change"]["answers_changed"] / 7)
    assert checks["interval"][0] < checks["accuracy"] and "drawn at random" in summary_of("run-rescored")["verdict"]

    wrong = next(name for name in NAMES if name != sheet.from_cell(labels[queue[-1]]["answer"]))
    plain.main("rescore", "run", "--answers", write_answers([(queue[-1], wrong.upper(), "picked")]), "--output", "one")
    (row,) = (row for row in rows_of("one/predictions.csv") if row["note"])
    assert (sheet.from_cell(row["answer"]), row["confidence"], row["note"]) == (wrong, "1.0000", "corrected")
    assert "accuracy" not in summary_of("one")["checks"]
    assert summary_of("run-rescored")["verdict"] in Path("run-rescored/adapter/README.md").read_text()

    plain.main("rescore", "run", "--answers", write_answers(adapters.items(), ("ID", "Label")), "--output", "keyed")
    assert summary_of("keyed")["after"]["greedy"] == 1 and summary_of("keyed")["labelled"] == 7


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("1.png", "dodo")], "none of the options"),
        ([("77.png", "-5")], "no question '77.png'"),
        ([("1.png", "")], "no answers"),
    ],
)
def test_bad_answers_are_refused_by_their_row(unkeyed, capsys, rows, message):
    ttrl.predict(**unkeyed, output="run")
    for file, expected in ((write_answers(rows, ("id", "answer")), message), ("run/predictions.csv", "no answers")):
        with pytest.raises(SystemExit):
            plain.main("rescore", "run", "--answers", file)
        assert expected in capsys.readouterr().err and not Path("run-rescored").exists()


@pytest.fixture
def labels(small):
    """The sheet of a run on 20 photos, whose file names repeat across folders."""
    for number in range(20):
        save_noise(Path(f"photos/day{number % 2}/{number // 2}.png"), number)
    ttrl.predict(**small | {"data": "photos"}, question="What?", choices=COLOURS, output="run")
    return rows_of("run/predictions.csv")


def other_than(label):
    return COLOURS[COLOURS.index(label) - 1]


def rescored(run, rows, columns=None, name="edited.csv"):
    """The new folder, and its figures."""
    output = f"run{len(list(Path().glob('run*')))}"
    plain.main("rescore", run, "--answers", plain.write_rows(name, rows, columns), "--output", output)
    return output, summary_of(output).get("checks")


def checked(labels):
    """15 checks, of which the first four find a wrong label."""
    said = {row["id"]: row["answer"] for row in labels}
    queue = answers.check_queue(read_records(Path("run")))[:15]
    rows = [
        {"id": n, "answer": other_than(said[n]) if at < 4 else said[n], "drawn": "random"} for at, n in enumerate(queue)
    ]
    return queue, *rescored("run", rows)


def edited(run, changes):
    return [row | changes.get(row["id"], {}) for row in rows_of(f"{run}/predictions.csv")]


def test_editing_a_rescored_sheet_changes_that_row_alone(labels):
    queue, first, checks = checked(labels)
    assert (checks["sampled"], checks["accuracy"]) == (15, 11 / 15)
    row = next(row for row in labels if row["id"] not in queue)
    rows = edited(first, {row["id"]: {"answer": other_than(row["answer"])}})
    for run in (first, "run"):
        assert rescored(run, rows)[1] == checks | {"answers": 16, "corrected": 5}
    assert rescored(first, rows, ["id", "answer", "confidence"])[1] == checks | {"answers": 16, "corrected": 5}


@pytest.mark.parametrize("how", ["blank", "unmarked", "deleted", "changed"])
def test_an_answer_that_is_taken_back_stays_so_and_costs_no_other(labels, how):
    queue, first, _ = checked(labels)
    label = next(row["answer"] for row in labels if row["id"] == queue[1])
    change = {"blank": {"answer": ""}, "unmarked": {"answer": label, "note": ""}}.get(how, {"answer": label})
    rows = [row for row in edited(first, {queue[1]: change}) if how != "deleted" or row["id"] != queue[1]]
    second, checks = rescored(first, rows)
    assert (checks["sampled"], checks["corrected"]) == (15 if how == "changed" else 14, 3)
    third, again = rescored(second, edited(second, {}))
    assert again == checks and {row["id"]: row["answer"] for row in edited(third, {})}[queue[1]] == label


def test_the_models_own_labels_are_never_taken_for_the_users(labels):
    fixed = [labels[0] | {"answer": other_than(labels[0]["answer"])}, *labels[1:]]
    beside = [row | {"correct_answer": fixed[0]["answer"] if row is labels[0] else ""} for row in labels]
    for rows, columns, name in [
        (fixed, ["id", "image", "answer", "runner_up"], "edited.csv"),
        (fixed, ["id", "answer"], "predictions (1).csv"),
        (beside, ["id", "answer", "correct_answer"], "edited.csv"),
        (beside, None, "edited.csv"),
    ]:
        run, checks = rescored("run", rows, columns, name)
        assert (checks["answers"], checks["corrected"], summary_of(run)["labelled"]) == (1, 1, 0)
        assert "accuracy" not in checks


def test_a_sheet_whose_edits_cannot_be_told_is_refused(labels, capsys):
    first = checked(labels)[1]
    assert "lacks your correction" in plain.refusal(capsys, "rescore", first, "--answers", "run/predictions.csv")
    plain.write_rows(
        "other.csv", [row | {"answer": other_than(row["answer"]), "confidence": "0.0123"} for row in labels]
    )
    assert "of other labels" in plain.refusal(capsys, "rescore", "run", "--answers", "other.csv")
    assert "--resume" not in plain.refusal(capsys, "rescore", "run", "--output", first)


def test_a_whole_key_may_name_photos_by_path_and_can_be_withdrawn(labels, capsys):
    keyed, _ = rescored("run", [row | {"answer": "red"} for row in labels], ["image", "answer"])
    assert summary_of(keyed)["labelled"] == 20 and "answers that you gave" in summary_of(keyed)["verdict"]
    fewer, checks = rescored(keyed, edited(keyed, {labels[0]["id"]: {"answer": ""}}))
    assert (summary_of(fewer)["labelled"], checks["answers"]) == (0, 19)
    assert {row["class"]: row["predicted"] for row in summary_of(fewer)["classes"]}["red"] >= 19
    assert "has 2 questions '3.png'" in plain.refusal(
        capsys, "rescore", "run", "--answers", write_answers([("3.png", "red", "")])
    )


def test_a_submission_or_a_new_place_for_the_data_keeps_the_runs_labels(labels):
    plain.main("rescore", "run", "--imageclef", "true", "--data", "photos")
    assert rows_of("run-rescored/predictions.csv") == labels and Path("run-rescored/submission.zip").exists()


@pytest.mark.parametrize(("fixed", "broken"), [(0.15, 0.03), (0.05, 0.05), (0.02, 0.2)])
def test_by_simulation_the_intervals_cover_whatever_the_user_picks(fixed, broken):
    covered, claims = [], []
    for seed in range(300):
        draw, names = random.Random(seed), [f"{seed}-{number}" for number in range(200)]
        kinds = draw.choices(["BA", "AB", "BC", "AA", "BB"], [fixed, broken, 0.04, 0.6, 0.36 - fixed - broken], k=200)
        reply = plain.pool_of("A")[0]
        phases = {
            phase: {name: [replace(reply, answer=kind[at])] for name, kind in zip(names, kinds, strict=True)}
            for at, phase in enumerate(("before", "after"))
        }
        labels = {name: {"answer": pool[0].answer} for name, pool in phases["after"].items()}
        records = SimpleNamespace(phases=phases, predictions=labels, held_out=names, answers={}, learnt=set())
        doubtful = [name for name in names if labels[name]["answer"] != "A"][:15]
        records.answers = {name: {"answer": "A", "drawn": "picked"} for name in doubtful}
        records.answers |= {name: {"answer": "A", "drawn": "random"} for name in answers.check_queue(records)[:40]}
        found = answers.estimate(records)
        accuracy, gain = sum(kind[1] == "A" for kind in kinds) / 200, (kinds.count("BA") - kinds.count("AB")) / 200
        (low, high), (least, most) = found["interval"], found["gain"]["interval"]
        covered.append((low <= accuracy <= high, least <= gain <= most))
        claims.append((least > 0) - (most < 0))
    assert min(sum(column) / 300 for column in zip(*covered, strict=True)) >= 0.93
    direction = (fixed > broken) - (fixed < broken)
    assert claims.count(direction) / 300 > 0.8, "about 40 checks settle it"
