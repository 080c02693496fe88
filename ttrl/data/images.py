"""Images that are named at start-up and decoded only when a model or the report needs them."""

import hashlib
import io
import struct
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import pillow_heif
from PIL import Image, ImageFile, PngImagePlugin

from ttrl.data.pixels import MAX_ASPECT_RATIO, as_shown, drafted
from ttrl.errors import UserError

MAX_IMAGE_PIXELS = 120_000_000
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    *(".heic", ".heif", ".hif", ".jp2", ".j2k", ".jpf", ".jpx", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".pcx", ".qoi"),
)
_SAMPLE_BYTES = 1024
_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND"}
_DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error, Image.DecompressionBombError)

pillow_heif.register_heif_opener()
# Editors leave megabytes of history and colour profile in a PNG. Pillow's limit on all of its text still holds.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


class UnreadableImage(UserError):
    """Raised for an image that was sound at start-up, so that a run can go on without it."""

    def __init__(self, picture: "Picture", cause: Exception) -> None:
        super().__init__(f"The image {picture.name} cannot be read ({getattr(cause, 'strerror', None) or cause}).")
        self.picture = picture


class Picture:
    """A file, or bytes inside a table."""

    __slots__ = ("known_digest", "_pixel_digest", "_source", "name", "outline", "pixels", "sketch")

    def __init__(self, name: str, source: Callable[[], bytes] | None = None, digest: str = "") -> None:
        self.name = name
        self._source = source
        self.known_digest, self._pixel_digest = digest, ""
        self.outline = ""  # set by `check`: equal for copies that differ only in metadata, and seldom otherwise
        self.pixels = 0  # set by `check`
        self.sketch = ""  # set by `check`: equal for equal content, and rarely otherwise

    def _open(self) -> BinaryIO:
        return io.BytesIO(self._source()) if self._source else Path(self.name).open("rb")

    def _content(self) -> io.BytesIO:
        """Always of the digest that was first seen, under which its encoding is cached."""
        try:
            with self._open() as file:
                content = file.read()
        except (OSError, ValueError) as error:
            raise UnreadableImage(self, error) from None
        digest = hashlib.sha256(content).hexdigest()[:32]
        if self.known_digest not in ("", digest):
            raise UnreadableImage(self, ValueError("it has changed since the run began"))
        self.known_digest = digest
        return io.BytesIO(content)

    @property
    def digest(self) -> str:
        """Identifies the content, whatever the file is called."""
        if not self.known_digest:
            self._content()
        return self.known_digest

    @property
    def pixel_digest(self) -> str:
        """Identifies the stored pixels, whatever the metadata. It decodes them, so compare `outline` first."""
        if not self._pixel_digest:
            try:
                with self._open() as file, warnings.catch_warnings(action="ignore"):
                    image = Image.open(file)
                    pixels = image.convert("RGBA") if image.mode == "P" else image
                    self._pixel_digest = hashlib.sha256(pixels.tobytes()).hexdigest()[:32]
            except _DECODE_ERRORS:
                return self.digest
        return self._pixel_digest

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
                self.outline = f"{sorted(image.size)}-{hashlib.sha256(_coded_start(image, file)).hexdigest()[:16]}"
                if not _is_whole(image, file, length, tail):
                    image.load()
        except FileNotFoundError:
            raise UserError(f"the image {self.name} is missing (--image_root says where images lie)") from None
        except Image.DecompressionBombError:
            raise UserError(f"the image {self.name} is over the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
        except Image.UnidentifiedImageError:
            raise UserError(f"the image {self.name} is broken, or in a format that cannot be read") from None
        except _DECODE_ERRORS as error:
            raise UserError(f"the image {self.name} is broken ({error})") from None
        self.sketch = f"{length}-{hashlib.sha256(head + tail).hexdigest()[:16]}"

    def _check_size(self, width: int, height: int) -> None:
        self.pixels = width * height
        if self.pixels > MAX_IMAGE_PIXELS:
            raise UserError(f"the image {self.name} is {width}x{height}, over the limit of {MAX_IMAGE_PIXELS:,} pixels")
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise UserError(f"the image {self.name} is {width}x{height}; the limit is {MAX_ASPECT_RATIO} to 1")

    def load(self, max_pixels: int) -> Image.Image:
        try:
            return as_shown(self._image(max_pixels), max_pixels)
        except _DECODE_ERRORS as error:
            raise UnreadableImage(self, error) from None

    def _image(self, max_pixels: int) -> Image.Image:
        return drafted(Image.open(self._content()), max_pixels)


class HeldPicture(Picture):
    """A caller's PIL image. It is never changed."""

    __slots__ = ("_held",)

    def __init__(self, name: str, image: Image.Image) -> None:
        super().__init__(name)
        self._held = image

    @property
    def digest(self) -> str:
        if not self.known_digest:
            image = self.load(MAX_IMAGE_PIXELS)
            self.known_digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:32]
        return self.known_digest

    def check(self) -> None:
        self._check_size(*self._held.size)
        self.sketch = self.outline = self._pixel_digest = self.digest

    def _image(self, max_pixels: int) -> Image.Image:
        if not getattr(self._held, "tile", None) or self._held.tell():
            return self._held
        # Decoding a lazily opened file in place would keep its pixels for as long as the caller keeps the list.
        if file := getattr(self._held, "fp", None):
            file.seek(0)
            return Image.open(io.BytesIO(file.read()))
        if not Path(self.name).is_absolute():  # its name may by now be another file's
            raise ValueError("its file was closed before it was loaded")
        return Image.open(self.name)


def _is_whole(image: Image.Image, file: BinaryIO, length: int, tail: bytes) -> bool:
    """True where a file shows, without being decoded, that it was not cut short."""
    if image.format == "HEIF":  # a row of boxes, each of which starts with its length
        at = 0
        while at + 8 <= length:
            file.seek(at)
            box = file.read(16)
            size = int.from_bytes(box[:4])
            at += max(8, int.from_bytes(box[8:]) if size == 1 else size or length + 1)
        return at == length
    return image.format == "WEBP" or _END_MARKERS.get(image.format or "", b"\0never") in tail  # WebP checks on opening


def _coded_start(image: ImageFile.ImageFile, file: BinaryIO) -> bytes:
    """The first coded pixels of a JPEG or a PNG, which an edit of the metadata moves but does not change."""
    if image.format == "PNG" and image.tile:
        file.seek(image.tile[0].offset - 8)
        return file.read(min(int.from_bytes(file.read(8)[:4]), 4 * _SAMPLE_BYTES))
    if image.format not in ("JPEG", "MPO"):
        return b""
    file.seek(2)
    while len(segment := file.read(4)) == 4 and segment[0] == 0xFF and segment[1] != 0xDA:  # up to the scan
        file.seek(max(0, int.from_bytes(segment[2:]) - 2), io.SEEK_CUR)
    return file.read(4 * _SAMPLE_BYTES).partition(_END_MARKERS["JPEG"])[0]
