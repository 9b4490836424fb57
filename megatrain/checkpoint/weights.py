"""The whole model of a checkpoint, under the module's names or under the keys of its source's files."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from megatrain.checkpoint.adapters import ADAPTER_CONFIG, Adapter, Merge, base_files
from megatrain.checkpoint.carried import SOURCE_TABLE, Table, carried_in, table_of
from megatrain.checkpoint.reader import Checkpoint, describe_differences
from megatrain.errors import UserError
from megatrain.models.hf.architecture import empty_model, read_architecture
from megatrain.models.hf.file_layout import FileLayout, dropped_keys, owner_names
from megatrain.models.hf.internals import LazyTensors, Route, find_routes, to_file_layout
from megatrain.models.hf.mtp import add_layers, copied_tables, depth_of, prediction_layers, with_layers_of
from megatrain.models.hf.mtp_layouts import layout_of
from megatrain.models.hf.weight_files import stored_tensors, tensor_shapes
from megatrain.models.unrounded import unrounded_names


@dataclass
class ModelWeights:
    model: PreTrainedModel | None
    """The meta model, or None for a model whose code is the user's own, which keeps its names."""
    shapes: dict[str, tuple[int, ...]]
    read_trained: Callable[[str], Tensor]
    """It gives a tensor as training left it, which may have rounded or widened one that didn't train."""
    files: dict[str, bytes]
    dtype: torch.dtype
    """The type of the master weights."""
    table: Table
    """The keys of the source's files. It is empty if the run began from random weights."""
    originals: LazyTensors
    """The source's own values by those keys, of at least all that training didn't hold exactly."""

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, trust_remote_code: bool = False, allow_pickle: bool = False
    ) -> "ModelWeights":
        shapes, files = checkpoint.weight_shapes(), checkpoint.model_files()
        if not shapes:
            raise UserError(f"{checkpoint.path} holds no model weights")
        if checkpoint.state.get("base"):
            model = empty_model(checkpoint.model_folder(), trust_remote_code=trust_remote_code)
            merge = Merge(Adapter.of(checkpoint), model)
            del files[ADAPTER_CONFIG]
            weights = cls.merged(merge, base := base_files(checkpoint, allow_pickle), files)
            if overrides := checkpoint.state.get("config", {}).get("model", {}).get("overrides"):
                whole = read_architecture(str(base[0].parent), None, trust_remote_code)
                for key in dropped_keys(whole, overrides, weights.table, trust_remote_code):
                    del weights.table[key]
            return weights
        model, table = _matching_model(checkpoint, files), json.loads(files.pop(SOURCE_TABLE, "{}"))

        def read(name: str) -> Tensor:
            return checkpoint.read(f"model/{name}")

        rounded = shapes.keys() - (unrounded_names(model) if model else set())
        dtypes = [checkpoint.dtype_of(f"model/{name}") for name in rounded]
        floats = [each for each in dtypes if each.is_floating_point]
        dtype = max(floats, key=lambda each: each.itemsize, default=torch.float32)
        return cls(model, shapes, read, files, dtype, table, carried_in(checkpoint))

    @classmethod
    def in_files(cls, model: Any, paths: list[Path], files: dict[str, bytes]) -> "ModelWeights":
        layout = FileLayout(model, stored_tensors(paths))
        shapes = {name: shape for name, shape in tensor_shapes(model).items() if name in layout}
        return cls(model, shapes, layout.read, files, torch.float32, table_of(layout), layout.stored)

    @classmethod
    def merged(cls, merge: Merge, base: list[Path], files: dict[str, bytes]) -> "ModelWeights":
        """Adapted weights are in fp32, since 16 bits would round much of an adapter away."""
        weights = cls.in_files(merge.model, base, files)
        weights.shapes, weights.read_trained = merge.shapes, partial(merge.weight, weights._original_layout)
        if merge.is_untied:
            weights.change_config(tie_word_embeddings=False)
        return weights

    def with_prediction_layers(self, count: int) -> "ModelWeights":
        """The same weights, where the model holds so many such layers if they were only carried along."""
        if not (self.model and layout_of(self.model.config)) or count <= len(prediction_layers(self.model)):
            return self
        carried = FileLayout(model := add_layers(self.model, count), self.originals)
        shapes = {name: shape for name, shape in tensor_shapes(model).items() if depth_of(name)}
        added = {name: shapes[name] for name in shapes if name in carried and name not in self.shapes}

        def read(name: str) -> Tensor:
            return carried.read(name) if name in added else self.read_trained(name)

        return replace(self, shapes=self.shapes | added, read_trained=read)

    def read(self, name: str) -> Tensor:
        """If training left a tensor as it was loaded, this is the source's own, in the source's type."""
        trained = self.read_trained(name)
        if not self.is_carried(name):
            return trained
        original = self._original_layout.read(name) if self.model else self.originals[name]()
        # An earlier launch in another precision may have rounded it.
        held = (original.to(dtype).to(trained) for dtype in (original.dtype, torch.bfloat16, torch.float16))
        return original if any(torch.equal(each, trained) for each in held) else trained

    def is_carried(self, name: str) -> bool:
        """Whether `read` may give another value than the one that training stored."""
        return name in (self._original_layout if self.model else self.originals)

    @cached_property
    def _original_layout(self) -> FileLayout:
        assert self.model is not None
        return FileLayout(self.model, self.originals)

    @cached_property
    def _owners(self) -> dict[str, str]:
        """A source may store both sides of a tie, and a checkpoint has only the first."""
        return (owner_names(self.model) if self.model else {}) | {name: name for name in self.shapes}

    @cached_property
    def routes(self) -> list[Route]:
        """The source's keys, and then those that `save_pretrained` would give to what the source lacks."""
        if self.model is None:
            routes = [Route([key], []) for key in self.originals if key not in self.shapes]
        else:
            routes = [
                route
                for route in find_routes(self.model, self.table)
                if route.names or route.keys[0] in self.originals
            ]
            new = self._without_route(routes)
            empty = ((name, torch.empty(self.shapes[name], device="meta")) for name in new)
            keys = [key for key, _ in to_file_layout(self.model, new, empty)]
            routes += [route for route in find_routes(self.model, keys) if route.names]
            routes = [route for route in routes if route.names or route.keys[0] not in self.shapes]
            copies = copied_tables(self.model, self.table)
            routes = [route for route in routes if route.keys[0] not in copies]
            routes += [Route([key], [name]) for key, name in copies.items()]
        return routes + [Route([name], [name]) for name in self._without_route(routes)]

    def _without_route(self, routes: list[Route]) -> list[str]:
        routed = {self._owners[name] for route in routes for name in route.names}
        return [name for name in self.shapes if name not in routed]

    def stored(self, dtype: torch.dtype | None = None) -> LazyTensors:
        """The tensors of an export, by their keys. `dtype` applies to those that loading would cast."""
        unrounded = unrounded_names(self.model) if self.model else set()

        @lru_cache(1)
        def convert(route: Route) -> dict[str, Tensor]:
            tensors = {
                name: cast(name, self.read(self._owners[name]), None if name in unrounded else dtype)
                for name in route.names
            }
            # A conversion may cast a tensor or cut off its padding, so an unchanged one isn't converted back.
            if not tensors or (route.converter and dtype is None and self._are_original(route, tensors)):
                return {key: self.originals[key]() for key in route.keys}
            return route.to_file(self.model, tensors)

        def read(route: Route, key: str) -> Tensor:
            tensor, shape = convert(route)[key], self.table.get(key)
            # Loading takes some stacks of experts either way round.
            return tensor.mT if shape and list(tensor.shape) != shape == list(tensor.mT.shape) else tensor

        return {key: partial(read, route, key) for route in self.routes for key in route.keys}

    def _are_original(self, route: Route, tensors: dict[str, Tensor]) -> bool:
        return all(key in self.originals for key in route.keys) and all(
            torch.equal(self._original_layout.read(name), tensor) for name, tensor in tensors.items()
        )

    def change_config(self, **changes: Any) -> None:
        """Parts of the model have configs of their own, which change too if they state such a key."""
        if "config.json" in self.files:
            config = json.loads(self.files["config.json"]) | changes
            for name, part in config.items():
                if isinstance(part, dict):
                    part |= {key: changes[key] for key in changes if key in part or name == "text_config"}
            self.files["config.json"] = json.dumps(config, indent=2).encode() + b"\n"


def cast(name: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None or not tensor.is_floating_point():
        return tensor
    rounded = tensor.to(dtype)
    if dtype == torch.float16 and rounded.isinf().any() and not tensor.isinf().any():
        raise UserError(f"{name} has values too large for fp16; export with --dtype bf16")
    return rounded


def _matching_model(checkpoint: Checkpoint, files: dict[str, bytes]) -> PreTrainedModel | None:
    if "config.json" not in files:
        return None
    try:
        model = with_layers_of(empty_model(checkpoint.model_folder()), checkpoint.weight_shapes())
        expected = tensor_shapes(model)
        # A task may have added parameters of its own.
        stored = {name: shape for name, shape in checkpoint.weight_shapes().items() if name in expected}
        if differences := describe_differences(stored, "the checkpoint", expected, "the architecture"):
            raise UserError(f"the weights in {checkpoint.path} don't fit its config.json:\n{differences}")
    except UserError:
        # transformers converts nothing for a model that brings its own code, so that code needn't run.
        if "auto_map" in json.loads(files["config.json"]):
            return None
        raise
    return model
