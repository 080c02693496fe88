"""From what a cell says of an image to the image."""

import base64
import os
import re
import unicodedata
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from ttrl.data.formats.cells import as_list, as_text, unpacked
from ttrl.data.images import IMAGE_SUFFIXES, Picture
from ttrl.errors import UserError

_BASE64 = re.compile(r"(?:data:image/\w+;base64,)?(?=/9j/|iVBOR|R0lG|UklG|Qk|SUkq)(?=[A-Za-z0-9+/]{65})")
_URL = re.compile("https?://")


def image_values(cell: Any) -> list[Picture | bytes | str]:
    """The pictures, bytes and texts in a cell, however they are nested."""
    cell = unpacked(cell)
    if isinstance(cell, dict):
        return image_values(next(filter(None, map(cell.get, ("bytes", "path", "image", "image_url", "url"))), None))
    if (items := as_list(cell)) is not None:
        return [value for item in items for value in image_values(item)]
    if isinstance(cell, Picture | bytes):
        return [cell]
    return [text] if (text := as_text(cell)) else []


def looks_like_an_image(value: Picture | bytes | str) -> bool:
    return (
        not isinstance(value, str) or bool(_BASE64.match(value)) or value.split("?")[0].lower().endswith(IMAGE_SUFFIXES)
    )


class PictureFinder:
    """Makes one `Picture` for each path, so that it is checked once."""

    def __init__(self, folder: Path, image_root: str | None) -> None:
        self._folder, self._root = folder.absolute(), Path(image_root).expanduser() if image_root else None
        self._pictures: dict[Picture | bytes | str, Picture] = {}
        self.has_located = False

    def is_there(self, value: Picture | bytes | str) -> bool:
        if isinstance(value, str) and not _BASE64.match(value):
            return _is_file(self._locate(value))
        return True

    def digest(self, value: Picture | bytes | str) -> str:
        return self._make(value, "in a cell").digest

    def find(self, value: Picture | bytes | str, where: str) -> Picture:
        if value not in self._pictures:
            self._pictures[value] = self._make(value, where)
            self.has_located |= isinstance(value, str) and not _BASE64.match(value)
        return self._pictures[value]

    def _make(self, value: Picture | bytes | str, where: str) -> Picture:
        if isinstance(value, Picture):
            return value
        if isinstance(value, bytes):
            return Picture(where, partial(bytes, value))
        if start := _BASE64.match(value):
            return Picture(f"{where} (base64)", partial(_decode, value, start.end()))
        if _URL.match(value):
            raise UserError(f"the image {value} is a URL. Download it, and name its path's column in --columns.image")
        return Picture(str(self._locate(value)))

    def _locate(self, text: str) -> Path:
        text = text.replace("\\", "/").removeprefix("file://")
        if self._root:
            # The longest tail of the written path that exists under the root, so another machine's paths still work.
            parts = PurePosixPath(text.lstrip("/")).parts
            paths = [self._root.joinpath(*parts[at:]) for at in range(len(parts))] or [self._root]
        else:
            paths = [self._folder / os.path.expanduser(text)]  # noqa: PTH111 (Path's own raises for "~draft.jpg")
        if not text.isascii():  # macOS writes a name's accents apart from their letters
            paths += [Path(unicodedata.normalize(form, str(path))) for path in paths for form in ("NFC", "NFD")]
        return next(filter(_is_file, paths), paths[0]) if len(paths) > 1 else paths[0]


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path's own raises for a text that is too long to be a name)


def _decode(text: str, start: int) -> bytes:
    return base64.b64decode(text[start:])
