"""What a run says about its steps: the bar, the log lines and the metrics."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from megatrain.data.batch import Batch
from megatrain.data.records import accounting
from megatrain.distributed.mesh import Mesh
from megatrain.learning.learner import Learner
from megatrain.learning.runtime import Runtime
from megatrain.learning.task import GlobalBatch, StepResult, Task
from megatrain.monitor.console import ProgressBar
from megatrain.monitor.hardware import peak_memory_bytes, peak_tflops
from megatrain.monitor.profiling import StepProfiler
from megatrain.monitor.progress import Progress
from megatrain.monitor.run_folder import RunFolder
from megatrain.training.intake import BatchTotals
from megatrain.training.layer_log import LayerLog
from megatrain.training.positions import PositionLog
from megatrain.training.run_state import RunState

logger = logging.getLogger(__name__)

SKIPPED = "skipped.jsonl"
_SOURCE = "source/"


class Reporter:
    def __init__(self, runtime: Runtime, state: RunState, folder: RunFolder, learner: Learner) -> None:
        settings, mesh, ranks = runtime.config.log, runtime.mesh, runtime.mesh.world
        self._config, self._ranks, self._metrics = runtime.config, ranks, runtime.metrics
        self._state, self._folder, self._data_ranks = state, folder, mesh.data
        self.layers = LayerLog(runtime, state, learner)
        self.positions = PositionLog(runtime.config, learner.task.describe_stage().name, state, mesh, folder)
        self._first_share = state.length.share(state.progress.clock)
        self._bar = ProgressBar(self._first_share, visible=ranks.is_first)
        self._profiler = StepProfiler(settings.profile if ranks.is_first else None, folder.path / "profile")
        self._profiler.before(state.progress.step + 1)
        peak = settings.peak_tflops or peak_tflops(mesh.device, runtime.precision.working)
        self._throughput = Throughput(learner.task, mesh, peak)
        self._parameters = learner.parameters
        self._logged_counts = state.gather_counts()
        self._started = time.monotonic()

    def step(
        self, before: Progress, batch: Batch[Any], totals: BatchTotals, result: StepResult, lr: float
    ) -> dict[str, Any]:
        """Collective. It gives what it logged, if anything."""
        state, progress = self._state, self._state.progress
        self._throughput.add(totals, result)
        speed = self._throughput.tokens_per_s
        share = state.length.share(progress.clock)
        self._bar.show(share, f"step {progress.step}, loss {result.loss:.4f}, {speed:,.0f} tokens/s")
        if result.skipped:
            self._record_skip(batch, result)
        is_due = state.length.is_due(self._config.log.every, before, progress)
        if not (is_due or result.skipped or progress.step == 1 or state.is_finished):
            return {}
        values = {
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": lr,
            "tokens": progress.tokens,
            "parameters": self._parameters,
            **({"flops": float(progress.flops)} if progress.flops else {}),
            "skipped": result.skipped is not None,
            "batch_hash": totals.batch_hash,
            "epoch": progress.epoch,
            **self._throughput.metrics(batch.rows, totals, result),
            **result.metrics,
            **self._data_metrics(batch),
        }
        self._throughput.restart()
        left_s = (time.monotonic() - self._started) * max(0, 1 - share) / max(share - self._first_share, 1e-9)
        reward = f"  reward {values['reward']:.4g}" if "reward" in values else ""
        mfu = f"  MFU {values['mfu']:.1%}" if "mfu" in values else ""
        logger.info(
            f"step {progress.step}  loss {result.loss:.4f}{reward}  grad norm {result.grad_norm:.3g}  "
            f"lr {lr:.3g}  {speed:,.0f} tokens/s{mfu}  {timedelta(seconds=round(left_s))} left"
        )
        if self._metrics:
            self._metrics.write(progress.step, values)
            self._metrics.write_samples(progress.step, result.samples)
            self._folder.write_status("running", progress.step)
        return values

    def _data_metrics(self, batch: Batch[Any]) -> dict[str, float]:
        counts, before = self._state.gather_counts(), self._logged_counts
        self._logged_counts = counts
        by_source = {
            key.removeprefix(_SOURCE): count for key, count in counts.items() if key.startswith(_SOURCE)
        }
        recent = {name: count - before.get(_SOURCE + name, 0) for name, count in by_source.items()}
        metrics: dict[str, float] = {
            f"data/{key}": n for key, n in counts.items() if not key.startswith((_SOURCE, accounting.PREFIX))
        }
        if by_source:
            metrics |= {f"share/{name}": count / sum(by_source.values()) for name, count in by_source.items()}
            metrics |= {
                f"recent_share/{name}": n / max(1, sum(recent.values())) for name, n in recent.items()
            }
            behind = {f"epoch/{name}": -epoch for name, epoch in batch.source_epochs.items()}
            metrics |= {key: -n for key, n in self._data_ranks.reduce_counts(behind, "max").items()}
        if self._state.bad_rows.origins:
            metrics["data/bad_rows"] = len(self._state.bad_rows.origins)
        return metrics

    def _record_skip(self, batch: Batch[Any], result: StepResult) -> None:
        step, mine = self._state.progress.step, list(zip(batch.indices, batch.origins, strict=True))
        rows = [origin for _, origin in sorted(row for part in self._data_ranks.gather(mine) for row in part)]
        reason, findings = result.skipped, result.findings
        logger.warning(
            "Step %d made no update: %s. Its rows are in %s.%s", step, reason, SKIPPED, _told(findings)
        )
        if self._ranks.is_first:
            self._folder.append(SKIPPED, [{"step": step, "reason": reason, **findings, "rows": rows}])

    def records(self) -> None:
        """Collective. It logs what has become of the records so far, in all launches of the run."""
        if accounting.fates(counts := self._state.gather_counts()):
            since = ", without those that an earlier version read" * (self._state.catalog.order < 3)
            logger.info(
                "Records up to step %d%s:%s", self._state.progress.step, since, accounting.table(counts)
            )

    def crash(self, batch: GlobalBatch, reason: str) -> None:
        """Each rank records its own rows, since it can no longer count on the others."""
        record = {"step": batch.step, "reason": f"crashed: {reason}", "rank": self._ranks.rank}
        self._folder.append(SKIPPED, [record | {"rows": batch.origins}])

    def evaluation(self, metrics: Mapping[str, Any]) -> None:
        step = self._state.progress.step
        figures = (f"{key} {v:.4f}" if isinstance(v, float) else f"{key} {v}" for key, v in metrics.items())
        logger.info("step %d  %s", step, "  ".join(figures))
        if self._metrics:
            self._metrics.write(step, dict(metrics))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The time between two steps, which doesn't count against the run's speed."""
        began, step = time.monotonic(), self._state.progress.step
        self._profiler.after(step)
        yield
        self._profiler.before(step + 1)
        self._throughput.leave_out(time.monotonic() - began)

    def close(self) -> None:
        self._profiler.close()
        self._bar.close()


