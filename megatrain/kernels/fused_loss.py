"""The output layer and its softmax in chunks of tokens, so that the full logits never exist.

Shapes: N targets, C of them in a chunk, E hidden size, V vocabulary.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from megatrain.kernels.linear import MATMULS

_CHUNK_LOGITS = {"cpu": 3 * 2**23, "cuda": 2**28}
# Each addition rounds once, so a few cost no more precision than any other layer's gradient loses.
_CHUNKS_SUMMED_IN_16_BITS = 8
_planned_device = ContextVar[str | None]("planned_device", default=None)


@contextmanager
def planning_for(device: str) -> Iterator[None]:
    """Fake tensors are cut into that device's chunks, and the chunks that add no memory are left out."""
    token = _planned_device.set(device)
    try:
        yield
    finally:
        _planned_device.reset(token)


class Vocabulary(NamedTuple):
    """This rank's part of an output layer whose rows are split among ranks."""

    first_id: int
    most_rows: int
    """The most that any rank has, so that all make the same chunks."""
    gather: Callable[[Tensor], Tensor]
    """Every rank's tensor, stacked."""


@dataclass(frozen=True)
class Head:
    """logits = softcap * tanh(scale * (hidden @ weight.T + bias) / softcap) / temperature"""

    weight_VE: Tensor
    bias_V: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    compiled: bool = False
    vocabulary: Vocabulary | None = None
    matmul: str = "plain"

    def logits(self, matmul_CV: Tensor) -> tuple[Tensor, Tensor | float]:
        """The logits in fp32, and their derivative by the matrix product."""
        logits, slope = matmul_CV.float(), self.scale / self.temperature
        if not self.softcap:
            return (logits if slope == 1 else logits * slope), slope
        capped = torch.tanh(logits * (self.scale / self.softcap))
        return capped * (self.softcap / self.temperature), (1 - capped.square()) * slope


class Scores(NamedTuple):
    log_probs_N: Tensor
    log_partitions_N: Tensor
    entropies_N: Tensor | None
    """It is computed only where asked for, and carries no gradient."""


def score_targets(hidden_NE: Tensor, targets_N: Tensor, head: Head, entropy: bool = False) -> Scores:
    """Each target's log-probability, for any loss built on them. Backward computes the logits again."""
    return Scores(*_ScoreTargets.apply(hidden_NE, head.weight_VE, head.bias_V, targets_N, head, entropy))


def summed_cross_entropy(
    hidden_NE: Tensor, targets_N: Tensor, head: Head, z_weight: float
) -> tuple[Tensor, Scores]:
    """Cross-entropy plus weighted z-loss. Its gradient is known at once, so logits are computed once."""
    # Under fp16 the gradient must wait for the loss scale, or its small entries would flush to zero.
    if not torch.is_grad_enabled() or hidden_NE.dtype == torch.float16:
        scores = score_targets(hidden_NE, targets_N, head)
        return summed_loss(scores, z_weight), scores
    total, *scores = _SummedCrossEntropy.apply(
        hidden_NE, head.weight_VE, head.bias_V, targets_N, head, z_weight
    )
    return total, Scores(scores[0], scores[1], None)


def summed_loss(scores: Scores, z_weight: float) -> Tensor:
    total = -scores.log_probs_N.sum()
    return total + z_weight * scores.log_partitions_N.square().sum() if z_weight else total


def score_logits(logits_NV: Tensor, targets_N: Tensor, entropy: bool) -> Scores:
    partitions = logits_NV.logsumexp(-1)
    log_probs = logits_NV.gather(1, targets_N[:, None])[:, 0] - partitions
    if not entropy:
        return Scores(log_probs, partitions, None)
    expected_logit = ((logits_NV - partitions[:, None]).exp() * logits_NV).sum(-1)
    return Scores(log_probs, partitions, (partitions - expected_logit).detach())


def _product(hidden_CE: Tensor, weight_VE: Tensor, bias_V: Tensor | None, head: Head) -> Tensor:
    if bias_V is None:
        return MATMULS[head.matmul](hidden_CE, weight_VE.T)
    return F.linear(hidden_CE, weight_VE, bias_V)


def _score_chunk(matmul_CV: Tensor, targets_C: Tensor, head: Head, entropy: bool) -> Scores:
    return score_logits(head.logits(matmul_CV)[0], targets_C, entropy)


