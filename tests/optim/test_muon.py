"""Sharded Muon against `torch.optim.Muon` in one process."""

from collections import Counter

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from megatrain.building.weights import fill
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.ds_config import load_ds_config
from megatrain.config.loading import nest
from megatrain.config.schema import FsdpConfig, LoraConfig, OptimConfig
from megatrain.distributed.mesh import join_mesh
from megatrain.engines.engine import EngineSettings
from megatrain.engines.loading import create_engine
from megatrain.engines.precision import PRECISIONS
from megatrain.errors import UserError
from megatrain.models.hf.architecture import find_blocks, text_backbone
from megatrain.models.lora import add_adapters
from megatrain.models.spec import ModelSpec, build_on_meta
from megatrain.optim import muon, whole_matrices
from megatrain.optim.muon import muon_matrices, orthogonalize
from megatrain.optim.optimizers import build_optimizer
from tests.architectures import load_plainly, tiny_config
from tests.bf16 import bf16_products
from tests.parallel.splits import saved_model, split
from tests.ranks import run_on_ranks
from tests.reference import global_batches, next_token_loss
from tests.runs import FSDP, ZERO, config_for, relative_error, settings_for, tensors, train, train_here

MUON = OptimConfig(name="muon", lr=0.01, clip=0)
SHAPES = {
    "tall_weight": (13, 5),
    "wide_weight": (4, 11),
    "experts": (5, 6, 7),
    "gain": (9,),
    "gate_up_proj": (2, 10, 3),
}
LAYOUTS = {
    "fsdp": {},
    "replicate": {"fsdp": FsdpConfig(sharding="replicate")},
    **{f"zero{name}": {"ds_config": load_ds_config(f"zero{name}.json")} for name in ZERO},
    "zero3 in sub-groups": {
        "ds_config": nest({"zero_optimization.stage": 3, "zero_optimization.sub_group_size": 9})
    },
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        for name, shape in SHAPES.items():
            setattr(self, name, nn.Parameter(torch.empty(shape)))

    def forward(self, scale, gradients):
        return scale * sum((getattr(self, name) * gradients[name]).sum() for name in SHAPES)


def whole_numbers(seed):
    """Their sums and averages over ranks are exact, so the optimizer is given the same gradient anywhere."""
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randint(-9, 10, shape, generator=generator).float() for name, shape in SHAPES.items()}


def update_with_given_gradients(layouts):
    mesh, results = join_mesh("cpu"), {}
    whole_matrices.ROUND_ELEMENTS = 90
    for key, layout in layouts.items():
        model = build_on_meta(lambda: nn.ModuleList([Block()]))
        start = {f"0.{name}": values / 10 for name, values in whole_numbers(0).items()}
        spec = ModelSpec(model, list(model), lambda names, start=start: ((n, start[n]) for n in names))
        sides = muon_matrices(MUON, spec)
        settings = EngineSettings(mesh, PRECISIONS["fp32"], **layout)
        engine = create_engine(spec, settings, lambda *given, s=sides: build_optimizer(MUON, 1, *given, s))
        engine.optimizer.attach(engine)
        fill(engine, spec.weights)
        engine.refresh()
        for step in (1, 2, 3):
            scale = torch.tensor(float(mesh.world.is_first), requires_grad=True)
            engine.accumulate(lambda m=model, s=scale, at=step: m[0](s, whole_numbers(at)), last=True)
            engine.reduce(torch.zeros(1))
            engine.apply()
        results[key] = {name.removeprefix("0."): whole.clone() for name, whole in engine.whole_weights()}
    return results


def plain_optimizers(matrices, decayed, vectors, lr):
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}]
    plain = torch.optim.Muon(matrices, lr=lr, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    return plain, torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95))


@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_given_the_same_gradients_every_layout_matches_pytorch_to_fp32_rounding(ranks):
    def one_by_one(values):
        halves = [half for expert in values["gate_up_proj"] for half in expert.chunk(2)]
        return [values["tall_weight"], values["wide_weight"], *values["experts"], *halves, values["gain"]]

    start, expected = ({name: values / 10 for name, values in whole_numbers(0).items()} for _ in range(2))
    parameters = one_by_one(expected)
    optimizers = plain_optimizers(parameters[:-1], [], parameters[-1:], MUON.lr)
    for step in (1, 2, 3):
        for parameter, gradient in zip(parameters, one_by_one(whole_numbers(step)), strict=True):
            parameter.grad = gradient
        with bf16_products():
            for optimizer in optimizers:
                optimizer.step()
    hybrid = {"hybrid": {"fsdp": FsdpConfig(sharding="hybrid", shard_size=2)}}
    for results in run_on_ranks(ranks, update_with_given_gradients, hybrid if ranks == 4 else LAYOUTS):
        for layout, weights in results.items():
            assert relative_error(weights, expected, start) < 1e-5, layout


