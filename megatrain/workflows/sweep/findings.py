"""What a sweep's results say: the best run, the fits, and notes on what not to trust."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any, TypeVar

import numpy as np

from megatrain.monitor.records import is_number
from megatrain.monitor.report import short
from megatrain.workflows.sweep import fits
from megatrain.workflows.sweep.grid import Target, describe
from megatrain.workflows.sweep.results import OVER, RISING, Result, common_metric, mix_of

T = TypeVar("T")

# At an edge of these, more or less is no better setting. The rate has notes of its own.
_NOT_TUNED = ("seed", "ranks", "model.", "train.max_", "train.epochs", "optim.lr.")


class Findings:
    def __init__(self, results: list[Result], targets: Sequence[Target] = ()) -> None:
        self.results = results
        self.metric: str | None = None
        self.best: Result | None = None
        self.rates: list[dict[str, Any]] = []
        self.law: dict[str, Any] | None = None
        self.mixes: list[dict[str, Any]] = []
        self.notes = [
            f"{each.run.name} diverged, and the fits leave it out: {each.reason}."
            for each in results
            if each.status == "diverged"
        ]
        if left := sum(each.status not in OVER for each in results):
            self.notes.append(
                f"{left} of the {len(results)} runs haven't ended, and the fits leave them out."
            )
        if finished := [each for each in results if each.status == "finished"]:
            self.metric, note = common_metric(finished)
            self.notes += filter(None, [note])
        if self.metric:
            self.best = min(finished, key=self._cost)
            self._note_edges(self.best)
            means = [_mean(group) for group in _apart_from(finished, "seed")]
            self._fit_rates(means)
            if self.metric not in RISING:
                self._fit_law(means, targets)
                self._fit_mixes(means)

    def as_json(self) -> dict[str, Any]:
        return {
            "runs": [each.as_json() for each in self.results],
            "best": self.best and self.best.as_json(),
            "compared_by": self.metric,
            "fits": {"rates": self.rates, "law": self.law, "mixes": self.mixes},
            "notes": self.notes,
        }

    def _score(self, result: Result) -> float:
        return result.metrics[str(self.metric)]

    def _cost(self, result: Result) -> float:
        return -self._score(result) if self.metric in RISING else self._score(result)

    def _note_edges(self, best: Result) -> None:
        for key, value in best.run.point.items():
            tried: set[Any] = {
                each for result in self.results if is_number(each := result.run.point.get(key))
            }
            if f"{key}.".startswith(_NOT_TUNED) or isinstance(value, bool) or len(tried) < 2:
                continue
            if value == max(tried) or (value and value == min(tried)):
                self.notes.append(f"The best run's {key}, {value}, lies at the grid's edge.")

    def _fit_rates(self, means: list[Result]) -> None:
        for group in _apart_from(means, "seed", "optim.lr"):
            others = _point(group[0], "seed", "optim.lr")
            alike = [each for each in self.results if _point(each, "seed", "optim.lr") == others]
            if len(tried := {each.run.config.optim.lr for each in alike if each.status in OVER}) < 2:
                continue
            by_rate = dict(sorted((each.run.config.optim.lr, each) for each in group))
            best = min(by_rate, key=lambda rate: self._cost(by_rate[rate]))
            is_at_edge, fitted = best in (min(tried), max(tried)), None
            where = f" for {describe(others)}" if others else ""
            if is_at_edge:
                side = "lower" if best == min(tried) else "higher"
                self.notes.append(
                    f"The best rate{where}, {best:g}, lies at the grid's edge; try {side} ones."
                )
            else:
                try:
                    rates = [rate for rate in by_rate if rate]
                    fitted = fits.best_rate(rates, [self._cost(by_rate[rate]) for rate in rates])
                except fits.NoFit as cause:
                    self.notes.append(f"No rate is fitted{where}: {cause}.")
            self.rates.append(
                {"settings": others, "parameters": group[0].metrics.get("parameters")}
                | {"best": best, "fitted": fitted, "is_at_edge": is_at_edge}
                | {"rates": list(by_rate), "values": [self._score(each) for each in by_rate.values()]}
            )

    def _fit_law(self, means: list[Result], targets: Sequence[Target]) -> None:
        def cell(result: Result) -> tuple[float, int]:
            """Budgets that differ by a batch's rounding are one."""
            return result.metrics["parameters"], round(20 * math.log(result.metrics["tokens"]))

        sized = [each for each in means if each.metrics.get("parameters") and each.metrics.get("tokens")]
        best = [min(group, key=self._cost) for group in _grouped(sorted(sized, key=cell), cell)]
        if len(best) < 2 and not targets:
            return
        points = [
            {
                "parameters": each.metrics["parameters"],
                "tokens": each.metrics["tokens"],
                "loss": self._score(each),
            }
            for each in best
        ]
        try:
            law = fits.scaling_law(
                *([each[key] for each in points] for key in ("parameters", "tokens", "loss"))
            )
        except fits.NoFit as cause:
            self.notes.append(f"No scaling law is fitted, and no prediction is given: {cause}.")
            return
        for point in points:
            point["fitted"] = law.predict(point["parameters"], point["tokens"])[0]
        self.law = {"formula": str(law), "error": law.error, "points": points, "predictions": []}
        for target in targets:
            try:
                loss, low, high = law.predict(target.parameters, target.tokens)
                self.law["predictions"].append(target.model_dump() | {"loss": loss, "low": low, "high": high})
            except fits.NoFit as cause:
                size = f"{short(target.parameters)} parameters and {short(target.tokens)} tokens"
                self.notes.append(f"No prediction is given for {size}: {cause}.")

    def _fit_mixes(self, means: list[Result]) -> None:
        mixed = [each for each in means if mix_of(each.run)]
        for group in _grouped(mixed, lambda each: [_point(each, "seed", "data.train"), [*mix_of(each.run)]]):
            if len(group) < 2:
                continue
            others, sources = _point(group[0], "seed", "data.train"), list(mix_of(group[0].run))
            where = f" for {describe(others)}" if others else ""
            shares = np.array([list(mix_of(each.run).values()) for each in group])
            named = [key for key in group[0].metrics if all(key in each.metrics for each in group)]
            named = [key for key in named if key.startswith("eval_loss/")]
            # A set that is also scored by source would count twice.
            sets = [key for key in named if not any(each.startswith(f"{key}/") for each in named)]
            losses = {key: [each.metrics[key] for each in group] for key in sets or ["eval_loss"]}
            try:
                laws = {key: fits.mix_law(shares, values) for key, values in losses.items()}
            except fits.NoFit as cause:
                self.notes.append(f"No best mix is predicted{where}: {cause}.")
                continue
            best = fits.best_mix(list(laws.values()), shares)
            for name, share, tried in zip(sources, best, shares.T, strict=True):
                if min(share - tried.min(), tried.max() - share) < 1e-4:
                    self.notes.append(f"In the best mix{where}, {name} lies at the edge of the shares tried.")
            by_set = {
                key: {"measured": losses[key], "fitted": law(shares).tolist(), "at_best": float(law(best))}
                for key, law in laws.items()
            }
            self.mixes.append(
                {"settings": others, "best": dict(zip(sources, best.tolist(), strict=True)), "sets": by_set}
            )


def _point(result: Result, *without: str) -> dict[str, Any]:
    return {key: value for key, value in result.run.point.items() if key not in without}


def _grouped(items: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    groups: dict[str, list[T]] = defaultdict(list)
    for item in items:
        groups[json.dumps(key(item), sort_keys=True, default=str)].append(item)
    return list(groups.values())


def _apart_from(results: list[Result], *keys: str) -> list[list[Result]]:
    """The groups of runs that differ only in these keys."""
    return _grouped(results, lambda each: _point(each, *keys))


def _mean(seeds: list[Result]) -> Result:
    keys = [key for key in seeds[0].metrics if all(is_number(each.metrics.get(key)) for each in seeds)]
    return Result(seeds[0].run, "finished", None, {k: fmean(each.metrics[k] for each in seeds) for k in keys})
