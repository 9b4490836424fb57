"""Every use of transformers' undocumented names: conversions of file keys, and grouped experts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from copy import deepcopy
from functools import partial
from typing import Any
from unittest.mock import patch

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
from transformers.integrations.moe import _default_apply_gate, grouped_mm_experts_forward

LazyTensors = Mapping[str, Callable[[], torch.Tensor]]


def to_module_layout(
    model: PreTrainedModel, stored: LazyTensors, peft_config: Any = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Convert a file's tensors as `from_pretrained` does, one at a time. Unknown keys are left unread.

    With a `peft_config`, they are the factors of the model's adapter.
    """
    steps = get_model_conversion_mapping(model)
    if peft_config:
        from peft.utils.transformers_weight_conversion import build_peft_weight_mapping

        steps = build_peft_weight_mapping(steps, "default", peft_config)
    renamings, converters = _split(steps)
    known, prefix = model.state_dict(), model.base_model_prefix
    pending: dict[str, Any] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, known)
        if name not in known:
            name, pattern = rename_source_key(key, [], [], prefix, known)
        if name in known and pattern is None:
            yield name, stored[key]()
        elif name in known:
            if name not in pending:
                pending[name] = _converter_of(pattern, converters)
            pending[name].add_tensor(name, key, pattern, stored[key])
    for name, converter in pending.items():
        yield from _run(converter, name, model)


def to_file_layout(
    model: PreTrainedModel, names: Iterable[str], tensors: Iterable[tuple[str, torch.Tensor]]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Convert a module's tensors as `save_pretrained` does, as they arrive. `names` says which will."""
    renamings, converters = _split(_backward_steps(model))
    routes = {name: apply_converters(name, converters) for name in names}
    input_counts = Counter(key for key, _ in routes.values())
    arrived: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors:
        key, pattern = routes[name]
        if pattern is None:
            yield apply_renamings(name, renamings), tensor
            continue
        arrived.setdefault(key, {})[name] = tensor
        if len(arrived[key]) == input_counts[key]:
            converter = _converter_of(pattern, converters)
            for source, value in sorted(arrived.pop(key).items(), key=lambda item: dot_natural_key(item[0])):
                converter.add_tensor(key, source, routes[source][1], value)
            yield from (
                (apply_renamings(each, renamings), value) for each, value in _run(converter, key, model)
            )


def converted_together(model: PreTrainedModel, names: Iterable[str]) -> list[list[str]]:
    """The names, in the groups that `to_file_layout` needs whole."""
    converters, groups = _split(_backward_steps(model))[1], defaultdict(list)
    for name in names:
        groups[apply_converters(name, converters)[0]].append(name)
    return list(groups.values())


def _backward_steps(model: PreTrainedModel) -> list[Any]:
    # A prefix that loading strips where it finds one was not necessarily there, so none is added back.
    forward = get_model_conversion_mapping(model, add_legacy=False)
    return [step.reverse_transform() for step in reversed(forward) if not isinstance(step, PrefixChange)]


def run_by_groups(experts: Any) -> None:
    """Give Llama 4's experts the forward pass that all others have."""
    traits = dict.fromkeys(["has_bias", "has_post_expert_norm", "_is_expert_parallel"], False)
    vars(experts).update(traits, has_gate=True, is_transposed=True)
    experts._apply_gate = partial(_default_apply_gate, experts)
    experts.forward = partial(grouped_mm_experts_forward, experts)


def traceable_groups() -> AbstractContextManager[Any]:
    """PyTorch's grouped product takes fake tensors only in bf16. `transformers`' own loop takes any."""
    return patch("transformers.integrations.moe._can_use_grouped_mm", lambda *_: False)


def _split(steps: list[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    return renamings, [step for step in steps if isinstance(step, WeightConverter)]


def _converter_of(pattern: str, converters: list[Any]) -> Any:
    return deepcopy(next(each for each in reversed(converters) if pattern in each.source_patterns))


def _run(converter: Any, target: str, model: PreTrainedModel) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in converter.convert(target, model=model, config=model.config).items():
        yield name, value[0] if isinstance(value, list) else value
