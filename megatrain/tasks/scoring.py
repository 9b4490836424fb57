"""Scoring a model on data with a stage's loss, or on benchmarks, outside any run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import Any

from megatrain.building.checks import require_fitting_settings, require_weights
from megatrain.building.images import with_image_path
from megatrain.building.locations import configured
from megatrain.building.mtp import layers_in
from megatrain.building.settling import as_begun
from megatrain.building.source import ModelSource
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.loading import Settings, flatten, merge, nest
from megatrain.config.resolve import resolve_config
from megatrain.config.schema import Config, EvalConfig
from megatrain.config.stages import STAGES
from megatrain.data.loaders import eval_sets
from megatrain.distributed.mesh import join_mesh
from megatrain.distributed.seeds import seed_generators
from megatrain.errors import UserError
from megatrain.learning.language_task import LanguageTask
from megatrain.learning.learner import Learner
from megatrain.learning.runtime import Runtime
from megatrain.monitor.console import messages_on_terminal
from megatrain.tasks import load_task
from megatrain.training.benchmarks import Benchmarks
from megatrain.training.evaluation import Evaluator
from megatrain.training.intake import BadRowBook, Intake

logger = logging.getLogger(__name__)

# What a run's checkpoint lends to its own scoring: all that decides the rows, the loss and its rounding.
_LENT_TO_ANY = ("precision", "tf32", "model.fast_path", "model.float8", "chat.template_kwargs")
_LENT_TO_ITS_STAGE = (
    *("data", "chat", "images", "dpo", "distill", "rl", "seed", "eval.max_batches"),
    *("train.batch_size", "train.micro_batch_size", "train.micro_batch_tokens"),
)
_LENT_TO_BENCHMARKS = tuple(f"eval.{key}" for key in EvalConfig.model_fields if key.startswith("benchmark"))


def score_model(stage: str | None, model: str | None, explicit: Settings) -> dict[str, Any] | None:
    """Collective. The figures, on the first rank."""
    model = model or flatten(explicit).get("model.path")
    if not model:
        raise UserError("give the model to score: megatrain eval MODEL --data.eval FILES")
    with scored_model(stage, model, explicit) as (learner, config, benchmarks, order):
        mesh = learner.engine.mesh
        intake = Intake(learner, mesh, BadRowBook(config.data.max_bad_rows, None))
        for key in ("max_batches", "benchmark_limit"):
            if (limit := getattr(config.eval, key)) and f"eval.{key}" not in flatten(explicit):
                logger.warning("As in the run, eval.%s is %d; --eval.%s null scores all.", key, limit, key)
        metrics = Evaluator(learner, intake, config, mesh, benchmarks, *order).run(step=0)
    return metrics if mesh.world.is_first else None


@contextmanager
def scored_model(
    stage: str | None, model: str, explicit: Settings
) -> Iterator[tuple[Learner, Config, Benchmarks | None, tuple[int | None, int | None]]]:
    """Collective. The model on its engine, with its settings, its benchmarks and its run's data order."""
    checkpoint = Checkpoint.find(model)
    task, config, has_frozen = _configured(stage, model, checkpoint.state if checkpoint else {}, explicit)
    mesh = join_mesh(config.device, config.distributed.timeout.amount).split(**config.parallel.degrees)
    with messages_on_terminal(mesh.world.is_first), configured(task.configure_run, config, mesh.world):
        if config.parallel.auto:
            logger.warning("parallel: auto is planned for training; to score on a split model, give degrees.")
        # Such a model is rebuilt as a resume would: merging would round the adapters, and leave no reference.
        runtime = Runtime.of(config, mesh, resumed=checkpoint if has_frozen else None)
        with mesh.world.together():
            if runtime.resumed:
                frozen = ModelSource.frozen_in(runtime.resumed, config.model)
                task.start = as_begun(replace(task.start, source=frozen), runtime.resumed)
            elif checkpoint and task.trains_mtp:
                task.start = replace(task.start, mtp=layers_in(checkpoint))
            require_weights(task.start)
            if not runtime.resumed:
                require_fitting_settings(task.start, task.scalar_head)
            task.check_frozen_models()
            task.start = with_image_path(task.start, mesh.device)
        benchmarks = Benchmarks(task, config, mesh) if config.eval.benchmarks else None
        learner = task.build_learners(runtime)[""]
        if runtime.resumed:
            learner.restore_weights(runtime.resumed, "")
        if benchmarks:
            benchmarks.attach(learner)
        seed_generators(config.seed, 0, mesh.activations.rank)
        yield learner, config, benchmarks, _data_order(checkpoint)


def _data_order(checkpoint: Checkpoint | None) -> tuple[int | None, int | None]:
    """The run's data order and first `seq_len`, which chose its held-out records. Orders 1 and 2 agree."""
    position = checkpoint.data_position() if checkpoint else None
    if not (checkpoint and position):
        return None, None
    first = checkpoint.entries("data/").get("catalog", {}).get("first_seq_len")
    return max(2, position.get("order", 1)), first or checkpoint.state["data"]["fingerprint"].get(
        "data.seq_len"
    )


