"""`model.quantize`, DoRA and rank-stabilised LoRA, against `peft` on bitsandbytes' own layers."""

import json
import math
import subprocess
import sys

import bitsandbytes
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import megatrain
from megatrain.checkpoint.export import export_checkpoint
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.loading import nest
from megatrain.errors import UserError
from megatrain.kernels import nf4
from megatrain.tasks.scoring import score_model
from megatrain.tasks.sft import Sft
from tests.architectures import load_plainly, tiny_config
from tests.models.test_quantized_files import read
from tests.parallel.splits import EXACTING, assert_plain_update, saved_model, split
from tests.ranks import run_on_ranks
from tests.reference import global_batches, next_token_loss, train_plainly
from tests.runs import ZERO, column, config_for, metrics, relative_error, settings_for, tensors, train

WIDE = {"hidden_size": 128, "intermediate_size": 128}
QLORA = {"lora.rank": 2, "model.quantize": "nf4"}
ONE_ROW = {"train.micro_batch_size": 1}


def in_bitsandbytes(folder):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, device_map="cpu")


def rounded(weight):
    return bitsandbytes.functional.dequantize_4bit(
        *bitsandbytes.functional.quantize_4bit(weight, quant_type="nf4")
    )


def train_with_peft(base, start, run):
    """From the run's own random factors. DoRA's lengths are those that peft starts from."""
    config = config_for("sft", run)
    settings = json.loads(Checkpoint.open(start).model_files()["adapter_config.json"])
    model = peft.inject_adapter_in_model(peft.LoraConfig.from_peft_type(**settings), base).train()
    factors = {name: value for name, value in tensors(start).items() if "magnitude" not in name}
    assert not model.load_state_dict(factors, strict=False).unexpected_keys
    batches = global_batches("sft", config, config.train.max_steps)
    return train_plainly(model, batches, next_token_loss, config.optim)


