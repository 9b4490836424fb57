"""Building the package's few C++ files on first use. They only add speed, so a compiler is optional."""

import ctypes
import hashlib
import logging
import os
import shutil
import subprocess
from pathlib import Path

import torch

from megatrain.kernels.choice import cache_folder

logger = logging.getLogger(__name__)


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "g++")) is not None


def load_native(source: Path, flags: list[str]) -> ctypes.CDLL | None:
    """The library, from the user's cache folder; None if it can't be built."""
    command = [os.environ.get("CXX", "g++"), str(source), "-O3", "-std=c++20", "-shared", "-fPIC", *flags]
    code = b"".join(path.read_bytes() for path in (source, *sorted(source.parent.glob("*.h"))))
    digest = hashlib.sha256(code + repr((flags, torch.__version__)).encode()).hexdigest()[:16]
    path = cache_folder() / f"{source.stem}-{digest}.so"
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            aside = path.with_suffix(f".{os.getpid()}")
            subprocess.run([*command, "-o", aside], check=True, capture_output=True)
            aside.replace(path)
        return ctypes.CDLL(str(path))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "strerror", None) or "the compiler failed"
        logger.warning("Training will be slower, as %s can't build %s: %s.", command[0], source.name, cause)
        return None
