"""Architectures and options that have kernels of their own, on a GPU against the same run on the CPU."""

import pytest

from tests.architectures import tiny_config
from tests.gpu.runs import BF16, MOMENTS, assert_within_rounding, on_cpu, train_on_gpu
from tests.parallel.splits import saved_model
from tests.runs import column, settings_for, tensors

pytestmark = pytest.mark.gpu

LORA = {"lora.rank": 4}
# Rounding sends some tokens to other experts, unless every token goes to all of them.
WIDE = {"head_dim": 32, "num_experts_per_tok": 4}
FAMILIES = ["gemma3_text", "gpt_oss", "llama4_text", "deepseek_v3", "qwen3_moe", "qwen3_5_text", "bamba"]
CASES = {
    **{family: (1, "pretrain", family, {}) for family in FAMILIES},
    **{f"{family}-dpo": (1, "dpo", family, {}) for family in ("gemma3_text", "gpt_oss", "deepseek_v3")},
    **{f"{family}-lora": (1, "sft", family, LORA) for family in ("qwen3_moe", "qwen3_5_text", "bamba")},
    "experts": (2, "pretrain", "deepseek_v3", {"parallel.expert": 2}),
    **{
        f"{family}-{axis}": (2, "pretrain", family, {f"parallel.{axis}": 2})
        for family in ("qwen3_5_text", "bamba")
        for axis in ("context", "tensor")
    },
    "context-dpo": (2, "dpo", "qwen3", {"parallel.context": 2}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_the_cpus(assets, tmp_path, case):
    ranks, stage, family, changes = CASES[case]
    sizes = {key: value for key, value in WIDE.items() if hasattr(tiny_config(family), key)}
    if family == "deepseek_v3":
        sizes = {"num_experts_per_tok": 4, "qk_nope_head_dim": 24, "v_head_dim": 16}
    shared = saved_model(assets, tmp_path / "model", family, **sizes) | changes | {"train.max_steps": 1}
    runs = [
        settings_for(assets, stage, tmp_path / str(index), shared | each)
        for index, each in enumerate([{}, BF16, BF16 | {"compile": True}])
    ]
    train_on_gpu(ranks, stage, *runs)
    exact = on_cpu(stage, runs[0])
    for run in runs:
        assert_within_rounding(stage, run, tensors(exact, MOMENTS), column(exact, "loss"))
