"""Attention for tokens that also see ahead to the end of their own image, as Gemma's do."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from megatrain.kernels.packing import Packed, to_device


@dataclass(frozen=True)
class ImageSpans:
    queries: Tensor
    """Each image's tokens, one image after another."""
    keys: Tensor
    """Each image's document, up to its last token."""
    query_counts: list[int]
    key_counts: list[int]

    @classmethod
    def of(cls, packed: Packed, token_id: int) -> "ImageSpans":
        """No image is in an answer that shares its prompt."""
        is_image = (packed.input_ids_T == token_id).cpu().numpy()
        edges = np.flatnonzero(np.diff(is_image, prepend=False, append=False)).reshape(-1, 2)
        starts = np.array([segment.start for segment in packed.segments])
        queries = [np.arange(first, end) for first, end in edges]
        keys = [np.arange(starts[starts <= first].max(), end) for first, end in edges]
        places = (to_device(np.concatenate(each), packed.input_ids_T.device) for each in (queries, keys))
        return cls(next(places), next(places), list(map(len, queries)), list(map(len, keys)))


@torch.compiler.disable  # It would be compiled anew for every arrangement of images.
def seeing_whole_images(
    causal_BTHD: Tensor,
    query_BHTD: Tensor,
    key_BKTD: Tensor,
    value_BKTD: Tensor,
    spans: ImageSpans,
    scale: float,
    window: int,
    dropout: float,
) -> Tensor:
    """Causal attention's output, with that of the images' tokens computed again."""
    queries = query_BHTD.index_select(2, spans.queries).split(spans.query_counts, 2)
    keys, values = (
        each.index_select(2, spans.keys).split(spans.key_counts, 2) for each in (key_BKTD, value_BKTD)
    )
    outputs = []
    for query, key, value in zip(queries, keys, values, strict=True):
        rows, columns, mask = query.shape[2], key.shape[2], None
        if 0 < window < columns:
            mask = query.new_ones(rows, columns, dtype=torch.bool).triu(columns - rows - window + 1)
        outputs.append(
            F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale, enable_gqa=True)
        )
    return causal_BTHD.index_copy(1, spans.queries, torch.cat(outputs, 2).transpose(1, 2))
