"""Decoding with continuous batching: new sequences take the places of those that end.

Shapes: A all sequences, B those in the decoder, N new tokens, C tokens since the last check.
"""

import itertools
import operator
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from megatrain.inference.decoders import Decoder, SharedPromptDecoder
from megatrain.inference.drawing import draw, noise_table
from megatrain.inference.interface import Completion, Request, SamplingRules
from megatrain.inference.kv_cache import Past
from megatrain.kernels.packing import Ids, to_device

# Learning which sequences have ended means waiting for the device, so on a GPU it is done now and then.
TOKENS_PER_CHECK = {"cpu": 1, "cuda": 8}
# The share of a batch that must have ended before it shrinks. On a GPU each size needs a graph of its own.
ENDED_TO_SHRINK = {"cpu": 0.0, "cuda": 0.25}
# The share of places that must be free for a refill, which costs a pass and a cache of its own.
_FREE_TO_REFILL = 0.5

Infer = Callable[[Callable[[], Tensor]], Tensor]
"""Makes each forward pass, and is an engine's where the model is sharded."""


class Decoding:
    def __init__(
        self,
        decoder: Decoder,
        requests: Sequence[Request],
        rules: SamplingRules,
        device: torch.device,
        infer: Infer = operator.call,
        rooms: Sequence[int] = (),
        keeps_pasts: bool = False,
    ) -> None:
        """`rooms` are lower limits than the rules', one for each sequence."""
        self._decoder, self._requests, self._rules = decoder, requests, rules
        self._device, self._infer, self._keeps_pasts = device, infer, keeps_pasts
        self._waiting = deque(range(len(requests)))
        self._request_A = np.repeat(np.arange(len(requests)), [len(request.seeds) for request in requests])
        shape = len(self._request_A), rules.max_new_tokens
        self._tokens_AN = np.zeros(shape, np.int64)
        self._log_probs_AN, self._noise_AN = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        self._rooms_A = np.array(rooms or [rules.max_new_tokens] * shape[0], np.int64)
        self._lengths_A, self._ends_A = np.zeros((2, shape[0]), np.int64)
        self._live_B = np.zeros(0, np.int64)
        self._full_batch_prompts = 0
        self.pasts: dict[int, Past] = {}
        """The KV caches of the sequences that stopped, if the decoder can go on from them."""

    def run(self, max_sequences: int) -> list[list[Completion]]:
        """A request is never split, so one with more seeds than the limit runs alone."""
        while self._waiting or len(self._live_B):
            if admitted := self._admit(max_sequences):
                self._start(admitted)
            else:
                self._advance()
            self._shrink()
        flat = map(self._completion, range(len(self._ends_A)))
        return [list(itertools.islice(flat, len(request.seeds))) for request in self._requests]

    def _admit(self, places: int) -> list[int]:
        """The requests that start now."""
        free, is_empty = places - len(self._live_B), not len(self._live_B)
        if not self._waiting or not (is_empty or (free >= _FREE_TO_REFILL * places and self._can_refill())):
            return []
        admitted: list[int] = []
        while self._waiting:
            free -= len(self._requests[self._waiting[0]].seeds)
            if free < 0 and (admitted or not is_empty):
                break
            admitted.append(self._waiting.popleft())
        if is_empty:
            self._full_batch_prompts = len(admitted)
        return admitted

    def _can_refill(self) -> bool:
        # One long sequence keeps its whole prompt, so this bounds the prompts at twice a full batch's.
        held_prompts = len(np.unique(self._request_A[self._live_B]))
        return self._decoder.can_add and held_prompts <= self._full_batch_prompts

    def _start(self, admitted: list[int]) -> None:
        requests, limit = [self._requests[index] for index in admitted], self._rules.max_new_tokens
        new = np.arange(*np.searchsorted(self._request_A, [admitted[0], admitted[-1] + 1]))
        self._noise_AN[new] = noise_table([seed for each in requests for seed in each.seeds], limit)
        prompts, counts = [each.prompt for each in requests], [len(each.seeds) for each in requests]
        logits = self._infer(lambda: self._decoder.start(prompts, counts, limit - 1))
        self._live_B = np.concatenate([self._live_B, new])
        self._record(new, [draw(logits, to_device(self._noise_AN[new, 0], self._device), self._rules)])

    def _advance(self) -> None:
        live, lengths = self._live_B, self._lengths_A[self._live_B]
        count = min(TOKENS_PER_CHECK[self._device.type], (self._rooms_A[live] - lengths).min())
        noise_CB = to_device(self._noise_AN[live, lengths + np.arange(count)[:, None]], self._device)
        tokens_B, drawn = to_device(self._tokens_AN[live, lengths - 1], self._device), []
        for noise_B in noise_CB:
            drawn.append(draw(self._infer(partial(self._decoder.advance, tokens_B)), noise_B, self._rules))
            tokens_B = drawn[-1][0]
        self._record(live, drawn)

    def _record(self, sequences: Ids, drawn: list[tuple[Tensor, Tensor]]) -> None:
        """Keep the new tokens of these sequences, and note which of them have ended."""
        tokens_BC, log_probs_BC = (torch.stack(part, 1).cpu().numpy() for part in zip(*drawn, strict=True))
        before, count = self._lengths_A[sequences], len(drawn)
        place = sequences[:, None], before[:, None] + np.arange(count)
        self._tokens_AN[place], self._log_probs_AN[place] = tokens_BC, log_probs_BC
        self._lengths_A[sequences] = lengths = before + count
        stops_BC, is_open = np.isin(tokens_BC, self._rules.stop_ids), self._ends_A[sequences] == 0
        stopped = stops_BC.any(1)
        ends = np.where(stopped, before + stops_BC.argmax(1) + 1, lengths)
        ended = stopped | (lengths == self._rooms_A[sequences])
        if has_ended := self._rules.has_ended:
            for row in np.flatnonzero(is_open):
                ended[row] |= has_ended(self._tokens_AN[sequences[row], : lengths[row]], count)
        self._ends_A[sequences[is_open & ended]] = ends[is_open & ended]
        if self._keeps_pasts and isinstance(self._decoder, SharedPromptDecoder):
            for row in np.flatnonzero(is_open & stopped):
                self.pasts[sequences[row]] = self._decoder.past_of(int(row), ends[row] - 1)

    def _shrink(self) -> None:
        live = self._live_B
        ended, is_full = self._ends_A[live] > 0, self._lengths_A[live] == self._rooms_A[live]
        if is_full.any() or ended.sum() >= max(1, ENDED_TO_SHRINK[self._device.type] * len(live)):
            self._live_B = live[self._decoder.keep(np.flatnonzero(~ended))]

    def _completion(self, sequence: int) -> Completion:
        place = sequence, slice(self._ends_A[sequence])
        ids = self._tokens_AN[place]
        return Completion(ids, self._log_probs_AN[place], truncated=ids[-1] not in self._rules.stop_ids)