def _differentiate_chunk(
    matmul_CV: Tensor,
    targets_C: Tensor,
    head: Head,
    partitions_C: Tensor,
    by_log_prob: Tensor,
    by_partition: Tensor,
) -> Tensor:
    """The gradient of the matrix product, written over it."""
    logits, slope = head.logits(matmul_CV)
    grad = (logits - partitions_C[:, None]).exp_().mul_((by_partition - by_log_prob)[:, None])
    if torch.compiler.is_compiling():
        # A comparison fuses into the same pass; a scatter would need the fp32 gradient in memory.
        is_target = torch.arange(grad.shape[1], device=grad.device) == targets_C[:, None]
        grad = grad + torch.where(is_target, by_log_prob[:, None], 0)
    else:
        grad.scatter_add_(1, targets_C[:, None], by_log_prob[:, None])
    return matmul_CV.copy_(grad if isinstance(slope, float) and slope == 1 else grad.mul_(slope))


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


def _per_chunk(
    function: Callable[..., Any], matmul_CV: Tensor, targets_C: Tensor, head: Head, *rest: Any
) -> Any:
    if not head.compiled or len(targets_C) < 2:
        return function(matmul_CV, targets_C, head, *rest)
    for tensor in (matmul_CV, targets_C, *rest):
        if isinstance(tensor, Tensor):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return _compiled(function)(matmul_CV, targets_C, head, *rest)


def _own_targets(targets_N: Tensor, head: Head) -> tuple[Tensor, Tensor | None]:
    """Each target's row in this rank's weight, and whether it is there at all."""
    if head.vocabulary is None:
        return targets_N, None
    rows_N = targets_N - head.vocabulary.first_id
    is_own_N = (rows_N >= 0) & (rows_N < len(head.weight_VE))
    return rows_N * is_own_N, is_own_N


def _over_all_ids(own: Scores, is_own_N: Tensor | None, head: Head) -> Scores:
    """Combines the scores within each rank's ids. Only these few numbers for each target cross ranks."""
    if head.vocabulary is None or is_own_N is None:
        return own
    parts = [torch.where(is_own_N, own.log_probs_N + own.log_partitions_N, 0), own.log_partitions_N]
    parts += [] if own.entropies_N is None else [own.log_partitions_N - own.entropies_N]
    logits_RN, partitions_RN, *expected = head.vocabulary.gather(torch.stack(parts)).unbind(1)
    partitions_N = partitions_RN.logsumexp(0)
    entropies_N = partitions_N - (partitions_RN.softmax(0) * expected[0]).sum(0) if expected else None
    return Scores(logits_RN.sum(0) - partitions_N, partitions_N, entropies_N)


