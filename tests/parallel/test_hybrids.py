"""Gated delta rule and Mamba-2 hybrids under the splits, against `transformers` on each document alone."""

import shutil
from dataclasses import replace
from itertools import product

import numpy as np
import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from megatrain.config.schema import Config
from megatrain.distributed.mesh import join_mesh
from megatrain.errors import UserError
from megatrain.kernels.packing import Group
from megatrain.models.hf.architecture import build_model, find_blocks, text_backbone
from megatrain.models.hf.cheap_weights import running_on
from megatrain.models.hf.packed_layers import recurrent_layers
from megatrain.models.language_model import ForwardPath, LanguageModel
from megatrain.models.spec import ModelSpec
from megatrain.parallel.splitting import most_sequence_ranks, require_splittable, split_model
from megatrain.planning.splits import imagined_mesh
from tests.architectures import load_plainly, tiny_config
from tests.learning.test_layers import MEASURED, assert_plain
from tests.parallel.splits import EXACTING, assert_plain_update, assert_same_run, split
from tests.parallel.test_compiled import compile_and_count
from tests.ranks import run_on_ranks
from tests.reference import global_batches, next_token_loss, train_plainly
from tests.runs import ZERO, assert_identical, config_for, relative_error, settings_for, tensors, train

CPU = torch.device("cpu")
_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_SIZES = {key: getattr(tiny_config("llama"), key) for key in (*_KEYS, "initializer_range")}
_SIZES |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
_TWO_BLOCKS = _SIZES | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_DELTA_RULE = _TWO_BLOCKS | {"head_dim": 8, "linear_key_head_dim": 4, "linear_value_head_dim": 6}
_MIXTURE = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
_QWEN_MIXTURE = _MIXTURE | {"num_experts": 4, "shared_expert_intermediate_size": 12}
_MAMBA = {"mamba_d_state": 4, "mamba_chunk_size": 8, "mamba_expand": 3}
_FAMILIES = {
    "qwen3_5_text": _DELTA_RULE | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": _DELTA_RULE | _QWEN_MIXTURE,
    "qwen3_next": _DELTA_RULE | _QWEN_MIXTURE,
    "olmo_hybrid": _DELTA_RULE,
    "nemotron_h": _SIZES
    | _MIXTURE
    | {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 12, "head_dim": 8, "use_bias": True}
    | {"ssm_state_size": 4, "mamba_head_dim": 6, "chunk_size": 8}
    | {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp", "linear_attention"]},
    "bamba": _SIZES | _MAMBA | {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "granitemoehybrid": _TWO_BLOCKS | _MAMBA | {"num_local_experts": 4, "shared_intermediate_size": 12},
    "falcon_h1": _SIZES
    | _MAMBA
    | {"num_hidden_layers": 1, "mamba_d_ssm": 48, "mamba_rms_norm": True, "mamba_proj_bias": True}
    | {"ssm_in_multiplier": 0.5, "ssm_multipliers": [0.5, 0.7, 0.9, 1.1, 1.3]},
}


def hybrid(family, heads=4, key_heads=2):
    """The config, with so many heads in its recurrent layers."""
    if family in ("qwen3_5", "qwen3_5_moe"):
        tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
        tower |= {"patch_size": 2, "num_position_embeddings": 4}
        text = hybrid(f"{family}_text", heads, key_heads).to_dict() | {"tie_word_embeddings": False}
        return AutoConfig.for_model(family, text_config=text, vision_config=tower)
    sizes = _FAMILIES[family]
    names = ("linear_num_value_heads", "linear_num_key_heads")
    if "linear_key_head_dim" not in sizes:
        is_nemotron = family == "nemotron_h"
        names = ("mamba_num_heads", "n_groups") if is_nemotron else ("mamba_n_heads", "mamba_n_groups")
    return AutoConfig.for_model(family, **sizes | dict(zip(names, (heads, key_heads), strict=True)))


def kind_of(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def plain_model(config):
    """Its heads all differ, and its states last, so that one that is lost or leaks would show."""
    torch.manual_seed(0)
    model = kind_of(config).from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if "A_log" in name or "dt_bias" in name or "conv1d.weight" in name:
            parameter.data = torch.randn_like(parameter) / 2 - 3 * ("A_log" in name)
        elif parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def meta_spec(config):
    model = build_model(config)
    forward = LanguageModel(model, ForwardPath("hybrid"))
    return ModelSpec(model, find_blocks(text_backbone(model)), lambda _: iter(()), forward=forward)


def _documents():
    """On four ranks the cuts fall at a start, within the convolution's reach of one, and far from one."""
    ids = np.random.default_rng(0).integers(384, size=150)
    return np.split(ids, [2, 38, 74])


def _gradients(cases, layouts):
    """On each rank: the whole gradients of each model under each layout."""
    world, results = join_mesh("cpu"), []
    meshes = [world.split(**layout) for layout in layouts]
    for (config, weights), mesh in product(cases, meshes):
        spec = split_model(meta_spec(config), mesh, Config(), torch.float32, check=False)
        own = {name: weights[name][at.slices] for name, at in spec.placements.items()}
        gradients = {name: torch.zeros(at.shape) for name, at in spec.placements.items()}
        with running_on(spec.module, own, CPU):
            packed = spec.forward.pack_groups([Group(ids[:1], [ids[1:]]) for ids in _documents()], CPU)
            spec.forward.log_probs(packed).sum().backward()
            for name, parameter in spec.module.named_parameters():
                if parameter.grad is not None:
                    gradients[name][spec.placements[name].slices] = parameter.grad
        results.append(gradients)
    return results


def assert_plain_gradients(ranks, cases, layouts):
    models = [plain_model(hybrid(*case)) for case in cases]
    sent = [(hybrid(*case), model.state_dict()) for case, model in zip(cases, models, strict=True)]
    by_rank = run_on_ranks(ranks, _gradients, sent, layouts)
    for model, ids in product(models, map(torch.tensor, _documents())):
        logits = model(ids[None], use_cache=False).logits[0, :-1]
        logits.log_softmax(-1).gather(1, ids[1:, None]).sum().backward()
    for ((case, model), layout), *parts in zip(product(zip(cases, models), layouts), *by_rank):  # noqa: B905
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                error = (sum(part[name] for part in parts) - parameter.grad).norm()
                assert error <= 1e-4 * parameter.grad.norm(), (case, layout, name)


ON_FOUR = [{"context": 4}, {"tensor": 4}, {"context": 2, "tensor": 2}]


def test_every_parameter_gets_its_plain_gradient():
    """With fewer key heads than ranks, as many, more, and numbers that the ranks don't divide."""
    cases = [("qwen3_5_text", 12, 6), ("qwen3_next", 6, 3), ("nemotron_h", 8, 4), ("bamba", 6, 1)]
    assert_plain_gradients(4, cases, ON_FOUR)


@pytest.mark.sweep
@pytest.mark.parametrize("family", [*_FAMILIES, "qwen3_5"])
def test_every_family_with_every_kind_of_share(family):
    cases = [(family, *heads) for heads in [(4, 1), (6, 3), (12, 6)]]
    assert_plain_gradients(4, cases, ON_FOUR)


def test_kernels_get_the_whole_rows_bounds_and_a_ranks_heads():
    """What the GPU libraries' functions would be called with."""
    (calls, *_) = run_on_ranks(2, _calls_with_bounds)
    bounds = [0, 2, 38, 74, 150]
    assert calls == {"conv": (150, 20, bounds[1:-1], 0), "scan": (150, 2, bounds)}


def _calls_with_bounds():
    from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

    calls = {}

    def convolution(x_BFS, *_, seq_idx, **__):
        starts = (seq_idx[0].diff().nonzero()[:, 0] + 1).tolist()
        calls["conv"] = x_BFS.shape[2], x_BFS.shape[1], starts, x_BFS.stride(2) % 8
        return x_BFS

    def scan(query, key, value_BSHD, cu_seqlens, **_):
        calls["scan"] = *value_BSHD.shape[1:3], cu_seqlens.tolist()
        return value_BSHD, None

    modeling.causal_conv1d_fn, modeling.torch_chunk_gated_delta_rule = convolution, scan
    config = hybrid("qwen3_5_text")
    spec = meta_spec(config)
    recurrent_layers(spec.module)[0].bounds_argument = "cu_seq_lens_q"
    spec = split_model(spec, join_mesh("cpu").split(context=2), Config(), torch.float32, check=False)
    with running_on(spec.module, plain_model(config).state_dict(), CPU):
        spec.forward.log_probs(spec.forward.pack_groups([Group(i[:1], [i[1:]]) for i in _documents()], CPU))
    return calls


@pytest.mark.parametrize(
    ("heads", "degrees", "advice"),
    [
        (2, {"context": 4}, "one of its 2 recurrent heads, so parallel.context may be 1 to 2"),
        (2, {"tensor": 3}, "2 recurrent heads, so parallel.tensor may be 1 to 2"),
        (3, {"context": 2, "tensor": 2}, "one of its 3 recurrent heads, so parallel.context may be 1 to 1"),
        (8, {"context": 8}, "one of its 4 attention heads, so parallel.context may be 1 to 4"),
    ],
)
def test_too_many_ranks_are_refused_with_the_degrees_that_fit(heads, degrees, advice):
    mesh = imagined_mesh(int(np.prod(list(degrees.values()))), **degrees)
    model = meta_spec(hybrid("nemotron_h", heads, 1)).forward
    with pytest.raises(UserError, match=advice):
        require_splittable(model, mesh)
    assert most_sequence_ranks(model) == min(heads, 4)


def runs_of(assets, folder, config, shared, layouts, stage="pretrain"):
    shutil.copytree(assets / "llama", folder / "model")
    plain_model(config).save_pretrained(folder / "model")
    shared = EXACTING | {"model.path": str(folder / "model")} | shared
    return [settings_for(assets, stage, folder / str(at), shared | each) for at, each in enumerate(layouts)]


def trained_plainly(run, model, stage="pretrain"):
    config = config_for(stage, run)
    for name, parameter in model.named_parameters():
        if "visual" in name or "e_score" in name:
            parameter.requires_grad_(False)
    batches = global_batches(stage, config, config.train.max_steps)
    return train_plainly(model, batches, next_token_loss, config.optim)


EXPERTS, TWO_ROWS = {"parallel.expert": 2}, {"train.micro_batch_size": 2}
FULL, SELECTIVE = ({"model.activation_checkpointing": kind} for kind in ("full", "selective"))
WALKS = {
    2: [split(context=2) | EXPERTS | FULL, split(tensor=2) | ZERO[3] | SELECTIVE],
    4: [
        split(context=2, tensor=2) | EXPERTS | FULL,
        split(tensor=2) | ZERO[3] | SELECTIVE,
        split(context=2, pipeline=2) | EXPERTS | TWO_ROWS,
        split(context=4) | ZERO[2],
        split(tensor=2, pipeline=2) | TWO_ROWS,
    ],
}


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("qwen3_next", 2),
        *(pytest.param(each, 4, marks=pytest.mark.sweep) for each in ("qwen3_5_moe", "nemotron_h")),
    ],
)
def test_a_run_resumes_across_splits_and_engines_and_exports_the_plain_result(
    assets, tmp_path, family, ranks
):
    config, walk = hybrid(family), WALKS[ranks]
    shared = {"train.max_steps": len(walk), "train.batch_size": 4}
    (run,) = runs_of(assets, tmp_path, config, shared, [{"moe.balance": "none"}])
    train(ranks, "pretrain", *(run | each | {"train.stop_after": step} for step, each in enumerate(walk, 1)))
    plain = trained_plainly(run, load_plainly(run["model.path"], kind_of(config)))
    stored, exported = tensors(run["output_dir"]), load_plainly(tmp_path / "0/final", kind_of(config))
    source = load_plainly(run["model.path"], kind_of(config)).state_dict()
    frozen = {name: source[name] for name in stored.keys() - plain.weights.keys()}
    assert_plain_update([run], replace(plain, start=plain.start | frozen, weights=plain.weights | frozen))
    assert_identical({name: exported.state_dict()[name] for name in stored}, stored)


@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("bamba", marks=pytest.mark.sweep)])
def test_adapters_get_the_plain_update(assets, tmp_path, family):
    layouts = [{"train.stop_after": 0}, split(context=2), split(tensor=2) | ZERO[3]]
    start, *runs = runs_of(assets, tmp_path, hybrid(family, 4, 1), {"lora.rank": 2}, layouts, "sft")
    train(2, "sft", start, *runs)
    first, model = tensors(start["output_dir"]), load_plainly(start["model.path"])
    targets = {name.partition(".lora_")[0] for name in first if ".lora_" in name}
    assert any("in_proj" in name for name in targets)
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=4, target_modules=targets), model)
    assert not model.load_state_dict(first, strict=False).unexpected_keys
    assert_plain_update(runs, trained_plainly(start, model, "sft"))


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_muon_and_sixteen_bits_stay_within_their_rounding(assets, tmp_path, family):
    muon, half = {"optim.name": "muon"}, {"precision": "amp_bf16"}
    layouts = [{"train.stop_after": 0}, muon, muon | split(tensor=2), muon | split(context=2) | ZERO[2]]
    layouts += [half, half | split(tensor=2) | ZERO[3], half | split(context=2)]
    runs = runs_of(assets, tmp_path, hybrid(family, 4, 1), {"train.max_steps": 1}, layouts)
    train(2, "pretrain", *runs)
    start, whole, *others = (tensors(run["output_dir"]) for run in runs[:4])
    assert max(relative_error(each, whole, start) for each in others) < torch.finfo(torch.bfloat16).eps
    whole, *others = (tensors(run["output_dir"], "optimizer/exp_avg/") for run in runs[4:])
    assert max(relative_error(each, whole) for each in others) < 2 * torch.finfo(torch.bfloat16).eps


