"""One batch of sequences, from their prompts to their completions. Shapes: B sequences, N new tokens."""

import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from megatrain.inference.decoders import Decoder, SharedPromptDecoder
from megatrain.inference.drawing import draw, noise_table
from megatrain.inference.interface import Completion, Request, SamplingRules
from megatrain.inference.shared_cache import Past, fill_gaps
from megatrain.kernels.packing import to_device

# Learning which sequences have ended means waiting for the device, so on a GPU it is done now and then.
TOKENS_PER_CHECK = {"cpu": 1, "cuda": 8}


class Decoding:
    """Call `step` while `is_running`. To keep pace with other ranks, it may go on to the length limit."""

    def __init__(
        self,
        decoder: Decoder,
        requests: Sequence[Request],
        rules: SamplingRules,
        device: torch.device,
        infer: Callable[[Callable[[], Tensor]], Tensor] = operator.call,
        rooms: Sequence[int] = (),
        keeps_pasts: bool = False,
    ) -> None:
        """`infer` makes each forward pass, and is an engine's where the model is sharded.

        `rooms` are lower limits than the rules', one for each sequence.
        """
        self._infer = infer
        self._decoder, self._requests, self._rules, self._device = decoder, requests, rules, device
        seeds = [seed for request in requests for seed in request.seeds]
        self._noise_BN = to_device(noise_table(seeds, rules.max_new_tokens), device)
        self._tokens_BN = torch.zeros_like(self._noise_BN, dtype=torch.int64)
        self._log_probs_BN = torch.zeros_like(self._noise_BN)
        self._live = torch.arange(len(seeds), device=device)
        self._stop_ids = to_device(np.array(rules.stop_ids, dtype=np.int64), device)
        self._rooms_B = np.array(rooms or [rules.max_new_tokens] * len(seeds))
        self._keeps_pasts, self._length = keeps_pasts, 0
        self.pasts: dict[int, Past] = {}
        """Of the sequences that stopped, if the decoder can go on from them."""
        self.is_running = True

    def step(self) -> Tensor:
        """Draw tokens up to the next check for ended sequences, and return them."""
        first = self._length
        while self._length < min(first + TOKENS_PER_CHECK[self._device.type], self._rules.max_new_tokens):
            self._draw_one()
        drawn = self._tokens_BN[self._live, first : self._length]
        if self.is_running:
            stops, live = torch.isin(drawn, self._stop_ids).cpu().numpy(), self._live.cpu().numpy()
            if self._keeps_pasts and isinstance(self._decoder, SharedPromptDecoder):
                for row in np.flatnonzero(stops.any(1)):
                    self.pasts[live[row]] = self._decoder.past_of(int(row), first + stops[row].argmax())
            self._end_early(live, self._length - first)
            self._drop(stops.any(1) | (self._rooms_B[live] <= self._length))
        return drawn

    def _end_early(self, live: np.ndarray, new: int) -> None:
        if has_ended := self._rules.has_ended:
            written = self._tokens_BN[self._live, : self._length].cpu().numpy()
            ended = live[[has_ended(ids, new) for ids in written]]
            self._rooms_B[ended] = self._rooms_B[ended].clip(max=self._length)

    def completions(self) -> list[list[Completion]]:
        tokens, log_probs = (
            part[:, : self._length].cpu().numpy() for part in (self._tokens_BN, self._log_probs_BN)
        )
        stops = np.isin(tokens, self._rules.stop_ids) & (np.arange(self._length) < self._rooms_B[:, None])
        ends = np.where(stops.any(1), stops.argmax(1) + 1, self._rooms_B)
        flat = (
            Completion(tokens[row, :end], log_probs[row, :end], truncated=not stops[row].any())
            for row, end in enumerate(ends)
        )
        return [list(itertools.islice(flat, len(request.seeds))) for request in self._requests]

    def _draw_one(self) -> None:
        if self._length == 0:
            prompts = [request.prompt for request in self._requests]
            counts = [len(request.seeds) for request in self._requests]
            logits = self._infer(lambda: self._decoder.start(prompts, counts, self._rules.max_new_tokens - 1))
        else:
            logits = self._infer(lambda: self._decoder.advance(self._tokens_BN[self._live, self._length - 1]))
        place = self._live, self._length
        self._tokens_BN[place], self._log_probs_BN[place] = draw(logits, self._noise_BN[place], self._rules)
        self._length += 1

    def _drop(self, ended: np.ndarray) -> None:
        self.is_running = not ended.all()
        if ended.any():
            rows = fill_gaps(np.flatnonzero(~ended)) if self.is_running else np.zeros(1, dtype=np.int64)
            self._decoder.keep(rows)
            self._live = self._live[to_device(rows, self._device)]
