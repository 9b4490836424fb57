"""A plan as text, and as JSON."""

import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from megatrain.config.loading import flatten
from megatrain.planning import timing
from megatrain.planning.hardware import GIB, shown_size
from megatrain.planning.links import HOST_MEMORY, INFINIBAND, NVLINK
from megatrain.planning.memory import KINDS
from megatrain.planning.planner import Planner
from megatrain.planning.rollout import DECODING_S
from megatrain.planning.search import Estimate

_LAYOUT_KEYS = ("fsdp.", "parallel.", "model.activation_checkpointing", "rl.max_sequences")
_OPTIONAL_KINDS = ("frozen", "value", "sampler")


def plan_report(planner: Planner) -> str:
    configured, alternatives = planner.configured(), planner.alternatives()
    recommended = planner.recommend(configured, alternatives)
    sections = [
        _heading(planner, configured),
        _table(planner, configured, alternatives),
        _verdict(planner, configured, recommended),
        _costs(planner, recommended),
        ["Assumptions:", *(f"- {line}" for line in _assumptions(planner))],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections)


def plan_as_json(planner: Planner) -> dict[str, Any]:
    configured, alternatives = planner.configured(), planner.alternatives()
    recommended = planner.recommend(configured, alternatives)

    def described(estimate: Estimate) -> dict[str, Any]:
        config, memory = estimate.config, estimate.memory
        sharding = "ds_config" if config.engine == "deepspeed" else "fsdp.sharding"
        named = ("engine", sharding, "parallel.", "model.activation_checkpointing")
        values = flatten(config.model_dump(mode="json"))
        return {
            "name": estimate.layout,
            "settings": {key: value for key, value in values.items() if key.startswith(named)}
            | _changes(planner, estimate),
            "memory_gib": memory.peak / GIB,
            "memory_by_kind_gib": {kind: size / GIB for kind, size in memory.most.items()},
            "host_memory_gib": memory.host / GIB,
            "save_copy_gib": memory.saved * config.checkpoint.background / GIB,
            "fits": estimate.fits,
            "idle_ranks": estimate.idle_ranks,
            "step_s": estimate.step_s,
        }

    is_usable = recommended.is_usable
    return {
        "recommended": described(recommended) if is_usable else None,
        "configured": described(configured),
        "layouts": [described(each) for each in alternatives if not (is_usable and each == recommended)],
        "advice": None if is_usable else " ".join(_advice(planner, recommended)),
        **({"servers": asdict(share)} if (share := planner.server_share(recommended)) else {}),
        "usable_memory_gib": planner.hardware.usable_memory / GIB,
        "checkpoint_gib": checkpoint_size(planner) / GIB,
        "assumptions": list(_assumptions(planner)),
    }


def flags_for(planner: Planner, estimate: Estimate) -> str:
    """What to add to the run's command."""
    return shlex.join(
        word
        for key, v in _changes(planner, estimate).items()
        for word in (f"--{key}", v if isinstance(v, str) else json.dumps(v))
    )


def _changes(planner: Planner, estimate: Estimate) -> dict[str, Any]:
    own, config = planner.config, estimate.config
    before, after = (flatten(each.model_dump(mode="json")) for each in (own, config))
    changes: dict[str, Any] = {}
    if (config.engine, config.ds_config) != (own.engine, own.ds_config):
        changes = {"engine": config.engine, "ds_config": config.ds_config}
    changes |= {
        key: value for key, value in after.items() if key.startswith(_LAYOUT_KEYS) and value != before[key]
    }
    if own.train.micro_batch_size != "auto":
        changes["train.micro_batch_size"] = "auto"
    changes["train.micro_batch_tokens"] = estimate.rows * planner.rows.tokens
    if config.engine == "fsdp":
        changes.pop("ds_config", None)
    return changes


def _heading(planner: Planner, configured: Estimate) -> list[str]:
    policy, hardware, rows = planner.models.policy, planner.hardware, planner.workload(configured.config).rows
    together = configured.config.parallel.ranks_per_row
    holder = "each has" if together == 1 else f"each group of {together} has"
    name, noun = planner.task.describe_stage().name, planner.models.step.noun
    return [
        f"{name}: {policy.parameters:,} parameters, {policy.trained:,} of them trained, "
        f"in {planner.precision.name}",
        f"{_counted(hardware.ranks, 'rank')} of {shown_size(hardware.memory)}, of which tensors may take "
        f"{shown_size(hardware.usable_memory)}; {holder} {_counted(rows.count, noun)} "
        f"of {rows.tokens:,} tokens in an update",
    ]


def _table(planner: Planner, configured: Estimate, alternatives: list[Estimate]) -> list[str]:
    kinds = [kind for kind in KINDS if kind not in _OPTIONAL_KINDS or configured.memory.most[kind]]
    unit, unit_name = (GIB, "GiB") if configured.memory.peak >= GIB else (2**20, "MiB")

    def cells(name: str, estimate: Estimate) -> list[str]:
        memory = estimate.memory
        sizes = [*(memory.most[kind] for kind in kinds), memory.peak, memory.host]
        return [
            name,
            estimate.config.model.activation_checkpointing,
            str(estimate.rows),
            *(f"{size / unit:,.1f}" for size in sizes),
            _shown_time(estimate.step_s) + "*" * bool(estimate.idle_ranks) if estimate.fits else "too big",
        ]

    table = [
        [f"{unit_name} per rank", "recompute", "rows", *kinds, "peak", "host", "step"],
        cells("As configured", configured),
        *(cells(_short_name(each), each) for each in alternatives),
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) for name, *rest in table]
    return lines + ["* Some ranks have no row."] * any(line.endswith("*") for line in lines)


