"""The data and the tiny models that the pinned runs start from."""

import bz2
import gzip
import json
import lzma
import random
import shutil
from pathlib import Path

from megatrain.cli.main import main

LARGE = "data/large.jsonl"
_WORDS = ["the", "a", "cat", "dog", "sees", "finds", "under", "red", "small", "river", "café", "naïve", "17"]
_TOY_WORDS = ["</s>", *"abcdefg"]
_VOCABULARY = 300
_SIZES = {
    "vocab_size": _VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,
    "tie_word_embeddings": True,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
}


def write_inputs(folder):
    folder = Path(folder)
    (folder / "data").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("user_code.py"), folder)
    _write_data(folder / "data")
    write_large_corpus(folder)
    _write_models(folder)


def write_large_corpus(folder):
    """Large enough to be shuffled in parts and shared among the lanes, and so made again, never stored."""
    lines = (
        f'{{"text": "{n} {_WORDS[n % 10]}", "rest": "{"x" * (1000 + n % 999)}"}}\n' for n in range(12_000)
    )
    Path(folder, LARGE).write_text("".join(lines))


def _write_data(folder):
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq
    import zstandard
    from pyarrow import feather

    generator = random.Random(0)

    def phrase(most):
        return " ".join(generator.choices(_WORDS, k=generator.randint(1, most)))

    def texts(count):
        return [{"text": phrase(20)} for _ in range(count)]

    def exchange():
        return [{"role": "user", "content": phrase(4)}, {"role": "assistant", "content": phrase(8)}]

    def lines(records):
        return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()

    def prompt():
        letters = generator.choices("abcdef", k=generator.randint(1, 6))
        return {"prompt": " ".join(letters), "letter": letters[0]}

    def point():
        x = [round(generator.uniform(-1, 1), 3) for _ in range(3)]
        return {"x": x, "y": x[0] - x[1] * x[2], "count": generator.randint(1, 3)}

    cells = "".join(f'{phrase(4)};"{phrase(5)}; ""{phrase(2)}""\n{phrase(3)}"\r\n' for _ in range(14))
    files = {
        "text.jsonl": lines(texts(120)),
        "text_eval.jsonl": lines(texts(7)),
        "web.jsonl.gz": gzip.compress(lines(texts(20)), mtime=0) + gzip.compress(lines(texts(9)), mtime=0),
        "books.jsonl.zst": zstandard.compress(lines([*texts(9), {"text": 3}, *texts(9)])),
        "array.json": json.dumps(texts(12), indent=1, ensure_ascii=False).encode("utf-16"),
        "table.csv.bz2": bz2.compress(f"question;answer\r\n{cells}".encode("utf-8-sig")),
        "stories.txt.xz": lzma.compress("<end>".join(f"{phrase(9)}\r\n" for _ in range(15)).encode("cp1252")),
        "chats.jsonl": lines({"messages": exchange() + exchange() * (n % 3 == 0)} for n in range(27)),
        "pairs.jsonl": lines(
            {"prompt": phrase(5), "chosen": phrase(8), "rejected": phrase(4)} for _ in range(27)
        ),
        "prompts.jsonl": lines(prompt() for _ in range(13)),
        "prompts_eval.jsonl": lines(prompt() for _ in range(3)),
        "points.jsonl": lines(point() for _ in range(31)),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    pq.write_table(pa.table({"content": [phrase(20) for _ in range(16)]}), folder / "code.parquet", 5)
    feather.write_feather(pa.Table.from_pylist(texts(10)), folder / "notes.arrow")
    ids = [1 if n % 23 == 22 else generator.randrange(5, _VOCABULARY) for n in range(400)]
    np.save(folder / "ids.npy", np.array(ids, np.uint16))
    rows = "".join(f'{n},"{phrase(6)}, {phrase(6)}"\n' for n in range(25))
    (folder / "plain.csv").write_text(f"id,text\n{rows}", encoding="utf-8")


def _write_models(folder):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    tokenizer = folder / "models/tokenizer"
    main(
        [
            "tokenizer",
            "train",
            f"{folder}/data/text.jsonl",
            f"--vocab_size={_VOCABULARY}",
            f"--out={tokenizer}",
        ]
    )
    # With so few tokens, rounding on another processor has next to no chance of changing a sampled one.
    toy = Tokenizer(models.WordLevel({word: index for index, word in enumerate(_TOY_WORDS)}, unk_token="a"))
    toy.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}
    for name, kind, changes in (
        ("llama", "llama", {}),
        ("moe", "mixtral", experts | {"intermediate_size": 8, "tie_word_embeddings": False}),
        ("toy", "llama", {"vocab_size": len(_TOY_WORDS), "tie_word_embeddings": False, "eos_token_id": 0}),
    ):
        torch.manual_seed(0)
        out = folder / "models" / name
        AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_SIZES | changes)).save_pretrained(out)
        if name == "toy":
            PreTrainedTokenizerFast(tokenizer_object=toy, eos_token="</s>", pad_token="</s>").save_pretrained(
                out
            )
        else:
            shutil.copytree(tokenizer, out, dirs_exist_ok=True)
