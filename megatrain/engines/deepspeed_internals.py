"""Every use of DeepSpeed beyond its documented interface."""

import logging
import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, cast

import torch
from pydantic import ValidationError
from torch import Tensor

from megatrain.distributed.mesh import Mesh
from megatrain.distributed.shards import LocalShard
from megatrain.engines.engine import LossScale
from megatrain.engines.updates import squared_norm
from megatrain.errors import UserError
from megatrain.models.extending import replacing


def import_deepspeed(mesh: Mesh) -> Any:
    """DeepSpeed, on our device and process group."""
    os.environ["DS_ACCELERATOR"] = mesh.device.type
    os.environ.setdefault("LOCAL_RANK", "0")
    try:
        import deepspeed
    except ImportError as error:
        raise UserError(
            f"engine: deepspeed can't be imported ({error}); install it, or use engine: fsdp"
        ) from None
    warnings.filterwarnings("ignore", r"`torch.distributed.\w+` is deprecated", FutureWarning)
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # ZeRO-1 in bf16 prints a memory report for each group of parameters, whatever the log level.
    deepspeed.runtime.bf16_optimizer.see_memory_usage = lambda *_, **__: None
    # It would compile a shared-memory operator that only its inference uses, which takes a minute.
    with replacing(import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None):
        deepspeed.init_distributed(dist_init_required=False, verbose=False)
    # It would make a second group of all ranks, and keep it after its run.
    deepspeed.utils.groups._WORLD_GROUP = mesh.world.device_group
    if mesh.device.type == "cpu":
        # It refuses fp16 on a CPU that only emulates it, though the results are right.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    return deepspeed


def check_config(deepspeed: Any, config: dict[str, Any]) -> None:
    try:
        deepspeed.DeepSpeedConfig(config)
    except Exception as error:  # A wrong value raises whatever its first use does.
        reason = str(error)
        if isinstance(error, ValidationError):
            reason = "; ".join(
                f"{'.'.join(map(str, problem['loc'])) or error.title}: {problem['msg']}"
                for problem in error.errors()
            ).replace("Extra inputs are not permitted", "it has no such key")
        raise UserError(f"ds_config: DeepSpeed refuses it: {reason}") from None


def groups_of(deepspeed: Any, mesh: Mesh) -> Any:
    """The groups of a tensor or expert split, in the form that DeepSpeed calls an `mpu`."""
    deepspeed.utils.groups.mpu = None  # It would keep an earlier engine's.
    if mesh.layer.size == 1:
        return None
    return SimpleNamespace(
        get_data_parallel_rank=lambda: mesh.shard.rank,
        get_data_parallel_world_size=lambda: mesh.shard.size,
        get_data_parallel_group=partial(mesh.sharding(mesh.shard.size).get_group, "shard"),
        get_model_parallel_rank=lambda: mesh.layer.rank,
        get_model_parallel_world_size=lambda: mesh.layer.size,
        get_model_parallel_group=lambda: mesh.layer.device_group,
    )


def count_in_norm(tensor: Any, counts_here: bool) -> None:
    """A layer's later ranks count only what has this mark: a parameter, or at stage 0 its gradient."""
    tensor.tensor_model_parallel = counts_here


def partition(deepspeed: Any, parameter: Tensor, config: dict[str, Any], mpu: Any) -> None:
    """Turn one parameter into a ZeRO-3 shard."""
    holder, group = torch.nn.ParameterList([parameter]), mpu and mpu.get_data_parallel_group()
    # It takes only floating types, and converts nothing that exists already.
    dtype = parameter.dtype if parameter.is_floating_point() else None
    deepspeed.zero.Init(holder, group, config_dict_or_path=config, dtype=dtype, mpu=mpu)


def reducing_by_parameter() -> AbstractContextManager[Any]:
    """A context for `initialize`, which makes ZeRO-3 reduce a block's gradients as each is finished.

    It would reduce them at the end of each call's backward pass, which is too early for a block that is
    called twice, or by keywords.
    """
    return replacing(import_module("deepspeed.runtime.zero.stage3"), "z3_leaf_parameter", lambda _: False)


