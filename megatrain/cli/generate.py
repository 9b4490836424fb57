"""`megatrain generate`: one reply, or a chat."""

import argparse
import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from megatrain.cli.main import Parser
from megatrain.config.loading import build_config
from megatrain.errors import UserError, printable

if TYPE_CHECKING:
    from megatrain.inference.generation import Writer
    from megatrain.inference.interface import SamplingRules


def generate(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    path = options.model or options.path
    if not path:
        raise UserError("name the model: megatrain generate MODEL [--prompt TEXT]")
    if options.temperature == 0 and (options.top_k or options.top_p < 1):
        raise UserError("--top_k and --top_p narrow a random draw; set --temperature above 0 too")
    model = {key: getattr(options, key) for key in ("revision", "trust_remote_code", "allow_pickle")}
    given = {key: getattr(options, key) for key in ("device", "precision", "seed")}
    config = build_config(given, {"model": model | {"path": path}, "data": {"seq_len": 1}, "compile": False})

    from megatrain.inference.generation import Writer
    from megatrain.inference.interface import SamplingRules

    writer = Writer(config, options.plain, bool(options.image))
    if options.system and not writer.converses:
        raise UserError("--system needs a chat template, and this is plain text; put it in the prompt")
    writer.load()
    rules = SamplingRules(options.max_new_tokens, (), options.temperature, options.top_k, options.top_p)
    try:
        _converse(writer, _lines() if options.prompt is None else iter([options.prompt]), rules, options)
    except KeyboardInterrupt:
        print()
        raise SystemExit(130) from None


def _converse(
    writer: "Writer", prompts: Iterator[str], rules: "SamplingRules", options: argparse.Namespace
) -> None:
    from megatrain.distributed.seeds import derive_seed

    messages = [{"role": "system", "content": options.system}] if options.system else []
    for turn, prompt in enumerate(prompts):
        messages.append({"role": "user", "content": prompt})
        record = {
            "prompt": messages if writer.converses else prompt,
            **({"images": options.image} if options.image else {}),
        }
        seed = derive_seed(options.seed, "generate", turn)
        reply, was_cut = writer.write(
            record, rules, seed, lambda text: print(printable(text), end="", flush=True)
        )
        messages.append({"role": "assistant", "content": reply})
        print(flush=True)
        if was_cut:
            print("(cut off by --max_new_tokens or the model's length limit)", file=sys.stderr)


def _lines() -> Iterator[str]:
    is_person = sys.stdin.isatty()
    if is_person:
        print("Type a message and press Enter. Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        try:
            line = input("> " if is_person else "")
        except EOFError:
            return
        if line.strip():
            yield line


def _parser() -> Parser:
    parser = Parser("generate", "Without --prompt, each line of standard input is a turn of a chat.")
    add = parser.add_argument
    add("model", nargs="?", help="a hub id, Hugging Face folder, run folder or checkpoint")
    add("--model.path", dest="path", metavar="MODEL", help="the same, as the other commands name it")
    add("--prompt", help="answer this and exit")
    add("--image", action="append", help="a path or URL, for each <image> in the first message or before it")
    add("--system", help="a system message")
    add("--plain", action="store_true", help="continue the text as it is, without the chat template")
    add("--max_new_tokens", type=_between(int, 1, 2**24), default=512, help="the longest reply (512)")
    add("--temperature", type=_between(float, 0, math.inf), default=0.0, help="0 by default, which is greedy")
    add("--top_k", type=_between(int, 1, math.inf), help="sample among this many likeliest tokens")
    add("--top_p", type=_between(float, 0, 1), default=1.0, help="or by nucleus sampling")
    add("--seed", type=int, default=0, help="seeds the sampling (0)")
    add("--device", default="auto", help="auto, cpu or cuda")
    add("--precision", default="auto", help="auto, fp32, bf16 or fp16")
    add("--model.revision", dest="revision", help="the hub branch, tag or commit")
    parser.add_model_switches("trust_remote_code", "allow_pickle")
    return parser


def _between(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}")
        return value

    return number