def loss_on_all_rows(model, run):
    rows = [row for rows in global_batches("sft", config_for("sft", run), 9, epochs=1) for row in rows]
    return pytest.approx(next_token_loss(model, rows).item(), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_values_are_those_of_bitsandbytes(dtype):
    weight = torch.randn(3, 5, 128, generator=torch.Generator().manual_seed(0)).to(dtype)
    weight[0, 0] = 0
    packed = nf4.quantize(weight)
    assert torch.equal(nf4.dequantize(packed, weight), rounded(weight))
    assert torch.equal(nf4.dequantize(packed[1, 2:3, 36:], weight), rounded(weight)[1, 2:3, 64:])


def test_every_engine_and_split_gives_pefts_update_and_exports_what_it_trained(assets, tmp_path):
    model = saved_model(assets, tmp_path / "base", "llama", attention_bias=True, **WIDE)
    shared = (
        model
        | QLORA
        | EXACTING
        | {"data.train_on_eval": True, "data.eval": str(assets / "chats.jsonl"), "optim.lr": 0.01}
    )
    samples = {"log.prompts": "a cat", "log.sample_tokens": 3}
    layouts = [samples | {"model.activation_checkpointing": "selective"}, ZERO[1], ZERO[2] | split(context=2)]
    layouts += [samples | split(tensor=2), split(pipeline=2) | ONE_ROW]
    runs = [
        settings_for(assets, "sft", tmp_path / str(index), shared | layout)
        for index, layout in enumerate(layouts)
    ]
    resumed = settings_for(assets, "sft", tmp_path / "resumed", shared)
    start = resumed | {"output_dir": str(tmp_path / "start"), "train.stop_after": 0}
    train(1, "sft", start, resumed | {"train.stop_after": 1})
    train(2, "sft", *runs, resumed | ZERO[3])
    assert_plain_update(
        [*runs, resumed], train_with_peft(in_bitsandbytes(tmp_path / "base"), tmp_path / "start", resumed)
    )
    assert len({(tmp_path / str(index) / "samples.jsonl").read_text() for index in (0, 3)}) == 1

    export_checkpoint(Checkpoint.open(tmp_path / "0"), tmp_path / "adapter", adapter=True)
    adapted = peft.PeftModel.from_pretrained(in_bitsandbytes(tmp_path / "base"), tmp_path / "adapter").train()
    merged, (evaluated,) = load_plainly(tmp_path / "0/final"), column(tmp_path / "0", "eval_loss")
    assert loss_on_all_rows(adapted, resumed) == evaluated == loss_on_all_rows(merged, resumed)
    assert relative_error(read(tmp_path / "adapter"), dict(merged.named_parameters())) < 1e-6
    (scored,) = run_on_ranks(1, score_model, None, str(tmp_path / "0"), {})
    assert scored["eval_loss"] == pytest.approx(evaluated, rel=1e-6)
    (scored,) = run_on_ranks(1, score_model, "sft", str(tmp_path / "0/final"), nest(resumed))
    assert scored["eval_loss"] == pytest.approx(evaluated, rel=1e-5)
    with pytest.raises(AssertionError, match="another model or method:\n.*quantize"):
        train(1, "sft", resumed | {"model.quantize": None})


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"lora.dora": True, "lora.rslora": True} | QLORA),
        pytest.param(
            "llama",
            {"lora.dora": True, "lora.targets": ["v_proj", "embed_tokens", "lm_head"]},
            marks=pytest.mark.sweep,
        ),
        pytest.param("gpt2", QLORA, marks=pytest.mark.sweep),
        ("mixtral", QLORA | {"moe.balance": "none", "lora.targets": ["q_proj", "experts.down_proj"]}),
    ],
    ids=["dora-rslora-nf4", "dora-tied", "gpt2-nf4", "experts-nf4"],
)
def test_variants_and_other_kinds_of_layer(assets, tmp_path, family, changes):
    model = saved_model(assets, tmp_path / "base", family, **({"n_embd": 64} if family == "gpt2" else WIDE))
    shared = (
        model
        | EXACTING
        | {"lora.rank": 2, "data.train_on_eval": True, "data.eval": str(assets / "chats.jsonl")}
        | changes
    )
    layouts = [{"train.stop_after": 0}, {"model.activation_checkpointing": "full"}]
    layouts += [ZERO[3] | {"parallel.expert": 2}] if family == "mixtral" else []
    start, *runs = (
        settings_for(assets, "sft", tmp_path / str(i), shared | each) for i, each in enumerate(layouts)
    )
    train(len(runs), "sft", start, *runs)

    base = load_plainly(tmp_path / "base")
    if family == "mixtral":  # transformers leaves experts unquantized.
        for name, weight in base.named_parameters():
            weight.data = rounded(weight.data) if "proj" in name else weight.data
    elif "model.quantize" in changes:
        base = in_bitsandbytes(tmp_path / "base")
    assert_plain_update(runs, train_with_peft(base, tmp_path / "0", runs[0]))
    assert column(tmp_path / "1", "eval_loss") == [
        loss_on_all_rows(load_plainly(tmp_path / "1/final"), runs[0])
    ]
    if "lora.dora" in changes and "model.quantize" in changes:
        export_checkpoint(Checkpoint.open(tmp_path / "1"), tmp_path / "adapter", adapter=True)
        adapted = peft.PeftModel.from_pretrained(in_bitsandbytes(tmp_path / "base"), tmp_path / "adapter")
        assert column(tmp_path / "1", "eval_loss") == [loss_on_all_rows(adapted.train(), runs[0])]


@pytest.mark.sweep
def test_the_other_stages_equal_lora_on_the_rounded_weights(assets, tmp_path):
    """DPO with new tokens has a reference of its own; PPO has a value model, and samples."""
    saved_model(assets, tmp_path / "base", "llama", **WIDE)
    saved_model(assets, tmp_path / "rounded", "llama", **WIDE)
    in_bitsandbytes(tmp_path / "base").dequantize(torch.float32).save_pretrained(tmp_path / "rounded")
    rl = {"rl.algorithm": "ppo", "rl.reward": "tests.models.test_quantization:length", "rl.max_new_tokens": 4}
    stages = {"dpo": {"chat.special_tokens": ["<new>"]}, "reward": {}, "rl": rl}
    for stage, changes in stages.items():
        shared = changes | {"lora.rank": 2, "train.max_steps": 2, "optim.eps": 1e-6}
        runs = [
            settings_for(
                assets, stage, tmp_path / stage / name, shared | {"model.path": str(tmp_path / name)} | own
            )
            for name, own in (("base", QLORA), ("rounded", {}))
        ]
        train(1, stage, *runs)
        moments = (tensors(run["output_dir"], "optimizer/exp_avg/") for run in runs)
        assert relative_error(*moments) < 1e-4, stage
    assert metrics(tmp_path / "dpo/base")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_a_further_4_bit_stage_keeps_what_the_first_learnt_from_any_of_its_paths(assets, tmp_path):
    shared = saved_model(assets, tmp_path / "base", "llama", **WIDE) | QLORA | {"train.max_steps": 2}
    later = {"next": tmp_path / "first", "merged": tmp_path / "first/final"}
    runs = [settings_for(assets, "sft", tmp_path / "first", shared | {"optim.lr": 3e-3})]
    runs += [
        settings_for(assets, "sft", tmp_path / name, shared | {"model.path": str(start), "optim.lr": 0})
        for name, start in later.items()
    ]
    train(1, "sft", *runs)

    def matrices(folder):
        return torch.cat([each.flatten() for name, each in sorted(read(folder).items()) if "_proj" in name])

    start = rounded(matrices(tmp_path / "base"))
    learnt = matrices(tmp_path / "first/final") - start
    kept = {
        name: (matrices(tmp_path / name / "final") - start) @ learnt / (learnt @ learnt) for name in later
    }
    assert kept["next"] == kept["merged"] == pytest.approx(1, abs=0.1)


