"""Images that are named at start-up and decoded only when a model or the report needs them."""

import hashlib
import io
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from PIL import Image, ImageOps

from ttrl.errors import UserError

MAX_IMAGE_PIXELS = 120_000_000
MAX_ASPECT_RATIO = 200
_SAMPLE_BYTES = 1024
_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND"}
_DECODE_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


class UnreadableImage(UserError):
    """Raised for an image that was sound at start-up, so that a run can go on without it."""

    def __init__(self, name: str, cause: Exception) -> None:
        super().__init__(f"The image {name} cannot be read ({getattr(cause, 'strerror', None) or cause}).")
        self.name = name


class Picture:
    """A file, or bytes inside a table."""

    __slots__ = ("_digest", "_source", "name", "sketch")

    def __init__(self, name: str, source: Callable[[], bytes] | None = None) -> None:
        self.name = name
        self._source = source
        self._digest = ""
        self.sketch = ""  # set by `check`: equal for equal content, and rarely otherwise

    def _open(self) -> BinaryIO:
        return io.BytesIO(self._source()) if self._source else Path(self.name).open("rb")

    @property
    def digest(self) -> str:
        """Identifies the content, whatever the file is called."""
        if not self._digest:
            try:
                with self._open() as file:
                    self._digest = hashlib.sha256(file.read()).hexdigest()[:32]
            except OSError as error:
                raise UnreadableImage(self.name, error) from None
        return self._digest

    def check(self) -> None:
        """Raise if the image is missing, broken or too large. Reads the two ends of a sound file, not its pixels."""
        try:
            with self._open() as file, warnings.catch_warnings(action="ignore"):
                head = file.read(_SAMPLE_BYTES)
                length = file.seek(0, io.SEEK_END)
                file.seek(max(0, length - _SAMPLE_BYTES))
                tail = file.read()
                image = Image.open(file)
                self._check_size(*image.size)
                if _END_MARKERS.get(image.format or "", b"\0never") not in tail and image.format != "WEBP":
                    image.load()  # perhaps cut short; WebP checks its own length on opening
        except FileNotFoundError:
            raise UserError(f"the image {self.name} is missing (--image_root says where images lie)") from None
        except Image.DecompressionBombError:
            raise UserError(f"the image {self.name} is over the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
        except _DECODE_ERRORS as error:
            raise UserError(f"the image {self.name} is broken ({error})") from None
        self.sketch = f"{length}-{hashlib.sha256(head + tail).hexdigest()[:16]}"

    def _check_size(self, width: int, height: int) -> None:
        if width * height > MAX_IMAGE_PIXELS:
            raise UserError(f"the image {self.name} is {width}x{height}, over the limit of {MAX_IMAGE_PIXELS:,} pixels")
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise UserError(f"the image {self.name} is {width}x{height}; the limit is {MAX_ASPECT_RATIO} to 1")

    def load(self, max_pixels: int, rough: bool = False) -> Image.Image:
        """Upright RGB on a white ground, shrunk to at most `max_pixels`. `rough` lets a JPEG skip its finest detail."""
        try:
            with warnings.catch_warnings(action="ignore"):
                image = _to_rgb(self._upright(math.isqrt(max_pixels) if rough else 0))
        except _DECODE_ERRORS as error:
            raise UnreadableImage(self.name, error) from None
        scale = math.sqrt(max_pixels / (image.width * image.height))
        if scale >= 1:
            return image
        size = max(1, int(image.width * scale)), max(1, int(image.height * scale))
        return image.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)

    def _upright(self, rough_side: int) -> Image.Image:
        with self._open() as file:
            opened = Image.open(file)
            if rough_side:
                opened.draft(None, (rough_side, rough_side))
            return ImageOps.exif_transpose(opened)


class HeldPicture(Picture):
    """A caller's PIL image. It is never changed."""

    __slots__ = ("_image",)

    def __init__(self, name: str, image: Image.Image) -> None:
        super().__init__(name)
        self._image = image

    @property
    def digest(self) -> str:
        if not self._digest:
            image = self.load(MAX_IMAGE_PIXELS)
            self._digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:32]
        return self._digest

    def check(self) -> None:
        self._check_size(*self._image.size)
        self.sketch = self.digest

    def _upright(self, rough_side: int) -> Image.Image:
        # Decoding a lazily opened file in place would keep its pixels for as long as the caller keeps the list.
        if getattr(self._image, "tile", None) and Path(self.name).is_file() and not self._image.tell():
            return super()._upright(rough_side)
        return ImageOps.exif_transpose(self._image)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # a plain conversion clips 16-bit greys to white
        image = image.point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
