"""The rows of the chat stages."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatrain.data.batch import RowImage, TokenRow


@dataclass(frozen=True)
class PairRow:
    """Two answers to one prompt, which has at least one token."""

    prompt: NDArray[np.int64]
    chosen: NDArray[np.int64]
    rejected: NDArray[np.int64]
    chosen_mask: NDArray[np.bool_]
    """Which tokens are scored: all, unless the answer spans several turns."""
    rejected_mask: NDArray[np.bool_]
    images: tuple[RowImage, ...] = ()
    """The prompt's images."""

    def token_rows(self) -> list[TokenRow]:
        """The two whole sequences, the chosen one first."""
        unscored = np.zeros(len(self.prompt), dtype=np.bool_)
        return [
            single_document(
                np.concatenate([self.prompt, answer]), np.concatenate([unscored, mask]), self.images
            )
            for answer, mask in ((self.chosen, self.chosen_mask), (self.rejected, self.rejected_mask))
        ]


@dataclass(frozen=True)
class PromptRow:
    input_ids: NDArray[np.int64]
    """The ids end with the generation prompt, or in the reply that the record started."""
    prompt: str | list[dict[str, Any]]
    """What reward functions get: a string if the record's `prompt` is one, and otherwise messages."""
    columns: dict[str, Any]
    """The record's other fields."""
    images: tuple[RowImage, ...] = ()

    @property
    def last_text(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else str(self.prompt[-1].get("content", ""))


def single_document(
    input_ids: NDArray[np.int64], loss_mask: NDArray[np.bool_], images: tuple[RowImage, ...] = ()
) -> TokenRow:
    return TokenRow(input_ids, np.arange(len(input_ids), dtype=np.int64), loss_mask, images=images)
