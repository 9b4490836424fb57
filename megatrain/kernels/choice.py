"""Choosing each operation's kernel: the fastest that agrees with plain fp32 on every rank."""

import hashlib
import json
import logging
import os
import platform
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path

import torch
from pydantic import BaseModel, PositiveFloat

from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError
from megatrain.kernels.trials import Operation, Trial, Unavailable, Verdict

logger = logging.getLogger(__name__)

NEAR_TIE = 1.05
"""A candidate within this factor of the best time wins over those that come after it."""


@dataclass(frozen=True)
class Kernels:
    """A run's choices. Each is made when it is first asked for, and then kept."""

    setting: str | Mapping[str, str]
    device: torch.device
    ranks: Ranks = field(default_factory=Ranks)
    earlier: Mapping[str, str] = field(default_factory=dict)
    """The `chosen` of the checkpoint that the run goes on from."""
    has_values: bool = True
    """A fake device has none, so there the first available candidate is taken unchecked."""
    chosen: dict[str, str] = field(default_factory=dict)
    """The kernels' names, by operation, shapes and device."""

    def choose(self, operation: Operation) -> str:
        """Collective. The name of the candidate to use. The first rank's shapes are the ones timed."""
        wanted = self.setting if isinstance(self.setting, str) else self.setting.get(operation.name, "auto")
        if wanted == "plain":
            return operation.plain
        installed = [name for name, each in operation.candidates.items() if not isinstance(each, Unavailable)]
        if not self.has_values:
            return wanted if wanted in installed else next(iter(installed), operation.plain)
        key = f"{operation.name}, {operation.shapes}, on {device_name(self.device)}"
        key, installed, is_small = self.ranks.broadcast([key, installed, operation.is_small])
        if self.chosen.get(key) not in installed:  # Another model of these shapes may have had more.
            findings = Findings(operation, self.device, self.ranks)
            if wanted != "auto":
                name, why = _named(operation, findings, wanted), ", as asked"
            elif (name := self.earlier.get(key, "")) in installed and not findings.verdict(name).problem:
                why = ", as before the resume"
            else:
                name, why = _best(operation, findings, installed, is_small)
            logger.info("Kernel for %s: %s%s.%s", operation.name, name, why, _what_to_install(operation))
            self.chosen[key] = name
        return self.chosen[key]

    def warn_of_unused(self) -> None:
        """Call this once the run's models are built."""
        met = {key.partition(",")[0] for key in self.chosen}
        for operation, name in {} if isinstance(self.setting, str) else self.setting.items():
            if operation not in met and name not in ("auto", "plain"):
                logger.warning("kernels.%s has no effect, since this run has no such operation.", operation)


def _named(operation: Operation, findings: "Findings", name: str) -> str:
    if name not in operation.candidates:
        known = ", ".join(dict.fromkeys(["auto", "plain", *operation.candidates]))
        raise UserError(f"kernels.{operation.name}: there is no kernel {name!r}; give one of {known}")
    if problem := findings.verdict(name).problem:
        command = getattr(operation.candidates[name], "install", None)
        advice = f"run `{command}`, or give auto" if command else "give auto"
        raise UserError(f"kernels.{operation.name}: {name} {problem}; {advice}")
    return name


def _best(operation: Operation, findings: "Findings", names: list[str], is_small: bool) -> tuple[str, str]:
    """The candidate, and the times that speak for it."""
    agreeing = []
    for name in [] if names == [operation.plain] else names:
        if problem := findings.verdict(name).problem:
            logger.warning("The %s kernel %s isn't used: it %s.", operation.name, name, problem)
        elif is_small:
            return name, ""
        else:
            agreeing.append(name)
    if len(agreeing) < 2:
        return next(iter(agreeing), operation.plain), ""
    times = findings.times(agreeing)
    return fastest(times), f" ({', '.join(f'{name} {1e3 * each:.3g} ms' for name, each in times.items())})"


def _what_to_install(operation: Operation) -> str:
    return "".join(
        f" For {name}, which may be faster, run `{candidate.install}`."
        for name, candidate in operation.candidates.items()
        if isinstance(candidate, Unavailable) and candidate.install
    )


def fastest(times: Mapping[str, float]) -> str:
    return next(name for name, seconds in times.items() if seconds <= NEAR_TIE * min(times.values()))


class _Measured(BaseModel):
    """A cache file's content."""

    verdicts: dict[str, Verdict] = {}
    times: dict[str, PositiveFloat] = {}


class Findings:
    """What the ranks find out about an operation's candidates. Each host caches its own on disk."""

    def __init__(self, operation: Operation, device: torch.device, ranks: Ranks, cached: bool = True) -> None:
        self._operation, self._ranks, self._trial = operation, ranks, Trial(operation, device)
        self._path = cache_folder() / "kernels" / f"{operation.name}-{_digest(operation, device)}.json"
        self._measured = _Measured()
        if cached:
            with suppress(OSError, ValueError):
                self._measured = _Measured.model_validate_json(self._path.read_bytes())

    def verdict(self, name: str) -> Verdict:
        """Collective. A problem on one rank is every rank's."""
        with self._ranks.patiently():
            is_available = not isinstance(self._operation.candidates[name], Unavailable)
            own = (is_available and self._measured.verdicts.get(name)) or self._trial.check(name)
        failed, size = self._ranks.reduce_integers([own.problem is not None], "sum")[0], self._ranks.size
        # One that raised may only have been short of memory, so it is tried again next time.
        if (not failed or (own.problem and own.error)) and name not in self._measured.verdicts:
            self._measured.verdicts[name] = own
            self._store()
        if not failed:
            return own
        rank = size - self._ranks.reduce_integers([size - self._ranks.rank if own.problem else 0], "max")[0]
        problem = self._ranks.broadcast(own.problem, rank)
        return Verdict(problem if failed == size else f"{problem} on rank {rank}", own.error)

    def times(self, names: Sequence[str]) -> dict[str, float]:
        """Collective. The first rank's seconds for each, measured while the others wait."""

        def measure() -> dict[str, float]:
            if not self._measured.times.keys() >= set(names):
                self._measured.times = self._trial.time(names)
                self._store()
            return {name: self._measured.times[name] for name in names}

        return self._ranks.on_rank_zero(measure)

    def _store(self) -> None:
        aside = self._path.with_suffix(f".{uuid.uuid4().hex}")
        with suppress(OSError):
            aside.parent.mkdir(parents=True, exist_ok=True)
            aside.write_text(self._measured.model_dump_json())
            aside.replace(self._path)


def cache_folder() -> Path:
    if folder := os.environ.get("MEGATRAIN_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "megatrain")


@cache
def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        return next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return platform.machine()


def _digest(operation: Operation, device: torch.device) -> str:
    """Identifies everything that a verdict or a time depends on."""
    facts = [
        [operation.shapes, str(operation.dtype), operation.compiled, operation.tolerance],
        [platform.node(), device_name(device), torch.get_num_threads()],
        [torch.__version__, _own_code(), *map(package_version, ("megatrain", *operation.libraries))],
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


@cache
def _own_code() -> str:
    sources = sorted(
        path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".cpp", ".h")
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


@cache
def package_version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None
