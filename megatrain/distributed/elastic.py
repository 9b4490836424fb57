"""torchrun's rendezvous, which a rank reaches by reading its agent's command line.

By default each agent keeps the address of the first rank 0 for good. Only a new rank 0 announces another, so
the other agents don't learn of it, and one that joins waits in vain for any. The ranks make up for both.
"""

import os
from collections.abc import Iterator
from contextlib import suppress

import psutil
import torch.distributed as dist

from megatrain.distributed.internals import agents_store, round_key

_ROUNDS_AHEAD = 100


def rendezvous_store() -> dist.Store | None:
    """The store in which the agents meet, if the address that they gave this rank may be outdated."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    return next(map(agents_store, _torchrun_arguments()), None)


def announce(store: dist.Store) -> None:
    """Leave the first rank's address for agents that join in later rounds, of which not all start ranks."""
    run = os.environ["TORCHELASTIC_RUN_ID"]
    launches = store.add(f"megatrain/{run}/launches", 1)
    address = {
        round_key(run, number, name): os.environ[name]
        for number in range(launches, launches + _ROUNDS_AHEAD)
        for name in ("MASTER_ADDR", "MASTER_PORT")
    }
    store.multi_set(list(address), list(address.values()))  # type: ignore[attr-defined]


def _torchrun_arguments() -> Iterator[list[str]]:
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            words = parent.cmdline()
            for index, word in enumerate(words):
                if os.path.basename(word) in ("torchrun", "torch.distributed.run"):
                    yield words[index + 1 :]
