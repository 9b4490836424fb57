"""An image's source as upright RGB pixels."""

import base64
import io
import os
import posixpath
import warnings
from typing import Any

from PIL import Image, ImageOps

from megatrain.data.batch import BadRecord
from megatrain.data.formats.part import MAX_RECORD_BYTES
from megatrain.errors import UserError
from megatrain.io.storage import describe, open_file_system, shown_path, with_retries

# Pillow's other formats include some that run outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_RETRIES = 3

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # We have our own limit.


def decode(source: Any, folder: str, max_pixels: int) -> Image.Image:
    """From a path, a URL, bytes, `datasets`' pair of those, or a transform's own image."""
    while isinstance(source, dict):
        source = next((source[key] for key in ("bytes", "path", "url") if source.get(key)), None)
    is_named = isinstance(source, str) and not source.startswith("data:")
    name = f"the image {shown_path(source)[:300]}" if is_named else "an image"
    try:
        image = source if isinstance(source, Image.Image) else _opened(_bytes_of(source, folder))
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


def _bytes_of(source: Any, folder: str) -> bytes:
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str):
        raise BadRecord(f"an image is a path, a URL or bytes, not {type(source).__name__}")
    if source.startswith("data:"):
        return base64.b64decode(source.partition(",")[2])
    place = source if "://" in source else posixpath.join(folder, os.path.expanduser(source))
    if "://" in place:
        data = with_retries(lambda: _fetch(place), shown_path(place), _RETRIES)
    elif not os.path.isfile(place):
        raise BadRecord(f"there is no image file {shown_path(place)[:300]}")
    else:
        with open(place, "rb") as file:
            data = file.read(MAX_RECORD_BYTES + 1)
    if len(data) > MAX_RECORD_BYTES:
        raise BadRecord(f"the image {shown_path(place)} is larger than {MAX_RECORD_BYTES >> 20} MB")
    return data


def _fetch(url: str) -> bytes:
    system, path = open_file_system(url)
    chunks = bytearray()
    with system.open(path, block_size=0 if url.startswith("http") else None) as file:
        while len(chunks) <= MAX_RECORD_BYTES and (chunk := file.read(1 << 20)):
            chunks += chunk
    return bytes(chunks)


def _in_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it: what is transparent is white, and 16 bits are scaled instead of clipped."""
    if image.mode.startswith("I"):
        image = image.convert("I").point(lambda value: value / 256).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
