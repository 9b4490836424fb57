"""The optimizer that an engine steps: groups of tensors, each updated by a rule."""

import logging
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from megatrain.config.optimizers import takes
from megatrain.config.schema import OptimConfig
from megatrain.engines.engine import Engine, Optimizer
from megatrain.kernels import adamw
from megatrain.optim.muon import MuonRule, Sides
from megatrain.optim.parameter_groups import is_decayed, rate_factor, require_matches
from megatrain.optim.scaling import Scale

logger = logging.getLogger(__name__)

_CLASSES: dict[str, Any] = {name.lower(): getattr(torch.optim, name) for name in torch.optim.__all__}
_FUSED = ("adam", "adamw")
_ADAM_STATE = ("exp_avg", "exp_avg_sq", "step")


class ElementwiseRule:
    """A `torch.optim` optimizer, pointed at one group at a time."""

    def __init__(self, config: OptimConfig) -> None:
        name, options = ("adamw", {}) if config.name == "muon" else (config.name, config.options)
        shared = {key: getattr(config, key) for key in ("betas", "eps") if takes(name, key)}
        self._class = _CLASSES[name]
        self.is_fused = name in _FUSED
        self._options = shared | options | ({"fused": True} if self.is_fused else {})
        self._optimizer = self._class([torch.zeros(1)], **self._options)

    def blank_state(self, holder: Tensor) -> dict[str, Tensor]:
        """Optimizers make their state in their first step, so a small tensor takes one."""
        probe = holder.new_zeros(2)
        probe.grad = torch.zeros_like(probe)
        optimizer = self._class([probe], **self._options)
        optimizer.step()
        return {
            key: torch.zeros_like(holder if value.ndim else value)
            for key, value in optimizer.state[probe].items()
        }

    def update(self, group: dict[str, Any], state: MutableMapping[Tensor, Any], divisor: float) -> None:
        device = group["params"][0].device
        self._optimizer.grad_scale = None if divisor == 1 else torch.full((), divisor, device=device)
        settings = {key: group[key] for key in ("params", "lr", "eps", "weight_decay")}
        self._optimizer.param_groups, self._optimizer.state = [self._optimizer.defaults | settings], state
        self._optimizer.step()


class GroupedOptimizer(Optimizer):
    """An engine may replace a group's tensors by flat shards, and step only some of them at a time."""

    def __init__(
        self, groups: list[dict[str, Any]], config: OptimConfig, matrices: Sides, in_one_pass: bool
    ) -> None:
        super().__init__(groups, {"lr": config.lr})
        self.matrices, self._config, self._in_one_pass = matrices, config, in_one_pass
        self._muon, self._elementwise = MuonRule(config, matrices), ElementwiseRule(config)

    def attach(self, engine: Engine) -> None:
        """Tell it, before the first step, which parameters the engine's tensors hold."""
        self._muon.attach(engine.shards, engine.mesh)

    def blank_state(self, name: str, holder: Tensor) -> dict[str, Tensor]:
        """Zeros in place of the state of the tensor that holds this parameter."""
        return (self._muon if name in self.matrices else self._elementwise).blank_state(holder)

    @torch.no_grad()
    def step(  # type: ignore[override]
        self, closure: None = None, divisor: float = 1.0, copies: Mapping[Tensor, Tensor] | None = None
    ) -> None:
        copies = copies or {}
        for group in (each for each in self.param_groups if each["params"]):
            holders = group["params"]
            copied = [holder for holder in holders if holder in copies]
            if self._in_one_pass and not group["orthogonalized"] and len(copied) == len(holders):
                self._update_in_one_pass(group, divisor, [copies[holder] for holder in holders])
                continue
            is_fused = self._elementwise.is_fused and not group["orthogonalized"]
            if divisor != 1 and not is_fused:
                torch._foreach_mul_([holder.grad for holder in holders], 1 / divisor)
            if group["orthogonalized"]:
                self._muon.update(group, self.state)
            else:
                self._elementwise.update(group, self.state, divisor if is_fused else 1.0)
            if copied:
                torch._foreach_copy_([copies[holder] for holder in copied], copied)

    def _update_in_one_pass(self, group: dict[str, Any], divisor: float, copies: list[Tensor]) -> None:
        holders, betas = group["params"], self._config.betas
        for holder in holders:
            self.state[holder] = self.state[holder] or self._elementwise.blank_state(holder)
        means, squares, steps = ([self.state[holder][key] for holder in holders] for key in _ADAM_STATE)
        settings = adamw.Settings(group["lr"], *betas, group["eps"], group["weight_decay"], divisor)
        adamw.in_one_pass(
            holders, [holder.grad for holder in holders], means, squares, steps, copies, settings
        )


def build_optimizer(
    config: OptimConfig,
    lr_scale: float,
    tensors: Mapping[str, Tensor],
    shapes: Mapping[str, tuple[int, ...]],
    matrices: Sides | None = None,
    in_one_pass: bool = False,
    scales: Mapping[str, Scale] | None = None,
) -> GroupedOptimizer:
    """`tensors` may be flat shards, so their parameters' true shapes decide the groups."""
    members: dict[tuple[bool, float, float, float], list[Tensor]] = {}
    matrices = matrices or {}
    for name, tensor in tensors.items():
        scale = scales[name] if scales else Scale()
        # An update shrinks a weight by rate times decay, which µP leaves the same for all.
        decay = config.weight_decay / scale.rate if is_decayed(name, shapes[name]) else 0.0
        rate = lr_scale * rate_factor(config, name) * scale.rate
        members.setdefault((name in matrices, decay, rate, config.eps * scale.eps), []).append(tensor)
    groups = [
        {"params": params, "orthogonalized": is_matrix, "weight_decay": decay, "lr_scale": rate, "eps": eps}
        for (is_matrix, decay, rate, eps), params in members.items()
    ]
    return GroupedOptimizer(groups, config, matrices, in_one_pass)


def is_plain_adamw(config: OptimConfig) -> bool:
    """Whether the tensors that Muon doesn't take get AdamW's update with no further options."""
    return config.name == "muon" or (config.name == "adamw" and not config.options)


def optimizer_of(engine: Engine) -> GroupedOptimizer:
    assert isinstance(engine.optimizer, GroupedOptimizer)
    return engine.optimizer


def check_patterns(config: OptimConfig, engines: Sequence[Engine]) -> None:
    """Refuse a pattern that matches nothing in any of the run's models."""
    trained = dict.fromkeys(name for engine in engines for name in engine.shards)
    matrices = dict.fromkeys(name for engine in engines for name in optimizer_of(engine).matrices)
    require_matches("optim.lr_scales", config.lr_scales, trained, "trained parameter")
    patterns = cast(list[str], config.options.get("parameters", []))
    require_matches("optim.options.parameters", patterns, trained, "trained parameter")
    require_matches("optim.options.parameters", patterns, matrices, "matrix")
    if matrices:
        logger.info(
            "Muon updates %d tensors, and AdamW the other %d", len(matrices), len(trained) - len(matrices)
        )


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]
