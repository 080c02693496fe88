"""Teachers of every kind, the user's answers and strangers, through the commands."""

import gc
import json
import os
import threading
import unicodedata
import weakref
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import plain
import pytest
import torch
import transformers
from conftest import COLOURS, read_lines, write_lines
from PIL import Image
from plain import rows_of, summary_of

import ttrl
from ttrl.commands import engines, teachers
from ttrl.data.load import load_questions
from ttrl.data.types import DataConfig
from ttrl.models.load import load_contrastive
from ttrl.rewards import served
from ttrl.rewards.contrastive import TEMPLATES, Contrastive

SHORT = {"adapt": 24, "epochs": 1, "preflight": False, "guard": False}
TEACHER = """
from pathlib import Path

def by_name(questions, candidates):
    with open("asked.txt", "a") as log:
        log.writelines(q.id + "\\n" for q in questions)
    return [Path(q.id).name.split("-")[0] for q in questions]
"""


def truth(name):
    return Path(name).name.split("-")[0]


@pytest.fixture
def folder(small):
    """Skewed classes, which look apart even to a random vision tower. It has no key."""
    Path("photos").mkdir()
    for colour, count in zip(COLOURS, (20, 14, 8, 6), strict=True):
        for number in range(count):
            noise = Image.effect_noise((32, 32), 40).convert("RGB")
            Image.blend(Image.new("RGB", (32, 32), colour), noise, 0.2).save(f"photos/{colour}-{number}.png")
    Path("mine.py").write_text(TEACHER)
    return small | {"data": "photos", "question": "What colour?", "choices": COLOURS}


def right(predictions, but=()):
    marks = [one.answer == truth(one.id) for one in predictions if one.id not in but]
    return sum(marks) / len(marks)


def voter_of(run, start="teacher"):
    return next(row for row in summary_of(run)["voters"] if row["voter"].startswith(start))


def write_answers(names, path="answers.csv"):
    plain.write_rows(path, [{"id": name, "answer": truth(name)} for name in names])
    return path


def test_a_function_or_a_sheet_that_knows_outvotes_a_model_that_does_not(folder):
    Path("photos/red-9.png").rename("photos/red-é.png")
    assert right(ttrl.predict(**folder)) < 0.7 and right(ttrl.predict(**folder, teacher="mine.py:by_name")) == 1
    rows = [
        {"file": unicodedata.normalize("NFD", f"/elsewhere/{path}"), "label": truth(path).title()}
        for path in sorted(Path("photos").iterdir())
    ]
    plain.write_rows("my tool.csv", [*rows[2:], rows[0] | {"label": "mauve"}, {"file": "other.png", "label": "red"}])
    assert right(ttrl.predict(**folder, teacher=Path("my tool.csv"), output="run")) > 0.95
    assert (voter_of("run")["votes"], voter_of("run")["missing"]) == (46, 2) and voter_of("run")["weight"] > 0.5
    assert "The vote had help from a sheet of labels. 2 questions had no vote" in summary_of("run")["verdict"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"id": "red-1.png", "label": "3"}], "such as '3', are no options"),
        ([{"id": "cat.png", "label": "red"}], "names none of these questions"),
        ([{"id": "red-1.png", "colour score": "0.9"}], "needs the columns"),
        ([{"id": "red-1.png", "label": "red"}, {"id": "red-1.png", "label": "blue"}], "another label"),
    ],
)
def test_a_sheet_that_cannot_vote_is_refused_before_any_work(folder, rows, message):
    plain.write_rows("tool.csv", rows)
    with pytest.raises(ttrl.UserError, match=message):
        ttrl.predict(**folder, teacher="tool.csv", output="run")
    assert not Path("run").exists()


