"""Each float8 recipe, as torchao emulates it, against the same roundings in plain PyTorch."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from megatrain.checkpoint.older import kernels_in
from megatrain.errors import UserError
from megatrain.kernels.choice import Kernels
from megatrain.models import float8
from tests.architectures import tiny_config
from tests.engines.test_precision import SAME_ROUNDING, gradient_error, mixed_run, runs_of
from tests.parallel.splits import saved_model
from tests.parallel.test_compiled import compile_and_count
from tests.ranks import run_on_ranks
from tests.runs import assert_identical, column, relative_error, settings_for, tensors, train, train_here

pytest.importorskip("torchao")

CPU, E4M3, E5M2 = torch.device("cpu"), torch.float8_e4m3fn, torch.float8_e5m2
RECIPES = ["tensorwise", "rowwise", "mxfp8"]
FLOAT8 = {"precision": "amp_bf16", "train.max_steps": 1}


def rounded(recipe, rows, is_gradient=False):
    """With one scale for the tensor, or a power of two for each row or each 32 numbers of a row."""
    dtype = E5M2 if recipe == "tensorwise" and is_gradient else E4M3
    width = {"tensorwise": rows.numel(), "rowwise": rows.shape[1], "mxfp8": 32}[recipe]
    padded = nn.functional.pad(rows.float(), (0, -rows.shape[1] % 32 if recipe == "mxfp8" else 0))
    groups = padded.reshape(-1, width)
    scale = torch.finfo(dtype).max / groups.abs().amax(1, keepdim=True).double().clamp(min=1e-12)
    scale = (scale if recipe == "tensorwise" else scale.log2().floor().exp2()).float()
    return ((groups * scale).to(dtype).float() / scale).view_as(padded)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, recipe, inputs, weight):
        ctx.save_for_backward(inputs, weight)
        ctx.round = partial(rounded, recipe)
        return (ctx.round(inputs) @ ctx.round(weight).T).to(inputs.dtype)

    @staticmethod
    def backward(ctx, grad):
        inputs, weight = ctx.saved_tensors
        pairs = (grad, weight.T), (grad.T, inputs.T)
        return None, *((ctx.round(left, True) @ ctx.round(right).T).to(grad.dtype) for left, right in pairs)


def in_float8(recipe, model):
    """The tiny models' other layers have sizes that don't fit."""
    for name, layer in model.named_modules():
        if name.endswith("_proj") and not any(
            n % (32 if recipe == "mxfp8" else 16) for n in layer.weight.shape
        ):
            layer.forward = lambda inputs, layer=layer: Product.apply(recipe, inputs[0], layer.weight)[None]


def test_each_recipe_gives_the_gradient_of_the_same_roundings_on_both_engines(assets, tmp_path):
    runs = {
        recipe: runs_of(
            assets, tmp_path / recipe, ("fsdp", "zero3"), SAME_ROUNDING | FLOAT8 | {"model.float8": recipe}
        )
        for recipe in RECIPES
    }
    fast = runs["rowwise"][0] | {
        "output_dir": str(tmp_path / "fast"),
        "model.fast_path": True,
        "model.float8": True,
    }
    train(2, "pretrain", *(run for each in runs.values() for run in each), fast)
    in_bf16 = mixed_run(fast)
    expected = {recipe: mixed_run(fast, convert=partial(in_float8, recipe)) for recipe in RECIPES}
    for recipe in RECIPES:
        for run in runs[recipe]:
            assert gradient_error(run, expected[recipe]) < 0.005, run["output_dir"]
            assert gradient_error(run, in_bf16) > 0.04, run["output_dir"]
            assert column(run["output_dir"], "loss") == pytest.approx(expected[recipe].losses, rel=1e-6)
    assert gradient_error(fast, expected["rowwise"]) < gradient_error(fast, in_bf16)


def bytes_gathered(*runs):
    """On each rank: for each run, the sizes of FSDP's messages. The first of two gathers in bf16."""
    from megatrain.engines import fsdp

    in_float8, totals = fsdp.gather_in_float8, []

    class Count(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.c10d._allgather_base_.default:
                totals[-1] += args[1].nbytes
            return operator(*args, **kwargs or {})

    for index, run in enumerate(runs):
        fsdp.gather_in_float8 = in_float8 if index % 2 else lambda *_: None
        totals.append(0)
        with Count():
            train_here("pretrain", run)
    return totals


def test_float8_all_gathers_move_fewer_bytes_and_change_no_bit(assets, tmp_path):
    shared = FLOAT8 | {"model.float8": "tensorwise", "train.max_steps": 3, "train.micro_batch_size": 1}
    layouts = [
        {"model.activation_checkpointing": "full"},
        {"lora.rank": 2, "fsdp.reshard_after_forward": False},
    ]
    runs = [
        settings_for(assets, "pretrain", tmp_path / f"{index}-{kind}", shared | layout)
        for index, layout in enumerate(layouts)
        for kind in ("bf16", "float8")
    ]
    totals = run_on_ranks(2, bytes_gathered, *runs)[0]
    for index in range(0, len(runs), 2):
        assert totals[index + 1] < totals[index]
        assert_identical(*(tensors(run["output_dir"], "") for run in runs[index : index + 2]))


@pytest.mark.parametrize(
    ("family", "recipe"), [("mixtral", "rowwise"), ("gpt_oss", "tensorwise"), ("mixtral", "mxfp8")]
)
def test_experts_follow_the_same_roundings_expert_by_expert(family, recipe):
    """One expert gets no token. gpt-oss's have biases and transposed weights."""
    torch.manual_seed(0)
    config = tiny_config(family, hidden_size=128, intermediate_size=128, num_hidden_layers=1)
    (block,) = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).model.layers
    experts, plain = block.mlp.experts, copy.deepcopy(block.mlp.experts)
    chosen = torch.stack([torch.randperm(3)[:2] for _ in range(150)])
    hidden, weights = (torch.randn(150, size, dtype=torch.bfloat16, requires_grad=True) for size in (128, 2))
    kind = "mxfp8" if recipe == "mxfp8" else "rowwise"

    def project(inputs, name, index):
        weight = getattr(plain, name)[index]
        outputs = Product.apply(kind, inputs, weight.T if plain.is_transposed else weight)
        return outputs + getattr(plain, f"{name}_bias")[index] if plain.has_bias else outputs

    outputs = hidden.new_zeros(150, 2, 128)
    for index in range(3):
        tokens, choices = torch.where(chosen == index)
        inner = plain._apply_gate(project(hidden[tokens], "gate_up_proj", index))
        outputs = outputs.index_put((tokens, choices), project(inner, "down_proj", index))
    assert float8.choose_float8([block], recipe, Kernels("auto", CPU), torch.bfloat16, False) == (
        recipe,
        True,
    )
    float8.use_float8([block], recipe, True, emulated=True)
    results, grad = [], torch.randn_like(hidden)
    for module, output in (
        (experts, experts(hidden, chosen, weights)),
        (plain, (outputs * weights[..., None]).sum(1)),
    ):
        results.append([output, *torch.autograd.grad(output, [hidden, weights, *module.parameters()], grad)])
    for actual, expected in zip(*results, strict=True):
        assert relative_error({"": actual}, {"": expected}) < torch.finfo(torch.bfloat16).eps
    assert config._experts_implementation != experts.config._experts_implementation