def test_a_language_model_follows_pytorch_through_changes_of_engine_and_rank_count(assets, tmp_path):
    """Sums in another order flip a few of the gradient's roundings to bf16, and the iteration then rounds
    otherwise. PyTorch's Muon moves about as far from itself when the rows are reversed."""
    run = settings_for(assets, "pretrain", tmp_path / "fp32", {"optim.name": "muon", "train.max_steps": 6})
    mixed = run | {"output_dir": str(tmp_path / "bf16"), "precision": "amp_bf16"}
    for ranks, layout, step in ((2, FSDP, 1), (3, ZERO[2], 3), (2, ZERO[3], 5), (1, FSDP, None)):
        train(ranks, "pretrain", *(each | layout | {"train.stop_after": step} for each in (run, mixed)))

    def plainly(batches):
        model = load_plainly(run["model.path"])
        named = dict(model.named_parameters())
        matrices = [p for name, p in named.items() if name.endswith("_proj.weight")]
        tables = [p for name, p in named.items() if "embed_tokens" in name or "lm_head" in name]
        optimizers = plain_optimizers(matrices, tables, [p for p in named.values() if p.ndim == 1], 1e-3)
        for rows in batches:
            model.zero_grad()
            next_token_loss(model, rows).backward()
            nn.utils.clip_grad_norm_(named.values(), 1.0)
            for optimizer in optimizers:
                optimizer.step()
        return {name: parameter.detach() for name, parameter in named.items()}

    batches = global_batches("pretrain", config_for("pretrain", run), 6)
    start, expected = plainly([]), plainly(batches)
    own_noise = relative_error(plainly([rows[::-1] for rows in batches]), expected, start)
    error = relative_error(tensors(run["output_dir"]), expected, start)
    in_bf16 = relative_error(tensors(mixed["output_dir"]), expected, start)
    assert own_noise < 2**-7 and error < 2**-7  # The spacing of bf16 numbers.
    assert in_bf16 < 0.1
    stored = Counter(key.partition("/")[0] for key in tensors(run["output_dir"], "optimizer/"))
    assert stored["momentum_buffer"] == sum(name.endswith("_proj.weight") for name in expected)
    assert stored["momentum_buffer"] + stored["exp_avg"] == len(expected)


def chosen(model, blocks=None, **options):
    blocks = find_blocks(text_backbone(model)) if blocks is None else blocks
    return muon_matrices(OptimConfig(name="muon", options=options), ModelSpec(model, blocks, None))


def test_hidden_matrices_are_chosen_in_each_kind_of_model():
    def tiny(name):
        return build_on_meta(lambda: AutoModelForCausalLM.from_config(tiny_config(name)))

    assert {name.split(".", 3)[3] for name in chosen(tiny("gpt2"))} == {
        f"{layer}.weight" for layer in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    }
    mixtral, experts = tiny("mixtral"), "model.layers.0.mlp.experts.down_proj"
    assert chosen(mixtral)[experts] == (*mixtral.get_parameter(experts).shape[1:], None)
    llama = tiny("llama")
    add_adapters(llama, LoraConfig(rank=4))
    assert chosen(llama).keys() == {name for name, _ in llama.named_parameters() if "lora_" in name}

    mixed = nn.Sequential(
        nn.Conv2d(4, 6, 3), nn.Conv1d(6, 6, 3, groups=6), nn.Embedding(5, 6), nn.Linear(6, 1)
    )
    assert chosen(mixed, [mixed]) == {"0.weight": (6, 36, None)}
    assert chosen(mixed, [], parameters=["2.*"]) == {"2.weight": (5, 6, None)}
    with pytest.raises(UserError, match="name the hidden matrices"):
        chosen(mixed, [])


def rows(*ranges):
    return [[row for start, stop in part for row in range(start, stop)] for part in ranges]


