import pytest
import torch

from megatrain.monitor.hardware import peak_tflops, peak_tflops_of


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A10", 125),
        ("Tesla V100-PCIE-32GB", 112),
        ("NVIDIA RTX A4000", None),
        ("NVIDIA L40", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_a_gpu_is_known_by_whole_words_of_its_name(name, peak):
    assert peak_tflops_of(name) == peak


def test_the_table_is_not_used_for_a_cpu_or_for_fp32():
    assert peak_tflops(torch.device("cpu"), torch.bfloat16) is None
    assert peak_tflops(torch.device("cuda"), torch.float32) is None
