"""The chunked divergence against autograd on whole logits."""

from unittest.mock import patch

import pytest
import torch
from torch.nn import functional as F

from megatrain.kernels import fused_loss
from megatrain.kernels.divergence import Divergence, Prediction, summed_divergence
from megatrain.kernels.fused_loss import Head
from tests.reference import divergence


def sides(dtype, student_rows, teacher_rows):
    torch.manual_seed(0)
    student = [torch.randn(shape) for shape in ((23, 8), (student_rows, 8), (student_rows,))]
    teacher = [torch.randn(shape).to(dtype) for shape in ((23, 12), (teacher_rows, 12))]
    return [each.to(dtype).requires_grad_() for each in student], teacher, torch.randint(40, (23,))


@pytest.mark.parametrize("kind", ["forward_kl", "reverse_kl", "jsd"])
@pytest.mark.parametrize(
    ("dtype", "is_fused", "rows", "rule", "tolerance"),
    [
        (torch.float32, True, (40, 40), (1.0, 0.3), 1e-5),
        (torch.float32, True, (48, 40), (2.0, 0.3), 1e-5),
        (torch.float32, False, (40, 48), (0.7, 0.0), 1e-5),
        (torch.float16, True, (40, 40), (1.0, 0.0), 5e-3),
    ],
)
def test_loss_and_gradients_are_autograds(kind, dtype, is_fused, rows, rule, tolerance):
    student, (hidden, weight), targets = sides(dtype, *rows)
    wide = [each.detach().double().requires_grad_() for each in student]
    logits = (5 * torch.tanh(0.5 * F.linear(*wide) / 5))[:, :40]
    expected = divergence(logits, F.linear(hidden, weight).double()[:, :40], kind, rule[0])
    expected = expected + rule[1] * F.cross_entropy(logits, targets, reduction="sum")
    (64 * expected).backward()

    ours = (
        Prediction(student[0], Head(*student[1:], scale=0.5, softcap=5.0)),
        Prediction(hidden, Head(weight)),
    )
    if not is_fused:
        whole = 5 * torch.tanh(0.5 * F.linear(*student) / 5), F.linear(hidden, weight)
        ours = tuple(Prediction(each, None) for each in whole)
    with patch.dict(fused_loss._CHUNK_LOGITS, cpu=1000):
        total = summed_divergence(*ours, targets, Divergence(kind, *rule))[0]
        (64 * total).backward()
    assert total.item() == pytest.approx(expected.item(), rel=tolerance)
    for actual, wanted in zip(student, wide, strict=True):
        assert (actual.grad - wanted.grad).norm() < tolerance * wanted.grad.norm()


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["forward_kl", "reverse_kl", "jsd"])
def test_the_compiled_kernel_gives_the_same_in_chunks_of_any_size(kind):
    results, rule = [], Divergence(kind, 2.0, 0.3)
    for compiled in (False, True):
        student, (hidden, weight), targets = sides(torch.float32, 48, 40)
        ours = Prediction(student[0], Head(*student[1:], scale=0.5, softcap=5.0, compiled=compiled))
        with patch.dict(fused_loss._CHUNK_LOGITS, cpu=1000):
            sums = summed_divergence(ours, Prediction(hidden, Head(weight)), targets, rule)
        sums[0].backward()
        results.append([*sums, *(each.grad for each in student)])
    torch.testing.assert_close(*results)


def test_no_tensor_has_a_vocabularys_worth_for_every_target():
    class Largest(torch.overrides.TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            Largest.size = max(Largest.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    hidden, weight = torch.randn(2, 512, 4, requires_grad=True), torch.randn(2, 256, 4, requires_grad=True)
    student, teacher = (Prediction(hidden[side], Head(weight[side])) for side in (0, 1))
    with patch.dict(fused_loss._CHUNK_LOGITS, cpu=3 * 32 * 256), Largest():
        summed_divergence(student, teacher, torch.zeros(512, dtype=torch.int64), Divergence("jsd"))[
            0
        ].backward()
    assert Largest.size == 32 * 256
