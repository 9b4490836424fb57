"""What each parameter of a `transformers` model does, found by running the model on a few tokens."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from megatrain.errors import UserError
from megatrain.models.extending import replacing
from megatrain.models.hf.architecture import base_model, find_blocks, text_backbone
from megatrain.models.hf.cheap_weights import cheap_weights, running_on
from megatrain.models.hf.mtp import prediction_layers, run_with_layers
from megatrain.models.language_model import logit_scale

Kind = Literal["table", "matrix", "readout", "vector"]
Call = tuple[tuple[Any, ...], dict[str, Any]]

_COPIES = ("_to_copy", "clone", "index", "index_select", "_unsafe_view")


@dataclass(frozen=True)
class Role:
    kind: Kind
    """A table's rows are looked up. A matrix maps features to features, and a readout maps them to a fixed
    number of scores, as the output layer, a router and the projection to a Mamba-1 layer's state do.
    A vector acts on each feature by itself."""
    in_block: bool = False
    ends_branch: bool = False
    """Nothing with parameters comes between it and the residual stream."""
    scales_logits: bool = False
    """It is in the last norm, and the output layer is tied to the embeddings."""
    multiplier: float = 1.0
    """The factor that the model's own forward pass applies to what it gives."""
    zero: float = 0.0
    """The stored value that acts as zero, which is -1 in a norm that stores its gain less 1."""
    feature_rows: int = 0
    """So many of a readout's first rows give features instead, as those for Mamba-1's time step do."""


def find_roles(model: Any, device: torch.device) -> dict[str, Role]:
    """The roles in a meta model. A parameter that text doesn't pass through has none."""
    with torch.no_grad(), running_on(model, cheap_weights(model, device), device):
        try:
            roles = _roles(model, device)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise _refusal(model, f"its layers can't be run one by one ({error})") from error
        return {name: roles[each] for name, each in model.named_parameters() if each in roles}


