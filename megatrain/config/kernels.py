"""The `kernels` key."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

OPERATIONS = ("attention", "matmul", "projections", "weight_gradient", "update", "decoding", "recurrence")
"""The operations that have several kernels. The candidates are known only where PyTorch is loaded."""


def _known(given: object) -> object:
    if isinstance(given, dict):
        for name in given.keys() - set(OPERATIONS):
            raise ValueError(f"there is no operation {name!r}; there are {', '.join(OPERATIONS)}")
    elif given not in ("auto", "plain"):
        raise ValueError("give auto, plain, or a kernel for an operation, as in {attention: cudnn}")
    return given


KernelSetting = Annotated[Literal["auto", "plain"] | dict[str, str], BeforeValidator(_known)]
