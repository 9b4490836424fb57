"""Decoding past the length at which a model's rotary scaling changes.

Shapes: B live sequences.
"""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from megatrain.inference.decoders import Decoder
from megatrain.kernels.packing import Ids


class RescalingDecoder:
    """Under `longrope`, a sequence that outgrows the original length needs its KV cache computed again.

    It carries no cache from one turn to the next, since that may have been scaled for a shorter sequence.
    """

    can_add = False

    def __init__(self, make: Callable[[], Decoder], switches: Sequence[int]) -> None:
        self._make, self._switches = make, switches

    def start(self, prompts: Sequence[Ids], counts: Sequence[int], room: int) -> Tensor:
        self._sequences: list[list[int]] = [
            prompt.tolist() for prompt, count in zip(prompts, counts, strict=True) for _ in range(count)
        ]
        self._decoder, self._room = self._make(), room
        return self._decoder.start(prompts, counts, room)

    def advance(self, tokens_B: Tensor) -> Tensor:
        self._room -= 1
        for sequence, token in zip(self._sequences, tokens_B.tolist(), strict=True):
            sequence.append(token)
        if any(len(sequence) - 1 in self._switches for sequence in self._sequences):
            return self.start([np.array(each) for each in self._sequences], [1] * len(tokens_B), self._room)
        return self._decoder.advance(tokens_B)

    def keep(self, rows: Ids) -> Ids:
        order = self._decoder.keep(rows)
        self._sequences = [self._sequences[row] for row in order]
        return order
