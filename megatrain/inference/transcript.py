"""One sequence over its turns. Tokens are only ever appended: none is rendered or tokenized again."""

from itertools import zip_longest

import numpy as np

from megatrain.distributed.seeds import derive_seed
from megatrain.inference.interface import Completion, Partner, Request
from megatrain.kernels.packing import Ids


class Transcript:
    def __init__(self, prompt: Ids, seed: int, partner: Partner | None, max_new_tokens: int) -> None:
        self.ids, self._start, self._seed, self._partner = prompt, len(prompt), seed, partner
        self.room = max_new_tokens
        """How many more tokens the model may write."""
        self._turns: list[Completion] = []
        self._sampled: list[bool] = []

    @classmethod
    def each_of(cls, request: Request, max_new_tokens: int) -> list["Transcript"]:
        pairs = zip_longest(request.seeds, request.partners)
        return [cls(request.prompt, seed, partner, max_new_tokens) for seed, partner in pairs]

    @property
    def seed(self) -> int:
        """The next turn's seed."""
        return derive_seed(self._seed, len(self._turns)) if self._turns else self._seed

    async def add(self, turn: Completion) -> bool:
        """Append the model's turn and what it is answered, and say whether another follows."""
        self._turns.append(turn)
        self._append(turn.ids, is_sampled=True)
        self.room -= len(turn.ids)
        answer = await self._partner(turn, self.room) if self._partner else None
        if answer is not None:
            self._append(answer, is_sampled=False)
        return answer is not None

    def completion(self) -> Completion:
        if len(self._turns) == 1:
            return self._turns[0]
        log_probs = np.concatenate([turn.log_probs for turn in self._turns])
        return Completion(
            self.ids[self._start :], log_probs, self._turns[-1].truncated, np.array(self._sampled)
        )

    def _append(self, ids: Ids, is_sampled: bool) -> None:
        self.ids = np.concatenate([self.ids, ids])
        self._sampled += [is_sampled] * len(ids)
