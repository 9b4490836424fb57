"""An image's source as upright RGB pixels."""

import base64
import io
import warnings
from typing import Any

from PIL import Image, ImageOps

from megatrain.data.batch import BadRecord
from megatrain.data.images.fetching import Fetcher
from megatrain.errors import UserError
from megatrain.io.storage import describe, shown_path

# Pillow's other formats include some that run outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # We have our own limit.


def decode(source: Any, folder: str, max_pixels: int, fetcher: Fetcher) -> Image.Image:
    """From a path, a URL, bytes, `datasets`' pair of those, or a transform's own image."""
    while isinstance(source, dict):
        source = next((source[key] for key in ("bytes", "path", "url") if source.get(key)), None)
    is_named = isinstance(source, str) and not source.startswith("data:")
    name = f"the image {shown_path(source)[:300]}" if is_named else "an image"
    try:
        image = source if isinstance(source, Image.Image) else _opened(_bytes_of(source, folder, fetcher))
        if image.width * image.height > max_pixels:
            raise BadRecord(
                f"{name} has {image.width} × {image.height} pixels, over images.max_pixels ({max_pixels:,})"
            )
        # Pillow reads a 16-bit PGM file into 32 bits.
        if image.mode in ("I", "F") and (image.format, image.mode) != ("PPM", "I"):
            raise BadRecord(f"{name} has 32-bit pixels, whose range is unknown; save it in 8 or 16 bits")
        return _in_rgb(ImageOps.exif_transpose(image))
    except BadRecord:
        raise
    except Image.UnidentifiedImageError:
        raise BadRecord(f"{name} is damaged, or none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Each decoder and each file system has errors of its own.
        cause = error if isinstance(error, UserError) else describe(error)
        raise BadRecord(f"{name} can't be read ({cause})") from None


def _opened(data: bytes) -> Image.Image:
    """Only the header is read so far."""
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _bytes_of(source: Any, folder: str, fetcher: Fetcher) -> bytes:
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str):
        raise BadRecord(f"an image is a path, a URL or bytes, not {type(source).__name__}")
    if source.startswith("data:"):
        return base64.b64decode(source.partition(",")[2])
    return fetcher.read(source, folder)


def _in_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it: what is transparent is white, and 16 bits are scaled instead of clipped."""
    if image.mode.startswith("I"):
        image = image.convert("I").point(lambda value: value / 256).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
