"""Runs under splits, and their comparison with plain PyTorch."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.architectures import tiny_config
from tests.runs import column, relative_error, tensors

# Adam would amplify rounding noise in gradients that cancel exactly. The limit clips every step.
EXACTING = {"optim.eps": 1e-6, "optim.clip": 0.05, "train.max_steps": 3}


def split(context=1, tensor=1, pipeline=1, virtual_stages=1):
    return {f"parallel.{key}": value for key, value in locals().items() if value > 1}


def saved_model(assets, folder, family, **changes):
    """With the shared tokenizer, and with biases and norms that aren't all alike."""
    shutil.copytree(assets / "llama", folder)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    for parameter in (each for each in model.parameters() if each.ndim == 1):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return {"model.path": str(folder)}


def assert_plain_update(runs, plain):
    for run in runs:
        folder = run["output_dir"]
        assert relative_error(tensors(folder), plain.weights, plain.start) < 1e-4, folder
        assert relative_error(tensors(folder, "optimizer/exp_avg/"), plain.first_moments) < 1e-4, folder
        assert column(folder, "loss") == pytest.approx(plain.losses, rel=1e-4), folder
        assert column(folder, "grad_norm") == pytest.approx(plain.grad_norms, rel=1e-4), folder
        for key in ("batch_hash", "tokens"):
            assert column(folder, key) == column(runs[0]["output_dir"], key), folder


def assert_same_run(run, whole, *figures, limit=1e-4):
    """Against the unsplit run, for what has its own test against plain PyTorch."""
    folder, expected = run["output_dir"], whole["output_dir"]
    moments = "optimizer/exp_avg/"
    assert relative_error(tensors(folder, moments), tensors(expected, moments)) < limit, folder
    assert relative_error(tensors(folder), tensors(expected)) < limit / 10, folder
    assert column(folder, "batch_hash") == column(expected, "batch_hash"), folder
    for key in ("loss", "grad_norm", *figures):
        assert column(expected, key), key
        # A policy's loss is a sum of terms near 1 that cancel exactly.
        assert column(folder, key) == pytest.approx(column(expected, key), rel=limit, abs=1e-7), (folder, key)
