"""The ways to shard a run, and the footprint of a model under each."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from megatrain.config.ds_config import DEFAULT_DS_CONFIG, describe_layout, load_ds_config
from megatrain.config.schema import Config, FsdpConfig
from megatrain.distributed.agreement import Ranks
from megatrain.distributed.mesh import Mesh
from megatrain.engines.deepspeed_config import runtime_config
from megatrain.engines.engine import EngineSettings
from megatrain.engines.fsdp import shard_count
from megatrain.engines.precision import Precision
from megatrain.planning.footprint import Footprint, FsdpFootprint, LoneFootprint, PipelineFootprint
from megatrain.planning.hardware import Hardware
from megatrain.planning.models import PlannedModel
from megatrain.planning.zero_footprint import zero_footprint

_SHIPPED = ("zero0", "zero1", "zero2", "zero2_offload", "zero3", "zero3_offload")


def every_layout(config: Config, hardware: Hardware) -> Iterator[Config]:
    """The run under each way to shard, with its other settings as they are."""
    ranks, host = hardware.ranks, hardware.ranks_per_host
    groups = [size for size in range(host, ranks, host) if ranks % size == 0 and size > 1]
    for fsdp in (
        *([FsdpConfig(sharding="replicate")] if ranks > 1 else []),
        *(FsdpConfig(sharding="hybrid", shard_size=size) for size in groups),
        FsdpConfig(),
        FsdpConfig(cpu_offload=True),
    ):
        yield config.model_copy(update={"engine": "fsdp", "ds_config": None, "fsdp": fsdp})
    for name in _SHIPPED:
        yield config.model_copy(
            update={"engine": "deepspeed", "ds_config": f"{name}.json", "fsdp": FsdpConfig()}
        )


def layouts_for_splits(config: Config, hardware: Hardware) -> Iterator[Config]:
    """The run's own, and FSDP's sharding over all ranks and within a host."""
    among = _sharding_ranks(config, hardware)
    hybrid = [FsdpConfig(sharding="hybrid")] if 1 < among.ranks_per_host < among.ranks else []
    yield config
    for fsdp in (FsdpConfig(), *hybrid):
        if (config.engine, config.fsdp) != ("fsdp", fsdp):
            yield config.model_copy(update={"engine": "fsdp", "ds_config": None, "fsdp": fsdp})


def layout_name(config: Config, hardware: Hardware) -> str:
    if _is_lone(config, hardware):
        return "a single device"
    parallel = config.parallel
    splits = [f"{axis} {degree}" for axis, degree in parallel.degrees.items() if degree > 1]
    interleaved = f" with {parallel.virtual_stages} stages each" if parallel.virtual_stages > 1 else ""
    return ", ".join([_sharding_name(config, _sharding_ranks(config, hardware)), *splits]) + interleaved


def _sharding_name(config: Config, hardware: Hardware) -> str:
    if config.engine == "deepspeed":
        return describe_layout(load_ds_config(config.ds_config or DEFAULT_DS_CONFIG))
    fsdp = config.fsdp
    groups = f" in groups of {_shards(fsdp, hardware)}" if fsdp.sharding == "hybrid" else ""
    return f"FSDP {fsdp.sharding}{groups}" + (" with offload" if fsdp.cpu_offload else "")


def footprint(model: PlannedModel, config: Config, precision: Precision, hardware: Hardware) -> Footprint:
    """It raises what the engine would, for a layout that can't run."""
    if _is_lone(config, hardware):
        return LoneFootprint(model, config.fsdp, 1, precision, hardware)
    hardware = _sharding_ranks(config, hardware)
    if config.engine == "fsdp":
        kind = PipelineFootprint if model.parallel.pipeline > 1 else FsdpFootprint
        return kind(model, config.fsdp, _shards(config.fsdp, hardware), precision, hardware)
    mesh = Mesh.data_parallel(
        Ranks(0, hardware.ranks), torch.device(hardware.device), hardware.ranks_per_host
    )
    settings = EngineSettings(
        mesh, precision, ds_config=load_ds_config(config.ds_config or DEFAULT_DS_CONFIG)
    )
    started_with = runtime_config(settings, model.spec, trains=bool(model.trained))
    return zero_footprint(model, started_with, precision, hardware.ranks)


def _is_lone(config: Config, hardware: Hardware) -> bool:
    return hardware.ranks == 1 and config.engine == "fsdp" and not config.fsdp.cpu_offload


def _sharding_ranks(config: Config, hardware: Hardware) -> Hardware:
    """The ranks that hold the same slices of the same stages."""
    ranks = hardware.ranks // (config.parallel.ranks_per_layer * config.parallel.pipeline)
    neighbours = math.gcd(max(1, hardware.ranks_per_host // config.parallel.ranks_per_layer), ranks)
    return replace(hardware, ranks=ranks, ranks_per_host=neighbours)


def _shards(config: FsdpConfig, hardware: Hardware) -> int:
    return shard_count(config, hardware.ranks, hardware.ranks_per_host)
