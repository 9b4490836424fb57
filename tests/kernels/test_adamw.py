import torch

from megatrain.config.schema import OptimConfig
from megatrain.kernels.adamw import update_operation
from megatrain.kernels.trials import Trial
from megatrain.optim.optimizers import build_optimizer, set_learning_rate

CPU = torch.device("cpu")


def test_one_pass_is_pytorchs_adamw_after_clipping_and_renews_the_copies():
    torch.manual_seed(0)
    shapes = {"matrix.weight": (7, 5), "norm.weight": (5,), "gain": (1,)}
    weights = {name: torch.randn(shape) for name, shape in shapes.items()}
    copies = {weight: torch.zeros_like(weight, dtype=torch.bfloat16) for weight in weights.values()}
    expected = {name: weight.clone() for name, weight in weights.items()}
    matrix, *others = expected.values()
    groups = [{"params": [matrix], "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
    reference = torch.optim.AdamW(groups, betas=(0.8, 0.999), eps=1e-3)
    config = OptimConfig(betas=(0.8, 0.999), eps=1e-3, weight_decay=0.1)
    optimizer = build_optimizer(config, 1.0, weights, shapes, in_one_pass=True)
    for lr, divisor in [(0.1, 1.0), (0.3, 2.5), (0.02, 1.1)]:
        for name, weight in weights.items():
            weight.grad = torch.randn_like(weight)
            expected[name].grad = weight.grad / divisor
        for group in reference.param_groups:
            group["lr"] = lr
        set_learning_rate(optimizer, lr)
        optimizer.step(divisor=divisor, copies=copies)
        reference.step()
    for name, weight in weights.items():
        torch.testing.assert_close(weight, expected[name], atol=1e-6, rtol=0)
        torch.testing.assert_close(optimizer.state[weight], reference.state[expected[name]])
        assert torch.equal(copies[weight], weight.bfloat16())


def test_both_candidates_pass_the_start_up_check():
    operation = update_operation(CPU, torch.bfloat16, 1000, None)
    assert [Trial(operation, CPU).check(name).problem for name in operation.candidates] == [None, None]
