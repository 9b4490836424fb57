"""A seeded sample of a corpus, of bounded size, to train a tokenizer on."""

import heapq
import random
from collections.abc import Iterable, Iterator

SAMPLE_CHARS = 50_000_000
PASSAGE_CHARS = 2048
# What keeping a passage costs beside its text, so that millions of tiny ones stay within the bound too.
_OVERHEAD_CHARS = 16


def sample_passages(texts: Iterable[str], max_chars: int, seed: int) -> list[str]:
    """Passages drawn evenly from all of `texts`, in one pass that never holds much more than `max_chars`."""
    draw = random.Random(seed).random
    kept: list[tuple[float, str]] = []
    size = 0
    for text in texts:
        for passage in _passages(text):
            heapq.heappush(kept, (draw(), passage))
            size += len(passage) + _OVERHEAD_CHARS
            while size > max_chars and len(kept) > 1:
                size -= len(heapq.heappop(kept)[1]) + _OVERHEAD_CHARS
    # Lone surrogates have no UTF-8 form.
    return [passage.encode(errors="ignore").decode() for _, passage in sorted(kept)]


def _passages(text: str) -> Iterator[str]:
    """Cuts before a space where there is one, as the tokenizer will."""
    start = 0
    while start < len(text):
        end = start + PASSAGE_CHARS
        if end < len(text):
            space = text.rfind(" ", start + PASSAGE_CHARS // 2, end)
            end = space if space > 0 else end
        yield text[start:end]
        start = end
