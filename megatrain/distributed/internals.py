"""What PyTorch has no public interface for: its flight recorder of collectives, and torchrun's store."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch._C import _distributed_c10d
from torch.distributed import Store


class Collective(NamedTuple):
    group: str
    number: int
    """Its place among the group's collectives, which is the same on every rank; 0 for a send or a receive."""
    name: str
    has_started: bool
    """Whether the GPU has reached it. Gloo doesn't say, nor does NCCL unless it times its collectives."""
    has_finished: bool


def recent_collectives() -> list[Collective]:
    """Those that this rank has called, oldest first. Their calls may have returned before they finished."""
    return [
        Collective(
            entry["process_group"][0],
            0 if entry["is_p2p"] else entry["collective_seq_id"],
            entry["profiling_name"],
            entry["state"] != "scheduled",
            entry["state"] == "completed" or entry["retired"],
        )
        for dump in _dumps(with_entries=True)
        for entry in dump.get("entries", ())
    ]


def collective_counts() -> list[Any]:
    """A cheap value that changes whenever one is called or finishes."""
    return [dump["pg_status"] for dump in _dumps(with_entries=False)]


def _dumps(with_entries: bool) -> Iterator[dict[str, Any]]:
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):  # A build for CPUs lacks the second.
        if dump := getattr(_distributed_c10d, name, None):
            yield json.loads(dump(with_entries, False))


def agents_store(arguments: list[str]) -> Store | None:
    """A client of the store in which `torchrun ARGUMENTS` meets other hosts, if those can come and go."""
    from torch.distributed.elastic.rendezvous import RendezvousParameters, c10d_rendezvous_backend, utils
    from torch.distributed.run import parse_args, parse_min_max_nnodes

    given = parse_args(arguments)
    least, most = parse_min_max_nnodes(given.nnodes)
    if given.standalone or given.rdzv_backend != "c10d" or most == 1:
        return None
    options: dict[str, Any] = utils._parse_rendezvous_config(given.rdzv_conf) | {"is_host": "0"}
    parameters = RendezvousParameters("c10d", given.rdzv_endpoint, given.rdzv_id, least, most, **options)
    return c10d_rendezvous_backend.create_backend(parameters)[1]


def round_key(run: str, number: int, name: str) -> str:
    """Where the agents keep a value for one round of their rendezvous."""
    return f"torch.rendezvous.{run}.{number}/{name}"