def test_a_teacher_is_asked_once_and_is_named_wherever_the_gain_is(folder, monkeypatch, capsys):
    with plain.stopping_at(monkeypatch, surveyed=16):
        ttrl.train(**folder, **SHORT, teacher="mine.py:by_name", output="run")
    assert "add: --teacher mine.py:by_name" in plain.refusal(capsys, "train", "--output", "run", "--resume")
    plain.main("train", "--output", "run", "--resume", "--teacher", "mine.py:by_name")
    assert sorted(Path("asked.txt").read_text().split()) == sorted(path.name for path in Path("photos").iterdir())
    best = {}
    for row in (row for row in read_lines("run/rollouts.jsonl") if row["phase"] == "train"):
        best[row["question_id"]] = max(best.get(row["question_id"], (0, "")), (row["reward"], row["text"]))
    assert len(best) == 24 and all(text == truth(name) for name, (_, text) in best.items())

    sentence = "taught by a function of the user's"
    ttrl.train(**folder, **SHORT, adapter="run", output="more")
    ttrl.evaluate(**folder, adapter="more", n=1, output="scored")
    assert all(sentence in summary_of(run)["verdict"] for run in ("run", "more", "scored"))
    for card in (Path(run, "adapter/README.md").read_text() for run in ("run", "more")):
        assert sentence in card and "own answers" not in card and "mine.py" not in card
    ttrl.train(**folder, **SHORT, output="own")
    assert "taught" not in summary_of("own")["verdict"] and "own answers" in Path("own/adapter/README.md").read_text()
    capsys.readouterr()
    plain.main("compare", "run", "own")
    assert "not label-free" in " ".join(capsys.readouterr().out.split())


def test_a_changed_sheet_is_refused_on_resuming(folder, monkeypatch, capsys):
    names = sorted(path.name for path in Path("photos").iterdir())
    with plain.stopping_at(monkeypatch, scored=16):
        ttrl.predict(**folder, teacher=write_answers(names, "tool.csv"), output="run")
    write_answers(names[1:], "tool.csv")
    assert "teacher" in plain.refusal(capsys, "predict", "--output", "run", "--resume")


def test_several_teachers_vote_and_give_their_memory_back_before_the_model_loads(folder, checkpoint, monkeypatch):
    loaded, alive = [], []

    def noting(load, module_of):
        def noted(*arguments, **options):
            alive.append(sum(one() is not None for one in loaded))
            loaded.append(weakref.ref(module_of(result := load(*arguments, **options))))
            return result

        return noted

    monkeypatch.setattr(teachers, "load_contrastive", noting(teachers.load_contrastive, lambda parts: parts[0]))
    monkeypatch.setattr(engines, "load_model", noting(engines.load_model, lambda model: model.module))
    gc.collect()
    words = [word for name in ("siglip", "qwen3-vl", "clip") for word in ("--teacher", checkpoint(name))]
    plain.main("eval", *plain.flags(folder | {"choices": ",".join(COLOURS)}), *words, "--n", 2, "--output", "run")
    assert alive == [0, 0, 0, 0]
    assert [row["votes"] for row in summary_of("run")["voters"] if "teacher" in row["voter"]] == [48] * 3
    assert str(Path(checkpoint()).parent) not in summary_of("run")["verdict"]


def test_another_vlm_as_a_teacher_says_what_it_would_say_as_the_model(folder, checkpoint):
    one = folder | {"limit": 1}
    (own,) = ttrl.predict(**one | {"model": checkpoint("gemma3")})
    ttrl.predict(**one, teacher=checkpoint("gemma3"), output="run")
    assert COLOURS["ABCD".index(read_lines("run/predictions.jsonl")[0]["voters"]["teacher 1"][0])] == own.answer


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_a_contrastive_models_scores_are_its_own_logits(folder, checkpoint, family):
    model, processor = (
        kind.from_pretrained(checkpoint(family)) for kind in (transformers.AutoModel, transformers.AutoProcessor)
    )
    questions = load_questions(DataConfig(data="photos", question="?", choices=["ice_cream", "Owl"], limit=3)).questions
    fast = load_contrastive(checkpoint(family), torch.device("cpu"), "float32")
    ours = Contrastive(*fast, {})(questions, [question.choices for question in questions])
    words = [{"name": "ice cream", "subject": "an ice cream"}, {"name": "owl", "subject": "an owl"}]
    inputs = processor(
        text=[template.format(**one) for one in words for template in TEMPLATES],
        images=[Image.open(question.images[0].name) for question in questions],
        padding="max_length",
        max_length=model.config.text_config.max_position_embeddings,
        return_tensors="pt",
    )
    for one, logits in zip(ours, model(**inputs).logits_per_image.view(3, 2, -1).mean(2), strict=True):
        torch.testing.assert_close(torch.from_numpy(one.scores), logits, atol=1e-4, rtol=0)


