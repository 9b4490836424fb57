"""The time and memory that one large record takes to become a row, at a usual size and at ten times that.

Each case runs in a forked process of its own. The memory is what encoding adds to the parsed record.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import transformers
from PIL import Image

from megatrain.config.chat import ChatConfig
from megatrain.config.images import ImagesConfig
from megatrain.data.chat.encoder import ConversationEncoder, prepare_chat_tokenizer
from megatrain.data.images.processor import ImageProcessor
from megatrain.data.tokenizer.training import train_tokenizer
from tools.benchmarks.trial import peak_bytes

_WORDS = ["the", "a", "red", "small", "house", "stands", "beside", "river", "under", "green", "tree", "and"]
_SIZES = {"long chat": (5_000_000, "bytes"), "tool turns": (2000, "turns"), "thin image": (700, "× 1 pixels")}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("benchmark.py records", description=__doc__)
    parser.add_argument("--seq_len", type=int, default=4096)
    parser.add_argument("--template", default="chatml", help="a Jinja file that writes tool calls")
    options = parser.parse_args(arguments)
    print("| Record | Size | CPU seconds | Added MB |\n|---|---|---|---|")
    for case, (usual, unit) in _SIZES.items():
        for size in (usual, 10 * usual):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                seconds, added = pool.submit(_measure, case, size, options).result()
            print(f"| {case} | {size:,} {unit} | {seconds:.3f} | {added / 1e6:.0f} |", flush=True)


def _measure(case: str, size: int, options: argparse.Namespace) -> tuple[float, int]:
    encode, warm_up, record = _image_case(size) if case == "thin image" else _chat_case(case, size, options)
    encode(warm_up)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from what is held now.
    before, began = peak_bytes(), time.process_time()
    encode(record)
    return time.process_time() - began, peak_bytes() - before


def _phrase(words: int) -> str:
    return " ".join(random.Random(words).choices(_WORDS, k=words))


def _tokenizer() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        train_tokenizer([_phrase(words) for words in range(1, 100)], Path(folder, "tokenizer"), 290)
        return transformers.AutoTokenizer.from_pretrained(Path(folder, "tokenizer"))


def _chat_case(case: str, size: int, options: argparse.Namespace) -> tuple[Callable[[Any], Any], Any, Any]:
    tokenizer, chat = _tokenizer(), ChatConfig(template=options.template)
    prepare_chat_tokenizer(tokenizer, chat)
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Go."}]
    if case == "long chat":
        messages.append({"role": "assistant", "content": (_phrase(2000) * (size // 5000))[:size]})
    for turn in range(size // 2 if case == "tool turns" else 0):
        call = {"function": {"name": "look_up", "arguments": {"page": turn}}}
        reply = {"role": "assistant", "content": "", "reasoning_content": _phrase(8), "tool_calls": [call]}
        messages += [reply | {"weight": turn % 3 != 1}, {"role": "tool", "content": _phrase(9)}]
    encoder = ConversationEncoder(tokenizer, chat, options.seq_len)
    return encoder.conversation, {"prompt": "a", "completion": "b"}, {"messages": messages}


def _image_case(size: int) -> tuple[Callable[[Any], Any], Any, Any]:
    """LLaVA's processor, which scales the short side to 336 pixels and then keeps the middle."""
    tokenizer = _tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336)
    files = {"preprocessor_config.json": images.to_json_string().encode()}
    files["processor_config.json"] = b'{"patch_size": 14}'
    model = transformers.LlavaConfig(image_token_id=len(tokenizer) - 1)
    processor = ImageProcessor(files, model, tokenizer, ImagesConfig())
    return processor.process, Image.new("RGB", (40, 50)), Image.new("RGB", (size, 1))
