"""`log.layers_every` against plain PyTorch, one document at a time."""

import json
import math
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import megatrain
from megatrain.config.loading import build_config, nest
from megatrain.distributed.mesh import join_mesh
from megatrain.learning.layers import layer_statistics
from megatrain.learning.runtime import Runtime
from megatrain.monitor.run_folder import RunFolder
from tests.architectures import load_plainly
from tests.engines.test_skipped_updates import LAYOUTS, Squares, plain_network
from tests.parallel.splits import EXACTING, saved_model, split
from tests.parallel.test_compiled import compile_and_count
from tests.ranks import run_on_ranks
from tests.reference import global_batches, next_token_loss
from tests.runs import ZERO, assert_identical, config_for, settings_for, tensors, train, train_here

MEASURED = EXACTING | {"train.max_steps": 2, "log.layers_every": 2, "optim.weight_decay": 0}
ONE_ROW = {"train.micro_batch_size": 1}
RECOMPUTED = {"model.activation_checkpointing": "full"}


def letters(completions, **_):
    return [float(sum(map(ord, str(each))) % 7) for each in completions]


def logged(run):
    return [json.loads(line) for line in Path(run["output_dir"], "layers.jsonl").read_text().splitlines()]


def rms(values):
    return float(torch.cat([each.detach().flatten() for each in values]).double().square().mean().sqrt())


def plain_figures(model, blocks, losses, optimizer, clip=float("inf")):
    """The last step's. Each of `losses` computes a step's loss."""
    named = {name: each for name, each in model.named_parameters() if each.requires_grad}
    outputs = defaultdict(list)

    def keep(name, _, __, output):
        outputs[name].append((output if torch.is_tensor(output) else output[0]).detach().clone())

    for path, module in model.named_modules():
        if path in blocks or path.endswith(".experts"):
            module.register_forward_hook(partial(keep, path))
        elif getattr(getattr(module, "weight", None), "ndim", 0) == 2:
            module.register_forward_hook(partial(keep, f"{path}.weight"))
    for loss in losses:
        outputs.clear()
        for each in named.values():
            each.grad = torch.zeros_like(each)
        loss().backward()
        gradients = {name: each.grad.clone() for name, each in named.items()}
        before = {name: each.detach().clone() for name, each in named.items()}
        nn.utils.clip_grad_norm_(named.values(), clip)
        optimizer.step()
    figures = {f"layers/{name}/output_rms": rms(values) for name, values in outputs.items()}
    for layer in [*blocks, *named]:
        names = [name for name in named if f"{name}.".startswith(f"{layer}.")]
        figures[f"layers/{layer}/grad_norm"] = float(
            torch.cat([gradients[n].flatten() for n in names]).norm()
        )
        figures[f"layers/{layer}/weight_rms"] = rms(named[name] for name in names)
        figures[f"layers/{layer}/update_rms"] = rms(named[name] - before[name] for name in names)
    return figures


def adamw(model, optim):
    return torch.optim.AdamW(model.parameters(), optim.lr, optim.betas, optim.eps, weight_decay=0)


def assert_plain(stage, runs):
    config, model = config_for(stage, runs[0]), load_plainly(runs[0]["model.path"])
    blocks = [path for path, _ in model.named_modules() if path.rpartition(".")[2].isdigit()]
    losses = [partial(next_token_loss, model, rows) for rows in global_batches(stage, config, 2)]
    expected = plain_figures(model, blocks, losses, adamw(model, config.optim), config.optim.clip)
    for run in runs:  # An update is a difference of weights, and fp32 rounds those from 2 to 4 by 2**-22.
        assert logged(run) == [pytest.approx(expected | {"step": 2}, rel=2e-4, abs=2**-22)], run


def runs_of(assets, folder, stage, model, layouts):
    return [
        settings_for(assets, stage, folder / str(at), MEASURED | model | layout)
        for at, layout in enumerate(layouts)
    ]


def assert_same(runs, limit=2e-4):
    for run in runs[1:]:
        assert logged(run) == [pytest.approx(each, rel=limit, abs=1e-7) for each in logged(runs[0])], run


