"""The whole model of a checkpoint, as a stream of tensors: what export and averaging start from."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from megatrain.checkpoint.adapters import ADAPTER_CONFIG, MergedWeights
from megatrain.checkpoint.reader import Checkpoint, describe_differences
from megatrain.errors import UserError
from megatrain.models.hf.architecture import empty_model
from megatrain.models.hf.weight_files import tensor_shapes


@dataclass
class ModelWeights:
    model: PreTrainedModel | None
    """On the meta device. None for a model whose code is the user's own, which keeps its names."""
    names: list[str]
    tensors: Iterable[tuple[str, torch.Tensor]]
    files: dict[str, bytes]
    dtype: torch.dtype
    """The type that the model was trained in."""

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, trust_remote_code: bool = False, allow_pickle: bool = False
    ) -> "ModelWeights":
        shapes, files = checkpoint.weight_shapes(), checkpoint.model_files()
        if not shapes:
            raise UserError(f"{checkpoint.path} holds no model weights")
        dtype = _commonest_float(checkpoint)
        if not checkpoint.state.get("base"):
            tensors = ((name, checkpoint.read(f"model/{name}")) for name in shapes)
            return cls(_matching_model(checkpoint, files), list(shapes), tensors, files, dtype)
        model = empty_model(checkpoint.model_folder(), trust_remote_code=trust_remote_code)
        merged = MergedWeights(checkpoint, model, allow_pickle)
        del files[ADAPTER_CONFIG]
        weights = cls(model, merged.names, merged, files, dtype)
        if merged.is_untied:
            weights.change_config(tie_word_embeddings=False)
        return weights

    def change_config(self, **changes: Any) -> None:
        if "config.json" in self.files:
            config = {**json.loads(self.files["config.json"]), **changes}
            self.files["config.json"] = json.dumps(config, indent=2).encode() + b"\n"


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
