"""Importing bitsandbytes without its download."""

import sys
from functools import cache
from types import SimpleNamespace
from typing import Any

from megatrain.errors import UserError


@cache
def load_bitsandbytes() -> Any:
    # On some CPUs its import fetches and runs a kernel from the Hub, for a product that we never take.
    usual = sys.modules.pop("kernels", None)
    stand_in: Any = SimpleNamespace(get_kernel=lambda *_, **__: SimpleNamespace(gemm_4bit_forward=None))
    sys.modules["kernels"] = stand_in
    try:
        import bitsandbytes.functional
    except ImportError:
        raise UserError("4-bit weights need bitsandbytes; install megatrain's nf4 extra") from None
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": usual} if usual else {})
    return bitsandbytes.functional
