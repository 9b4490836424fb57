import json

import pytest

from megatrain.config.ds_config import load_ds_config
from megatrain.config.loading import flatten, nest
from megatrain.config.resolve import resolve_config
from megatrain.errors import UserError
from tests.ranks import run_on_ranks
from tests.runs import (
    assert_identical,
    column,
    errors_of,
    relative_error,
    settings_for,
    tensors,
    train,
)

ALL_AUTO = {
    "fp16": {
        "enabled": "auto",
        "loss_scale": 0,
        "loss_scale_window": 1000,
        "hysteresis": 2,
        "min_loss_scale": 1,
    },
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupLR",
        "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto"),
    },
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "none", "pin_memory": True},
        "overlap_comm": True,
        "sub_group_size": 1e9,
        "stage3_max_live_parameters": 1e9,
        "stage3_gather_16bit_weights_on_model_save": True,
        **dict.fromkeys(["reduce_bucket_size", "stage3_prefetch_bucket_size"], "auto"),
        "stage3_param_persistence_threshold": "auto",
    },
    "steps_per_print": 2000,
    "wall_clock_breakdown": False,
    **dict.fromkeys(["gradient_accumulation_steps", "gradient_clipping", "train_batch_size"], "auto"),
    "train_micro_batch_size_per_gpu": "auto",
}


@pytest.fixture
def resolve(tmp_path):
    def resolved(ds_config, ours=None):
        (tmp_path / "ds.json").write_text(json.dumps(nest(ds_config)))
        given = {"engine": "deepspeed", "ds_config": str(tmp_path / "ds.json"), "data.train": "x"} | (
            ours or {}
        )
        return flatten(resolve_config("pretrain", nest(given), ranks=2).model_dump(mode="json"))

    return resolved


def test_every_auto_is_filled_from_our_settings_and_tuning_keys_change_no_update(assets, tmp_path):
    persistent = {"stage": 3, "sub_group_size": 2000, "stage3_param_persistence_threshold": 100}
    runs = [
        settings_for(
            assets, "pretrain", tmp_path / "shipped", {"engine": "deepspeed", "ds_config": "zero3.json"}
        )
    ]
    nothing_kept = {"stage": 3, "sub_group_size": 0, "max_live_parameters": 0, "max_reuse_distance": 0}
    tuned = {
        "groups": persistent,
        "short_names": nothing_kept | {"gather_16bit_weights_on_model_save": True, "_why": "little memory"},
        "weights_offloaded": nothing_kept | {"offload_param": {"device": "cpu", "pin_memory": True}},
        "reordered": {"stage": 2, "round_robin_gradients": True},
    }
    files = {"auto": ALL_AUTO} | {name: {"zero_optimization": zero} for name, zero in tuned.items()}
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
        runs.append(
            runs[0] | {"output_dir": str(tmp_path / name), "ds_config": str(tmp_path / f"{name}.json")}
        )
    train(2, "pretrain", *runs)
    assert column(tmp_path / "auto", "lr") == [1e-3] * 4
    assert_identical(tensors(tmp_path / "auto"), tensors(tmp_path / "shipped"))
    for name in tuned:
        assert column(tmp_path / name, "loss") == pytest.approx(
            column(tmp_path / "shipped", "loss"), rel=1e-6
        )
        assert relative_error(tensors(tmp_path / name), tensors(tmp_path / "shipped")) < 1e-5, name


def test_what_deepspeed_refuses_is_one_line_that_names_the_cause(assets, tmp_path):
    cases = {
        "stage_three: it has no such key": {"zero_optimization.stage_three": 1},
        "contiguous_gradients: Input should be": {"zero_optimization.contiguous_gradients": "often"},
        "communication_data_type": {"communication_data_type": "fp7"},
    }
    runs = []
    for index, theirs in enumerate(cases.values()):
        (path := tmp_path / f"{index}.json").write_text(
            json.dumps(nest({"zero_optimization.stage": 3} | theirs))
        )
        changes = {"engine": "deepspeed", "ds_config": str(path)}
        runs.append(settings_for(assets, "pretrain", tmp_path / str(index), changes))
    (messages,) = run_on_ranks(1, errors_of, [("pretrain", run) for run in runs])
    for cause, message in zip(cases, messages, strict=True):
        assert "DeepSpeed refuses it" in message and cause in message and "\n" not in message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            '{"_comment": "v1.2", "bf16": {"//": {"a": 1}, "Note 2": null, "enabled": true}}',
            {"bf16.enabled": True},
        ),
        ('{\n  # few GPUs\n  bfloat16: {enabled: true,}, /* and */ "fp16": false\n}', {"bf16.enabled": True}),
        ('{"zero_optimization": true}', {"zero_optimization.stage": 1}),
        (
            '{"zero_optimization": {"max_reuse_distance": "5e8", "stage3_max_reuse_distance": 5e8}}',
            {"zero_optimization.stage3_max_reuse_distance": 500_000_000},
        ),
    ],
)
def test_comments_and_older_spellings_are_read(tmp_path, text, expected):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "ds.json").write_text(text, encoding)
        assert flatten(load_ds_config(str(tmp_path / "ds.json"))) == expected


def test_every_second_name_in_deepspeeds_own_schema_is_known(tmp_path):
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    aliases = {name: field.alias for name, field in DeepSpeedZeroConfig.model_fields.items() if field.alias}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": dict.fromkeys(aliases, 1)}))
    assert set(load_ds_config(str(tmp_path / "ds.json"))["zero_optimization"]) == set(aliases.values())