@pytest.mark.sweep
def test_compiled_blocks_give_the_unsplit_update(assets, tmp_path):
    compiled = {"compile": True}
    layouts = [{}, split(tensor=2) | compiled, split(context=2) | compiled | FULL]
    whole, *runs = runs_of(assets, tmp_path, hybrid("bamba", 4, 1), {"train.max_steps": 1}, layouts, "sft")
    assert run_on_ranks(2, compile_and_count, whole, *runs)[0][1]
    for run in runs:
        assert_same_run(run, whole)


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["nemotron_h", "qwen3_next"])
def test_every_split_starts_from_scratch_with_one_ranks_scaled_values(assets, tmp_path, family):
    shared = {"model.from_scratch": True, "optim.base_width": 16, "train.stop_after": 0}
    layouts = [{}, split(context=2) | EXPERTS, split(tensor=2) | ZERO[3]]
    whole, *runs = runs_of(assets, tmp_path, hybrid(family), shared, layouts)
    train(1, "pretrain", whole)
    train(2, "pretrain", *runs)
    expected = tensors(whole["output_dir"])
    assert {bool(each.any()) for name, each in expected.items() if "out_proj.weight" in name} == {False}
    for run in runs:
        assert_identical(tensors(run["output_dir"]), expected)


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba"])
def test_layers_have_plain_figures_under_the_tensor_split(assets, tmp_path, family):
    runs = runs_of(assets, tmp_path, hybrid(family, 4, 1), MEASURED, [split(tensor=2)], "sft")
    train(2, "sft", *runs)
    assert_plain("sft", runs)


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba"])
def test_rl_samples_and_updates_as_it_does_unsplit(assets, tmp_path, family):
    shared = {"rl.reward": "tests.learning.test_layers:letters", "rl.max_new_tokens": 4, "rl.kl": 0.1}
    shared |= {"rl.group_size": 2, "train.batch_size": 2, "train.max_steps": 2}
    layouts = [{}, split(context=2) | ZERO[3], split(tensor=2)]
    whole, *runs = runs_of(assets, tmp_path, hybrid(family, 4, 1), shared, layouts, "rl")
    train(2, "rl", whole, *runs)
    for run in runs:
        assert_same_run(run, whole, "reward", "tokens")


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba"])
def test_float8_is_as_close_to_bf16_as_it_is_unsplit(assets, tmp_path, family):
    config = hybrid(family, 4, 2)
    sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "mamba_d_state": 7}
    config.update({key: size for key, size in sizes.items() if hasattr(config, key)})
    shared = {"precision": "amp_bf16", "model.float8": True, "train.max_steps": 1}
    layouts = [{"model.float8": False}, {}, split(context=2), split(tensor=2)]
    runs = runs_of(assets, tmp_path, config, shared, layouts)
    train(2, "pretrain", *runs)
    plain, *others = (tensors(run["output_dir"], "optimizer/exp_avg/") for run in runs)
    unsplit, *errors = (relative_error(each, plain) for each in others)
    assert unsplit > 0 and max(errors) < 1.25 * unsplit