def test_predict_takes_a_contrastive_model_alone_and_loads_no_vlm(folder, checkpoint, monkeypatch, capsys):
    monkeypatch.setattr(engines, "load_model", None)
    Path("photos/red-3.png").write_bytes(Path("photos/red-3.png").read_bytes()[:200])
    settings = {name: folder[name] for name in ("data", "question", "choices", "dtype", "wandb")}
    settings["model"] = checkpoint("siglip")
    labels = ttrl.predict(**settings, output="run")
    assert [one.id for one in labels if one.answer not in COLOURS] == ["red-3.png"]
    loaded = ttrl.predict(**settings | {"model": transformers.AutoModel.from_pretrained(settings["model"])})
    assert [one.confidence for one in loaded] == pytest.approx([one.confidence for one in labels], abs=1e-4)
    with plain.stopping_at(monkeypatch, scored=24):
        ttrl.predict(**settings, output="stopped")
    plain.main("predict", "--output", "stopped", "--resume")
    assert rows_of("stopped/predictions.csv") == rows_of("run/predictions.csv")
    for call, more, message in (
        (ttrl.predict, {"rollouts": "arch"}, "--rollouts has no effect"),
        (ttrl.predict, {"choices": None}, "Give --choices"),
        (ttrl.train, {"limit": 2}, "--teacher"),
    ):
        with pytest.raises(ttrl.UserError, match=message):
            call(**settings | more)


