import copy

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from megatrain.inference import decoders, decoding, graphs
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
MANY = [Request(PROMPTS[index % 4], range(10 * index, 10 * index + 2)) for index in range(9)]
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
    assert_as_alone(plain, MANY, sample_plain(model, MANY, RULES, CPU, 8))


def assert_as_alone(plain, requests, groups):
    assert len({len(completion.ids) for group in groups for completion in group}) > 2
    for prompt, group in zip((request.prompt for request in requests), groups, strict=True):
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
    groups, shapes = passes_of(models_of("llama")[1])
    tokens = [shape.numel() for shape in shapes]
    assert tokens[0] == sum(map(len, PROMPTS))
    assert sum(tokens[1:]) == sum(len(ids) - 1 for group in groups for ids in group)


def passes_of(model, *arguments):
    """The completions, and the shape of the ids in each forward pass."""
    shapes = []
    with model.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: shapes.append(ids[0].shape)
    ):
        return sampled(model, *arguments), shapes


def test_new_sequences_take_the_places_of_those_that_end(monkeypatch):
    model, rules = models_of("llama")[1], SamplingRules(40, (1, 2, 3), temperature=1.5)
    requests = [Request(PROMPTS[index % 4], [index, 100 + index]) for index in range(24)]
    refilled, shapes = passes_of(model, requests, rules, 8)
    monkeypatch.setattr(decoders, "_MOST_CACHES", 1)
    in_batches, batch_shapes = passes_of(model, requests, rules, 8)
    assert refilled == in_batches
    assert max(rows for rows, _ in shapes) == 8
    assert len(shapes) < 0.75 * len(batch_shapes)


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it repeats the operators on the same memory, and runs none of the model's Python."""

    captures = 0

    def __init__(self, forward):
        super().__init__()
        self.calls = []
        with self:
            self.output = forward()
        Tape.captures += 1

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        self.calls.append((operator, arguments, options or {}, result))
        return result

    def __call__(self):
        now = {}
        for operator, *inputs, result in self.calls:
            arguments, options = tree_map_only(torch.Tensor, lambda each: now.get(id(each), each), inputs)
            again = operator(*arguments, **options)
            now.update(zip(map(id, tree_leaves(result)), tree_leaves(again), strict=True))
        return now[id(self.output)]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setitem(graphs.CAPTURES, "cpu", Tape)
    monkeypatch.setattr(Tape, "captures", 0)
    monkeypatch.setattr(decoders, "TOKENS_PER_GRAPH", 5)
    monkeypatch.setitem(decoding.TOKENS_PER_CHECK, "cpu", 3)
    monkeypatch.setitem(decoding.ENDED_TO_SHRINK, "cpu", 0.25)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda self, *shape: self.new_zeros(*shape) / 0)


@pytest.mark.parametrize("kind", ["llama", "sliding", "soft_capped", "gpt2"])
def test_replayed_passes_give_the_same_log_probs(kind, as_on_a_gpu):
    plain, model = models_of(kind)
    groups = sample_plain(model, MANY, RULES, CPU, 8)
    assert Tape.captures > 3
    assert graphs.can_capture(model.model, CPU)
    assert_as_alone(plain, MANY, groups)


def test_python_runs_only_while_a_graph_is_captured(as_on_a_gpu):
    shapes = passes_of(models_of("llama")[1], REQUESTS, SamplingRules(21))[1]
    assert (Tape.captures, len(shapes)) == (4, 1 + 2 * 4)


def fails(forward):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "cause"),
    [(fails, "not permitted"), (lambda forward: lambda: forward() * 1.01, "off by 1.0e-02")],
)
def test_a_graph_that_fails_or_differs_is_given_up_with_one_warning(capture, cause, monkeypatch, caplog):
    model = copy.deepcopy(models_of("llama")[1])
    expected = sampled(model)
    monkeypatch.setitem(graphs.CAPTURES, "cpu", capture)
    assert [sampled(model), sampled(model)] == [expected] * 2
    assert [cause in message for message in caplog.messages] == [True]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", CONFIGS)
def test_on_a_gpu_the_log_probs_are_the_same_and_dense_models_are_captured(kind, monkeypatch):
    monkeypatch.setattr(decoders, "TOKENS_PER_GRAPH", 5)
    plain, model = copy.deepcopy(models_of(kind))
    gpu = torch.device("cuda")
    model.model.to(gpu)
    assert_as_alone(plain, MANY, sample_plain(model, MANY, RULES, gpu, 8))
    assert graphs.can_capture(model.model, gpu) or kind in ("experts", "attention_sinks")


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
