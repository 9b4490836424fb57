"""Every use of transformers' undocumented names: the conversions between file keys and module names."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    apply_converters,
    apply_renamings,
    dot_natural_key,
    rename_source_key,
)

LazyTensors = Mapping[str, Callable[[], torch.Tensor]]


def to_module_layout(model: PreTrainedModel, stored: LazyTensors) -> Iterator[tuple[str, torch.Tensor]]:
    """Convert a file's tensors as `from_pretrained` does, one at a time. Unknown keys are left unread."""
    renamings, converters = _split(get_model_conversion_mapping(model))
    known, prefix = model.state_dict(), model.base_model_prefix
    pending: dict[str, Any] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, known)
        if name not in known:
            name, pattern = rename_source_key(key, [], [], prefix, known)
        if name in known and pattern is None:
            yield name, stored[key]()
        elif name in known:
            _converter_for(name, pattern, converters, pending).add_tensor(name, key, pattern, stored[key])
    yield from _run(model, pending)


def to_file_layout(model: PreTrainedModel, tensors: LazyTensors) -> Iterator[tuple[str, torch.Tensor]]:
    """Convert a module's tensors as `save_pretrained` does, one at a time."""
    # A prefix that loading strips where it finds one was not necessarily there, so none is added back.
    forward = get_model_conversion_mapping(model, add_legacy=False)
    backward = [step.reverse_transform() for step in reversed(forward) if not isinstance(step, PrefixChange)]
    renamings, converters = _split(backward)
    pending: dict[str, Any] = {}
    for name in sorted(tensors, key=dot_natural_key):
        key, pattern = apply_converters(name, converters)
        if pattern is None:
            yield apply_renamings(name, renamings), tensors[name]()
        else:
            _converter_for(key, pattern, converters, pending).add_tensor(key, name, pattern, tensors[name])
    for key, tensor in _run(model, pending):
        yield apply_renamings(key, renamings), tensor


def _split(steps: list[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    return renamings, [step for step in steps if isinstance(step, WeightConverter)]


def _converter_for(target: str, pattern: str, converters: list[Any], pending: dict[str, Any]) -> Any:
    if target not in pending:
        pending[target] = deepcopy(next(each for each in converters if pattern in each.source_patterns))
    return pending[target]


def _run(model: PreTrainedModel, pending: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for target, converter in pending.items():
        for name, value in converter.convert(target, model=model, config=model.config).items():
            yield name, value[0] if isinstance(value, list) else value
