"""Writing a checkpoint as a Hugging Face folder."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

import torch

from megatrain.checkpoint.adapters import ADAPTER_CONFIG, NF4_BASE, TRAINED_CONFIG, peft_config, peft_tensors
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.tensor_files import write_safetensors
from megatrain.checkpoint.weights import ModelWeights, cast_floats
from megatrain.checkpoint.writer import in_batches, written_aside
from megatrain.data.tokenizer.portable import with_portable_model
from megatrain.errors import UserError
from megatrain.io.storage import Folder
from megatrain.models.hf.internals import to_file_layout
from megatrain.models.hf.weight_files import ADAPTER_FILE

SHARD_BYTES = 2 * 10**9
EXPORT_DTYPES = {
    **dict.fromkeys(("fp32", "float32"), torch.float32),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
}


def export_checkpoint(
    checkpoint: Checkpoint,
    out: Path,
    dtype: str | None = None,
    *,
    adapter: bool = False,
    replace: bool = False,
    shard_bytes: int = SHARD_BYTES,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> None:
    """Export in `dtype`, or as stored. The last two options matter only for merging adapters into a base."""
    if dtype is not None and dtype not in EXPORT_DTYPES:
        raise UserError(f"can't export in {dtype!r}; --dtype takes fp32, bf16 or fp16")
    if adapter and not checkpoint.state.get("base"):
        raise UserError(f"{checkpoint.path} was not trained with LoRA, so it has no adapter; drop --adapter")
    target = EXPORT_DTYPES[dtype] if dtype else None
    with written_aside(Path(out), replace) as aside:
        folder = Folder.at(aside)
        if adapter:
            files = _write_adapter(checkpoint, folder, target)
        else:
            weights = ModelWeights.of(checkpoint, trust_remote_code, allow_pickle)
            files = _write_model(weights, folder, target, shard_bytes)
        for name, data in files.items():
            folder.write(name, [data])


def export_weights(weights: ModelWeights, out: Path) -> None:
    """In their own type, replacing what is there."""
    with written_aside(out, replace=True) as aside:
        folder = Folder.at(aside)
        for name, data in _write_model(weights, folder, None, SHARD_BYTES).items():
            folder.write(name, [data])


def _write_adapter(checkpoint: Checkpoint, folder: Folder, dtype: torch.dtype | None) -> dict[str, bytes]:
    files = {
        **checkpoint.model_files(),
        ADAPTER_CONFIG: json.dumps(peft_config(checkpoint), indent=2).encode(),
    }
    # With a config.json beside it, transformers would take the folder for a whole model.
    if config := files.pop("config.json", None):
        if checkpoint.state["base"].get("quantize"):
            config = json.dumps(json.loads(config) | {"quantization_config": NF4_BASE}, indent=2).encode()
        files[TRAINED_CONFIG] = config
    write_safetensors(folder, ADAPTER_FILE, dict(cast_floats(peft_tensors(checkpoint), dtype, set())))
    return files


def _write_model(
    weights: ModelWeights, folder: Folder, dtype: torch.dtype | None, shard_bytes: int
) -> dict[str, bytes]:
    weights.change_config(dtype=str(dtype or weights.dtype).removeprefix("torch."))
    tensors = weights.in_dtype(dtype)
    if weights.model is not None:
        tensors = to_file_layout(weights.model, weights.names, tensors)
    _write_shards(folder, tensors, shard_bytes)
    return with_portable_model(weights.files)


def _write_shards(folder: Folder, tensors: Iterable[tuple[str, torch.Tensor]], shard_bytes: int) -> None:
    shards: list[list[str]] = []
    total_bytes = 0
    for batch in in_batches(tensors, shard_bytes):
        write_safetensors(folder, f"{len(shards)}.part", batch)
        shards.append(list(batch))
        total_bytes += sum(tensor.nbytes for tensor in batch.values())
    # The files' names hold their count, which is known only now.
    count, weight_map = len(shards), {}
    for index, keys in enumerate(shards):
        name = "model.safetensors" if count == 1 else f"model-{index + 1:05d}-of-{count:05d}.safetensors"
        os.rename(Path(folder.inner, f"{index}.part"), Path(folder.inner, name))
        weight_map.update(dict.fromkeys(keys, name))
    if count > 1:
        content = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        folder.write("model.safetensors.index.json", [json.dumps(content, indent=2).encode()])
