"""Samplers that run in the training processes: on a gathered copy of the weights, or on the shards."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from megatrain.distributed.mesh import Mesh
from megatrain.engines.engine import Engine
from megatrain.inference.decoders import RescalingDecoder, SharedPromptDecoder, choose_decoder
from megatrain.inference.decoding import TOKENS_PER_CHECK, Decoding, Infer
from megatrain.inference.event_loop import in_background
from megatrain.inference.interface import Completion, Request, SamplingRules
from megatrain.inference.kv_cache import KvCache, Past
from megatrain.inference.shared_cache import SharedCache
from megatrain.inference.transcript import Transcript
from megatrain.kernels.cpu.onednn import prepacked_linears
from megatrain.kernels.packing import Image
from megatrain.models.language_model import LanguageModel
from megatrain.models.spec import set_storage


@dataclass(frozen=True)
class _InProcess:
    model: LanguageModel
    engine: Engine
    mesh: Mesh
    max_sequences: int
    cache: type[KvCache] = SharedCache


class GatheredSampler(_InProcess):
    """Gathers the weights once per call. Its model is a second one, which holds no memory between calls."""

    def sample(self, requests: Sequence[Request], rules: SamplingRules) -> list[list[Completion]]:
        weights = chain(self.engine.whole_weights(), self.engine.module.named_buffers(remove_duplicate=False))
        with _holding(self.model.model.requires_grad_(False).eval(), weights), self.mesh.world.together():
            return sample_plain(
                self.model, requests, rules, self.mesh.device, self.max_sequences, (), self.cache
            )


class LockstepSampler(_InProcess):
    """Decodes on the shards. Each token gathers every block, so all ranks go on until the last has done."""

    def sample(self, requests: Sequence[Request], rules: SamplingRules) -> list[list[Completion]]:
        pace = _Lockstep(self.model, self.engine, self.mesh)
        # The blocks were compiled for packed micro-batches, not for one token at a time.
        with torch.compiler.set_stance("force_eager"):
            return _Turns(self.model, rules, self.mesh.device, self.cache, pace).run(
                requests, self.max_sequences
            )


def sample_plain(
    model: LanguageModel,
    requests: Sequence[Request],
    rules: SamplingRules,
    device: torch.device,
    max_sequences: int,
    images: Sequence[Image] = (),
    cache: type[KvCache] = SharedCache,
) -> list[list[Completion]]:
    """Sample from a model whose weights are whole."""
    with torch.inference_mode(), prepacked_linears(model.model):
        return _Turns(model, rules, device, cache, images=images).run(requests, max_sequences)


class _Lockstep:
    """Has every rank make as many forward passes as the one that needs the most."""

    def __init__(self, model: LanguageModel, engine: Engine, mesh: Mesh) -> None:
        self._model, self._engine, self._mesh = model, engine, mesh
        self._passes, self._passes_per_check = 0, TOKENS_PER_CHECK[mesh.device.type]

    def most(self, count: int) -> int:
        return max(self._mesh.data.gather_integers([count]))[0]

    def infer(self, forward: Callable[[], Tensor]) -> Tensor:
        if self._passes % self._passes_per_check == 0:
            self.most(1)
        self._passes += 1
        return self._engine.infer(forward)

    def wait_for_others(self) -> None:
        while self._passes % self._passes_per_check or self.most(0):
            self._passes += 1
            filler = choose_decoder(self._model, self._mesh.device, is_sharded=True)
            self._engine.infer(partial(filler.start, [np.zeros(1, np.int64)], [1], 0))


@dataclass(frozen=True)
class _Turns:
    model: LanguageModel
    rules: SamplingRules
    device: torch.device
    cache: type[KvCache]
    lockstep: _Lockstep | None = None
    images: Sequence[Image] = ()

    def run(self, requests: Sequence[Request], max_sequences: int) -> list[list[Completion]]:
        if not self._most(any(request.partners for request in requests)):
            return self._decode(requests, max_sequences)[0]
        batches = _batches(requests, max_sequences)
        batches += [[]] * (self._most(len(batches)) - len(batches))
        return [group for batch in batches for group in self._converse(batch)]

    def _converse(self, batch: list[Request]) -> list[list[Completion]]:
        """Decodes the batch, waits for all its partners' answers, and decodes the sequences that go on."""
        groups = [Transcript.each_of(request, self.rules.max_new_tokens) for request in batch]
        live: list[Transcript] = list(chain.from_iterable(groups))
        kept: list[Past] = []
        while self._most(len(live)):
            turns, pasts = self._decode(batch, len(live), [each.room for each in live], kept)
            pairs = zip(live, chain.from_iterable(turns), strict=True)
            answers = [in_background(each.add(turn)) for each, turn in pairs]
            rows = [row for row, goes_on in enumerate(answers) if goes_on.result()]
            live, kept = [live[row] for row in rows], [pasts[row] for row in rows if pasts]
            pasts.clear()
            batch = [Request(each.ids, [each.seed]) for each in live]
        return [[each.completion() for each in group] for group in groups]

    def _decode(
        self,
        requests: Sequence[Request],
        places: int,
        rooms: Sequence[int] = (),
        pasts: list[Past] | None = None,
    ) -> tuple[list[list[Completion]], dict[int, Past]]:
        """Decode one turn. With `pasts`, even an empty list, each sequence that stops leaves its own."""
        make = partial(choose_decoder, self.model, self.device, self.images, bool(self.lockstep), self.cache)
        longest = max((len(each.prompt) for each in requests), default=0) + self.rules.max_new_tokens
        rescales = self.model.scaling.affects(longest)
        decoder = RescalingDecoder(make, self.model.scaling.switches) if rescales else make()
        if isinstance(decoder, SharedPromptDecoder):
            decoder.pasts = pasts or ()
        infer: Infer = self.lockstep.infer if self.lockstep else operator.call
        decoding = Decoding(decoder, requests, self.rules, self.device, infer, rooms, pasts is not None)
        completions = decoding.run(places)
        if self.lockstep:
            self.lockstep.wait_for_others()
        return completions, decoding.pasts

    def _most(self, count: int) -> int:
        return self.lockstep.most(int(count)) if self.lockstep else count


def _batches(requests: Sequence[Request], max_sequences: int) -> list[list[Request]]:
    """A request is never split, so one with more seeds than the limit runs alone."""
    batches: list[list[Request]] = []
    room = 0
    for request in requests:
        if len(request.seeds) > room:
            batches.append([])
            room = max_sequences
        batches[-1].append(request)
        room -= len(request.seeds)
    return batches


@contextmanager
def _holding(twin: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> Iterator[None]:
    parameters = dict(twin.named_parameters())
    for name, values in weights:
        if name in parameters:
            set_storage(parameters[name], values.detach())
        else:
            owner, _, attribute = name.rpartition(".")
            setattr(twin.get_submodule(owner), attribute, values)
    yield
    for parameter in parameters.values():
        set_storage(parameter, torch.empty_like(parameter, device="meta"))
