"""What a task builds its models with."""

import logging
import math
import os
import shutil
from collections.abc import Callable
from functools import cached_property, partial

import torch

from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.ds_config import DEFAULT_DS_CONFIG, load_ds_config, offloads
from megatrain.config.schema import Config
from megatrain.data.loaders import stored_bytes
from megatrain.distributed.launcher import core_count, torchrun_chose_one_thread
from megatrain.distributed.mesh import Mesh
from megatrain.engines.engine import Engine, EngineSettings
from megatrain.engines.loading import create_engine, create_frozen_engine
from megatrain.engines.precision import allow_tf32, has_bf16, resolve_precision
from megatrain.errors import UserError
from megatrain.learning.learner import AUTO_TOKENS, Learner, MicroBatchLimits, is_automatic
from megatrain.learning.task import StepResult, Task
from megatrain.models.blocks import tune_block
from megatrain.models.float8 import use_float8
from megatrain.models.quantization import quantized_spec
from megatrain.models.spec import ModelSpec
from megatrain.monitor.metrics import MetricsLog
from megatrain.monitor.progress import Progress, RunLength
from megatrain.monitor.run_folder import RunFolder
from megatrain.optim.muon import muon_matrices
from megatrain.optim.optimizers import build_optimizer, optimizer_of
from megatrain.parallel.splitting import split_model

logger = logging.getLogger(__name__)

# Some ten minutes of a rank's arithmetic, after which compiling has repaid its minute or so.
_FLOPS_WORTH_COMPILING = {"cpu": 2e14, "cuda": 1e17}
_BYTES_PER_TOKEN = 4

MicroBatchFit = Callable[["Runtime", int], int]
"""Gives the most tokens in a micro-batch on a device with so many bytes."""


