"""`megatrain doctor`: whether this installation, and the ranks that it is launched on, can train."""

import importlib
import os
import platform
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from typing import TYPE_CHECKING, Any, NamedTuple

from packaging.requirements import Requirement

from megatrain.cli.main import Parser, say
from megatrain.errors import UserError

if TYPE_CHECKING:
    from megatrain.distributed.mesh import Mesh

_SHOWN = ("python", "megatrain", "torch", "deepspeed", "transformers", "datasets")
_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}
_ROUNDS = 3


class Finding(NamedTuple):
    verdict: str
    """`ok`, `note` or `FAIL`."""
    text: str


def doctor(arguments: list[str]) -> None:
    parser = Parser("doctor", "Start it with your own launcher.")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--timeout", type=float, default=120, help="seconds to wait for the other ranks")
    parser.add_argument("--kernels", action="store_true", help="also check and time each candidate kernel")
    options = parser.parse_args(arguments)
    if not 0 < options.timeout < 1e6:
        raise UserError("--timeout is a number of seconds above 0")

    import torch.distributed as dist

    from megatrain.distributed.mesh import join_mesh

    mesh, failures = join_mesh(options.device, options.timeout), 0
    # Each is shown as it comes, so that a hang is seen to be the next check's.
    for verdict, text in examine(mesh):
        failures += verdict == "FAIL"
        if mesh.world.is_first:
            say(f"{verdict:<5} {text}")
    if options.kernels:
        from megatrain.cli.kernel_table import kernel_table

        for line in kernel_table(mesh):
            if mesh.world.is_first:
                say(line)
    if failures:
        raise UserError(f"{failures} of the checks failed")
    dist.destroy_process_group()


def examine(mesh: "Mesh") -> Iterator[Finding]:
    """Collective. Every rank gets the same verdicts."""
    reports = mesh.world.gather(_own_report(mesh))
    versions = reports[0]["versions"]
    yield Finding("ok", ", ".join(f"{name} {versions[name]}" for name in _SHOWN if versions.get(name)))
    for name in versions:
        found = _by_value([report["versions"].get(name) for report in reports])
        if len(found) > 1:
            places = "; ".join(f"{version} on {ranks}" for version, ranks in found.items())
            yield Finding("FAIL", f"{name} differs: {places}. Install the same versions on every host")
    for device, ranks in _by_value([report["device"] for report in reports]).items():
        yield Finding("ok", f"{ranks}: {device}")
    for finding in dict.fromkeys(tuple(each) for report in reports for each in report["findings"]):
        where = [rank for rank, report in enumerate(reports) if list(finding) in report["findings"]]
        yield Finding(finding[0], finding[1] + (f" ({_named(where)})" if len(where) < len(reports) else ""))
    yield _collective(mesh)


def _own_report(mesh: "Mesh") -> dict[str, Any]:
    versions, findings = {"python": platform.python_version(), "megatrain": _version("megatrain")}, []
    for requirement in _requirements():
        versions[requirement.name] = version = _version(requirement.name)
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            problem = f"{requirement.name} is {version or 'missing'}"
            findings.append(Finding("FAIL", f"{problem}; run pip install '{requirement}'"))
    findings += [_engine(name) for name in ("fsdp", "deepspeed")]
    if not shutil.which(os.environ.get("CXX", "g++")):
        findings.append(Finding("note", "there is no g++ (or CXX), so runs won't be compiled"))
    if mesh.device.type == "cpu" and os.path.exists("/dev/nvidiactl"):
        findings.append(Finding("note", "this host has an NVIDIA driver, but PyTorch is on the CPU"))
    return {"versions": versions, "device": _device(mesh), "findings": findings}


def _requirements() -> list[Requirement]:
    with suppress(metadata.PackageNotFoundError):
        listed = map(Requirement, metadata.requires("megatrain") or [])
        return [each for each in listed if not each.marker or each.marker.evaluate({"extra": ""})]
    return []


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _engine(name: str) -> Finding:
    try:
        importlib.import_module(f"megatrain.engines.{name}")
    except Exception as error:
        return Finding("FAIL", f"the {name} engine doesn't load: {type(error).__name__}: {error}")
    return Finding("ok", f"the {name} engine loads")


def _device(mesh: "Mesh") -> str:
    import psutil
    import torch

    from megatrain.engines.precision import has_bf16

    if mesh.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(mesh.device)
        kind, memory = f"{gpu.name}, CUDA {torch.version.cuda}", gpu.total_memory
    else:
        kind = f"{platform.machine()} CPU, threads per rank: {torch.get_num_threads()}"
        memory = psutil.virtual_memory().total
    bf16 = "with" if has_bf16(mesh.device) else "without"
    return f"{socket.gethostname()}, {kind}, {memory / 2**30:.0f} GiB, {bf16} bf16"


def _collective(mesh: "Mesh") -> Finding:
    """An all-reduce on the gradients' backend. The first round also connects, so the last is timed."""
    import torch

    size, elements = mesh.world.size, _ELEMENTS[mesh.device.type]
    try:
        for _ in range(_ROUNDS):
            values = torch.full((elements,), mesh.world.rank + 1.0, device=mesh.device)
            began = time.perf_counter()
            torch.distributed.all_reduce(values)
            values[0].item()
            seconds = time.perf_counter() - began
        verdicts = mesh.world.gather(bool((values == size * (size + 1) / 2).all()))
    except RuntimeError as error:
        advice = "Check the network between the hosts, and NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME"
        return Finding("FAIL", f"the all-reduce failed: {str(error).splitlines()[0]}. {advice}")
    if wrong := [rank for rank, is_right in enumerate(verdicts) if not is_right]:
        return Finding("FAIL", f"the all-reduce gave a wrong sum on {_named(wrong)}")
    if size == 1:
        return Finding("note", "there is one rank; start this under your launcher to check the others")
    speed = f"{4 * elements / seconds / 1e9:.2f} GB/s"
    return Finding("ok", f"an all-reduce of {4 * elements >> 20} MiB over {size} ranks is right, at {speed}")


def _by_value(values: list[Any]) -> dict[Any, str]:
    return {
        value: _named([rank for rank, each in enumerate(values) if each == value])
        for value in dict.fromkeys(values)
    }


def _named(ranks: list[int]) -> str:
    if len(ranks) > 1 and ranks[-1] - ranks[0] == len(ranks) - 1:
        return f"ranks {ranks[0]}-{ranks[-1]}"
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
