import shlex

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from megatrain.cli.main import main
from megatrain.config.loading import merge, read_settings
from megatrain.config.resolve import resolve_config
from megatrain.engines.precision import PRECISIONS
from megatrain.planning.hardware import GIB, Hardware, parse_memory
from megatrain.planning.planner import Planner
from megatrain.planning.report import checkpoint_size, flags_for, plan_report
from megatrain.planning.trace import Tracer
from megatrain.tasks import load_task
from tests.architectures import tiny_config
from tests.runs import ZERO, settings_for, tensors, train

LARGE = {
    "model.overrides": {
        "hidden_size": 1024,
        "head_dim": 256,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
    },
    "data.seq_len": 4096,
}


@pytest.mark.parametrize(
    ("layout", "weights", "optimizer"),
    [
        ({"engine": "deepspeed", "ds_config": "zero0.json"}, 2 + 4, 8),
        ({"engine": "deepspeed", "ds_config": "zero2.json"}, 2 + 4 / 4, 8 / 4),
        ({"engine": "deepspeed", "ds_config": "zero2_offload.json"}, 2, 0),
        ({"engine": "deepspeed", "ds_config": "zero3.json"}, 6 / 4, 8 / 4),
        ({"fsdp.sharding": "hybrid", "fsdp.shard_size": 2}, 4 / 2, 8 / 2),
        ({"optim.name": "sgd", "optim.options": {"momentum": 0.9}}, 4 / 4, 4 / 4),
    ],
)
def test_state_on_four_ranks_takes_the_known_bytes_per_parameter(
    assets, make_planner, layout, weights, optimizer
):
    parameters = AutoModelForCausalLM.from_pretrained(assets / "llama").num_parameters()
    most = make_planner(changes=layout, ranks=4, device="cpu").configured().memory.most
    assert (most["weights"], most["optimizer"]) == (weights * parameters, optimizer * parameters)


def test_only_the_models_that_a_stage_builds_are_counted(make_planner, tmp_path):
    def present(stage, changes):
        most = make_planner(stage, changes | {"train.micro_batch_size": 1}).configured().memory.most
        return [kind for kind in ("frozen", "value", "sampler") if most[kind]]

    assert present("dpo", {}) == ["frozen"]
    assert present("dpo", {"dpo.loss": "simpo"}) == present("dpo", {"lora.rank": 4}) == []
    assert present("rl", {}) == ["sampler"]
    AutoConfig.for_model("bert", num_hidden_layers=2).save_pretrained(tmp_path)
    assert present("rl", {"rl.reward": {"model": str(tmp_path)}}) == ["frozen", "sampler"]
    assert present("rl", {"rl.algorithm": "ppo"}) == ["frozen", "value", "sampler"]


def test_the_checkpoint_size_is_that_of_a_real_ones_tensors(assets, tmp_path):
    settings = settings_for(
        assets, "sft", tmp_path, {"lora.rank": 4, "optim.name": "muon", "train.max_steps": 1}
    )
    train(1, "sft", settings)
    config = resolve_config("sft", read_settings(["--config", str(tmp_path / "config.yaml")]))
    planner = Planner(load_task("sft"), config, Hardware(1, GIB, 1), PRECISIONS["fp32"])
    assert checkpoint_size(planner) == sum(tensor.nbytes for tensor in tensors(tmp_path, "").values())


def test_pasting_the_recommended_flags_gives_the_recommended_run(make_planner):
    changes = LARGE | {"engine": "deepspeed", "ds_config": "zero0.json", "train.micro_batch_size": 4}
    planner = make_planner(changes=changes | {"train.batch_size": 16}, ranks=16, memory=4 * GIB)
    configured = planner.configured()
    recommended = planner.recommend(configured, planner.alternatives())
    assert recommended.fits and not configured.fits

    flags = read_settings(shlex.split(flags_for(planner, recommended)))
    config = resolve_config("pretrain", merge(planner.config.model_dump(mode="json"), flags), ranks=16)
    pasted = Planner(load_task("pretrain"), config, planner.hardware, planner.precision).configured()
    assert (pasted.layout, pasted.rows, pasted.memory) == (
        recommended.layout,
        recommended.rows,
        recommended.memory,
    )


