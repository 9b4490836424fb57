"""What a task builds its models with."""

import logging
import os
import shutil
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from megatrain.config.errors import UserError
from megatrain.config.schema import Config
from megatrain.data.feeds import stored_bytes
from megatrain.distributed.world import World
from megatrain.engines.create import create_engine, create_frozen_engine
from megatrain.engines.ds_config import DEFAULT_DS_CONFIG, load_ds_config
from megatrain.engines.engine import Engine, EngineSettings
from megatrain.engines.precision import Precision, has_bf16, resolve_precision
from megatrain.models.blocks import tune_block
from megatrain.models.float8 import use_float8
from megatrain.models.skeleton import Blueprint
from megatrain.monitor.metrics import MetricsLog
from megatrain.monitor.run_folder import RunFolder
from megatrain.training.learner import Learner
from megatrain.training.micro_batches import AUTO_TOKENS, MicroBatchLimits, is_automatic
from megatrain.training.muon import muon_matrices
from megatrain.training.optimizers import build_optimizer, optimizer_of
from megatrain.training.progress import Progress, RunLength
from megatrain.training.task import AfterStep, Objective

logger = logging.getLogger(__name__)

Row = TypeVar("Row")

# Some ten minutes of a rank's arithmetic, after which compiling has repaid its minute or so.
_FLOPS_WORTH_COMPILING = {"cpu": 2e14, "cuda": 1e17}
_BYTES_PER_TOKEN = 4

MicroBatchFit = Callable[[World, Precision, int], int]
"""Gives the most tokens in a pass on a device with so many bytes."""


class Runtime:
    def __init__(self, config: Config, world: World, folder: RunFolder | None = None) -> None:
        """Collective. Without a folder, the models are only scored."""
        self.config, self.world, self.folder = config, world, folder
        all_have_bf16 = all(world.ranks.gather(has_bf16(world.device)))
        self.precision = resolve_precision(config.precision, world.device, all_have_bf16)
        with world.ranks.together():
            ds_config = (
                load_ds_config(config.ds_config or DEFAULT_DS_CONFIG)
                if config.engine == "deepspeed"
                else None
            )
        self._settings = EngineSettings(
            world, self.precision, config.optim.clip or 0.0, config.fsdp, ds_config
        )
        if world.device.type == "cuda":
            torch.set_float32_matmul_precision("high" if config.tf32 else "highest")
            torch.backends.cudnn.allow_tf32 = config.tf32
        self._auto_tokens = AUTO_TOKENS[world.device.type]
        self.first_step = 1
        """Of this launch."""
        self.metrics: MetricsLog | None = None
        """On the first rank, from `Task.start` on."""
        self.after_step: list[AfterStep] = []
        """What a task wants called, on every rank, when a step has been logged, evaluated and saved."""

    def samples_are_due(self, before: Progress, after: Progress) -> bool:
        length, every = RunLength(self.config.train), self.config.log.sample_every
        return length.is_due(every, before, after) or length.share(after.clock) >= 1

    def learner(
        self, blueprint: Blueprint, objective: Objective[Row, Any], lr_scale: float = 1.0
    ) -> Learner[Row]:
        """Collective. Its rate is `lr_scale` times the schedule's."""
        if not any(parameter.requires_grad for parameter in blueprint.module.parameters()):
            raise UserError("the model has no parameter to train")
        self._tune(blueprint, self.config.model.activation_checkpointing)
        matrices = muon_matrices(self.config.optim, blueprint)
        engine = create_engine(
            blueprint,
            self._settings,
            partial(build_optimizer, self.config.optim, lr_scale, matrices=matrices),
        )
        optimizer_of(engine).attach(engine, self.world)
        return Learner(engine, objective, blueprint.weights, self.micro_batch_limits(), self.world)

    def frozen(self, blueprint: Blueprint) -> Engine:
        """Collective. A reference or reward model, with its weights loaded."""
        self._tune(blueprint, "none")
        return create_frozen_engine(blueprint, self._settings)

    def compiles(self, blueprint: Blueprint) -> bool:
        """It depends on the whole run and not on what is left, so that a resume computes the same way."""
        config, device = self.config, self.world.device.type
        has_compiler = shutil.which(os.environ.get("CXX", "g++")) is not None
        if config.compile is True and device == "cpu" and not has_compiler:
            raise UserError(
                "compile: compiling for the CPU needs g++ (or CXX); install it, or set compile: false"
            )
        if config.compile != "auto":
            return bool(config.compile)
        if not has_compiler or self.folder is None:
            return False
        parameters = sum(parameter.numel() for parameter in blueprint.module.parameters())
        flops = 6 * parameters * self._planned_tokens / self.world.data_size
        return flops > _FLOPS_WORTH_COMPILING[device]

    @cached_property
    def _planned_tokens(self) -> float:
        train, data = self.config.train, self.config.data
        per_unit = {"steps": train.batch_size * data.seq_len, "tokens": 1.0}
        limits = RunLength(train).limits
        if "epochs" in limits:
            per_unit["epochs"] = stored_bytes(data) / _BYTES_PER_TOKEN
        return min(limit * per_unit[unit] for unit, limit in limits.items())

    def _tune(self, blueprint: Blueprint, checkpointing: str) -> None:
        if checkpointing != "none" and not blueprint.blocks:
            raise UserError("model.activation_checkpointing: this model has no list of blocks to recompute")
        if self.config.model.float8:
            if self.precision.working != torch.bfloat16:
                raise UserError("model.float8 works on bf16 weights; set precision: amp_bf16")
            use_float8(blueprint.blocks, self.world.device)
        compiled = self.compiles(blueprint)
        for block in blueprint.blocks:
            tune_block(block, checkpointing, compiled, blueprint.shapes_vary)

    def micro_batch_limits(self) -> MicroBatchLimits:
        return MicroBatchLimits.of(self.config.train, self._auto_tokens)

    def plan_micro_batch(self, fit: MicroBatchFit) -> None:
        """Collective, before any model is built. The first rank decides, for the smallest GPU."""
        world = self.world
        if world.device.type != "cuda" or not is_automatic(self.config.train):
            return
        memory = min(world.ranks.gather(torch.cuda.get_device_properties(world.device).total_memory))

        def decide() -> int:
            try:
                return fit(world, self.precision, memory)
            except Exception as error:  # An estimate that fails mustn't stop a run that wouldn't.
                logger.warning(
                    "Micro-batches hold up to %d tokens; planning failed: %s", self._auto_tokens, error
                )
                return self._auto_tokens

        self._auto_tokens = world.ranks.first_does(decide)
