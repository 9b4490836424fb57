"""Scaling that depends on the length gives each document what `transformers` gives it alone."""

import copy

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from megatrain.data.batch import RowImage
from megatrain.inference.interface import Request, SamplingRules
from megatrain.inference.samplers import sample_plain
from megatrain.kernels.packing import Group
from megatrain.models.language_model import ForwardPath, LanguageModel
from tests.architectures import load_plainly, tiny_config
from tests.images.families import config_of, picture, processor_of
from tests.parallel.splits import EXACTING, assert_plain_update, saved_model, split
from tests.reference import global_batches, next_token_loss, train_plainly
from tests.runs import config_for, settings_for, train

CPU, LIMIT = torch.device("cpu"), 12
_LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 8.0}
_LONG |= {"original_max_position_embeddings": LIMIT, "rope_theta": 100.0}
_DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
_PLAIN = {"rope_type": "default", "rope_theta": 100.0}
CASES = {
    "longrope": ("phi3", {"rope_parameters": _LONG, "original_max_position_embeddings": LIMIT}),
    "dynamic": ("llama", {"rope_parameters": _DYNAMIC, "max_position_embeddings": LIMIT}),
    "by_layer": (
        "gemma3_text",
        {"rope_parameters": {"full_attention": _DYNAMIC, "sliding_attention": _PLAIN}}
        | {"max_position_embeddings": LIMIT, "layer_types": ["sliding_attention", "full_attention"]},
    ),
}


def model_of(case):
    torch.manual_seed(0)
    family, changes = copy.deepcopy(CASES[case])
    return AutoModelForCausalLM.from_config(tiny_config(family, **changes)).eval()


def ids(length):
    return np.random.default_rng(length).integers(2, 50, length)


def alone(case, prompt, answer):
    """On a new model, since `dynamic` remembers the longest sequence that it has seen."""
    logits = model_of(case)(torch.tensor(np.r_[prompt, answer])[None]).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer]


@pytest.mark.parametrize("isolation", ["packed", "masked", "padded"])
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_neighbours_and_other_answers_to_the_prompt_change_no_log_probability(case, isolation):
    groups = [
        Group(ids(5), [ids(25), ids(7), ids(8)]),
        Group(ids(3), [ids(2), ids(9)]),
        Group(ids(9), [ids(11)]),
    ]
    model = LanguageModel(model_of(case), ForwardPath(isolation))
    expected = [alone(case, prompt, answer) for prompt, answers, _ in groups for answer in answers]
    torch.testing.assert_close(model.log_probs(model.pack_groups(groups, CPU)), torch.cat(expected))


@pytest.mark.parametrize("isolation", ["packed", "padded"])
@pytest.mark.parametrize("case", ["longrope", "dynamic"])
@torch.no_grad()
def test_sampling_in_a_ragged_batch_is_that_of_each_prompt_alone(case, isolation):
    requests = [Request(ids(length), [0, 1]) for length in (2, 20, 9, LIMIT)]
    groups = sample_plain(
        LanguageModel(model_of(case), ForwardPath(isolation)), requests, SamplingRules(6, (), 0), CPU, 64
    )
    for prompt, (completion, twin) in zip((each.prompt for each in requests), groups, strict=True):
        if case == "dynamic":  # A cache keeps each token's scaling, there as here.
            options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
            expected = model_of(case).generate(torch.tensor(prompt)[None], **options)[0].tolist()
        else:
            expected, plain = prompt.tolist(), model_of(case)
            for _ in range(6):
                expected.append(int(plain(torch.tensor([expected])).logits[0, -1].argmax()))
        assert completion.ids.tolist() == twin.ids.tolist() == expected[len(prompt) :]


@torch.no_grad()
def test_sampling_after_an_image_computes_the_cache_again_at_the_switch():
    processor = processor_of("llava")
    rope = _LONG | {
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
        "original_max_position_embeddings": 20,
    }
    torch.manual_seed(0)
    config = config_of("llava", processor.tokenizer, rope_parameters=rope)
    model = AutoModelForImageTextToText.from_config(config).eval()
    inputs = processor(text=["<image>a cat"], images=[picture(0)], return_tensors="pt")
    prompt, pixels = inputs["input_ids"][0].numpy(), {"pixel_values": inputs["pixel_values"]}
    images = [RowImage(pixels, "", prompt, config.image_token_id, b"")]
    sampler = LanguageModel(model, ForwardPath("padded"))
    ((reply,),) = sample_plain(sampler, [Request(prompt, [0])], SamplingRules(6), CPU, 1, images)
    for count, token in enumerate(reply.ids):
        logits = model(torch.tensor(np.r_[prompt, reply.ids[:count]])[None], **pixels).logits[0, -1]
        assert reply.log_probs[count] == pytest.approx(float(logits.log_softmax(-1)[token]), abs=1e-4)
    assert len(prompt) < 20 < len(prompt) + count


@pytest.mark.parametrize("case", ["longrope", "dynamic"])
def test_training_under_any_split_gives_the_update_of_each_document_alone(assets, tmp_path, case):
    family, changes = copy.deepcopy(CASES[case])
    shared = saved_model(assets, tmp_path / "model", family, **changes) | EXACTING | {"train.max_steps": 2}
    layouts = [{"train.micro_batch_size": 2}, split(context=2), split(pipeline=2), split(tensor=2)]
    runs = [
        settings_for(assets, "pretrain", tmp_path / str(n), shared | each) for n, each in enumerate(layouts)
    ]
    train(2, "pretrain", *runs)
    config, model = config_for("pretrain", runs[0]), load_plainly(shared["model.path"])
    rotary = model.model.rotary_emb
    # A short sequence makes `dynamic` forget the longest one.
    rotary.register_forward_pre_hook(lambda *_: rotary.forward(torch.ones(1), torch.zeros(1, 1)) and None)
    batches = global_batches("pretrain", config, 2)
    assert_plain_update(runs, train_plainly(model, batches, next_token_loss, config.optim))
