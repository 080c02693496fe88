from dataclasses import dataclass, field
from typing import Literal

from ttrl.answers import Kind

AnswerFormat = Literal["auto", "letter", "text", "index0", "index1"]

IN_MEMORY = "<in memory>"  # stands in the settings for what a Python caller handed over


@dataclass
class DataConfig:
    """Which questions to use.

    Args:
        data: A file, a folder, a benchmark's name, a Hub id, or `demo`.
        limit: How many questions to use in all.
        subset: Take this many at random, stratified where the benchmark has strata.
        subset_seed: The seed of that subset.
        source: For a benchmark: another Hub id, or a local copy.
        data_config: The Hub data set's config.
        split: A data set's split, a sub-folder or a sheet. Default for a data set: test, else validation, else train.
        columns: Your column for each of id, image, question, choices and answer; `none` for no column.
        image_root: The folder in which the images now lie.
        question: The question, for a folder of images or a table that has none.
        choices: The options that go with --question, such as cat,dog; or a class file.
        kind: Read open answers as a number or as text. Default: by the question's wording.
        answer_format: How the answer column names an option. index0 counts from 0, index1 from 1.
    """

    data: str = "demo"
    limit: int | None = None
    subset: int | None = None
    subset_seed: int = 42
    source: str | None = None
    data_config: str | None = None
    split: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    image_root: str | None = None
    question: str | None = None
    choices: list[str] | dict[str, str] | None = None
    kind: Kind | None = None
    answer_format: AnswerFormat = "auto"
