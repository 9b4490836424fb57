"""The frozen starting policy that DPO and RL measure against."""

from contextlib import nullcontext

from torch import Tensor

from megatrain.checkpoint.starting_model import StartingModel
from megatrain.engines.engine import Engine
from megatrain.kernels.packing import Packed
from megatrain.models.language_model import LanguageModel
from megatrain.models.lora import adapters_off
from megatrain.training.runtime import Runtime


class Reference:
    """The policy itself with its adapters off, where nothing else trains; or else a model sharded like it."""

    def __init__(
        self, model: StartingModel, runtime: Runtime, policy: LanguageModel, policy_engine: Engine
    ) -> None:
        self._is_policy = bool(runtime.config.lora.rank) and not model.has_new_tokens
        self._forward, self._engine = policy, policy_engine
        if not self._is_policy:
            built = model.build(runtime, dropout=False, adapters=False)
            self._forward, self._engine = built.forward, runtime.frozen(built.spec)

    def log_probs(self, packed: Packed, temperature: float = 1.0) -> Tensor:
        """Collective. Of each target."""
        with adapters_off(self._engine.module) if self._is_policy else nullcontext():
            return self._engine.infer(lambda: self._forward.score(packed, temperature).log_probs_N)
