"""Train language models on DeepSpeed ZeRO or PyTorch FSDP, and resume anywhere.

`__all__` is the whole public Python interface. Each name loads when it is first used.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megatrain.cli.api import train
    from megatrain.errors import UserError
    from megatrain.tasks.custom.task import Event, Step, Task
    from megatrain.training.run import Outcome

__all__ = ["Event", "Outcome", "Step", "Task", "UserError", "train"]

_MODULES = {
    "train": "cli.api",
    "UserError": "errors",
    "Outcome": "training.run",
    **dict.fromkeys(["Event", "Step", "Task"], "tasks.custom.task"),
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # A type checker would accept any name.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'megatrain' has no attribute {name!r}")
        return getattr(importlib.import_module(f"megatrain.{_MODULES[name]}"), name)
