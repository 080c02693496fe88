"""The line that says what was understood."""

from collections.abc import Mapping, Sequence

from ttrl.data.cells import some_of
from ttrl.data.rows import Item


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}" if number else f"no {noun}s"


def describe(items: Sequence[Item], origins: Mapping[str, Sequence[str]], answer_format: str, split: str | None) -> str:
    """Such as `60 questions (from question), 60 images (from photo), 4 options each (from a, b, c, d), no answers`."""

    def part(text: str, role: str, remark: str = "") -> str:
        origin = f"from {some_of(origins[role])}" if origins.get(role) and not text.startswith("no ") else ""
        remarks = ", ".join(filter(None, (origin, remark)))
        return f"{text} ({remarks})" if remarks else text

    sizes = [len(item.question.choices) for item in items if item.question.choices]
    options = "no options"
    if sizes:
        size = f"{min(sizes):,}" + (f" to {max(sizes):,}" if min(sizes) < max(sizes) else "")
        options = f"{size} options " + ("each" if len(sizes) == len(items) else f"for {len(sizes):,} of them")
    images = {image.name for item in items for image in item.question.images}
    answers = sum(item.gold is not None for item in items)
    parts = [
        part(_counted(len(items), "question") + (f" of the {split} split" if split else ""), "question"),
        part(_counted(len(images), "image"), "image"),
        part(options, "choices"),
        part(_counted(answers, "answer"), "answer", f"as {answer_format}" if answers and answer_format else ""),
    ]
    return ", ".join(parts)
