import numpy as np
import pytest
import torch

from megatrain.inference import decoding
from megatrain.inference.decoders import (
    OwnCacheDecoder,
    RecomputingDecoder,
    SharedPromptDecoder,
    choose_decoder,
)
from megatrain.inference.interface import Request, SamplingRules
from megatrain.inference.samplers import sample_plain
from tests.inference.architectures import CONFIGS, CPU, VOCABULARY, models_of

PROMPTS = [np.random.default_rng(length).integers(2, VOCABULARY, length) for length in (7, 1, 3, 10)]
REQUESTS = [
    Request(prompt, range(10 * index, 10 * index + index + 2)) for index, prompt in enumerate(PROMPTS)
]
RULES = SamplingRules(max_new_tokens=12, stop_ids=(1, 2, 3), temperature=1.5)


def sampled(model, requests=REQUESTS, rules=RULES, max_sequences=64):
    groups = sample_plain(model, requests, rules, CPU, max_sequences)
    return [[completion.ids.tolist() for completion in group] for group in groups]


@pytest.mark.parametrize("kind", CONFIGS)
def test_greedy_output_equals_generate(kind):
    plain, model = models_of(kind)
    expected = [
        plain.generate(torch.tensor(prompt)[None], max_new_tokens=12, do_sample=False, pad_token_id=0)
        for prompt in PROMPTS
    ]
    actual = sampled(
        model, [Request(prompt, [0]) for prompt in PROMPTS], SamplingRules(12, (1,), temperature=0)
    )
    assert actual == [
        [whole[0, len(prompt) :].tolist()] for whole, prompt in zip(expected, PROMPTS, strict=True)
    ]


@pytest.mark.parametrize("kind", CONFIGS)
def test_log_probs_in_a_ragged_batch_are_those_of_each_sequence_alone(kind):
    plain, model = models_of(kind)
    groups = sample_plain(model, REQUESTS, RULES, CPU, 64)
    assert len({len(completion.ids) for group in groups for completion in group}) > 2
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for completion in group:
            with torch.no_grad():
                logits = plain(torch.tensor(np.r_[prompt, completion.ids])[None]).logits[
                    0, len(prompt) - 1 : -1
                ]
            expected = (logits / 1.5).log_softmax(-1)[range(len(logits)), completion.ids]
            np.testing.assert_allclose(completion.log_probs, expected, atol=1e-4)
            assert not np.isin(completion.ids[:-1], RULES.stop_ids).any()
            assert completion.truncated == (completion.ids[-1] not in RULES.stop_ids)


@pytest.mark.parametrize(
    ("kinds", "decoder"),
    [
        (["llama", "sliding", "soft_capped", "gpt2", "experts", "attention_sinks"], SharedPromptDecoder),
        (["chunks", "alibi", "convolutions", "state_space"], OwnCacheDecoder),
        (["no_cache"], RecomputingDecoder),
    ],
)
def test_each_model_gets_the_fastest_decoder_that_it_can_take(kinds, decoder):
    assert {type(choose_decoder(models_of(kind)[1], CPU)) for kind in kinds} == {decoder}


def test_a_completion_depends_on_its_seed_and_not_on_its_batch():
    model = models_of("llama")[1]
    together = sampled(model)
    assert sampled(model, max_sequences=5) == together
    assert sampled(model, [Request(PROMPTS[2], [22])]) == [[together[2][2]]]
    assert len({tuple(ids) for ids in together[3]}) == 5


def test_checking_for_ends_only_now_and_then_changes_nothing(monkeypatch):
    model = models_of("llama")[1]
    expected = sampled(model)
    monkeypatch.setitem(decoding.TOKENS_PER_CHECK, "cpu", 5)
    assert sampled(model) == expected


def test_prompts_are_computed_once_and_ended_sequences_leave():
    model, tokens = models_of("llama")[1], []
    with model.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: tokens.append(ids[0].numel())
    ):
        groups = sampled(model)
    assert tokens[0] == sum(map(len, PROMPTS))
    assert sum(tokens[1:]) == sum(len(ids) - 1 for group in groups for ids in group)


def test_the_sampling_defaults_of_the_models_folder_are_ignored(monkeypatch):
    model = models_of("llama")[1]
    expected = sampled(model)
    for key, value in {"top_k": 1, "temperature": 0.1, "repetition_penalty": 5.0}.items():
        monkeypatch.setattr(model.model.generation_config, key, value)
    assert sampled(model) == expected


def test_one_new_token_and_no_request_are_fine():
    model = models_of("llama")[1]
    first_tokens = [[ids[:1] for ids in group] for group in sampled(model)]
    assert sampled(model, rules=SamplingRules(1, temperature=1.5)) == first_tokens
    assert sampled(model, []) == []


@pytest.mark.parametrize("tokens_per_check", [1, 5])
@pytest.mark.parametrize("kind", CONFIGS)
def test_later_turns_have_the_log_probs_of_the_whole_sequence(kind, tokens_per_check, monkeypatch):
    monkeypatch.setitem(decoding.TOKENS_PER_CHECK, "cpu", tokens_per_check)
    plain, model = models_of(kind)
    completions = [
        (r.prompt, each) for r, group in zip(REQUESTS, conversed(model), strict=True) for each in group
    ]
    assert sum(each.sampled is not None for _, each in completions) > 0
    for prompt, each in completions:
        mask = np.ones(len(each.ids), bool) if each.sampled is None else each.sampled
        with torch.no_grad():
            logits = plain(torch.tensor(np.r_[prompt, each.ids])[None]).logits[0, len(prompt) - 1 : -1]
        expected = (logits / 1.5).log_softmax(-1)[range(len(logits)), each.ids][mask]
        np.testing.assert_allclose(each.log_probs, expected, atol=1e-4)
        assert mask.sum() == RULES.max_new_tokens or (mask.sum() < RULES.max_new_tokens and each.ids[-1] == 1)


def conversed(model):
    async def partner(turn, room):
        return np.arange(4, 4 + room % 5) if room and turn.ids[-1] in (2, 3) else None

    requests = [Request(each.prompt, each.seeds, [partner] * len(each.seeds)) for each in REQUESTS]
    return sample_plain(model, requests, RULES, CPU, 9)


def test_no_token_is_computed_twice_over_the_turns():
    model, tokens = models_of("llama")[1], []
    with model.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: tokens.append(ids[0].numel())
    ):
        groups = conversed(model)
    assert sum(tokens) == sum(map(len, PROMPTS)) + sum(
        len(each.ids) - 1 for group in groups for each in group
    )
