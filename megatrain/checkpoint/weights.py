"""The whole model of a checkpoint, as a stream of tensors: what export and averaging start from."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from megatrain.checkpoint.adapters import ADAPTER_CONFIG, Adapter, Merge, base_files
from megatrain.checkpoint.reader import Checkpoint, describe_differences
from megatrain.errors import UserError
from megatrain.models.hf.architecture import empty_model
from megatrain.models.hf.weight_files import tensor_shapes


@dataclass
class ModelWeights:
    model: PreTrainedModel | None
    """On the meta device. None for a model whose code is the user's own, which keeps its names."""
    shapes: dict[str, tuple[int, ...]]
    read: Callable[[Collection[str]], Iterable[tuple[str, torch.Tensor]]]
    """Gives the tensors of these names, and reads little of the others."""
    files: dict[str, bytes]
    dtype: torch.dtype
    """The type that the model was trained in."""

    @classmethod
    def of(
        cls,
        checkpoint: Checkpoint,
        trust_remote_code: bool = False,
        allow_pickle: bool = False,
        adapter: Adapter | None = None,
    ) -> "ModelWeights":
        """`adapter` stands in for the checkpoint's own."""
        shapes, files = checkpoint.weight_shapes(), checkpoint.model_files()
        if not shapes:
            raise UserError(f"{checkpoint.path} holds no model weights")
        dtype = _commonest_float(checkpoint)
        if not checkpoint.state.get("base"):

            def read(names: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
                return ((name, checkpoint.read(f"model/{name}")) for name in shapes if name in names)

            return cls(_matching_model(checkpoint, files), shapes, read, files, dtype)
        model = empty_model(checkpoint.model_folder(), trust_remote_code=trust_remote_code)
        merge = Merge(adapter or Adapter.of(checkpoint), model)
        del files[ADAPTER_CONFIG]
        return cls.merged(merge, base_files(checkpoint, allow_pickle), files, dtype)

    @classmethod
    def merged(
        cls, merge: Merge, base: list[Path], files: dict[str, bytes], dtype: torch.dtype
    ) -> "ModelWeights":
        tensors = merge.model.state_dict()
        shapes = {name: tuple(tensors[name].shape) for name in merge.names}
        weights = cls(merge.model, shapes, partial(merge.tensors, base), files, dtype)
        if merge.is_untied:
            text = json.loads(files["config.json"]).get("text_config") or {}
            untied = {"tie_word_embeddings": False}
            weights.change_config(**untied, **({"text_config": text | untied} if text else {}))
        return weights

    def in_dtype(
        self, dtype: torch.dtype | None = None, names: Collection[str] | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        tensors = self.read(self.shapes if names is None else names)
        if self.model is None:
            return cast_floats(tensors, dtype, set())
        # Buffers, such as a router's bias, keep their precision in a 16-bit model.
        buffers = {name for name, _ in self.model.named_buffers()}
        return cast_floats(tensors, dtype or self.dtype, buffers)

    def change_config(self, **changes: Any) -> None:
        if "config.json" in self.files:
            config = {**json.loads(self.files["config.json"]), **changes}
            self.files["config.json"] = json.dumps(config, indent=2).encode() + b"\n"


def cast_floats(
    tensors: Iterable[tuple[str, torch.Tensor]], dtype: torch.dtype | None, exempt: set[str]
) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in tensors:
        if dtype is None or name in exempt or not tensor.is_floating_point():
            yield name, tensor
            continue
        cast = tensor.to(dtype)
        if dtype == torch.float16 and cast.isinf().any() and not tensor.isinf().any():
            raise UserError(f"{name} has values too large for fp16; export with --dtype bf16")
        yield name, cast


def _commonest_float(checkpoint: Checkpoint) -> torch.dtype:
    dtypes = (checkpoint.dtype_of(f"model/{name}") for name in checkpoint.weight_shapes())
    counts = Counter(dtype for dtype in dtypes if dtype.is_floating_point)
    return counts.most_common(1)[0][0] if counts else torch.float32


def _matching_model(checkpoint: Checkpoint, files: dict[str, bytes]) -> PreTrainedModel | None:
    if "config.json" not in files:
        return None
    try:
        model = empty_model(checkpoint.model_folder())
        stored = checkpoint.weight_shapes()
        if differences := describe_differences(
            stored, "the checkpoint", tensor_shapes(model), "the architecture"
        ):
            raise UserError(f"the weights in {checkpoint.path} don't fit its config.json:\n{differences}")
    except UserError:
        # transformers converts nothing for a model that brings its own code, so that code needn't run.
        if "auto_map" in json.loads(files["config.json"]):
            return None
        raise
    return model
