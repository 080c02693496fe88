"""A run knows what it was made from, tries a lost photo again, and keeps what the user has edited."""

import json
import shutil
from pathlib import Path

import plain
import pytest
import transformers
import yaml
from conftest import COLOURS, read_lines, save_noise, write_lines
from PIL import Image
from plain import refusal, rows_of, summary_of

import ttrl
from ttrl import UserError
from ttrl.models.encoder import ImageEncoder
from ttrl.runs.folder import RunFolder

BRIEF = {"adapt": 4, "epochs": 1, "guard": False, "preflight": False}


@pytest.fixture
def photos(small):
    Path("data/questions.jsonl").unlink()
    return small | {"data": "data", "question": "Which?", "choices": ",".join(COLOURS), "batch_size": 2, "cache_gb": 0}


def on_commit(monkeypatch, action, **progress):
    commit = RunFolder.commit

    def watched(run, **changes):
        commit(run, **changes)
        if progress.items() <= changes.items():
            action()

    monkeypatch.setattr(RunFolder, "commit", watched)


@pytest.mark.parametrize(("command", "more"), [("predict", {}), ("eval", {"n": 2}), ("train", BRIEF)])
def test_a_drive_that_drops_fails_the_run_and_resume_fills_the_sheet(photos, monkeypatch, capsys, command, more):
    words = command, *plain.flags(photos | more)
    plain.main(*words, "--output", "whole")
    with monkeypatch.context() as patch:
        patch.setattr(ImageEncoder, "_read_ahead", lambda _: None)  # else these few would all have been read
        on_commit(patch, lambda: Path("data").rename("away"), scored=4)
        assert "--resume tries them again" in refusal(capsys, *words, "--output", "run")
    assert sum(not row["answer"] for row in rows_of("run/predictions.csv")) >= 8
    Path("away").rename("data")
    plain.main(command, "--output", "run", "--resume")
    for name in ("predictions.csv", "rollouts.jsonl", "thumbnails.jsonl", "predictions.jsonl"):
        assert Path("whole", name).exists() and Path("run", name).read_bytes() == Path("whole", name).read_bytes()


def test_a_broken_photo_may_be_replaced_but_none_may_be_added_or_changed(photos):
    Path("data/5.png").write_text("no photo")
    Image.open("data/6.png").resize((90, 90)).save("data/wide.bmp")
    ttrl.predict(**photos, output="run")
    save_noise(Path("data/new.png"), 77)
    with pytest.raises(UserError, match=r"questions changed \(new.png\)"):
        ttrl.predict(output="run", resume=True)
    Path("data/new.png").unlink()

    sound = Path("data/wide.bmp").read_bytes()
    Path("data/wide.bmp").write_bytes(sound[:9000] + bytes(50) + sound[9050:])  # its length and its ends stay
    with pytest.raises(UserError, match=r"images changed \(wide.bmp\)"):
        ttrl.predict(output="run", resume=True)
    Path("data/wide.bmp").write_bytes(sound)

    save_noise(Path("data/5.png"), 5)
    assert all(one.answer for one in ttrl.predict(output="run", resume=True)) and "lost" not in summary_of("run")


def test_a_photo_that_goes_after_it_was_labelled_keeps_its_label(photos, monkeypatch):
    with plain.stopping_at(monkeypatch, scored=8):
        ttrl.predict(**photos, output="run")
    Path("data", read_lines("run/questions.jsonl")[0]["id"]).unlink()
    assert all(one.answer for one in ttrl.predict(output="run", resume=True))


def test_a_photo_that_is_edited_in_mid_run_is_not_cached_as_the_old_one(photos, monkeypatch, tmp_path):
    monkeypatch.setenv("TTRL_CACHE", str(tmp_path / "cache"))
    expected = ttrl.predict(**photos)
    last = Path(expected[-1].image)
    old = last.read_bytes()
    with monkeypatch.context() as patch:
        on_commit(patch, lambda: save_noise(last, 99), scored=2)
        assert "has changed" in ttrl.predict(**photos | {"cache_gb": 1}, output="run")[-1].note
    last.write_bytes(old)
    assert ttrl.predict(**photos | {"cache_gb": 1}) == expected