def _configured(
    stage: str | None, model: str, saved: Settings, explicit: Settings
) -> tuple[LanguageTask, Config, bool]:
    """The task, its settings, and whether it needs the weights that the model's run started from."""
    given, run = flatten(explicit), saved.get("config") or {}
    names_data = any(key.startswith(("data.eval", "data.held_out")) for key in given)
    has_data = names_data or any(run.get("data", {}).get(key) for key in ("eval", "held_out"))
    benchmarks = _lent(run, _LENT_TO_BENCHMARKS) if given.get("eval.benchmarks", not names_data) else {}
    plain = {"model": {"path": model, "from_scratch": False}, "resume": "never", "data": {"train": "unused"}}
    wanted = given if has_data else flatten(benchmarks) | given
    if wanted.get("eval.benchmarks") and not names_data:
        return _for_benchmarks(saved, merge(_lent(run, _LENT_TO_ANY), benchmarks, explicit, plain))

    stage = stage or (saved["stage"] if saved.get("stage") in STAGES else "pretrain")
    task = load_task(stage)
    is_own = bool(run) and saved.get("stage") == task.describe_stage().name
    lent = merge(_lent(run, _LENT_TO_ANY + _LENT_TO_ITS_STAGE), benchmarks) if is_own else {}
    settings = merge({"data": plain.pop("data")}, lent, explicit, plain)
    settings = _without_adapters(settings, saved)
    has_frozen = is_own and _needs_starting_weights(saved["model"], given)
    if has_frozen and "lora" in saved["model"]:
        settings["lora"] = run["lora"]
        settings["model"].setdefault("quantize", saved["model"].get("quantize"))
    data = settings["data"]
    if any(key.startswith("data.eval") for key in given):
        data |= {"eval": explicit["data"]["eval"], "held_out": 0}
    if not (data.get("eval") or data.get("held_out")):
        raise UserError("data.eval is not set; give the files to score the model on, or eval.benchmarks")
    config = resolve_config(task.describe_stage(), settings)
    if not config.data.held_out:  # The training data needn't be there any more.
        scored = next(iter(eval_sets(config.data).values())).train
        config = config.model_copy(update={"data": config.data.model_copy(update={"train": scored})})
    if stage == "dpo" and config.dpo.loss != "simpo" and not has_frozen:
        raise UserError(
            "DPO's loss needs a reference model, so give the DPO run's folder or one of its checkpoints; "
            "--dpo.loss simpo ranks the pairs by this model alone"
        )
    return task, config, has_frozen


def _for_benchmarks(saved: Settings, settings: Settings) -> tuple[LanguageTask, Config, bool]:
    """Benchmarks take no stage's loss, so no teacher, reference or rewards either."""
    if saved.get("stage") == "reward":
        raise UserError("eval.benchmarks are for a model that predicts tokens, and this is a reward model")
    settings = _without_adapters(settings, saved)
    # A run's own config file may be given.
    settings = {key: value for key, value in settings.items() if key not in ("distill", "images")}
    settings["rl"] = _lent(settings.get("rl", {}), ("sampler", "max_sequences"))
    given = flatten(settings)
    stage = "sft" if given.get("eval.benchmark_chat") and given.get("chat.template") else "pretrain"
    return load_task(stage), resolve_config(stage, merge({"data": {"seq_len": 2}}, settings)), False


def _without_adapters(settings: Settings, saved: Settings) -> Settings:
    """A run's config file names adapters, but its model is read merged, with the values it trained on."""
    model = dict(settings["model"])
    if model.pop("quantize", None) and not (settings.get("lora") or saved.get("model", {}).get("quantize")):
        raise UserError("model.quantize is for training with adapters, and a model is scored as it is")
    return {key: value for key, value in settings.items() if key != "lora"} | {"model": model}


def _needs_starting_weights(model: Settings, given: Settings) -> bool:
    """A run's starting weights are its reference or its LoRA base, unless flags change the model."""
    # RL's figure is a reward, which takes no reference.
    is_dpo_or_own = model["stage"] == "dpo" or model["stage"] not in STAGES
    takes_reference = is_dpo_or_own and given.get("dpo.loss") != "simpo"
    is_changed = any(key.startswith(("chat.", "model.tokenizer", "model.overrides")) for key in given)
    return "frozen weights" in model and (takes_reference or ("lora" in model and not is_changed))


def _lent(config: Settings, names: tuple[str, ...]) -> Settings:
    """The config's sections and keys of those names."""
    found = {name: reduce(lambda part, key: part.get(key, {}), name.split("."), config) for name in names}
    return nest({name: value for name, value in found.items() if value != {}})
