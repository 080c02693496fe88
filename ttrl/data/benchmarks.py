"""Benchmarks by name. Each declaration picks the columns that it needs, so no other can leak the answer."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from ttrl.answers import LETTERS
from ttrl.answers.choices import label_index
from ttrl.data.formats.cells import as_list, as_text
from ttrl.data.formats.options import split_options
from ttrl.data.types import AnswerFormat

Cells = dict[str, Any]


@dataclass(frozen=True)
class Benchmark:
    hub_id: str
    split: str
    convert: Callable[[Cells], Cells | list[Cells]]  # to the columns of a question file
    configs: Sequence[str | None] = (None,)
    answer_format: AnswerFormat = "letter"
    strata: Sequence[str] = ()
    image_config: str | None = None  # a second table, that holds each image once
    # The official score, where it is not the mean over rows: a weighted mean over this column's values.
    macro_column: str | None = None
    macro_weights: Mapping[str, float] = field(default_factory=dict)
    tolerances: Sequence[Fraction] = ()
    subset_strata: Sequence[str] = ()
    subset_minimum: int = 0  # for each value of the first of those
    needs_reasoning: bool = False
    may_train: bool = True


def _pick(**columns: str) -> Callable[[Cells], Cells]:
    return lambda row: {role: row.get(name) if role == "answer" else row[name] for role, name in columns.items()}


def _numbered_images(row: Cells) -> list[Any]:
    return [image for number in range(1, 8) for image in row.get(f"image_{number}") or []]


def _mathvista(row: Cells) -> Cells:
    cells = _pick(id="pid", image="decoded_image", question="question", choices="choices", answer="answer")(row)
    if unit := as_text(row.get("unit")):
        cells["question"] += f" (Unit: {unit})"
    if row["answer_type"] == "integer":
        cells |= {"kind": "number", "scoring": "truncated"}
    elif row["answer_type"] == "float":
        places = int(float(row["precision"]))
        cells |= {"kind": "number", "scoring": f"rounded-{places}"}
        cells["question"] += f" Round to {places} decimal place{'s' * (places != 1)}."
    else:
        cells["kind"] = "text"
    return cells | {name: (row.get("metadata") or {}).get(name) for name in ("task", "category", "grade", "language")}


def _mmstar(row: Cells) -> Cells:
    cited = re.sub(r"(?<=[A-D]: |[A-D]\) )<image 1>", "[image 1]", row["question"])  # it may be a whole option
    question = re.sub(r"^Hint: .*\n|Question: |<image 1>", "", cited).strip()
    return _pick(id="index", image="image", answer="answer")(row) | {"question": question}


def _realworldqa(row: Cells) -> Cells:
    stem, choices = split_options(row["question"])
    if choices and label_index(as_text(row["answer"])) is None:  # a stray row that gives the option's text
        folded = [choice.casefold() for choice in choices]
        if (answer := as_text(row["answer"]).casefold()) in folded:
            return {
                "image": row["image"],
                "question": stem,
                "choices": choices,
                "answer": LETTERS[folded.index(answer)],
            }
    return _pick(image="image", question="question", answer="answer")(row)


def _countqa(row: Cells) -> list[Cells]:
    pairs = zip(row["questions"], row["answers"], strict=True)
    return [{"image": row["image"], "question": text, "answer": answer, "kind": "number"} for text, answer in pairs]


def _open(scoring: str, **columns: str) -> Callable[[Cells], Cells]:
    return lambda row: _pick(image="image", **columns)(row) | {"scoring": scoring}


def _mmmu(row: Cells) -> Cells:
    def cite(text: str) -> str:
        return re.sub(r"<image (\d)>", r"[image \1]", text)

    choices = [cite(option) for option in as_list(row["options"]) or []]
    answer = None if row.get("answer") == "?" else row.get("answer")
    cells = {"id": row["id"], "images": _numbered_images(row), "question": cite(row["question"]), "choices": choices}
    cells["subject"] = row["id"].partition("_")[2].rpartition("_")[0]
    return cells | ({"answer": answer} if choices else {"answer": as_list(answer) or answer, "scoring": "mmmu-open"})


def _blink(row: Cells) -> Cells:
    return _pick(id="idx", choices="choices")(row) | {
        "images": _numbered_images(row),
        "question": split_options(row["prompt"])[0],  # the prompt holds the task's set-up, then the options again
        "answer": None if row.get("answer") == "hidden" else row.get("answer"),
    }


def _exams_v(row: Cells) -> Cells:
    key = as_text(row.get("answer_key"))
    return {
        "id": row.get("sample_id") or row["question_id"],
        "image": row["image"],
        "choices": list("ABCDE"),  # no column says how many there are
        "answer": LETTERS[int(key) - 1] if key in tuple("12345") else key,
    }


_BLINK_TASKS = (
    "Art_Style Counting Forensic_Detection Functional_Correspondence IQ_Test Jigsaw Multi-view_Reasoning "
    "Object_Localization Relative_Depth Relative_Reflectance Semantic_Correspondence Spatial_Relation "
    "Visual_Correspondence Visual_Similarity"
)

BENCHMARKS = {
    "cv-bench": Benchmark(
        "nyu-visionx/CV-Bench",
        "test",
        _pick(id="idx", image="image", question="question", choices="choices", answer="answer"),
        strata=("type", "task", "source"),
        macro_column="source",
        macro_weights={"ADE20K": 1, "COCO": 1, "Omni3D": 2},
    ),
    "realworldqa": Benchmark("xai-org/RealworldQA", "test", _realworldqa),
    "countbench": Benchmark(
        "vikhyatk/CountBenchQA",
        "test",
        lambda row: _pick(image="image", question="question", answer="number")(row) | {"kind": "number"},
    ),
    "countqa": Benchmark(
        "Jayant-Sravan/CountQA", "test", _countqa, strata=("is_focused",), tolerances=(Fraction(1, 20), Fraction(1, 10))
    ),
    "mathvista": Benchmark(
        "AI4Math/MathVista", "testmini", _mathvista, answer_format="text", strata=("question_type",), may_train=False
    ),
    "mmstar": Benchmark("Lin-Chen/MMStar", "val", _mmstar, ("val",), strata=("category", "l2_category")),
    "ai2d": Benchmark(
        "lmms-lab-encoder/ai2d",
        "test",
        _pick(image="image", question="question", choices="options", answer="answer"),
        answer_format="index0",
    ),
    "gqa": Benchmark(
        "lmms-lab-encoder/GQA",
        "testdev",
        lambda row: (
            _pick(image="image", question="question", answer="answer")(row)
            | {"id": row.get("id"), "kind": "text", "scoring": "words"}
        ),
        ("testdev_balanced_instructions",),
        image_config="testdev_balanced_images",
    ),
    "chartqa": Benchmark(
        "HuggingFaceM4/ChartQA",
        "test",
        _open("relaxed", question="query", answer="label"),
        strata=("human_or_machine",),
    ),
    "docvqa": Benchmark(
        "lmms-lab-encoder/DocVQA",
        "validation",
        _open("anls", id="questionid", question="question", answer="answers"),
        ("DocVQA",),
    ),
    "textvqa": Benchmark(
        "lmms-lab-encoder/textvqa", "validation", _open("vqa", id="question_id", question="question", answer="answers")
    ),
    "a-okvqa": Benchmark(
        "HuggingFaceM4/A-OKVQA",
        "validation",
        _pick(id="question_id", image="image", question="question", choices="choices", answer="correct_choice_idx"),
        answer_format="index0",
    ),
    "scienceqa": Benchmark(
        "lmms-lab-encoder/ScienceQA",
        "test",
        _pick(image="image", hint="hint", question="question", choices="choices", answer="answer"),
        ("ScienceQA-IMG",),
        answer_format="index0",
        strata=("subject", "topic", "grade"),
    ),
    "mmmu": Benchmark("lmms-lab-encoder/MMMU", "validation", _mmmu, strata=("question_type", "topic_difficulty")),
    "blink": Benchmark(
        "BLINK-Benchmark/BLINK", "val", _blink, _BLINK_TASKS.split(), strata=("sub_task",), macro_column="sub_task"
    ),
    "exams-v": Benchmark(
        "MBZUAI/EXAMS-V",
        "validation",
        _exams_v,
        strata=("language", "subject", "type", "grade"),
        subset_strata=("language", "subject"),
        subset_minimum=10,
    ),
    "math-500": Benchmark(
        "HuggingFaceH4/MATH-500",
        "test",
        lambda row: _pick(id="unique_id", question="problem", answer="answer")(row) | {"kind": "text"},
        strata=("subject", "level"),
        needs_reasoning=True,
    ),
    "aime-2024": Benchmark(
        "Maxwell-Jia/AIME_2024",
        "train",
        lambda row: _pick(question="problem", answer="answer")(row) | {"id": row.get("id"), "kind": "number"},
        needs_reasoning=True,
    ),
    "gsm8k": Benchmark(
        "openai/gsm8k",
        "test",
        lambda row: {"question": row["question"], "answer": row["answer"].rpartition("####")[2], "kind": "number"},
        ("main",),
        needs_reasoning=True,
    ),
}


def find_benchmark(name: str) -> str | None:
    """By its name in any spelling (`CVBench`, `cv_bench`), or by its Hub id."""

    def bare(text: str) -> str:
        return re.sub(r"[-_ ]", "", text.casefold().replace("lmms-lab-encoder/", "lmms-lab/"))

    return next((key for key, known in BENCHMARKS.items() if bare(name) in (bare(key), bare(known.hub_id))), None)
