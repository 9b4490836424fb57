"""A sweep from its checks to its report, with as many runs at a time as the host has room for."""

import logging
import os
import tempfile
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from megatrain.config.loading import flatten
from megatrain.config.stages import DEMO_ASSETS
from megatrain.distributed.launcher import core_count
from megatrain.errors import UserError, in_lines
from megatrain.monitor.console import messages_on_terminal
from megatrain.monitor.run_folder import RunFolder
from megatrain.workflows import ledger
from megatrain.workflows.checking import READING_S, check_launch, check_training
from megatrain.workflows.definition import about
from megatrain.workflows.demo import make_assets
from megatrain.workflows.launching import Launcher
from megatrain.workflows.running import command_of, prepare_folder
from megatrain.workflows.sweep.findings import Findings
from megatrain.workflows.sweep.grid import Run, Sweep
from megatrain.workflows.sweep.report import summary, write_curves, write_files
from megatrain.workflows.sweep.results import OVER, Result, result_of
from megatrain.workflows.sweep.trunks import Trunks, with_shared_warmups

logger = logging.getLogger(__name__)

OUTPUT = "launch.log"
"""What a run's processes print goes here, in its folder, since several runs would share the terminal."""


def run_sweep(sweep: Sweep, launcher: Launcher, only_check: bool = False) -> None:
    with ExitStack() as cleanup:
        cleanup.enter_context(messages_on_terminal(speaks=True))
        if sweep.file.demo_assets:
            make_assets(Path(DEMO_ASSETS))
        sweep, outdated = replace(sweep, runs=with_shared_warmups(sweep.runs)), {}
        for run in sweep.runs:
            with about(run.name, "run"):
                outdated[run.name] = ledger.decide(run.stage, run.alone).reason
        pending = [run for run in sweep.runs if outdated[run.name] or result_of(run).status not in OVER]
        _check(pending)
        trunks = Trunks(sweep.runs)
        branches = sum(bool(trunks.shorter.get(run.name)) for run in pending)
        shared = f", and {branches} of those branch from a shorter one" if branches else ""
        logger.info("%d of %d runs are left to do%s.", len(pending), len(sweep.runs), shared)
        if only_check:
            return
        folder = RunFolder(str(sweep.folder))
        folder.lock()
        cleanup.callback(folder.unlock)
        for run in (run for run in pending if outdated[run.name]):
            with about(run.name, "run"):
                aside = ledger.set_aside(run.stage)
            logger.info(
                "%s starts afresh, and its earlier run is in %s, as %s", run.name, aside, outdated[run.name]
            )
        queue = _Queue(sweep, pending, launcher, trunks)
        queue.work_off()
        findings = queue.report()
        write_curves(sweep)
        logger.info("\n%s", "\n".join([*summary(findings), f"Report: {sweep.folder / 'report.html'}"]))
        if failed := [
            f"{each.run.name}: {each.reason}" for each in findings.results if each.status == "failed"
        ]:
            raise UserError(f"these runs failed; fix the cause and run the sweep again:{in_lines(failed)}")
        if any(each.status not in OVER for each in findings.results):
            logger.info("Stopped. Run the sweep again to resume.")


def _check(runs: list[Run]) -> None:
    for run in runs:
        with about(run.name, "run"), tempfile.TemporaryDirectory() as scratch:
            check_launch(run.stage, {})
            check_training(run.stage, run.config, Path(scratch, run.name), seconds=READING_S / len(runs))


class Devices:
    """The host's GPUs or cores, with the number of ranks on each."""

    def __init__(self, names: list[str]) -> None:
        self.load = dict.fromkeys(names, 0)

    def take(self, ranks: int, may_share: bool) -> list[str]:
        """The least busy ones, or none if the run has to wait. A run too wide for the host gets all."""
        chosen = sorted(self.load, key=self.load.__getitem__)[:ranks]
        if not may_share and any(self.load[name] for name in chosen):
            return []
        self.load |= {name: self.load[name] + 1 for name in chosen}
        return chosen

    def give_back(self, names: list[str]) -> None:
        self.load |= {name: self.load[name] - 1 for name in names}


def _visible_gpus() -> list[str]:
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


