import torch

from megatrain.tasks.rl.losses import clipped_policy_loss, clipped_value_loss, kl_estimate, kl_loss


def test_the_clip_stops_only_moves_that_have_gone_far_enough():
    log_ratios = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.25]).log().requires_grad_()
    losses, clipped = clipped_policy_loss(log_ratios, torch.tensor([2.0, -2, 2, -2, 2]), low=0.2, high=0.3)
    losses.sum().backward()
    torch.testing.assert_close(losses, torch.tensor([-2.6, 3.0, -1.0, 1.6, -2.5]))
    torch.testing.assert_close(log_ratios.grad, torch.tensor([0, 3.0, -1.0, 0, -2.5]))
    assert clipped.tolist() == [True, False, False, True, False]


def test_an_enormous_ratio_leaves_the_gradient_finite():
    log_ratios = torch.tensor([500.0, 500.0], requires_grad=True)
    clipped_policy_loss(log_ratios, torch.tensor([1.0, -1.0]), 0.2, 0.2)[0].sum().backward()
    assert log_ratios.grad.isfinite().all()


def test_the_kl_loss_has_the_value_and_gradient_of_the_true_kl_in_expectation():
    logits = torch.tensor([0.3, -1.0, 2.0], requires_grad=True)
    policy, reference = logits.log_softmax(0), torch.tensor([0.2, 0.5, 0.3]).log()
    old = torch.tensor([0.3, 0.1, 0.6]).log()
    exact = (policy.exp() * (policy - reference)).sum()
    estimated = (old.exp() * kl_loss(policy, old, reference)).sum()
    torch.testing.assert_close(estimated, exact)
    torch.testing.assert_close(
        *(torch.autograd.grad(kl, logits, retain_graph=True) for kl in (estimated, exact))
    )
    assert (kl_estimate(policy, reference) >= 0).all()


def test_the_value_loss_gives_the_worked_values():
    values, old, returns = torch.tensor([[0.9, 0.9, 0.1], [0.0, 0.0, 0.0], [1.0, -1.0, 1.0]])
    torch.testing.assert_close(
        clipped_value_loss(values, old, returns, 0.2), torch.tensor([0.32, 1.805, 0.405])
    )
    torch.testing.assert_close(
        clipped_value_loss(values, old, returns, None), torch.tensor([0.005, 1.805, 0.405])
    )
