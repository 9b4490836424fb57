"""Writing a checkpoint as a Hugging Face folder."""

import json
import math
import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain, pairwise
from pathlib import Path

import torch

from megatrain.checkpoint.adapters import ADAPTER_CONFIG, NF4_BASE, TRAINED_CONFIG, peft_config, peft_tensors
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.tensor_files import write_safetensors
from megatrain.checkpoint.weights import ModelWeights, cast
from megatrain.checkpoint.writer import in_batches
from megatrain.data.tokenizer.portable import with_portable_model
from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError
from megatrain.io.owned import aside_of, written_aside
from megatrain.io.shared_folder import ranks_sharing
from megatrain.io.storage import Folder, storage_errors
from megatrain.models.hf.experts import BIAS_NAMES
from megatrain.models.hf.mtp import depth_of
from megatrain.models.hf.weight_files import ADAPTER_FILE, MTP_ADAPTER_FILE

SHARD_BYTES = 2 * 10**9
EXPORT_DTYPES = {
    **dict.fromkeys(("fp32", "float32"), torch.float32),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
}
_MOST_WRITERS = 256

_Part = tuple[str, dict[str, int]]
"""A file that has yet to be numbered, and the bytes of each tensor in it."""


def export_checkpoint(
    checkpoint: Checkpoint,
    out: Path,
    dtype: str | None = None,
    *,
    adapter: bool = False,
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
    with written_aside(Path(out)) as aside:
        folder = Folder.at(aside)
        if adapter:
            for name, data in _write_adapter(checkpoint, folder, target).items():
                folder.write(name, [data])
        else:
            write_model(
                ModelWeights.of(checkpoint, trust_remote_code, allow_pickle), folder, target, shard_bytes
            )


def write_model(weights: ModelWeights, folder: Folder, dtype: torch.dtype | None, shard_bytes: int) -> None:
    """Write a model's files from one process, which holds one file's tensors at a time."""
    keys = [key for route in weights.routes for key in route.keys]
    _complete(weights, folder, dtype, _write_parts(weights, keys, folder, 0, dtype, shard_bytes))


def export_together(
    open_weights: Callable[[], ModelWeights], out: Path, ranks: Ranks, is_wanted: bool
) -> None:
    """Collective. The ranks that share a folder divide its files, and replace what is there.

    `is_wanted` counts on the first rank of those that share one.
    """
    sharing = ranks_sharing(out.parent, ranks)[:_MOST_WRITERS]
    wanted, token = ranks.gather_integers([is_wanted])[sharing[0]][0], ranks.broadcast(secrets.token_hex(4))
    writer = sharing.index(ranks.rank) if wanted and ranks.rank in sharing else None
    with ExitStack() as stack:
        with ranks.patiently():
            if writer == 0:
                stack.enter_context(written_aside(out, replace=True, token=token))
        folder = Folder.at(aside_of(out, token))
        with ranks.patiently(), storage_errors(f"write {out}"):
            if writer is not None:
                weights = open_weights()
                shares = _shares(weights, len(sharing), SHARD_BYTES)
                for keys in shares[writer : writer + 1]:
                    parts = _write_parts(weights, keys, folder, writer, None, SHARD_BYTES)
                    folder.write(f"{writer}.parts", [json.dumps(parts).encode()])
        with ranks.patiently(), storage_errors(f"write {out}"):
            if writer == 0:
                lists = [Path(folder.inner, f"{each}.parts") for each in range(len(shares))]
                _complete(
                    weights, folder, None, [part for path in lists for part in json.loads(path.read_bytes())]
                )
                for path in lists:
                    path.unlink()
                stack.close()


def _shares(weights: ModelWeights, writers: int, shard_bytes: int) -> list[list[str]]:
    """Each writer's keys, about whole files of them. A small model needs only the first writer."""
    files: list[list[str]] = [[]]
    size = 0
    for route in weights.routes:
        more = sum(math.prod(weights.shapes.get(name, ())) for name in route.names) * weights.dtype.itemsize
        if files[-1] and size + more > shard_bytes:
            files, size = [*files, []], 0
        files[-1] += route.keys
        size += more
    count = min(writers, len(files))
    bounds = [len(files) * each // count for each in range(count + 1)]
    return [list(chain(*files[first:end])) for first, end in pairwise(bounds)]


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
    tensors = {
        key: cast(key, tensor, None if key.endswith(BIAS_NAMES) else dtype)
        for key, tensor in peft_tensors(checkpoint)
    }
    if further := {key: tensors.pop(key) for key in list(tensors) if depth_of(key)}:
        write_safetensors(folder, MTP_ADAPTER_FILE, further)
    write_safetensors(folder, ADAPTER_FILE, tensors)
    return files


def _write_parts(
    weights: ModelWeights,
    keys: list[str],
    folder: Folder,
    writer: int,
    dtype: torch.dtype | None,
    shard_bytes: int,
) -> list[_Part]:
    stored, parts = weights.stored(dtype), []
    # Copied, as each of a source's tensors would keep a mapping of its whole file.
    tensors = ((key, stored[key]().clone()) for key in keys)
    for number, batch in enumerate(in_batches(tensors, shard_bytes)):
        write_safetensors(folder, f"{writer}-{number}.part", batch)
        parts.append((f"{writer}-{number}.part", {key: tensor.nbytes for key, tensor in batch.items()}))
    return parts


def _complete(weights: ModelWeights, folder: Folder, dtype: torch.dtype | None, parts: list[_Part]) -> None:
    # The files' names hold their count, which is known only now.
    count, weight_map = len(parts), {}
    for index, (part, sizes) in enumerate(parts):
        name = "model.safetensors" if count == 1 else f"model-{index + 1:05d}-of-{count:05d}.safetensors"
        os.rename(Path(folder.inner, part), Path(folder.inner, name))
        weight_map.update(dict.fromkeys(sizes, name))
    if count > 1:
        total_bytes = sum(sum(sizes.values()) for _, sizes in parts)
        content = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        folder.write("model.safetensors.index.json", [json.dumps(content, indent=2).encode()])
    weights.change_config(dtype=str(dtype or weights.dtype).removeprefix("torch."))
    for name, data in with_portable_model(weights.files).items():
        folder.write(name, [data])
