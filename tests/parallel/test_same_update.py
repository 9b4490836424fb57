"""Each split, and each pair of them, gives plain PyTorch's update."""

import pytest

from tests.architectures import load_plainly
from tests.parallel.splits import EXACTING, assert_plain_update, saved_model, split
from tests.reference import global_batches, next_token_loss, train_plainly
from tests.runs import ZERO, config_for, settings_for, train

ONE_ROW = {"train.micro_batch_size": 1}
ON_TWO = [{}, split(context=2), split(tensor=2), split(pipeline=2) | ONE_ROW]
ON_FOUR = [
    split(context=2, tensor=2),
    split(context=2, pipeline=2) | {"train.micro_batch_size": 2},
    split(tensor=2, pipeline=2) | ONE_ROW,
]


def check(assets, folder, model, layouts_by_ranks, stage="pretrain"):
    runs = {
        ranks: [
            settings_for(assets, stage, folder / f"{ranks}-{index}", EXACTING | model | layout)
            for index, layout in enumerate(layouts)
        ]
        for ranks, layouts in layouts_by_ranks.items()
    }
    for ranks, some in runs.items():
        train(ranks, stage, *some)
    every = [run for some in runs.values() for run in some]
    config = config_for(stage, every[0])
    batches = global_batches(stage, config, config.train.max_steps)
    plain = train_plainly(load_plainly(model["model.path"]), batches, next_token_loss, config.optim)
    assert min(plain.grad_norms) > config.optim.clip
    assert_plain_update(every, plain)


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3", marks=pytest.mark.sweep), "gemma3_text"])
def test_each_split_and_each_pair(assets, tmp_path, some, family):
    layouts = {2: ON_TWO, 4: some(ON_FOUR, family == "llama")}
    check(assets, tmp_path, saved_model(assets, tmp_path / "model", family), layouts)


def test_deepspeed_at_every_stage(assets, tmp_path, some):
    """With a share of heads that differs between ranks, so that their flat buffers differ too."""
    model = saved_model(assets, tmp_path / "model", "qwen3", num_attention_heads=6, num_key_value_heads=3)
    layouts = [split(tensor=2) | ZERO[stage] for stage in some([0, 2, 1, 3, "2_offload"])]
    layouts += [split(context=2, tensor=2) | ZERO[3], split(context=2) | ZERO[2], split(tensor=4) | ZERO[3]]
    check(assets, tmp_path, model, {4: layouts})


def test_with_data_parallelism_and_hybrid_sharding(assets, tmp_path):
    model = saved_model(assets, tmp_path / "model", "llama", num_hidden_layers=5)
    layouts = [
        split(context=2) | {"fsdp.sharding": "hybrid", "fsdp.shard_size": 2},
        split(tensor=2) | {"fsdp.cpu_offload": True},
        split(pipeline=2, virtual_stages=2) | ONE_ROW,
        split(pipeline=2) | {"fsdp.sharding": "replicate"} | ONE_ROW,
        split(pipeline=4) | {"train.micro_batch_size": 3},  # Fewer micro-batches than stages.
    ]
    check(assets, tmp_path, model, {4: layouts}, "sft")


def test_heads_tokens_and_vocabulary_that_the_ranks_do_not_divide(assets, tmp_path):
    """More ranks than key-value heads; and in SFT the first ranks' tokens are often the prompt alone."""
    sizes = {"vocab_size": 385, "attention_bias": True, "mlp_bias": True, "pad_token_id": 270}
    model = saved_model(assets, tmp_path / "model", "llama", **sizes)
    check(assets, tmp_path, model, {3: [split(context=3) | ONE_ROW, split(tensor=3)]}, "sft")


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
def test_all_three_together(assets, tmp_path, family):
    layouts = [split(2, 2, 2) | ONE_ROW, split(context=2, tensor=2) | ZERO[3], split(tensor=2, pipeline=2)]
    check(assets, tmp_path, saved_model(assets, tmp_path / "model", family), {8: layouts})
