"""What a rank can tell about the launcher that started it."""

import os
from contextlib import suppress
from functools import cache

import psutil


def is_restart() -> bool:
    """Whether torchrun or Slurm, rather than the user, is running the command again."""
    return any(
        os.environ.get(key, "0") != "0" for key in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    )


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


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
