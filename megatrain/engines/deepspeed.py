"""The engine on DeepSpeed ZeRO, stages 0 to 3."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from megatrain.config.ds_config import describe_layout, zero_stage
from megatrain.distributed import fingerprints
from megatrain.engines import deepspeed_internals as internals
from megatrain.engines.deepspeed_config import runtime_config
from megatrain.engines.engine import EngineSettings, LossScale, OptimizerFactory, Update
from megatrain.engines.model_parallel import counts_here, joined, sum_in_backward
from megatrain.engines.root import Root, infer_through, run_backward_through
from megatrain.engines.updates import excess_over, is_within, squared_norm
from megatrain.errors import UserError
from megatrain.models.spec import ModelSpec, move_buffers, set_storage, stored_as

T = TypeVar("T")


class DeepSpeedEngine:
    def __init__(
        self, spec: ModelSpec, settings: EngineSettings, make_optimizer: OptimizerFactory | None
    ) -> None:
        assert settings.ds_config is not None
        self.module, self.mesh, self._settings = spec.module, settings.mesh, settings
        self._deepspeed = internals.import_deepspeed(settings.mesh)
        self._mpu = internals.groups_of(self._deepspeed, self.mesh)
        self._stage, self.layout = zero_stage(settings.ds_config), describe_layout(settings.ds_config)
        self._parameters = dict(self.module.named_parameters())
        trained = {name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad}
        shapes, self._placements = spec.shapes, spec.placements
        config = runtime_config(settings, spec, trains=make_optimizer is not None)
        internals.check_config(self._deepspeed, config)
        self._allocate(config)
        self._root = self._build_root(spec)
        self._is_last = True
        for name in trained if self._placements else ():
            sum_in_backward(trained[name], self._placements[name].copies, lambda: self._is_last)
            internals.count_in_norm(trained[name], counts_here(self._placements[name]))

        self.optimizer = make_optimizer(dict(trained), shapes) if make_optimizer else None
        self._most_norm: float | None = None
        self._grad_norm = math.nan
        self._earlier_gradients: dict[Tensor, Tensor] = {}
        if self.optimizer is not None:
            self._optimizer_step = self.optimizer.step
            self.optimizer.step = self._gated_step  # type: ignore[method-assign,assignment]
        # Below stage 3 weights are whole on every rank, so a frozen model has nothing to ask of DeepSpeed.
        self._engine = self._initialize(config) if self.optimizer or self._stage == 3 else None
        self._inferring = internals.tracing_apart(self._engine) if self._engine else nullcontext
        run_backward_through(spec.blocks)

        rank = settings.mesh.shard.rank
        self.shards = {
            name: internals.master_shard(self._engine, p, rank).placed(self._placements.get(name))
            for name, p in trained.items()
        }
        self.frozen_shards = {
            name: internals.working_shard(p, rank).placed(self._placements.get(name))
            for name, p in self._parameters.items()
            if name not in trained
        }

    def _allocate(self, config: dict[str, Any]) -> None:
        device, dtype = self.mesh.device, self._settings.precision.working
        for parameter in self._parameters.values():
            set_storage(
                parameter, torch.zeros(parameter.shape, dtype=stored_as(parameter, dtype), device=device)
            )
            if self._stage == 3:
                internals.partition(self._deepspeed, parameter, config, self._mpu)
        move_buffers(self.module, device)

    def _build_root(self, spec: ModelSpec) -> Root:
        """DeepSpeed sees the blocks as leaves and all other parameters as the root's own.

        Left to hook every submodule, it would gather in an order that depends on what each batch uses.
        """
        root = Root(self.module, spec.blocks)
        for index, slot in enumerate(root.slots):
            root.register_parameter(f"parameter{index}", getattr(*slot))
        for index, block in enumerate(spec.blocks):
            root.add_module(f"block{index}", block)
            self._deepspeed.utils.set_z3_leaf_module(block, True)
        return root

    def _initialize(self, config: dict[str, Any]) -> Any:
        try:
            with internals.reducing_by_parameter():
                engine, *_ = self._deepspeed.initialize(
                    model=self._root,
                    optimizer=self.optimizer,
                    config=config,
                    mpu=self._mpu,
                    dist_init_required=False,
                )
        except (AssertionError, NotImplementedError, ValueError) as error:
            raise UserError(f"ds_config: DeepSpeed refuses it: {error}") from None
        internals.locate_masters(engine)
        internals.spare_passes(engine)
        if self.optimizer and self._settings.precision.scales_loss:
            internals.loss_scaler(engine).raise_error_at_min_scale = False  # The loop counts the skips.
        return engine

    def refresh(self) -> None:
        if self._engine is not None:
            internals.refresh_working_weights(self._engine)

    def infer(self, compute: Callable[[], T]) -> T:
        with self._inferring():
            return infer_through(self._root if self._engine is None else self._engine, compute)

    def accumulate(self, compute: Callable[[], Tensor], last: bool) -> None:
        assert self._engine is not None
        self._is_last = last
        with self._saving_weights_by_reference():
            loss = self._engine(compute)
        loss = loss * self.mesh.shard.size
        if self._stage == 0 and (state := self.loss_scale()):
            # Stage 0 divides the gradient by the loss scale, but doesn't multiply the loss by it.
            loss.register_hook(lambda grad: torch.full_like(grad, state.scale))
        with fingerprints.of_backward(loss):
            self._engine.backward(loss, scale_wrt_gas=False)
        if self._stage == 0 and self._settings.precision.working != torch.float32:
            self._accumulate_in_fp32(last)
            for name, placement in self._placements.items():
                if (gradient := self._parameters[name].grad) is not None:
                    internals.count_in_norm(gradient, counts_here(placement))

    def _accumulate_in_fp32(self, last: bool) -> None:
        """Stage 0 would add micro-batches up in 16 bits, and the update would depend on their number."""
        if last and not self._earlier_gradients:
            return
        for parameter in self._parameters.values():
            if parameter.grad is not None:
                total = parameter.grad.float().add_(self._earlier_gradients.pop(parameter, 0))
                parameter.grad = total.to(parameter.dtype) if last else None
                if not last:
                    self._earlier_gradients[parameter] = total

    def _saving_weights_by_reference(self) -> AbstractContextManager[Any]:
        """Autograd would keep each gathered weight alive until backward, through the views that it saves."""
        if self._stage < 3:
            return nullcontext()

        def pack(tensor: Tensor) -> Any:
            base = tensor if tensor._base is None else tensor._base
            if not isinstance(base, nn.Parameter) or not internals.is_partitioned(base):
                return tensor.detach()
            return base, tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()

        def unpack(saved: Any) -> Tensor:
            if isinstance(saved, Tensor):
                return saved
            base, shape, strides, offset = saved
            return base.detach().as_strided(shape, strides, base.storage_offset() + offset)

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    def reduce(self, sums: Tensor) -> list[float]:
        return self.mesh.loss.all_reduce(sums.double()).tolist()

    def apply(self, most_norm: float = math.inf) -> Update:
        assert self._engine is not None
        self._most_norm, self._grad_norm = most_norm, math.inf  # After an overflow, no step measures it.
        self._engine.step()
        self._most_norm = None
        return Update(self._grad_norm, is_within(self._grad_norm, most_norm))

    def discard(self) -> float:
        # Only a whole step clears every buffer of every stage; `zero_grad` leaves ZeRO-2's behind.
        return self.apply(-math.inf).grad_norm

    def _gated_step(self) -> None:
        """The optimizer's step, which DeepSpeed calls once it has the norm, and may call for each group."""
        if self._most_norm is None:  # Stage 0 tries it out at start-up.
            return
        assert self.optimizer is not None
        self.optimizer.show_gradients()
        if self._is_plain_data_parallel:
            gradients = {name: p.grad for name, p in self._parameters.items() if p.grad is not None}
            counted = [each for name, each in gradients.items() if counts_here(self._placements.get(name))]
            self._grad_norm = math.sqrt(
                self.mesh.layer.all_reduce(squared_norm(counted, self.mesh.device)).item()
            )
            options: dict[str, Any] = {"divisor": excess_over(self._grad_norm, self._settings.clip)}
        else:
            if math.isinf(self._grad_norm):
                self._grad_norm = internals.grad_norm(self._engine) / self._scale_in_reported_norm
            options = internals.step_options(self._engine)
        if is_within(self._grad_norm, self._most_norm):
            self._optimizer_step(**options)

    @property
    def _is_plain_data_parallel(self) -> bool:
        """Stage 0 in fp32, where DeepSpeed neither measures the gradient nor checks that it is finite."""
        return self._stage == 0 and self._settings.precision.working == torch.float32

    @property
    def _scale_in_reported_norm(self) -> float:
        """Stage 0 reports the norm of the scaled gradient."""
        scale = self.loss_scale()
        return scale.scale if scale and self._stage == 0 else 1.0

    def close(self) -> None:
        if self._engine is not None:
            self._engine.destroy()

    def loss_scale(self) -> LossScale | None:
        return internals.read_loss_scale(self._engine) if self._settings.precision.scales_loss else None

    def set_loss_scale(self, state: LossScale) -> None:
        if self._settings.precision.scales_loss:
            internals.write_loss_scale(self._engine, state)

    def whole_weights(self) -> Iterator[tuple[str, Tensor]]:
        return joined(self._slices(), self._placements, self.mesh, self._settings.precision.working)

    def _slices(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._parameters.items():
            with self._deepspeed.zero.GatheredParameters(parameter, enabled=self._stage == 3):
                whole = parameter.data
            yield name, whole
