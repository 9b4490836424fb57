"""Text to train small tokenizers on, and text that is hard to round-trip."""

import random

WORDS = [
    *["the", "of", "and", "tokenizer", "trains", "models", "return", "def", "self", "value", "What", "is"],
    *[
        "привет",
        "мир",
        "你好",
        "世界",
        "naïve",
        "a",
        "aaa",
        "aaaaa",
        "==",
        "====",
        "...",
        "<",
        "|>",
        "0x",
        "42",
    ],
    *["(x)", "{y}", "\n", "\n\n", "\n    ", "\n        ", "\t", "\r\n", "\u2581", "unk", "im_end"],
]
HARD_TEXTS = [
    *["", " ", "   ", " leading", "trailing  ", "a\r\nb\r\n", "\n\n\n", "\ta\t\tb", "a\x00b", "\x00"],
    *["\u2581", "a\u2581b \u2581 \u2581\u2581", "\u2585", "\ufeffmark", "\ufffd", "\u2028\x0c\x85\xa0"],
    *["ﬁ ① Ａ e\u0301", "👩‍👩‍👧 🇳🇴", "مرحبا नमस्ते 안녕 ไทย", "def f(x):\n\tif x :\n        return x . y , 's"],
    *["<|im_start|>user\nhi<|im_end|>\n", "<|im_end|> after", "a <|endoftext|>  b", "<|im_end", "<|pad|>"],
    *["<unk>", "<s> </s>", "<0x41>", "a<0x0A><0xFF>", "a" * 101, " " * 101, "=" * 37],
]


def documents(count=300, seed=0):
    draw = random.Random(seed)
    made_up = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(2, 7))) for _ in range(300)]
    return [" ".join(draw.choices(WORDS * 4 + made_up, k=40)) for _ in range(count)]


def random_texts(count, seed=1):
    draw = random.Random(seed)
    parts = [*WORDS, *HARD_TEXTS, *[" "] * 20]
    for _ in range(count):
        scalar = chr(draw.choice([draw.randrange(0xD800), draw.randrange(0xE000, 0x110000)]))
        yield "".join(draw.choices([*parts, scalar, scalar], k=draw.randint(1, 30)))
