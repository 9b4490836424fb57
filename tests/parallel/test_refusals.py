"""What a split can't do is refused before weights load, with what would work."""

import os

import pytest

import megatrain
from megatrain.errors import UserError
from tests.parallel.splits import saved_model, split
from tests.ranks import run_on_ranks
from tests.runs import ZERO, config_for, errors_of, settings_for


@pytest.mark.parametrize(
    ("stage", "changes", "cause"),
    [
        ("sft", split(pipeline=2) | ZERO[1], "needs engine: fsdp.*works with parallel.context"),
        ("sft", split(virtual_stages=2), "would do nothing without parallel.pipeline"),
        ("sft", split(tensor=2) | {"model.fast_path": False}, "parallel.pipeline works without it"),
        ("rl", split(context=2) | {"rl.sampler": "sharded"}, "rl.sampler: gathered can"),
    ],
)
def test_settings_that_can_not_meet(assets, stage, changes, cause):
    with pytest.raises(UserError, match=cause):
        config_for(stage, settings_for(assets, stage, "unused", changes))


def test_autotp_size_means_the_tensor_split(assets, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    path = tmp_path / "ds.json"
    path.write_text(
        '{"tensor_parallel": {"autotp_size": 2}, "train_micro_batch_size_per_gpu": 3, '
        '"gradient_accumulation_steps": 5}'
    )
    config = config_for("sft", {"data.train": "chats.jsonl", "engine": "deepspeed", "ds_config": str(path)})
    assert (config.parallel.tensor, config.train.batch_size) == (2, 3 * 5 * 4)


class ScalesByHead(megatrain.LanguageTask):
    """It normalises the queries over all heads, which no tensor rank has."""

    def model(self):
        model = super().model()
        for block in model.model.layers:
            block.self_attn.q_proj.register_forward_hook(
                lambda _, __, out: 9 * out / out.norm(dim=-1, keepdim=True)
            )
        return model

    def loss(self, model, batch, step):
        return -model.log_probs(batch).sum()


class DiffersByRank(megatrain.LanguageTask):
    def encode(self, record):
        return super().encode({"prompt": "the", "completion": "cat " * (1 + int(os.environ["RANK"]))})

    def loss(self, model, batch, step):
        return -model.log_probs(batch).sum()


def test_models_and_degrees_that_do_not_fit(assets, tmp_path):
    def model(family, **changes):
        return saved_model(assets, tmp_path / f"model-{len(list(tmp_path.iterdir()))}", family, **changes)

    one_head = model("llama", num_attention_heads=1, num_key_value_heads=1)
    cases = [
        ("sft", split(context=3), "takes 3 ranks for each row, but the run has 2"),
        ("sft", split(context=2) | one_head, "parallel.context may be 1 to 1"),
        ("sft", split(tensor=2) | one_head, "parallel.tensor may be 1 to 1"),
        ("sft", split(pipeline=2, virtual_stages=2), "make 3 stages at most"),
        ("sft", split(context=2) | model("jamba"), "JambaMambaMixer is no gated delta rule or Mamba-2 layer"),
        ("sft", split(tensor=2) | {"model.path": str(assets / "gpt2")}, "has no tensor plan"),
        (ScalesByHead(), split(tensor=2), "its output would change"),
        (DiffersByRank(), split(context=2), "ranks that split the same rows read different ones"),
    ]
    runs = [
        (task, settings_for(assets, "sft", tmp_path / str(index), changes))
        for index, (task, changes, _) in enumerate(cases)
    ]
    for errors in run_on_ranks(2, errors_of, runs):
        assert [cause for error, (*_, cause) in zip(errors, cases, strict=True) if cause not in error] == []
