"""DeepSpeed's JSON file: finding it, and reconciling it with our settings."""

import difflib
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatrain.config.loading import Settings, build_config, flatten, nest, read_mapping
from megatrain.errors import UserError, one_line

DEFAULT_DS_CONFIG = "zero2.json"

_SHIPPED = [Path(__file__).parent / "ds_configs", Path(__file__).parents[2] / "ds_configs"]
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
# Read into our settings and then taken out: the loop owns these, so that both engines agree on them.
_OURS = (
    *_BATCH_KEYS,
    "gradient_clipping",
    "optimizer",
    "scheduler",
    "torch_autocast",
    "compile",
    "tensor_parallel",
    "expert_parallel",
)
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
_COMMENT = re.compile(r"[_#/$].*|(comment|note|description)s?[_\d]*", re.IGNORECASE | re.DOTALL)
_OTHER_NAMES = {
    **{
        f"zero_optimization.{name}": f"zero_optimization.stage3_{name}"
        for name in (
            *("prefetch_bucket_size", "max_live_parameters", "max_reuse_distance"),
            *("param_persistence_threshold", "model_persistence_threshold", "module_granularity_threshold"),
            *(
                "gather_16bit_weights_on_model_save",
                "use_all_reduce_for_fetch_params",
                "allgather_sequential",
            ),
        )
    },
    "zero_optimization.stage3_gather_fp16_weights_on_model_save": (
        "zero_optimization.stage3_gather_16bit_weights_on_model_save"
    ),
    "allgather_size": "zero_optimization.allgather_bucket_size",
}
# The kinds of the values that we read. DeepSpeed checks the rest when it starts.
_BLOCKS = (
    *("zero_optimization", "zero_optimization.offload_param", "zero_optimization.offload_optimizer"),
    *("optimizer", "optimizer.params", "scheduler", "scheduler.params", "fp16", "bf16", "torch_autocast"),
    *("compile", "data_types", "comms_logger", "flops_profiler"),
)
_COMPILE_SWITCHES = {"compile.deepcompile": True, "compile.enabled": True, "compile.disable": False}
_SWITCHES = (
    *(".enabled", ".cpu_offload", ".cpu_offload_param", "_master_weights_and_grads"),
    *_COMPILE_SWITCHES,
)
_COUNTS = (
    *(*_BATCH_KEYS, "steps_per_print", "bucket_size", "sub_group_size", "persistence_threshold"),
    *("max_live_parameters", "max_reuse_distance"),
)
_NUMBERS = (*_COUNTS, "cos_min_ratio", "gradient_predivide_factor")
_TEXTS = (".type", ".dtype", ".device", "communication_data_type", "grad_accum_dtype")
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_SAME_MEANING = {
    "tensor_parallel.autotp_size": "parallel.tensor",
    "expert_parallel.autoep_size": "parallel.expert",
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
# The only values of these that we can train with.
_ONLY_VALUES = {
    "optimizer.params.adam_w_mode": True,
    "optimizer.params.bias_correction": True,
    "scheduler.params.warmup_type": "linear",
    "scheduler.params.warmup_min_lr": 0,
    "scheduler.params.warmup_min_ratio": 0,
    "scheduler.params.last_batch_iteration": -1,
    "zero_optimization.compute_grad_norm": True,
    "zero_optimization.legacy_stage1": False,
    "compile.backend": "inductor",
    "compile.double_buffer": True,
    "compile.keep_int_input_tensors": True,
}
_READ_ELSEWHERE = (
    "optimizer.type",
    "optimizer.params.torch_adam",
    "scheduler.type",
    "scheduler.params.cos_min_ratio",
)


def load_ds_config(name: str) -> dict[str, Any]:
    """The file with one name for each key, and without comments and `"auto"` values."""
    path = next(
        (path for path in [Path(name), *(folder / name for folder in _SHIPPED)] if path.is_file()), None
    )
    if path is None:
        shipped = sorted(file.name for folder in _SHIPPED for file in folder.glob("*.json"))
        raise UserError(f"ds_config: no file {name}; the shipped ones are {', '.join(shipped)}")
    flat: dict[str, Any] = {}
    for key, value in _settings_in(_read(path)):
        if flat.setdefault(key, value) is not value and flat[key] != value:
            raise UserError(f"ds_config {name}: {key} is both {flat[key]!r} and {value!r}, under two names")
    config = nest(flat)
    if problems := dict(_wrong_kinds(flat)) or dict(_refusals(config)):
        raise UserError(
            "\n".join(
                f"ds_config {name}: {one_line(key)} isn't supported: {why}" for key, why in problems.items()
            )
        )
    return config


def _read(path: Path) -> dict[str, Any]:
    """DeepSpeed reads Hjson: JSON that may have comments, spare or missing commas and bare keys."""
    if path.suffix in (".yaml", ".yml"):
        return read_mapping(path)
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        if not text.strip():
            raise UserError(f"ds_config: {path} is empty")
        try:
            written = json.loads(text)
        except ValueError:
            import hjson

            written = hjson.loads(text)
    except (OSError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise UserError(f"ds_config: can't read {path} as JSON: {error}") from None
    if not isinstance(written, dict):
        raise UserError(f"ds_config: {path} must hold an object, not a {type(written).__name__}")
    return written


def _settings_in(block: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The block's settings by dotted key, in today's spelling."""
    for name, value in block.items():
        key = re.sub(r"^bfloat16\b", "bf16", f"{prefix}{name}")
        if _COMMENT.fullmatch(str(name)) or value in ("auto", None) or (key in _BLOCKS and value is False):
            continue
        if isinstance(value, dict) and not key.endswith((*_SWITCHES, *_NUMBERS, *_TEXTS, ".stage")):
            yield from _settings_in(value, f"{key}.")
        elif key == "zero_optimization" and value is True:
            yield "zero_optimization.stage", 1
        else:
            key = _OTHER_NAMES.get(key, key)
            yield key, _as_number(value) if key.endswith(_NUMBERS) else value


def _as_number(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?([eE][-+]?\d+)?", value):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _wrong_kinds(flat: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in flat.items():
        setting = f"{key} = {value!r}"
        if key in _BLOCKS:
            yield setting, "write a block of settings, in braces"
        elif key.endswith(_SWITCHES) and not isinstance(value, bool):
            yield setting, 'write true or false without quotes, or "auto"'
        elif key.endswith(_TEXTS) and not isinstance(value, str):
            yield setting, "write a name, in quotes"
        elif key.endswith(_COUNTS):
            least = int(key in (*_BATCH_KEYS, "steps_per_print") or key.endswith("reduce_bucket_size"))
            if type(value) is not int or value < least:
                yield setting, f"write a whole number, {least} or more"
        elif key.endswith(_NUMBERS) and not (type(value) in (int, float) and 0 <= value < math.inf):
            yield setting, "write a number, 0 or more"
        elif key == "zero_optimization.stage" and value not in range(4):
            yield setting, "the stages are 0 to 3"


def _refusals(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, block in config.items():
        values = flatten({key: block})
        is_off = values.get(f"{key}.enabled") is False or all(value is False for value in values.values())
        if key not in (*_OURS, *PASSED_ON) and not is_off:
            nearest = difflib.get_close_matches(key, [*_OURS, *PASSED_ON], n=1)
            yield key, _REFUSED_BLOCKS.get(key, f"did you mean {nearest[0]}?" if nearest else "remove it")
    for key, value in flatten(config).items():
        for part in set(key.split(".")) & _REFUSED_SETTINGS.keys():
            if value is True or (value and not (isinstance(value, int) and value <= 1)):
                yield key, _REFUSED_SETTINGS[part]
        if key.endswith(".device") and value == "nvme":
            yield f"{key} = nvme", "checkpoints need each shard in memory; offload to cpu"
        elif key.endswith("offload_optimizer.ratio") and value != 1:
            yield f"{key} = {value}", "a partial offload needs DeepSpeed's own optimizer"
        elif key in _ONLY_VALUES and value != _ONLY_VALUES[key]:
            yield f"{key} = {value}", f"set it to {_ONLY_VALUES[key]}, or remove it"
        elif key.startswith("tensor_parallel.") and key not in _SAME_MEANING:
            yield key, "the model's own plan decides the split; autotp_size is all that is read"
        elif key.startswith("expert_parallel.") and key not in (*_SAME_MEANING, "expert_parallel.enabled"):
            yield key, "the model's own router and experts are used; autoep_size is all that is read"
        elif key.startswith(("optimizer.", "scheduler.")) and key not in (
            *_SAME_MEANING,
            *_ONLY_VALUES,
            *_READ_ELSEWHERE,
        ):
            yield key, "remove it, and see the optim section"
        elif key.startswith("compile.") and value and key not in (*_COMPILE_SWITCHES, *_ONLY_VALUES):
            yield key, "each block is compiled by torch.compile, without DeepCompile's passes; remove it"
        elif key == "optimizer.type" and str(value).lower() not in ("adam", "adamw"):
            yield f"{key} = {value}", "remove the optimizer block, and set optim.name"
        elif key == "scheduler.type" and value not in _SCHEDULES:
            yield f"{key} = {value}", f"use one of {', '.join(_SCHEDULES)}, or set optim.schedule"
    for kind, lowest_stage in (("optimizer", 1), ("param", 3)):
        if offloads(config, kind) and zero_stage(config) < lowest_stage:
            yield f"offload_{kind} at stage {zero_stage(config)}", f"it needs stage {lowest_stage} or above"


def zero_stage(config: dict[str, Any]) -> int:
    return int(flatten(config).get("zero_optimization.stage", 0))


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

    if not flat.get("expert_parallel.enabled"):
        flat.pop("expert_parallel.autoep_size", None)
    for source, key in _SAME_MEANING.items():
        if source in flat and (flat[source] or key != "parallel.tensor"):  # DeepSpeed's 0 means none.
            imply(key, flat[source], source)
    if "optimizer.type" in flat:
        imply("optim.name", "adamw", "optimizer.type")
    if "scheduler.type" in flat:
        imply("optim.schedule", _SCHEDULES[flat["scheduler.type"]], "scheduler.type")
    if (ratio := flat.get("scheduler.params.cos_min_ratio")) is not None:
        imply("optim.min_lr", ratio * current("optim.lr"), "scheduler.params.cos_min_ratio")
    if switches := [key for key in _COMPILE_SWITCHES if key in flat]:
        imply("compile", any(flat[key] == _COMPILE_SWITCHES[key] for key in switches), "compile block")
    if micro_batches := flat.get("gradient_accumulation_steps"):
        ranks = max(1, ranks // (current("parallel.context") * current("parallel.tensor")))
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
