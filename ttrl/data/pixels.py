"""A decoded image of any mode, as the upright RGB picture that a viewer shows."""

import struct

from PIL import ExifTags, Image

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SENSOR_BITS = (8, 10, 12, 14, 16)
_DIMMEST_PEAK = 1 / 16  # floats that stay below this share of a scale are not on that scale


def as_shown(image: Image.Image) -> Image.Image:
    """A new image, with no metadata by which a processor could turn it once more."""
    image.load()
    turn = _turn(image)
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}
    return image if turn is None else image.transpose(turn)


def _turn(image: Image.Image) -> Image.Transpose | None:
    # Pillow's `exif_transpose` also writes the tags anew, and fails on any that a camera mistyped.
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return None


def _eight_bits(image: Image.Image) -> Image.Image:
    """Deep greys do not say which value is white, and a plain conversion clips them. Their range tells."""
    import numpy

    values = numpy.asarray(image).astype("float64")
    known = values[numpy.isfinite(values)]
    low, high = (known.min(), known.max()) if known.size else (0, 0)
    whole = not (known % 1).any()
    if low >= 0 and image.mode == "F" and _DIMMEST_PEAK <= high <= 1:
        values *= 255
    elif low >= 0 and whole and high < 2**16:
        widened = not (known % 257).any()  # 8 bits stretched to 16, however dark
        bits = 16 if widened else next(bits for bits in _SENSOR_BITS if high < 2**bits)
        values = values * 255 / (2**bits - 1)
    elif not (low >= 0 and 255 * _DIMMEST_PEAK <= high < 256):
        values = (values - low) * 255 / (high - low) if high > low else numpy.full_like(values, 128)
    return Image.fromarray(numpy.nan_to_num(values).clip(0, 255).astype("uint8"))
