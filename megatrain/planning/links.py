"""What collectives cost on hosts of H100s with an InfiniBand adapter each, for plans and simulated steps."""

from typing import NamedTuple


class Link(NamedTuple):
    name: str
    bytes_per_s: float
    """What one GPU sends, while it receives as much."""
    latency_s: float


# Four fifths of NVLink 4's 450 GB/s, nine tenths of 400 Gb/s, and a copy through PCIe beside others.
NVLINK = Link("NVLink", 360e9, 10e-6)
INFINIBAND = Link("InfiniBand", 45e9, 25e-6)
HOST_MEMORY = Link("PCIe", 10e9, 10e-6)
_HOP_S = 5e-6


class Transfer(NamedTuple):
    link: Link
    """The one that sets the pace."""
    sending_s: float
    latency_s: float


def ring_transfer(sent: float, ranks: int, on_host: int) -> Transfer:
    """An all-gather, reduce-scatter or all-reduce in which each rank sends so many bytes to the next.

    NCCL lays a ring through each adapter, so the group's ranks on a host add up their adapters' rates.
    """
    if on_host >= ranks:
        return exchange_transfer(sent, 0)
    rate = min(NVLINK.bytes_per_s, on_host * INFINIBAND.bytes_per_s)
    return Transfer(INFINIBAND, sent / rate, INFINIBAND.latency_s + ranks // on_host * _HOP_S)


def exchange_transfer(near: float, far: float) -> Transfer:
    """An all-to-all or a send, with so many bytes for ranks on this host, and so many for the others."""
    both = (
        Transfer(link, size / link.bytes_per_s, link.latency_s)
        for link, size in ((NVLINK, near), (INFINIBAND, far))
    )
    return max(both, key=lambda each: each.sending_s)
