"""The soak for lost hosts: three hosts train under torchrun's own agent, and one of them is lost.

Each run must end with the tensors and records of one that was stopped and resumed at the same steps.
"""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch
from torch.distributed import TCPStore
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
from torch.distributed.elastic.rendezvous import dynamic_rendezvous
from transformers import AutoModelForCausalLM, MixtralConfig

from megatrain.cli.main import main as megatrain
from megatrain.health import links
from tools.namespaces import Host, network
from tools.soaking import VOCABULARY, Run, differences, start

EVERY = 3
LAYOUTS = {
    "FSDP": (1, ""),
    "ZeRO-3": (1, "--ds_config zero3.json"),
    "FSDP, tensor": (2, "--parallel.tensor 2"),
    "ZeRO-1, average": (1, "--ds_config zero1.json --optim.average 5"),
    "FSDP, pipeline": (2, "--parallel.pipeline 2"),
    "ZeRO-2, context": (2, "--ds_config zero2.json --parallel.context 2"),
    "FSDP, LoRA": (1, "--model.path {experts} --lora.rank 4"),
    "FSDP, experts": (2, "--model.path {experts} --parallel.expert 2"),
    "ZeRO-1, tensor": (2, "--ds_config zero1.json --parallel.tensor 2"),
}
"""The ranks on each host, and the flags."""
FATES = ("killed", "powered off", "killed in a snapshot", "cut off", "killed and replaced", "evicted")
_STEPS, _PATIENCE_S, _MOST_S = 16, 120, 60
_LAUNCH = re.compile(r"Training .* on (\d+) cpu rank.*\n(?:.*Resuming from .*?(\d+)\n)?")
_STEP = re.compile(r"step (\d+)  loss")


@dataclass(frozen=True)
class Loss:
    layout: str
    fate: str
    victim: int
    step: int

    @classmethod
    def numbered(cls, number: int) -> "Loss":
        """Any 54 in a row have every layout with every fate. About half lose rank 0."""
        generator = random.Random(number)
        turn, index = divmod(number, len(LAYOUTS))
        layout, fate = list(LAYOUTS)[index], FATES[(turn + index) % len(FATES)]
        return cls(layout, fate, generator.choice([0, 0, 1, 2]), generator.randint(EVERY + 1, 3 * EVERY))

    def __str__(self) -> str:
        return f"{self.layout}: host {self.victim} {self.fate}"


def soak(folder: Path, flags: list[str], losses: list[Loss], jobs: int = 1, is_cold: bool = False) -> None:
    """Losses that have passed in `folder` before are only counted."""
    start(_make_experts, folder).join()
    results = [folder / f"loss_{number}.json" for number in range(1, len(losses) + 1)]
    running: list[BaseProcess] = []
    for loss, result in zip(losses, results, strict=True):
        if not result.exists():
            _await(lambda: sum(each.is_alive() for each in running) < jobs, "a loss to end", 10**6, 0.2)
            running.append(start(_try, loss, result, flags, is_cold))
    for each in running:
        each.join()
    passed = [json.loads(path.read_text()) for path in results if path.exists()]
    if passed:
        steps, seconds = (sorted(each[key] for each in passed) for key in ("steps", "seconds"))
        print(
            f"{len(passed)} of {len(losses)} losses passed, {sum(each['victim'] == 0 for each in passed)} of "
            f"them rank 0's. With snapshot_every {EVERY}, at most {steps[-1]} steps were lost. The next "
            f"step came after a median of {seconds[len(seconds) // 2]:.0f} s, at most {seconds[-1]:.0f} s."
        )
    if len(passed) < len(losses):
        raise SystemExit(f"FAILED: {len(losses) - len(passed)} losses; their runs are in {folder}")


def _make_experts(folder: Path) -> None:
    if not (folder / "experts/model.safetensors").exists():
        shutil.copytree(folder / "model", folder / "experts", dirs_exist_ok=True)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_local_experts": 4}
        config = MixtralConfig(vocab_size=VOCABULARY, num_attention_heads=4, num_key_value_heads=2, **sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / "experts")


