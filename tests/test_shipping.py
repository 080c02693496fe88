"""The adapter's folder and the exported model, used with no part of ttrl."""

import re
from pathlib import Path

import plain
import pytest
import torch
import transformers
from conftest import read_lines, save_noise, write_questions
from PIL import Image

import ttrl
from ttrl.models.prompts import Chat

NAMES = ["cat", "cat bed", "it's ```{{ 7 * 7 }}", "water_lily"]
BRIEF = {"adapt": 2, "epochs": 1, "guard": False, "preflight": False, "base_vote": False, "learning_rate": 3e-3}


def snippet_of(folder, monkeypatch):
    (code,) = re.findall(r"^```python\n(.*?)^```", Path(folder, "README.md").read_text(), re.DOTALL | re.MULTILINE)
    assert "ttrl" not in re.sub(r"'.*'", "", code)
    names = {}
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        exec(code, names)
    return names["answer"]


@pytest.mark.parametrize(
    ("family", "ask"),
    [
        *(
            (family, "names")
            for family in ("smolvlm", "smolvlm2", "qwen2.5-vl", "qwen3-vl", "qwen3.5", "internvl", "gemma3")
        ),
        ("smolvlm", "letters"),
    ],
)
def test_the_cards_snippet_gives_the_adapters_answers(small, checkpoint, tmp_path, monkeypatch, family, ask):
    photos = [save_noise(tmp_path / f"photos/{number}.png", number, (70 + 9 * number, 41)) for number in range(4)]
    settings = small | {"model": checkpoint(family), "data": photos, "question": "What?", "choices": NAMES}
    ttrl.train(**settings | BRIEF, ask=ask, output="run")
    images = {row["id"]: row["images"][0] for row in read_lines("run/questions.jsonl")}
    after = [row for row in read_lines("run/rollouts.jsonl") if row["phase"] == "after"]
    plain.main("export", "run", "--output", "merged")
    scores = []

    def watched_max(names, key):  # a tiny model likes one name, so the likelihoods are compared too
        scores.append(list(map(key, names)))
        return max(names, key=key)

    for folder in ("run/adapter", "merged"):
        answer = snippet_of(folder, monkeypatch)
        answer.__wrapped__.__globals__["max"] = watched_max
        scores.clear()
        assert [answer(images[row["question_id"]]) for row in after] == [
            NAMES["ABCD".index(row["answer"])] for row in after
        ]
        leads = [float(torch.stack(row).log_softmax(0).max()) for row in scores]
        assert leads == pytest.approx([row["logprob"] for row in after], rel=2e-3, abs=1e-5)


@pytest.mark.parametrize("family", ["smolvlm", "text"])
def test_the_snippet_for_written_replies(quick, checkpoint, tmp_path, monkeypatch, family):
    rows = [row | {"question": "Which?"} for row in read_lines(write_questions(tmp_path / "data", 3, family != "text"))]
    rows = [row | {"image": f"data/{row['image']}"} if "image" in row else row for row in rows]
    ttrl.train(**quick | BRIEF | {"model": checkpoint(family), "data": rows}, output="run")
    last = read_lines("run/rollouts.jsonl")[-1]
    image = [row["image"] for row in rows if row["id"] == last["question_id"] and "image" in row]
    assert snippet_of("run/adapter", monkeypatch)(*image) == last["text"].strip()


@pytest.mark.parametrize("family", ["smolvlm", "qwen3-vl", "internvl"])
def test_the_shipped_processor_keeps_the_runs_image_budget(small, checkpoint, tmp_path, family):
    ttrl.train(**small | BRIEF | {"model": checkpoint(family)}, limit=3, output="run")
    picture, prompter = plain.picture(tmp_path, 0, (256, 128)), plain.load(checkpoint(family), max_pixels=1024).prompter
    chat = Chat(("?",), (picture,))
    shipped, stock = (
        transformers.AutoProcessor.from_pretrained(folder)(
            images=[[Image.open(picture.name)]], text=[prompter.text(chat)]
        )["input_ids"][0]
        for folder in ("run/adapter", checkpoint(family))
    )
    assert len(shipped) <= len(prompter.prompt(chat).ids) < len(stock)
    card = Path("run/adapter/README.md").read_text()
    assert "red, green, blue, yellow" in card and "95% interval" in card and "wider vote" in card
