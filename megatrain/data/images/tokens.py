"""A marked text's images as the tokens that stand for them."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from megatrain.data.batch import BadRecord, RowImage
from megatrain.data.chat.messages import Span, without
from megatrain.data.images.marks import MARK, index_of


def spelled_out(
    text: str, targets: list[Span], images: Sequence[RowImage]
) -> tuple[str, list[Span], tuple[RowImage, ...]]:
    """The text with each image as its processor writes it, the targets in that, and the images in order."""
    marks = list(MARK.finditer(text)) if images else []
    if len({mark[0] for mark in marks}) != len(images) or any(index_of(m[0]) >= len(images) for m in marks):
        raise BadRecord("some of its images are not in the conversation that is trained on")
    if not marks:
        return text, targets, ()
    ordered = tuple(images[index_of(mark[0])] for mark in marks)

    starts, growth = [mark.start() for mark in marks], [0, *accumulate(len(i.text) - 1 for i in ordered)]

    def moved(place: int) -> int:
        return place + growth[bisect_left(starts, place)]

    spans = [(moved(start), moved(end)) for start, end in without(targets, [mark.span() for mark in marks])]
    return MARK.sub(lambda mark: images[index_of(mark[0])].text, text), spans, ordered


def require_own_tokens(ids: NDArray[np.int64], images: Sequence[RowImage], token_id: int) -> None:
    """The model would look for an image at each further one."""
    if np.count_nonzero(ids == token_id) != sum(image.tokens for image in images):
        raise BadRecord("its text spells the model's image token where it has no image")


def cut_between_images(
    ids: NDArray[np.int64], images: tuple[RowImage, ...], limit: int
) -> tuple[int, tuple[RowImage, ...]]:
    """The longest start of at most `limit` tokens that ends in no image, and the images in it."""
    start = 0
    for count, image in enumerate(images):
        own = start + np.flatnonzero(ids[start:limit] == image.token_id)[: image.tokens]
        if len(own) < image.tokens:
            # The tokens that open an image go with it, even if none of its own fits.
            opening = image.ids[: np.argmax(image.ids == image.token_id)]
            first = int(own[0]) if len(own) else limit
            fitting = (
                n for n in range(len(opening), 0, -1) if np.array_equal(ids[first - n : first], opening[:n])
            )
            return first - next(fitting, 0), images[:count]
        start = int(own[-1]) + 1
    return limit, images