def _short_name(estimate: Estimate) -> str:
    name = re.sub(r" with (\d+) stages each", r"×\1", estimate.layout.removeprefix("DeepSpeed "))
    return name.replace("in groups of ", "") if estimate.config.parallel.axes else name


def _verdict(planner: Planner, configured: Estimate, recommended: Estimate) -> Iterator[str]:
    memory = configured.memory
    fits = "fits" if planner.is_traced else "may or may not fit, as only a rough formula applies"
    yield (
        f"As configured ({configured.layout}), the run {fits if configured.fits else 'does not fit'}: "
        f"it peaks at {shown_size(memory.peak)}, during {memory.peak_during}."
    )
    if configured.idle_ranks:
        yield f"The batch has no row for {configured.idle_ranks:,} of its {planner.hardware.ranks:,} ranks."
    if not recommended.is_usable:
        yield from _advice(planner, recommended)
        return
    yield (
        f"{'Recommended' if planner.is_traced else 'Try first'}: {recommended.layout}, "
        f"{_counted(recommended.rows, planner.models.step.noun)} a micro-batch, "
        f"activation checkpointing {recommended.config.model.activation_checkpointing}; "
        f"it peaks at {shown_size(recommended.memory.peak)}."
    )
    yield f"  {flags_for(planner, recommended)}"
    if recommended.memory.host:
        per_host = recommended.memory.host * planner.hardware.ranks_per_host
        yield f"Its offloaded state takes {shown_size(per_host)} of each host's memory."
    if recommended.config.checkpoint.background:
        per_host = recommended.memory.saved * planner.hardware.ranks_per_host
        yield f"A background save holds up to {shown_size(per_host)} of each host's memory."


def _advice(planner: Planner, best: Estimate) -> Iterator[str]:
    """What to change, where there is no layout to recommend."""
    ranks, batch = planner.hardware.ranks, planner.config.train.batch_size
    if best.fits:
        yield f"No layout that fits gives all {ranks:,} ranks a row of the batch's {batch:,}."
        busy, needed = ranks - best.idle_ranks, planner.data_ranks(best.config)
        yield f"Start {_counted(busy, 'rank')}, or raise train.batch_size to {needed:,}."
        return
    yield f"No layout fits; the smallest needs {shown_size(best.memory.peak)} on each rank."
    ways = " or ".join(_ways_to_shrink(planner))
    if enough := planner.ranks_that_fit():
        yield f"It fits on {enough:,} ranks. On these, {ways}."
    else:
        yield f"A larger cluster doesn't help: {ways}."


def _ways_to_shrink(planner: Planner) -> Iterator[str]:
    config = planner.config
    yield "lower data.seq_len"
    if not config.lora.rank and planner.task.chat:
        yield "set lora.rank"
    if planner.rollout:
        yield "lower rl.max_new_tokens"
        if config.rl.sampler == "gathered":
            yield "set rl.sampler: sharded"


def _costs(planner: Planner, estimate: Estimate) -> Iterator[str]:
    config, ranks = planner.config, planner.hardware.ranks
    tokens = config.train.batch_size * planner.rows.tokens * planner.models.step.per_prompt
    if estimate.is_usable and (share := planner.server_share(estimate)):
        split = f", with --tensor-parallel-size {share.tensor}" * (share.tensor > 1)
        yield (
            f"Servers: {_counted(share.gpus, 'more GPU')} of this kind{split}. They sample a step in "
            f"{_shown_time(share.sampling_s)}, and the ranks train on it in {_shown_time(estimate.step_s)}."
        )
        estimate, ranks = replace(estimate, step_s=share.step_s), ranks + share.gpus
    if estimate.is_usable:
        line = (
            f"Time: about {_shown_time(estimate.step_s)} a step, or {tokens / estimate.step_s:,.0f} tokens/s"
        )
        if steps := timing.planned_steps(config, tokens):
            total_s = steps * estimate.step_s
            line += f"; {_counted(steps, 'step')} in {_shown_time(total_s)}"
            line += f", {total_s * ranks / 3600:,.1f} GPU hours."
        else:
            line += "; the number of steps depends on the data."
        yield line
    size, keep = checkpoint_size(planner), config.checkpoint.keep
    kept = (
        f"; up to {shown_size(size * (keep + 1))} while one is saved beside the {keep} kept" if keep else ""
    )
    yield f"Checkpoint: {shown_size(size)}{kept}."


def checkpoint_size(planner: Planner) -> float:
    """Master weights and optimizer state of what is trained."""
    elements = sum(model.trained * (1 + model.optimizer.states) for model in planner.models.learners)
    return elements * planner.precision.master.itemsize


def _assumptions(planner: Planner) -> Iterator[str]:
    yield "Every row is as long as the settings allow, and blocks aren't compiled."
    yield "A column is the most of that kind at any moment, so the columns add up to more than the peak."
    rates = ", ".join(
        f"{rate / 1e9:g} GB/s over {name}" for name, rate, _ in (NVLINK, INFINIBAND, HOST_MEMORY)
    )
    tflops = planner.hardware.flops_per_s / 1e12
    yield f"A rank sustains {tflops:g} TFLOPS (--tflops) on large matmuls, beside the transfers that overlap."
    yield f"It sends {rates}; a host has {_counted(planner.hardware.ranks_per_host, 'rank')}."
    if planner.models.step.samples:
        yield f"Decoding takes {DECODING_S * 1e3:g} ms a token, and reward functions take no time."
    if not planner.is_traced:
        yield "This model can't run on fake tensors, so its activations come from a rough formula."
    if planner.models.policy.path.isolation == "hybrid":
        yield "Recurrent layers run in plain PyTorch; their GPU kernels need less memory."
    yield from planner.models.notes


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _shown_time(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{seconds * 1e3:.2g} ms"
