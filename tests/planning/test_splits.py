"""The planner's context, tensor and pipeline layouts, and `parallel: auto`."""

import json
from dataclasses import replace
from itertools import accumulate, product
from unittest.mock import patch

import pytest
import yaml

from megatrain.cli.main import main
from megatrain.config.loading import nest
from megatrain.config.resolve import resolve_config
from megatrain.config.schema import ParallelConfig
from megatrain.errors import UserError
from megatrain.learning.learner import MicroBatchLimits
from megatrain.parallel import splitting
from megatrain.parallel.schedule import passes_of_rank, timetable
from megatrain.planning.hardware import GIB
from megatrain.planning.report import plan_as_json
from megatrain.planning.splits import passes_held
from megatrain.planning.timing import with_bubble
from tests.architectures import tiny_config
from tests.ranks import run_on_ranks
from tests.runs import column, settings_for, train, train_here


@pytest.mark.parametrize(("ranks", "virtual", "count"), list(product((2, 4), (1, 3), (1, 2, 8, 11))))
def test_the_bubble_and_the_passes_held_are_the_schedules(ranks, virtual, count):
    parallel = ParallelConfig(pipeline=ranks, virtual_stages=virtual)
    ticks = len(timetable(ranks, ranks * virtual, count))
    assert with_bubble(parallel, count) == pytest.approx(ticks / (2 * virtual * count))
    for rank in range(ranks):
        passes = passes_of_rank(rank, ranks, ranks * virtual, count)
        held = accumulate(-1 if each.is_backward else 1 for each in passes)
        assert passes_held(parallel, rank, count) == max(held)


def test_an_automatic_pipeline_gets_four_micro_batches_a_rank_however_short_its_rows():
    config = resolve_config("sft", nest({"data.train": "unread", "parallel.pipeline": 2}))
    limits = MicroBatchLimits.of(config, 4096)
    assert [len(limits.split([5] * rows)) for rows in (3, 16, 64)] == [3, 8, 8]


def test_a_batch_smaller_than_the_ranks_is_recommended_a_split_that_can_be_pasted(assets, capsys):
    model = ["--model.path", str(assets / "llama"), "--data.seq_len", "64"]
    main(["plan", "pretrain", *model, "--train.batch_size", "1", "--gpus", "2", "--json"])
    plan = json.loads(capsys.readouterr().out)
    config = resolve_config("pretrain", nest({"data.train": "unread"} | plan["recommended"]["settings"]))
    assert config.parallel.ranks_per_row == 2 and 0 < plan["recommended"]["memory_gib"] < 1
    assert plan["configured"]["idle_ranks"] == 1 and plan["recommended"] not in plan["layouts"]
    for axis in ("context", "tensor", "pipeline"):
        assert 2 in [each["settings"][f"parallel.{axis}"] for each in (plan["recommended"], *plan["layouts"])]


def test_only_degrees_that_the_model_takes_are_offered(make_planner, tmp_path):
    tiny_config("bloom", num_hidden_layers=2).save_pretrained(tmp_path)
    changes = {"model.path": str(tmp_path), "train.batch_size": 1}
    plan = plan_as_json(make_planner(changes=changes, ranks=4))
    assert plan["recommended"] is None and "raise train.batch_size" in plan["advice"]
    with pytest.raises(UserError, match="can't split this Bloom"):
        make_planner(changes=changes | {"parallel.context": 2}, ranks=4)


def test_auto_shares_a_hybrids_one_row_among_as_many_ranks_as_its_heads_allow(make_planner, tmp_path):
    tiny_config("qwen3_5_text").save_pretrained(tmp_path)  # It has 2 recurrent heads, and 4 in attention.
    changes = {"model.path": str(tmp_path), "train.batch_size": 2, "parallel": "auto"}
    planner = make_planner(changes=changes, ranks=4)
    picked = planner.configured().config.parallel
    assert picked.context * picked.tensor == 2 and planner.is_traced
    assert planner.models.policy.recurrent == {(2 * 16 + 2 * 16 + 2 * 2, 16): 1}


def test_context_ranks_on_two_hosts_take_longer_than_on_one(make_planner):
    def step_s(ranks_per_host):
        planner = make_planner(changes={"parallel.context": 2, "fsdp.sharding": "replicate"}, ranks=2)
        planner.hardware = replace(planner.hardware, ranks_per_host=ranks_per_host)
        return planner.estimate(planner.config, 1).step_s

    assert step_s(1) > step_s(2)


@pytest.mark.parametrize(("heads", "advice"), [(8, "It fits on 2 ranks"), (1, "cluster doesn't help")])
def test_more_ranks_are_advised_only_where_they_can_share_the_row(make_planner, heads, advice):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": 1, "head_dim": 16, "num_hidden_layers": 1}
    overrides = sizes | {"intermediate_size": 8192}
    changes = {"model.overrides": overrides, "data.seq_len": 4096, "train.batch_size": 1}
    peak = make_planner(changes=changes).configured().memory.peak
    plan = plan_as_json(make_planner(changes=changes, memory=(0.7 * peak + 1.5 * GIB) / 0.9))
    assert plan["recommended"] is None and advice in plan["advice"]


def train_with_only_a_pipeline_passing_the_check(settings):
    compare = splitting._compare

    def refusing(split, *rest):
        if split.stages is None:
            raise UserError("its output would change")
        compare(split, *rest)

    with patch.object(splitting, "_compare", refusing):
        train_here("pretrain", settings)


def test_auto_picks_again_at_each_launch_and_gives_the_unsplit_losses(assets, tmp_path):
    def picked():
        return ParallelConfig(**yaml.safe_load((tmp_path / "auto/config.yaml").read_text())["parallel"])

    plain = settings_for(
        assets, "pretrain", tmp_path / "plain", {"train.batch_size": 1, "train.max_steps": 3}
    )
    auto = plain | {"output_dir": str(tmp_path / "auto"), "parallel": "auto"}
    train(2, "pretrain", auto | {"train.stop_after": 1})
    assert picked().context * picked().tensor == 2
    run_on_ranks(2, train_with_only_a_pipeline_passing_the_check, auto | {"train.stop_after": 2})
    assert picked().pipeline == 2
    train(1, "pretrain", auto, plain)
    assert picked() == ParallelConfig()
    assert column(tmp_path / "auto", "loss") == pytest.approx(column(tmp_path / "plain", "loss"), rel=1e-4)


@pytest.mark.parametrize("parallel", ["best", {"auto": True, "tensor": 2}])
def test_auto_takes_no_degrees_and_no_other_word(parallel):
    with pytest.raises(UserError, match=r"parallel: .*auto"):
        resolve_config("sft", {"data": {"train": "unread"}, "parallel": parallel})
