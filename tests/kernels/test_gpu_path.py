"""Attention's CUDA path without a GPU. Fake tensors hold no values, so a wait for the device is seen."""

import numpy as np
import torch

from megatrain.kernels import attention_choice, varlen_attention
from megatrain.kernels.attention_choice import Layer, Workload, attention_operation
from megatrain.kernels.packing import Group, pack_groups
from megatrain.kernels.trials import Unavailable
from tests.kernels.libraries import gpu_libraries
from tests.ranks import run_on_ranks
from tools.fake_cuda import CUDA, fake_cluster


def trace_each_library():
    """A trace sees only the outside of a custom operator, so this calls the functions inside."""
    groups, operators = [Group(np.zeros(9), [np.zeros(14), np.zeros(1)])], {}
    with fake_cluster(0, 1, 1) as (_, device), gpu_libraries() as calls:
        for library, shares in [
            (name, shares) for name in ("flash2", "flash3", "flash4", "cudnn") for shares in (0, 1)
        ]:
            packed = pack_groups(groups, CUDA, shares)
            shapes = [(len(packed.input_ids_T), heads, 64) for heads in (4, 2, 2)]
            inputs = [torch.empty(shape, dtype=torch.bfloat16, device=CUDA) for shape in shapes]
            options = (*varlen_attention.Sequences.of(packed), library, 0.1, 0, 0.0)
            device.operators.clear()
            calls.clear()
            results = varlen_attention.varlen_attention._init_fn(*inputs, inputs[0][0, :, 0], *options)
            gradients = varlen_attention._backward._init_fn([results[0], *inputs, *results], *options)
            assert [each.shape for each in gradients] == shapes and results[1].shape == shapes[0][1::-1]
            assert {each.device for each in (*results, *gradients)} == {CUDA}
            names = [
                *(name.removeprefix("aten::") for name in device.operators),
                *(name for name, _ in calls),
            ]
            operators[library, shares] = {name for name in names if "_att" in name}
        return operators, device.waits


def test_each_library_is_called_on_the_device_and_nothing_waits_for_it():
    ((operators, waits),) = run_on_ranks(1, trace_each_library)
    assert waits == []
    flash2 = {"_flash_attention_forward", "_flash_attention_backward"}
    assert operators["flash2", 0] == operators["flash2", 1] == operators["cudnn", 1] == flash2
    assert operators["flash3", 0] == operators["flash3", 1] == {"_flash_attn_forward", "_flash_attn_backward"}
    assert operators["flash4", 0] == operators["flash4", 1] == {"_flash_attn_fwd", "_flash_attn_bwd"}
    assert operators["cudnn", 0] == {"_cudnn_attention_forward", "_cudnn_attention_backward"}


def test_each_gpu_is_offered_the_kernels_that_it_and_the_model_can_use(monkeypatch):
    def offered(generation, dtype=torch.bfloat16, window=0, **traits):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
        work = Workload([Layer(32, 8, 128, window)], 4096, **traits)
        candidates = attention_operation(work, CUDA, dtype, compiled=False).candidates.items()
        usable = [name for name, each in candidates if not isinstance(each, Unavailable)]
        return " ".join(
            [*usable, *(f"+{name}" for name, each in candidates if getattr(each, "install", None))]
        )

    monkeypatch.setattr(attention_choice, "package_version", lambda _: None)
    assert offered(7, torch.float16) == offered(9, torch.float32) == "plain"
    assert offered(8) == "flash2 plain" and offered(8, softcap=50.0) == "flex plain"
    assert offered(10, whole_rows=True) == "flash2 cudnn_dense cudnn plain +flash4"
    assert offered(10, shares_prompts=True) == "flash2 flex plain +flash4"
    monkeypatch.setattr(attention_choice, "package_version", lambda _: "4.0.0")
    with gpu_libraries():
        assert offered(9) == "flash3 flash4 flash2 cudnn plain"
        assert offered(9, window=1024, sinks=True) == "flash3 flash4 flash2 plain"
        assert offered(9, softcap=50.0) == "flash3 flash4 flex plain"