def _try(loss: Loss, result: Path, flags: list[str], is_cold: bool) -> None:
    place, (per_host, layout) = result.with_suffix(""), LAYOUTS[loss.layout]
    shutil.rmtree(place, ignore_errors=True)
    place.mkdir()
    flags = [*flags, *layout.format(experts=place.parent / "experts").split(), "--checkpoint.every", "8"]
    # No restart may take `never` for itself, whichever host has rank 0 then.
    own = ["--checkpoint.snapshot_every", str(EVERY), "--resume", "never"]
    own += ["--checkpoint.dir", str(place / "saved")] * (loss.fate == "powered off")
    run = Run(place / "run", flags + own, 1)
    try:
        with _cluster(run, per_host, is_cold) as cluster:
            steps, seconds = cluster.lose(loss)
        planned = _planned(run, flags, place.parent / f"planned {loss.layout}")
        cut_short = set(map(int, re.findall(r"evaluation of step (\d+) was cut short", _log(run))))
        if differing := differences(run, planned, unevaluated=cut_short):
            raise RuntimeError(f"it differs from {planned.folder} in {', '.join(differing[:8])}")
        if steps > EVERY or seconds > _MOST_S:
            raise RuntimeError(f"it lost {steps} steps and {seconds:.0f} s")
    except RuntimeError as error:
        raise SystemExit(f"{place.name} FAILED: {loss}: {error}; see {place}") from None
    result.write_text(json.dumps(vars(loss) | {"steps": steps, "seconds": seconds}))
    print(f"{place.name}: {loss}; {steps} steps lost, going on after {seconds:.0f} s", flush=True)
    shutil.rmtree(place)


def _planned(run: Run, flags: list[str], known: Path) -> Run:
    """A run without snapshots that stops at the same steps, and resumes on as many ranks. It is kept."""
    starts = {int(step or 0): int(ranks) for ranks, step in _LAUNCH.findall(_log(run))}
    ends = [*list(starts)[1:], run.step()]
    kept = Run(known / " ".join(f"{n}x{end}" for n, end in zip(starts.values(), ends, strict=True)), [], 1)
    if not kept.folder.exists():
        planned = Run(run.folder.with_name("planned"), flags, 1)
        for planned.ranks, end in zip(starts.values(), ends, strict=True):
            planned.layout = ["--train.stop_after", str(end)]
            planned.finish(_STEPS if (run.folder / "final").exists() else 10**6)
        known.mkdir(exist_ok=True)
        with suppress(OSError):  # Another job was faster.
            planned.folder.rename(kept.folder)
    return kept


@contextmanager
def _cluster(run: Run, per_host: int, is_cold: bool) -> Iterator["_Cluster"]:
    with network(4) as hosts, tempfile.TemporaryDirectory(dir="/dev/shm") as memory, ExitStack() as stack:
        yield _Cluster(run, hosts, Path(memory), per_host, is_cold, stack)