def _roles(model: Any, device: torch.device) -> dict[Tensor, Role]:
    backbone: Any = text_backbone(model)
    blocks, table = find_blocks(backbone), model.get_input_embeddings().weight
    ids = torch.arange(len(table) // 2, len(table), device=device)[None, :8]
    with _Uses(model.parameters()) as uses:
        calls = _calls(model, ids)
    if not blocks or not calls.keys() >= set(blocks) or uses.kinds.get(table) != "table":
        raise _refusal(model, "it has no table of embeddings followed by a list of blocks")
    kinds, further = uses.kinds, list[Any](prediction_layers(model))
    if further:  # In a pass of their own, so that the order in `uses` stays that of the model itself.
        with _Uses(model.mtp.parameters()) as further_uses:
            calls = _calls(model, ids, with_prediction_layers=True)
        kinds, blocks = kinds | further_uses.kinds, [*blocks, *(layer.mtp_block for layer in further)]
    zeros = dict.fromkeys(kinds, 0.0) | _zeros(calls)
    roles = {each: Role(kind, zero=zeros[each]) for each, kind in kinds.items()}
    roles |= {each: Role("readout", feature_rows=rows) for each, rows in uses.feature_rows.items()}

    ends: dict[str, list[str]] = {}
    for block in blocks:
        names = ends[repr(block)] = ends.get(repr(block)) or _branch_ends(block, calls[block], zeros)
        if not names:
            raise _refusal(model, "its blocks don't just add branches to a residual stream")
        for name, each in block.named_parameters():
            # A recurrent layer's fused kernel reads its gains and depthwise filters past PyTorch.
            if each in roles or each.ndim == 1 or each.shape[1:2] == (1,):
                factor = getattr(block, "residual_multiplier", 1.0) if name in names else 1.0
                role = roles.get(each, Role("vector"))
                roles[each] = replace(role, in_block=True, ends_branch=name in names, multiplier=factor)

    for module, (args, kwargs) in calls.items():
        if isinstance(module, nn.Embedding) and module.weight in roles and args and torch.is_tensor(args[0]):
            rows = module.weight[args[0].long()]
            roles[module.weight] = Role("table", multiplier=_ratio(module(*args, **kwargs), rows))
    if factor := getattr(backbone, "per_layer_model_projection_scale", None):  # Gemma 4's falls with width.
        roles[backbone.per_layer_model_projection.weight] = Role("matrix", multiplier=factor)
    with replacing(table, "data", table.new_zeros(()).expand_as(table)):
        without_table = _calls(model, ids)[blocks[0]]
    into = _ratio(_first(calls[blocks[0]]) - _first(without_table), table[ids])
    output = model.get_output_embeddings()
    out = logit_scale(model.config.get_text_config()) if output else 1.0
    for each in (output or model.score).parameters():
        roles[each] = Role("readout" if each.ndim > 1 else "vector", multiplier=out)
    roles[table] = Role("table", multiplier=into)
    if output and output.weight is table:
        last = list(takewhile(lambda each: not roles[each].in_block, reversed(uses.kinds)))
        if {roles[each].kind for each in last} != {"vector"}:
            raise _refusal(model, "its output layer is tied, and no norm's gain comes just before it")
        roles |= {each: replace(roles[each], scales_logits=True, multiplier=out / into) for each in last}
    return roles | {each.post_norm.weight: roles[backbone.norm.weight] for each in further if each.post_norm}


def _refusal(model: nn.Module, reason: str) -> UserError:
    return UserError(f"optim.base_width: µP can't scale a {type(model).__name__}, since {reason}")


class _Uses(TorchDispatchMode):
    """It notes the kind of operation that takes each parameter. `kinds` is in the order of their last use."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self.kinds: dict[Tensor, Kind] = {}
        self.feature_rows: dict[Tensor, int] = {}
        self._owners = WeakTensorKeyDictionary({each: each for each in parameters})

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        if name in ("topk", "split_with_sizes"):
            for last in [each for each, kind in self.kinds.items() if kind in ("matrix", "readout")][-1:]:
                if name == "topk":
                    self.kinds[last] = "readout"
                elif _gives_state_inputs(last, args[1]):
                    self.feature_rows[last] = args[1][0]
        for each in tree_leaves(args):
            if not torch.is_tensor(each) or (owner := self._owners.get(each)) is None:
                continue
            if function.is_view or name in _COPIES:
                self._owners.update(dict.fromkeys(tree_leaves(result), owner))
            if not function.is_view:
                self.kinds.pop(owner, None)
                self.kinds[owner] = _kind(name, owner, args)
        return result


def _gives_state_inputs(matrix: Tensor, parts: list[int]) -> bool:
    """Whether it narrows the features to a time step, B and C, of which the last two keep their size."""
    return len(parts) == 3 and parts[1] == parts[2] and sum(parts) == len(matrix) < matrix.shape[1]


def _kind(operation: str, parameter: Tensor, args: Any) -> Kind:
    if operation == "embedding":
        return "table"
    is_product = operation.endswith(("mm", "mv")) or "grouped_mm" in operation
    is_full_filter = operation == "convolution" and args[1].shape[1] > 1
    if parameter.ndim < 2 or not (is_product or is_full_filter):
        return "vector"
    return "readout" if 1 in parameter.shape[:2] else "matrix"


def _calls(model: Any, ids: Tensor, with_prediction_layers: bool = False) -> dict[nn.Module, Call]:
    """The arguments of each module's first call in a forward pass."""
    calls: dict[nn.Module, Call] = {}

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.setdefault(module, (args, kwargs))

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        forward = partial(base_model(model), input_ids=ids, use_cache=False)
        if with_prediction_layers:
            run_with_layers(model, forward, lambda _: model.get_input_embeddings()(ids))
        else:
            forward()
    return calls


def _zeros(calls: Mapping[nn.Module, Call]) -> dict[Tensor, float]:
    """The gains that silence their norm at -1."""
    found: dict[Tensor, float] = {}
    for module, (args, kwargs) in calls.items():
        own: list[Tensor] = list(module.parameters(recurse=False))
        if all(each.ndim == 1 for each in module.parameters()):
            for gain in own:
                with _holding(dict.fromkeys(own, 0.0) | {gain: -1.0}):
                    if not _first(module(*args, **kwargs)).any():
                        found[gain] = -1.0
    return found


def _branch_ends(block: nn.Module, call: Call, zeros: Mapping[Tensor, float]) -> list[str]:
    """The last parameters that must be zero for the block to return its input; none if it never does.

    All start at zero, and get their values back in the order of their use, unless the output then changes.
    """
    args, kwargs = call
    names: dict[Tensor, str] = {each: name for name, each in block.named_parameters()}
    hidden, ends = _first(call), {each: zero for each, zero in zeros.items() if each in names}

    def is_identity(values: Mapping[Tensor, float]) -> bool:
        with _holding(values):
            return torch.equal(_first(block(*args, **kwargs)), hidden)

    if not is_identity(ends):
        return []
    for each in list(ends):
        rest = {other: zero for other, zero in ends.items() if other is not each}
        ends = rest if is_identity(rest) else ends
    return [names[each] for each in ends]


@contextmanager
def _holding(values: Mapping[Tensor, float]) -> Iterator[None]:
    """For a while, each parameter is constant. Zeros share their memory, as cheap weights do."""
    before = {each: each.data for each in values}
    pool = None
    for each, value in values.items():
        if value:
            each.data = torch.full_like(each, value)
            continue
        length = 1 + sum((size - 1) * step for size, step in zip(each.shape, each.stride(), strict=True))
        pool = each.new_zeros(length) if pool is None or len(pool) < length else pool
        each.data = pool.as_strided(each.shape, each.stride())
    try:
        yield
    finally:
        for each, data in before.items():
            each.data = data


def _first(values: Any) -> Tensor:
    return next(each for each in tree_leaves(values) if torch.is_tensor(each))


def _ratio(scaled: Tensor, plain: Tensor) -> float:
    """The factor between the two, to five digits so that devices agree; 1 if there is more than a factor."""
    if scaled.shape != plain.shape:
        return 1.0
    ratio = float(scaled.norm() / plain.norm())
    return float(f"{ratio:.5g}") if (scaled - ratio * plain).norm() < 1e-3 * scaled.norm() else 1.0