def test_a_recipe_that_cannot_run_is_refused_and_true_takes_another(monkeypatch, tmp_path):
    def choose(setting, earlier=None):
        kernels = Kernels("auto", CPU, earlier={"float8": earlier} if earlier else {})
        return float8.choose_float8([nn.Linear(32, 32)], setting, kernels, torch.bfloat16, False)[0]

    def without_rowwise(recipe, emulated, product=float8.linear_product):
        return partial(torch.mm, out="no kernel") if recipe == "rowwise" else product(recipe, emulated)

    monkeypatch.setenv("MEGATRAIN_CACHE", str(tmp_path / "whole"))
    assert [choose(True), choose(True, "mxfp8"), choose("tensorwise", "mxfp8")] == [
        "rowwise",
        "mxfp8",
        "tensorwise",
    ]
    monkeypatch.setenv("MEGATRAIN_CACHE", str(tmp_path / "broken"))
    monkeypatch.setattr(float8, "linear_product", without_rowwise)
    assert choose(True) == choose(True, "rowwise") == "tensorwise"
    with pytest.raises(UserError, match="model.float8: for linear layers, rowwise raises TypeError"):
        choose("rowwise")


@pytest.mark.parametrize(
    ("capability", "runnable"),
    [((8, 0), []), ((9, 0), ["rowwise", "tensorwise"]), ((10, 0), sorted(RECIPES))],
)
def test_each_gpu_is_offered_the_recipes_that_it_has(capability, runnable, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    candidates = float8.linear_operation(torch.device("cuda"), torch.bfloat16).candidates
    assert [name for name, each in candidates.items() if callable(each)] == runnable


def test_a_resume_under_true_keeps_the_runs_recipe(assets, tmp_path):
    whole, stopped = (
        settings_for(
            assets, "pretrain", tmp_path / name, FLOAT8 | {"model.float8": "tensorwise", "train.max_steps": 2}
        )
        for name in ("whole", "stopped")
    )
    train(1, "pretrain", whole, stopped | {"train.stop_after": 1}, stopped | {"model.float8": True})
    assert_identical(tensors(stopped["output_dir"]), tensors(whole["output_dir"]))
    assert kernels_in({"config": {"model": {"float8": True}}})["float8"] == "rowwise"


@pytest.mark.sweep
@pytest.mark.parametrize(
    "layout", [{"compile": True}, {"parallel.pipeline": 2}, {"parallel.expert": 2}], ids=str
)
def test_tensorwise_with_experts_follows_one_rank_when_compiled_or_split(assets, tmp_path, layout):
    sizes = {"intermediate_size": 48, "head_dim": 16, "num_experts_per_tok": 4}
    shared = saved_model(assets, tmp_path / "model", "mixtral", **sizes) | FLOAT8
    shared |= {"model.float8": "tensorwise", "train.micro_batch_size": 1}
    one, split, bf16 = (
        settings_for(assets, "sft", tmp_path / name, shared) for name in ("one", "split", "bf16")
    )
    train(1, "sft", one, bf16 | {"model.float8": False})
    run_on_ranks(4 if "parallel.pipeline" in layout else 2, compile_and_count, split | layout)
    expected, actual, unrounded = (
        tensors(each["output_dir"], "optimizer/exp_avg/") for each in (one, split, bf16)
    )
    assert relative_error(actual, expected) < relative_error(unrounded, expected) / 2
    assert "and 2 layers of experts" in (tmp_path / "one" / "train.log").read_text()
