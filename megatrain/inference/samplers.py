"""Samplers that run in the training processes: on a gathered copy of the weights, or on the shards."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from megatrain.distributed.mesh import Mesh
from megatrain.engines.engine import Engine
from megatrain.inference.decoders import SharedPromptDecoder, choose_decoder
from megatrain.inference.decoding import Decoding
from megatrain.inference.event_loop import in_background
from megatrain.inference.interface import Completion, Request, SamplingRules
from megatrain.inference.shared_cache import Past
from megatrain.inference.transcript import Transcript
from megatrain.kernels.cpu.onednn import prepacked_linears
from megatrain.kernels.packing import Image
from megatrain.models.language_model import LanguageModel
from megatrain.models.spec import set_storage

_FILLER = Request(np.zeros(1, dtype=np.int64), seeds=[0])


class GatheredSampler:
    """Gathers the weights once per call, into a twin of the model that holds no memory between calls."""

    def __init__(self, twin: LanguageModel, engine: Engine, mesh: Mesh, max_sequences: int) -> None:
        self._twin, self._engine, self._device = twin, engine, mesh.device
        self._ranks, self._max_sequences = mesh.world, max_sequences
        twin.model.requires_grad_(False).eval()

    def sample(self, requests: Sequence[Request], rules: SamplingRules) -> list[list[Completion]]:
        weights = chain(
            self._engine.whole_weights(), self._engine.module.named_buffers(remove_duplicate=False)
        )
        with _holding(self._twin.model, weights), self._ranks.together():
            return sample_plain(self._twin, requests, rules, self._device, self._max_sequences)


class LockstepSampler:
    """Decodes on the shards. Each token gathers every block, so all ranks go on until the last has done."""

    def __init__(self, model: LanguageModel, engine: Engine, mesh: Mesh, max_sequences: int) -> None:
        self._model, self._engine, self._mesh, self._max_sequences = model, engine, mesh, max_sequences

    def sample(self, requests: Sequence[Request], rules: SamplingRules) -> list[list[Completion]]:
        batches = _batches(requests, self._max_sequences)
        fillers = self._most(len(batches)) - len(batches)
        turns = _Turns(self._model, rules, self._mesh.device, self._engine.infer, self._most)
        # The blocks were compiled for packed micro-batches, not for one token at a time.
        with torch.compiler.set_stance("force_eager"):
            results = [turns.run(batch) for batch in batches + [[_FILLER]] * fillers]
        return list(chain.from_iterable(results[: len(batches)]))

    def _most(self, count: int) -> int:
        return max(self._mesh.data.gather_integers([int(count)]))[0]


def sample_plain(
    model: LanguageModel,
    requests: Sequence[Request],
    rules: SamplingRules,
    device: torch.device,
    max_sequences: int,
    on_tokens: Callable[[Tensor], None] | None = None,
    images: Sequence[Image] = (),
) -> list[list[Completion]]:
    """From a model whose weights are whole. `on_tokens` sees the live sequences' tokens as they come."""
    turns = _Turns(model, rules, device, on_tokens=on_tokens, images=images)
    with torch.inference_mode(), prepacked_linears(model.model):
        return [group for batch in _batches(requests, max_sequences) for group in turns.run(batch)]


@dataclass(frozen=True)
class _Turns:
    """Decodes a batch, waits for all its partners' answers, and decodes the sequences that go on."""

    model: LanguageModel
    rules: SamplingRules
    device: torch.device
    infer: Callable[[Callable[[], Tensor]], Tensor] = operator.call
    anyone: Callable[[bool], int] = int
    """Whether that holds on any of the ranks that decode in step."""
    on_tokens: Callable[[Tensor], None] | None = None
    images: Sequence[Image] = ()

    def run(self, batch: list[Request]) -> list[list[Completion]]:
        has_partners = any(request.partners for request in batch)
        decoding = self._decode(batch, (), [], has_partners)
        if not self.anyone(has_partners):
            return decoding.completions()
        groups = [Transcript.each_of(request, self.rules.max_new_tokens) for request in batch]
        live = list(chain.from_iterable(groups))
        while True:
            turns = zip(live, chain.from_iterable(decoding.completions()), strict=False)
            answers, pasts = [in_background(each.add(turn)) for each, turn in turns], decoding.pasts
            del decoding  # With its cache.
            rows = [row for row, goes_on in enumerate(answers) if goes_on.result()]
            live, kept = [live[row] for row in rows], [pasts[row] for row in rows if pasts]
            pasts.clear()
            if not self.anyone(bool(live)):
                return [[each.completion() for each in group] for group in groups]
            requests = [Request(each.ids, [each.seed]) for each in live] or [_FILLER]
            decoding = self._decode(requests, [each.room for each in live], kept, keeps_pasts=True)

    def _decode(
        self, batch: list[Request], rooms: Sequence[int], pasts: list[Past], keeps_pasts: bool
    ) -> Decoding:
        decoder = choose_decoder(self.model, self.device, self.images)
        if isinstance(decoder, SharedPromptDecoder):
            decoder.pasts = pasts
        decoding = Decoding(decoder, batch, self.rules, self.device, self.infer, rooms, keeps_pasts)
        while self.anyone(decoding.is_running):
            tokens = decoding.step()
            if self.on_tokens:
                self.on_tokens(tokens)
        return decoding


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
