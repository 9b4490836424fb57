import pytest

from tests.parallel.splits import EXACTING, assert_same_run, split
from tests.prediction import assert_trained_as_plainly, saved_with_layers, trained_plainly
from tests.runs import ZERO, column, settings_for, tensors, train

_EXPERT, _RECOMPUTE = {"parallel.expert": 2}, {"model.activation_checkpointing": "full"}
_SAMPLES = {"log.prompts": ["a cat"], "log.sample_every": 1, "log.sample_tokens": 2}
_ON_TWO = [split(context=2), split(tensor=2) | ZERO[3], split(pipeline=2), _EXPERT, ZERO[3] | _SAMPLES]
_ON_FOUR = [
    split(context=2, tensor=2) | _EXPERT | _RECOMPUTE,
    split(tensor=2, pipeline=2),
    split(context=2, pipeline=2),
    split(context=2) | ZERO[2],
    _SAMPLES,
]


def swept(*case):
    return pytest.param(*case, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("family", "layers", "ranks", "layouts"),
    [
        ("deepseek_v3", 2, 2, _ON_TWO),
        swept("deepseek_v3", 2, 4, _ON_FOUR),
        swept("ernie4_5_moe", 1, 2, _ON_TWO[:3]),
        swept("qwen3_next", 1, 2, _ON_TWO[:4]),
        swept("glm4_moe", 1, 3, [split(pipeline=3), split(context=3)]),
    ],
)
def test_every_split_gives_the_update_of_transformers_mtp_model(
    assets, tmp_path, family, layers, ranks, layouts
):
    shared = saved_with_layers(assets, tmp_path / "source", family, layers) | EXACTING
    shared |= {"moe.balance": "none", "train.max_steps": 2, "train.batch_size": 3, "data.seq_len": 31}
    runs = [
        settings_for(assets, "pretrain", tmp_path / str(n), shared | each) for n, each in enumerate(layouts)
    ]
    train(ranks, "pretrain", *runs)
    plain = trained_plainly("pretrain", runs[0])
    for run in runs:
        assert_trained_as_plainly(run, *plain)


@pytest.mark.parametrize(
    "changes",
    [
        {"moe.balance": "batch", "optim.base_width": 16, "model.overrides": {"tie_word_embeddings": True}},
        swept({"moe.balance": "bias", "optim.name": "muon", "model.overrides": {"num_hidden_layers": 3}}),
    ],
)
def test_new_layers_with_balanced_experts_resume_on_another_layout(assets, tmp_path, changes):
    shared = saved_with_layers(assets, tmp_path / "source", "deepseek_v3") | EXACTING | changes
    shared |= {"model.from_scratch": True, "data.eval": str(assets / "text_eval.jsonl")}
    whole, moved = (settings_for(assets, "pretrain", tmp_path / name, shared) for name in ("whole", "moved"))
    stages = split(pipeline=2, virtual_stages=2 if "optim.name" in changes else 1)
    first, second = stages | {"train.stop_after": 1}, split(context=2) | _EXPERT | {"train.stop_after": 2}
    train(2, "pretrain", whole | {"train.micro_batch_size": 1}, moved | first, moved | second, moved | stages)
    assert_same_run(moved, whole, "mtp_loss", "expert_load", limit=1e-2 if "optim.name" in changes else 1e-4)
    assert column(moved["output_dir"], "eval_mtp_loss")[-1] == pytest.approx(
        column(whole["output_dir"], "eval_mtp_loss")[-1], rel=1e-4
    )
    if "optim.name" in changes:
        assert "mtp.layers.0.eh_proj.weight" in tensors(whole["output_dir"], "optimizer/momentum_buffer/")
        assert tensors(whole["output_dir"])["mtp.layers.0.mtp_block.mlp.gate.e_score_correction_bias"].any()
