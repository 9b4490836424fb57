"""Engine, rank count and micro-batch size never change the update."""

from functools import partial

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tests.architectures import load_plainly
from tests.reference import documents, global_batches, next_token_loss, train_plainly
from tests.runs import FSDP, ZERO, column, config_for, relative_error, settings_for, tensors, train

LAYOUTS = {
    "fsdp": FSDP,
    "fsdp_replicate": FSDP | {"fsdp.sharding": "replicate"},
    "fsdp_offload": FSDP | {"fsdp.cpu_offload": True},
    **{f"zero{name}": settings for name, settings in ZERO.items()},
}


def layouts_for(precision):
    refused = ("zero0", "zero2_offload", "zero3_offload") if precision == "pure_bf16" else ()
    return {name: layout for name, layout in LAYOUTS.items() if name not in refused}


def plain_run(settings, loss_of=next_token_loss):
    config = config_for("pretrain", settings)
    batches = global_batches("pretrain", config, config.train.max_steps)
    return train_plainly(load_plainly(config.model.path), batches, loss_of, config.optim)


def assert_matches(settings, plain, tolerance=1e-4):
    folder = settings["output_dir"]
    assert relative_error(tensors(folder), plain.weights, plain.start) < tolerance, folder
    assert relative_error(tensors(folder, "optimizer/exp_avg/"), plain.first_moments) < tolerance, folder
    assert column(folder, "grad_norm") == pytest.approx(plain.grad_norms, rel=tolerance / 3), folder
    assert column(folder, "loss") == pytest.approx(plain.losses, rel=tolerance / 10), folder


@pytest.fixture(scope="module")
def plain(assets):
    return plain_run(settings_for(assets, "pretrain", "unused"))


@pytest.fixture(scope="module")
def batch_hashes(assets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hashes")
    train(1, "pretrain", settings_for(assets, "pretrain", folder))
    return column(folder, "batch_hash")


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_layout_gives_the_plain_update_on_the_same_batches(
    assets, tmp_path, plain, batch_hashes, some, ranks
):
    """Five rows divide evenly among no rank count here, and rows hold different numbers of targets."""
    runs = [
        settings_for(
            assets, "pretrain", tmp_path / f"{name}-{rows}", layout | {"train.micro_batch_size": rows}
        )
        for index, (name, layout) in enumerate(LAYOUTS.items())
        for rows in some([1, (2, 3, "auto")[(index + ranks) % 3]], ranks)
    ]
    train(ranks, "pretrain", *runs)
    assert max(plain.grad_norms) > 1, "clipping must take part"
    assert len(set(batch_hashes)) == 4
    for run in runs:
        assert_matches(run, plain)
        assert column(run["output_dir"], "batch_hash") == batch_hashes


def test_hybrid_sharding_gives_the_plain_update(assets, tmp_path, plain):
    hybrid = {"fsdp.sharding": "hybrid", "fsdp.shard_size": 2, "train.micro_batch_size": 1}
    run = settings_for(assets, "pretrain", tmp_path, hybrid)
    train(4, "pretrain", run)
    assert_matches(run, plain)


def test_recomputation_the_slow_path_and_z_loss_give_the_plain_update(assets, tmp_path, some):
    options = [{"model.activation_checkpointing": mode} for mode in ("full", "selective")]
    options += [
        {"model.fast_path": False},
        {"train.micro_batch_tokens": 40, "fsdp.reshard_after_forward": False},
    ]
    runs = [
        settings_for(
            assets, "pretrain", tmp_path / f"{name}-{index}", LAYOUTS[name] | option | {"train.z_loss": 0.01}
        )
        for index, option in enumerate(options)
        for name in some(["zero3", "fsdp"], index)
    ]
    train(2, "pretrain", *runs)
    plain = plain_run(runs[0], partial(next_token_loss, z_weight=0.01))
    for run in runs:
        assert_matches(run, plain)


def with_balancing_loss(model, rows):
    total = 0
    for row in rows:
        by_document = [model(ids[None], output_router_logits=True).router_logits for ids, _ in documents(row)]
        by_layer = tuple(torch.cat(parts) for parts in zip(*by_document, strict=True))
        total += load_balancing_loss_func(by_layer, 4, 2) * row.loss_mask.sum()
    return next_token_loss(model, rows) + 0.5 * total / sum(row.loss_mask.sum() for row in rows)


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2", "gemma2", "mixtral"])
def test_other_architectures_give_the_plain_update_and_load_in_transformers(assets, tmp_path, architecture):
    # GPT-2's key bias has no effect, so its gradient is rounding noise, which the default eps amplifies.
    model = {"model.path": str(assets / architecture), "optim.eps": 1e-6}
    model |= {"moe.balance": "row"} if architecture == "mixtral" else {}
    layouts = {
        "fsdp": FSDP | {"train.micro_batch_size": 2},
        "zero2": ZERO[2] | {"train.micro_batch_size": 1},
        "zero3": ZERO[3] | {"model.activation_checkpointing": "full"},
    }
    runs = [
        settings_for(assets, "pretrain", tmp_path / name, model | layout) for name, layout in layouts.items()
    ]
    train(2, "pretrain", *runs)
    plain = plain_run(runs[0], with_balancing_loss if architecture == "mixtral" else next_token_loss)
    for run in runs:
        assert_matches(run, plain)
    exported = dict(load_plainly(tmp_path / "zero3" / "final").named_parameters())
    assert (
        relative_error({name: p.detach() for name, p in exported.items()}, plain.weights, plain.start) < 1e-4
    )
    assert "falls back" not in (tmp_path / "fsdp" / "train.log").read_text()
