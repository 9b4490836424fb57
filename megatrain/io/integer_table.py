"""A table of integers as short text, for JSON. Rows that differ by even steps take almost no room."""

import base64
import zlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

Table = NDArray[np.int64]


def pack_table(rows: ArrayLike) -> str:
    steps = np.diff(np.asarray(rows, "<i8"), axis=0, prepend=0)
    return base64.b64encode(zlib.compress(steps.T.tobytes(), 3)).decode()


def unpack_table(text: str, columns: int) -> Table:
    steps = np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8")
    return steps.reshape(columns, len(steps) // columns).cumsum(axis=1).T
