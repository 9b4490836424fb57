"""PyTorch's flight recorder, which has no public interface. It notes each collective of NCCL and gloo."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch._C import _distributed_c10d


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
