"""The model that goes in comes out."""

import shutil
from itertools import cycle

import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

from megatrain.checkpoint.average import average_checkpoints
from megatrain.checkpoint.export import export_checkpoint
from megatrain.checkpoint.reader import Checkpoint
from megatrain.errors import UserError
from tests.checkpoint.tiny_models import save_model, tiny_model, tiny_tokenizer
from tests.parallel.splits import saved_model
from tests.ranks import run_on_ranks
from tests.runs import settings_for, tensors, train, train_stages
from tools import architectures, round_trip
from tools.families import MAIN_FAMILIES
from tools.round_trip import PLANTED, tensors_in

WITH_TOWERS = {"gemma3_text": "gemma3", "llama4_text": "llama4", "qwen3_5_text": "qwen3_5"}


def round_trips(shared, cases_by_name):
    architectures.prepare(shared)
    for name, cases in cases_by_name.items():
        round_trip.save_sources(name, shared)
        round_trip.run_and_compare(name, shared, {"model.fast_path": False}, cases)


@pytest.mark.parametrize("in_every_case", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_the_main_families_come_out_of_a_run_at_rate_0_as_they_went_in(tmp_path, in_every_case):
    names = [WITH_TOWERS.get(name, name) for name in MAIN_FAMILIES]
    cases = {name: [case] for name, case in zip(names, cycle(round_trip.CASES))}
    # These have linear layers in fp32, a tower inside the decoder, a cast as they load, and a fixed table.
    cases |= dict.fromkeys(("deepseek_v4", "git", "inkling2_text", "xglm"), ("full, bf16", "LoRA, fp32"))
    if in_every_case:
        cases = dict.fromkeys(cases, tuple(round_trip.CASES))
    run_on_ranks(1, round_trips, tmp_path, cases, timeout_s=1200)


def save_whole(assets, folder, name, change=lambda key, tensor: (key, tensor)):
    """Under the module's own names, which aren't those that `save_pretrained` would give."""
    shutil.copytree(assets / "llama", folder)
    (model := round_trip.built_whole(name)).save_pretrained(folder)
    stored = dict(change(key, each.clone()) for key, each in model.state_dict().items())
    stored = {key: each.contiguous() for key, each in stored.items()} | {PLANTED: torch.randn(3).half()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return stored


def assert_kept(result, source, keys):
    found = tensors_in(result)
    assert {key: found[key].shape for key in source} == {key: source[key].shape for key in source}
    torch.testing.assert_close(
        {key: found[key] for key in keys}, {key: source[key] for key in keys}, rtol=0, atol=0
    )


def test_what_did_not_train_passes_through_a_chain_of_stages_that_outlives_its_source(assets, tmp_path):
    source = save_whole(assets, tmp_path / "base", "gemma3")
    files = {"LICENSE": b"terms", "code/helper.py": b"x = 1", "mtp.safetensors.txt": b"notes"}
    for name, data in (files | {"pytorch_model.bin": b"old", ".env": b"key"}).items():
        (tmp_path / "base" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "base" / name).write_bytes(data)

    def stage(kind, name, start, changes=None):
        shared = {"model.path": str(tmp_path / start), "precision": "amp_bf16", "train.max_steps": 2}
        return kind, settings_for(
            assets, kind, tmp_path / name, shared | {"train.batch_size": 2} | (changes or {})
        )

    first = {"checkpoint.every": 1}
    run_on_ranks(2, train_stages, [stage("sft", "a", "base", first | {"train.stop_after": 1})])
    shutil.rmtree(tmp_path / "base")
    later = [stage("dpo", "b", "a", {"lora.rank": 2}), stage("reward", "c", "b")]
    run_on_ranks(1, train_stages, [stage("sft", "a", "base", first), *later])
    steps = [Checkpoint.open(tmp_path / f"a/checkpoints/step_00000{step}") for step in (1, 2)]
    average_checkpoints(steps, tmp_path / "mean")
    export_checkpoint(Checkpoint.open(tmp_path / "mean"), tmp_path / "averaged")

    untrained = [key for key in source if "vision" in key or "projector" in key or key == PLANTED]
    for result in ("a/final", "b/final", "c/final", "averaged"):
        assert_kept(tmp_path / result, source, untrained)
        assert {name: (tmp_path / result / name).read_bytes() for name in files} == files
        assert not [name for name in ("pytorch_model.bin", ".env") if (tmp_path / result / name).exists()]
    loaded = tf.AutoModelForImageTextToText.from_pretrained(tmp_path / "a/final").state_dict()
    trained = {name: each for name, each in tensors(tmp_path / "a").items() if "language_model" in name}
    torch.testing.assert_close({name: loaded[name] for name in trained}, trained, rtol=0, atol=0)


def test_what_did_not_train_survives_resumes_in_other_precisions(assets, tmp_path):
    runs, sources = [], {}
    for name, dtype, precisions in (
        ("wide", torch.float32, ("fp32", "amp_bf16", "fp32")),
        ("narrow", torch.bfloat16, ("amp_bf16", "fp32")),
    ):
        base = tmp_path / f"{name}_base"
        sources[name] = save_whole(assets, base, "gemma3", lambda key, each, to=dtype: (key, each.to(to)))
        own = {"model.path": str(base), "train.batch_size": 1, "optim.lr_scales": {"*embed_tokens*": 0}}
        runs += [
            settings_for(assets, "sft", tmp_path / name, own | {"precision": each, "train.max_steps": step})
            for step, each in enumerate(precisions, 1)
        ]
    train(1, "sft", *runs)
    for name, source in sources.items():
        untrained = [key for key in source if "vision" in key or "embed_tokens" in key or key == PLANTED]
        assert_kept(tmp_path / name / "final", source, untrained)


def test_stacked_experts_keep_their_keys_and_dropped_layers_stay_out(assets, tmp_path):
    source = save_whole(assets, tmp_path / "base", "qwen3_moe")
    changes = {"model.path": str(tmp_path / "base"), "train.max_steps": 1, "optim.lr": 0}
    changes["model.overrides.num_hidden_layers"] = 2
    runs = {"full": ("sft", {}), "lora": ("sft", {"lora.rank": 2}), "reward": ("reward", {})}
    stages = [
        (kind, settings_for(assets, kind, tmp_path / n, changes | own)) for n, (kind, own) in runs.items()
    ]
    run_on_ranks(1, train_stages, stages)
    kept = {key: each for key, each in source.items() if ".layers.2." not in key and ".layers.3." not in key}
    for name in runs:
        assert tensors_in(tmp_path / name / "final").keys() - {"score.weight"} == kept.keys()
        assert_kept(tmp_path / name / "final", kept, kept)


def test_files_that_would_overrule_a_changed_tokenizer_are_left_behind(assets, tmp_path):
    model = saved_model(assets, tmp_path / "base", "llama") | {"train.max_steps": 1}
    (tmp_path / "base/added_tokens.json").write_text("{}")
    runs = {"same": {}, "grown": {"chat.special_tokens": ["<new>"]}}
    train(
        1, "sft", *(settings_for(assets, "sft", tmp_path / name, model | own) for name, own in runs.items())
    )
    assert [name for name in runs if (tmp_path / name / "final/added_tokens.json").exists()] == ["same"]


@pytest.mark.parametrize(
    ("changes", "tokens", "message"),
    [
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
            37,
            "rope_theta: 10000.0 -> 500000.0",
        ),
        ({"num_hidden_layers": 1}, 37, "only in"),
        ({}, 36, "tokenizers differ"),
    ],
)
def test_an_average_of_unlike_models_is_refused(tmp_path, changes, tokens, message):
    one = save_model(tmp_path / "a", tiny_model("llama"), tiny_tokenizer(37))
    other = save_model(tmp_path / "b", tiny_model("llama", **changes), tiny_tokenizer(tokens), step=2)
    with pytest.raises(UserError, match=message):
        average_checkpoints([one, other], tmp_path / "mean")
    assert not (tmp_path / "mean").exists()
