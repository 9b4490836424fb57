"""Seeds that depend on a name and not on earlier draws, and a rank's global random generators."""

import base64
import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def derive_seed(*key: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


@contextmanager
def seeded(device: torch.device, *key: int | str) -> Iterator[None]:
    """Seed PyTorch's generators for a block, and put them back afterwards."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        seed = derive_seed(*key)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


def seed_generators(*key: int | str) -> None:
    seed = derive_seed(*key)
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def capture_generators(device: torch.device) -> dict[str, Any]:
    version, words, gaussian = random.getstate()
    legacy: Any = np.random.get_state()
    state = {
        "python": [version, _encode(np.array(words, dtype=np.uint32)), gaussian],
        "numpy": [legacy[0], _encode(legacy[1]), *legacy[2:]],
        "cpu": _encode(torch.get_rng_state().numpy()),
    }
    if device.type == "cuda":
        state["cuda"] = _encode(torch.cuda.get_rng_state(device).numpy())
    return state


def restore_generators(state: dict[str, Any], device: torch.device) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(_decode(words, np.uint32).tolist()), gaussian))
    name, keys, position, has_gaussian, gaussian = state["numpy"]
    np.random.set_state((name, _decode(keys, np.uint32), position, has_gaussian, gaussian))
    torch.set_rng_state(torch.from_numpy(_decode(state["cpu"], np.uint8)))
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(torch.from_numpy(_decode(state["cuda"], np.uint8)), device)


def _encode(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _decode(text: str, dtype: type[np.generic]) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype).copy()
