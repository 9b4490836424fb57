"""torchao's GPU code for each float8 product, on fake CUDA tensors. Its kernels exist only with Triton."""

from importlib.util import find_spec

import pytest
import torch

from tests.ranks import run_on_ranks


def import_as_on_blackwell():
    """torchao looks at the device as it is imported, so this needs a process of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.version, "cuda", "13.0")
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "get_device_capability", lambda *_: (10, 0))
        patch.setattr("torch.utils._triton.has_triton", lambda: True)
        from torchao.prototype.moe_training import mxfp8_grouped_mm
        from torchao.prototype.moe_training.kernels.mxfp8 import quant
    mxfp8_grouped_mm._SM100_KERNELS_AVAILABLE = quant._mxfp8_cutedsl_kernels_available = True


def trace_products():
    import_as_on_blackwell()
    from transformers import AutoModelForCausalLM

    from megatrain.models.float8 import use_float8
    from megatrain.models.spec import build_on_meta
    from tests.architectures import tiny_config
    from tools.fake_cuda import CUDA, fake_cluster, onto_fake_device

    found = {}
    with fake_cluster(0, 1, 1) as (_, device):
        for family, recipe in [("mixtral", "rowwise"), ("gpt_oss", "tensorwise"), ("mixtral", "mxfp8")]:
            config = tiny_config(family, hidden_size=128, intermediate_size=256, head_dim=32)
            block = build_on_meta(lambda c=config: AutoModelForCausalLM.from_config(c)).model.layers[0]
            onto_fake_device(block, torch.bfloat16)
            use_float8([block], recipe, with_experts=True, emulated=False)
            hidden = torch.empty(37, 128, dtype=torch.bfloat16, device=CUDA, requires_grad=True)
            chosen = torch.zeros(37, 2, dtype=torch.int64, device=CUDA)
            device.operators.clear()
            block.mlp.experts(block.self_attn.q_proj(hidden), chosen, hidden[:, :2]).sum().backward()
            counts = [
                sum(n for op, n in device.operators.items() if kind in op)
                for kind in ("scaled_mm", "scaled_grouped_mm")
            ]
            found[recipe] = counts, list(device.waits)
    return found


@pytest.mark.skipif(not (find_spec("triton") and find_spec("torchao")), reason="needs Triton and torchao")
def test_every_recipe_runs_all_three_products_in_float8_without_waiting_for_the_device():
    (found,) = run_on_ranks(1, trace_products, on_gpu=True)
    assert found == dict.fromkeys(["rowwise", "tensorwise", "mxfp8"], ([3, 2 * 3], []))