def _within_own_ids(
    by_log_prob: Tensor, by_partition: Tensor, is_own_N: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Another rank's target moves this rank's logits through the partition alone."""
    if is_own_N is None:
        return by_log_prob, by_partition
    return torch.where(is_own_N, by_log_prob, 0), by_partition - torch.where(is_own_N, 0, by_log_prob)


def _chunks(hidden_NE: Tensor, head: Head) -> list[slice]:
    return chunks_of(hidden_NE, head.vocabulary.most_rows if head.vocabulary else len(head.weight_VE))


def chunks_of(hidden_NE: Tensor, vocabulary: int) -> list[slice]:
    planned = _planned_device.get()
    count = max(1, -(-len(hidden_NE) * vocabulary // _CHUNK_LOGITS[planned or hidden_NE.device.type]))
    size = max(1, -(-len(hidden_NE) // count))
    starts = list(range(0, max(1, len(hidden_NE)), size))
    if planned:  # A second chunk meets what the first left, and one more than the limit starts the fp32 sum.
        del starts[_CHUNKS_SUMMED_IN_16_BITS + 1 if count > _CHUNKS_SUMMED_IN_16_BITS else 2 :]
    return [slice(start, start + size) for start in starts]


class Gradients:
    """The gradients of the hidden states, weight and bias, gathered chunk by chunk."""

    def __init__(
        self, hidden_NE: Tensor, weight_VE: Tensor, needed: tuple[bool, ...], matmul: str = "plain"
    ) -> None:
        self._matmul = MATMULS[matmul]
        self._hidden, self._weight = hidden_NE, weight_VE
        self._by_hidden = torch.empty_like(hidden_NE)
        self._by_weight = torch.empty_like(weight_VE) if needed[1] else None
        self._by_bias = weight_VE.new_zeros(len(weight_VE), dtype=torch.float32) if needed[2] else None
        self._chunks_in_sum = 0
        self._earlier_sums: Tensor | None = None

    def add(self, chunk: slice, grad_CV: Tensor) -> None:
        self._matmul(grad_CV, self._weight, out=self._by_hidden[chunk])
        if self._by_bias is not None:
            self._by_bias += grad_CV.sum(0, dtype=torch.float32)
        if self._by_weight is None:
            return
        if self._chunks_in_sum == _CHUNKS_SUMMED_IN_16_BITS and grad_CV.dtype != torch.float32:
            earlier = self._earlier_sums
            self._earlier_sums = self._by_weight.float() if earlier is None else earlier.add_(self._by_weight)
            self._chunks_in_sum = 0
        self._by_weight.addmm_(grad_CV.T, self._hidden[chunk], beta=min(1, self._chunks_in_sum))
        self._chunks_in_sum += 1

    def result(self) -> list[Tensor | None]:
        if self._by_weight is not None and self._earlier_sums is not None:
            self._by_weight.copy_(self._earlier_sums.add_(self._by_weight))
        by_bias = None if self._by_bias is None else self._by_bias.to(self._hidden.dtype)
        return [self._by_hidden, self._by_weight, by_bias]


def _joined(parts: list[Scores], targets: int) -> Scores:
    if _planned_device.get():
        return Scores._make(each if each is None else each.new_empty(targets) for each in parts[0])
    log_probs, partitions, entropies = zip(*parts, strict=True)
    joined = None if entropies[0] is None else torch.cat(entropies)
    return Scores(torch.cat(log_probs), torch.cat(partitions), joined)


class _ScoreTargets(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: Head,
        entropy: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        rows, is_own = _own_targets(targets, head)
        parts = [
            _per_chunk(_score_chunk, _product(hidden[chunk], weight, bias, head), rows[chunk], head, entropy)
            for chunk in _chunks(hidden, head)
        ]
        log_probs, partitions, entropies = _over_all_ids(_joined(parts, len(hidden)), is_own, head)
        ctx.save_for_backward(hidden, weight, bias, rows, partitions, is_own)
        ctx.head, ctx.chunks = head, _chunks(hidden, head)
        if entropies is not None:
            ctx.mark_non_differentiable(entropies)
        return log_probs, partitions, entropies

    @staticmethod
    def backward(ctx: Any, by_log_prob: Tensor, by_partition: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, partitions, is_own = ctx.saved_tensors
        by_log_prob, by_partition = _within_own_ids(by_log_prob, by_partition, is_own)
        gradients = Gradients(hidden, weight, ctx.needs_input_grad, ctx.head.matmul)
        for chunk in ctx.chunks:
            product = _product(hidden[chunk], weight, bias, ctx.head)
            rest = [part[chunk].detach().contiguous() for part in (partitions, by_log_prob, by_partition)]
            gradients.add(chunk, _per_chunk(_differentiate_chunk, product, targets[chunk], ctx.head, *rest))
        return *gradients.result(), None, None, None


class _SummedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: Head,
        z_weight: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        gradients = Gradients(hidden, weight, ctx.needs_input_grad, head.matmul)
        parts = []
        for chunk in _chunks(hidden, head):
            product = _product(hidden[chunk], weight, bias, head)
            rows, is_own = _own_targets(targets[chunk], head)
            parts.append(_over_all_ids(_per_chunk(_score_chunk, product, rows, head, False), is_own, head))
            partitions = parts[-1].log_partitions_N
            rest = _within_own_ids(torch.full_like(partitions, -1), 2 * z_weight * partitions, is_own)
            gradients.add(chunk, _per_chunk(_differentiate_chunk, product, rows, head, partitions, *rest))
        ctx.gradients = gradients.result()
        scores = _joined(parts, len(hidden))
        ctx.mark_non_differentiable(*scores[:2])
        return summed_loss(scores, z_weight), scores.log_probs_N, scores.log_partitions_N

    @staticmethod
    def backward(ctx: Any, by_total: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if part is None else part.mul_(by_total) for part in gradients), None, None, None