def test_no_value_of_the_wrong_kind_ends_in_a_traceback(resolve):
    keys = [*flatten(ALL_AUTO), "torch_autocast.dtype", "compile.disable", "scheduler.params.cos_min_ratio"]
    blocks = {key.rpartition(".")[0] for key in keys} - {""}
    outcomes = set()
    for key in [*keys, *sorted(blocks)]:
        for value in ("much", -1, 1.5, True, [1], {"a": [1]}, float("inf")):
            try:
                outcomes.add(resolve({"torch_autocast.enabled": True, key: value})["engine"])
            except UserError:
                outcomes.add("refused")
    assert outcomes == {"deepspeed", "refused"}


@pytest.mark.parametrize(
    "content", [b"{", b'{"a": [', b"[1]", b"\xff\xfe\x00", b"/* ", b"[" * 10**5], ids=range(6)
)
def test_a_broken_file_is_named(tmp_path, content):
    (tmp_path / "ds.json").write_bytes(content)
    with pytest.raises(UserError, match=r"ds\.json"):
        load_ds_config(str(tmp_path / "ds.json"))


SHARED = [
    ({"train_batch_size": 12}, "train.batch_size", 12, 8),
    ({"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 2}, "train.batch_size", 12, 8),
    ({"optimizer.params.lr": 0.01}, "optim.lr", 0.01, 0.02),
    ({"scheduler.params.warmup_max_lr": 0.01}, "optim.lr", 0.01, 0.02),
    ({"scheduler.type": "WarmupDecayLR"}, "optim.schedule", "linear", "cosine"),
    ({"scheduler.params.warmup_num_steps": 7}, "optim.warmup", 7, 9),
    ({"gradient_clipping": 0.5}, "optim.clip", 0.5, 1.0),
    ({"bf16.enabled": True}, "precision", "amp_bf16", "fp32"),
    ({"fp16.enabled": True}, "precision", "amp_fp16", "amp_bf16"),
    ({"bf16.enabled": False}, "precision", "fp32", "amp_bf16"),
    ({"compile": {"deepcompile": True, "offload_activation": False}}, "compile", True, False),
    ({"compile": {"disable": False, "backend": "inductor"}}, "compile", True, False),
    ({"compile.enabled": False}, "compile", False, True),
]


@pytest.mark.parametrize(("theirs", "key", "value", "other"), SHARED)
def test_a_value_beats_a_default_and_two_that_differ_are_an_error(resolve, theirs, key, value, other):
    assert resolve(theirs)[key] == resolve(theirs, {key: value})[key] == value
    assert resolve({}, {key: other})[key] == other
    with pytest.raises(UserError, match=f"{key} is {other} in the configuration, but {value} by ds_config's"):
        resolve(theirs, {key: other})


def test_a_scheduler_without_a_peak_keeps_our_rate(resolve):
    assert resolve({"scheduler.type": "WarmupLR"}, {"optim.lr": 5e-5})["optim.lr"] == 5e-5
    assert resolve({"scheduler.type": "WarmupLR"})["optim.lr"] == 3e-4


def test_accumulation_steps_alone_set_the_micro_batch(resolve):
    assert (
        resolve({"gradient_accumulation_steps": 4}, {"train.batch_size": 16})["train.micro_batch_size"] == 2
    )


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        ({"zero_optimisation.stage": 2}, "did you mean zero_optimization"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "offload to cpu"),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, "needs stage 3"),
        ({"zero_optimization.zero_quantized_weights": True}, "changes the update"),
        ({"optimizer.type": "Lamb"}, "optim.name"),
        ({"scheduler.params.warmup_type": "log"}, "set it to linear"),
        ({"activation_checkpointing.partition_activations": True}, "model.activation_checkpointing"),
        ({"bf16.enabled": True, "fp16.enabled": True}, "precision is amp_bf16"),
        ({"bf16.enabled": "false"}, "bf16.enabled = 'false' .* without quotes"),
        ({"zero_optimization.cpu_offload": "no"}, "cpu_offload = 'no' .* without quotes"),
        ({"compile": {"deepcompile": True, "offload_activation": True}}, "offload_activation .* DeepCompile"),
        ({"optimizer": "AdamW"}, "optimizer = 'AdamW' .* a block"),
        ({"zero_optimization.reduce_bucket_size": "large"}, "'large' .* a whole number"),
        ({"zero_optimization.compute_grad_norm": False}, "set it to True"),
        ({"bf16.enabled": True, "bfloat16.enabled": False}, "bf16.enabled is both True and False"),
        ({"amp.enabled": True, "wandb.enabled": True}, "amp isn't .*\n.*wandb isn't"),
        ({"zero_optimization.stage": "2"}, "stage = '2' .* 0 to 3"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(resolve, theirs, message):
    with pytest.raises(UserError, match=message):
        resolve(theirs)


def test_an_empty_file_is_not_taken_for_stage_0(resolve, tmp_path):
    (tmp_path / "empty.json").write_text("\n")
    with pytest.raises(UserError, match=r"empty\.json is empty"):
        resolve({}, {"ds_config": str(tmp_path / "empty.json")})


def test_a_missing_file_lists_the_shipped_ones(resolve):
    with pytest.raises(UserError, match="no file zero4.json.*zero3_offload.json"):
        resolve({}, {"ds_config": "zero4.json"})
