"""The demos' data, tokenizer and architecture, made from what Python ships; and what their models say."""

import inspect
import json
import random
import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.utils import logging as transformers_logging

from megatrain.data.tokenizer.loading import load_tokenizer
from megatrain.data.tokenizer.training import train_tokenizer
from megatrain.distributed.seeds import seeded
from megatrain.errors import UserError, printable
from megatrain.io.owned import written_aside

_DOCSTRING = re.compile(r':\s*\n\s*"""(.*?)"""', re.DOTALL)
_PACKAGES = ("asyncio", "collections", "email", "http", "importlib", "json", "logging", "unittest", "urllib")
_VOCABULARY = 2048
_LARGEST_TERM = 19


def make_assets(folder: Path) -> None:
    """They are made once, and appear whole or not at all."""
    if folder.exists():
        return
    with written_aside(folder) as aside:
        documents = documentation_strings()
        conversations, pairs = sums()
        _write_split(aside, "text", [{"text": document} for document in documents])
        _write_split(aside, "sums", conversations)
        _write_split(aside, "pairs", pairs)
        train_tokenizer([*documents, *(pair["prompt"] for pair in pairs[:200])], aside / "model", _VOCABULARY)
        _write_architecture(aside / "model")


def documentation_strings() -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    files = [file for package in ("", *_PACKAGES) for file in (library / package).glob("*.py")]
    found = (text for file in files for text in _DOCSTRING.findall(file.read_text("utf-8", "replace")))
    documents = sorted(
        {" ".join(inspect.cleandoc(text).split()) for text in found if ">>>" not in text} - {""}
    )
    if len(documents) < 1000:
        raise UserError(
            f"the demo reads the source files in {library}, which has too few; give your own data.train"
        )
    return documents


def sums() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Questions with their answers, and the same with a wrong answer beside each."""
    generator = random.Random(0)
    conversations, pairs = [], []
    for first in range(_LARGEST_TERM + 1):
        for second in range(_LARGEST_TERM + 1):
            question, total = f"What is {first} + {second}?", first + second
            wrong = generator.choice([other for other in range(2 * _LARGEST_TERM) if other != total])
            conversations.append({"prompt": question, "completion": f"It is {total}.", "answer": str(total)})
            pairs.append({"prompt": question, "chosen": f"It is {total}.", "rejected": f"It is {wrong}."})
    return conversations, pairs


def _write_split(folder: Path, name: str, records: list[dict[str, Any]]) -> None:
    shuffled = random.Random(0).sample(records, len(records))
    held_out = min(len(records) // 10, 200)
    for stem, part in ((f"{name}_eval", shuffled[:held_out]), (name, shuffled[held_out:])):
        (folder / f"{stem}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in part))


def _write_architecture(folder: Path) -> None:
    tokenizer = load_tokenizer(str(folder))
    LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    ).save_pretrained(folder)


def print_samples(folder: Path, prompts: Sequence[str], chat: bool) -> None:
    """It samples through plain `transformers`, as users will load the result."""
    transformers_logging.disable_progress_bar()
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for prompt in prompts:
        if chat:
            turns = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
            options = {}
        else:
            inputs = tokenizer(prompt, return_tensors="pt")
            options = {"do_sample": True, "temperature": 0.7, "min_new_tokens": 30}
        with seeded(model.device, "sample"):
            ids = model.generate(**inputs, max_new_tokens=60, **options)[0]
        text = tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        print(printable(f"Sample: {prompt}{' ' * chat}{text}"))
