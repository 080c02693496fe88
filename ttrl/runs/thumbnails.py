"""Small copies of the pictures, kept in the run folder so that a report can be remade after the images have gone."""

import base64
import contextlib
import io
from collections.abc import Iterable, Sequence

from ttrl.data.images import Picture, UnreadableImage
from ttrl.data.types import Question
from ttrl.journal import Row
from ttrl.processes import spread
from ttrl.seeds import derive_seed

MAX_THUMBNAILS = 5000
_LARGE, _LIKELY_CHECKED = 320, 150


def drawn_order(names: Iterable[str]) -> list[str]:
    """A random order that no answer, seed or setting has a part in. A person checks the photos in it."""
    return sorted(names, key=lambda name: derive_seed("check", name))


def thumbnail_rows(questions: Sequence[Question]) -> list[Row]:
    side = _LARGE if len(questions) <= 500 else 192 if len(questions) <= 1500 else 128
    by_id = {question.id: question for question in questions}
    drawn = list(enumerate(drawn_order(by_id)[:MAX_THUMBNAILS]))
    return spread(
        lambda share: [_row(by_id[name], _LARGE if at < _LIKELY_CHECKED else side) for at, name in share], drawn
    )


def _row(question: Question, side: int) -> Row:
    images = []
    with contextlib.suppress(UnreadableImage):
        images = [_thumbnail(image, side) for image in question.images]
    return {"id": question.id, "images": images}


def _thumbnail(picture: Picture, side: int) -> str:
    buffer = io.BytesIO()
    picture.load(side * side, rough=True).save(buffer, "JPEG", quality=65)
    return base64.b64encode(buffer.getvalue()).decode()
