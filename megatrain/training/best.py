"""The figure that `checkpoint.keep_best` follows, and which way is better."""

import logging
import math
import re
from collections.abc import Mapping
from typing import Any

from megatrain.config.schema import Config
from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError, listed
from megatrain.monitor.records import BENCHMARK, is_number

logger = logging.getLogger(__name__)

_BETTER_WAY = {
    "min": r"(eval_)?(loss|bits_per_byte|cross_entropy|divergence|chosen_nll)(_averaged)?(/.*)?",
    "max": r"(eval_)?(reward|accuracy|margin)(_averaged)?(/.*)?",
}


class Best:
    def __init__(self, config: Config, ranks: Ranks, benchmarks: Mapping[str, bool | None]) -> None:
        """`benchmarks` has each of their figures, with whether higher is better."""
        self._setting, self._ranks, self._has_warned = config.checkpoint.keep_best, ranks, False
        figure = self._setting if isinstance(self._setting, str) else "eval_loss"
        way, self._key = figure.split(":", 1) if figure.startswith(("min:", "max:")) else (None, figure)
        if self._key.startswith(BENCHMARK) and self._key not in benchmarks:
            advice = f"the benchmarks log {listed(benchmarks)}" if benchmarks else "set eval.benchmarks"
            raise UserError(f"checkpoint.keep_best: there is no figure {self._key}; {advice}")
        if self._setting and self._key.startswith("eval_") and not (config.data.eval or config.data.held_out):
            raise UserError("checkpoint.keep_best needs an evaluation set; set data.eval")
        if "_averaged" in self._key.partition("/")[0] and not config.optim.average and way is None:
            raise UserError(f"checkpoint.keep_best: {self._key} needs optim.average")
        way = way or {True: "max", False: "min", None: None}[benchmarks.get(self._key)]
        way = way or next((each for each, keys in _BETTER_WAY.items() if re.fullmatch(keys, self._key)), None)
        if way is None:
            raise UserError(
                f"checkpoint.keep_best: say which way is better, as min:{self._key} or max:{self._key}"
            )
        self._sign = -1 if way == "max" else 1
        self._cost: float | None = None
        self._lowest: float | None = None

    def note(self, training: Mapping[str, Any], evaluation: Mapping[str, Any]) -> bool:
        """Collective, after each step, with what it logged. Whether it is to be saved as the best so far."""
        is_evaluated = self._key.startswith(("eval_", BENCHMARK))
        logged, self._cost = evaluation if is_evaluated else training, None
        if not (self._setting and logged):
            return False
        value = self._ranks.broadcast(logged.get(self._key))  # A timing differs between ranks.
        if value is None and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "checkpoint.keep_best: %s wasn't logged; there are %s.", self._key, listed(logged, 40)
            )
        if not (is_number(value) and math.isfinite(value)):
            return False
        self._cost = self._sign * value
        is_best = self._lowest is None or self._cost < self._lowest
        self._lowest = self._cost if is_best else self._lowest
        return is_best

    def state(self) -> dict[str, Any]:
        return {"by": self._setting, "cost": self._cost, "lowest": self._lowest}

    def load(self, saved: Mapping[str, Any]) -> None:
        """`saved` is a checkpoint's whole state. What was best by another figure doesn't count."""
        if self._setting is True:
            self._lowest = saved.get("best_eval_loss")
        elif (best := saved.get("best") or {}).get("by") == self._setting:
            self._lowest = best["lowest"]
