import numpy as np
import pytest

from megatrain.tasks.rl.advantages import (
    generalized_advantages,
    group_advantages,
    has_signal,
    leave_one_out_advantages,
    whiten,
)


def test_a_missing_reward_is_left_out_of_the_baseline():
    rewards = np.array([1.0, np.nan, 3.0, 8.0])
    np.testing.assert_allclose(group_advantages(rewards, normalize=False), [-3, 0, -1, 4])
    np.testing.assert_allclose(
        group_advantages(rewards, normalize=True), np.array([-3, 0, -1, 4]) / (13**0.5 + 1e-4)
    )
    np.testing.assert_allclose(leave_one_out_advantages(rewards), [1 - 5.5, 0, 3 - 4.5, 8 - 2])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rewards", [[0.1] * 3, [np.nan] * 3, [np.nan, 2.0, np.nan], [0.7, np.nan, 0.7]])
def test_a_group_without_differences_has_advantages_of_exactly_zero(rewards):
    rewards = np.array(rewards)
    assert not has_signal(rewards)
    assert group_advantages(rewards, normalize=True).tolist() == [0, 0, 0]
    assert leave_one_out_advantages(rewards).tolist() == [0, 0, 0]


def test_gae_gives_the_worked_values():
    # The errors are 0 + 0.9·0.2 - 0.5, -0.1 + 0.9·0.4 - 0.2 and 1 - 0.4; each step back keeps 0.9·0.5.
    advantages = generalized_advantages(np.array([0, -0.1, 1]), np.array([0.5, 0.2, 0.4]), 0.9, 0.5)
    np.testing.assert_allclose(advantages, [-0.32 + 0.45 * 0.33, 0.06 + 0.45 * 0.6, 0.6])


def test_gae_with_lambda_one_is_the_discounted_return_less_the_value():
    rewards, values = np.random.default_rng(0).normal(size=(2, 9))
    returns = [sum(0.8**later * reward for later, reward in enumerate(rewards[index:])) for index in range(9)]
    np.testing.assert_allclose(generalized_advantages(rewards, values, 0.8, 1.0), returns - values)


def test_a_part_is_whitened_as_it_would_be_within_the_whole():
    whole = np.random.default_rng(0).normal(3, 2, size=20)
    part = whiten(whole[:7], 20, whole.sum(), np.square(whole).sum())
    np.testing.assert_allclose(part, ((whole - whole.mean()) / whole.std(ddof=1))[:7])
    assert whiten(np.array([2.0]), 1, 2.0, 4.0).tolist() == [0]
