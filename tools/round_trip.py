"""The model that goes in comes out: runs at rate 0, whose results must equal their sources."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import megatrain
from tools.shrinking import POSITIONS, shrunken_config

PLANTED = "mtp.planted.weight"
# Each computes in another type than its source has, so that a tensor which passes through training shows it.
CASES: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "full, fp32": (torch.bfloat16, {"precision": "fp32"}),
    "full, bf16": (torch.float32, {"precision": "amp_bf16"}),
    "LoRA, fp32": (torch.bfloat16, {"precision": "fp32", "lora.rank": 2}),
    "LoRA, bf16": (torch.float32, {"precision": "amp_bf16", "lora.rank": 2}),
}


def built_whole(name: str) -> Any:
    """A tiny model of that type with its towers, if it has any."""
    kind = (
        AutoModelForImageTextToText
        if name in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        else AutoModelForCausalLM
    )
    torch.manual_seed(0)
    model = kind.from_config(shrunken_config(name), dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.is_floating_point():  # Some start at zero, which would hide what lies behind them.
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def save_sources(name: str, shared: Path) -> None:
    """One folder in each type, with a tensor and a file that `transformers` knows nothing of."""
    model = built_whole(name)
    for dtype in (torch.float32, torch.bfloat16):
        shutil.copytree(shared / "tokenizer", folder := _source(shared / name, dtype))
        model.to(dtype).save_pretrained(folder)
        tensors = {key: each.clone() for key, each in tensors_in(folder).items()}
        save_file(
            tensors | {PLANTED: torch.randn(3, 5).half()}, folder / "model.safetensors", {"format": "pt"}
        )
        (folder / "LICENSE").write_text("The source's licence.\n")


def run_and_compare(
    name: str, shared: Path, changes: dict[str, Any] | None = None, cases: Iterable[str] = CASES
) -> None:
    """Collective. `save_sources` has made the sources."""
    for index, case in enumerate(cases):
        dtype, own = CASES[case]
        source = _source(shared / name, dtype)
        settings: dict[str, Any] = {
            "model.path": str(source),
            "output_dir": str(shared / name / f"run{index}"),
        }
        settings |= {"data.train": str(shared / "chats.jsonl"), "data.seq_len": POSITIONS}
        settings |= {"train.batch_size": 1, "train.max_steps": 1, "optim.name": "sgd", "optim.lr": 0}
        settings |= {"device": "cpu", "compile": False, "kernels": "plain", "log.tensorboard": False}
        result = megatrain.train("sft", settings | own | (changes or {})).final
        assert result is not None
        assert not (faults := differences(source, result, "lora.rank" in own)), (
            f"{case}: {'; '.join(faults[:3])}"
        )


def differences(source: Path, result: Path, is_all_frozen: bool) -> list[str]:
    before, after = tensors_in(source), tensors_in(result)
    faults = [f"{key} is lost" for key in before.keys() - after.keys()]
    faults += [f"{key} is new" for key in after.keys() - before.keys()]
    faults += [f"{path.name} is lost" for path in source.iterdir() if not (result / path.name).exists()]
    for key in before.keys() & after.keys():
        is_frozen = (
            is_all_frozen or key == PLANTED or any(part in key for part in ("vision", "visual", "audio"))
        )
        if not torch.equal(before[key].double(), after[key].double()):
            faults.append(f"{key} has changed")
        elif after[key].dtype not in (before[key].dtype, *([] if is_frozen else [torch.float32])):
            faults.append(f"{key} has become {after[key].dtype}")
    configs = [transformers.AutoConfig.from_pretrained(each) for each in (source, result)]
    stated = [(each.model_type, each.architectures) for each in configs]
    return sorted(faults) + ([f"the config states {stated[1]}"] if stated[0] != stated[1] else [])


def tensors_in(folder: Path) -> dict[str, torch.Tensor]:
    return {key: each for path in folder.glob("*.safetensors") for key, each in load_file(path).items()}


def _source(folder: Path, dtype: torch.dtype) -> Path:
    return folder / str(dtype).removeprefix("torch.")
