"""The expert split gives plain PyTorch's update and routing bias, alone and with the other splits."""

import json

import pytest
import torch

import megatrain
from tests.architectures import load_plainly
from tests.mixtures import plain_mixture, saved_model
from tests.parallel.splits import EXACTING, assert_plain_update, assert_same_run, split
from tests.parallel.splits import saved_model as saved_resized
from tests.parallel.test_compiled import compile_and_count
from tests.ranks import run_on_ranks
from tests.runs import (
    ZERO,
    assert_identical,
    column,
    config_for,
    errors_of,
    metrics,
    relative_error,
    settings_for,
    tensors,
    train,
    train_here,
    train_stages,
)

ONE_ROW = {"train.micro_batch_size": 1}
RECOMPUTING = {"model.activation_checkpointing": "full"}
SELECTIVE = {"model.activation_checkpointing": "selective"}
HYBRID = {"fsdp.sharding": "hybrid", "fsdp.shard_size": 1}
LORA = {"lora.rank": 2, "lora.targets": ["q_proj", "experts.gate_up_proj", "experts.down_proj"]}


def experts(degree, **others):
    return {"parallel.expert": degree} | split(**others)


# Each family's settings, its rule in plain PyTorch, and its layouts. Together they have every pairing.
CASES = {
    "mixtral": (
        {"moe.balance": "row"},
        ("row", {}),
        [
            experts(4) | ONE_ROW,
            experts(2, context=2) | ZERO[3],
            experts(2) | {"fsdp.sharding": "replicate"},
            experts(4, tensor=2) | {"fsdp.cpu_offload": True},
        ],
    ),
    "qwen3_moe": (
        {"moe.balance": "batch"},
        ("batch", {}),
        [experts(4, tensor=2) | ZERO[2], experts(2, pipeline=2) | ONE_ROW, experts(2) | ZERO[0]],
    ),
    "deepseek_v3": (
        {"moe.bias_rate": 0.05},
        ("bias", {"rate": 0.05}),
        [experts(2) | ZERO[3] | RECOMPUTING, experts(4, context=2), experts(2, pipeline=2, context=2)],
    ),
    "gpt_oss": (
        {"moe.loss_weight": 0.5},
        ("batch", {}),
        [experts(2, tensor=2) | RECOMPUTING, experts(2) | ZERO[1], experts(2) | HYBRID],
    ),
}


def runs_of(assets, folder, model, layouts, stage="pretrain"):
    return [
        settings_for(assets, stage, folder / str(index), EXACTING | model | layout)
        for index, layout in enumerate(layouts)
    ]


def biases(weights):
    return {name: each for name, each in weights.items() if "e_score" in name}


@pytest.mark.parametrize(
    "family",
    [pytest.param(each, marks=[pytest.mark.sweep] * (each in ("mixtral", "qwen3_moe"))) for each in CASES],
)
def test_four_ranks_give_the_plain_update_and_bias(assets, tmp_path, family):
    changes, (rule, options), layouts = CASES[family]
    runs = runs_of(assets, tmp_path, {"model.path": saved_model(assets, family)} | changes, layouts)
    train(4, "pretrain", *runs)
    plain, _ = plain_mixture(runs[0], rule, **options)
    assert_plain_update(runs, plain)
    for run in runs:
        assert_identical(biases(tensors(run["output_dir"])), biases(plain.weights))
        assert column(run["output_dir"], "expert_load") == column(runs[0]["output_dir"], "expert_load")


def test_a_run_resumes_across_degrees_and_engines_while_a_ranks_experts_get_no_token(assets, tmp_path):
    model = load_plainly(saved_model(assets, "deepseek_v3"))
    model.model.layers[1].mlp.gate.e_score_correction_bias[:2] = 9
    model.save_pretrained(tmp_path / "model")
    paths = {"model.path": str(tmp_path / "model"), "model.tokenizer": str(assets / "tokenizer")}
    (run,) = runs_of(assets, tmp_path, paths, [{"moe.balance": "batch", "moe.loss_weight": 0.5}])
    legs = [experts(2) | {"train.stop_after": 1}, ZERO[3] | {"train.stop_after": 2}, ZERO[2] | experts(2)]
    train(2, "pretrain", *(run | leg for leg in legs))
    plain, _ = plain_mixture(run, "batch")
    assert_plain_update([run], plain)
    moments = tensors(run["output_dir"], "optimizer/exp_avg/")["model.layers.1.mlp.experts.down_proj"]
    assert moments[:2].any() and not moments[2:].any()
    exported = load_plainly(tmp_path / "0" / "final").state_dict()
    assert relative_error(exported, plain.weights, plain.start) < 1e-4