@dataclass
class _Cluster:
    run: Run
    hosts: list[Host]
    """The last one only holds the rendezvous, as a login node would."""
    memory: Path
    per_host: int
    is_cold: bool
    stack: ExitStack

    def lose(self, loss: Loss) -> tuple[int, float]:
        """Train to the end through the loss. It gives the steps and the seconds that were lost."""
        run, is_replaced = self.run, loss.fate.endswith("replaced")
        steps = 10**6 if is_replaced else _STEPS
        self._start(self._hold_rendezvous)
        agents = {number: self._start(self._agent, number, steps) for number in range(3)}
        _await(lambda: self._has_stepped(1, 3), "the first step")
        victims = _family(agents.pop(loss.victim))
        _await(lambda: run.step() >= loss.step, f"step {loss.step}")
        if loss.fate.endswith("snapshot"):
            _await(lambda: self._is_writing(loss.victim), "a snapshot", pause_s=0.001)
        began, launches = time.monotonic(), len(_LAUNCH.findall(_log(run)))
        if loss.fate == "evicted":
            _signal(victims[:1], signal.SIGTERM)
        else:
            _signal(victims, signal.SIGSTOP)
            self.hosts[loss.victim].plug(not loss.fate.endswith("off"))
            _signal(victims, signal.SIGCONT if loss.fate == "cut off" else signal.SIGKILL)
        _await(lambda: self._has_stepped(launches + 1, 2), "a step on the hosts that are left")
        seconds, log = time.monotonic() - began, _log(run)
        resumed = list(_LAUNCH.finditer(log))[launches]
        lost = int(_STEP.findall(log[: resumed.start()])[-1]) - int(resumed[2] or 0)
        if "whether another run" in log:
            raise RuntimeError("it waited for the lost host's lease")
        if is_replaced:
            shutil.rmtree(self.memory / str(loss.victim))
            agents[loss.victim] = self._start(self._agent, loss.victim, steps)
            _await(lambda: self._has_stepped(launches + 2, 3), "a step with the new host")
            (run.folder / "STOP").touch()
        _await(lambda: not any(agent.is_alive() for agent in agents.values()), "the run's end", pause_s=0.1)
        if any(agent.exitcode for agent in agents.values()):
            raise RuntimeError("torchrun failed")
        if left := [path for number in agents for path in (self.memory / str(number)).glob("megatrain*")]:
            raise RuntimeError(f"{left[0].name} is still in /dev/shm")
        return lost, seconds

    def _has_stepped(self, launches: int, hosts: int) -> bool:
        found = list(_LAUNCH.finditer(log := _log(self.run)))
        is_there = len(found) >= launches and int(found[-1][1]) == hosts * self.per_host
        return is_there and bool(_STEP.search(log, found[-1].start()))

    def _is_writing(self, number: int) -> bool:
        """Whether the host has begun a snapshot, and lacks a part or a copy of it."""
        with suppress(OSError):
            begun = sorted(self.memory.glob(f"{number}/megatrain-*/*/"), key=lambda path: int(path.name))
            return bool(begun) and len(list(begun[-1].glob("*/receipt.json"))) < 2
        return False

    def _start(self, function: Callable[..., None], *arguments: object) -> BaseProcess:
        process = start(function, *arguments)
        self.stack.callback(lambda: _signal(_family(process), signal.SIGKILL))
        return process

    def _hold_rendezvous(self) -> None:
        self.hosts[3].enter()
        _store = TCPStore(self.hosts[3].address, 29400, is_master=True, wait_for_workers=False)
        signal.pause()

    def _agent(self, number: int, steps: int) -> None:
        (memory := self.memory / str(number)).mkdir()
        self.hosts[number].enter(memory)
        output = os.open(self.run.folder.with_name(f"host{number}"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.environ.update(TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", OMP_NUM_THREADS="1")
        quick = "last_call_timeout=2,keep_alive_interval=1,keep_alive_max_attempt=4"
        waits = "last_call_timeout=5" if self.is_cold else quick
        words = (
            f"""--nnodes 2:3 --nproc-per-node {self.per_host} --max-restarts 3 --rdzv-backend c10d
            --rdzv-endpoint {self.hosts[3].address}:29400 --rdzv-id soak --rdzv-conf is_host=0,{waits}
            --local-addr {self.hosts[number].address} -m megatrain""".split()
            + self.run.command(steps)
        )
        if self.is_cold:
            os.execv(sys.executable, [sys.executable, "-m", torchrun.__name__, *words])
        # The agent names its events with `inspect.stack`, which is slow among this many modules.
        unnamed = patch.object(dynamic_rendezvous, "get_method_name", lambda: "")
        with unnamed, patch.object(SubprocessHandler, "_popen", _ForkedRank):
            torchrun.main(words)


class _ForkedRank:
    """What torchrun asks of a `Popen`, for a rank that has no imports to make."""

    def __init__(self, command: tuple[str, ...], environment: dict[str, str]) -> None:
        self._process = start(self._train, list(command[command.index("megatrain") + 1 :]), environment)
        self.pid = self._process.pid

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float) -> None:
        self._process.join(timeout)
        if self._process.is_alive():
            raise subprocess.TimeoutExpired("megatrain", timeout)

    @staticmethod
    def _train(words: list[str], environment: dict[str, str]) -> None:
        os.setsid()
        os.environ.update(environment)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        torch.set_num_threads(1)
        links.LOST_S = 3
        megatrain(words)


def _log(run: Run) -> str:
    with suppress(FileNotFoundError):
        return (run.folder / "train.log").read_text()
    return ""


def _family(agent: BaseProcess) -> list[psutil.Process]:
    with suppress(psutil.Error):
        if agent.is_alive():
            parent = psutil.Process(agent.pid)
            return [parent, *parent.children(recursive=True)]
    return []


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _await(
    condition: Callable[[], Any], what: str, patience_s: float = _PATIENCE_S, pause_s: float = 0.02
) -> None:
    deadline = time.monotonic() + patience_s
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError(f"it waited in vain for {what}")
        time.sleep(pause_s)
