"""The same documents in every format, written by the standard tools for each."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.parquet
import zstandard

from tests.data.reading import END, jsonl, write


def _table(documents):
    return pyarrow.table({"id": range(len(documents)), "text": pyarrow.array(documents, pyarrow.string())})


def parquet(documents):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(_table(documents), sink, row_group_size=7)
    return sink.getvalue()


def arrow(documents, new=pyarrow.ipc.new_stream):
    sink, table = io.BytesIO(), _table(documents)
    with new(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=9)
    return sink.getvalue()


def delimited(documents, delimiter=","):
    sink = io.StringIO()
    csv.writer(sink, delimiter=delimiter, lineterminator="\n").writerows(
        [("id", "text"), *enumerate(documents)]
    )
    return sink.getvalue().encode()


def _two_frames(content):
    return b"".join(zstandard.compress(half) for half in (content[:50], content[50:]))


WRITERS = {
    "a.jsonl": jsonl,
    "a.json.gz": lambda documents: gzip.compress(jsonl(documents)),
    "a.jsonl.zst": lambda documents: _two_frames(jsonl(documents)),
    "a.jsonl.bz2": lambda documents: bz2.compress(jsonl(documents)),
    "a.jsonl.xz": lambda documents: lzma.compress(jsonl(documents), preset=0),
    "really_gzip.jsonl": lambda documents: gzip.compress(jsonl(documents)),
    "utf16.jsonl": lambda documents: jsonl(documents).decode().encode("utf-16"),
    "crlf.jsonl": lambda documents: b"\xef\xbb\xbf" + jsonl(documents).replace(b"\n", b"\r\n"),
    "array.json": lambda documents: json.dumps([{"text": text} for text in documents], indent=1).encode(),
    "indented.json": lambda documents: "\n".join(
        json.dumps({"text": t}, indent=2) for t in documents
    ).encode(),
    "a.parquet": parquet,
    "a.arrow": arrow,
    "a.feather": lambda documents: arrow(documents, pyarrow.ipc.new_file),
    "a.csv": delimited,
    "semicolons.csv.gz": lambda documents: gzip.compress(delimited(documents, ";")),
    "a.tsv": lambda documents: delimited(documents, "\t"),
    "paragraphs.txt": lambda documents: "\n\n".join(documents).encode(),
    "marked.txt": lambda documents: "".join(f"{text}\n<|end|>\n" for text in documents).encode(),
    "ids.jsonl": lambda documents: jsonl({"input_ids": [*text.encode(), END]} for text in documents),
}
_SEPARATORS = {"paragraphs.txt": "\n\n", "marked.txt": "<|end|>"}


def source_of(folder, name, *files):
    """Writes each list of documents as a file of that kind, and returns the source for all."""
    for number, documents in enumerate(files):
        write(folder / f"{number:02}_{name}", WRITERS[name](documents))
    return {"path": str(folder / f"*_{name}"), "separator": _SEPARATORS.get(name)}
