"""Scoring a model on data with a stage's loss, outside any run."""

import logging
from typing import Any

from megatrain.checkpoint.model_source import ModelSource
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.loading import Settings, flatten, merge, nest
from megatrain.config.resolve import resolve_config
from megatrain.config.stages import STAGES
from megatrain.data.loaders import eval_sets
from megatrain.distributed.mesh import join_mesh
from megatrain.engines.loading import weight_shards
from megatrain.errors import UserError
from megatrain.monitor.console import messages_on_terminal
from megatrain.tasks import load_task
from megatrain.training.evaluation import Evaluator
from megatrain.training.intake import BadRowBook, Intake
from megatrain.training.language_task import LanguageTask
from megatrain.training.run_state import RunState
from megatrain.training.runtime import Runtime

logger = logging.getLogger(__name__)

# What a run's checkpoint lends to its own scoring: all that decides the rows, the loss and its rounding.
_LENT_SECTIONS = ("data", "chat", "dpo", "distill", "rl", "seed", "precision", "tf32")
_LENT_KEYS = (
    *("train.batch_size", "train.micro_batch_size", "train.micro_batch_tokens", "eval.max_batches"),
    *("model.fast_path", "model.float8"),
)


def score_model(stage: str | None, model: str | None, explicit: Settings) -> dict[str, Any] | None:
    """Collective. The figures, on the first rank."""
    given = flatten(explicit)
    model = model or given.get("model.path")
    if not model:
        raise UserError("give the model to score: megatrain eval MODEL --data.eval FILES")
    checkpoint = Checkpoint.find(model)
    saved = checkpoint.state if checkpoint else {}
    stage = stage or (saved["stage"] if saved.get("stage") in STAGES else "pretrain")
    task = load_task(stage)
    is_own = "config" in saved and saved.get("stage") == task.describe_stage().name
    settings = merge(_lent(saved["config"]) if is_own else {}, explicit)
    settings = merge(settings, {"model": {"path": model, "from_scratch": False}, "resume": "never"})
    settings.pop("lora", None)
    has_frozen = is_own and _needs_starting_weights(saved["model"], given)
    if has_frozen and "lora" in saved["model"]:
        settings["lora"] = saved["config"]["lora"]
    data = settings.setdefault("data", {})
    if any(key.startswith("data.eval") for key in given):
        data |= {"eval": explicit["data"]["eval"], "held_out": 0}
    if not (data.get("eval") or data.get("held_out")):
        raise UserError("data.eval is not set; give the files to score the model on")
    data["train"] = data.get("train") or "unused"
    config = resolve_config(task.describe_stage(), settings)
    if not config.data.held_out:  # The training data needn't be there any more.
        scored = next(iter(eval_sets(config.data).values())).train
        config = config.model_copy(update={"data": config.data.model_copy(update={"train": scored})})
    if stage == "dpo" and config.dpo.loss != "simpo" and not has_frozen:
        raise UserError(
            "DPO's loss needs a reference model, so give the DPO run's folder or one of its checkpoints; "
            "--dpo.loss simpo ranks the pairs by this model alone"
        )

    mesh = join_mesh(config.device, config.distributed.timeout.amount).split(**config.parallel.degrees)
    with messages_on_terminal(mesh.world.is_first):
        with mesh.world.together():
            task.configure_run(config)
            if checkpoint and has_frozen and isinstance(task, LanguageTask):
                # As in the run: merging would round the adapters, and leave no reference.
                task.start.source = ModelSource.frozen_in(checkpoint, config.model)
                task.start.follow(checkpoint)
        if config.eval.max_batches and "eval.max_batches" not in given:
            logger.warning(
                "As in the run, at most %d batches are scored; --eval.max_batches null scores all.",
                config.eval.max_batches,
            )
        learners, bad_rows = (
            task.build_learners(Runtime(config, mesh)),
            BadRowBook(config.data.max_bad_rows, None),
        )
        RunState(config, mesh, bad_rows).load_models(learners, None)
        if checkpoint and has_frozen:
            engine = learners[""].engine
            with mesh.world.together():
                shards = {f"model/{name}": shard for name, shard in weight_shards(engine).items()}
                checkpoint.load_into(shards, "model/")
            engine.refresh()
        metrics = Evaluator(learners[""], Intake(learners[""], mesh, bad_rows), config, mesh).run(step=0)
    return metrics if mesh.world.is_first else None


def _needs_starting_weights(model: Settings, given: Settings) -> bool:
    """As the reference, or under adapters. A model that the flags change is read merged instead."""
    # RL's figure is a reward, which takes no reference.
    is_dpo_or_own = model["stage"] == "dpo" or model["stage"] not in STAGES
    takes_reference = is_dpo_or_own and given.get("dpo.loss") != "simpo"
    is_changed = any(key.startswith(("chat.", "model.tokenizer", "model.overrides")) for key in given)
    return "frozen weights" in model and (takes_reference or ("lora" in model and not is_changed))


def _lent(config: Settings) -> Settings:
    keys = {key: value for key, value in flatten(config).items() if key in _LENT_KEYS}
    return {key: config[key] for key in _LENT_SECTIONS if key in config} | nest(keys)