def test_other_weights_under_the_same_path_are_refused(small, monkeypatch):
    settings = small | {"model": shutil.copytree(small["model"], "model"), "batch_size": 4, "n": 2}
    held = transformers.AutoModelForImageTextToText.from_pretrained("model")
    for name, model in (("by name", "model"), ("held", held)):
        with plain.stopping_at(monkeypatch, scored=8):
            ttrl.evaluate(**settings | {"model": model}, output=name)
    held.lm_head.weight.data[7, 7] += 1
    held.save_pretrained("model")
    for name, model in (("by name", "model"), ("held", held)):
        with pytest.raises(UserError, match="the model's weights changed"):
            ttrl.evaluate(model=model, output=name, resume=True)


def test_files_that_the_user_edited_are_kept(photos, capsys):
    ttrl.train(**photos | BRIEF, output="run")
    ttrl.train(output="run", resume=True)
    assert not list(Path("run").rglob("*-2.*"))
    files = [Path("run", name) for name in ("predictions.csv", "adapter/README.md", "config.yaml")]
    written = [file.read_bytes() for file in files]
    for file, content in zip(files, written, strict=True):
        file.write_bytes(content + b"# mine\n")
    for _ in range(2):
        ttrl.train(output="run", resume=True)
    assert [file.read_bytes() for file in files] == [content + b"# mine\n" for content in written]
    assert [path.name for path in sorted(Path("run").glob("*.csv"))] == ["predictions-2.csv", "predictions.csv"]
    assert Path("run/predictions-2.csv").read_bytes() == written[0] and "predictions-2.csv" in capsys.readouterr().out


def sweep(base, **grid):
    Path("sweep.yaml").write_text(yaml.safe_dump({"command": "eval", "base": base, "grid": grid}))
    return "sweep", "sweep.yaml", "--output", "sweep"


def test_a_sweep_refuses_a_changed_key_and_keeps_edits(quick, capsys):
    base = quick | {"n": 2, "limit": 4}
    plain.main(*sweep(base, seed=[0]))
    for name in ("seed-0/predictions.csv", "comparison.tex"):
        Path("sweep", name).write_text("mine")
    plain.main(*sweep(base, seed=[0]))
    assert {Path("sweep", name).read_text() for name in ("seed-0/predictions.csv", "comparison.tex")} == {"mine"}

    write_lines(quick["data"], [row | {"answer": "A"} for row in read_lines(quick["data"])])
    refusal(capsys, *sweep(base, seed=[0, 1]))
    assert "the data's answers changed (q1, q2, q3)" in Path("sweep/comparison.md").read_text()
    write_lines(quick["data"], [row | {"question": "Which?"} for row in read_lines(quick["data"])])
    ttrl.evaluate(**base, seed=2, output="other")
    capsys.readouterr()
    assert "share no question" in refusal(capsys, "compare", "sweep/seed-1", "other"), "they are not seeds of one arm"


def test_a_sweep_past_its_limit_and_flags_that_cannot_be_split_are_refused_at_once(quick, capsys, monkeypatch):
    monkeypatch.setattr("ttrl.commands.sweep.from_mapping", None)
    assert "10,100 runs" in refusal(capsys, *sweep(quick, seed=list(range(101)), n=list(range(1, 101))))
    said = refusal(capsys, "eval", "--engine", "vllm", "--vllm_args", "--api-key 'hunter2")
    assert "--vllm_args cannot be read" in said and "hunter2" not in said


def test_compare_sets_runs_on_the_questions_that_they_share_with_each_runs_own_interval(small, capsys):
    trained = ttrl.train(**small | BRIEF | {"adapt": 6}, ask="letters", learning_rate=1e-2, output="train")
    ttrl.evaluate(**small, method="zero-shot", output="eval")
    capsys.readouterr()
    plain.main("compare", "train", "eval", "--json")
    training, evaluation = json.loads(capsys.readouterr().out)["arms"]
    assert training["questions"] == evaluation["questions"] == 6 and evaluation["after"] == training["before"]
    assert training["gain_interval"] == trained["change"]["interval"]
    plain.main("compare", "train", "eval")
    assert "No clear change" in capsys.readouterr().out and "No clear change" in trained["verdict"]
