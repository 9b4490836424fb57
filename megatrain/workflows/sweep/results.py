"""How each run of a sweep has ended, and the figure that they can be compared by."""

import hashlib
import json
import re
import statistics
from dataclasses import dataclass
from typing import Any

from megatrain.config.data import listed
from megatrain.config.loading import flatten
from megatrain.data.sources.source import source_names
from megatrain.errors import without_secrets
from megatrain.monitor.records import METRICS, last_figures, read_records
from megatrain.monitor.run_folder import RunFolder
from megatrain.training.reporting import SKIPPED
from megatrain.workflows import ledger
from megatrain.workflows.sweep.grid import Run

OVER = ("finished", "diverged")
_GAVE_UP = re.compile(
    r"(\d+ steps in a row, up to \d+, made no update|(?<=the run diverged )at step \d+): "
    r"the (loss|gradient) .*?(?=\. )"
)
_RISE = 1.5
RISING = ("eval_reward", "eval_accuracy")
"""The metrics that runs are compared by in which higher is better."""
# The settings that change what a stage's evaluation loss means, and a metric whose meaning they leave alone.
_OBJECTIVES = {
    "dpo": (("dpo.loss", "dpo.beta", "dpo.label_smoothing", "dpo.simpo_gamma"), "eval_accuracy"),
    "distill": (("distill.teacher", "distill.divergence", "distill.temperature"), "eval_cross_entropy"),
    "rl": (("rl.reward",), None),
}
_HOW_ROWS_ARE_CUT = ("data.seq_len", "data.shuffle", "data.isolate_documents")


@dataclass(frozen=True)
class Result:
    run: Run
    status: str
    """`finished`, `diverged`, `failed`, `stopped` or `not started`."""
    reason: str | None
    metrics: dict[str, Any]

    def as_json(self) -> dict[str, Any]:
        entry = {"folder": str(self.run.stage.folder.absolute()), "settings": self.run.point}
        return entry | {"status": self.status, "reason": self.reason, "metrics": self.metrics}


def result_of(run: Run) -> Result:
    written = RunFolder(str(run.stage.folder)).status()
    status, reason = written.get("status", "not started"), written.get("reason")
    metrics = last_figures(run.stage.folder / METRICS)
    if ledger.is_finished(run.stage):
        reason = _blow_up(run, metrics)
        status = "diverged" if reason else "finished"
    elif status == "failed" and (found := _GAVE_UP.search(str(reason))):
        status, reason = "diverged", found[0]
    elif status in ("running", "finished"):  # It was killed, or its model has been deleted.
        status, reason = "stopped", None
    return Result(run, status, reason, metrics)


def _blow_up(run: Run, metrics: dict[str, Any]) -> str | None:
    """A run can diverge and still reach its end, if the guard skips too few steps to give up."""
    if metrics.get("eval_loss", 0) is None:
        return "the evaluation loss is not finite"
    for skip in read_records(run.stage.folder / SKIPPED):
        if skip["step"] == metrics.get("step") and skip.get("reason") == "the loss is not finite":
            return "the last loss is not finite"
    losses = [each["loss"] for each in read_records(run.stage.folder / METRICS) if each.get("loss")]
    # In the other stages one batch's loss says too little.
    if run.stage.kind == "pretrain" and len(losses) > 1:
        last = statistics.median(losses[1:][-3:])
        return f"the loss rose from {losses[0]:.4g} to {last:.4g}" if last > _RISE * losses[0] else None
    return None


def mix_of(run: Run) -> dict[str, float]:
    """Each source's share; nothing unless there are several, with fixed weights."""
    sources = listed(run.config.data.train)
    weights = [each.weight for each in sources if isinstance(each.weight, int | float)]
    if len(sources) < 2 or len(weights) < len(sources):
        return {}
    names = without_secrets(source_names(sources))
    return {name: weight / sum(weights) for name, weight in zip(names, weights, strict=True)}


def common_metric(finished: list[Result]) -> tuple[str | None, str | None]:
    """The metric that means the same in all these runs, if any, and a note unless it is the usual one."""
    usual = "eval_reward" if finished[0].run.stage.kind == "rl" else "eval_loss"

    def all_have(metric: str) -> bool:
        return all(each.metrics.get(metric) is not None for each in finished)

    if not all_have(usual):
        return None, f"The runs aren't ranked, as not all have an {usual}; set data.eval or data.held_out."
    data, tokenizers, amounts = (set(each) for each in zip(*map(_evaluation, finished), strict=True))
    if len(data) > 1:
        return None, "The runs aren't ranked, as their evaluation data differs."
    keys, neutral = _OBJECTIVES.get(finished[0].run.stage.kind, ((), None))
    configs = [flatten(each.run.config.model_dump(mode="json")) for each in finished]
    if usual != "eval_reward" and len(tokenizers) + len(amounts) > 2:
        cause = "their tokenizers differ" if len(tokenizers) > 1 else "they score unequal parts of the data"
        neutral = "eval_bits_per_byte"
    elif changed := [key for key in keys if any(each[key] != configs[0][key] for each in configs)]:
        cause = f"{changed[0]} changes what their {usual} means"
    else:
        return usual, None
    if neutral and all_have(neutral):
        return neutral, f"The runs are compared by {neutral}, as {cause}."
    return None, f"The runs aren't ranked, as {cause}."


def _evaluation(result: Result) -> tuple[str, str, int]:
    """What the run's evaluation read, with which tokenizer, and how much of it if not all."""
    folder = RunFolder(str(result.run.stage.folder))
    data = {
        name: {key: value for key, value in found.items() if key not in _HOW_ROWS_ARE_CUT}
        for name, found in ledger.record_of(result.run.stage).get("contents", {}).items()
        if name.startswith("data.eval")
    }
    tokenizer = hashlib.sha256()
    for path in (folder.final / name for name in ("tokenizer.json", "tokenizer.model")):
        tokenizer.update(path.read_bytes() if path.is_file() else b"")
    config = flatten(folder.config())
    amount = (config.get("eval.max_batches") or 0) * config.get("train.batch_size", 0)
    if result.run.stage.kind == "pretrain":
        amount *= config.get("data.seq_len", 0)
    elif result.run.stage.kind != "distill":  # There data.seq_len and the chat's settings choose the targets.
        amount = result.metrics.get("eval_tokens", amount)
    return json.dumps(data, sort_keys=True), tokenizer.hexdigest(), amount
