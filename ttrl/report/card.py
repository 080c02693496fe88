"""What makes an adapter usable without ttrl: its processor, how it was asked, and a model card."""

import copy
import inspect
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from ttrl.data import pixels
from ttrl.data.types import Question
from ttrl.models.adapter_folder import ASKING, read_object
from ttrl.models.prompts import Prompter
from ttrl.report.verdict import without_file_names
from ttrl.rollouts.wording import Wording, option_prompt
from ttrl.runs.files import ADAPTER, write_atomically, write_unless_edited
from ttrl.runs.records import Records

CARD = "README.md"
_KEPT = ("model", "dtype", "thinking", "reasoning", "ask", "consult", "instruction", "system", "wording", "loss")
_STAND_IN = Question("", "Your question?", choices=("first option", "second option"), kind="choice")


def save_processor(prompter: Prompter, folder: Path) -> None:
    """With the run's image budget as its default."""
    processor = copy.deepcopy(prompter.processor)
    if prompter.family.sees_images:
        images = processor.image_processor
        for name, value in (prompter.image_settings | prompter.family.image_limit(images, prompter.max_pixels)).items():
            setattr(images, name, type(images.size)(**value) if name == "size" else value)
    processor.save_pretrained(folder)


def ship(records: Records, summary: Mapping[str, Any], asked: tuple[Prompter, Wording] | None) -> None:
    """Without the way that it was `asked`, only the figures are new."""
    folder = records.path / ADAPTER
    asking = _asking(records, *asked) if asked else read_object(folder / ASKING)
    asking |= {"verdict": without_file_names(summary["verdict"]), "quantize": records.settings["quantize"]}
    asking["taught_by"] = summary.get("taught_by", [])
    if asked:
        save_processor(asked[0], folder)
    write_atomically(folder / ASKING, json.dumps(asking, indent=1) + "\n")
    write_unless_edited(records.path, f"{ADAPTER}/{CARD}", model_card(asking))


def _asking(records: Records, prompter: Prompter, wording: Wording) -> dict[str, Any]:
    settings, questions = records.settings, records.data.questions
    asking: dict[str, Any] = {name: settings.get(name) for name in _KEPT} | {"max_pixels": prompter.max_pixels}
    example = questions[0]
    if len({question.text for question in questions}) == 1:
        asking["question"] = example.text
    if len({frozenset(choices) for choices in {question.choices for question in questions}}) == 1:
        asking |= {"choices": list(example.choices)} | ({"labels": list(example.labels)} if example.labels else {})
    if "question" not in asking:  # a card is for others to read, so it quotes no one question of the user's data
        choices = example.choices and (tuple(asking.get("choices") or _STAND_IN.choices))
        example = Question("", _STAND_IN.text, example.images, choices, example.kind, tuple(asking.get("labels", ())))
    asking |= {"otherwise": example.otherwise} if example.otherwise else {}
    asking |= {"data": "demo"} if settings["data"] == "demo" else {}
    return asking | {"usage": _usage(prompter, wording, example)}


def _usage(prompter: Prompter, wording: Wording, question: Question) -> dict[str, Any]:
    question = Question("", question.text, question.images[:1], question.choices, question.kind, question.labels)
    chat = wording.chat(question)
    text, start = prompter.text(chat), prompter.tokenizer.bos_token
    usage = {"prompt": text, "has_image": bool(chat.images), "sees_images": prompter.family.sees_images}
    usage |= {"special": prompter.family.sees_images and not (start and text.startswith(start)), "image_options": {}}
    if chat.images and prompter.family.image_limit(images := prompter.processor.image_processor, 1):
        # The snippet shrinks the picture as ttrl does, and the saved limit would then round it another way.
        usage["image_options"] = {"size": {name: images.size[name] for name in ("shortest_edge", "longest_edge")}}
    if not wording.ranks(question):
        return usage | {"max_new_tokens": wording.token_limit(question), "banned": prompter.placeholder_ids}
    replies = [list(map(list, ways)) for ways in option_prompt(prompter, wording, question).by_option()]
    return usage | {"options": dict(zip(question.labels or question.choices, replies, strict=True))}


def model_card(asking: Mapping[str, Any]) -> str:
    """Of a merged model, if `asking` has the figures of its `export`."""
    # Literals of Python, and fences longer than any in the text: what the user typed stays text.
    environment = jinja2.Environment(loader=jinja2.PackageLoader("ttrl.report", "assets"), trim_blocks=True)
    environment.filters["literal"] = lambda value: repr(value).replace("```", r"\x60\x60\x60")
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", json.dumps(asking))), default=0))
    is_on_hub = bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", asking["model"]))
    more = {"fence": fence, "is_on_hub": is_on_hub, "pixels": inspect.getsource(pixels).partition("\n\n")[2]}
    return environment.get_template("card.md").render({**asking, **more, "merged": asking.get("export")})