@pytest.mark.sweep
def test_muon_adapters_fresh_weights_and_other_stages_do_as_they_do_unsplit(assets, tmp_path):
    rl = {"rl.reward": f"{tmp_path / 'reward.py'}:score", "rl.group_size": 2, "rl.max_new_tokens": 4}
    (tmp_path / "reward.py").write_text(
        "def score(completion_ids, **_): return [i[0] for i in completion_ids]"
    )
    cases = [
        ("pretrain", "qwen3_moe", {"optim.name": "muon", "model.from_scratch": True}, {}, 1e-2),
        ("sft", "gpt_oss", LORA, {}, 1e-4),
        ("dpo", "llama4_text", {}, ZERO[3], 1e-3),
        ("rl", "mixtral", rl, {}, 1e-3),
    ]
    runs = []
    for stage, family, changes, engine, _ in cases:
        model = {"model.path": saved_model(assets, family), "train.max_steps": 2} | changes
        runs += [
            (stage, run) for run in runs_of(assets, tmp_path / stage, model, [{}, experts(2) | engine], stage)
        ]
    run_on_ranks(2, train_stages, runs)
    for stage, *_, tolerance in cases:
        whole, shared_out = (tensors(tmp_path / stage / index, "optimizer/") for index in "01")
        whole, shared_out = ({k: v for k, v in each.items() if v.ndim} for each in (whole, shared_out))
        assert relative_error(shared_out, whole) < tolerance, stage
        assert any("experts" in name and each.any() for name, each in whole.items())


@pytest.mark.sweep
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_adapted_experts_recompute_and_resume_from_one_degree_and_engine_into_another(
    assets, tmp_path, quantize
):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64}
    model = saved_resized(assets, tmp_path / "model", "qwen3_moe", **sizes)
    model |= LORA | {"model.quantize": quantize, "train.max_steps": 4}
    whole, run = runs_of(assets, tmp_path, model, [{}, {}], "sft")
    legs = [
        experts(2) | RECOMPUTING,
        experts(4) | ZERO[3] | SELECTIVE,
        experts(2, tensor=2 - bool(quantize)) | ZERO[3],
        experts(2, pipeline=2) | ONE_ROW,
    ]
    train(1, "sft", whole)
    train(4, "sft", *(run | leg | {"train.stop_after": step} for step, leg in enumerate(legs, 1)))
    assert_same_run(run, whole, "expert_load")


@pytest.mark.sweep
@pytest.mark.parametrize("changes", [{}, RECOMPUTING | ZERO[3], LORA], ids=["plain", "recomputing", "lora"])
def test_compiled_blocks_exchange_their_tokens_and_count_their_loads(assets, tmp_path, changes):
    model = {"model.path": saved_model(assets, "qwen3_moe")} | changes
    whole, run = runs_of(assets, tmp_path, model, [{}, experts(2) | {"compile": True}], "sft")
    train(1, "sft", whole)
    _, graphs = run_on_ranks(2, compile_and_count, run)[0]
    assert_same_run(run, whole, "expert_load", "balancing_loss")
    assert graphs > 2  # The loss has two.


@pytest.mark.sweep
def test_muon_gives_each_expert_its_unsplit_update_on_both_engines(assets, tmp_path):
    model = {"model.path": saved_model(assets, "gpt_oss"), "optim.name": "muon", "train.max_steps": 1}
    layouts = [experts(4), experts(2) | ZERO[1], experts(2, tensor=2) | ZERO[3], experts(2, pipeline=2)]
    start, whole, *runs = runs_of(assets, tmp_path, model, [{"train.stop_after": 0}, {}, *layouts])
    train(1, "pretrain", start, whole)
    train(4, "pretrain", *runs)
    expected, initial = tensors(whole["output_dir"]), tensors(start["output_dir"])
    for run in runs:
        assert relative_error(tensors(run["output_dir"]), expected, initial) < torch.finfo(torch.bfloat16).eps


