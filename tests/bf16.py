"""bf16 matrix products on a CPU that has none, as hardware does them: summed in fp32 and rounded once.

PyTorch's own emulation is many times slower, and sums in another order, which flips a rounding now and then.
"""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatrain.engines.precision import has_bf16

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default, torch.ops.aten.addmm.default)


class _ProductsInFp32(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in _PRODUCTS and args[0].dtype == torch.bfloat16:
            return function(*(each.float() for each in args), **kwargs or {}).bfloat16()
        return function(*args, **kwargs or {})


def bf16_products():
    return nullcontext() if has_bf16(torch.device("cpu")) else _ProductsInFp32()
