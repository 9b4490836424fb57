import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from megatrain.inference.drawing import draw, noise_table
from megatrain.inference.interface import SamplingRules

LOGITS = torch.randn(1, 12, generator=torch.Generator().manual_seed(0)) * 2


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (4, 1.0), (None, 0.7), (5, 0.8), (99, 0.01)])
def test_tokens_have_the_distribution_of_the_transformers_warpers(top_k, top_p):
    evenly_spread = (torch.arange(10_000) + 0.5) / 10_000
    rules = SamplingRules(1, temperature=1.7, top_k=top_k, top_p=top_p)
    tokens, log_probs = draw(LOGITS.expand(10_000, -1), evenly_spread, rules)
    tempered = TemperatureLogitsWarper(1.7)(None, LOGITS)
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 12)(None, tempered)).softmax(-1)[0]
    torch.testing.assert_close(tokens.bincount(minlength=12) / 10_000, expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(log_probs, tempered.log_softmax(-1)[0, tokens])


def test_the_ends_of_the_noise_range_never_pick_an_impossible_token():
    logits = torch.tensor([[-torch.inf, 0.0, 1.0, -torch.inf]] * 2)
    assert draw(logits, torch.tensor([2.0**-24, 1.0]), SamplingRules(1))[0].tolist() == [1, 2]


def test_noise_is_uniform_and_a_longer_limit_extends_it():
    table = noise_table(range(100), 100)
    assert np.abs(np.histogram(table, bins=4, range=(0, 1))[0] / table.size - 0.25).max() < 0.02
    np.testing.assert_array_equal(noise_table([7], 30)[0], table[7, :30])
