"""DeepSpeed's JSON file: finding it, and reconciling it with our settings."""

import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatrain.config.loading import Settings, build_config, flatten, nest, read_mapping
from megatrain.errors import UserError

DEFAULT_DS_CONFIG = "zero2.json"

_SHIPPED = [Path(__file__).parent / "ds_configs", Path(__file__).parents[2] / "ds_configs"]
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
# Read into our settings and then taken out: the loop owns these, so that both engines agree on them.
_OURS = (*_BATCH_KEYS, "gradient_clipping", "optimizer", "scheduler", "torch_autocast")
PASSED_ON = (
    *("zero_optimization", "fp16", "bf16", "data_types", "communication_data_type", "steps_per_print"),
    *("wall_clock_breakdown", "prescale_gradients", "gradient_predivide_factor", "dump_state"),
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "memory_breakdown", "comms_logger"),
    "flops_profiler",
)
_REFUSED_BLOCKS = {
    "activation_checkpointing": "set model.activation_checkpointing instead",
    "tensorboard": "every run writes TensorBoard events to its run folder",
    "checkpoint": "checkpoints have one format for both engines; see the checkpoint section",
    "compile": "set compile instead",
    "amp": "set precision instead",
}
_REFUSED_SETTINGS = {
    **dict.fromkeys(
        (
            "zero_quantized_weights",
            "zero_quantized_gradients",
            "zero_quantized_nontrainable_weights",
            "zenflow",
        ),
        "it changes the update",
    ),
    **dict.fromkeys(
        ("mics_shard_size", "zero_hpz_partition_size"), "use engine: fsdp with fsdp.sharding: hybrid"
    ),
    **dict.fromkeys(("reflow", "super_offload"), "it needs DeepSpeed's own optimizer"),
    "fp16_master_weights_and_grads": "fp16 needs fp32 master weights",
}
_SWITCHES = (".enabled", ".cpu_offload", ".cpu_offload_param", "_master_weights_and_grads")
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_SAME_MEANING = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_clipping": "optim.clip",
    "optimizer.params.lr": "optim.lr",
    "optimizer.params.betas": "optim.betas",
    "optimizer.params.eps": "optim.eps",
    "optimizer.params.weight_decay": "optim.weight_decay",
    "scheduler.params.warmup_max_lr": "optim.lr",
    "scheduler.params.warmup_num_steps": "optim.warmup",
    "scheduler.params.total_num_steps": "train.max_steps",
}
# The only values of these that our optimizer and schedules have a meaning for.
_ONLY_VALUES = {
    "optimizer.params.adam_w_mode": True,
    "optimizer.params.bias_correction": True,
    "scheduler.params.warmup_type": "linear",
    "scheduler.params.warmup_min_lr": 0,
    "scheduler.params.warmup_min_ratio": 0,
    "scheduler.params.last_batch_iteration": -1,
}
_READ_ELSEWHERE = (
    "optimizer.type",
    "optimizer.params.torch_adam",
    "scheduler.type",
    "scheduler.params.cos_min_ratio",
)


def load_ds_config(name: str) -> dict[str, Any]:
    """The file without its `"auto"` values, which are filled in later from our settings and the model."""
    path = next(
        (path for path in [Path(name), *(folder / name for folder in _SHIPPED)] if path.is_file()), None
    )
    if path is None:
        shipped = sorted(file.name for folder in _SHIPPED for file in folder.glob("*.json"))
        raise UserError(f"ds_config: no file {name}; the shipped ones are {', '.join(shipped)}")
    if not path.read_bytes().strip():
        raise UserError(f"ds_config: {name} is empty")
    written = flatten(read_mapping(path))
    config = nest({key: value for key, value in written.items() if value not in ("auto", None)})
    if "bfloat16" in config:
        config["bf16"] = config.pop("bfloat16")
    for key, reason in _refusals(config):
        raise UserError(f"ds_config {name}: {key} isn't supported: {reason}")
    return config


