"""A decoded image of any mode, as the model is shown it. Model cards quote this code, so it stands alone."""

import struct

from PIL import ExifTags, Image, ImageStat

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
MAX_ASPECT_RATIO = 200


def drafted(image: Image.Image, max_pixels: int) -> Image.Image:
    """A JPEG that was just opened will be decoded at the smallest scale that has `max_pixels`."""
    scale = (max_pixels / (image.width * image.height)) ** 0.5
    image.draft(None, (int(image.width * scale) + 1, int(image.height * scale) + 1))
    return image


def as_shown(image: Image.Image, max_pixels: int) -> Image.Image:
    """A new, upright RGB image within `max_pixels`, with no metadata by which a processor could turn it once more."""
    image.load()
    turn = _turn(image)
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _eight_bits(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        is_light = ImageStat.Stat(image.convert("L"), image.getchannel("A")).mean[0] > 200  # it would vanish on white
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light else "white"), image)
    image = image.convert("RGB") if turn is None else image.convert("RGB").transpose(turn)
    image.info = {}
    if (scale := (max_pixels / (image.width * image.height)) ** 0.5) >= 1:
        return image
    width, height = (int(side * scale) or 1 for side in image.size)
    size = min(width, MAX_ASPECT_RATIO * height), min(height, MAX_ASPECT_RATIO * width)
    return image.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)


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
    if not (known % 257).any() or known.min() == known.max():  # 8 bits stretched to 16, however dark
        values /= 257
    else:
        low, high = numpy.percentile(known, (1, 99))
        if high > low:  # a few hot pixels must not set the range
            known = known[(known >= 2 * low - high) & (known <= 2 * high - low)]
        values = (values - known.min()) * 255 / numpy.ptp(known)
    return Image.fromarray(numpy.nan_to_num(values).clip(0, 255).astype("uint8"))
