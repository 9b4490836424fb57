"""Bases that were published quantized are read as `transformers` dequantizes them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config

from megatrain.building.source import ModelSource
from megatrain.config.schema import ModelConfig
from megatrain.errors import UserError
from megatrain.models.hf.architecture import build_model
from megatrain.models.hf.quantized_files import dequantized
from megatrain.models.quantization import as_quantized
from tests.architectures import load_plainly
from tests.parallel.splits import saved_model
from tests.runs import assert_identical, relative_error, settings_for, train

WIDE = {"hidden_size": 64, "intermediate_size": 128}


def read(folder):
    source = ModelSource(str(folder), ModelConfig())
    return dict(source.read(build_model(source.architecture())))


def republish(folder, settings, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {k: v for item in tensors.items() for k, v in change(*item).items()}, folder / "model.safetensors"
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def in_fp8(key, weight):
    if not key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight")):
        return {key: weight}
    scales = torch.rand(len(weight) // 16, weight.shape[1] // 16) / 100 + 0.01
    whole = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
    return {key: (weight / whole).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}


def in_mxfp4(key, weight):
    if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {key: weight}
    shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
    return {
        f"{key}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
        f"{key}_scales": torch.randint(118, 124, shape, dtype=torch.uint8),
    }


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.bfloat16},
        {"load_in_8bit": True},
    ],
    ids=["nf4", "fp4", "int8"],
)
def test_bitsandbytes(assets, tmp_path, settings):
    saved_model(assets, tmp_path / "plain", "llama", **WIDE)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=BitsAndBytesConfig(**settings), device_map="cpu"
    )
    model.save_pretrained(tmp_path / "published")
    ours, theirs = read(tmp_path / "published"), dict(model.dequantize(torch.float32).named_parameters())
    assert relative_error(ours, theirs) < 1e-6 < relative_error(ours, read(tmp_path / "plain"))
    if settings.get("bnb_4bit_quant_type") == "nf4":
        name = "model.layers.1.mlp.down_proj.weight"
        assert torch.equal(as_quantized(model, name, ours[name]), ours[name]), (
            "quantizing again changes nothing"
        )


@pytest.mark.parametrize(
    ("family", "settings", "change", "dequantizing"),
    [
        ("mixtral", {"quant_method": "fp8", "weight_block_size": [16, 16]}, in_fp8, FineGrainedFP8Config),
        ("gpt_oss", {"quant_method": "mxfp4"}, in_mxfp4, Mxfp4Config),
    ],
    ids=["fp8", "mxfp4"],
)
def test_fp8_and_mxfp4_train_and_export_as_plain_models(
    assets, tmp_path, family, settings, change, dequantizing
):
    model = saved_model(assets, tmp_path / "base", family, **WIDE)
    republish(tmp_path / "base", settings, change)
    theirs = AutoModelForCausalLM.from_pretrained(
        tmp_path / "base", quantization_config=dequantizing(dequantize=True), dtype=torch.float32
    ).state_dict()
    assert_identical(read(tmp_path / "base"), theirs)
    still = {"lora.rank": 2, "optim.lr": 0, "train.max_steps": 1}
    train(1, "sft", settings_for(assets, "sft", tmp_path / "run", model | still))
    assert_identical(load_plainly(tmp_path / "run/final").state_dict(), theirs)


@pytest.mark.parametrize(("scales", "rows_each"), [((2, 1), 128), ((192, 1), 1), ((), 192), ((1,), 192)])
def test_fp8_scales_by_partial_block_by_row_and_by_tensor(scales, rows_each):
    codes, scales = torch.randn(192, 8).to(torch.float8_e4m3fn), torch.rand(scales)
    ((key, weight),) = dequantized({"a.weight": codes.clone, "a.weight_scale": scales.clone}).items()
    expected = codes.float() * scales.view(-1, 1)[torch.arange(192) // rows_each]
    assert key == "a.weight" and torch.equal(weight(), expected)


def test_other_formats_are_refused_and_codes_are_never_taken_for_values(assets, tmp_path):
    shutil.copytree(assets / "llama", tmp_path / "base")
    republish(tmp_path / "base", {"quant_method": "gptq"}, lambda key, weight: {key: weight})
    with pytest.raises(UserError, match="quantized by gptq"):
        read(tmp_path / "base")
    assert ModelSource(str(tmp_path / "base"), ModelConfig(from_scratch=True)).architecture()
    republish(tmp_path / "base", {"quant_method": "fp8"}, lambda key, w: {key: w.to(torch.float8_e4m3fn)})
    with pytest.raises(UserError, match="stored as torch.float8_e4m3fn with no scales"):
        read(tmp_path / "base")