def _refusals(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, block in config.items():
        is_off = block is False or (isinstance(block, dict) and block.get("enabled") is False)
        if key not in (*_OURS, *PASSED_ON) and not is_off:
            nearest = difflib.get_close_matches(key, [*_OURS, *PASSED_ON], n=1)
            yield key, _REFUSED_BLOCKS.get(key, f"did you mean {nearest[0]}?" if nearest else "remove it")
    for key, value in flatten(config).items():
        for part in set(key.split(".")) & _REFUSED_SETTINGS.keys():
            if value is True or (value and not (isinstance(value, int) and value <= 1)):
                yield key, _REFUSED_SETTINGS[part]
        if key.endswith(_SWITCHES) and not isinstance(value, bool):
            yield f"{key} = {value!r}", 'write true or false without quotes, or "auto"'
        elif key.endswith(".device") and value == "nvme":
            yield f"{key} = nvme", "checkpoints need each shard in memory; offload to cpu"
        elif key.endswith("offload_optimizer.ratio") and value != 1:
            yield f"{key} = {value}", "a partial offload needs DeepSpeed's own optimizer"
        elif key in _ONLY_VALUES and value != _ONLY_VALUES[key]:
            yield f"{key} = {value}", f"set it to {_ONLY_VALUES[key]}, or remove it"
        elif key.startswith(("optimizer.", "scheduler.")) and key not in (
            *_SAME_MEANING,
            *_ONLY_VALUES,
            *_READ_ELSEWHERE,
        ):
            yield key, "remove it, and see the optim section"
        elif key == "optimizer.type" and str(value).lower() not in ("adam", "adamw"):
            yield f"{key} = {value}", "remove the optimizer block, and set optim.name"
        elif key == "scheduler.type" and value not in _SCHEDULES:
            yield f"{key} = {value}", f"use one of {', '.join(_SCHEDULES)}, or set optim.schedule"
    if zero_stage(config) not in range(4):
        yield f"zero_optimization.stage = {zero_stage(config)!r}", "the stages are 0 to 3"
    for kind, lowest_stage in (("optimizer", 1), ("param", 3)):
        if offloads(config, kind) and zero_stage(config) < lowest_stage:
            yield f"offload_{kind} at stage {zero_stage(config)}", f"it needs stage {lowest_stage} or above"


def zero_stage(config: dict[str, Any]) -> int:
    return flatten(config).get("zero_optimization.stage", 0)


def offloads(config: dict[str, Any], kind: str) -> bool:
    flat = flatten(config)
    older_key = "zero_optimization.cpu_offload" + ("" if kind == "optimizer" else "_param")
    return flat.get(f"zero_optimization.offload_{kind}.device") == "cpu" or bool(flat.get(older_key))


def describe_layout(config: dict[str, Any]) -> str:
    offloaded = offloads(config, "optimizer") or offloads(config, "param")
    return f"DeepSpeed ZeRO-{zero_stage(config)}" + (" with offload" if offloaded else "")


def reconcile(config: dict[str, Any], defaults: Settings, explicit: Settings, ranks: int) -> Settings:
    """The settings that the file implies. Each beats our default, and must equal what the user set."""
    flat = flatten(config)
    implied: dict[str, Any] = {}
    sources = dict.fromkeys(flatten(explicit), "the configuration")

    def current(key: str, *layers: Settings) -> Any:
        return flatten(build_config(defaults, explicit, nest(implied), *layers).model_dump(mode="json"))[key]

    def imply(key: str, value: Any, source: str) -> None:
        ours = current(key)
        if key in sources and ours != "auto" and (ours or 0) != (current(key, nest({key: value})) or 0):
            raise UserError(
                f"{key} is {ours} in {sources[key]}, but {value} by ds_config's {source}; "
                'remove one, or write "auto" in the ds_config'
            )
        implied[key], sources[key] = value, f"ds_config's {source}"

    for source, key in _SAME_MEANING.items():
        if source in flat:
            imply(key, flat[source], source)
    if "optimizer.type" in flat:
        imply("optim.name", "adamw", "optimizer.type")
    if "scheduler.type" in flat:
        imply("optim.schedule", _SCHEDULES[flat["scheduler.type"]], "scheduler.type")
    if (ratio := flat.get("scheduler.params.cos_min_ratio")) is not None:
        imply("optim.min_lr", ratio * current("optim.lr"), "scheduler.params.cos_min_ratio")
    if micro_batches := flat.get("gradient_accumulation_steps"):
        source = f"gradient_accumulation_steps on {ranks} ranks"
        if (rows := current("train.micro_batch_size")) == "auto":
            imply(
                "train.micro_batch_size", -(-current("train.batch_size") // (micro_batches * ranks)), source
            )
        else:
            imply("train.batch_size", rows * micro_batches * ranks, f"{source}, with {rows} rows in each")
    for precision, source in _precisions(flat, current("precision")):
        imply("precision", precision, source)
    return nest(implied)


def _precisions(flat: dict[str, Any], ours: str) -> Iterator[tuple[str, str]]:
    if flat.get("bf16.enabled"):
        yield "pure_bf16" if flat.get("bf16.bf16_master_weights_and_grads") else "amp_bf16", "bf16.enabled"
    if flat.get("fp16.enabled"):
        yield "amp_fp16", "fp16.enabled"
    if flat.get("torch_autocast.enabled"):
        is_bf16 = any(name in flat.get("torch_autocast.dtype", "") for name in ("bf16", "bfloat16"))
        yield "amp_bf16" if is_bf16 else "amp_fp16", "torch_autocast"
    elif flat.get("bf16.enabled") is False and not flat.get("fp16.enabled") and ours != "amp_fp16":
        yield "fp32", "bf16.enabled = false"
    elif flat.get("fp16.enabled") is False and ours == "amp_fp16":
        yield "fp32", "fp16.enabled = false"
