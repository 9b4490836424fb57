"""What a rank can tell about the launcher that started it."""

import os
import socket
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil


def is_restart() -> bool:
    """Whether torchrun, Slurm or Kubernetes, rather than the user, is running the command again."""
    counts = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT", "JOBSET_RESTART_ATTEMPT")
    return any(os.environ.get(key) not in (None, "", "0") for key in counts)


def note_start(run: str) -> None:
    """torchrun counts no restart when it takes in a host, so a rank leaves word for its successors."""
    with suppress(OSError, LookupError):
        _note_of(run).write_text(str(os.getpid()))


def has_started_before(run: str) -> bool:
    """Whether an earlier process of this torchrun has begun the run in that folder."""
    with suppress(OSError, LookupError):
        return _note_of(run).read_text() != str(os.getpid())
    return False


def _note_of(run: str) -> Path:
    agents_folder = Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents[2]
    return agents_folder / f"megatrain-{zlib.crc32(os.fsencode(run)):08x}-{os.environ['LOCAL_RANK']}"


def is_first_on_host() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def spans_hosts_under_torchrun() -> bool:
    return is_under_torchrun() and os.environ.get("GROUP_WORLD_SIZE", "1") != "1"


def has_restarts_left() -> bool:
    used, allowed = (
        int(os.environ.get(f"TORCHELASTIC_{key}", 0)) for key in ("RESTART_COUNT", "MAX_RESTARTS")
    )
    return used < allowed


def torchrun_chose_one_thread() -> bool:
    """torchrun does so unless the user has set a number, which its own first environment shows."""
    if not is_under_torchrun() or os.environ.get("OMP_NUM_THREADS") != "1":
        return False
    try:
        return "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ()
    except psutil.Error:
        return False


def own_address() -> tuple[socket.AddressFamily, str]:
    """The address that gloo takes, since the other hosts are known to reach that."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    found = [(each.family, each.address) for each in psutil.net_if_addrs().get(interface, ())]
    with suppress(OSError):
        found = found or [(each[0], str(each[4][0])) for each in socket.getaddrinfo(socket.gethostname(), 0)]
    for family, host in found:
        if family in (socket.AF_INET, socket.AF_INET6):
            with suppress(OSError), socket.create_server((host, 0), family=family):
                return family, host
    return socket.AF_INET, "127.0.0.1"


def core_count() -> int:
    return min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)


@cache
def launcher_chain() -> list[tuple[psutil.Process, int]]:
    """Each process whose parent is part of the launcher, with that parent as it was at the first call."""
    if not {"LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        return []
    chain = [(psutil.Process(), os.getppid())]
    with suppress(psutil.Error):
        # `deepspeed` starts the ranks through a second process, to which it forwards no signal.
        parent = psutil.Process(os.getppid())
        if "deepspeed.launcher.launch" in parent.cmdline():
            chain.append((parent, parent.ppid()))
    return chain


def launcher_has_ended() -> bool:
    try:
        return any(process.ppid() != parent for process, parent in launcher_chain())
    except psutil.NoSuchProcess:
        return True
