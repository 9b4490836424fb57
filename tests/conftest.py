import gc
import json
import os
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatrain.data.tokenizer.loading import load_tokenizer, tokenizer_files
from megatrain.data.tokenizer.training import train_tokenizer
from tests.architectures import VOCABULARY, tiny_config

_WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "bird",
    "sees",
    "finds",
    "likes",
    "under",
    "over",
    "red",
    "green",
    "small",
    "large",
    "house",
    "river",
    "stone",
    "quickly",
]


def pytest_configure(config):
    torch.set_num_threads(1)
    # Otherwise each program that a test starts would compile the package's source again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Built C++ and kernel choices stay in the repository, out of the user's own cache.
    os.environ.setdefault("MEGATRAIN_CACHE", str(config.rootpath / ".pytest_cache" / "megatrain"))


def pytest_collection_finish():
    gc.freeze()  # The libraries' objects never die, and each full collection would go through them all.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["some", pytest.param("all", marks=pytest.mark.sweep)])
def some(request):
    """Gives every other one of a test's cases, and under `-m sweep` all. Like tests take different turns."""
    return lambda cases, turn=0: list(cases)[turn % 2 :: 2] if request.param == "some" else list(cases)


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    """Data for every stage, and a Hugging Face folder with random weights for each of five architectures."""
    folder, generator = tmp_path_factory.mktemp("assets"), random.Random(0)

    def phrase(most):
        return " ".join(generator.choices(_WORDS, k=generator.randint(1, most)))

    def exchange():
        return [{"role": "user", "content": phrase(6)}, {"role": "assistant", "content": phrase(12)}]

    records = {
        "text": [{"text": phrase(30)} for _ in range(120)],
        "text_eval": [{"text": phrase(30)} for _ in range(9)],
        "chats": [{"messages": exchange() + exchange() * (index % 3 == 0)} for index in range(23)],
        "pairs": [{"prompt": phrase(8), "chosen": phrase(12), "rejected": phrase(5)} for _ in range(23)],
    }
    for name, rows in records.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train_tokenizer([row["text"] for row in records["text"]], folder / "tokenizer", VOCABULARY - 40)
    tokenizer = load_tokenizer(str(folder / "tokenizer"))
    for name in ("llama", "qwen3", "gpt2", "gemma2", "mixtral"):
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(tiny_config(name)).save_pretrained(folder / name)
        for file, content in tokenizer_files(tokenizer, name).items():
            (folder / name / file).write_bytes(content)
    return folder
