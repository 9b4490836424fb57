"""Three ways to run a model one token at a time, from the fastest to the one that any model can take.

Shapes: P prompts, B live sequences, L tokens so far, V vocabulary.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from megatrain.inference.graphs import Forward, can_capture, captured
from megatrain.inference.kv_cache import CACHED_ATTENTION, KvCache, Past, Prefill
from megatrain.inference.shared_cache import SharedCache
from megatrain.kernels.attention import layout_for_model
from megatrain.kernels.packing import Group, Ids, Image, pack_groups, to_device
from megatrain.models.extending import replacing
from megatrain.models.hf.images import image_inputs
from megatrain.models.hf.rotary_scaling import positions_before_padding
from megatrain.models.language_model import LanguageModel, own_attention

# A graph has fixed shapes, so batched products attend over this many places more than are filled at capture.
TOKENS_PER_GRAPH = 256
# Each cache adds its own attention kernels to every layer.
_MOST_CACHES = 4


class Decoder(Protocol):
    """`start` and `advance` each make one forward pass, and give each sequence's next logits."""

    @property
    def can_add(self) -> bool:
        """Whether sequences may start while others go on. They come after those."""

    def start(self, prompts: Sequence[Ids], counts: Sequence[int], room: int) -> Tensor:
        """Begin `counts[p]` sequences with each prompt, to be advanced up to `room` times."""

    def advance(self, tokens_B: Tensor) -> Tensor: ...

    def keep(self, rows: Ids) -> Ids:
        """Go on with these rising rows only, and return them in their new order."""


def choose_decoder(
    language_model: LanguageModel,
    device: torch.device,
    images: Sequence[Image] = (),
    is_sharded: bool = False,
    cache: type[KvCache] = SharedCache,
) -> Decoder:
    """`images` are those of a single prompt."""
    model = language_model.model
    if images:
        return OwnCacheDecoder(model, device, images)
    # The start-up check has shown that such a model's tokens meet only in the attention function.
    has_chunks = getattr(model.config.get_text_config(), "attention_chunk_size", None)
    if language_model.path.isolation == "packed" and not has_chunks:
        return SharedPromptDecoder(language_model, device, is_sharded, cache)
    if _takes(model, "cache") and _takes(model, "attention_mask"):
        return OwnCacheDecoder(model, device)
    return RecomputingDecoder(model, device, takes_positions=language_model.scaling.limit is not None)


class SharedPromptDecoder:
    """Sequences that start together share a KV cache. One forward pass serves all the caches."""

    def __init__(
        self, model: LanguageModel, device: torch.device, is_sharded: bool, cache: type[KvCache]
    ) -> None:
        self._model, self._attention = model.model, model.path.attention
        self._device, self._is_sharded, self._new_cache = device, is_sharded, cache
        self._caches: list[KvCache] = []
        self._positions_B = torch.zeros(0, dtype=torch.int64, device=device)
        self._replay: Forward | None = None
        self._replays_left = 0
        self.pasts: Sequence[Past] = ()
        """Set before `start`, where each prompt goes on from an earlier turn."""

    @property
    def can_add(self) -> bool:
        return len(self._caches) < _MOST_CACHES

    def past_of(self, row: int, own_tokens: int) -> Past:
        (cache,) = self._caches
        return cache.past_of(row, own_tokens)

    def start(self, prompts: Sequence[Ids], counts: Sequence[int], room: int) -> Tensor:
        self._replay = None
        for earlier in self._caches:
            earlier.compact()
        lengths = [len(prompt) for prompt in prompts]
        cache = self._new_cache(lengths, counts, room, self._device)
        self._caches.append(cache)
        self._positions_B = torch.cat(
            [self._positions_B, to_device(np.repeat(lengths, counts), self._device)]
        )
        packed = pack_groups([Group(prompt, [prompt[:0]]) for prompt in prompts], self._device, False)
        known = [past[0].shape[1] for past in self.pasts] or [0] * len(prompts)
        is_fresh = np.concatenate(list(map(np.arange, lengths))) >= np.repeat(known, lengths)
        fresh = to_device(np.flatnonzero(is_fresh), self._device)
        prefill = Prefill(cache, self.pasts, fresh, np.subtract(lengths, known).tolist())
        ends = to_device(np.cumsum(prefill.fresh_counts) - 1, self._device)
        inputs = packed.input_ids_T[None, fresh], packed.position_ids_T[None, fresh]
        options: dict[str, Any] = {
            "attention_layout": layout_for_model(self._model, packed, self._attention),
            "prefill": prefill,
        }
        if _takes(self._model, "logits_to_keep"):
            logits_PV = self._forward(*inputs, **options, logits_to_keep=ends)[0]
        else:
            logits_PV = self._forward(*inputs, **options)[0, ends]
        return logits_PV[_prompt_of_each(counts, self._device)]

    def advance(self, tokens_B: Tensor) -> Tensor:
        for cache in self._caches:
            cache.begin_token()
        if self._replay and self._replays_left:
            self._replays_left -= 1
            self._tokens_B.copy_(tokens_B)
            logits_BV = self._replay()
        else:
            logits_BV = self._run_or_capture(tokens_B)
        self._positions_B += 1
        return logits_BV

    def keep(self, rows: Ids) -> Ids:
        self._replay = None
        starts = np.cumsum([0, *(cache.rows for cache in self._caches)])
        parts = np.split(rows, np.searchsorted(rows, starts[1:-1]))
        kept = [each for each in zip(self._caches, parts, starts, strict=False) if len(each[1])]
        order = np.concatenate([rows[:0], *(cache.keep(part - start) + start for cache, part, start in kept)])
        self._caches = [cache for cache, _, _ in kept]
        self._positions_B = self._positions_B[to_device(order, self._device)]
        return order

    def _run_or_capture(self, tokens_B: Tensor) -> Tensor:
        is_captured = not self._is_sharded and can_capture(self._model, self._device)
        wanted = TOKENS_PER_GRAPH - 1 if is_captured else 0
        self._replay, self._replays_left = None, min(cache.fix_shapes(wanted) for cache in self._caches)
        self._tokens_B = tokens_B.clone()

        def forward() -> Tensor:
            return self._forward(self._tokens_B[:, None], self._positions_B[:, None])[:, 0]

        if not is_captured:
            return forward()
        logits_BV, self._replay = captured(forward, self._model, self._device)
        return logits_BV

    def _forward(self, ids: Tensor, positions: Tensor, **options: Any) -> Tensor:
        for cache in self._caches:
            cache.next_layer = 0
        with _attending_by(self._model, CACHED_ATTENTION):
            options |= {"use_cache": False, "kv_caches": self._caches}
            return self._model(input_ids=ids, position_ids=positions, **options).logits


