"""Sequences laid end to end as one micro-batch, with no padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]


class Documents(Protocol):
    @property
    def input_ids(self) -> Ids: ...
    @property
    def position_ids(self) -> Ids: ...
    @property
    def loss_mask(self) -> Mask: ...


class Image(Protocol):
    @property
    def inputs(self) -> Mapping[str, torch.Tensor]: ...
    @property
    def ids(self) -> Ids: ...


class Group(NamedTuple):
    """Answers to one prompt. `masks` says which of each answer's tokens are targets; all by default."""

    prompt: Ids
    answers: Sequence[Ids]
    masks: Sequence[Mask] | None = None


class Segment(NamedTuple):
    """Tokens that attend causally to each other, and to all of an earlier prefix if there is one."""

    start: int
    end: int
    prefix_start: int = 0
    prefix_end: int = 0


@dataclass(frozen=True)
class Packed:
    """T tokens and N targets. A sequence is a row of `pack_rows` or an answer of `pack_groups`."""

    input_ids_T: torch.Tensor
    position_ids_T: torch.Tensor
    segments: list[Segment]
    sources_N: torch.Tensor
    """The token whose hidden state predicts each target."""
    targets_N: torch.Tensor
    target_counts: list[int]
    """Targets in each sequence; they are in that order."""
    spans: list[tuple[int, int]]
    """Each sequence's own tokens."""
    host_sources: Ids
    """`sources_N` on the host, by which a rank finds its own targets without waiting for the device."""
    rows: Sequence[Any] = ()
    """The task's, from which it was made."""
    images: Sequence[Image] = ()
    """The images, in the order of their tokens."""

    def sum_by_sequence(self, values_N: torch.Tensor) -> torch.Tensor:
        return torch.stack([part.sum() for part in values_N.split(self.target_counts)])


def to_device(array: NDArray[np.generic] | Sequence[float], device: torch.device) -> torch.Tensor:
    """Copy from the host without waiting for the device."""
    tensor = torch.tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def varying(tensor: torch.Tensor) -> torch.Tensor:
    """Tells the compiler that its length differs from one micro-batch to the next."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def pack_rows(rows: Sequence[Documents], device: torch.device) -> Packed:
    packer = _Packer()
    for row in rows:
        start = packer.length
        cuts = np.flatnonzero(row.position_ids[1:] == 0) + 1
        for document in np.split(row.input_ids, cuts):
            packer.add_segment(document)
        targets = np.flatnonzero(row.loss_mask)
        packer.end_sequence(start, start + targets - 1, row.input_ids[targets])
    return packer.finish(device)


def pack_groups(groups: Sequence[Group], device: torch.device, share_prompts: bool) -> Packed:
    packer = _Packer()
    for prompt, answers, masks in groups:
        shared = packer.add_segment(prompt) if share_prompts else None
        for index, answer in enumerate(answers):
            own = packer.add_segment(answer, shared) if shared else packer.add_segment(np.r_[prompt, answer])
            first = own.end - len(answer)
            sources = np.r_[(shared.end if shared else first) - 1, np.arange(first, own.end)][: len(answer)]
            mask = slice(None) if masks is None else masks[index]
            packer.end_sequence(own.start, sources[mask], answer[mask])
    return packer.finish(device)


def pack_for_scoring(groups: Sequence[Group], device: torch.device, share_prompts: bool) -> Packed:
    """Leaves out each answer's last token, which predicts nothing, so one-token answers cost no more."""
    packer = _Packer()
    for prompt, answers, _ in groups:
        beginnings = {answer[:-1].tobytes(): answer[:-1] for answer in answers}
        shared = packer.add_segment(prompt) if share_prompts and len(beginnings) > 1 else None
        sources = {}
        for key, ids in beginnings.items():
            if shared is None:
                own = packer.add_segment(np.r_[prompt, ids])
                sources[key] = np.arange(own.start + len(prompt) - 1, own.end)
            else:
                own = packer.add_segment(ids, shared) if len(ids) else Segment(0, 0)
                sources[key] = np.r_[shared.end - 1, np.arange(own.start, own.end)]
        for answer in answers:
            packer.end_sequence(packer.length, sources[answer[:-1].tobytes()], answer)
    return packer.finish(device)


class _Packer:
    def __init__(self) -> None:
        self.length = 0
        self._segments: list[Segment] = []
        self._spans: list[tuple[int, int]] = []
        self._ids: list[Ids] = []
        self._positions: list[Ids] = []
        self._sources: list[Ids] = []
        self._targets: list[Ids] = []

    def add_segment(self, ids: Ids, prefix: Segment | None = None) -> Segment:
        segment = Segment(self.length, self.length + len(ids), *(prefix[:2] if prefix else ()))
        self._segments.append(segment)
        self._ids.append(ids)
        self._positions.append(np.arange(len(ids)) + segment.prefix_end - segment.prefix_start)
        self.length = segment.end
        return segment

    def end_sequence(self, start: int, sources: Ids, targets: Ids) -> None:
        self._spans.append((start, self.length))
        self._sources.append(sources)
        self._targets.append(targets)

    def finish(self, device: torch.device) -> Packed:
        ids, positions, sources, targets = (
            to_device(np.concatenate(parts).astype(np.int64), device)
            for parts in (self._ids, self._positions, self._sources, self._targets)
        )
        counts = [len(part) for part in self._targets]
        host_sources = np.concatenate(self._sources).astype(np.int64)
        return Packed(ids, positions, self._segments, sources, targets, counts, self._spans, host_sources)
