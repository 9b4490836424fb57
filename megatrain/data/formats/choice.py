"""Tells a file's format, and picks its reader."""

from megatrain.config.data import Format, SourceConfig
from megatrain.data.formats.csv_file import CsvFile
from megatrain.data.formats.decoding import Decoded
from megatrain.data.formats.json_file import JsonFile
from megatrain.data.formats.part import Part
from megatrain.data.formats.tables import ArrowFile, ParquetFile
from megatrain.data.formats.text_file import SeparatedText, WholeText
from megatrain.data.formats.token_file import TokenFile
from megatrain.errors import UserError
from megatrain.io.storage import File

READERS_OF_OPTION: dict[str, tuple[type, ...]] = {
    "separator": (CsvFile, SeparatedText),
    "encoding": (CsvFile, JsonFile, SeparatedText, WholeText),
    "dtype": (TokenFile,),
}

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
PIECE_BYTES_PER_TOKEN = 16  # about four rows
_ROWS_PER_TOKEN_PIECE = 4


def open_part(file: File, source: SourceConfig, seq_len: int | None, alone: bool) -> Part:
    """Reads nothing if the name tells the format. Without `seq_len`, a text file is never cut."""
    text = Decoded(file, source.encoding)
    match source.format or format_by_name(file.label) or _format_by_content(text):
        case "json":
            return JsonFile(text)
        case "parquet":
            return ParquetFile(file)
        case "arrow":
            return ArrowFile(file)
        case "csv" | "tsv" as kind:
            table = Decoded(file, source.encoding, is_table=True)
            return CsvFile(table, source.separator, usual="," if kind == "csv" else "\t")
        case "tokens":
            return TokenFile(file, source.dtype, _ROWS_PER_TOKEN_PIECE * (seq_len or 1024))
    if source.separator is not None:
        return SeparatedText(text, source.separator)
    # A lone file must fill every lane, while small files among others are better left whole.
    least = 1 << 10 if alone else 8 << 10
    return WholeText(text, seq_len and max(least, PIECE_BYTES_PER_TOKEN * seq_len))


def is_compressed(name: str) -> bool:
    return name.lower().rpartition(".")[2] in _COMPRESSED


def format_by_name(name: str) -> Format | None:
    suffixes = name.lower().rpartition("/")[2].split(".")[1:]
    if suffixes and suffixes[-1] in _COMPRESSED:
        suffixes.pop()
    return _FORMATS.get(suffixes[-1]) if suffixes else None


def _format_by_content(text: Decoded) -> Format:
    magic = text.file.read(0, 6)
    if magic.startswith(b"PAR1"):
        return "parquet"
    if magic == b"ARROW1":
        return "arrow"
    if b"".join(text.head.split()).startswith((b'{"', b'[{"')):
        return "json"
    raise UserError(
        f"can't tell the format of {text.file.name}; rename it, or write the source as "
        "{path: ..., format: F}, where F is text, json, csv, tsv, parquet, arrow or tokens"
    )
