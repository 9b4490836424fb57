"""A model's own processor, for images alone, and the files that it is loaded from."""

import copy
import inspect
import json
import tempfile
import zlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, PreTrainedConfig
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from megatrain.config.images import ImagesConfig
from megatrain.data.batch import BadRecord, Record, RowImage
from megatrain.data.images.decoding import decode
from megatrain.data.images.fetching import Fetcher
from megatrain.data.images.marks import with_marks
from megatrain.errors import UserError, listed
from megatrain.io.storage import describe

_WHOLE, _FOR_IMAGES = "processor_config.json", "preprocessor_config.json"
PROCESSOR_FILES = (_WHOLE, _FOR_IMAGES, "video_preprocessor_config.json")
TEMPLATE_FILE = "chat_template.json"
"""Where older processors keep their template. A tokenizer's own file takes its place."""
PROCESSED = "processed images"
"""The field in which `prepare` leaves them for the encoder, in the order of their marks."""
_THIN = 20
"""An image is thin if one side is more than this many times the other."""
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


class ImageProcessor:
    """Several threads may share one."""

    def __init__(
        self, files: Mapping[str, bytes], model: PreTrainedConfig, tokenizer: Any, settings: ImagesConfig
    ) -> None:
        self._settings, self.token_id = settings, model.image_token_id
        self._fetcher = Fetcher(settings.allow_from)
        self.files = {name: files[name] for name in PROCESSOR_FILES if name in files}
        whole = json.loads(files.get(_WHOLE, b"{}"))
        images = _image_processor(self.files, model, settings.processor)
        if settings.processor or "chat_template" in whole:
            whole = {key: value for key, value in whole.items() if key != "chat_template"}
            own = json.loads(images.to_json_string())
            self.files[_FOR_IMAGES] = json.dumps(own, indent=2).encode()
            if _WHOLE in files:
                whole |= {"image_processor": own} if "image_processor" in whole else {}
                self.files[_WHOLE] = json.dumps(whole, indent=2).encode()
        self._processor = _for_images_alone(
            PROCESSOR_MAPPING[type(model)], images, copy.copy(tokenizer), whole
        )
        self.token: str = self._processor.image_token
        """What a template writes for an image."""

    @cached_property
    def bare_image(self) -> str:
        """What stands for one where a template knows no images."""
        start, end = (getattr(self._processor, f"vision_{side}_token", "") for side in ("start", "end"))
        return f"{start}{self.token}{end}"

    def prepare(self, record: Record, folder: str) -> Record:
        """The record with its images processed and marked. Relative paths start at `folder`."""
        marked, sources = with_marks(record)
        if not sources:
            return record
        decoded = (decode(source, folder, self._settings.max_pixels, self._fetcher) for source in sources)
        return marked | {PROCESSED: [self.process(image) for image in decoded]}

    def process(self, image: Image.Image) -> RowImage:
        try:
            outputs = self._processor(
                images=[_not_too_thin(image, self._processor.image_processor, self._settings.max_pixels)],
                text=[self.token],
                add_special_tokens=False,
                return_text_replacement_offsets=True,
                return_tensors="pt",
            )
        except ValueError as error:
            raise BadRecord(f"the model's processor refuses an image ({describe(error)})") from None
        ((place,),) = outputs.pop("text_replacement_offsets")
        # A mask of pixels comes as 64-bit integers, which would be most of a waiting batch.
        inputs = {k: v.bool() if k.endswith("mask") else v for k, v in outputs.items() if k not in _PER_TOKEN}
        digest = repr((image.size, zlib.crc32(image.tobytes()))).encode()
        ids = np.asarray(outputs["input_ids"][0])
        return RowImage(inputs, place["replacement"], ids, self.token_id, digest)


def _not_too_thin(image: Image.Image, processor: Any, max_pixels: int) -> Image.Image:
    """A processor that scales the short side up, or pads it, makes millions of pixels of a thin line."""
    short, long = sorted(image.size)
    if long <= _THIN * short:
        return image
    size = dict(getattr(processor, "size", None) or {})
    edge = None if size.get("longest_edge") else size.get("shortest_edge")
    pads = getattr(processor, "do_pad", False) and hasattr(processor, "pad_to_square")
    tiles = getattr(processor, "image_grid_pinpoints", None)
    if edge and getattr(processor, "do_center_crop", False) and not (pads or tiles):
        ends = (long - _THIN * short) // 2  # The model sees only the middle.
        return ImageOps.crop(image, (ends, 0) if image.width == long else (0, ends))
    # Any resize may scale the short side before the long one.
    grown = long * (long if pads else edge * edge // short if edge else size.get("width") or 1024)
    if grown > max_pixels:
        raise BadRecord(
            f"an image of {image.width} × {image.height} pixels is so thin that the model's processor would "
            f"enlarge it beyond images.max_pixels ({max_pixels:,})"
        )
    return image


def template_in(files: Mapping[str, bytes]) -> str | None:
    named = (json.loads(files[name]) for name in (TEMPLATE_FILE, _WHOLE) if name in files)
    return next((each["chat_template"] for each in named if each.get("chat_template")), None)


def _image_processor(files: Mapping[str, bytes], model: PreTrainedConfig, changes: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        processor = AutoImageProcessor.from_pretrained(
            folder, config=model, trust_remote_code=False, **changes
        )
    known = processor.valid_kwargs.__annotations__.keys()
    if unknown := sorted(changes.keys() - known):
        raise UserError(
            f"images.processor: it has no {listed(unknown)}; its keys are {', '.join(sorted(known))}"
        )
    return processor


def _for_images_alone(kind: Any, images: Any, tokenizer: Any, settings: dict[str, Any]) -> Any:
    """The processor without its parts for video and sound, which need further libraries."""
    parts = {"image_processor": images, "tokenizer": tokenizer}
    alone = type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: list(parts))})
    taken = inspect.signature(kind.__init__).parameters
    options = {key: value for key, value in settings.items() if key in taken}
    return alone(**options | dict.fromkeys(kind.get_attributes()) | parts)