@pytest.mark.sweep
def test_importing_peft_and_bitsandbytes_asks_the_hub_for_no_kernel():
    code = "import kernels; kernels.get_kernel = print; from megatrain.models import lora; lora.load_peft()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_compiled_block_keeps_only_the_packed_weight():
    packed, inputs, kept = nf4.quantize(torch.randn(8, 64)), torch.randn(3, 64, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        outputs = torch.compile(nf4.linear, backend="aot_eager", fullgraph=True)(inputs, packed, None)
    outputs.sum().backward()
    torch.testing.assert_close(inputs.grad[0], nf4.dequantize(packed, inputs).sum(0))
    assert [each.dtype for each in kept] == [torch.uint8]


def length(completions, **_):
    return [float(len(str(each))) for each in completions]


class Weighing(Sft):
    def build_learners(self, runtime):
        learners = super().build_learners(runtime)
        self.shards = learners[""].engine.frozen_shards
        return learners

    def loss(self, model, batch, step):
        def note(tensor):
            self.saved.append(tensor)
            return tensor

        self.saved = []
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            return super().loss(model, batch, step)


def bytes_held(settings):
    megatrain.train(task := Weighing(), settings)
    held = sum(shard.holder.nbytes for name, shard in task.shards.items() if "_proj" in name)
    return held, {each.dtype for each in task.saved if each.shape[-2:] in ((192, 128), (128, 192), (192, 72))}


def test_the_base_takes_under_three_tenths_of_bf16_and_is_sharded_and_never_kept_whole(assets, tmp_path):
    sizes = WIDE | {"intermediate_size": 192}
    changes = saved_model(assets, tmp_path / "base", "llama", **sizes) | QLORA | {"precision": "amp_bf16"}
    model = AutoModelForCausalLM.from_config(tiny_config("llama", **sizes))
    in_bf16 = sum(2 * weight.numel() for name, weight in model.named_parameters() if "_proj" in name)
    for held, kept in run_on_ranks(2, bytes_held, settings_for(assets, "sft", tmp_path / "run", changes)):
        assert held == in_bf16 * 9 / 32 / 2
        assert kept == {torch.uint8}


def test_what_cannot_work_is_refused_by_name(assets, tmp_path):
    for changes, message in [
        ({"model.quantize": "nf4"}, "needs adapters; set lora.rank"),
        (QLORA | {"model.float8": True}, "model.quantize and model.float8"),
        ({"lora.rank": 2, "lora.dora": True} | split(tensor=2), "lora.dora .* parallel.tensor"),
    ]:
        with pytest.raises(UserError, match=message):
            config_for("sft", settings_for(assets, "sft", "unused", changes))
    with pytest.raises(AssertionError, match="no matrix in the blocks has rows that divide by 64"):
        train(1, "sft", settings_for(assets, "sft", tmp_path / "narrow", QLORA))
    model = saved_model(assets, tmp_path / "base", "llama", **WIDE | {"intermediate_size": 192})
    with pytest.raises(AssertionError, match="192 columns of .*down_proj.* divides 3"):
        train(2, "sft", settings_for(assets, "sft", tmp_path / "cut", model | QLORA | split(tensor=2)))