def locate_masters(engine: Any) -> None:
    """`round_robin_gradients` reorders the flat buffers, but DeepSpeed maps them in their first order."""
    wrapper = engine.optimizer
    if getattr(wrapper, "round_robin_gradients", False):
        with replacing(wrapper, "bit16_groups", wrapper.round_robin_bit16_groups):
            wrapper._link_all_hp_params()


class _FewerPasses:
    """Mixed into ZeRO-3's optimizer, whose update would copy the gradient three times and scale it once."""

    averaged_gradients: Any
    fp32_partitioned_groups_flat: Any
    fp16_partitioned_groups_flat: Any
    step_options: dict[str, Any]
    """The arguments for the next call of our optimizer's `step`."""

    def get_grad_norm_direct(self, gradients: list[Tensor], params: Any, norm_type: int = 2) -> Tensor:
        norms = [squared_norm([gradient], gradient.device).sqrt()[None] for gradient in gradients]
        return cast(Any, super()).get_grad_norm_direct(norms, params, norm_type)

    def _prepare_fp32_grad_for_sub_group(self, group: int) -> None:
        """A sub-group's gradients lie side by side in one buffer, so a view serves as their flat tensor."""
        master, parts = self.fp32_partitioned_groups_flat[group], self.averaged_gradients[group]
        is_dense = all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(parts))
        if is_dense and all(part.dtype == master.dtype for part in parts):
            master.grad, self.averaged_gradients[group] = parts[0].as_strided(master.shape, (1,)), None
        else:
            cast(Any, super())._prepare_fp32_grad_for_sub_group(group)

    def unscale_and_clip_grads(self, group: int, total_norm: Tensor) -> None:
        master, working = self.fp32_partitioned_groups_flat[group], self.fp16_partitioned_groups_flat[group]
        divisor = float(cast(Any, self)._combined_grad_scale(total_norm))
        is_beside = working is not None and working.device == master.device and working.dtype != master.dtype
        self.step_options = {"divisor": divisor, "copies": {master: working.data} if is_beside else {}}

    def _reassign_or_swap_out_partitioned_parameters(self, group: int) -> None:
        options, self.step_options = self.step_options, {}
        if not options.get("copies"):
            cast(Any, super())._reassign_or_swap_out_partitioned_parameters(group)

    def _DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads(self, params: Any, dtype: torch.dtype) -> Any:
        if torch.distributed.get_world_size(cast(Any, self)._get_param_partition_group(params[0])) == 1:
            return [parameter.grad.reshape(-1) for parameter in params]
        return cast(Any, super())._DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads(params, dtype)


def spare_passes(engine: Any) -> None:
    """Call this right after `initialize`. An offloaded optimizer has its own buffers, and stays as it is."""
    wrapper = engine.optimizer
    if hasattr(wrapper, "fp32_partitioned_groups_flat") and not wrapper.offload_optimizer:
        wrapper.__class__ = type(type(wrapper).__name__, (_FewerPasses, type(wrapper)), {})
        wrapper.step_options = {}


def grad_norm(engine: Any) -> float:
    """The norm during a step, which the engine itself learns only when the update is made."""
    return float(engine.optimizer._global_grad_norm)


def step_options(engine: Any) -> dict[str, Any]:
    return getattr(engine.optimizer, "step_options", {})


def tracing_apart(engine: Any) -> Callable[[], AbstractContextManager[Any]]:
    """Makes contexts in which ZeRO-3 records and follows another order of fetches.

    It prefetches by the last pass's order, which it would lose whenever inference and training take turns.
    """
    offload = getattr(engine.optimizer, "parameter_offload", None)
    if offload is None:
        return nullcontext
    coordinator = type(offload.param_coordinator)(
        offload._prefetch_bucket_sz,
        offload._max_reuse_distance_in_numel,
        offload._max_available_parameters_in_numel,
        offload._DeepSpeedZeRoOffload__allgather_stream,
        offload._DeepSpeedZeRoOffload__inflight_param_registry,
        fast_sharding_for_leaf_module=offload.fast_sharding_for_leaf_module,
    )
    return partial(replacing, offload, "param_coordinator", coordinator)