def by_head(parts, heads, size):
    return rows(
        *([((h * parts + p) * size, (h * parts + p + 1) * size) for h in range(heads)] for p in range(parts))
    )


HALVES, THIRDS = rows([(0, 40)], [(40, 80)]), by_head(3, 1, 32)
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 8}
FUSED = [
    ("phi3", None, "qkv_proj.weight", 0, rows([(0, 32)], [(32, 48)], [(48, 64)])),
    ("phi3", None, "gate_up_proj.weight", 0, HALVES),
    ("mixtral", None, "gate_up_proj", 0, HALVES),
    ("llama4_text", None, "gate_up_proj", 1, HALVES),
    ("gpt_oss", None, "gate_up_proj", 1, by_head(2, 40, 1)),
    ("gpt2", None, "c_attn.weight", 1, THIRDS),
    ("bloom", None, "query_key_value.weight", 0, by_head(3, 4, 8)),
    ("qwen3_5_text", None, "in_proj_qkv.weight", 0, by_head(3, 1, 16)),
    ("gpt_neox", {}, "query_key_value.weight", 0, by_head(3, 4, 8)),
    ("gpt_bigcode", {}, "c_attn.weight", 0, rows([(0, 32)], [(32, 40)], [(40, 48)])),
    ("gpt_bigcode", {"multi_query": False}, "c_attn.weight", 0, by_head(3, 4, 8)),
    ("mpt", {}, "Wqkv.weight", 0, THIRDS),
    ("granitemoeshared", {"shared_intermediate_size": 40}, "shared_mlp.input_linear.weight", 0, HALVES),
    (
        "falcon",
        {"new_decoder_architecture": True, "num_kv_heads": 2},
        "query_key_value.weight",
        0,
        rows([(0, 16), (32, 48)], [(16, 24), (48, 56)], [(24, 32), (56, 64)]),
    ),
]


@pytest.mark.parametrize(("family", "changes", "ending", "axis", "expected"), FUSED)
def test_a_fused_projections_parts_are_those_that_its_model_cuts(family, changes, ending, axis, expected):
    config = tiny_config(family) if changes is None else AutoConfig.for_model(family, **SMALL | changes)
    matrices = chosen(build_on_meta(lambda: AutoModelForCausalLM.from_config(config)))
    matrix = next(each for name, each in matrices.items() if name.endswith(ending))
    whole, found = torch.randn(matrix[:2]), []
    assert torch.equal(matrix.parts.map(lambda part: found.append(part) or -part, whole), -whole)
    for part, outputs in zip(found, expected, strict=True):
        assert torch.equal(part, whole.index_select(axis, torch.tensor(outputs)))


def begin_as_an_earlier_version(*runs):
    muon.fused_parts = lambda model, name: None
    train_here("pretrain", *runs)


def test_fused_projections_update_in_parts_but_an_older_run_goes_on_with_whole_ones(assets, tmp_path):
    """Phi-3, with more query outputs than inputs, so that its parts differ in their scales."""
    shared = saved_model(assets, tmp_path / "phi3", "phi3", head_dim=16)
    shared |= {"optim.name": "muon", "optim.options": {"nesterov": False}, "optim.weight_decay": 0}
    shared |= {"train.max_steps": 3, "checkpoint.every": 1}
    new, old = (settings_for(assets, "pretrain", tmp_path / name, shared) for name in ("new", "old"))
    run_on_ranks(1, begin_as_an_earlier_version, old | {"train.stop_after": 1})
    stops = [{"train.stop_after": 2}, split(tensor=2)]
    train(2, "pretrain", *(run | each for run in (new, old) for each in stops))
    assert "in_parts" not in Checkpoint.open(tmp_path / "old").state["optimizer"]
    name = "model.layers.0.self_attn.qkv_proj.weight"
    for run, sizes in (("new", [64, 32, 32]), ("old", [128])):
        before, after = (tensors(tmp_path / run / f"checkpoints/step_00000{n}")[name] for n in (2, 3))
        momentum = tensors(tmp_path / run, "optimizer/momentum_buffer/")[name].bfloat16()
        parts = [
            orthogonalize(part, 5).float() * 0.2 * max(part.shape) ** 0.5 for part in momentum.split(sizes)
        ]
        assert relative_error({name: (before - after) / 1e-3}, {name: torch.cat(parts)}) < 2**-8, run