class Server(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        status, content = next(self.server.replies, self.server.then)
        self.send_response(status)
        self.send_header("Retry-After", "0")
        self.end_headers()
        reply = json.dumps({"choices": [{"message": {"content": content}}]})
        self.wfile.write(b"<html>" if content == "<html>" else reply.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(served, "RETRY_SECONDS", (0, 0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.seen, server.replies, server.url = [], iter(()), f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_server_that_throttles_fails_or_rambles_costs_those_votes_and_no_key_is_kept(
    folder, server, monkeypatch, capfd
):
    monkeypatch.setenv("TTRL_TEACHER_API_KEY", "s3cret")
    monkeypatch.setenv("OPENAI_API_KEY", "for another server")
    lost = [(400, "s3cret is wrong"), (200, "I cannot say."), (200, None), (200, "Red or blue.")]
    server.replies = iter([(429, ""), (503, ""), (200, "<html>"), *lost, (200, "It is **green**.")])
    server.then = 200, "Green."
    url = f"{server.url}?token=s3cret"
    ttrl.predict(**folder, teacher="big-model", teacher_url=url, output="run")
    assert (voter_of("run")["votes"], voter_of("run")["missing"], len(server.seen)) == (44, 4, 51)
    assert "4 questions had no vote from big-model on a server" in summary_of("run")["verdict"]
    assert {row[:2] for row in server.seen} == {("/v1/chat/completions?token=s3cret", "Bearer s3cret")}
    assert ".png" not in json.dumps([body for *_, body in server.seen]), "a file's name may give its class away"
    stored = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert b"s3cret" not in stored and "s3cret" not in "".join(capfd.readouterr())


def test_a_dead_server_leaves_the_models_own_labels_and_a_received_folder_sends_nothing(
    folder, server, monkeypatch, capsys
):
    server.then, settings = (500, ""), folder | {"teacher": "big-model", "teacher_url": server.url}
    assert ttrl.predict(**settings, output="run") == ttrl.predict(**folder)
    assert voter_of("run")["missing"] == 48 and len(server.seen) < 4 * 48
    with plain.stopping_at(monkeypatch, scored=8):
        ttrl.predict(**settings, output="stopped")
    server.seen.clear()
    assert f"add: --teacher_url {server.url}" in plain.refusal(capsys, "predict", "--output", "stopped", "--resume")
    plain.main("rescore", "run", "--answers", write_answers(["red-1.png"]))
    assert not server.seen


@pytest.mark.skipif(not os.environ.get("TTRL_VLLM_URL"), reason="needs a vLLM server in TTRL_VLLM_URL")
def test_a_real_server_teaches(folder):
    teacher = {"teacher": ttrl.EvalConfig().model, "teacher_url": os.environ["TTRL_VLLM_URL"]}
    assert right(ttrl.predict(**folder, **teacher, output="run")) > 0.6, "the commonest class has 0.42"
    assert voter_of("run")["votes"] > 40


def test_answers_correct_the_other_photos_alike_in_predict_and_in_rescore_and_can_be_withdrawn(folder, monkeypatch):
    names = [f"{colour}-{number}.png" for colour in COLOURS for number in range(4)]
    before = ttrl.predict(**folder, output="run")
    after = ttrl.predict(**folder, answers=write_answers(names), output="told")
    assert right(after, names) > max(0.9, right(before, names) + 0.2) and right(after) >= right(after, names)
    monkeypatch.setattr(engines, "load_model", None)
    plain.main("rescore", "run", "--answers", "answers.csv", "--output", "rescored")
    assert rows_of("rescored/predictions.csv") == rows_of("told/predictions.csv")
    assert "scored without its own" in summary_of("rescored")["verdict"]
    plain.write_rows("none.csv", [{"id": name, "answer": "", "drawn": ""} for name in names])
    plain.main("rescore", "rescored", "--answers", "none.csv", "--output", "withdrawn")
    assert rows_of("withdrawn/predictions.csv") == rows_of("run/predictions.csv")


def test_an_answer_that_was_trained_on_counts_in_no_accuracy(small):
    answers = [{"id": f"q{number}", "answer": "yellow"} for number in range(6)]
    plain.write_rows("answers.csv", answers)
    summary = ttrl.train(**small, **SHORT | {"adapt": 2}, answers="answers.csv", output="run")
    trained = [row for row in read_lines("run/rollouts.jsonl") if row["phase"] == "train" and row["reward"] > 0.5]
    assert {row["id"] for row in answers} <= {row["question_id"] for row in trained if row["text"] == "yellow"}
    assert (
        summary["labelled"] == summary["questions"] <= 6 and "taught by 6 of the user's answers" in summary["verdict"]
    )
    assert voter_of("run", "pool").get("labelled", 0) <= 2


@pytest.mark.parametrize("gradient", ["exact", "sampled"])
def test_a_stranger_gets_the_users_label_and_trains_no_class(folder, gradient):
    for number in range(6):
        Image.effect_noise((32, 32), 90 + number).save(f"photos/junk-{number}.png")
    settings = folder | {"otherwise": "junk", "teacher": "mine.py:by_name"}
    ttrl.train(**settings, **SHORT | {"adapt": 54}, gradient=gradient, output="run")
    assert {row["id"] for row in rows_of("run/predictions.csv") if row["answer"] == "junk"} == {
        f"junk-{number}.png" for number in range(6)
    }
    rewarded = {row["question_id"] for row in read_lines("run/rollouts.jsonl") if row.get("reward")}
    assert rewarded and set(map(truth, rewarded)) <= set(COLOURS)
    assert json.loads(Path("run/adapter/ttrl.json").read_text())["otherwise"] == "junk"


def test_otherwise_is_refused_where_it_would_do_nothing(small):
    rows = [row | {"question": f"What colour is {row['id']}?"} for row in read_lines(small["data"])]
    with pytest.raises(ttrl.UserError, match="share one question"):
        ttrl.predict(**small | {"data": write_lines("data/own.jsonl", rows)}, otherwise="junk")
