"""What benchmarks ask of a model, and how the ranks share out the answering."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from megatrain.distributed.agreement import Ranks
from megatrain.distributed.mesh import Mesh
from megatrain.distributed.seeds import derive_seed
from megatrain.engines.engine import Engine
from megatrain.inference.interface import Request, Sampler, SamplingRules
from megatrain.kernels.packing import Group, Ids, pack_for_scoring
from megatrain.models.language_model import LanguageModel
from megatrain.models.spec import evaluating

T = TypeVar("T")

_FILLER = Group(np.zeros(2, np.int64), [np.zeros(1, np.int64)])
# Decoding keeps only keys and values, which take far less than a training step's activations.
_DECODED_PER_TRAINED = 4


class Generation(NamedTuple):
    prompt: list[int]
    until: list[str]
    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float


class Requests(NamedTuple):
    likelihoods: list[tuple[list[int], list[int]]]
    """A context, and the tokens to score after it."""
    generations: list[Generation]


class Answers(NamedTuple):
    likelihoods: list[tuple[float, bool]]
    """The summed log-probability, and whether each token was the likeliest."""
    texts: list[str]


@dataclass(frozen=True)
class Answerer:
    model: LanguageModel
    engine: Engine
    mesh: Mesh
    sampler: Sampler | None
    tokenizer: Any
    stop_ids: Sequence[int]
    micro_batch_tokens: float
    check_stop: Callable[[], None] = lambda: None
    """Collective, between batches. It raises to end the evaluation."""

    def answer(self, requests: Requests) -> Answers:
        """Collective. Every rank has all the requests, and gets all the answers."""
        # Compiling for these shapes could change training's kernels. But a GPU's attention must be compiled.
        eagerly = (
            torch.compiler.set_stance("force_eager") if self.mesh.device.type == "cpu" else nullcontext()
        )
        with evaluating(self.engine.module), eagerly:
            likelihoods = _gathered(self._likelihoods(requests.likelihoods), self.mesh.data)
            texts = _gathered(self._texts(requests.generations), self.mesh.world)
        return Answers(
            [likelihoods.get(at, (0.0, True)) for at in range(len(requests.likelihoods))],
            [texts[at] for at in range(len(requests.generations))],
        )

    def _likelihoods(self, pairs: list[tuple[list[int], list[int]]]) -> Iterator[tuple[int, Any]]:
        by_context: dict[tuple[int, ...], list[int]] = {}
        for place, (context, continuation) in enumerate(pairs):
            if continuation:
                by_context.setdefault(tuple(context), []).append(place)
        shares_context = self.model.path.isolation == "packed"

        def tokens(places: list[int]) -> int:
            contexts = len(pairs[places[0]][0]) * (1 if shares_context else len(places))
            return contexts + sum(len(pairs[place][1]) for place in places)

        # Contexts such as "" or "Answer:" can have more continuations than fit at once.
        items = [
            part
            for places in by_context.values()
            for part in _filled(places, lambda at: len(pairs[at][1]), self.micro_batch_tokens)
        ]
        for batch in self._batches(items, tokens, self.micro_batch_tokens, self.mesh.data):
            groups = [
                Group(_ids(pairs[places[0]][0]), [_ids(pairs[at][1]) for at in places]) for places in batch
            ]
            groups = [part for group in groups for part in self.model.sharing_a_prompt(group)]
            packed = pack_for_scoring(groups or [_FILLER], self.mesh.device, shares_context)
            log_probs_N, is_likeliest_N = (
                each.cpu().numpy() for each in self.engine.infer(partial(self.model.grade, packed))
            )
            bounds = pairwise(np.cumsum([0, *packed.target_counts]))
            for place, (start, end) in zip((at for places in batch for at in places), bounds, strict=False):
                total = float(log_probs_N[start:end].sum(dtype=np.float64))
                yield place, (total, bool(is_likeliest_N[start:end].all()))

    def _texts(self, generations: list[Generation]) -> Iterator[tuple[int, str]]:
        """A sampler needs no other rank's help, so the ranks that split a model share these out too."""
        by_rules: dict[tuple[Any, ...], list[int]] = {}
        for place, each in enumerate(generations):
            by_rules.setdefault((tuple(each.until), *each[2:]), []).append(place)
        added = self.tokenizer.get_added_vocab()
        for (until, length, temperature, top_k, top_p), places in by_rules.items():
            assert self.sampler is not None
            stop_ids = (*self.stop_ids, *(added[text] for text in until if text in added))
            rules = SamplingRules(
                length, stop_ids, temperature, top_k, top_p, has_ended=partial(self._has_ended, until)
            )
            limit = _DECODED_PER_TRAINED * self.micro_batch_tokens
            for batch in self._batches(
                places,
                lambda at: len(generations[at].prompt) + generations[at].max_new_tokens,
                limit,
                self.mesh.world,
            ):
                requests = [
                    Request(_ids(generations[at].prompt), [derive_seed("benchmark", at)]) for at in batch
                ]
                for place, (written,) in zip(batch, self.sampler.sample(requests, rules), strict=True):
                    yield place, self.tokenizer.decode(written.ids.tolist(), skip_special_tokens=True)

    def _has_ended(self, until: Sequence[str], ids: Ids, new: int) -> bool:
        def has_end(tokens: Ids) -> bool:
            text = self.tokenizer.decode(tokens.tolist(), skip_special_tokens=True)
            return any(end in text for end in until)

        # A token has at least a byte, so only the last ones need decoding until an end seems to have come.
        return bool(until) and has_end(ids[-new - max(len(end.encode()) for end in until) :]) and has_end(ids)

    def _batches(
        self, items: list[T], tokens: Callable[[T], int], limit: float, ranks: Ranks
    ) -> Iterator[list[T]]:
        """This rank's share. Every rank gets the same number of batches, so the last may be empty."""
        own = _filled(sorted(items, key=tokens, reverse=True)[ranks.rank :: ranks.size], tokens, limit)
        for index in range(ranks.reduce_integers([len(own)], "max")[0]):
            self.check_stop()
            yield own[index] if index < len(own) else []


def _gathered(own: Iterator[tuple[int, Any]], ranks: Ranks) -> dict[int, Any]:
    return {place: answer for part in ranks.gather(list(own)) for place, answer in part}


def _filled(items: list[T], size: Callable[[T], int], limit: float) -> list[list[T]]:
    """Consecutive items, as many at a time as fit. One that is over the limit is alone."""
    parts: list[list[T]] = []
    room = 0.0
    for item in items:
        if size(item) > room:
            parts.append([])
            room = limit
        parts[-1].append(item)
        room -= size(item)
    return parts


def _ids(tokens: list[int]) -> Ids:
    return np.array(tokens, np.int64)
