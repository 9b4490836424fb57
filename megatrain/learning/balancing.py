"""Keeping a mixture's experts evenly used: the rule, what it does after each update, and what is logged."""

import json
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from megatrain.building.setup import Setup
from megatrain.checkpoint.older import began_without_balancing
from megatrain.config.schema import MoeConfig
from megatrain.config.stages import Stage
from megatrain.errors import UserError
from megatrain.kernels.packing import to_device
from megatrain.models.hf.experts import Mixture, find_mixtures, has_routers, own_balancing_weight
from megatrain.models.routing import Routing, Rule
from megatrain.monitor.progress import Progress, RunLength
from megatrain.monitor.records import EXPERT_LOADS

logger = logging.getLogger(__name__)

_USUAL_WEIGHT = 0.01
# Routing has collapsed when a quarter of some layer's experts are idle over this many updates together.
_COLLAPSE_UPDATES, _COLLAPSE_SHARE = 50, 0.25


def idle_shares(loads_LX: NDArray[np.int64]) -> NDArray[np.float64]:
    """Each layer's share of experts that got under a tenth of the mean load."""
    return (loads_LX < loads_LX.mean(1, keepdims=True) / 10).mean(1)


class Balancer:
    @classmethod
    def of(cls, model: Any, stage: Stage, setup: Setup, is_random: bool = False) -> "Balancer | None":
        """The balancer of a meta model that no engine has taken yet, or None if it has no router."""
        if mixtures := [each for each in find_mixtures(model) if each.router is not None]:
            return cls(model, mixtures, stage, setup, is_random)
        if setup.folder and setup.config.moe != MoeConfig():
            raise UserError(f"moe: {type(model).__name__} has no routed experts that these settings act on")
        if setup.folder and has_routers(model):
            logger.warning(
                "%s routes tokens in its own way, so nothing evens out its experts' loads or logs them.",
                type(model).__name__,
            )
        return None

    def __init__(
        self, model: Any, mixtures: list[Mixture], stage: Stage, setup: Setup, is_random: bool
    ) -> None:
        self._mixtures, self._setup, self._config = mixtures, setup, setup.config.moe
        self._resumed = setup.resumed.state if setup.resumed else {}
        self._has_bias = all(each.bias for each in mixtures)
        self._can_add_loss = "moe.z_loss" not in stage.refused
        own_weight, config = own_balancing_weight(model), self._config
        self.rule: Rule = (
            self._automatic(model, stage, own_weight, is_random)
            if config.balance == "auto"
            else config.balance
        )
        self._weight = config.loss_weight or own_weight or _USUAL_WEIGHT
        self.routing = Routing(mixtures, self.rule, self._weight, config.z_loss, setup.mesh.device)
        if self.rule == "bias":
            _keep_biases_as_buffers(mixtures)
        self._loads_LX = torch.zeros(self.routing.loads_LX.shape, dtype=torch.int64)
        self._recent_LX, self._recent_updates, self._has_warned = self._loads_LX.numpy().copy(), 0, False
        self._earlier_loads = self._resumed.get("moe", {}).get("loads")
        if self._earlier_loads:
            self._take_shares(np.array(self._earlier_loads))
        if setup.folder:
            self._check_rule(type(model).__name__, stage)
            logger.info("%s", self._description())
            if own_weight and not self._can_add_loss:
                logger.warning(
                    "This stage leaves out the experts' balancing loss (router_aux_loss_coef %g), "
                    "which is a term of pretraining and SFT only.",
                    own_weight,
                )

    def _automatic(self, model: Any, stage: Stage, own_weight: float, is_random: bool) -> Rule:
        if rule := self._resumed.get("moe", {}).get("rule"):
            return rule
        if began_without_balancing(self._resumed):
            return "row" if own_weight and self._can_add_loss else "none"
        if stage.name == "pretrain" and self._has_bias and not self._setup.config.lora.rank:
            return "bias"
        # A random router collapses without a rule, so only a weight of 0 in the config turns it off.
        is_off = getattr(model.config.get_text_config(), "router_aux_loss_coef", None) == 0
        is_needed = is_random and not is_off
        return "batch" if self._can_add_loss and (own_weight or is_needed) else "none"

    def _check_rule(self, model: str, stage: Stage) -> None:
        config, adds_loss = self._config, self.rule in ("batch", "row")
        if self.rule == "bias" and not self._has_bias:
            raise UserError(f"moe.balance: {model} has no routing bias to move; use batch, row or none")
        if self.rule == "bias" and self._setup.config.lora.rank:
            raise UserError(
                "moe.balance: an adapter can't hold a changed routing bias; use batch, row or none"
            )
        if adds_loss and not self._can_add_loss:
            raise UserError(
                f"moe.balance: {self.rule} is a term of the next-token loss, which {stage.name} doesn't "
                "have; use bias or none"
            )
        if config.bias_rate != MoeConfig().bias_rate and self.rule != "bias":
            raise UserError(f"moe.bias_rate applies to moe.balance: bias, and this run's rule is {self.rule}")
        if config.loss_weight and not adds_loss:
            raise UserError(
                f"moe.loss_weight applies to moe.balance: batch or row, and this run's is {self.rule}"
            )

    def _description(self) -> str:
        effect = {
            "bias": f"each update moves the routing bias by {self._config.bias_rate:g}",
            "batch": f"a loss on the last update's loads, with weight {self._weight:g}",
            "row": f"a loss on each row's loads, with weight {self._weight:g}",
            "none": "nothing evens out the experts' loads",
        }[self.rule]
        fixed = "; the routing bias stays as it is" if self._has_bias and self.rule != "bias" else ""
        return f"moe.balance is {self.rule}: {effect}{fixed}."

    def collect(self) -> None:
        """Collective, before the step's loss is read: by then the loads have reached the host as well."""
        loads_LX = self._setup.mesh.world.all_reduce(self.routing.loads_LX)
        self._loads_LX = loads_LX.to("cpu", non_blocking=True, copy=True)
        loads_LX.zero_()

    def metrics(self) -> dict[str, float]:
        loads_LX = self._loads_LX.numpy()
        if not loads_LX.any(1).all():
            return {}
        return {
            "expert_load": float((loads_LX.max(1) / loads_LX.mean(1)).max()),
            "idle_experts": float(idle_shares(loads_LX).mean()),
        }

    def after_update(self) -> None:
        """It runs only after an update that was applied."""
        loads_LX = self._loads_LX.numpy()
        if self.rule == "bias":
            below_mean_LX = np.sign(loads_LX.sum(1, keepdims=True) - loads_LX * loads_LX.shape[1])
            moves_LX = to_device(self._config.bias_rate * below_mean_LX, self._setup.mesh.device).float()
            for mixture, move_X in zip(self._mixtures, moves_LX, strict=True):
                assert mixture.bias is not None
                getattr(*mixture.bias).add_(move_X)
        if self.rule == "batch":
            self._earlier_loads = loads_LX.tolist()
            self._take_shares(loads_LX)
        self._watch_for_collapse(loads_LX)

    def state(self) -> Mapping[str, Any]:
        return {"rule": self.rule, "loads": self._earlier_loads if self.rule == "batch" else None}

    def _take_shares(self, loads_LX: NDArray[np.int64]) -> None:
        shares_LX = loads_LX / loads_LX.sum(1, keepdims=True).clip(1)
        self.routing.earlier_shares_LX = to_device(shares_LX.astype(np.float32), self._setup.mesh.device)

    def _watch_for_collapse(self, loads_LX: NDArray[np.int64]) -> None:
        self._recent_LX += loads_LX
        self._recent_updates += 1
        if self._recent_updates % _COLLAPSE_UPDATES:
            return
        idle_L = idle_shares(self._recent_LX)
        self._recent_LX[:] = 0
        if idle_L.max() >= _COLLAPSE_SHARE and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"Routing has collapsed: over the last {_COLLAPSE_UPDATES} updates, {idle_L.max():.0%} of "
                f"the experts in {self._mixtures[idle_L.argmax()].name} got under a tenth of an even share. "
                f"To even them out, {self._advice()}. Narrow data can also leave experts idle."
            )

    def _advice(self) -> str:
        if self.rule == "bias":
            return f"raise moe.bias_rate from {self._config.bias_rate:g}, or lower optim.lr"
        if self.rule == "batch":
            return f"raise moe.loss_weight from {self._weight:g}, or lower optim.lr"
        if self._has_bias and not self._setup.config.lora.rank:
            return "set moe.balance: bias"
        return "set moe.balance: batch" if self._can_add_loss else "lower optim.lr"

    def record_loads(self, before: Progress, after: Progress) -> None:
        """It keeps only the last logged step's loads, since a large model has tens of thousands."""
        setup = self._setup
        length, loads_LX = RunLength(setup.config.train), self._loads_LX.numpy()
        is_due = length.is_due(setup.config.log.every, before, after) or length.share(after.clock) >= 1
        if is_due and setup.folder and setup.mesh.world.is_first and loads_LX.any(1).all():
            shares_LX = (loads_LX / loads_LX.mean(1, keepdims=True)).round(3).tolist()
            layers = dict(zip((each.name for each in self._mixtures), shares_LX, strict=True))
            setup.folder.replace(EXPERT_LOADS, json.dumps({"step": after.step, "layers": layers}) + "\n")


def _keep_biases_as_buffers(mixtures: list[Mixture]) -> None:
    """Some are frozen parameters, which an engine would shard, and keep in too few bits for small moves."""
    for owner, name in (each.bias for each in mixtures if each.bias):
        if (parameter := owner._parameters.pop(name, None)) is not None:
            owner.register_buffer(name, torch.zeros(parameter.shape))
