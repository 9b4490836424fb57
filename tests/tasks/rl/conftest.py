import json
import random
import string

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from megatrain.data.tokenizer.chatml import shipped_template
from tests.architectures import tiny_config
from tests.tasks.rl.toy_tools import CALLS

WORDS = ["</s>", *"abcdefg"]


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """Prompts of several lengths, and models with so few tokens that completions often end by themselves.

    The models ship sampling defaults and dropout, neither of which may play a part.
    """
    folder, generator = tmp_path_factory.mktemp("toy"), random.Random(0)
    prompts = sorted({" ".join(generator.choices("abcdef", k=generator.randint(1, 7))) for _ in range(14)})
    records = [
        {"prompt": text, "kind": "varied" if index % 4 else "equal"} for index, text in enumerate(prompts)
    ]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="a"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>")
    for name, dropout in {
        "llama": "attention_dropout",
        "gpt2": "resid_pdrop",
        "bloom": "hidden_dropout",
    }.items():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(tiny_config(name, vocab_size=len(WORDS), **{dropout: 0.5}))
        model.generation_config = GenerationConfig(do_sample=True, top_k=2, temperature=0.1, eos_token_id=0)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    """A random model that calls tools, as each of its few likely tokens is a word or a whole call."""
    folder = tmp_path_factory.mktemp("caller")
    pieces = [*CALLS.values(), "yes ", "no ", *string.printable]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges=[]))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=shipped_template())
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    torch.manual_seed(0)
    ends = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    config = tiny_config("llama", vocab_size=len(tokenizer), tie_word_embeddings=False, **ends)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # The first dimension acts as a bias.
        model.get_input_embeddings().weight[:, 0] = 30
        model.lm_head.weight[:, 0] = -8
        model.lm_head.weight[: len(CALLS) + 2, 0] = 0
        model.lm_head.weight[tokenizer.eos_token_id, 0] = 0.3
    model.save_pretrained(folder / "llama")
    tokenizer.save_pretrained(folder / "llama")
    records = [{"prompt": f"Count to {'x' * number}", "start": number} for number in range(6)]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder
