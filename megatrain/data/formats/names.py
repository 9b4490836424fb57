"""What a file's name says about it."""

from megatrain.config.data import Format

_COMPRESSED = ("gz", "gzip", "zst", "zstd", "bz2", "xz")
_FORMATS: dict[str, Format] = {
    **dict.fromkeys(["jsonl", "json", "ndjson", "jsonlines"], "json"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["arrow", "feather"], "arrow"),
    **dict.fromkeys(["txt", "text", "md"], "text"),
    **dict.fromkeys(["tsv", "tab"], "tsv"),
    **dict.fromkeys(["npy", "bin"], "tokens"),
    "csv": "csv",
}


def format_by_name(name: str) -> Format | None:
    suffixes = name.lower().rpartition("/")[2].split(".")[1:]
    if suffixes and suffixes[-1] in _COMPRESSED:
        suffixes.pop()
    return _FORMATS.get(suffixes[-1]) if suffixes else None