class _Queue:
    def __init__(self, sweep: Sweep, pending: list[Run], launcher: Launcher, trunks: Trunks) -> None:
        self._sweep, self._launcher, self._trunks = sweep, launcher, trunks
        self._gpus = Devices(_visible_gpus())
        self._cores = Devices([str(index) for index in range(core_count())])
        self._results = {run.name: result_of(run) for run in sweep.runs}
        self._waiting, self._running = list(pending), dict[Future[Result], tuple[Run, list[str]]]()
        self._unended = {run.name for run in pending}
        # A launcher places its ranks itself, and may well take the whole host.
        limit = sweep.file.at_once or (1 if any(run.stage.launcher for run in pending) else len(pending))
        self._most = max(1, min(limit, sum(map(self._is_ready, pending))))

    def work_off(self) -> None:
        report_at = 0.0
        with self._launcher.forwarding_signals(), ThreadPoolExecutor(self._most) as threads:
            self._start_what_fits(threads)
            while self._running:
                # The timeout lets Python handle a signal that another thread has received.
                if ended := wait(self._running, timeout=0.5, return_when=FIRST_COMPLETED).done:
                    for future in ended:
                        self._end(future)
                    self._start_what_fits(threads)
                    if self._running and (began := time.monotonic()) > report_at:
                        self.report()
                        report_at = began + 20 * (time.monotonic() - began)

    def _is_ready(self, run: Run) -> bool:
        return not any(each.name in self._unended for each in self._trunks.shorter.get(run.name, ()))

    def _start_what_fits(self, threads: ThreadPoolExecutor) -> None:
        for run in list(filter(self._is_ready, self._waiting)):
            if self._launcher.signal or len(self._running) >= self._most:
                return
            if taken := self._devices(run).take(run.stage.ranks or 1, bool(self._sweep.file.at_once)):
                self._waiting.remove(run)
                logger.info("Starting %s", run.name)
                self._running[threads.submit(self._launch, run, self._variables(run, taken))] = run, taken

    def _end(self, future: Future[Result]) -> None:
        run, taken = self._running.pop(future)
        self._devices(run).give_back(taken)
        self._results[run.name] = result = future.result()
        if result.status != "stopped":  # Longer runs go on waiting for a stopped one's trunk.
            self._unended.remove(run.name)
        logger.info("[%d left] %s %s%s", len(self._unended), run.name, result.status, _figure(result))

    def report(self) -> Findings:
        findings = Findings(list(self._results.values()), self._sweep.file.predict)
        write_files(self._sweep, findings)
        return findings

    def _devices(self, run: Run) -> Devices:
        return self._gpus if self._gpus.load and run.config.device != "cpu" else self._cores

    def _variables(self, run: Run, taken: list[str]) -> dict[str, str]:
        if run.stage.launcher:
            return {}
        ranks, is_on_gpus = run.stage.ranks or 1, self._devices(run) is self._gpus
        all_ranks = self._most * ranks
        if is_on_gpus and not self._sweep.file.at_once:
            all_ranks = min(all_ranks, len(self._gpus.load))
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, core_count() // all_ranks))
        return {"OMP_NUM_THREADS": threads} | (
            {"CUDA_VISIBLE_DEVICES": ",".join(taken)} if is_on_gpus else {}
        )

    def _launch(self, run: Run, variables: dict[str, str]) -> Result:
        """It runs in a thread. A run that fails leaves the others to go on."""
        folder, stage = RunFolder(str(run.stage.folder)), run.stage
        try:
            prepare_folder(stage, run.alone)
            command = [*command_of(stage, run.alone), *self._trunks.flags(run)]
            if run.config.guard.sigma and "guard.rollbacks" not in flatten(stage.settings_with({})):
                command.append("--guard.rollbacks=0")  # A divergence is a result, and no accident to repair.
            log = folder.owned.log_file(OUTPUT, b"What the processes of a megatrain run printed\n")
            with log.open("ab") as output:
                status = self._launcher.launch(command, stage.ranks or 1, stage.launcher, variables, output)
        except (UserError, OSError) as error:
            return replace(result_of(run), status="failed", reason=str(UserError(error)))
        result = result_of(run)
        if result.status in OVER or (result.status == "failed" and status and not self._launcher.signal):
            return result
        if self._launcher.signal or (result.status == "stopped" and not status):
            return result if result.status == "not started" else replace(result, status="stopped")
        return replace(result, status="failed", reason=f"it ended with status {status}; see {log}")


def _figure(result: Result) -> str:
    if result.reason:
        return f": {result.reason}"
    names = [name for name in ("eval_reward", "eval_loss", "loss") if result.metrics.get(name) is not None]
    return f" with {names[0]} {result.metrics[names[0]]:.4g}" if names else ""
