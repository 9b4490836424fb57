"""The divergence between two models' predictions in chunks of tokens, so that neither's full logits exist.

Shapes: N targets, C of them in a chunk, V tokens that both models have a logit for.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from megatrain.kernels.fused_loss import Gradients, Head, chunks_of


class Prediction(NamedTuple):
    """A model's distribution over each target, in the form that is small."""

    hidden_NE: Tensor
    head: Head | None
    """The output layer. It is None where the model's own has run, and `hidden_NE` holds its logits."""

    @property
    def vocabulary(self) -> int:
        return len(self.head.weight_VE) if self.head else self.hidden_NE.shape[1]

    def matmul(self, chunk: slice) -> Tensor:
        hidden_CE = self.hidden_NE[chunk]
        return F.linear(hidden_CE, self.head.weight_VE, self.head.bias_V) if self.head else hidden_CE.clone()

    def grade(self, targets_N: Tensor) -> Tensor:
        """Each target's log-probability, and 1 if it is the likeliest token."""
        parts = []
        for chunk in chunks_of(self.hidden_NE, self.vocabulary):
            logits, targets = _logits(self.matmul(chunk), self.head)[0], targets_N[chunk]
            # Not logsumexp, which rounds otherwise: a long answer's sum would leave the harness's own.
            log_probs = logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]
            parts.append(torch.stack([log_probs, (logits.argmax(-1) == targets).float()], 1))
        return torch.cat(parts)

    def copied(self) -> "Prediction":
        """A copy whose output layer outlasts the forward pass for which an engine gathered it."""
        if self.head is None:
            return self
        weight_VE = self.head.weight_VE.detach().clone()
        bias_V = None if self.head.bias_V is None else self.head.bias_V.detach().clone()
        return Prediction(self.hidden_NE, replace(self.head, weight_VE=weight_VE, bias_V=bias_V))


@dataclass(frozen=True)
class Divergence:
    kind: str = "forward_kl"
    temperature: float = 1.0
    cross_entropy_weight: float = 0.0
    """The weight of the student's cross-entropy on the targets, at temperature 1."""


