import json
import random

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from tests.architectures import tiny_config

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
