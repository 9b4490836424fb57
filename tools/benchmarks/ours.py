"""megatrain's side: a real run, or the same step with no engine."""

from contextlib import closing
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from megatrain.building.steps import compiles
from megatrain.config.loading import nest
from megatrain.config.resolve import resolve_config
from megatrain.config.schema import Config
from megatrain.data.batch import LoaderPlan
from megatrain.distributed.mesh import join_mesh
from megatrain.engines.gradients import excess_over, squared_norm
from megatrain.kernels.cpu.host_memory import keep_freed_memory
from megatrain.kernels.packing import pack_rows
from megatrain.learning.runtime import Runtime
from megatrain.learning.task import StepResult
from megatrain.models.blocks import tune_block
from megatrain.models.spec import set_storage
from megatrain.running.run import run_task
from megatrain.tasks import load_task
from megatrain.tasks.pretrain import Pretrain
from megatrain.training.reporting import Reporter
from tools.benchmarks.trial import GROUP_SIZE, INSTRUCT, NEW_TOKENS, Recorder, Trial


def config_of(trial: Trial) -> Config:
    settings = {
        "output_dir": trial.output_dir,
        "model.path": trial.model,
        "data.train": str(Path(trial.folder, "records.jsonl")),
        "data.seq_len": trial.seq_len,
        "data.shuffle": False,
        "train.batch_size": trial.batch_size,
        "train.max_steps": trial.steps,
        "precision": "amp_bf16" if trial.bf16 else "fp32",
        "optim": {
            "lr": trial.lr,
            "betas": [0.9, 0.999],
            "weight_decay": 0,
            "schedule": "constant",
            "warmup": 0,
        },
    }
    if trial.stage == "dpo":
        settings["chat.plain_text"] = True  # As TRL reads strings.
    if trial.stage == "rl":
        reward = f"tools.benchmarks.trial:{'used_tool' if trial.has_tools else 'distinct_share'}"
        settings["rl"] = {"reward": reward, "group_size": GROUP_SIZE, "max_new_tokens": NEW_TOKENS}
    if trial.has_tools:
        settings |= {"rl.tools": "examples.calculator:calculator", "rl.max_turns": 2}
    if trial.stage == "distill":
        settings["distill"] = {"teacher": INSTRUCT, "on_policy": float(trial.samples)}
        settings["rl"] = {"max_new_tokens": NEW_TOKENS} if trial.samples else {}
    return resolve_config(trial.stage, nest(settings | trial.settings))


def train(trial: Trial, recorder: Recorder) -> None:
    config, report = config_of(trial), Reporter.step

    def report_and_record(*arguments: Any) -> dict[str, Any]:
        logged = report(*arguments)
        result = next(argument for argument in arguments if isinstance(argument, StepResult))
        recorder.step(result.metrics.get("reward", result.loss), result.generated_tokens)
        return logged

    with patch.object(Reporter, "step", report_and_record):
        run_task(load_task(trial.stage), config)


def train_without_engine(trial: Trial, recorder: Recorder) -> None:
    """Pretraining's forward pass, loss and optimizer in a bare loop."""
    config = config_of(trial)
    runtime, task = Runtime.of(config, join_mesh()), Pretrain()
    task.configure_run(config)
    device, spec = runtime.mesh.device, task.build_model_spec(runtime)
    spec.forward.compiled = compiles(spec, runtime)
    keep_freed_memory()
    working = dict(spec.module.named_parameters())
    masters = {name: value.to(device, torch.float32, copy=True) for name, value in spec.weights(working)}
    for name, parameter in working.items():
        set_storage(parameter, masters[name].to(runtime.precision.working))
    spec.module.to(device)
    for block in spec.blocks:
        tune_block(block, "none", spec.forward.compiled)
    optimizer = torch.optim.AdamW(masters.values(), trial.lr, weight_decay=0, fused=True)
    with closing(
        task.open_data_loader(config.data, LoaderPlan(config.seed, config.train.batch_size_at))
    ) as loader:
        for batch in loader:
            packed = pack_rows(batch.rows, device)
            loss = spec.forward.next_token_loss(packed)["loss"] / len(packed.targets_N)
            loss.backward()
            gradients = []
            for name, parameter in working.items():
                assert parameter.grad is not None
                gradients.append(parameter.grad.float())
                masters[name].grad, parameter.grad = gradients[-1], None
            divisor = excess_over(squared_norm(gradients, device).sqrt().item(), 1.0)
            vars(optimizer)["grad_scale"] = torch.full((), divisor, device=device)
            optimizer.step()
            optimizer.zero_grad()
            del gradients
            for name, parameter in working.items():
                parameter.detach().copy_(masters[name])
            recorder.step(loss.item())