def summed_divergence(
    student: Prediction, teacher: Prediction, targets_N: Tensor, rule: Divergence
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss; and without a gradient the divergence, and the cross-entropy if it has a weight."""
    layer = (student.head.weight_VE, student.head.bias_V) if student.head else (None, None)
    trains = torch.is_grad_enabled()
    return _SummedDivergence.apply(student.hidden_NE, *layer, student.head, teacher, targets_N, rule, trains)


def _forward_kl(student_CV: Tensor, teacher_CV: Tensor) -> tuple[Tensor, Tensor]:
    """Takes log-probabilities, and gives each row's divergence and its gradient by the student's logits."""
    teacher_probs = teacher_CV.exp()
    return (teacher_CV - student_CV).mul_(teacher_probs).sum(-1), student_CV.exp().sub_(teacher_probs)


def _reverse_kl(student_CV: Tensor, teacher_CV: Tensor) -> tuple[Tensor, Tensor]:
    probs = student_CV.exp()
    terms = (student_CV - teacher_CV).mul_(probs)
    divergences = terms.sum(-1)
    return divergences, terms.sub_(probs.mul_(divergences[:, None]))


def _jsd(student_CV: Tensor, teacher_CV: Tensor) -> tuple[Tensor, Tensor]:
    """What reaches the student through the mixture cancels, so the gradient is that of its own half."""
    mixture = torch.logaddexp(student_CV, teacher_CV).sub_(math.log(2))
    teachers_half = (teacher_CV - mixture).mul_(teacher_CV.exp()).sum(-1)
    students_half, grad = _reverse_kl(student_CV, mixture)
    return (students_half + teachers_half) / 2, grad.mul_(0.5)


_DIVERGENCES = {"forward_kl": _forward_kl, "reverse_kl": _reverse_kl, "jsd": _jsd}


def _logits(matmul_CV: Tensor, head: Head | None) -> tuple[Tensor, Tensor | float]:
    return head.logits(matmul_CV) if head else (matmul_CV.float(), 1.0)


def _compare_chunk(
    student_CV: Tensor,
    teacher_CV: Tensor,
    targets_C: Tensor,
    heads: tuple[Head | None, Head | None],
    rule: Divergence,
    factor: Tensor,
) -> Tensor:
    """The two sums. The gradient of the student's matrix product, times `factor`, is written over it."""
    shared = min(student_CV.shape[1], teacher_CV.shape[1])
    logits, slope = _logits(student_CV[:, :shared], heads[0])
    student, teacher = (
        (each if rule.temperature == 1 else each / rule.temperature).log_softmax(-1)
        for each in (logits, _logits(teacher_CV[:, :shared], heads[1])[0])
    )
    divergences, grad = _DIVERGENCES[rule.kind](student, teacher)
    cross_entropy = torch.zeros_like(factor)
    if rule.cross_entropy_weight:
        log_probs = student if rule.temperature == 1 else logits.log_softmax(-1)
        cross_entropy = -log_probs.gather(1, targets_C[:, None]).sum()
        errors = log_probs.exp().scatter_add_(1, targets_C[:, None], -torch.ones_like(grad[:, :1]))
        grad.add_(errors, alpha=rule.cross_entropy_weight * rule.temperature)
    student_CV[:, :shared] = grad.mul_(slope * factor / rule.temperature)
    student_CV[:, shared:] = 0
    return torch.stack([divergences.sum(), cross_entropy])


@cache
def _compiled_chunk() -> Callable[..., Tensor]:
    return torch.compile(_compare_chunk)


def _compare(
    student: Prediction,
    teacher: Prediction,
    targets_N: Tensor,
    rule: Divergence,
    factor: Tensor,
    needed: tuple[bool, ...],
) -> tuple[Tensor, list[Tensor | None]]:
    """The two sums, and the gradients of the student's hidden states, weight and bias if any is `needed`."""
    hidden_NE, head, sums = student.hidden_NE, student.head, []
    gradients = Gradients(hidden_NE, head.weight_VE, needed) if head and any(needed) else None
    by_logits = torch.empty_like(hidden_NE) if needed[0] and not head else None
    # A chunk holds some three times the tensors that a cross-entropy's does.
    for chunk in chunks_of(hidden_NE, 3 * max(student.vocabulary, teacher.vocabulary)):
        inputs, compare = (student.matmul(chunk), teacher.matmul(chunk), targets_N[chunk]), _compare_chunk
        if head and head.compiled and len(inputs[0]) > 1:
            compare = _compiled_chunk()
            for tensor in inputs:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        sums.append(compare(*inputs, (head, teacher.head), rule, factor))
        if gradients:
            gradients.add(chunk, inputs[0])
        elif by_logits is not None:
            by_logits[chunk] = inputs[0]
    return torch.stack(sums).sum(0), gradients.result() if gradients else [by_logits, None, None]


class _SummedDivergence(torch.autograd.Function):
    """Its gradient is known at once, so logits are computed once."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        head: Head | None,
        teacher: Prediction,
        targets: Tensor,
        rule: Divergence,
        trains: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        # Under fp16 the gradient must wait for the loss scale, or its small entries would flush to zero.
        waits = hidden.dtype == torch.float16
        needed = tuple(trains and not waits and each for each in ctx.needs_input_grad[:3])
        one = torch.ones((), device=hidden.device)
        sums, ctx.gradients = _compare(Prediction(hidden, head), teacher, targets, rule, one, needed)
        ctx.rest = (head, teacher, targets, rule) if waits else None
        if waits:
            ctx.save_for_backward(hidden, weight, bias)
        divergence, cross_entropy = (each.clone() for each in sums)
        ctx.mark_non_differentiable(divergence, cross_entropy)
        return divergence + rule.cross_entropy_weight * cross_entropy, divergence, cross_entropy

    @staticmethod
    def backward(ctx: Any, by_total: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        if ctx.rest is None:
            return *(None if part is None else part.mul_(by_total) for part in gradients), *[None] * 5
        (hidden, weight, bias), (head, teacher, targets, rule) = ctx.saved_tensors, ctx.rest
        student = Prediction(hidden, head and replace(head, weight_VE=weight, bias_V=bias))
        gradients = _compare(student, teacher, targets, rule, by_total, ctx.needs_input_grad[:3])[1]
        return *gradients, *[None] * 5