def true_shape(parameter: Any) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def is_partitioned(parameter: Any) -> bool:
    return hasattr(parameter, "ds_tensor")


def working_shard(parameter: Any, rank: int) -> LocalShard:
    """This rank's part of the working weights, which is all there is of a frozen parameter."""
    if not is_partitioned(parameter):
        return LocalShard.of_range(
            true_shape(parameter), 0, parameter.numel(), parameter.detach(), is_replica=rank > 0
        )
    return _zero3_shard(parameter, rank, parameter.ds_tensor, 0)


def master_shard(engine: Any, parameter: Any, rank: int) -> LocalShard:
    wrapper, shape = engine.optimizer, true_shape(parameter)
    if is_partitioned(parameter):
        group, offset, _ = wrapper.grad_position[wrapper.get_param_id(parameter)]
        return _zero3_shard(parameter, rank, wrapper.fp32_partitioned_groups_flat[group], offset)
    if hasattr(parameter, "_hp_mapping"):  # ZeRO-1 and ZeRO-2
        mapping = parameter._hp_mapping
        groups = engine.basic_optimizer.param_groups
        if mapping is None:
            working = getattr(wrapper, "bit16_groups", None) or wrapper.bf16_groups  # ZeRO-1 in amp_bf16
            group = next(at for at, some in enumerate(working) if any(p is parameter for p in some))
            return LocalShard.of_range(shape, 0, 0, groups[group]["params"][0])
        holder, address = groups[mapping.param_group_index]["params"][0], mapping.hp_fragment_address
        return LocalShard.of_range(
            shape, mapping.lp_fragment_address.start, address.numel, holder, address.start
        )
    return LocalShard.of_range(
        shape, 0, parameter.numel(), _zero0_masters(wrapper).get(parameter, parameter), is_replica=rank > 0
    )


def _zero3_shard(parameter: Any, rank: int, holder: Tensor, offset: int) -> LocalShard:
    size = parameter.ds_tensor.ds_numel
    length = min(size, max(0, parameter.ds_numel - rank * size))
    return LocalShard.of_range(true_shape(parameter), rank * size, length, holder, offset)


def _zero0_masters(wrapper: Any) -> dict[Tensor, Tensor]:
    groups = zip(getattr(wrapper, "fp16_groups", []), getattr(wrapper, "fp32_groups", []), strict=True)
    return {working: master for pair in groups for working, master in zip(*pair, strict=True)}


@torch.no_grad()
def refresh_working_weights(engine: Any) -> None:
    wrapper = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        wrapper.empty_partition_cache()
        for group in range(len(getattr(wrapper, "fp32_partitioned_groups_flat", []))):
            wrapper._reassign_or_swap_out_partitioned_parameters(group)
    elif hasattr(wrapper, "update_lp_params"):
        wrapper.update_lp_params()
    else:
        for working, master in _zero0_masters(wrapper).items():
            working.copy_(master)


def loss_scaler(engine: Any) -> Any:
    """ZeRO and stage 0 keep the same fields on different objects."""
    return getattr(engine.optimizer, "loss_scaler", None) or engine.optimizer.loss_scale_config


def read_loss_scale(engine: Any) -> LossScale:
    scaler = loss_scaler(engine)
    if not engine.dynamic_loss_scale():
        return LossScale(float(scaler.cur_scale), 0)
    since_overflow = scaler.cur_iter - scaler.last_overflow_iter - 1
    # It grows the scale on the update after a full window, so a full window is a state of its own.
    return LossScale(
        float(scaler.cur_scale), since_overflow and (since_overflow - 1) % scaler.scale_window + 1
    )


def write_loss_scale(engine: Any, state: LossScale) -> None:
    if engine.dynamic_loss_scale():
        scaler = loss_scaler(engine)
        scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = state.scale, state.good_steps, -1