def _told(findings: Mapping[str, Any]) -> str:
    text = ""
    if place := findings.get("replayed"):
        text += f" The step gave the same when run again {place}, so the data is at fault and no device."
    if layer := findings.get("layer"):
        text += f" The gradient grew most in {layer}."
    if documents := findings.get("documents"):
        text += " These documents stand out:"
        for each in documents:
            loss = "not finite" if each["loss"] is None else f"{each['loss']:.4g}"
            text += f"\n  {each['origin']}  loss {loss}, weight {each['weight']}"
    return text


def bits_per_byte(summed_cross_entropy: float, target_bytes: float) -> float:
    return summed_cross_entropy / math.log(2) / target_bytes


class Throughput:
    """How fast a run goes and what it uses, over the steps since it last logged."""

    def __init__(self, task: Task, mesh: Mesh, peak_tflops: float | None) -> None:
        self._task, self._mesh, self._peak_tflops = task, mesh, peak_tflops
        self.restart()

    def restart(self) -> None:
        self._start, self._tokens, self._waited_s, self._flops = time.monotonic(), 0, 0.0, 0

    def leave_out(self, seconds: float) -> None:
        self._start += seconds

    def add(self, totals: BatchTotals, result: StepResult) -> None:
        self._tokens += totals.tokens + result.generated_tokens
        self._waited_s += totals.waited_s
        if not math.isnan(result.loss):
            self._flops += totals.flops

    @property
    def tokens_per_s(self) -> float:
        return self._tokens / (time.monotonic() - self._start)

    def metrics(self, rows: Sequence[Any], totals: BatchTotals, result: StepResult) -> dict[str, float]:
        """Collective. The arguments are those of the step that was added last."""
        seconds, mesh = time.monotonic() - self._start, self._mesh
        own = [self._task.count_target_bytes(rows) * mesh.replica.is_first, peak_memory_bytes(mesh.device)]
        text_bytes, memory = zip(*mesh.world.gather_integers(own), strict=True)
        metrics = {
            "tokens_per_s": self._tokens / seconds,
            "data_wait": min(1.0, self._waited_s / seconds),
            "peak_memory_gib": max(memory) / 2**30,
        }
        if self._task.count_row_flops([]) is not None:
            metrics["tflops"] = self._flops / 1e12 / seconds / mesh.world.size
            metrics |= {"mfu": metrics["tflops"] / self._peak_tflops} if self._peak_tflops else {}
        if any(text_bytes):
            cross_entropy = result.metrics.get("cross_entropy", result.loss)
            metrics["bits_per_byte"] = bits_per_byte(cross_entropy * totals.targets, sum(text_bytes))
        return metrics
