"""16-bit runs against the same arithmetic in plain PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from tests.engines.test_same_update import LAYOUTS, layouts_for
from tests.reference import Trained, global_batches
from tests.runs import column, config_for, relative_error, settings_for, tensors, train

# The formats of the working weights and of the master weights.
FORMATS = {
    "amp_bf16": (torch.bfloat16, torch.float32),
    "amp_fp16": (torch.float16, torch.float32),
    "pure_bf16": (torch.bfloat16, torch.bfloat16),
}
# One row at a time through the model's own code, so that a run rounds just where the reference does.
SAME_ROUNDING = {"model.fast_path": False, "train.micro_batch_size": 1}


def mixed_run(settings, sum_in=None, convert=None):
    """AdamW on master weights, with the gradients of a 16-bit copy, added up row by row."""
    config = config_for("pretrain", settings)
    optim, (working_dtype, master_dtype) = config.optim, FORMATS[config.precision]
    model = AutoModelForCausalLM.from_pretrained(config.model.path)
    working = dict(model.named_parameters())
    masters = {name: parameter.detach().to(master_dtype, copy=True) for name, parameter in working.items()}
    start = copy.deepcopy(masters)
    if convert:
        convert(model)
    groups = [
        {"params": [p for p in masters.values() if p.ndim > 1], "weight_decay": optim.weight_decay},
        {"params": [p for p in masters.values() if p.ndim <= 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=optim.lr, betas=optim.betas, eps=optim.eps, fused=True)
    scale, losses, norms = 2.0**16 if working_dtype == torch.float16 else 1.0, [], []
    for rows in global_batches("pretrain", config, config.train.max_steps):
        for name, parameter in working.items():
            parameter.data = masters[name].to(working_dtype)
        sums = [torch.zeros_like(each, dtype=sum_in or master_dtype) for each in masters.values()]
        losses.append(0.0)
        for row in rows:
            ids, positions, mask = map(torch.tensor, (row.input_ids, row.position_ids, row.loss_mask))
            logits = model(ids[None], position_ids=positions[None], use_cache=False).logits[0, :-1]
            loss = F.cross_entropy(logits[mask[1:]].float(), ids[1:][mask[1:]], reduction="sum")
            loss = loss / sum(row.loss_mask.sum() for row in rows)
            torch._foreach_add_(sums, torch.autograd.grad(loss * scale, list(working.values())))
            losses[-1] += loss.item()
        for master, total in zip(masters.values(), sums, strict=True):
            master.grad = total.to(master_dtype) / scale
        norm = nn.utils.get_total_norm([master.grad.float() for master in masters.values()]).item()
        torch._foreach_mul_([master.grad for master in masters.values()], min(1, optim.clip / (norm + 1e-6)))
        norms.append(norm)
        optimizer.step()
    moments = {name: optimizer.state[master]["exp_avg"] for name, master in masters.items()}
    return Trained(start, masters, moments, losses, norms)


def runs_of(assets, folder, names, changes):
    return [settings_for(assets, "pretrain", folder / name, LAYOUTS[name] | changes) for name in names]


def gradient_error(run, expected):
    """Adam's first moment is an average of the gradients."""
    return relative_error(tensors(run["output_dir"], "optimizer/exp_avg/"), expected.first_moments)


def assert_follows(run, expected, precision):
    """To within the spacing of 16-bit numbers, as the fast path rounds in other places than the reference."""
    folder, spacing = run["output_dir"], torch.finfo(FORMATS[precision][0]).eps
    assert gradient_error(run, expected) < 1.25 * spacing, folder
    assert column(folder, "grad_norm") == pytest.approx(expected.grad_norms, rel=spacing), folder
    assert column(folder, "loss") == pytest.approx(expected.losses, rel=spacing / 16), folder
    # Adam's first updates are nearly the gradient's sign, which rounding flips wherever it is near zero.
    limit = 0.02 if precision == "amp_fp16" else 0.06
    assert relative_error(tensors(folder), expected.weights, expected.start) < limit, folder


@pytest.mark.parametrize("precision", FORMATS)
def test_every_layout_follows_plain_mixed_precision(assets, tmp_path, some, precision):
    names = some(layouts_for(precision)) if precision == "amp_fp16" else layouts_for(precision)
    runs = runs_of(assets, tmp_path, names, {"precision": precision, "train.micro_batch_size": 1})
    train(2, "pretrain", *runs)
    expected = mixed_run(runs[0])
    for run in runs:
        assert_follows(run, expected, precision)
        assert {tensor.dtype for tensor in tensors(run["output_dir"], "").values()} == {FORMATS[precision][1]}


@pytest.mark.parametrize("precision", ["amp_bf16", "amp_fp16"])
def test_micro_batches_are_added_up_in_fp32(assets, tmp_path, some, precision):
    many_rows = {"precision": precision, "train.batch_size": 48, "train.max_steps": 1}
    names = some(LAYOUTS, precision == "amp_fp16")
    runs = runs_of(assets, tmp_path, names, SAME_ROUNDING | many_rows)
    train(2, "pretrain", *runs)
    dtype = FORMATS[precision][0]
    expected, in_16_bits = mixed_run(runs[0]), mixed_run(runs[0], sum_in=dtype)
    # ZeRO-0 takes each rank's sum, and then the total, as 16-bit numbers.
    limits = {name: (0.4 if name == "zero0" else 0.1) * torch.finfo(dtype).eps for name in LAYOUTS}
    assert relative_error(in_16_bits.first_moments, expected.first_moments) > 1.5 * max(limits.values())
    errors = {name: gradient_error(run, expected) for name, run in zip(names, runs, strict=True)}
    assert {name: error for name, error in errors.items() if not error < limits[name]} == {}


def test_a_small_rate_is_not_rounded_away_in_bf16(assets, tmp_path):
    names = ("fsdp", "zero0", "zero1", "zero2", "zero3")
    runs = runs_of(assets, tmp_path, names, {"optim.lr": 1e-6, "precision": "amp_bf16"})
    train(1, "pretrain", *runs)
    expected = mixed_run(runs[0])
    for run in runs:
        assert_follows(run, expected, "amp_bf16")
