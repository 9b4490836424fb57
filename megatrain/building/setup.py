"""What all of a launch's models are built under."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from megatrain.checkpoint.older import kernels_in
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.ds_config import DEFAULT_DS_CONFIG, load_ds_config, offloads
from megatrain.config.schema import Config
from megatrain.distributed.launcher import core_count, torchrun_chose_one_thread
from megatrain.distributed.mesh import Mesh
from megatrain.engines.engine import EngineSettings
from megatrain.engines.precision import Precision, allow_tf32, has_bf16, resolve_precision
from megatrain.kernels.choice import Kernels
from megatrain.monitor.run_folder import RunFolder


@dataclass(frozen=True)
class Setup:
    config: Config
    mesh: Mesh
    precision: Precision
    engine_settings: EngineSettings
    kernels: Kernels
    folder: RunFolder | None = None
    """The run folder, or None if the models are only scored."""
    resumed: Checkpoint | None = None
    """The checkpoint that this launch goes on from."""
    has_values: bool = True
    """Tensors on a fake device have none, so nothing is checked or loaded there."""

    @classmethod
    def of(
        cls,
        config: Config,
        mesh: Mesh,
        folder: RunFolder | None = None,
        resumed: Checkpoint | None = None,
        **fields: Any,
    ) -> Self:
        """Collective. The ranks agree on a precision, and each sets its process's TF32 mode and threads."""
        precision = resolve_precision(
            config.precision, mesh.device, all(mesh.world.gather(has_bf16(mesh.device)))
        )
        with mesh.world.together():
            is_deepspeed = config.engine == "deepspeed"
            ds_config = load_ds_config(config.ds_config or DEFAULT_DS_CONFIG) if is_deepspeed else None
        allow_tf32(config.tf32, mesh.device)
        is_offloaded = offloads(ds_config, "optimizer") if ds_config else config.fsdp.cpu_offload
        if is_offloaded and torchrun_chose_one_thread():
            torch.set_num_threads(max(1, core_count() // mesh.local_size))
        settings = EngineSettings(mesh, precision, config.optim.clip or 0.0, config.fsdp, ds_config)
        earlier = kernels_in(resumed.state) if resumed else {}
        kernels = Kernels(config.kernels, mesh.device, mesh.world, earlier, fields.get("has_values", True))
        return cls(config, mesh, precision, settings, kernels, folder, resumed, **fields)

    @property
    def first_step(self) -> int:
        """The number of this launch's first step."""
        return 1 + (self.resumed.state["progress"].get("step", 0) if self.resumed else 0)
