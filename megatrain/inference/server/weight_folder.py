"""The policy's weights as a Hugging Face or peft folder, of which each rank writes a part."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from megatrain.checkpoint.adapters import ADAPTER_CONFIG, peft_key
from megatrain.checkpoint.tensor_files import write_safetensors
from megatrain.engines.engine import Engine
from megatrain.errors import UserError, listed
from megatrain.inference.server.client import LORA_RANKS, AdapterFormat
from megatrain.io.storage import Folder, storage_errors
from megatrain.models.hf.internals import to_file_layout
from megatrain.models.hf.weight_files import ADAPTER_FILE
from megatrain.models.lora import is_adapter
from megatrain.models.spec import persistent_buffers


def _format_of(settings: dict[str, Any]) -> AdapterFormat:
    rank = max([settings["r"], *(settings.get("rank_pattern") or {}).values()])
    if rank > LORA_RANKS[-1]:
        raise UserError(
            f"lora.rank: this adapter's rank reaches {rank}, and vLLM serves up to {LORA_RANKS[-1]}"
        )
    return AdapterFormat(rank, bool(settings.get("target_parameters")))


class WeightWriter:
    def __init__(self, engine: Engine, meta_model: PreTrainedModel, files: dict[str, bytes]) -> None:
        """`meta_model` is whole, with its adapters, and `files` are its config's."""
        self._engine, self._model, self._ranks = engine, meta_model, engine.mesh.world
        self.is_adapter = ADAPTER_CONFIG in files
        wanted = ADAPTER_CONFIG if self.is_adapter else "config.json"
        self._files = {wanted: files[wanted]}
        self.adapter = _format_of(json.loads(files[wanted])) if self.is_adapter else None
        whole = [
            name
            for name, each in meta_model.named_parameters()
            if each.requires_grad and not is_adapter(name)
        ]
        if self.is_adapter and whole:
            raise UserError(
                f"rl.server takes an adapter alone, but this run also trains {listed(whole)} for the "
                "template's new tokens; run sft first"
            )

    def write(self, path: Path) -> None:
        """Collective."""
        ranks, folder = self._ranks, Folder.at(path)
        count = 1 if self.is_adapter else ranks.size  # An adapter is one file.
        sizes, owners, own = [0] * count, {}, {}
        for name, tensor in self._tensors():
            owners[name] = sizes.index(min(sizes))
            sizes[owners[name]] += tensor.nbytes
            if owners[name] == ranks.rank:
                own[name] = tensor.detach().cpu().contiguous()
        names = (
            [ADAPTER_FILE] if self.is_adapter else [f"model-{rank:05d}.safetensors" for rank in range(count)]
        )
        files = dict(self._files)
        if not self.is_adapter:
            index = {"metadata": {}, "weight_map": {name: names[rank] for name, rank in owners.items()}}
            files["model.safetensors.index.json"] = json.dumps(index).encode()
        with ranks.patiently(), storage_errors(f"write the servers' weights to {path}"):
            path.mkdir(parents=True, exist_ok=True)
            if own:
                write_safetensors(folder, names[ranks.rank], own)
            for name, content in files.items() if ranks.is_first else ():
                folder.write(name, [content])

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        weights = self._engine.whole_weights()
        if self.is_adapter:
            return ((peft_key(name), tensor) for name, tensor in weights if is_adapter(name))
        buffers = persistent_buffers(self._engine.module)
        names = [*(name for name, _ in self._model.named_parameters()), *buffers]
        return to_file_layout(self._model, names, chain(weights, buffers.items()))
