"""`megatrain tokenizer train`: a SentencePiece tokenizer from any source."""

import argparse
from typing import Any

import yaml

from megatrain.cli.convert import new_folder
from megatrain.cli.main import Parser
from megatrain.config.data import DataConfig
from megatrain.config.loading import validated
from megatrain.data.tokenizer.sampling import SAMPLE_CHARS
from megatrain.errors import UserError


def tokenizer(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    data, out = _data_config(options), new_folder(options.out)

    from megatrain.data.tokenizer.corpus import read_texts
    from megatrain.data.tokenizer.training import train_tokenizer

    train_tokenizer(
        read_texts(data), out, options.vocab_size, options.model_type, options.sample_chars, options.seed
    )
    print(f"Wrote a tokenizer of {options.vocab_size} pieces to {str(out)!r}; use it as model.tokenizer.")


def _parser() -> Parser:
    parser = Parser("tokenizer", "AutoTokenizer loads the result.")
    parser.add_argument("job", choices=["train"])
    parser.add_argument("sources", nargs="+", metavar="FILES", help="anything that data.train accepts")
    parser.add_argument("--vocab_size", type=int, required=True, help="pieces in all")
    parser.add_argument("--out", required=True, help="a new or empty folder")
    parser.add_argument("--model_type", choices=["bpe", "unigram"], default="bpe")
    parser.add_argument("--text", help="the field that holds the text, or a template such as '{a} {b}'")
    parser.add_argument("--sample_chars", type=int, default=SAMPLE_CHARS, help="the most text to learn from")
    parser.add_argument("--seed", type=int, default=0, help="seeds the sample")
    parser.add_argument("--max_bad_rows", type=int, default=0, help="bad rows to skip and report")
    return parser


def _data_config(options: argparse.Namespace) -> DataConfig:
    settings: dict[str, Any] = {"max_bad_rows": options.max_bad_rows}
    if options.text:
        settings |= {"template": options.text} if "{" in options.text else {"fields": {"text": options.text}}
    return validated(DataConfig, {"train": [_source(word) for word in options.sources], **settings})


def _source(word: str) -> Any:
    if not (word.startswith("{") and word.endswith("}") and ":" in word):
        return word
    try:
        return yaml.safe_load(word)
    except yaml.YAMLError:
        raise UserError(
            f"{word!r} is not a mapping such as '{{path: corpus.txt, encoding: cp1252}}'"
        ) from None