def test_a_tied_model_has_plain_figures_on_both_engines_and_every_split(assets, tmp_path):
    layouts = [
        ZERO[2] | ONE_ROW | RECOMPUTED,
        split(tensor=2) | ZERO[3],
        split(context=2),
        split(pipeline=2) | ONE_ROW,
    ]
    runs = runs_of(assets, tmp_path, "sft", {}, layouts)
    train(2, "sft", *runs)
    assert_plain("sft", runs)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "layouts",
    [
        [{"fsdp.sharding": "hybrid", "fsdp.shard_size": 2, "fsdp.cpu_offload": True}, split(tensor=4)],
        [ZERO["2_offload"], ZERO["3_offload"]],
        [split(tensor=2) | ZERO[0], split(tensor=2, context=2) | RECOMPUTED],
        [split(tensor=2, pipeline=2, virtual_stages=2)],
    ],
    ids=["hsdp", "offload", "together", "virtual"],
)
def test_splits_together_and_offloading_have_plain_figures(assets, tmp_path, layouts):
    model = saved_model(assets, tmp_path / "model", "llama", attention_bias=True, num_hidden_layers=3)
    runs = runs_of(assets, tmp_path, "pretrain", model | {"data.seq_len": 31}, layouts)
    train(4, "pretrain", *runs)
    assert_plain("pretrain", runs)


@pytest.mark.parametrize(
    "family", ["bloom", *(pytest.param(each, marks=pytest.mark.sweep) for each in ("gpt2", "qwen3_5_text"))]
)
def test_the_padding_of_a_batch_or_of_a_recurrent_layer_is_not_measured(assets, tmp_path, family):
    runs = runs_of(assets, tmp_path, "sft", saved_model(assets, tmp_path / "model", family), [{}])
    train_here("sft", *runs)
    assert_plain("sft", runs)


def test_stacked_experts_have_plain_outputs_under_their_split_and_the_tensor_split(assets, tmp_path):
    layouts = [{"parallel.expert": 2}, split(tensor=2)]
    changes = {"model.path": str(assets / "mixtral"), "train.max_steps": 1, "log.layers_every": 1}
    train(2, "sft", *(runs := runs_of(assets, tmp_path, "sft", changes, layouts)))
    config, model = config_for("sft", runs[0]), load_plainly(assets / "mixtral")
    losses = [partial(next_token_loss, model, rows) for rows in global_batches("sft", config, 1)]
    key = "layers/model.layers.1.mlp.experts/output_rms"
    expected = plain_figures(model, [], losses, adamw(model, config.optim))[key]
    assert [logged(run)[0][key] for run in runs] == pytest.approx([expected] * 2, rel=2e-4)


@pytest.mark.sweep
def test_a_hybrid_has_plain_figures_under_the_context_split(assets, tmp_path):
    model = saved_model(assets, tmp_path / "model", "qwen3_5_text")
    train(2, "sft", *(runs := runs_of(assets, tmp_path, "sft", model, [split(context=2)])))
    assert_plain("sft", runs)


@pytest.mark.parametrize(
    ("stage", "changes", "layout"),
    [
        ("dpo", {"lora.rank": 2, "optim.name": "muon"}, split(tensor=2)),
        *(
            pytest.param(*case, marks=pytest.mark.sweep)
            for case in [
                ("pretrain", {"model.path": "mixtral"}, {"parallel.expert": 2}),
                ("sft", {"mtp.layers": 1}, split(pipeline=2) | ONE_ROW),
                ("reward", {}, split(context=2)),
                ("distill", {"distill.teacher": "qwen3"}, split(tensor=2)),
                (
                    "rl",
                    {"rl.reward": f"{__file__}:letters", "rl.max_new_tokens": 4, "rl.minibatches": 2},
                    ZERO[3],
                ),
            ]
        ),
    ],
)
def test_other_stages_and_methods_have_one_rank_s_figures(assets, tmp_path, stage, changes, layout):
    changes = {key: str(assets / v) if key.endswith(("path", "teacher")) else v for key, v in changes.items()}
    runs = runs_of(assets, tmp_path, stage, changes, [{}, layout])
    train_here(stage, runs[0])
    train(2, stage, runs[1])
    # Muon orthogonalizes in bf16.
    assert_same(runs, 2e-2 if "optim.name" in changes else 2e-4)
    [line] = logged(runs[0])
    for figure in ("grad_norm", "weight_rms", "update_rms", "output_rms"):
        assert line[f"layers/model.layers.1/{figure}"] > 0


