"""The rules that keep experts evenly used, against plain PyTorch, and what a run says about their loads."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

import megatrain
from megatrain.config.schema import Config
from megatrain.distributed.mesh import Mesh
from megatrain.health.guard import SpikeGuard
from megatrain.kernels.packing import Group, pack_groups
from megatrain.learning import balancing
from megatrain.models.hf.architecture import build_model
from megatrain.models.hf.experts import find_mixtures
from megatrain.models.language_model import ForwardPath, LanguageModel
from megatrain.models.routing import Routing
from megatrain.monitor.report import read_history, write_report
from megatrain.tasks import load_task
from tests.architectures import load_plainly
from tests.engines.test_same_update import assert_matches
from tests.mixtures import plain_mixture, saved_model
from tests.ranks import run_on_ranks
from tests.runs import ZERO, assert_identical, column, errors_of, settings_for, tensors, train, train_stages
from tools.shrinking import shrunken_config


def settings(assets, folder, name, changes=None, stage="pretrain"):
    return settings_for(assets, stage, folder, {"model.path": saved_model(assets, name)} | (changes or {}))


def biases(folder):
    return {name: each for name, each in tensors(folder).items() if "e_score" in name}


def log_of(run):
    return Path(run["output_dir"], "train.log").read_text()


@pytest.mark.parametrize(
    ("name", "changes", "rule", "options"),
    [
        ("deepseek_v3", {"moe.bias_rate": 0.05}, "bias", {"rate": 0.05}),
        ("ernie4_5_moe", {"moe.bias_rate": 0.05}, "bias", {"rate": 0.05}),
        ("qwen3_moe", {"moe.z_loss": 0.1}, "batch", {"z_weight": 0.1}),
    ],
)
def test_a_rule_gives_the_plain_update_and_loads_across_fillers_recomputation_evaluation_and_a_resume(
    assets, tmp_path, name, changes, rule, options
):
    changes = changes | {"data.eval": str(assets / "text_eval.jsonl"), "eval.every": 1}
    run = settings(assets, tmp_path, name, changes | {"train.micro_batch_size": 1})
    recomputing = {"model.activation_checkpointing": "full"}
    train(2, "pretrain", run | recomputing | {"train.stop_after": 2}, run | ZERO[3])
    plain, loads = plain_mixture(run, rule, **options)
    assert_matches(run, plain)
    assert_identical(biases(tmp_path), {key: plain.weights[key] for key in biases(tmp_path)})
    busiest = [float((each.max(1).values / each.float().mean(1)).max()) for each in loads]
    assert column(tmp_path, "expert_load") == pytest.approx(busiest)
    assert f"moe.balance is {rule}" in log_of(run)
    exported = load_plainly(tmp_path / "final").state_dict()
    assert all(torch.equal(exported[key], bias) for key, bias in biases(tmp_path).items())


def train_skipping_step_2(*runs):
    SpikeGuard.skip_reason = lambda self, step, loss: "a spike" if step == 2 else None
    for run in runs:
        megatrain.train("pretrain", run)


def test_a_skipped_update_leaves_the_bias_and_the_stored_loads_as_they_were(assets, tmp_path):
    for rule in ("bias", "batch"):
        skipped, passed_over = (
            settings(assets, tmp_path / rule / way, "deepseek_v3", {"moe.balance": rule}) for way in "ab"
        )
        run_on_ranks(1, train_skipping_step_2, skipped, passed_over | {"train.skip_batches": [[2, 2]]})
        assert_identical(tensors(skipped["output_dir"]), tensors(passed_over["output_dir"]))


def test_the_bias_keeps_its_small_moves_in_bf16_on_both_engines(assets, tmp_path):
    low = {"precision": "amp_bf16", "train.max_steps": 1}
    runs = [settings(assets, tmp_path / str(n), "deepseek_v3", low | e) for n, e in enumerate([{}, ZERO[2]])]
    train(1, "pretrain", *runs)
    for run in runs:
        assert {float(bias.abs().max()) for bias in biases(run["output_dir"]).values()} == {
            float(torch.tensor(0.001))
        }


def test_later_stages_leave_the_bias_alone_and_a_resumed_run_keeps_its_rule(assets, tmp_path):
    once = {"train.max_steps": 1}
    later = [
        (stage, settings(assets, tmp_path / stage, "deepseek_v3", once, stage)) for stage in ("sft", "dpo")
    ]
    resumed = settings(assets, tmp_path / "resumed", "deepseek_v3", {"train.max_steps": 2})
    started = resumed | {"moe.balance": "none", "train.stop_after": 1}
    run_on_ranks(1, train_stages, [*later, ("pretrain", started), ("pretrain", resumed)])
    for run in [resumed, *(run for _, run in later)]:
        assert set(re.findall(r"moe.balance is (\w+)", log_of(run))) == {"none"}
        assert not any(bias.any() for bias in biases(run["output_dir"]).values())
        assert min(column(run["output_dir"], "expert_load")) >= 1


def test_a_setting_that_would_do_nothing_is_refused(assets, tmp_path):
    cases = {
        "no routed experts": ("pretrain", "llama", {"moe.balance": "row"}),
        "no routing bias": ("pretrain", "mixtral", {"moe.balance": "bias"}),
        "an adapter can't hold": ("sft", "deepseek_v3", {"moe.balance": "bias", "lora.rank": 2}),
        "dpo doesn't have": ("dpo", "mixtral", {"moe.balance": "batch"}),
        "doesn't apply to dpo": ("dpo", "mixtral", {"moe.z_loss": 0.1}),
        "moe.bias_rate applies": ("pretrain", "mixtral", {"moe.bias_rate": 0.1}),
        "moe.loss_weight applies": ("pretrain", "deepseek_v3", {"moe.loss_weight": 0.1}),
    }
    runs = [
        (stage, settings(assets, tmp_path / str(index), name, changes, stage))
        for index, (stage, name, changes) in enumerate(cases.values())
    ]
    for words, message in zip(cases, run_on_ranks(1, errors_of, runs)[0], strict=True):
        assert words in message


def train_with_short_patience(run):
    balancing._COLLAPSE_UPDATES = 2
    megatrain.train("pretrain", run)


def test_a_collapse_is_warned_about_once_and_shown_in_the_report(assets, tmp_path):
    model = load_plainly(saved_model(assets, "deepseek_v3"))
    model.model.layers[1].mlp.gate.e_score_correction_bias[:2] = 9
    model.save_pretrained(tmp_path / "collapsed")
    changes = {"model.path": str(tmp_path / "collapsed"), "model.tokenizer": str(assets / "tokenizer")}
    run = settings_for(assets, "pretrain", tmp_path / "run", changes | {"moe.balance": "none"})
    run_on_ranks(1, train_with_short_patience, run)
    (warning,) = re.findall(r"Routing has collapsed.*", log_of(run))
    assert "50% of the experts in model.layers.1.mlp" in warning and "set moe.balance: bias" in warning
    assert column(tmp_path / "run", "idle_experts") == [0.25] * 4
    assert json.loads((tmp_path / "run" / "expert_loads.json").read_text())["step"] == 4
    write_report([read_history("run", tmp_path / "run")], tmp_path / "report.html")
    cells = re.findall(r'style="--load: ([\d.]+)"', (tmp_path / "report.html").read_text())
    assert len(cells) == 8 and cells[4:] == ["2.0", "2.0", "0.0", "0.0"]


def test_loads_are_the_same_with_shared_prompts_and_in_a_padded_batch(assets):
    ids, cpu, found = torch.arange(20).numpy(), torch.device("cpu"), []
    for path in (ForwardPath(), ForwardPath("padded")):
        model = LanguageModel(load_plainly(saved_model(assets, "mixtral")), path)
        model.routing = Routing(find_mixtures(model.model), "none", 0, 0, cpu)
        model.routing.is_counting = True
        groups = [Group(ids[:5], [ids[5:9], ids[9:11]]), Group(ids[11:13], [ids[13:]])]
        model.log_probs(pack_groups(groups, cpu, share_prompts=path.isolation == "packed"))
        found.append(model.routing.loads_LX)
    assert torch.equal(*found) and found[0].sum(1).tolist() == [2 * 25] * 2


@pytest.mark.parametrize(
    ("name", "changes", "scorer"),
    [
        ("gemma4_text", {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}, "router.proj"),
        ("dbrx", {}, "router.layer"),
    ],
)
def test_the_z_loss_is_of_the_logits_whatever_a_router_returns(name, changes, scorer):
    config, cpu, logits = shrunken_config(name), torch.device("cpu"), []
    config.update(changes | {"moe_intermediate_size": 16})
    model = LanguageModel(AutoModelForCausalLM.from_config(config), ForwardPath("padded", fused_head=False))
    model.routing = Routing(find_mixtures(model.model), "none", 0, 1.0, cpu)
    for path, layer in model.model.named_modules():
        if path.endswith(scorer):
            layer.register_forward_hook(lambda _, __, output: logits.append(output))
    ids = torch.arange(9).numpy()
    parts = model.next_token_loss(pack_groups([Group(ids[:1], [ids[1:]])], cpu, share_prompts=False))
    assert torch.allclose(parts["router_z_loss"], 8 * torch.stack(logits).logsumexp(-1).square().mean())


@pytest.mark.parametrize(
    ("name", "coefficient", "expected"),
    [
        ("mixtral", 0.001, ["batch", "batch", "batch", "none"]),
        ("mixtral", 0.0, ["none", "none", "none", "none"]),
        ("deepseek_v2", None, ["batch", "none", "none", "none"]),
        ("deepseek_v3", None, ["bias", "bias", "none", "none"]),
    ],
)
def test_the_automatic_rule_follows_the_model_the_stage_and_a_random_start(name, coefficient, expected):
    config = shrunken_config(name)
    config.update({} if coefficient is None else {"router_aux_loss_coef": coefficient})
    setup = SimpleNamespace(folder=None, resumed=None, config=Config(), mesh=Mesh(torch.device("cpu")))
    runs = [("pretrain", True), ("pretrain", False), ("sft", False), ("dpo", False)]
    stages = [(load_task(stage).describe_stage(), is_random) for stage, is_random in runs]
    found = [
        balancing.Balancer.of(build_model(config), stage, setup, is_random) for stage, is_random in stages
    ]
    assert [each.rule for each in found] == expected


def test_a_token_that_skips_the_experts_counts_for_none():
    model = LanguageModel(AutoModelForCausalLM.from_config(shrunken_config("zaya")), ForwardPath("padded"))
    mixtures, cpu, ids = find_mixtures(model.model), torch.device("cpu"), torch.arange(9).numpy()
    mixtures[0].router.balancing_biases[-1] = 9
    model.routing = Routing(mixtures, "none", 0, 0, cpu)
    model.routing.is_counting = True
    model.log_probs(pack_groups([Group(ids[:1], [ids[1:]])], cpu, share_prompts=False))
    choices = mixtures[0].router.top_k
    assert model.routing.loads_LX.sum(1).tolist()[:2] == [9 * (choices - 1), 9 * choices]


def test_a_router_of_an_unknown_kind_is_warned_about(caplog):
    runtime = SimpleNamespace(folder=True, config=Config(), mesh=Mesh(torch.device("cpu")))
    stage = load_task("pretrain").describe_stage()
    assert balancing.Balancer.of(build_model(shrunken_config("jetmoe")), stage, runtime) is None
    assert "nothing evens out its experts' loads" in caplog.text
