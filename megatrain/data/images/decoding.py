"""An image's source as upright RGB pixels."""

import base64
import io
import warnings
from typing import Any

from PIL import Image, ImageOps

from megatrain.data.batch import BadRecord
from megatrain.data.images.fetching import Fetcher
from megatrain.data.images.marks import image_in
from megatrain.errors import UserError
from megatrain.io.storage import describe, shown_path

# Pillow's other formats include some that run outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # We have our own limit.


def decode(source: Any, folder: str, max_pixels: int, fetcher: Fetcher) -> Image.Image:
    """`source` is a path, a URL, bytes, `datasets`' pair of those, or a transform's own image."""
    source = image_in(source)
    is_named = isinstance(source, str) and not source.startswith("data:")
    name = f"the image {shown_path(source)[:300]}" if is_named else "an image"
    try:
        image = _opened(source, folder, fetcher)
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


def _opened(source: Any, folder: str, fetcher: Fetcher) -> Image.Image:
    """Only the image's header has been decoded so far."""
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, str):
        is_inline = source.startswith("data:")
        source = base64.b64decode(source.partition(",")[2]) if is_inline else fetcher.read(source, folder)
    if not isinstance(source, bytes):
        raise BadRecord(f"an image is a path, a URL or bytes, not {type(source).__name__}")
    return Image.open(io.BytesIO(source), formats=_FORMATS)


def _in_rgb(image: Image.Image) -> Image.Image:
    """The image as a viewer shows it: transparency is white, and 16 bits are scaled, not clipped."""
    if image.mode.startswith("I"):
        image = image.convert("I").point(lambda value: value / 256).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
