"""Keeping the memory of CPU tensors from one step to the next.

glibc hands large blocks back to the kernel, so every step would fault its activations' pages in again. Told
to keep them, it puts small objects between them, and the heap grows by a third. An arena has neither cost.
"""

import ctypes
import mmap
import os
from functools import cache
from pathlib import Path

import torch

from megatrain.kernels.cpu.build import load_native

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@cache
def keep_freed_memory() -> None:
    home = Path(torch.__file__).parent
    flags = [f"-I{home / 'include'}", f"-L{home / 'lib'}", "-lc10", f"-Wl,-rpath,{home / 'lib'}"]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    if library := load_native(Path(__file__).with_suffix(".cpp"), flags):
        library.install_arena(ctypes.c_size_t(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE))
    elif hasattr(libc := ctypes.CDLL(None), "gnu_get_libc_version"):
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