class OwnCacheDecoder:
    """The model's own cache on a batch padded on the left. A prompt is computed once and then copied."""

    can_add = False

    def __init__(self, model: PreTrainedModel, device: torch.device, images: Sequence[Image] = ()) -> None:
        self._model, self._device, self._images = model, device, images
        # After an image, the model knows its own positions.
        self._takes_positions = _takes(model, "position_ids") and not images
        self._options = {"logits_to_keep": 1} if _takes(model, "logits_to_keep") else {}

    def start(self, prompts: Sequence[Ids], counts: Sequence[int], room: int) -> Tensor:
        longest = max(len(prompt) for prompt in prompts)
        ids = np.stack([np.pad(prompt, (longest - len(prompt), 0), constant_values=-1) for prompt in prompts])
        self._mask_BL = to_device((ids >= 0).astype(np.int64), self._device)
        self._cache: Any = None
        logits_PV = self._forward(to_device(ids.clip(0), self._device))
        self.keep(np.repeat(np.arange(len(counts)), counts))
        return logits_PV[_prompt_of_each(counts, self._device)]

    def advance(self, tokens_B: Tensor) -> Tensor:
        self._mask_BL = torch.nn.functional.pad(self._mask_BL, (0, 1), value=1)
        return self._forward(tokens_B[:, None])

    def keep(self, rows: Ids) -> Ids:
        index = to_device(rows, self._device)
        self._cache.reorder_cache(index)
        self._mask_BL = self._mask_BL[index]
        return rows

    def _forward(self, ids: Tensor) -> Tensor:
        options: dict[str, Any] = {"attention_mask": self._mask_BL, "use_cache": True, **self._options}
        if self._takes_positions:
            options["position_ids"] = (self._mask_BL.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        if self._images and self._cache is None:
            options |= image_inputs(self._model, self._images, ids)
        elif self._images:
            del options["attention_mask"]  # From that, Qwen would give positions for all the tokens so far.
        inputs = self._model.prepare_inputs_for_generation(
            ids, cache=self._cache, is_first_iteration=self._cache is None, **options
        )
        with _attending_by(self._model, own_attention(self._model)):
            outputs = self._model(**inputs)
        self._cache = outputs.cache
        return outputs.logits[:, -1]


class RecomputingDecoder:
    """No cache: every token runs the whole sequences again, padded on the right."""

    can_add = False

    def __init__(self, model: PreTrainedModel, device: torch.device, takes_positions: bool = False) -> None:
        self._model, self._device, self._takes_positions = model, device, takes_positions

    def start(self, prompts: Sequence[Ids], counts: Sequence[int], room: int) -> Tensor:
        self._width = max(len(prompt) for prompt in prompts)
        ids = np.stack([np.pad(prompt, (0, self._width + room - len(prompt))) for prompt in prompts])
        self._ids_BL = to_device(ids.repeat(counts, 0), self._device)
        self._last_B = to_device(np.repeat([len(prompt) - 1 for prompt in prompts], counts), self._device)
        return self._forward()

    def advance(self, tokens_B: Tensor) -> Tensor:
        self._width, self._last_B = self._width + 1, self._last_B + 1
        self._ids_BL.scatter_(1, self._last_B[:, None], tokens_B[:, None])
        return self._forward()

    def keep(self, rows: Ids) -> Ids:
        index = to_device(rows, self._device)
        self._ids_BL, self._last_B = self._ids_BL[index], self._last_B[index]
        return rows

    def _forward(self) -> Tensor:
        inputs = {"input_ids": self._ids_BL[:, : self._width]}
        if self._takes_positions:
            inputs["position_ids"] = positions_before_padding(self._last_B + 1, self._width)
        with _attending_by(self._model, own_attention(self._model)):
            logits = self._model(**inputs, use_cache=False).logits
        return logits.take_along_dim(self._last_B[:, None, None], dim=1)[:, 0]


class RescalingDecoder:
    """Wraps a decoder for `longrope`, where a sequence that outgrows the original length needs a new cache.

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


def _attending_by(model: PreTrainedModel, name: str) -> AbstractContextManager[None]:
    return replacing(model.config.get_text_config(), "_attn_implementation", name)


def _takes(model: PreTrainedModel, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def _prompt_of_each(counts: Sequence[int], device: torch.device) -> Tensor:
    return to_device(np.repeat(np.arange(len(counts)), counts), device)
