"""Runs loaders as the loop does, with every rank in this process."""

import functools
import json
import random
from collections import Counter
from dataclasses import dataclass

from megatrain.config.data import DataConfig
from megatrain.data.batch import Encoded, LoaderPlan
from megatrain.data.loaders import open_packed_loader, open_record_loader
from megatrain.data.records.accounting import PREFIX, fates

START, END = 256, 257


@functools.cache
def byte_tokenizer(adds_start=False):
    """Each byte is the token of its own value, so expected ids need no tokenizer."""
    from tokenizers import Tokenizer, decoders, models, processors
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(["<s>", "</s>"])
    if adds_start:
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", START)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )


@dataclass
class Step:
    """A global batch."""

    rows: list
    indices: list
    position: dict
    consumed: int
    epoch: int
    last: bool
    counts: Counter
    fates: Counter
    bad_rows: list
    shares: list


def run(data, *, batch=4, ranks=1, steps=None, epochs=1, seed=0, position=None, first_step=1, **how):
    """Packs with `tokenizer` (by default the byte tokenizer), or deals records to `encode`."""
    size_at = batch if callable(batch) else lambda step: batch
    loaders, laid_out = [], {key: how[key] for key in ("catalog", "order") if key in how}
    try:
        for rank in range(ranks):
            plan = LoaderPlan(seed, size_at, rank, ranks, epochs, first_step, position, **laid_out)
            if "encode" in how:
                loaders.append(open_record_loader(data, how["encode"], plan, **how.get("options", {})))
            else:
                loaders.append(open_packed_loader(data, how.get("tokenizer") or byte_tokenizer(), plan))
        taken = []
        while len(taken) != steps and not (taken and taken[-1].last):
            taken.append(_merge([next(loader) for loader in loaders]))
        return taken
    finally:
        for loader in loaders:
            loader.close()


def _merge(shares):
    placed = sorted((i, row) for share in shares for i, row in zip(share.indices, share.rows, strict=True))
    counts = sum((Counter(share.counts) for share in shares), Counter())
    return Step(
        rows=[row for _, row in placed],
        indices=[index for index, _ in placed],
        position=json.loads(json.dumps({k: v for share in shares for k, v in share.position.items()})),
        consumed=sum(share.consumed for share in shares),
        epoch=min(share.epoch for share in shares),
        last=all(share.last for share in shares),
        counts=Counter({key: n for key, n in counts.items() if not key.startswith(PREFIX)}),
        fates=fates(counts),
        bad_rows=[bad for share in shares for bad in share.bad_rows],
        shares=shares,
    )


def rows_of(steps):
    return [row for step in steps for row in step.rows]


def plain_rows(steps):
    return [(row.input_ids.tolist(), row.position_ids.tolist()) for row in rows_of(steps)]


def records(source, **settings):
    """One epoch of records, in the files' order unless `shuffle` is given."""
    data = DataConfig(train=source, **{"shuffle": False} | settings)
    return rows_of(run(data, batch=256, encode=Encoded))


def texts(source, **settings):
    return [record["text"] for record in records(source, **settings)]


def lane_documents(steps, batch):
    """The texts that the lanes hold, for a run with as many lanes as rows in a batch."""
    lanes = [[] for _ in range(batch)]
    for step in steps:
        for index, row in zip(step.indices, step.rows, strict=True):
            lanes[index] += row.input_ids.tolist()
    documents, current = [], []
    for token in (token for lane in lanes for token in lane):
        if token == END:
            documents.append(bytes(current).decode())
        current = [] if token == END else [*current, token]
    assert not current
    return documents


def make_texts(count, seed=0, longest=12, tag="doc"):
    generator = random.Random(seed)
    words = ["alpha", "béta", "γάμμα", "数据", 'say "so"', "a,b;c", "two\nlines", "🙂", "back\\slash", "[{"]
    return [
        f"{tag}{i} " + " ".join(generator.choices(words, k=generator.randint(1, longest)))
        for i in range(count)
    ]


def jsonl(documents):
    rows = (each if isinstance(each, dict) else {"text": each} for each in documents)
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)