class Runtime:
    def __init__(self, config: Config, mesh: Mesh, folder: RunFolder | None = None) -> None:
        """Collective. Without a folder, the models are only scored."""
        self.config, self.mesh, self.folder = config, mesh, folder
        all_have_bf16 = all(mesh.world.gather(has_bf16(mesh.device)))
        self.precision = resolve_precision(config.precision, mesh.device, all_have_bf16)
        with mesh.world.together():
            ds_config = (
                load_ds_config(config.ds_config or DEFAULT_DS_CONFIG)
                if config.engine == "deepspeed"
                else None
            )
        self._settings = EngineSettings(
            mesh, self.precision, config.optim.clip or 0.0, config.fsdp, ds_config
        )
        allow_tf32(config.tf32, mesh.device)
        is_offloaded = offloads(ds_config, "optimizer") if ds_config else config.fsdp.cpu_offload
        if is_offloaded and torchrun_chose_one_thread():
            torch.set_num_threads(max(1, core_count() // mesh.local_size))
        self._specs: dict[int, ModelSpec] = {}
        self._auto_tokens = AUTO_TOKENS[mesh.device.type]
        self.resumed: Checkpoint | None = None
        """The checkpoint that this launch goes on from."""
        self.stop_request: Callable[[], str | None] = lambda: None
        """This rank's reason to give up a long wait, such as a signal."""
        self.first_step = 1
        """Of this launch."""
        self.metrics: MetricsLog | None = None
        """On the first rank, from `Task.build_learners` on."""
        self.after_step: list[Callable[[Progress, Progress, StepResult], None]] = []
        """Called on every rank, with the progress before and after a step, once that is logged and saved."""

    def samples_are_due(self, before: Progress, after: Progress) -> bool:
        length, every = RunLength(self.config.train), self.config.log.sample_every
        return length.is_due(every, before, after) or length.share(after.clock) >= 1

    def spec_of(self, task: Task) -> ModelSpec:
        """Collective. Built once, for the task's learner."""
        if id(task) not in self._specs:
            with self.mesh.world.together():
                self._specs[id(task)] = task.build_model_spec(self)
        return self._specs[id(task)]

    def learner(self, task: Task, lr_scale: float = 1.0) -> Learner:
        """Collective. Its rate is `lr_scale` times the schedule's."""
        spec = self.spec_of(task)
        del self._specs[id(task)]
        if not any(parameter.requires_grad for parameter in spec.module.parameters()):
            raise UserError("the model has no parameter to train")
        if self.config.model.activation_checkpointing != "none" and not spec.blocks:
            raise UserError("model.activation_checkpointing: this model has no list of blocks to recompute")
        if self.config.model.float8 and not spec.blocks:
            raise UserError("model.float8: this model has no list of blocks, whose linear layers it converts")
        matrices = muon_matrices(self.config.optim, spec)
        spec = task.split_model_spec(spec)
        spec = self._tune(spec, self.config.model.activation_checkpointing)
        engine = create_engine(
            spec,
            self._settings,
            partial(build_optimizer, self.config.optim, lr_scale, matrices=matrices),
        )
        optimizer_of(engine).attach(engine)
        return Learner(task, spec, engine, self)

    def split(self, spec: ModelSpec) -> ModelSpec:
        """Collective. This rank's part of a language model, as `parallel` has it."""
        return split_model(spec, self.mesh, self.config, self.precision.working)

    def frozen(self, spec: ModelSpec) -> Engine:
        """Collective. A reference or reward model, with its weights loaded."""
        return create_frozen_engine(self._tune(spec, "none"), self._settings)

    def compiles(self, spec: ModelSpec) -> bool:
        """It depends on the whole run and not on what is left, so that a resume computes the same way."""
        config, device = self.config, self.mesh.device.type
        has_compiler = shutil.which(os.environ.get("CXX", "g++")) is not None
        if config.compile is True and device == "cpu" and not has_compiler:
            raise UserError(
                "compile: compiling for the CPU needs g++ (or CXX); install it, or set compile: false"
            )
        if config.compile != "auto":
            return bool(config.compile)
        if not has_compiler or self.folder is None:
            return False
        parameters = sum(map(math.prod, spec.shapes.values()))
        flops = 6 * parameters * self._planned_tokens / self.mesh.world.size
        return flops > _FLOPS_WORTH_COMPILING[device]

    @cached_property
    def _planned_tokens(self) -> float:
        train, data = self.config.train, self.config.data
        per_unit = {"steps": train.batch_size * data.seq_len, "tokens": 1.0}
        limits = RunLength(train).limits
        if "epochs" in limits:
            per_unit["epochs"] = stored_bytes(data) / _BYTES_PER_TOKEN
        return min(limit * per_unit[unit] for unit, limit in limits.items())

    def _tune(self, spec: ModelSpec, checkpointing: str) -> ModelSpec:
        if self.config.model.float8:
            if self.precision.working != torch.bfloat16:
                raise UserError("model.float8 works on bf16 weights; set precision: amp_bf16")
            use_float8(spec.blocks, self.mesh.device)
        compiled = self.compiles(spec)
        if compiled and checkpointing != "none" and self.mesh.expert.size > 1:
            logger.warning(
                "Blocks with experts run uncompiled: the compiler can't recompute parallel.expert's exchange "
                "of tokens for model.activation_checkpointing."
            )
        if spec.quantized:
            with self.mesh.world.together():
                spec = quantized_spec(spec, self.precision.working, self.mesh.device)
        if spec.forward is not None:
            spec.forward.compiled = compiled
        for block in spec.blocks:
            tune_block(block, checkpointing, compiled, spec.shapes_vary)
        for block in spec.tower_blocks:
            tune_block(block, checkpointing, compiled=False)
        return spec

    def micro_batch_limits(self) -> MicroBatchLimits:
        return MicroBatchLimits.of(self.config, self._auto_tokens)

    def plan_micro_batch(self, fit: MicroBatchFit) -> None:
        """Collective, before any model is built. The first rank decides, for the smallest GPU."""
        mesh = self.mesh
        if mesh.device.type != "cuda" or not is_automatic(self.config.train):
            return
        memory = min(mesh.world.gather(torch.cuda.get_device_properties(mesh.device).total_memory))

        def decide() -> int:
            try:
                return fit(self, memory)
            except Exception as error:  # An estimate that fails mustn't stop a run that wouldn't.
                logger.warning(
                    "Micro-batches hold up to %d tokens; planning failed: %s", self._auto_tokens, error
                )
                return self._auto_tokens

        self._auto_tokens = mesh.world.on_rank_zero(decide)
