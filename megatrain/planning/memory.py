"""A rank's memory through a step: what stays, and what each moment adds to it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatrain.planning.footprint import Footprint, Held
from megatrain.planning.models import PlannedModel
from megatrain.planning.trace import EMBEDDING, Phase

KINDS = ("weights", "gradients", "optimizer", "activations", "buffers", "frozen", "value", "sampler")

Moment = dict[str, float]
"""Bytes by kind."""

_BF16 = 2
# Newton-Schulz holds the matrix, its successor, and two Gram matrices.
_MUON_COPIES = 4


@dataclass(frozen=True)
class Memory:
    most: Mapping[str, float]
    """The most bytes of each kind. They don't all peak at once, so they add up to more than `peak`."""
    peak: float
    peak_during: str
    host: float
    saved: float
    """What a background save copies to host memory."""


class Holding(NamedTuple):
    """A rank's part of a model, what an engine holds for it, and the phases of its passes if it trains."""

    model: PlannedModel
    footprint: Footprint
    phases: Sequence[Phase] = ()


def step_memory(
    learners: Sequence[Holding],
    frozen: Sequence[Holding],
    micro_batches: int,
    inference: float | None,
    sampling: Moment | None,
    infers_between_micro_batches: bool,
) -> Memory:
    """The policy is the first learner. `inference` is the activations of a pass without gradients."""
    accumulates = micro_batches > 1
    resting = [_resting(each, False) for each in learners]
    fixed = {"frozen": sum(each.footprint.weights for each in frozen)}

    def whole(moment: Moment, learner: int = 0) -> Moment:
        held = [*resting[:learner], moment, *resting[learner + 1 :]]
        own, *others = held
        return _sum(own, fixed, {"value": sum(sum(other.values()) for other in others)})

    moments = [
        (during, whole(moment, index))
        for index, learner in enumerate(learners)
        for during, moment in _training(learner, accumulates)
    ]
    if inference is not None:
        resting[0] = _resting(learners[0], accumulates and infers_between_micro_batches)
        gathered = max(each.footprint.in_inference() for each in frozen or learners[:1])
        moments.append(("scoring", _sum(whole(resting[0]), {"activations": inference, "buffers": gathered})))
    if sampling is not None:
        moments.append(("sampling", _sum(whole(resting[0]), sampling)))
    peak, during = max((sum(moment.values()), during) for during, moment in moments)
    most = {kind: max(moment.get(kind, 0) for _, moment in moments) for kind in KINDS}
    host = sum(each.footprint.host for each in (*learners, *frozen))
    return Memory(most, peak, during, host, sum(each.footprint.saved for each in learners))


def _training(learner: Holding, accumulates: bool) -> Iterator[tuple[str, Moment]]:
    model, footprint, reduced = learner.model, learner.footprint, 0
    for phase in learner.phases:
        held = footprint.in_pass(phase, reduced / max(1, model.trained), accumulates)
        during = "the forward pass" if phase.work == "forward" else "the backward pass"
        yield during, _moment(footprint, held) | {"activations": phase.activations}
        if phase.work == "reduce" and phase.place != EMBEDDING:
            reduced += model.blocks[phase.place].trained
    yield "the update", _sum(_moment(footprint, footprint.in_update(accumulates)), _muon_scratch(learner))


def _muon_scratch(learner: Holding) -> Moment:
    """The rank's directions in bf16, and the whole matrix that it is working on."""
    cost = learner.model.optimizer
    if not cost.muon_share:
        return {}
    elements = learner.footprint.optimizer / cost.states / 4 * cost.muon_share
    return {"buffers": _BF16 * (elements + _MUON_COPIES * cost.largest_matrix)}


def _resting(learner: Holding, accumulating: bool) -> Moment:
    return _moment(learner.footprint, learner.footprint.at_rest(accumulating))


def _moment(footprint: Footprint, held: Held) -> Moment:
    return {"weights": footprint.weights, "optimizer": footprint.optimizer, **held._asdict()}


def _sum(*moments: Moment) -> Moment:
    return {kind: sum(moment.get(kind, 0) for moment in moments) for kind in KINDS}
