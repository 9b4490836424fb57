"""Whether a hybrid's fused kernels may take a packed micro-batch whole, found by running its own layers."""

import copy
from collections import defaultdict
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from megatrain.kernels.choice import Kernels
from megatrain.kernels.packing import Group, pack_groups
from megatrain.kernels.trials import Operation, Unavailable
from megatrain.models.extending import extend
from megatrain.models.hf.architecture import text_backbone
from megatrain.models.hf.packed_layers import Documents, Recurrent, recurrent_layers
from megatrain.models.language_model import LanguageModel

# Short, so that most tokens would feel a state that leaks; the last crosses the end of a scan's chunk.
_LENGTHS = [5, 1, 9, 3, 14, 2, 7, 12, 6, 21]
# The names under which layers take the documents' bounds, or hand them on to their kernels.
_ARGUMENTS = ("cu_seq_lens_q", "cu_seqlens")


def choose_recurrence(model: LanguageModel, kernels: Kernels, dtype: torch.dtype) -> None:
    """Collective, on a meta model that isn't split yet."""
    kinds: dict[str, list[Any]] = defaultdict(list)
    for layer in recurrent_layers(text_backbone(model.model)):
        extend(layer, Recurrent)
        kinds[_description(layer)].append(layer)
    for layers in kinds.values():
        width = model.model.config.get_text_config().hidden_size
        if model.path.isolation == "hybrid" and _runs_alone(layers[0], width):
            name = kernels.choose(recurrence_operation(kernels.device, dtype, layers[0], width))
            for layer in layers:
                layer.bounds_argument = name if name in _ARGUMENTS else None


def recurrence_operation(device: torch.device, dtype: torch.dtype, layer: nn.Module, width: int) -> Operation:
    shapes = {name: each.shape for name, each in layer.named_parameters()}

    def example() -> list[Tensor]:
        # The weights are one vector, since some have gradients so small that rounding alone would fail them.
        weights = torch.cat([_weight(name, shape).flatten() for name, shape in shapes.items()])
        return [
            each.to(device, dtype).requires_grad_()
            for each in (torch.randn(1, sum(_LENGTHS), width), weights)
        ]

    def call(hidden_BTE: Tensor, weights: Tensor, **state: Any) -> Tensor:
        twin, parts = copy.deepcopy(layer).eval(), weights.split([each.numel() for each in shapes.values()])
        vars(twin).update(state)
        named = {name: part.view(shapes[name]).clone() for name, part in zip(shapes, parts, strict=True)}
        return functional_call(twin, named, hidden_BTE)

    def run(argument: str | None, hidden_BTE: Tensor, weights: Tensor) -> Tensor:
        ids = [np.zeros(length, np.int64) for length in _LENGTHS]
        documents = Documents.of(pack_groups([Group(each, [each[:0]]) for each in ids], device, False))
        return call(hidden_BTE, weights, training=True, bounds_argument=argument, current=[documents])

    def reference(hidden_BTE: Tensor, weights: Tensor) -> Tensor:
        """Each document is a row of its own, on the CPU, where `transformers` calls no kernel."""
        rows = nn.utils.rnn.pad_sequence(list(hidden_BTE[0].cpu().split(_LENGTHS)), batch_first=True)
        outputs = call(rows, weights.cpu(), current=[None])
        return torch.cat([row[:length] for row, length in zip(outputs, _LENGTHS, strict=True)])[None].to(
            device
        )

    missing = _missing(layer, device)
    return Operation(
        "recurrence",
        {name: missing or partial(run, name) for name in _ARGUMENTS} | {"by_document": partial(run, None)},
        reference,
        example,
        _description(layer),
        dtype,
        is_small=True,  # One call for all documents needs no timing against one for each length.
        tolerance=8
        * torch.finfo(torch.bfloat16).eps,  # A layer rounds many times, and a leak shows as far more.
        plain="by_document",
        libraries=["transformers", "causal-conv1d", "mamba-ssm", "fla-core"],
    )


def _missing(layer: nn.Module, device: torch.device) -> Unavailable | None:
    if device.type != "cuda":
        return Unavailable("needs a GPU")
    packages = {"causal_conv1d": "causal-conv1d"}
    if any("A_log" in name for name, _ in layer.named_parameters()):
        packages |= {"mamba_ssm": "mamba-ssm"} if hasattr(layer, "D") else {"fla": "flash-linear-attention"}
    if absent := [package for module, package in packages.items() if find_spec(module) is None]:
        return Unavailable("is not installed", f"pip install --no-build-isolation {' '.join(absent)}")
    return None


def _weight(name: str, shape: torch.Size) -> Tensor:
    noise = torch.randn(shape)
    if "A_log" in name:  # A state that decays slowly is still there at the next document's start.
        return noise / 4 - 3
    return noise * shape[-1] ** -0.5 if len(shape) > 1 else 1 + noise / 8


def _description(layer: nn.Module) -> str:
    return f"{type(layer).__name__} of {sum(each.numel() for each in layer.parameters()):,} parameters"


def _runs_alone(layer: nn.Module, width: int) -> bool:
    """Some take further inputs from their block, and so can't be tried by themselves."""
    twin = copy.deepcopy(layer).to("meta", torch.float32).eval()
    vars(twin)["current"] = [None]
    try:
        twin(torch.empty(1, 2, width, device="meta"))
    except (TypeError, RuntimeError):
        return False
    return True