@pytest.mark.sweep
@pytest.mark.parametrize(("precision", "dtype"), [("amp_bf16", torch.bfloat16), ("amp_fp16", torch.float16)])
def test_sixteen_bits_stay_within_their_rounding(assets, tmp_path, precision, dtype):
    """Against the unsplit run in those bits, since rounding changes some tokens' experts."""
    model = {"model.path": saved_model(assets, "deepseek_v3"), "precision": precision, "train.max_steps": 1}
    layouts = [{}, experts(2) | SELECTIVE, *(experts(2) | ZERO[stage] for stage in range(4))]
    whole, *runs = runs_of(assets, tmp_path, model | ONE_ROW, layouts)
    train(2, "pretrain", whole, *runs)
    moments = tensors(whole["output_dir"], "optimizer/exp_avg/")
    for run in runs:
        folder = run["output_dir"]
        assert relative_error(tensors(folder, "optimizer/exp_avg/"), moments) < 2 * torch.finfo(dtype).eps, (
            run
        )
        assert column(folder, "grad_norm") == pytest.approx(
            column(whole["output_dir"], "grad_norm"), rel=torch.finfo(dtype).eps
        ), run
        assert_identical(biases(tensors(folder)), biases(tensors(whole["output_dir"])))


class InfiniteInOneRanksExperts(megatrain.LanguageTask):
    """At step 2, in their weights' gradient alone, so that no exchange takes it to another rank."""

    def loss(self, model, batch, step):
        def spoil(experts, _):
            if step.number == 2 and torch.distributed.get_rank() == 1:
                experts.down_proj.register_hook(lambda grad: grad + torch.inf)

        with model.model.model.layers[0].mlp.experts.register_forward_pre_hook(spoil):
            return -model.log_probs(batch).sum()


@pytest.mark.parametrize(
    "precision", ["fp32", *(pytest.param(each, marks=pytest.mark.sweep) for each in ("amp_bf16", "amp_fp16"))]
)
def test_an_overflow_in_one_ranks_experts_skips_the_update_and_the_bias_on_all(assets, tmp_path, precision):
    model = {"model.path": saved_model(assets, "deepseek_v3"), "moe.balance": "bias", "precision": precision}
    model |= experts(2) | {"train.max_steps": 2, "checkpoint.every": 1}
    runs = runs_of(assets, tmp_path, model, [{}, *(ZERO[stage] for stage in range(4))], "sft")
    run_on_ranks(2, train_here, InfiniteInOneRanksExperts(), *runs)
    for run in runs:
        folder = run["output_dir"]
        assert [bool(line.get("skipped")) for line in metrics(folder)] == [False, True], run
        assert_identical(tensors(folder), tensors(f"{folder}/checkpoints/step_000001"))


def test_fsdp_shards_a_short_stack_of_experts_along_its_second_axis(assets, tmp_path):
    model = {"model.path": saved_model(assets, "qwen3_moe"), "model.from_scratch": True}
    model["model.overrides"] = {"num_experts": 3}
    whole, sharded = runs_of(assets, tmp_path, model, [{"fsdp.sharding": "replicate"}, {}])
    train(2, "pretrain", whole, sharded | {"train.stop_after": 1}, sharded)
    for prefix in ("model/", "optimizer/exp_avg/"):
        assert relative_error(*(tensors(run["output_dir"], prefix) for run in (whole, sharded))) < 1e-5


def test_what_cannot_be_shared_out_is_refused_with_what_can(assets, tmp_path):
    three = {"model.from_scratch": True, "model.overrides": {"num_local_experts": 3}}
    cases = {
        "no routed experts": experts(2),
        "the degrees that do are [1, 2]": experts(4),
        "3 experts need one of the degrees [3]": experts(2) | three | {"model.path": str(assets / "mixtral")},
        "no gated delta rule or Mamba-2 layer": split(context=2)
        | {"model.path": saved_model(assets, "jamba")},
    }
    runs = [("pretrain", run) for run in runs_of(assets, tmp_path, {}, cases.values())]
    messages = run_on_ranks(2, errors_of, runs)[0]
    assert [words in message for words, message in zip(cases, messages, strict=True)] == [True] * 4


@pytest.mark.parametrize(("enabled", "degree"), [(True, 2), (False, 1)])
def test_a_ds_configs_autoep_size_is_the_degree(assets, tmp_path, enabled, degree):
    path = tmp_path / "ds.json"
    path.write_text(json.dumps({"expert_parallel": {"enabled": enabled, "autoep_size": 2}}))
    changes = {"engine": "deepspeed", "ds_config": str(path)}
    config = config_for("pretrain", settings_for(assets, "pretrain", tmp_path, changes))
    assert config.parallel.expert == degree
