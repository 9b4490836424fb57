"""Train a SentencePiece tokenizer: the same as `megatrain tokenizer train`.

python tools/train_tokenizer.py corpus/*.jsonl --vocab_size 32000 --out tokenizer
"""

import sys

from megatrain.cli.main import main

if __name__ == "__main__":
    main(["tokenizer", "train", *sys.argv[1:]])
