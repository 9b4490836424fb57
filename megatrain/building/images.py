"""Whether a starting model takes images. A run on text needs none, so the reason waits for the first one."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from megatrain.building.start import StartingModel
from megatrain.data.images.processor import PROCESSOR_FILES, ImageProcessor
from megatrain.errors import UserError
from megatrain.io.storage import describe
from megatrain.models.hf.path_check import path_with_images


def with_image_processor(start: StartingModel) -> StartingModel:
    settings, refusal = start.config.images, start.image_refusal
    if start.processor_files:
        try:
            images = ImageProcessor(start.source_processor, start.architecture, start.tokenizer, settings)
            return replace(start, images=images, image_refusal=None)
        except UserError:
            raise
        except Exception as error:  # Such as a library that this one processor needs.
            refusal = f"the model's processor can't be loaded ({describe(error)})"
    elif start.sees_images:
        refusal = f"{start.config.model.path} has no {PROCESSOR_FILES[1]}"
    if settings != type(settings)():
        raise UserError(f"the images keys would do nothing, as {refusal}")
    return replace(start, image_refusal=refusal)


def with_image_path(start: StartingModel, device: torch.device) -> StartingModel:
    """The model with a forward path that is also right on packed rows with images, if it has one."""
    if start.images is None or start.image_refusal:
        return start
    # Wide, so that a processor that tiles makes few tiles.
    pixels = np.random.default_rng(0).integers(256, size=(64, 320, 3), dtype=np.uint8)
    path = start.forward_path(False, device)
    advice = "; try model.fast_path: false" if start.config.model.fast_path else ""
    refusal = f"this model's output on them changes when rows are packed{advice}"
    try:
        image = start.images.process(Image.fromarray(pixels))
        if agreeing := path_with_images(start.architecture, start.builder(False), path, image, device):
            return replace(start, checked_path=agreeing)
    except Exception as error:  # An architecture fails on what it doesn't take in its own way.
        refusal = f"this model's code fails on its processor's output ({describe(error)})"
    return replace(start, checked_path=path, image_refusal=refusal)
