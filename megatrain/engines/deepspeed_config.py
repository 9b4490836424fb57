"""The configuration that DeepSpeed is started with: the user's file, completed from the run's settings."""

import copy
from typing import Any

from megatrain.config.ds_config import PASSED_ON, offloads, zero_stage
from megatrain.config.loading import merge, nest
from megatrain.engines.engine import EngineSettings
from megatrain.errors import UserError
from megatrain.models.spec import ModelSpec


def runtime_config(settings: EngineSettings, spec: ModelSpec, trains: bool) -> dict[str, Any]:
    assert settings.ds_config is not None
    given = {key: copy.deepcopy(value) for key, value in settings.ds_config.items() if key in PASSED_ON}
    stage, name = zero_stage(given), settings.precision.name
    if name == "pure_bf16" and (stage == 0 or offloads(given, "optimizer")):
        raise UserError(
            "precision: DeepSpeed runs pure_bf16 at stages 1 to 3 without optimizer offload; use amp_bf16"
        )
    sizes = [sum(parameter.numel() for parameter in block.parameters()) for block in spec.blocks]
    # A bucket of about one block overlaps with the next block's compute; DeepSpeed's default is 2 GB.
    bucket = min(max([2**20, *sizes]), 5 * 10**8)
    fp32_sums = stage > 0 and name != "pure_bf16"
    defaults = {
        "zero_optimization.reduce_bucket_size": bucket,
        "zero_optimization.stage3_prefetch_bucket_size": bucket,
        "zero_optimization.stage3_max_live_parameters": 4 * bucket,
        "zero_optimization.stage3_max_reuse_distance": 2 * bucket,
        "zero_optimization.stage3_param_persistence_threshold": 0,
        "zero_optimization.overlap_comm": settings.mesh.device.type == "cuda",
        # One rank of ZeRO-3 sends nothing, so a bucket would only be one more copy.
        "zero_optimization.contiguous_gradients": stage < 3 or settings.mesh.shard.size > 1,
        "communication_data_type": "bf16" if name == "pure_bf16" else "fp32",
        "data_types.grad_accum_dtype": "fp32" if fp32_sums else None,
        "fp16.hysteresis": 1,  # With the window, as PyTorch's scaler behaves.
        "fp16.loss_scale_window": 2000,
        "bf16.check_grad_overflow": True,
    }
    fixed = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": 0.0 if stage == 0 and name == "fp32" else settings.clip,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization.memory_efficient_linear": False,
        "fp16.enabled": name == "amp_fp16",
        "bf16.enabled": name.endswith("bf16"),
        "bf16.bf16_master_weights_and_grads": trains and name == "pure_bf16",
        "bf16.bf16_optimizer_states": trains and name == "pure_bf16",
    }
    if stage < 2:  # These reduce once, at the step, so there is nothing to overlap.
        fixed["zero_optimization.overlap_comm"] = False
    return merge(nest(defaults), given, nest(fixed))