def test_a_run_that_fits_nowhere_gets_no_flags_but_ways_to_shrink(make_planner):
    report = plan_report(make_planner("sft", {"train.batch_size": 1}, memory=GIB))
    assert "No layout fits" in report and "lora.rank" in report and "--train" not in report


def test_an_architecture_off_the_fast_path_is_planned_on_its_own(make_planner, tmp_path):
    tiny_config("bloom").save_pretrained(tmp_path)
    planner = make_planner(changes={"model.path": str(tmp_path), "train.batch_size": 1})
    assert planner.models.policy.path.isolation == "padded"
    assert "slower" in plan_report(planner)


def test_memory_is_read_as_gpus_are_sold():
    assert {parse_memory(text) for text in ("80GB", "80 GiB", "80g", "80", "81920MiB")} == {80 * GIB}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("sft --gpu_memory lots", "--gpu_memory"),
        ("sft --gpu_memory 0", "--gpu_memory"),
        ("sft --gpus 0", "--gpus must"),
        ("sft --gpus 8 --gpus_per_host 3", "must divide"),
        ("sft --tflops nan", "--tflops"),
        ("stf", "unknown stage"),
        ("sft", "model.path is not set"),
        ("sft --model.path LLAMA --gpus 4 --fsdp.sharding hybrid --fsdp.shard_size 3", "doesn't divide"),
    ],
)
def test_a_mistake_is_named(assets, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *flags.replace("LLAMA", str(assets / "llama")).split()])
    assert message in capsys.readouterr().err


def test_a_rough_formula_never_says_that_a_run_fits(make_planner, monkeypatch):
    monkeypatch.setattr(Tracer, "_trace", lambda *_: 1 / 0)
    report = plan_report(make_planner())
    assert "may or may not fit" in report and "run fits" not in report and "Recommended" not in report


@pytest.mark.parametrize("layout", [{}, ZERO[1], ZERO[3]])
def test_a_background_save_is_one_copy_of_a_ranks_weights_and_moments(make_planner, layout):
    planner = make_planner(changes=layout, ranks=2)
    size = sum(each.numel() for each in AutoModelForCausalLM.from_config(tiny_config("llama")).parameters())
    assert planner.estimate(planner.config, 1).memory.saved == pytest.approx(3 * 4 * size / 2, rel=0.02)


def test_the_expert_split_is_searched_and_gathers_less(make_planner):
    whole, split = (
        make_planner(changes={"parallel.expert": degree}, model="mixtral", ranks=4) for degree in (1, 4)
    )
    assert split.configured().memory.most["buffers"] < whole.configured().memory.most["buffers"]
    assert split.is_traced and 4 in {each.expert for each in whole._splits_taken()}


def test_auto_shares_out_experts_that_outweigh_the_tokens_and_the_search_pairs_that_with_other_splits(
    make_planner, tmp_path
):
    tiny_config("llama4_text", intermediate_size=2**20).save_pretrained(tmp_path)
    planner = make_planner(changes={"model.path": str(tmp_path), "parallel": "auto"}, ranks=4)
    assert planner.configured().config.parallel.expert == 4
    assert {("context", "expert"), ("tensor", "expert"), ("expert", "pipeline")} <= {
        each.axes for each in planner._splits_taken()
    }


def test_a_moving_average_takes_four_bytes_for_each_trained_parameter(make_planner):
    plain, averaged = (make_planner(changes={"optim.average": each}) for each in (None, "5%"))
    assert checkpoint_size(averaged) - checkpoint_size(plain) == 4 * plain.models.policy.trained


def test_muon_needs_room_for_one_experts_matrix_and_not_for_their_stack(make_planner):
    changes = {"optim.name": "muon", "model.overrides": {"intermediate_size": 4096}}
    assert (
        make_planner(changes=changes, model="mixtral").models.policy.optimizer.largest_matrix == 2 * 4096 * 32
    )
