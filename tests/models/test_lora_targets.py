"""Each name in `lora.targets` adapts what it means, or is refused."""

import peft
import pytest
import torch
import transformers as tf

from megatrain.checkpoint.export import export_checkpoint
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.schema import LoraConfig
from megatrain.errors import UserError
from megatrain.models.hf.architecture import build_model
from megatrain.models.lora import add_adapters, name_in_base
from tests.architectures import tiny_config
from tests.checkpoint.test_round_trip import save_whole
from tests.models.test_quantization import loss_on_all_rows
from tests.parallel.splits import saved_model
from tests.runs import column, settings_for, train

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
USUAL = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def adapted(family, targets, earlier=None):
    """The weights' names, each with that of its owner if it is an expert's."""
    model = build_model(tiny_config(family))
    settings = add_adapters(model, LoraConfig(rank=2, targets=targets), earlier=earlier)
    layers = [(path, each) for path, each in model.named_modules() if hasattr(each, "lora_A")]
    leaves = [
        (name_in_base(path).rpartition(".")[2], getattr(each, "parameter_name", "")) for path, each in layers
    ]
    return {".".join(filter(None, pair)) for pair in leaves}, settings


@pytest.mark.parametrize(
    ("family", "targets", "expected"),
    [
        ("phi3", USUAL, ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]),
        ("gpt2", ATTENTION[:3], ["c_attn"]),
        ("gpt_oss", USUAL, [*ATTENTION, *STACKS]),
        ("gpt_oss", r".*\.(gate|up|down)_proj", STACKS),
        ("mixtral", USUAL, [*ATTENTION, *STACKS]),
        ("mixtral", ["w1", "w2", "w3"], STACKS),
        ("qwen3_moe", ["gate_up_proj"], STACKS[:1]),
        ("llama4_text", USUAL, [*USUAL, *STACKS]),
        ("llama4_text", "all-linear", USUAL),
        ("deepseek_v3", ["shared_experts.down_proj"], ["down_proj"]),
        ("bamba", "all-linear", [*USUAL, "in_proj"]),
    ],
)
def test_names_reach_fused_projections_and_experts(family, targets, expected):
    names, settings = adapted(family, targets)
    assert names == set(expected) == adapted(family, ["o_proj"], earlier=settings)[0]


@pytest.mark.parametrize(
    ("family", "targets", "message"),
    [
        ("llama", ["q_proj", "v_prj"], "called v_prj; this model has .*v_proj"),
        ("deepseek_v3", ["q_proj", "o_proj"], "called q_proj; this model has .*q_a_proj"),
        ("phi3", ["q_proj", "v_proj"], "name all of them, or qkv_proj"),
        ("gpt_oss", ["q_proj", "up_proj"], "name all of them, or gate_up_proj"),
        ("bamba", ["in_proj", "out_proj"], "mamba.out_proj in a way of its own"),
        ("llama4_text", ["router"], "router in a way of its own"),
        ("llama", "(", "no regular expression"),
    ],
)
def test_a_name_that_would_adapt_less_than_it_means_is_refused(family, targets, message):
    with pytest.raises(UserError, match=message):
        adapted(family, targets)


def test_an_exported_adapter_and_the_merged_model_compute_what_was_trained(assets, tmp_path):
    save_whole(assets, tmp_path / "qwen3_5", "qwen3_5")
    for family in (others := ("phi3", "gpt_oss", "llama4_text")):
        saved_model(assets, tmp_path / family, family)
    shared = {"lora.rank": 2, "lora.targets": USUAL, "optim.lr": 0.02, "train.max_steps": 2}
    shared |= {"data.eval": str(assets / "chats.jsonl"), "data.train_on_eval": True}
    runs = {
        name: settings_for(
            assets, "sft", tmp_path / name / "run", shared | {"model.path": str(tmp_path / name)}
        )
        for name in ("qwen3_5", *others)
    }
    runs["gpt_oss"]["moe.balance"] = runs["llama4_text"]["moe.balance"] = "none"
    train(1, "sft", *runs.values())
    ids = torch.arange(40, 70)[None]
    for name, settings in runs.items():
        folder = tmp_path / name
        export_checkpoint(Checkpoint.open(folder / "run"), folder / "adapter", adapter=True)
        kind = tf.AutoModelForImageTextToText if name == "qwen3_5" else tf.AutoModelForCausalLM
        base, merged = kind.from_pretrained(folder), kind.from_pretrained(folder / "run/final")
        loaded = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter")
        logits = [model(input_ids=ids).logits for model in (base, merged, loaded)]
        assert (logits[2] - logits[1]).abs().max() < 1e-4 < 0.1 < (logits[1] - logits[0]).abs().max(), name
        if name in others:
            assert column(folder / "run", "eval_loss") == [loss_on_all_rows(merged, settings)], name
