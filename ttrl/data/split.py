"""Subsets of the questions. None of them looks at an answer."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from ttrl.data.images import Picture
from ttrl.data.types import Question
from ttrl.seeds import derive_seed


def hold_out(questions: Sequence[Question], adapt: int, seed: int) -> tuple[list[Question], list[Question]]:
    """`adapt` questions to train on, and the others that share no image (nor, without images, their text) with them."""
    shuffled = sorted(questions, key=lambda question: derive_seed(seed, "split", question.id))
    trained = shuffled[:adapt]
    held_out = apart_from(trained, questions)
    if 2 * len(held_out) < len(questions) - len(trained):
        # Few images with many questions each: use whole images up, so that the others stay free.
        trained = sorted(shuffled, key=lambda q: derive_seed(seed, [image.digest for image in q.images]))[:adapt]
        held_out = apart_from(trained, questions)
    return trained, held_out


def apart_from(trained: Sequence[Question], questions: Sequence[Question]) -> list[Question]:
    alike = defaultdict(list)
    for question in trained:
        for image in question.images:
            alike[image.outline].append(image)

    @cache
    def pixels(outline: str) -> set[str]:
        return {image.pixel_digest for image in alike[outline]}

    digests = {image.digest for images in alike.values() for image in images}

    def was_trained_on(image: Picture) -> bool:
        # The outline spares reading nearly every file.
        return image.outline in alike and (image.digest in digests or image.pixel_digest in pixels(image.outline))

    texts = {(question.text, frozenset(question.choices)) for question in trained if not question.images}
    return [
        question
        for question in questions
        if not any(map(was_trained_on, question.images))
        and (question.images or (question.text, frozenset(question.choices)) not in texts)
    ]


def stratified_subset(cells: Mapping[str, tuple[str, ...]], size: int, seed: int, minimum: int = 0) -> set[str]:
    """`size` ids, in proportion to each id's cell, with at least `minimum` for each value of the first stratum."""
    members = defaultdict(list)
    for name in sorted(cells, key=lambda name: derive_seed(seed, "subset", name)):
        members[cells[name]].append(name)
    # Spreading each cell evenly over (0, 1) makes every prefix of the merged order proportional.
    position = {name: (at + 0.5) / len(names) for names in members.values() for at, name in enumerate(names)}
    order = sorted(cells, key=lambda name: (position[name], derive_seed(seed, "subset", name)))
    taken: Counter[tuple[str, ...]] = Counter()
    rank = {}
    for name in order:
        rank[name] = min(taken[cells[name][:1]], minimum)
        taken[cells[name][:1]] += 1
    return set(sorted(order, key=rank.__getitem__)[:size])
