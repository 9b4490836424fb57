from itertools import product

import numpy as np
import pytest

from megatrain.workflows.sweep.fits import NoFit, best_mix, best_rate, mix_law, scaling_law


def law(parameters, tokens):
    return 1.7 + 400 / parameters**0.34 + 410 / tokens**0.28


def test_the_best_rate_lies_between_those_tried():
    rates = [0.064, 0.001, 0.002, 0.004, 0.008, 0.016, 0.032]
    losses = [2 + np.log(rate / 0.005) ** 2 + 9 * (rate > 0.05) for rate in rates]
    assert best_rate(rates, losses) == pytest.approx(0.005)


def test_a_law_is_recovered_and_extrapolates():
    sizes, tokens = np.array(list(product([1e7, 3e7, 1e8], [1e8, 1e9, 4e9]))).T
    fitted = scaling_law(sizes, tokens, law(sizes, tokens))
    assert fitted.predict(1e9, 2e10) == pytest.approx([law(1e9, 2e10)] * 3, rel=1e-4)
    assert str(fitted) == "1.7 + 400 / N^0.34 + 410 / D^0.28"


@pytest.mark.sweep
def test_about_95_percent_of_the_intervals_hold_a_new_runs_loss():
    sizes, tokens = np.array(list(product([1e7, 2e7, 4e7, 8e7], [2e8, 6e8, 2e9]))).T
    noise = np.exp(np.random.default_rng(0).normal(0, 0.003, (100, 13)))
    bounds = [scaling_law(sizes, tokens, law(sizes, tokens) * each[1:]).predict(2e8, 4e9) for each in noise]
    _, low, high = np.array(bounds).T
    new = law(2e8, 4e9) * noise[:, 0]
    assert 88 <= ((low < new) & (new < high)).sum() < 100 and np.median(high / low) < 1.05


@pytest.mark.parametrize("budget", [lambda size: 20 * size, lambda size: 0 * size + 1e9])
def test_runs_on_one_line_predict_along_it_and_nowhere_else(budget):
    sizes = np.array([1e7, 2e7, 4e7, 8e7])
    fitted = scaling_law(sizes, budget(sizes), law(sizes, budget(sizes)))
    assert fitted.predict(1.6e8, budget(1.6e8))[0] == pytest.approx(law(1.6e8, budget(1.6e8)), rel=0.002)
    with pytest.raises(NoFit, match="off their line"):
        fitted.predict(1.6e8, 1e11)


@pytest.mark.parametrize(
    ("fit", "arguments", "message"),
    [
        (best_rate, ([1, 2, 4], [2, 1, 2]), "3 parameters"),
        (best_rate, ([1, 2, 4, 8], [4, 3, 2, 1]), "none on one side"),
        (scaling_law, ([1, 2, 4], [1, 2, 4], [3, 2, 1]), "3 parameters"),
        (scaling_law, ([1, 2, 4, 1, 4], [1, 2, 4, 4, 1], [3, 2, 1, 2, 2]), "5 parameters"),
        (scaling_law, ([1, 2] * 4, [1, 1, 2, 2, 4, 4, 8, 8], range(9, 1, -1)), "three sizes"),
        (scaling_law, ([1, 2, 4, 8], [8, 4, 2, 1], [3, 2, 2, 3]), "don't grow in compute"),
        (mix_law, ([[0.2, 0.8], [0.5, 0.5], [0.7, 0.3]], [1, 2, 3]), "3 parameters"),
        (mix_law, ([[x, x, 1 - 2 * x] for x in (0.1, 0.2, 0.3, 0.4, 0.5)], range(5)), "by itself"),
    ],
)
def test_points_that_dont_determine_a_curve_give_none(fit, arguments, message):
    with pytest.raises(NoFit, match=message):
        fit(*arguments)


@pytest.mark.parametrize(
    "losses",
    [
        lambda mixes: 2 + np.exp(mixes @ (np.diag([-3, -2, -4]) + 0.2)),
        lambda mixes: 2 + np.array([1, 2, 1.5]) / (mixes + 0.02) ** 0.1,
    ],
)
def test_the_best_mix_is_close_to_that_of_a_search_over_the_true_losses(losses):
    generator = np.random.default_rng(0)
    mixes, others = generator.dirichlet([1] * 3, 14), generator.dirichlet([1] * 3, 50_000)
    best = best_mix([mix_law(mixes, each) for each in losses(mixes).T], mixes)
    assert best == pytest.approx(others[losses(others).mean(1).argmin()], abs=0.03)