def test_measuring_changes_no_update_and_a_resume_repeats_no_line(assets, tmp_path):
    dropout = {"model.overrides": {"attention_dropout": 0.3}, "train.max_steps": 4, "log.layers_every": 1}
    plain, run = runs_of(assets, tmp_path, "sft", dropout, [{"log.layers_every": None}, {}])
    train_here("sft", plain, run | {"train.stop_after": 2})
    folder = RunFolder(run["output_dir"])
    folder.append("layers.jsonl", [{"step": 3, "stale": 1}])
    train_here("sft", run)
    assert_identical(tensors(run["output_dir"]), tensors(plain["output_dir"]))
    assert [(line["step"], "stale" in line) for line in logged(run)] == [(n, False) for n in (1, 2, 3, 4)]
    assert folder.owned.is_unchanged("layers.jsonl")
    assert not Path(plain["output_dir"], "layers.jsonl").exists()


@pytest.mark.sweep
def test_compiled_blocks_have_plain_figures_and_are_not_compiled_again(assets, tmp_path):
    changes = {"compile": True, "train.max_steps": 3} | RECOMPUTED
    runs = runs_of(assets, tmp_path, "sft", changes, [{"log.layers_every": None}, {}])
    graphs = [run_on_ranks(1, compile_and_count, run)[0][1] for run in runs]
    assert graphs[0] == graphs[1] > 0
    assert_plain("sft", runs[1:])


def measure_everywhere(precision):
    mesh, found = join_mesh("cpu"), {}
    for name, layout in LAYOUTS.items():
        settings = {"optim.clip": 0.01, "train.micro_batch_size": 1, "precision": precision} | layout
        config = build_config(nest(settings))
        learner, found[name] = Runtime.of(config, mesh).learner(Squares()), []
        for batch, reason in (([1, 2, 3], "spike"), ([2, -3, 4], None), ([1, 2, 3], None)):
            rows = batch[mesh.data.rank :: mesh.data.size]
            with layer_statistics(learner) as statistics:
                learner.train(learner.batch_of(rows, rows, 1), 0.01, lambda _, reason=reason: reason)
            figures = statistics.figures.items()
            found[name].append({f"layers/{at}/{key}": v for at, each in figures for key, v in each.items()})
    return found


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-4), ("amp_fp16", 2e-2)])
def test_skipped_steps_and_loss_scaling_have_plain_figures_on_every_engine(precision, limit):
    model = plain_network()
    losses, blocks = [lambda: sum(map(model, [1, 2, 3])) / 3], ["blocks.0", "blocks.1"]
    expected = plain_figures(model, blocks, losses, torch.optim.SGD(model.parameters(), 0))
    for name, (vetoed, overflowed, applied) in run_on_ranks(2, measure_everywhere, precision)[0].items():
        assert vetoed == pytest.approx(expected, rel=limit), name
        for key, value in expected.items():
            if key.endswith("grad_norm"):
                assert math.isnan(overflowed[key]), (name, key)
                assert applied[key] == pytest.approx(value, rel=limit), (name, key)
            if key.endswith("update_rms"):
                assert overflowed[key] == 0 < applied[key], (name, key)


class Sequences(megatrain.Task):
    def model(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(128, 4), nn.Linear(4, 3))

    def encode(self, record):
        return torch.tensor(list(record["text"].encode()))

    def loss(self, model, batch, step):
        return model(batch).square().sum(-1) * (batch > 0)


def test_the_padding_of_a_custom_task_s_rows_is_not_measured(tmp_path):
    texts = ["a", "bcdefgh", "ij", "kl"]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    run = {"output_dir": str(tmp_path / "run"), "data.train": str(tmp_path / "rows.jsonl"), "device": "cpu"}
    run |= {"precision": "fp32", "train.batch_size": 4, "train.max_steps": 1, "log.layers_every": 1}
    megatrain.train(Sequences(), run | {"log.tensorboard": False})
    outputs = Sequences().model()(torch.tensor(list("".join(texts).encode())))
    assert logged(run)[0]["layers/1.weight/output_rms"] == pytest.approx(rms([outputs]), rel=1e-5)
