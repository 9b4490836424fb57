import pytest
import torch

from megatrain.engines.precision import has_bf16
from megatrain.kernels.cpu.onednn import prepacked_linears


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch was built without oneDNN")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_packed_layers_compute_the_same_and_are_put_back(dtype):
    if dtype == torch.bfloat16 and not has_bf16(torch.device("cpu")):
        pytest.skip("this CPU has no bf16")
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, 300).to(dtype)
    inputs = torch.randn(5, 3, 256).to(dtype).transpose(0, 1)
    expected = (inputs.double() @ layer.weight.double().T + layer.bias.double()).to(dtype)
    with prepacked_linears(layer):
        layer.weight.zero_()
        torch.testing.assert_close(layer(inputs), expected)
        assert layer(inputs[0, :0]).shape == (0, 300)  # An expert may get no token.
    torch.testing.assert_close(layer(inputs), layer.bias.expand(3, 5, -1))
