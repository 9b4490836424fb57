import pytest
import torch

from megatrain.kernels.cpu import onednn


@pytest.mark.parametrize("left_layout", [lambda each: each, lambda each: each.T.contiguous().T])
@pytest.mark.parametrize(
    "right_layout",
    [lambda each: each, lambda each: each.T.contiguous().T, lambda each: each.repeat(1, 2)[:, :130]],
)
def test_a_large_product_is_right_in_every_layout(left_layout, right_layout):
    torch.manual_seed(0)
    left, right = torch.randn(1030, 520), torch.randn(520, 130)
    expected = (left.double() @ right.double()).float()
    actual = onednn.matmul(left_layout(left), right_layout(right))
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
    assert actual.is_contiguous()
